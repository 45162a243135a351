//! The client's credentials, and the CAs that it trusts.

use std::sync::Arc;

use couchbase::authenticator::{Authenticator, CertificateAuthenticator, PasswordAuthenticator};
use couchbase::options::cluster_options::{ClusterOptions, OrphanReporterOptions, TlsOptions};
use rustls::pki_types::CertificateDer;
use rustls::{ClientConfig, RootCertStore};

use super::address::SeedNodes;
use super::config::CouchbaseConfig;
use crate::error::{Error, Result};
use crate::net::tls::{self, Identity};

pub struct Credentials {
    pub authenticator: Authenticator,
    /// `None` without TLS. Also `None` for Capella's CA, which is built into the client and not exposed.
    pub roots: Option<Vec<CertificateDer<'static>>>,
    /// The same CAs and client certificate, for the connection in [`super::handshake`].
    pub tls: Option<Arc<ClientConfig>>,
}

impl Credentials {
    pub fn new(config: &CouchbaseConfig, seeds: &SeedNodes) -> Result<Self> {
        if !seeds.uses_tls && config.tls().has_certificate() {
            return Err(Error::job("source.url", "source.ca_file and source.cert_file require TLS")
                .with_advice("Use couchbases://."));
        }
        let mut roots = match &config.ca_file {
            Some(path) => Some(tls::read_certificates("source.ca_file", path)?),
            None if !seeds.uses_tls || seeds.is_capella() => None,
            None => Some(rustls_native_certs::load_native_certs().certs),
        };
        if let Some(roots) = &mut roots {
            // The client rejects the whole list if it cannot parse one of the certificates.
            roots.retain(|root| RootCertStore::empty().add(root.clone()).is_ok());
        }
        let identity = Identity::read("source", config.tls())?;
        let authenticator = build_authenticator(config, identity.as_ref())?;
        let tls = seeds.uses_tls.then(|| {
            tls::build_verified_client_config("source.ca_file", config.ca_file.as_deref(), identity)
        });
        Ok(Self { authenticator, roots, tls: tls.transpose()?.map(Arc::new) })
    }

    pub fn to_cluster_options(&self) -> ClusterOptions {
        let options = ClusterOptions::new(self.authenticator.clone())
            .orphan_reporter_options(OrphanReporterOptions::new().enabled(false));
        match &self.roots {
            None => options,
            Some(roots) => options.tls_options(TlsOptions::new().add_ca_certificates(roots.clone())),
        }
    }
}

fn build_authenticator(config: &CouchbaseConfig, identity: Option<&Identity>) -> Result<Authenticator> {
    match (&config.username, &config.password, identity) {
        (Some(user), Some(password), None) => Ok(PasswordAuthenticator::new(user, password.expose()).into()),
        (None, None, Some(Identity { chain, key, .. })) => {
            Ok(CertificateAuthenticator { cert_chain: chain.clone(), private_key: key.clone_key() }.into())
        }
        _ => Err(Error::job(
            "source",
            "requires either `username` and `password`, or `cert_file` and `key_file`",
        )
        .with_advice("Set exactly one of these pairs.")),
    }
}
