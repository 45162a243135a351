//! The job's `[gate]` and `[cache]` sections.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::config::ensure;
use crate::config::secret::Secret;
use crate::config::server::{TlsConfig, server_config};
use crate::document::config::DocumentConfig;
use crate::document::paths::is_within;
use crate::document::template::Template;
use crate::error::{Error, Result};

/// The connection keys of `[gate]` or `[cache]`.
#[derive(Clone, Copy)]
pub struct RedisConfig<'a> {
    /// `gate` or `cache`.
    pub section: &'static str,
    pub url: &'a Secret,
    pub username: Option<&'a str>,
    pub password: Option<&'a Secret>,
    pub tls: TlsConfig<'a>,
    pub timeout: Duration,
}

/// Declares a section that has the connection keys before its own. With `#[serde(flatten)]`, errors would lose
/// their line numbers and the suggestions for misspelled keys.
macro_rules! redis_section {
    ($section:literal, $(#[$attribute:meta])* pub struct $name:ident { $($fields:tt)* }) => {
        server_config! {
            $(#[$attribute])*
            #[derive(Clone, Debug, Deserialize, JsonSchema)]
            #[serde(deny_unknown_fields)]
            pub struct $name {
                /// `redis://host:6379/0`, `rediss://host:6380` or `unix:///run/redis.sock`. For a Cluster, any node.
                pub url: Secret,
                /// The user name, if it is not in the URL.
                pub username: Option<String>,
                /// The timeout of one Redis call. The run then continues, and its invalidations stay pending.
                #[serde(default = "default_timeout", with = "crate::config::duration")]
                #[schemars(with = "String")]
                pub timeout: Duration,
                $($fields)*
            }
        }

        impl $name {
            pub fn redis_config(&self) -> RedisConfig<'_> {
                RedisConfig {
                    section: $section,
                    url: &self.url,
                    username: self.username.as_deref(),
                    password: self.password.as_ref(),
                    tls: self.tls(),
                    timeout: self.timeout,
                }
            }
        }
    };
}

redis_section! {
    "gate",
    /// The Redis server that stores each indexed document's fingerprint, so that `sync` can skip a change that
    /// affects no indexed field.
    pub struct GateConfig {
        /// The template of a document's key, such as `fp:{id}`. It may also name indexed fields that never change.
        pub key: String,
        /// How long a fingerprint is stored. Each key's TTL is reduced by up to 20% at random.
        #[serde(default = "default_ttl", with = "crate::config::duration")]
        #[schemars(with = "String")]
        pub ttl: Duration,
    }
}

redis_section! {
    "cache",
    /// The Redis keys to delete, and the stream to notify, after a document is written.
    pub struct CacheConfig {
        /// Templates of the keys to delete, with the id or indexed fields: `product:{id}`, `seller:{seller_id}:list`.
        #[serde(default)]
        pub keys: Vec<String>,
        /// The maximum number of keys deleted per second.
        #[serde(default = "default_rate")]
        pub rate: u32,
        /// The time from a write to its deletions. If searches fill the cache, use the index's refresh interval.
        #[serde(default = "default_delay", with = "crate::config::duration")]
        #[schemars(with = "String")]
        pub delay: Duration,
        /// A stream that receives one event for each written id.
        pub stream: Option<String>,
        /// The stream is trimmed to about this many events.
        #[serde(default = "default_stream_length")]
        pub stream_length: u64,
    }
}

fn default_timeout() -> Duration {
    Duration::from_secs(2)
}

fn default_ttl() -> Duration {
    Duration::from_secs(7 * 86_400)
}

fn default_rate() -> u32 {
    1_000
}

fn default_delay() -> Duration {
    Duration::from_secs(1)
}

fn default_stream_length() -> u64 {
    1_000_000
}

impl RedisConfig<'_> {
    fn validate_timeout(&self) -> Result<()> {
        let key = format!("{}.timeout", self.section);
        ensure(!self.timeout.is_zero(), &key, "the timeout must be longer than \"0s\"")
    }
}

impl GateConfig {
    /// Parses `key`, and validates the section's other values.
    pub fn parse_template(&self, document: &DocumentConfig) -> Result<Template> {
        let template = parse_key_template("gate.key", &self.key, document)?;
        if !template.has_id() {
            let cause =
                format!("each document needs its own key, and the template `{}` has no `{{id}}`", self.key);
            return Err(Error::job("gate.key", cause).with_advice("Add `{id}` to it."));
        }
        let cause =
            format!("the TTL must be at least \"1s\", got \"{}\"", humantime::format_duration(self.ttl));
        ensure(self.ttl.as_secs() > 0, "gate.ttl", cause)?;
        self.redis_config().validate_timeout().map(|()| template)
    }
}

impl CacheConfig {
    /// Parses `keys`, and validates the section's other values.
    pub fn parse_templates(&self, document: &DocumentConfig) -> Result<Vec<Template>> {
        if self.keys.is_empty() && self.stream.is_none() {
            return Err(Error::job("cache", "the section has no keys to delete and no stream")
                .with_advice("Add `keys`, `stream` or both."));
        }
        ensure(self.rate > 0, "cache.rate", "the rate must be at least 1, got 0")?;
        ensure(self.stream_length > 0, "cache.stream_length", "the length must be at least 1, got 0")?;
        self.redis_config().validate_timeout()?;
        self.keys.iter().map(|text| parse_key_template("cache.keys", text, document)).collect()
    }
}

/// A template may name only indexed fields, because it is also rendered from the copy that a write replaces.
fn parse_key_template(job_key: &str, text: &str, document: &DocumentConfig) -> Result<Template> {
    let template = Template::parse(text).map_err(|error| error.with_key(job_key))?;
    let Some(fields) = &document.fields else { return Ok(template) };
    let envelope = document.build_envelope();
    let to_indexed_path =
        |field: &String| envelope.as_ref().map_or(field.clone(), |envelope| envelope.get_indexed_path(field));
    let indexed_paths =
        Vec::from_iter(fields.iter().map(to_indexed_path).chain(document.ignore.iter().cloned()));
    let is_indexed = |field: &str| indexed_paths.iter().any(|path| is_within(field, path));
    if let Some(field) = template.fields().find(|field| !is_indexed(field)) {
        let cause = format!("`{field}` is not indexed, so the template `{text}` cannot use it");
        let advice = format!("Use `id` or one of `{}`.", indexed_paths.join("`, `"));
        return Err(Error::job(job_key, cause).with_advice(advice));
    }
    Ok(template)
}
