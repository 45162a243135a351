//! A string that must not appear in a log, an error or a report.

use schemars::JsonSchema;
use secrecy::{ExposeSecret, SecretString};
use serde::de::{Deserialize, Deserializer, Error};

/// The job keys whose value is a secret. Each also has a `_file` form that reads the value from a file.
pub const SECRET_KEYS: [&str; 6] =
    ["url", "confirm_url", "password", "api_key", "pushgateway_url", "webhook_url"];

#[derive(Clone, Debug, JsonSchema)]
#[schemars(inline)]
pub struct Secret(#[schemars(with = "String")] SecretString);

impl Secret {
    pub fn expose(&self) -> &str {
        self.0.expose_secret()
    }
}

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // serde's own message would quote the value.
        SecretString::deserialize(deserializer)
            .map(Self)
            .map_err(|_| D::Error::custom("the value must be a string, in quotes"))
    }
}
