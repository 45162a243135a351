//! A private certificate authority, generated for each server.

use std::error::Error;
use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig, crypto};

use crate::USERNAME;
use crate::topology::HOST;

/// What a client needs for TLS, as PEM.
pub struct Certificates {
    pub ca: String,
    /// Authenticates as the only user, instead of a password.
    pub client_certificate: String,
    pub client_key: String,
}

impl Certificates {
    /// Writes `ca.pem`, `client.pem` and `client.key`, creating `directory` if necessary.
    pub fn write_to(&self, directory: &Path) -> io::Result<()> {
        fs::create_dir_all(directory)?;
        fs::write(directory.join("ca.pem"), &self.ca)?;
        fs::write(directory.join("client.pem"), &self.client_certificate)?;
        fs::write(directory.join("client.key"), &self.client_key)
    }
}

/// The acceptor accepts a client without a certificate, and rejects a certificate from another CA.
pub fn generate_certificates() -> Result<(Certificates, TlsAcceptor), Box<dyn Error + Send + Sync>> {
    let mut authority = build_certificate_params("Couchbase stand-in CA", &[])?;
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;

    let issue = |mut params: CertificateParams, purpose| {
        params.extended_key_usages = vec![purpose];
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        params.signed_by(&key, &authority).map(|certificate| (certificate, key))
    };
    let (server, server_key) =
        issue(build_certificate_params(HOST, &[HOST, "localhost"])?, ExtendedKeyUsagePurpose::ServerAuth)?;
    let (client, client_key) =
        issue(build_certificate_params(USERNAME, &[])?, ExtendedKeyUsagePurpose::ClientAuth)?;

    #[allow(deprecated, reason = "a test server needs no post-quantum key exchange")]
    let provider = Arc::new(crypto::ring::default_provider());
    let mut roots = RootCertStore::empty();
    roots.add(authority.der().clone())?;
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
        .allow_unauthenticated()
        .build()?;
    let config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(verifier)
        .with_single_cert(vec![server.der().clone()], server_key.into())?;

    let certificates = Certificates {
        ca: authority.pem(),
        client_certificate: client.pem(),
        client_key: client_key.serialize_pem(),
    };
    Ok((certificates, Arc::new(config).into()))
}

fn build_certificate_params(common_name: &str, hosts: &[&str]) -> Result<CertificateParams, rcgen::Error> {
    let hosts: Vec<String> = hosts.iter().map(|host| host.to_string()).collect();
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name.push(DnType::CommonName, common_name);
    Ok(params)
}
