//! Redis and Valkey: one server or a Cluster, over TCP, TLS or a Unix socket.

use std::time::Duration;

use async_trait::async_trait;
use futures::future::try_join_all;
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, Cmd, ConnectionAddr, ErrorKind, IntoConnectionInfo,
    Pipeline, RedisError, RedisResult, TlsCertificates, Value, cmd,
};
use tokio::time::Instant;

use super::config::RedisConfig;
use super::{KeyValueEntry, KeyValueStore, StreamEvent};
use crate::error::{Error, Result};
use crate::net::tls::{self, Identity};

const COMPARE_AND_SET_SCRIPT: &str =
    "if redis.call('GET',KEYS[1])==ARGV[1] then redis.call('SET',KEYS[1],ARGV[2],'PX',ARGV[3]) end";
/// Limits how long one command blocks the server's other clients.
const MAX_KEYS_PER_COMMAND: usize = 500;
/// After a call that got no reply, calls fail immediately for this multiple of its duration. So a server that
/// hangs costs at most a fifth of the run's time.
const BACKOFF_FACTOR: u32 = 4;

pub struct Redis {
    /// `gate` or `cache`.
    section: &'static str,
    client: Client,
    /// Used if the server is a node of a Cluster.
    cluster: Option<ClusterClient>,
    timeout: Duration,
    connection: tokio::sync::Mutex<Option<Connection>>,
    /// Until this instant, calls fail immediately with this error.
    backoff: Mutex<Option<(Instant, Error)>>,
}

#[derive(Clone)]
enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

impl Redis {
    /// Fails only if the job is invalid, including its credentials. A server that is down is retried at each call.
    pub async fn connect(config: RedisConfig<'_>) -> Result<Self> {
        let redis = Self::new(config)?;
        match redis.ping().await {
            Err(error) if error.is_job() => Err(error),
            _ => Ok(redis),
        }
    }

    fn new(config: RedisConfig<'_>) -> Result<Self> {
        let url_error = |cause: &str| Error::job(&format!("{}.url", config.section), cause);
        // The parser's message is dropped, because it may quote the password.
        let Ok(mut info) = config.url.expose().into_connection_info() else {
            let advice = "Use the form redis://host:6379/0, rediss://host:6380 or unix:///run/redis.sock.";
            return Err(url_error("the value is not a Redis URL").with_advice(advice));
        };
        if matches!(info.addr(), ConnectionAddr::TcpTls { insecure: true, .. }) {
            let cause = "`#insecure` is not supported, because TLS is always verified";
            let advice = "Remove it, and set `ca_file` to the CA that signed the server's certificate.";
            return Err(url_error(cause).with_advice(advice));
        }
        let mut credentials = info.redis_settings().clone();
        if let Some(username) = config.username {
            credentials = credentials.set_username(username);
        }
        if let Some(password) = config.password {
            credentials = credentials.set_password(password.expose());
        }
        info = info.set_redis_settings(credentials);
        let cluster = ClusterClient::builder([info.clone()])
            .connection_timeout(config.timeout)
            .response_timeout(config.timeout);
        let (client, cluster) = match load_certificates(config)? {
            Some(_) if !matches!(info.addr(), ConnectionAddr::TcpTls { .. }) => {
                let cause = "`ca_file` or `cert_file` is set, so the URL must begin with rediss://";
                return Err(url_error(cause).with_advice("Change its scheme, or remove those keys."));
            }
            Some(pem) => (Client::build_with_tls(info, pem.clone()), cluster.certs(pem)),
            None => (Client::open(info), cluster),
        };
        Ok(Self {
            section: config.section,
            client: client.map_err(|error| {
                url_error(&format!("cannot create the Redis client: {error}"))
                    .with_advice("Check the URL, `ca_file`, `cert_file` and `key_file`.")
            })?,
            // This fails for a Unix socket, through which no other node can be reached.
            cluster: cluster.build().ok(),
            timeout: config.timeout,
            connection: None.into(),
            backoff: None.into(),
        })
    }

    /// `commands` receives the maximum number of keys that one command may name.
    async fn run_commands(&self, commands: impl Fn(usize) -> Vec<Cmd>) -> Result<Vec<Value>> {
        let started_at = Instant::now();
        if let Some((_, error)) = self.backoff.lock().as_ref().filter(|(until, _)| started_at < *until) {
            return Err(error.clone());
        }
        let call = async {
            match self.get_connection().await?.send(&commands).await {
                // The server may have closed an idle connection.
                Err(error) if error.is_connection_dropped() => {
                    self.connection.lock().await.take();
                    self.get_connection().await?.send(&commands).await
                }
                result => result,
            }
        };
        let error = match tokio::time::timeout(self.timeout, call).await {
            Ok(Ok(values)) => return Ok(values),
            Ok(Err(error)) => error,
            Err(_) => std::io::Error::from(std::io::ErrorKind::TimedOut).into(),
        };
        let converted = self.convert_error(&error);
        if error.is_io_error() {
            *self.backoff.lock() =
                Some((Instant::now() + started_at.elapsed() * BACKOFF_FACTOR, converted.clone()));
        }
        // Reconnect next time, because after a failover the same address leads to another server.
        if let Ok(mut connection) = self.connection.try_lock() {
            connection.take();
        }
        Err(converted)
    }

    async fn get_connection(&self) -> RedisResult<Connection> {
        let mut connection = self.connection.lock().await;
        if let Some(connection) = &*connection {
            return Ok(connection.clone());
        }
        // `run_commands` applies the timeout.
        let no_timeouts =
            AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let mut single = self.client.get_multiplexed_async_connection_with_config(&no_timeouts).await?;
        let slots_result = cmd("CLUSTER").arg("SLOTS").exec_async(&mut single).await;
        let opened = match (&self.cluster, slots_result) {
            (_, Err(error)) if error.is_io_error() => return Err(error),
            (Some(cluster), Ok(())) => Connection::Cluster(cluster.get_async_connection().await?),
            _ => Connection::Single(single),
        };
        Ok(connection.insert(opened).clone())
    }

    fn convert_error(&self, error: &RedisError) -> Error {
        let (section, address) = (self.section, self.client.get_connection_info().addr());
        // A pipeline has one error for each command. Only the first is reported.
        let cause = match error.clone().into_server_errors().as_deref() {
            Some([(_, first), ..]) => format!("{} {}", first.code(), first.details().unwrap_or_default()),
            _ => error.to_string(),
        };
        if error.kind() == ErrorKind::AuthenticationFailed || cause.starts_with("NOAUTH") {
            let cause = format!("Redis at {address} refused the credentials");
            let advice = format!("Check `{section}.username` and `{section}.password`.");
            return Error::job(&format!("{section}.url"), cause).with_advice(advice);
        }
        let cause = format!("the {section}'s Redis at {address} failed: {cause:.200}");
        if error.is_io_error() { Error::transient(cause) } else { Error::failed(cause) }
    }
}

impl Connection {
    async fn send(self, commands: impl Fn(usize) -> Vec<Cmd>) -> RedisResult<Vec<Value>> {
        match self {
            Self::Single(mut connection) => {
                let mut pipeline = Pipeline::new();
                for command in commands(MAX_KEYS_PER_COMMAND) {
                    pipeline.add_command(command);
                }
                if pipeline.is_empty() { Ok(Vec::new()) } else { pipeline.query_async(&mut connection).await }
            }
            // A command or a pipeline may use only one slot. These commands still share each node's connection.
            Self::Cluster(connection) => {
                let send = |command: Cmd| {
                    let mut connection = connection.clone();
                    async move { command.query_async::<Value>(&mut connection).await?.extract_error() }
                };
                try_join_all(commands(1).into_iter().map(send)).await
            }
        }
    }
}

fn load_certificates(config: RedisConfig<'_>) -> Result<Option<TlsCertificates>> {
    let client_tls = Identity::read(config.section, config.tls)?.map(|Identity { pem, .. }| {
        ClientTlsConfig { client_cert: pem.clone().into(), client_key: pem.into() }
    });
    let ca_key = format!("{}.ca_file", config.section);
    let read_ca = |path| tls::read_certificates(&ca_key, path).and_then(|_| tls::read_pem(&ca_key, path));
    let root_cert = config.tls.ca_file.map(read_ca).transpose()?.map(String::into_bytes);
    Ok(config.tls.has_certificate().then_some(TlsCertificates { client_tls, root_cert }))
}

fn build_command(name: &str, arguments: impl redis::ToRedisArgs) -> Cmd {
    let mut command = cmd(name);
    command.arg(arguments);
    command
}

/// Builds one command `name` for each `max_keys` of `keys`.
fn build_key_commands(name: &str, keys: &[&str], max_keys: usize) -> Vec<Cmd> {
    keys.chunks(max_keys).map(|keys| build_command(name, keys)).collect()
}

fn to_millis(ttl: Duration) -> u64 {
    (ttl.as_millis() as u64).max(1)
}

#[async_trait]
impl KeyValueStore for Redis {
    async fn ping(&self) -> Result<()> {
        self.run_commands(|_| vec![cmd("PING")]).await.map(drop)
    }

    async fn get(&self, keys: &[&str]) -> Result<Vec<Option<Vec<u8>>>> {
        let replies = self.run_commands(|max_keys| build_key_commands("MGET", keys, max_keys)).await?;
        let values = replies.into_iter().flat_map(|reply| reply.into_sequence().unwrap_or_default());
        let values = Vec::from_iter(values.map(|value| match value {
            Value::BulkString(bytes) => Some(bytes),
            _ => None,
        }));
        if values.len() != keys.len() {
            let (section, value_count, key_count) = (self.section, values.len(), keys.len());
            let cause = format!("the {section}'s Redis returned {value_count} values for {key_count} keys");
            return Err(
                Error::failed(cause).with_advice("Check that the server, and any proxy, supports MGET.")
            );
        }
        Ok(values)
    }

    async fn set(&self, keys: &[&str], value: &str, ttl: Duration) -> Result<()> {
        let set = |key| build_command("SET", (key, value, "PX", to_millis(ttl)));
        self.run_commands(|_| keys.iter().copied().map(set).collect()).await.map(drop)
    }

    async fn compare_and_set(&self, expected: &str, entries: &[KeyValueEntry]) -> Result<()> {
        let to_command = |KeyValueEntry { key, value, ttl }: &KeyValueEntry| {
            build_command("EVAL", (COMPARE_AND_SET_SCRIPT, 1, key, expected, value, to_millis(*ttl)))
        };
        self.run_commands(|_| entries.iter().map(to_command).collect()).await.map(drop)
    }

    async fn delete(&self, keys: &[&str]) -> Result<()> {
        self.run_commands(|max_keys| build_key_commands("UNLINK", keys, max_keys)).await.map(drop)
    }

    async fn append_events(&self, stream: &str, length: u64, events: &[StreamEvent<'_>]) -> Result<()> {
        let add = |&StreamEvent { id, alias, key }: &StreamEvent<'_>| {
            let fields = ("id", id, "alias", alias, "key", key);
            build_command("XADD", (stream, "MAXLEN", "~", length, "*", fields))
        };
        self.run_commands(|_| events.iter().map(add).collect()).await.map(drop)
    }

    /// The server checks the user's privileges before it rejects the id `0-0`.
    async fn check_append_access(&self, stream: &str) -> Result<()> {
        match self.run_commands(|_| vec![build_command("XADD", (stream, "0-0", "id", ""))]).await {
            Err(error) if !error.cause.contains("greater than 0-0") => Err(error),
            _ => Ok(()),
        }
    }
}
