//! The job's `[source]` section for `kind = "postgres"`.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::config::secret::Secret;
use crate::config::server::server_config;

server_config! {
    /// A PostgreSQL table, view or query. `password` and the PEM files override those of the URL, and
    /// `ca_file` replaces the system's CAs.
    #[derive(Clone, Debug, Deserialize, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct PostgresConfig {
        /// `postgres://user:password@host:5432/database`. It may be a replica.
        pub url: Secret,
        /// The URL of the primary, if `url` is a replica. Rechecks and repairs read from it.
        pub confirm_url: Option<Secret>,
        /// The table or view, as `name` or `schema.name`.
        pub table: Option<String>,
        /// A `select` statement that returns one row per document, instead of `table`.
        pub query: Option<String>,
        /// The column that contains the document's id, of a type such as text, integer, numeric or uuid.
        pub id: String,
        /// A JSON column that contains the document. If it is not set, the row's columns are the document.
        pub document: Option<String>,
        /// An integer column that increases with each change.
        pub version: Option<String>,
        /// A column that contains the time of the last change.
        pub updated_at: Option<String>,
        /// Allows writes from a source that is not known to be current and complete, such as a materialized view.
        #[serde(default)]
        pub authoritative: bool,
        /// How long to wait for a response, the next page of a scan, a replica's replay or an open transaction.
        #[serde(default = "get_default_timeout", with = "crate::config::duration")]
        #[schemars(with = "String")]
        pub timeout: Duration,
    }
}

fn get_default_timeout() -> Duration {
    Duration::from_secs(300)
}
