//! The `[source]` table for `kind = "couchbase"`.

use std::num::NonZeroU32;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::config::ensure;
use crate::config::secret::Secret;
use crate::config::server::server_config;
use crate::error::Result;
use crate::source::key_filter::{DEFAULT_NAME, KeyFilter, get_default_name};

server_config! {
    /// One Couchbase collection. A document's id is its key, and its version is its CAS. `ca_file` replaces the
    /// system's CAs, and is optional for Capella. `cert_file` and `key_file` replace `username` and `password`.
    #[derive(Clone, Debug, Deserialize, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct CouchbaseConfig {
        /// The connection string: `couchbase://node1,node2`, or `couchbases://` for TLS, which Capella requires.
        pub url: Secret,
        /// A user with the roles `data_reader` and `query_select`.
        pub username: Option<String>,
        /// The name of the bucket.
        pub bucket: String,
        /// The name of the scope that contains the collection.
        #[serde(default = "get_default_name")]
        pub scope: String,
        /// The name of the collection.
        #[serde(default = "get_default_name")]
        pub collection: String,
        /// Selects the keys that start with this prefix. Other keys are not listed.
        pub key_prefix: Option<String>,
        /// Selects the keys that this regular expression matches in full.
        pub key_regex: Option<String>,
        /// Excludes the keys that this regular expression matches in full.
        pub exclude_key_regex: Option<String>,
        /// The field that holds the time of the last change. Use it as the stamp if the index does not store the CAS.
        pub updated_at: Option<String>,
        /// The number of key ranges that are listed concurrently. Each stream also keeps up to 512 key-value reads
        /// in flight, and fewer if their latency rises.
        #[serde(default = "get_default_streams")]
        pub streams: usize,
        /// The maximum number of documents per second that a run reads from Couchbase. `--rate` overrides it.
        pub rate: Option<NonZeroU32>,
        /// If no index lists the keys, use a sequential scan. Each page of keys then reads the whole collection.
        #[serde(default)]
        pub sequential_scan: bool,
        /// The `index` of the connector's `rejectionLog`. With the connector's envelope, it defaults to
        /// `cbes-rejects`. `""` disables the lookup.
        pub rejection_index: Option<String>,
        /// The number of keys per query.
        #[serde(default = "get_default_page_size")]
        pub page_size: usize,
        /// The timeout for one page of keys, for one batch of reads, and for a document lock to expire.
        #[serde(default = "get_default_timeout", with = "crate::config::duration")]
        #[schemars(with = "String")]
        pub timeout: Duration,
    }
}

fn get_default_streams() -> usize {
    4
}

fn get_default_page_size() -> usize {
    10_000
}

fn get_default_timeout() -> Duration {
    Duration::from_secs(60)
}

impl CouchbaseConfig {
    pub fn build_key_filter(&self) -> Result<KeyFilter> {
        let (include, exclude) = (self.key_regex.as_deref(), self.exclude_key_regex.as_deref());
        KeyFilter::new("source", self.key_prefix.as_deref(), include, exclude)
    }

    pub fn is_default_collection(&self) -> bool {
        self.scope == DEFAULT_NAME && self.collection == DEFAULT_NAME
    }

    pub fn validate_values(&self) -> Result<()> {
        for (key, name, punctuation) in [
            ("source.bucket", &self.bucket, "_-%."),
            ("source.scope", &self.scope, "_-%"),
            ("source.collection", &self.collection, "_-%"),
        ] {
            let is_valid = (1..=251).contains(&name.len())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c));
            let cause = format!(
                "must be one unquoted name of 1 to 251 letters, digits and `{punctuation}`, got {name:?}"
            );
            ensure(is_valid, key, cause)?;
        }
        for (key, value, min, max) in
            [("source.streams", self.streams, 1, 64), ("source.page_size", self.page_size, 2, 100_000)]
        {
            let cause = format!("must be between {min} and {max}, got {value}");
            ensure((min..=max).contains(&value), key, cause)?;
        }
        if let Some(path) = &self.updated_at {
            let cause = format!("must be a field path such as `updatedAt` or `audit.changed`, got {path:?}");
            ensure(!path.split('.').any(str::is_empty), "source.updated_at", cause)?;
        }
        ensure(!self.timeout.is_zero(), "source.timeout", "must be greater than zero, such as \"60s\"")?;
        if let Some(name) = &self.rejection_index {
            let cause = format!("must be one index or alias, not a pattern or a list, got {name:?}");
            ensure(!name.contains(['*', ',', ':']), "source.rejection_index", cause)?;
        }
        self.build_key_filter().map(drop)
    }
}
