//! Resolves a connection string to its seed nodes.

use couchbase_connstr::Address;
use itertools::Itertools;
use tokio::time::{Instant, timeout_at};

use crate::error::{Error, Result};

const CAPELLA_DOMAIN: &str = ".cloud.couchbase.com";
const SYNTAX_ADVICE: &str = "Use the form couchbase://node1,node2, or couchbases://node1 for TLS.";

#[derive(Debug)]
pub struct SeedNodes {
    pub nodes: Vec<Address>,
    pub uses_tls: bool,
    /// Selects one set of the cluster's alternate addresses.
    network: Option<String>,
}

impl SeedNodes {
    /// A single host name without a port is first looked up as a DNS SRV record.
    pub async fn resolve(url: &str, deadline: Instant) -> Result<Self> {
        validate_url(url)?;
        let build_url_error = |error| {
            Error::job("source.url", format!("invalid connection string: {error}")).with_advice(SYNTAX_ADVICE)
        };
        let lookup =
            couchbase_connstr::resolve(couchbase_connstr::parse(url).map_err(build_url_error)?, None);
        let build_timeout_error = |_| {
            Error::failed("the DNS SRV lookup for Couchbase timed out")
                .with_advice("Add a port to source.url to skip the lookup.")
        };
        let mut resolved =
            timeout_at(deadline, lookup).await.map_err(build_timeout_error)?.map_err(build_url_error)?;
        let network = resolved.options.remove("network").and_then(|mut values| values.pop());
        Ok(Self { nodes: resolved.memd_hosts, uses_tls: resolved.use_ssl, network })
    }

    pub fn is_capella(&self) -> bool {
        self.nodes.iter().all(|node| node.host.trim_end_matches('.').to_lowercase().ends_with(CAPELLA_DOMAIN))
    }

    /// Includes every port, so that the client does not repeat the DNS lookup.
    pub fn to_connection_string(&self) -> String {
        let scheme = if self.uses_tls { "couchbases" } else { "couchbase" };
        let nodes = self.nodes.iter().join(",");
        let network = self.network.as_ref().map(|name| format!("?network={name}")).unwrap_or_default();
        format!("{scheme}://{nodes}{network}")
    }
}

/// Rejects the input that the client would silently ignore, treat as localhost, or panic on. The error does not
/// quote `url`, which may contain a password.
fn validate_url(url: &str) -> Result<()> {
    let reject = |cause: &str, advice: &str| Err(Error::job("source.url", cause).with_advice(advice));
    let reject_syntax = || reject("invalid connection string", SYNTAX_ADVICE);
    let Some((scheme, rest)) = url.split_once("://") else { return reject_syntax() };
    let (hosts, options) = rest.split_once('?').unwrap_or((rest, ""));
    let hosts = hosts.trim_end_matches('/');
    let has_empty_host = hosts.split([',', ';']).any(|host| host.is_empty() || host.starts_with(':'));
    if rest.contains('@') {
        reject(
            "the connection string contains credentials",
            "Move them to source.username and source.password.",
        )
    } else if !matches!(scheme, "couchbase" | "couchbases")
        || has_empty_host
        || url.contains(char::is_whitespace)
    {
        reject_syntax()
    } else if hosts.contains('/') {
        reject("the connection string contains a path", "Set the bucket in source.bucket.")
    } else if !options.is_empty() && (!options.starts_with("network=") || options.contains(['&', '/'])) {
        reject(
            "the only supported option is `?network=`",
            "TLS certificates are always verified. To trust a private CA, set source.ca_file.",
        )
    } else if scheme == "couchbase" && hosts.to_lowercase().contains(CAPELLA_DOMAIN) {
        reject("Capella accepts only TLS connections", "Use couchbases://.")
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Each address in these tests has a port or is an IP address, so no DNS lookup is made.
    async fn resolve_seed_nodes(url: &str) -> Result<SeedNodes> {
        SeedNodes::resolve(url, Instant::now() + Duration::from_secs(60)).await
    }

    #[tokio::test]
    async fn default_ports_are_added_and_the_network_option_is_kept() {
        for (url, expected) in [
            ("couchbase://127.0.0.1", "couchbase://127.0.0.1:11210"),
            (
                "couchbases://[::1],127.0.0.1:7/?network=external",
                "couchbases://[::1]:11207,127.0.0.1:7?network=external",
            ),
        ] {
            assert_eq!(resolve_seed_nodes(url).await.unwrap().to_connection_string(), expected);
        }
    }

    #[test]
    fn capella_is_detected_by_its_domain() {
        let is_capella = |host: &str| {
            let nodes = vec![Address { host: host.into(), port: 11207 }];
            SeedNodes { nodes, uses_tls: true, network: None }.is_capella()
        };
        validate_url("couchbases://cb.abc123.cloud.couchbase.com").unwrap();
        assert!(is_capella("svc-dqi-node-001.abc123.cloud.couchbase.com."));
        assert!(!is_capella("cloud.couchbase.com.example"));
    }

    #[test]
    fn an_invalid_connection_string_is_rejected_with_advice() {
        for (url, expected) in [
            ("node1:11210", "Use the form"),
            ("couchbase://", "Use the form"),
            ("couchbase2://node1", "Use the form"),
            ("couchbase://user:secret@node1", "source.password"),
            ("couchbase://node1/shop", "source.bucket"),
            ("couchbases://node1?enable_tls=false", "always verified"),
            ("couchbase://cb.abc123.cloud.couchbase.com", "couchbases://"),
        ] {
            assert!(validate_url(url).unwrap_err().advice.unwrap().contains(expected), "{url}");
        }
    }
}
