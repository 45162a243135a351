//! Reads PEM files, builds TLS client configurations, and converts handshake errors to job errors.

use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::CertifiedKey;
use rustls::{
    AlertDescription, CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    SupportedProtocolVersion,
};

use crate::config::server::TlsConfig;
use crate::error::{Error, Result, iterate_causes};
use crate::util::text;

/// Selects the process's crypto provider. Dependencies enable several, and rustls does not choose among them.
pub fn install_provider() {
    // An error means that a provider is already installed.
    let _ = aws_lc_rs::default_provider().install_default();
}

/// Reads the PEM file that the job names under `key`.
pub fn read_pem(key: &str, path: &Path) -> Result<String> {
    text::read_text_file(path).map_err(|error| {
        Error::job(key, format!("cannot read {}: {error}", path.display()))
            .with_advice("Check the file's path and permissions.")
    })
}

pub fn read_certificates(key: &str, path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let create_error = |cause: String| {
        Error::job(key, format!("cannot read certificates from {}: {cause}", path.display()))
            .with_advice("Set this key to a readable file of PEM certificates.")
    };
    let pem = text::read_text_file(path).map_err(|error| create_error(error.to_string()))?;
    let certificates: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
    match certificates.map_err(|error| create_error(error.to_string()))? {
        none if none.is_empty() => Err(create_error("the file contains none in PEM format".to_owned())),
        certificates => Ok(certificates),
    }
}

/// A client certificate and its private key.
pub struct Identity {
    pub chain: Vec<CertificateDer<'static>>,
    pub key: PrivateKeyDer<'static>,
    /// The chain and the key as PEM text, for clients that take that format.
    pub pem: String,
}

impl Identity {
    /// Reads `cert_file` and `key_file` of the job section named `section`. `cert_file` may contain the key.
    pub fn read(section: &str, TlsConfig { cert_file, key_file, .. }: TlsConfig<'_>) -> Result<Option<Self>> {
        let (cert_name, key_name) = (format!("{section}.cert_file"), format!("{section}.key_file"));
        let Some(cert_file) = cert_file else {
            let error = Error::job(&key_name, "a private key needs a cert_file");
            return key_file.map_or(Ok(None), |_| Err(error.with_advice(format!("Set {cert_name}."))));
        };
        let chain = read_certificates(&cert_name, cert_file)?;
        let key_file = key_file.unwrap_or(cert_file);
        let key_pem = text::read_text_file(key_file).unwrap_or_default();
        // The parser's error is discarded, because it may quote the private key.
        let key = PrivateKeyDer::from_pem_slice(key_pem.as_bytes()).map_err(|_| {
            Error::job(&key_name, format!("cannot read a private key from {}", key_file.display()))
                .with_advice("The key must be in PEM format, with no passphrase.")
        })?;
        let provider = aws_lc_rs::default_provider();
        CertifiedKey::from_der(chain.clone(), key.clone_key(), &provider).map_err(|error| {
            let cause =
                format!("the private key does not match the first certificate in cert_file ({error})");
            Error::job(&key_name, cause).with_advice("Use the private key of that certificate. If cert_file has a chain, put the client certificate first.")
        })?;
        let pem = read_pem(&cert_name, cert_file)? + "\n" + if key_file == cert_file { "" } else { &key_pem };
        Ok(Some(Self { chain, key, pem }))
    }
}

/// How a server's certificate is verified. Only an explicit mode, such as libpq's `sslmode`, selects less than `Full`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verification {
    /// The connection is encrypted, and the certificate is not verified.
    None,
    /// A trusted CA must have signed the certificate.
    Chain,
    /// As `Chain`, and the certificate must list the host name.
    Full,
}

/// Trusts the CAs in `ca_file`, or the system's CAs if it is `None`. `key` is the job key of `ca_file`.
pub fn build_verified_client_config(
    key: &str,
    ca_file: Option<&Path>,
    identity: Option<Identity>,
) -> Result<ClientConfig> {
    build_client_config(key, ca_file, identity, Verification::Full, rustls::DEFAULT_VERSIONS)
}

pub fn build_client_config(
    key: &str,
    ca_file: Option<&Path>,
    identity: Option<Identity>,
    verification: Verification,
    versions: &[&'static SupportedProtocolVersion],
) -> Result<ClientConfig> {
    let trusted = match ca_file {
        Some(path) => read_certificates(key, path)?,
        None if verification == Verification::None => Vec::new(),
        None => rustls_native_certs::load_native_certs().certs,
    };
    let (provider, mut roots) = (aws_lc_rs::default_provider(), RootCertStore::empty());
    roots.add_parsable_certificates(trusted.iter().cloned());
    let verifier =
        Verifier { verification, roots, trusted, algorithms: provider.signature_verification_algorithms };
    let builder = ClientConfig::builder_with_provider(provider.into()).with_protocol_versions(versions);
    let config = builder.and_then(|builder| {
        let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
        match identity {
            Some(Identity { chain, key, .. }) => builder.with_client_auth_cert(chain, key),
            None => Ok(builder.with_no_client_auth()),
        }
    });
    config.map_err(|error| {
        Error::failed(format!("cannot configure TLS: {error}"))
            .with_advice("Check the TLS versions, cert_file and key_file.")
    })
}

#[derive(Debug)]
struct Verifier {
    verification: Verification,
    roots: RootCertStore,
    trusted: Vec<CertificateDer<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        server_name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if self.verification == Verification::None {
            return Ok(ServerCertVerified::assertion());
        }
        let (parsed, algorithms) = (ParsedCertificate::try_from(certificate)?, self.algorithms.all);
        match verify_server_cert_signed_by_trust_anchor(&parsed, &self.roots, intermediates, now, algorithms)
        {
            // rustls rejects a self-signed certificate as a CA certificate, after it has checked the dates.
            // As in OpenSSL, such a certificate is valid if it is itself in the trust store.
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(_)))
                if self.trusted.iter().any(|trusted| trusted[..] == certificate[..]) => {}
            result => result?,
        }
        if self.verification == Verification::Full {
            verify_server_name(&parsed, server_name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// Returns a job error if `error` is a handshake failure that a retry cannot resolve. `section` is the
/// job section that configures `server`.
pub fn convert_handshake_error(
    section: &str,
    server: &str,
    error: &(dyn std::error::Error + 'static),
) -> Option<Error> {
    use AlertDescription::*;
    use CertificateError::{BadSignature, NotValidForName, NotValidForNameContext, UnknownIssuer};
    let cause = iterate_causes(error).find_map(|cause| cause.downcast_ref::<rustls::Error>())?;
    let (key, advice) = match cause {
        rustls::Error::InvalidCertificate(UnknownIssuer | BadSignature) => {
            ("ca_file", "Set ca_file to the CA that signed the server's certificate.")
        }
        rustls::Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. }) => {
            ("url", "Use a host name that the server's certificate lists.")
        }
        rustls::Error::InvalidCertificate(_) => (
            "url",
            "Give the server an unexpired certificate that a CA has signed, not the CA's own certificate.",
        ),
        rustls::Error::AlertReceived(
            BadCertificate | CertificateRequired | CertificateUnknown | CertificateExpired
            | CertificateRevoked | UnknownCA | DecryptError,
        ) => ("cert_file", "Set cert_file and key_file to a client certificate that the server trusts."),
        rustls::Error::InvalidMessage(_) => {
            ("url", "Check that the port accepts TLS. If it does not, use the URL scheme without TLS.")
        }
        rustls::Error::PeerIncompatible(_) => ("url", "Check that the port accepts TLS 1.2 or later."),
        _ => return None,
    };
    let cause = format!("the TLS handshake with {server} failed ({cause})");
    Some(Error::job(&format!("{section}.{key}"), cause).with_advice(advice))
}
