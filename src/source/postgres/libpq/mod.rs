//! Converts a job's connection settings to the driver's configuration, with libpq's semantics.

mod parameters;

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::Duration;

use itertools::Itertools;
use tokio_postgres::Config;
use tokio_postgres::config::SslMode;
use tokio_postgres_rustls::MakeRustlsConnect;

use super::config::PostgresConfig;
use crate::config::secret::Secret;
use crate::config::server::TlsConfig;
use crate::error::{Error, Result};
use crate::net::tls::{self, Identity, Verification};
use crate::util::text;
use parameters::{EXAMPLE_URL, Parameters, find_password};

const SSL_MODES: [&str; 6] = ["disable", "allow", "prefer", "require", "verify-ca", "verify-full"];
/// Parameters that the driver implements.
const DRIVER_PARAMETERS: [&str; 13] = [
    "user",
    "password",
    "dbname",
    "options",
    "application_name",
    "connect_timeout",
    "tcp_user_timeout",
    "keepalives",
    "keepalives_idle",
    "keepalives_interval",
    "keepalives_retries",
    "channel_binding",
    "sslnegotiation",
];
/// Parameters that change neither the data that is read nor the security of the connection.
const IGNORED_PARAMETERS: [&str; 7] = [
    "client_encoding",
    "fallback_application_name",
    "sslcompression",
    "sslsni",
    "krbsrvname",
    "gsslib",
    "gssdelegation",
];

pub struct ConnectionConfig {
    /// One for each host, in the order in which they are tried.
    pub hosts: Vec<Config>,
    /// The mode to try next if `pg_hba.conf` rejects the first.
    pub fallback_ssl_mode: Option<SslMode>,
    pub tls: MakeRustlsConnect,
    /// A boolean SQL expression for `target_session_attrs`.
    pub host_condition: Option<&'static str>,
    /// Whether any host is accepted if none satisfies `host_condition`.
    pub is_condition_optional: bool,
    /// `host:port` of each host, without credentials.
    pub address: String,
}

impl ConnectionConfig {
    pub fn new(key: &'static str, url: &Secret, source_config: &PostgresConfig) -> Result<Self> {
        let environment = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        let mut parameters = Parameters::resolve(key, url.expose(), &environment)?;
        let (ssl_mode, fallback_ssl_mode, tls) = configure_tls(&mut parameters, source_config)?;
        let targets = ["any", "read-write", "read-only", "primary", "standby", "prefer-standby"];
        let target = parameters.take_choice("target_session_attrs", &targets)?;
        let host_condition = match target.as_deref() {
            Some("read-write") => Some("not current_setting('transaction_read_only')::bool"),
            Some("read-only") => Some("current_setting('transaction_read_only')::bool"),
            Some("primary") => Some("not pg_is_in_recovery()"),
            Some("standby" | "prefer-standby") => Some("pg_is_in_recovery()"),
            _ => None,
        };
        let mut addresses = take_addresses(&mut parameters)?;
        let address = addresses.iter().map(|Address { host, port, .. }| format!("{host}:{port}")).join(",");
        if parameters.take_choice("load_balance_hosts", &["disable", "random"])?.as_deref() == Some("random")
        {
            fastrand::shuffle(&mut addresses);
        }
        let password_file = read_password_file(&mut parameters);
        let mut shared = build_driver_config(&mut parameters)?;
        shared.ssl_mode(ssl_mode);
        if let Some(password) = &source_config.password {
            shared.password(password.expose());
        }
        Ok(Self {
            hosts: addresses.iter().map(|address| address.build_config(&shared, &password_file)).collect(),
            fallback_ssl_mode,
            tls,
            host_condition,
            is_condition_optional: target.as_deref() == Some("prefer-standby"),
            address,
        })
    }
}

struct Address {
    host: String,
    ip_address: Option<std::net::IpAddr>,
    port: u16,
}

impl Address {
    fn build_config(&self, shared: &Config, password_file: &str) -> Config {
        let mut config = shared.clone();
        config.host(&self.host).port(self.port);
        if let Some(ip_address) = self.ip_address {
            config.hostaddr(ip_address);
        }
        let is_socket = self.host.starts_with('/');
        if is_socket {
            config.ssl_mode(SslMode::Disable);
        }
        let system_user = std::env::var("USER").unwrap_or_default();
        let user = shared.get_user().unwrap_or(&system_user);
        let (port, database) = (self.port.to_string(), shared.get_dbname().unwrap_or(user));
        let mut host_names = [self.host.as_str()].into_iter().chain(is_socket.then_some("localhost"));
        let stored = host_names.find_map(|host| find_password(password_file, [host, &port, database, user]));
        if let (None, Some(password)) = (shared.get_password(), stored) {
            config.password(password);
        }
        config
    }
}

fn take_addresses(parameters: &mut Parameters) -> Result<Vec<Address>> {
    let split = |name| parameters.get(name).map_or(Vec::new(), |list| list.value.split(',').collect());
    let (hosts, ip_addresses, ports) = (split("host"), split("hostaddr"), split("port"));
    let host_count = hosts.len().max(ip_addresses.len());
    if host_count == 0 {
        return Err(Error::job(parameters.key, "the connection string has no host")
            .with_advice(format!("Write it like {EXAMPLE_URL}, or set PGHOST.")));
    }
    if ports.len() > 1 && ports.len() != host_count {
        return Err(parameters.create_error("port", "must list one port, or one for each host"));
    }
    let parse_address = |index: usize| {
        let ip_address = ip_addresses.get(index).filter(|address| !address.is_empty());
        let host = hosts.get(index).filter(|host| !host.is_empty()).or(ip_address);
        let port = ports.get(index).or(ports.first()).filter(|port| !port.is_empty()).unwrap_or(&"5432");
        let create_error = |name| parameters.create_error(name, "has an invalid value");
        Ok(Address {
            host: host.ok_or_else(|| create_error("host"))?.to_string(),
            ip_address: ip_address
                .map(|text| text.parse().map_err(|_| create_error("hostaddr")))
                .transpose()?,
            port: port.parse().map_err(|_| create_error("port"))?,
        })
    };
    let addresses = (0..host_count).map(parse_address).collect();
    for name in ["host", "hostaddr", "port"] {
        parameters.take(name);
    }
    addresses
}

/// As in libpq, a file that is unreadable, or that other users can read, is ignored.
fn read_password_file(parameters: &mut Parameters) -> String {
    let path = parameters.take("passfile").map(PathBuf::from).or_else(|| parameters.find_in_home(".pgpass"));
    let is_private = |path: &PathBuf| {
        let is_shared = path.metadata().is_ok_and(|metadata| metadata.permissions().mode() & 0o077 != 0);
        if is_shared {
            tracing::warn!(
                "the password file {} is ignored, because other users can access it. Set its mode to 0600.",
                path.display()
            );
        }
        !is_shared
    };
    path.filter(is_private).and_then(|path| text::read_text_file(&path).ok()).unwrap_or_default()
}

/// Applies all remaining parameters, and fails on one that is not supported.
fn build_driver_config(parameters: &mut Parameters) -> Result<Config> {
    parameters.take_choice("gssencmode", &["disable", "prefer"])?;
    let mut keywords = "application_name=trueup".to_owned();
    for (name, value) in parameters.iter().filter(|(name, _)| !IGNORED_PARAMETERS.contains(name)) {
        let driver_name = if name == "keepalives_count" { "keepalives_retries" } else { name };
        if !DRIVER_PARAMETERS.contains(&driver_name) {
            return Err(parameters.create_error(name, "is not supported").with_advice("Remove it."));
        }
        let keyword = format!(" {driver_name}='{}'", value.replace('\\', r"\\").replace('\'', r"\'"));
        keyword.parse::<Config>().map_err(|_| parameters.create_error(name, "has an invalid value"))?;
        keywords += &keyword;
    }
    let mut config: Config =
        keywords.parse().map_err(|_| Error::job(parameters.key, "the connection parameters are invalid"))?;
    if config.get_connect_timeout().is_none() {
        config.connect_timeout(Duration::from_secs(10));
    }
    Ok(config)
}

/// Returns the first mode to try, the fallback mode and the connector.
fn configure_tls(
    parameters: &mut Parameters,
    source_config: &PostgresConfig,
) -> Result<(SslMode, Option<SslMode>, MakeRustlsConnect)> {
    let is_in_url = |name| parameters.get(name).is_some_and(|parameter| parameter.variable.is_none());
    let is_mode_in_url = is_in_url("sslmode");
    let job_names_certificate =
        source_config.tls().has_certificate() || is_in_url("sslrootcert") || is_in_url("sslcert");
    let requires_ssl = parameters.take_choice("requiressl", &["0", "1"])?.as_deref() == Some("1");
    let mode = parameters.take_choice("sslmode", &SSL_MODES)?;
    let mode = mode.as_deref().unwrap_or(if requires_ssl { "require" } else { "prefer" });
    let sends_certificate =
        parameters.take_choice("sslcertmode", &["allow", "disable"])?.as_deref() != Some("disable");
    let minimum_version =
        parameters.take_choice("ssl_min_protocol_version", &["TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3"])?;
    let maximum_version = parameters.take_choice("ssl_max_protocol_version", &["TLSv1.2", "TLSv1.3"])?;
    let mut versions = Vec::new();
    versions.extend((maximum_version.as_deref() != Some("TLSv1.2")).then_some(&rustls::version::TLS13));
    versions.extend((minimum_version.as_deref() != Some("TLSv1.3")).then_some(&rustls::version::TLS12));

    let mut take_path =
        |job_path: &Option<PathBuf>, name| job_path.clone().or(parameters.take(name).map(PathBuf::from));
    let ca_file = take_path(&source_config.ca_file, "sslrootcert");
    let (mut cert_file, mut key_file) =
        (take_path(&source_config.cert_file, "sslcert"), take_path(&source_config.key_file, "sslkey"));
    if cert_file.is_none() {
        cert_file = parameters.find_in_home(".postgresql/postgresql.crt");
        key_file = key_file.or(cert_file.as_ref().and(parameters.find_in_home(".postgresql/postgresql.key")));
    }
    let trusts_system = ca_file.as_ref().is_some_and(|path| path == "system");
    let ca_file =
        ca_file.or_else(|| parameters.find_in_home(".postgresql/root.crt")).filter(|_| !trusts_system);

    // A job that names a certificate expects verified TLS, and must not be downgraded to plain text.
    let mode = match mode {
        "disable" if is_mode_in_url => mode,
        "disable" | "allow" | "prefer" if job_names_certificate || trusts_system => "verify-full",
        _ => mode,
    };
    let verification = match mode {
        // Anyone can get a certificate from a public CA, so the host name must be verified too.
        _ if trusts_system => Verification::Full,
        "verify-full" => Verification::Full,
        "verify-ca" if ca_file.is_none() => Verification::Full,
        _ if ca_file.is_some() => Verification::Chain,
        _ => Verification::None,
    };
    let tls_config = TlsConfig {
        ca_file: ca_file.as_deref(),
        cert_file: cert_file.as_deref(),
        key_file: key_file.as_deref(),
    };
    let identity = match sends_certificate {
        true => Identity::read("source", tls_config)?,
        false => None,
    };
    let mut config =
        tls::build_client_config("source.ca_file", tls_config.ca_file, identity, verification, &versions)?;
    // The server requires ALPN with `sslnegotiation=direct`.
    config.alpn_protocols = vec![b"postgresql".to_vec()];
    let (first, fallback) = match mode {
        "disable" => (SslMode::Disable, None),
        "allow" => (SslMode::Disable, Some(SslMode::Require)),
        "prefer" => (SslMode::Prefer, Some(SslMode::Disable)),
        _ => (SslMode::Require, None),
    };
    Ok((first, fallback, MakeRustlsConnect::new(config)))
}
