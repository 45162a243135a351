//! The job's `[index]` section.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::config::secret::Secret;
use crate::config::server::server_config;
use crate::reconcile::compare::comparison::{IndexStamps, Versioning};

server_config! {
    /// The Elasticsearch or OpenSearch alias, and how the live indexer writes to it.
    /// The CAs in `ca_file` are trusted in addition to the system's.
    #[derive(Clone, Debug, Deserialize, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct IndexConfig {
        /// A URL such as `https://search:9200`, or a list of one cluster's nodes. A run fails over to the next node.
        pub url: Option<Urls>,
        /// The id of an Elastic Cloud deployment, instead of `url`.
        pub cloud_id: Option<String>,
        /// The user name for basic authentication.
        pub username: Option<String>,
        /// The `encoded` form of an API key.
        pub api_key: Option<Secret>,
        /// Signs requests for Amazon OpenSearch Service in this region, with the environment's AWS credentials.
        pub aws_region: Option<String>,
        /// One alias, or one concrete index.
        pub alias: String,
        /// The alias that accepts writes, if it differs from `alias`.
        pub write_alias: Option<String>,
        /// The version type that the live indexer writes with. It has no default, and a repair requires it.
        pub versioning: Option<Versioning>,
        /// The indexed field that holds the source's version. An internal `_version` is never used as a stamp.
        pub version: Option<String>,
        /// The indexed field that holds the source's update time.
        pub updated_at: Option<String>,
        /// The time zone of indexed times that have no offset, such as `Europe/Paris`. The default is UTC.
        pub time_zone: Option<String>,
        /// The field that the indexer routes by. It does not have to be in `document.fields`.
        pub routing: Option<String>,
        /// The index for a missing document if the alias has several, such as `orders-{created_at:%Y.%m}`.
        pub target: Option<String>,
        /// The ingest pipeline that the indexer writes through.
        pub pipeline: Option<String>,
        /// Declares that `document.transform`, `ignore` and `volatile` account for every change by ingest pipelines.
        #[serde(default)]
        pub trust_pipelines: bool,
        /// The timeout for each request.
        #[serde(default = "get_default_timeout", with = "crate::config::duration")]
        #[schemars(with = "String")]
        pub timeout: Duration,
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a URL in quotes, or a list of URLs")]
#[schemars(inline)]
pub enum Urls {
    /// One URL, or several separated by commas or whitespace, as in an environment variable or a file.
    Text(Secret),
    List(Vec<Secret>),
}

impl Urls {
    pub fn iterate_urls(&self) -> impl Iterator<Item = &str> {
        let texts = match self {
            Self::Text(text) => std::slice::from_ref(text),
            Self::List(texts) => texts,
        };
        texts.iter().flat_map(|text| split_urls(text.expose()))
    }
}

/// Splits only before a scheme, since a password may contain a comma.
fn split_urls(text: &str) -> impl Iterator<Item = &str> {
    let is_separator = |character: char| character == ',' || character.is_whitespace();
    let begins_url = move |offset: &usize| {
        ["http://", "https://"].iter().any(|scheme| text[offset + 1..].starts_with(scheme))
    };
    let boundaries = text.match_indices([',', ' ', '\t', '\n']).map(|(offset, _)| offset).filter(begins_url);
    let mut start = 0;
    let urls = boundaries.chain([text.len()]).map(move |end| &text[std::mem::replace(&mut start, end)..end]);
    urls.map(move |url| url.trim_matches(is_separator)).filter(|url| !url.is_empty())
}

fn get_default_timeout() -> Duration {
    Duration::from_secs(60)
}

impl IndexConfig {
    pub fn to_stamps(&self) -> IndexStamps {
        let external = self.versioning == Some(Versioning::External);
        IndexStamps {
            external,
            version_field: self.version.clone().filter(|_| !external),
            updated_at_field: self.updated_at.clone(),
        }
    }
}
