//! libpq's connection parameters, from the connection string, the service file and the environment.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;

use crate::error::{Error, Result};
use crate::util::text;

pub type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;
type Pairs = Vec<(String, String)>;

pub const EXAMPLE_URL: &str = "postgres://user:password@host:5432/database";
/// The environment variables of libpq, and the parameter that each one sets.
const VARIABLES: [(&str, &str); 27] = [
    ("PGHOST", "host"),
    ("PGHOSTADDR", "hostaddr"),
    ("PGPORT", "port"),
    ("PGDATABASE", "dbname"),
    ("PGUSER", "user"),
    ("PGPASSWORD", "password"),
    ("PGPASSFILE", "passfile"),
    ("PGOPTIONS", "options"),
    ("PGAPPNAME", "application_name"),
    ("PGCONNECT_TIMEOUT", "connect_timeout"),
    ("PGTARGETSESSIONATTRS", "target_session_attrs"),
    ("PGLOADBALANCEHOSTS", "load_balance_hosts"),
    ("PGCHANNELBINDING", "channel_binding"),
    ("PGSSLMODE", "sslmode"),
    ("PGREQUIRESSL", "requiressl"),
    ("PGSSLNEGOTIATION", "sslnegotiation"),
    ("PGSSLROOTCERT", "sslrootcert"),
    ("PGSSLCERT", "sslcert"),
    ("PGSSLKEY", "sslkey"),
    ("PGSSLCERTMODE", "sslcertmode"),
    ("PGSSLCRL", "sslcrl"),
    ("PGSSLCRLDIR", "sslcrldir"),
    ("PGSSLMINPROTOCOLVERSION", "ssl_min_protocol_version"),
    ("PGSSLMAXPROTOCOLVERSION", "ssl_max_protocol_version"),
    ("PGGSSENCMODE", "gssencmode"),
    ("PGREQUIREAUTH", "require_auth"),
    ("PGREQUIREPEER", "requirepeer"),
];

pub struct Parameter {
    pub value: String,
    /// The environment variable that set it, or `None` if the connection string did.
    pub variable: Option<&'static str>,
}

pub struct Parameters {
    /// The job's key for the connection string.
    pub key: &'static str,
    values: BTreeMap<String, Parameter>,
    home_directory: Option<PathBuf>,
}

impl Parameters {
    /// The connection string has priority over the service file, and that over the environment.
    pub fn resolve(key: &'static str, connection_string: &str, environment: Environment<'_>) -> Result<Self> {
        let url = ["postgres://", "postgresql://"].iter().find_map(|s| connection_string.strip_prefix(s));
        let pairs = url.map_or_else(|| parse_keywords(connection_string), parse_url).ok_or_else(|| {
            Error::job(key, "the value is not a PostgreSQL URL")
                .with_advice(format!("Write it like {EXAMPLE_URL}."))
        })?;
        let home_directory = environment("HOME").map(PathBuf::from);
        let mut parameters = Self { key, values: BTreeMap::new(), home_directory };
        parameters.add_defaults(pairs.into_iter().rev(), None);
        if let Some(service) = parameters.take("service").or_else(|| environment("PGSERVICE")) {
            let pairs = parameters.read_service(&service, environment)?;
            parameters.add_defaults(pairs, Some("PGSERVICEFILE"));
        }
        for (variable, name) in VARIABLES {
            parameters.add_defaults(environment(variable).map(|value| (name.into(), value)), Some(variable));
        }
        Ok(parameters)
    }

    fn add_defaults(
        &mut self,
        pairs: impl IntoIterator<Item = (String, String)>,
        variable: Option<&'static str>,
    ) {
        for (name, value) in pairs.into_iter().filter(|(_, value)| !value.is_empty()) {
            self.values.entry(name).or_insert(Parameter { value, variable });
        }
    }

    fn read_service(&self, service: &str, environment: Environment<'_>) -> Result<Pairs> {
        let user_file = environment("PGSERVICEFILE").map(PathBuf::from);
        let system_file = environment("PGSYSCONFDIR").map(|path| Path::new(&path).join("pg_service.conf"));
        let paths =
            user_file.or_else(|| self.find_in_home(".pg_service.conf")).into_iter().chain(system_file);
        let find_section = |content: String| {
            let mut lines = content.lines().map(str::trim).filter(|line| !line.starts_with('#'));
            lines.find(|line| *line == format!("[{service}]"))?;
            let pairs =
                lines.take_while(|line| !line.starts_with('[')).filter_map(|line| line.split_once('='));
            Some(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect())
        };
        paths.filter_map(|path| text::read_text_file(&path).ok()).find_map(find_section).ok_or_else(|| {
            Error::job(self.key, format!("the service `{service}` is not defined"))
                .with_advice("Check the service's name and PGSERVICEFILE.")
        })
    }

    /// One of libpq's default files, if it exists.
    pub fn find_in_home(&self, relative_path: &str) -> Option<PathBuf> {
        Some(self.home_directory.as_ref()?.join(relative_path)).filter(|path| path.is_file())
    }

    pub fn get(&self, name: &str) -> Option<&Parameter> {
        self.values.get(name)
    }

    pub fn take(&mut self, name: &str) -> Option<String> {
        self.values.remove(name).map(|parameter| parameter.value)
    }

    /// Removes a parameter, which must have one of the `allowed` values.
    pub fn take_choice(&mut self, name: &str, allowed: &[&str]) -> Result<Option<String>> {
        if self.get(name).is_some_and(|parameter| !allowed.contains(&parameter.value.as_str())) {
            return Err(self.create_error(name, &format!("must be one of: {}", allowed.join(", "))));
        }
        Ok(self.take(name))
    }

    /// The parameters that were not taken.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.values.iter().map(|(name, parameter)| (name.as_str(), parameter.value.as_str()))
    }

    /// The error does not quote the value, because it may be a secret.
    pub fn create_error(&self, name: &str, reason: &str) -> Error {
        let variable = self.get(name).and_then(|parameter| parameter.variable);
        let origin = variable.map(|variable| format!(" (set by {variable})")).unwrap_or_default();
        Error::job(self.key, format!("the connection parameter `{name}`{origin} {reason}"))
            .with_advice("Correct it, or remove it.")
    }
}

fn is_parameter_name(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
}

/// Parses what follows the scheme. The `url` crate does not accept a list of hosts.
fn parse_url(url: &str) -> Option<Pairs> {
    let is_in_query = |prefix: &str| {
        let query = prefix.split_once('/').and_then(|(_, path)| path.split_once('?'));
        query.is_some_and(|(_, query)| query.contains('='))
    };
    let (credentials, rest) =
        url.split_once('@').filter(|(prefix, _)| !is_in_query(prefix)).unwrap_or(("", url));
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (addresses, database) = rest.split_once('/').unwrap_or((rest, ""));
    let split_address = |address| match str::strip_prefix(address, '[') {
        Some(ipv6) => ipv6.split_once(']').map(|(host, port)| (host, port.trim_start_matches(':'))),
        None => Some(address.split_once(':').unwrap_or((address, ""))),
    };
    let (hosts, ports): (Vec<_>, Vec<_>) = addresses.split(',').map(split_address).collect::<Option<_>>()?;
    let (hosts, ports) = (hosts.join(","), ports.join(","));
    // A second `@` is part of a password that was not percent-encoded.
    if hosts.contains('@') {
        return None;
    }
    let mut pairs = vec![
        ("user", user),
        ("password", password),
        ("host", &hosts),
        ("port", &ports),
        ("dbname", database),
    ];
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        pairs.push(match pair {
            "ssl=true" => ("sslmode", "require"),
            _ => pair.split_once('=').filter(|(name, _)| is_parameter_name(name))?,
        });
    }
    let decode = |value| Some(percent_decode_str(value).decode_utf8().ok()?.into_owned());
    pairs.into_iter().map(|(name, value)| Some((name.to_owned(), decode(value)?))).collect()
}

/// Parses `host=db password='a b'`.
fn parse_keywords(text: &str) -> Option<Pairs> {
    let (mut pairs, mut rest) = (Vec::new(), text.trim());
    while !rest.is_empty() {
        let (name, tail) = rest.split_once('=').filter(|(name, _)| is_parameter_name(name.trim_end()))?;
        let quoted = tail.trim_start().strip_prefix('\'');
        let (mut chars, mut value) = (quoted.unwrap_or(tail.trim_start()).chars(), String::new());
        loop {
            match (chars.next(), quoted) {
                (Some('\\'), _) => value.extend(chars.next()),
                (Some('\''), Some(_)) | (None, None) => break,
                (Some(c), None) if c.is_whitespace() => break,
                (c, _) => value.push(c?),
            }
        }
        pairs.push((name.trim_end().to_owned(), value));
        rest = chars.as_str().trim_start();
    }
    (!pairs.is_empty()).then_some(pairs)
}

/// Finds the first line of a password file that matches the host, port, database and user.
pub fn find_password(password_file: &str, target: [&str; 4]) -> Option<String> {
    password_file.lines().filter(|line| !line.starts_with('#')).find_map(|line| {
        let (mut fields, mut chars) = (vec![String::new()], line.chars());
        while let Some(c) = chars.next() {
            match c {
                ':' => fields.push(String::new()),
                '\\' => fields.last_mut()?.extend(chars.next()),
                c => fields.last_mut()?.push(c),
            }
        }
        let is_match = fields.iter().zip(target).all(|(field, value)| field == "*" || field == value);
        fields.into_iter().nth(target.len()).filter(|_| is_match)
    })
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    fn resolve(connection_string: &str, variables: &[(&str, &str)]) -> Option<String> {
        let environment = |name: &str| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into());
        let parameters = Parameters::resolve("source.url", connection_string, &environment).ok()?;
        Some(parameters.iter().map(|(name, value)| format!("{name}={value}")).join(" "))
    }

    #[test]
    fn parses_urls_and_keywords() {
        for (input, expected) in [
            ("postgres://u:a%40/b?@h:1/d", Some("dbname=d host=h password=a@/b? port=1 user=u")),
            ("postgresql://[::1]:1,b/?ssl=true", Some("host=::1,b port=1, sslmode=require")),
            ("postgres://a/d?user=u@example.com&host=%2Ftmp", Some("dbname=d host=/tmp user=u@example.com")),
            (r"host = h password='a \' b' user=u", Some("host=h password=a ' b user=u")),
            ("mysql://u:p@h/d?a=b", None),
            ("postgres://u:p@ss@h/d", None),
            ("password='unterminated", None),
            ("", None),
        ] {
            assert_eq!(resolve(input, &[]).as_deref(), expected, "{input}");
        }
    }

    #[test]
    fn the_url_overrides_the_service_and_the_service_overrides_the_environment() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(
            &file,
            "[other]\nuser=other\n[shop]\n# comment\nhost=service\nport=2\n[last]\nuser=last",
        )
        .unwrap();
        let variables = [("PGSERVICEFILE", file.path().to_str().unwrap()), ("PGPORT", "3"), ("PGUSER", "u")];
        assert_eq!(resolve("postgres://h?service=shop", &variables).unwrap(), "host=h port=2 user=u");
        assert_eq!(resolve("postgres://h?service=absent", &variables), None);
    }

    #[test]
    fn finds_the_first_matching_password() {
        let file = "# h:1:d:u:comment\nh:2:d:u:other\n*:1:*:u:a\\:b\\\\\n*:*:*:*:last";
        assert_eq!(find_password(file, ["h", "1", "d", "u"]).unwrap(), "a:b\\");
        assert_eq!(find_password("h:1:d:u", ["h", "1", "d", "u"]), None);
    }
}
