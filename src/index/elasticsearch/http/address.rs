//! The cluster's node URLs, credentials and TLS settings.

use elasticsearch::auth::{ClientCertificate, Credentials};
use elasticsearch::cert::{Certificate, CertificateValidation};
use elasticsearch::http::transport::{CloudId, Transport, TransportBuilder};
use percent_encoding::percent_decode_str;
use url::Url;

use crate::error::{Error, Result, get_root_cause};
use crate::index::elasticsearch::config::IndexConfig;
use crate::net::aws_sigv4::Signer;
use crate::net::tls::{self, Identity};

pub struct Address {
    /// Never empty. Each URL ends in a slash and contains no credentials.
    pub nodes: Vec<Url>,
    /// Holds the certificates and the credentials. Requests pass it absolute URLs.
    pub transport: Transport,
    pub signer: Option<Signer>,
}

impl Address {
    pub fn new(config: &IndexConfig) -> Result<Self> {
        if config.timeout.is_zero() {
            return Err(Error::job("index.timeout", "`index.timeout` is 0s, so every request would fail")
                .with_advice("Set a positive duration such as \"60s\", or remove the key."));
        }
        let mut nodes = parse_node_urls(config)?;
        let credentials = resolve_credentials(config, &nodes)?;
        for url in &mut nodes {
            // Neither call fails for an HTTP URL.
            let _ = url.set_username("").and(url.set_password(None));
            url.set_path(&format!("{}/", url.path().trim_end_matches('/')));
        }
        if config.tls().has_certificate() && nodes.iter().any(|url| url.scheme() == "http") {
            let cause = "`index.ca_file` or `index.cert_file` is set, but an http:// URL does not use TLS";
            let advice = "Use https://, or remove the certificates.";
            return Err(Error::job("index.url", cause).with_advice(advice));
        }
        let transport = build_transport(config)?;
        if let Some(credentials) = credentials {
            transport.set_auth(credentials);
        }
        Ok(Self { nodes, transport, signer: config.aws_region.as_deref().map(Signer::new).transpose()? })
    }
}

fn parse_node_urls(config: &IndexConfig) -> Result<Vec<Url>> {
    let parse = |text| Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let (key, cause, advice) = match (&config.url, &config.cloud_id) {
        (Some(urls), None) => match urls.iterate_urls().map(parse).collect::<Option<Vec<_>>>() {
            Some(nodes) if !nodes.is_empty() => return Ok(nodes),
            _ => ("index.url", "`index.url` is not an HTTP URL", "Use a URL such as https://search:9200."),
        },
        (None, Some(id)) => match CloudId::parse(id.trim()) {
            Ok(id) => return Ok(vec![id.url]),
            Err(_) => (
                "index.cloud_id",
                "`index.cloud_id` is not a cloud id",
                "Copy the whole `name:...` value from the deployment's page.",
            ),
        },
        (None, None) => ("index", "the [index] section has no `url`", "Set `url` or `cloud_id`."),
        _ => ("index.cloud_id", "both `index.url` and `index.cloud_id` are set", "Remove one."),
    };
    Err(Error::job(key, cause).with_advice(advice))
}

/// The job's keys take precedence over the credentials in a URL.
fn resolve_credentials(config: &IndexConfig, nodes: &[Url]) -> Result<Option<Credentials>> {
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let mut all_url_credentials =
        nodes.iter().map(|url| (url.username(), url.password())).filter(|(name, _)| !name.is_empty());
    let url_credentials = all_url_credentials.next();
    if all_url_credentials.any(|other| Some(other) != url_credentials) {
        return Err(Error::job("index.url", "the URLs in `index.url` contain different credentials")
            .with_advice("Use the same credentials for all nodes."));
    }
    let username = config.username.clone().or_else(|| Some(decode(url_credentials?.0)));
    let password = config.password.as_ref().map(|password| password.expose().to_owned());
    let password = password.or_else(|| Some(decode(url_credentials?.1?)));
    let credentials = match (username, password, config.api_key.as_ref().map(|key| key.expose().trim())) {
        (None, None, None) => return Ok(None),
        (Some(username), Some(password), None) => Credentials::Basic(username, password),
        (None, None, Some(key)) => parse_api_key(key)?,
        (_, _, Some(_)) => {
            let cause = "`index.api_key` is set together with a user name or password";
            let advice = "Use either the API key, or the user name and password.";
            return Err(Error::job("index.api_key", cause).with_advice(advice));
        }
        _ => {
            let cause = "only one of `index.username` and `index.password` is set";
            return Err(Error::job("index.username", cause).with_advice("Set both."));
        }
    };
    if config.aws_region.is_some() {
        return Err(Error::job(
            "index.aws_region",
            "`index.aws_region` is set together with other credentials",
        )
        .with_advice("A signed request cannot carry a password or an API key. Remove one of the two."));
    }
    Ok(Some(credentials))
}

/// Kibana shows an API key in encoded form, and as `id:key` for Beats and Logstash.
fn parse_api_key(key: &str) -> Result<Credentials> {
    if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Error::job("index.api_key", "`index.api_key` is not an API key")
            .with_advice("Use the `encoded` value that the server returned when the key was created."));
    }
    Ok(match key.split_once(':') {
        Some((id, key)) => Credentials::ApiKey(id.to_owned(), key.to_owned()),
        None => Credentials::EncodedApiKey(key.to_owned()),
    })
}

fn build_transport(config: &IndexConfig) -> Result<Transport> {
    let mut builder = TransportBuilder::default().timeout(config.timeout);
    if let Some(path) = &config.ca_file {
        tls::read_certificates("index.ca_file", path)?;
        let certificates = Certificate::from_pem(tls::read_pem("index.ca_file", path)?.as_bytes());
        let certificates = certificates.map_err(|error| {
            Error::job(
                "index.ca_file",
                format!("cannot parse {}: {}", path.display(), get_root_cause(&error)),
            )
            .with_advice("Use a file of CA certificates in PEM format.")
        })?;
        builder = builder.cert_validation(CertificateValidation::Full(certificates));
    }
    if let Some(identity) = Identity::read("index", config.tls())? {
        builder = builder.auth(ClientCertificate::Pem(identity.pem.into()).into());
    }
    builder.build().map_err(|error| {
        Error::job("index", format!("cannot set up TLS: {}", get_root_cause(&error)))
            .with_advice("Check `index.ca_file`, `index.cert_file` and `index.key_file`.")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve_nodes(keys: &str) -> Result<Vec<String>, String> {
        let config = toml::from_str(&format!("alias = 'a'\n{keys}")).unwrap();
        let nodes = Address::new(&config).map_err(|error| error.to_string())?.nodes;
        Ok(nodes.into_iter().map(String::from).collect())
    }

    #[test]
    fn several_urls_are_read_from_a_list_or_from_one_string() {
        for url in [
            "['http://u:p,w@a:1', 'https://b/search/']",
            "'http://u:p,w@a:1,https://b/search'",
            "' http://u:p,w@a:1 , https://b/search '",
            r#""http://u:p,w@a:1\r\n\r\nhttps://b/search\r\n""#,
        ] {
            assert_eq!(resolve_nodes(&format!("url = {url}")).unwrap(), ["http://a:1/", "https://b/search/"]);
        }
    }

    #[test]
    fn a_cloud_id_names_a_host_and_its_port() {
        // `cloud.example:9243$abc$kibana`
        let nodes = resolve_nodes("cloud_id = 'shop:Y2xvdWQuZXhhbXBsZTo5MjQzJGFiYyRraWJhbmE='");
        assert_eq!(nodes.unwrap(), ["https://abc.cloud.example:9243/"]);
    }

    #[test]
    fn an_invalid_address_or_credential_is_explained_and_not_quoted() {
        for (keys, expected) in [
            ("", "no `url`"),
            ("url = []", "not an HTTP URL"),
            ("url = ['http://a', 'hunter2']", "not an HTTP URL"),
            ("url = ['http://u:hunter2@a', 'http://u:other@b']", "different credentials"),
            ("cloud_id = 'shop:hunter2!'", "not a cloud id"),
            ("url = 'http://a'\ncloud_id = 'x'", "both `index.url` and `index.cloud_id`"),
            ("url = 'http://u:hunter2@a'\napi_key = 'k'", "either the API key"),
            ("url = 'http://u:hunter2@a'\naws_region = 'eu-west-1'", "with other credentials"),
            ("url = 'http://a'\naws_region = 'EU West'", "not a region"),
            ("url = 'http://a'\nca_file = 'ca.pem'", "Use https://"),
            ("url = 'https://a'\nca_file = 'Cargo.toml'", "none in PEM format"),
            ("url = 'https://a'\nkey_file = 'client.key'", "needs a cert_file"),
        ] {
            let message = resolve_nodes(keys).unwrap_err();
            assert!(message.contains(expected) && !message.contains("hunter2"), "{keys}: {message}");
        }
    }
}
