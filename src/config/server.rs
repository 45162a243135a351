//! The password and TLS keys of every job section that describes a server.

use std::path::Path;

/// The PEM files of one job section.
#[derive(Clone, Copy, Debug, Default)]
pub struct TlsConfig<'a> {
    pub ca_file: Option<&'a Path>,
    pub cert_file: Option<&'a Path>,
    pub key_file: Option<&'a Path>,
}

impl TlsConfig<'_> {
    /// Returns true if `ca_file` or `cert_file` is set, which means that the job expects TLS.
    pub fn has_certificate(&self) -> bool {
        self.ca_file.is_some() || self.cert_file.is_some()
    }
}

/// Declares a struct, and appends the fields `password`, `ca_file`, `cert_file` and `key_file` to it.
///
/// `#[serde(flatten)]` cannot replace this macro: it is incompatible with `deny_unknown_fields`, and it
/// discards the TOML spans that give an error its line number.
macro_rules! server_config {
    ($(#[$attribute:meta])* pub struct $name:ident { $($fields:tt)* }) => {
        $(#[$attribute])*
        pub struct $name {
            $($fields)*
            /// The user's password.
            pub password: Option<$crate::config::secret::Secret>,
            /// The CA certificates to trust, in PEM format.
            pub ca_file: Option<std::path::PathBuf>,
            /// A client certificate followed by its chain, in PEM format.
            pub cert_file: Option<std::path::PathBuf>,
            /// The client certificate's private key, in PEM format, if `cert_file` does not contain it.
            pub key_file: Option<std::path::PathBuf>,
        }

        impl $name {
            pub fn tls(&self) -> $crate::config::server::TlsConfig<'_> {
                $crate::config::server::TlsConfig {
                    ca_file: self.ca_file.as_deref(),
                    cert_file: self.cert_file.as_deref(),
                    key_file: self.key_file.as_deref(),
                }
            }
        }
    };
}

pub(crate) use server_config;
