//! A connection to one alias, with the metadata that is read once on connecting.

use std::sync::Arc;

use parking_lot::Mutex;

use super::alias::{Alias, MemberIndex};
use super::compatibility::inspection::Inspection;
use super::compatibility::rules::Compatibility;
use super::config::IndexConfig;
use super::family::{Family, detect_family};
use super::http::Client;
use super::read::point_in_time::PointInTime;
use super::read::primaries::Primaries;
use super::read::refresh::Refresher;
use super::read::sizing::SizeEstimate;
use crate::document::config::DocumentConfig;
use crate::error::{Error, Result};
use crate::model::records::AliasTopology;
use crate::net::rate_limit::RateLimiter;
use crate::reconcile::compare::comparison::IndexStamps;

pub struct Elasticsearch {
    pub(super) config: IndexConfig,
    pub(super) document: DocumentConfig,
    pub(super) client: Client,
    pub(super) family: Family,
    pub(super) alias: Arc<Alias>,
    pub(super) write_alias: Option<Alias>,
    pub(super) topology: AliasTopology,
    pub(super) stamps: IndexStamps,
    pub(super) inspection: Inspection,
    pub(super) compatibility: Compatibility,
    pub(super) rate_limiter: RateLimiter,
    pub(super) primaries: Primaries,
    pub(super) refresher: Refresher,
    pub(super) sizes: SizeEstimate,
    pub(super) open_points: Mutex<Vec<PointInTime>>,
}

impl Elasticsearch {
    pub async fn connect(config: &IndexConfig) -> Result<Self> {
        Self::connect_with_client(Client::new(config)?, config.clone()).await
    }

    pub(super) async fn connect_with_client(client: Client, config: IndexConfig) -> Result<Self> {
        let alias = Arc::new(Alias::resolve(&client, &config.alias).await?);
        let mut topology = alias.build_topology()?;
        // Writes to a concrete index use its own name.
        let write_alias = match &config.write_alias {
            Some(name) if topology.is_alias() => {
                Some(resolve_write_alias(&client, name, &mut topology).await?)
            }
            _ => None,
        };
        let needs_routing = alias.members.values().any(MemberIndex::needs_routing);
        if needs_routing && config.routing.is_none() && topology.routing.is_none() {
            let cause = format!("the mapping of `{}` requires a routing", alias.name);
            let advice = "Set `index.routing` to the field that the indexer routes by.";
            return Err(Error::job("index.alias", cause).with_advice(advice));
        }
        let family =
            if alias.has_product_header { Family::Elasticsearch } else { detect_family(&client).await? };
        let (inspection, refresher) = futures::try_join!(
            Inspection::fetch(&client, family, &alias, &config),
            Refresher::fetch(&client, family, &alias)
        )?;
        let elasticsearch = Self {
            stamps: config.to_stamps(),
            primaries: Primaries::new(client.clone(), alias.clone()),
            config,
            document: DocumentConfig::default(),
            client,
            family,
            alias,
            write_alias,
            topology,
            inspection,
            compatibility: Compatibility::default(),
            rate_limiter: RateLimiter::default(),
            refresher,
            sizes: SizeEstimate::default(),
            open_points: Mutex::default(),
        };
        Ok(elasticsearch.with_document(&DocumentConfig::default()))
    }

    /// Derives the incompatibilities from the fields that `document` compares and writes. The default is all fields.
    pub fn with_document(mut self, document: &DocumentConfig) -> Self {
        self.topology.fields = self.inspection.build_field_catalog(document);
        let compatibility = self.inspection.check_compatibility(document);
        Self { compatibility, document: document.clone(), ..self }
    }

    /// Reads, and the writes of the writers created afterwards, share the limiter's quota.
    pub fn with_rate_limiter(self, rate_limiter: RateLimiter) -> Self {
        Self { rate_limiter, ..self }
    }

    /// The stamp fields, each with the mapped types whose doc values are exact.
    pub(super) fn iterate_stamp_fields(&self) -> impl Iterator<Item = (&str, &'static [&'static str])> {
        const VERSION_TYPES: &[&str] = &["long", "unsigned_long", "integer", "keyword"];
        let version = self.stamps.version_field.as_deref().map(|field| (field, VERSION_TYPES));
        version.into_iter().chain(self.stamps.updated_at_field.as_deref().map(|field| (field, &["date"][..])))
    }

    /// Whether every index maps `field` as one of `types`, with doc values.
    pub(super) fn has_doc_values(&self, field: &str, types: &[&str]) -> bool {
        self.inspection.mappings.values().all(|mapping| mapping.has_doc_values(field, types))
    }

    /// Call this before a search whose result decides a verdict or a write.
    pub(super) async fn refresh_slow_indices(&self) -> Result<()> {
        self.refresher.refresh_slow_indices(&self.primaries).await
    }
}

/// Resolves `name` and records it in `topology`. Fails unless it writes to an index of `topology`.
async fn resolve_write_alias(client: &Client, name: &str, topology: &mut AliasTopology) -> Result<Alias> {
    const KEY: &str = "index.write_alias";
    let replace_key =
        |error: Error| if error.key.as_deref() == Some("index.alias") { error.with_key(KEY) } else { error };
    let alias = Alias::resolve(client, name).await.map_err(replace_key)?;
    let read_alias = &topology.name;
    let (cause, advice) = match alias.find_write_index() {
        _ if alias.members.contains_key(name) => {
            (format!("`{name}` is an index, not an alias"), "Set `index.write_alias` to an alias.")
        }
        None => {
            (format!("`{name}` has no write index"), "Set `is_write_index` to true on one of its indices.")
        }
        Some(index) if !topology.indices.contains(index) => (
            format!("`{name}` writes to `{index}`, which is not an index of `{read_alias}`"),
            "Use the matching write alias. If a reindex is running, wait until it has moved both aliases.",
        ),
        Some(index) if alias.get_index_routing(index) != topology.routing.as_ref() => (
            format!("`{name}` and `{read_alias}` have different values of `index_routing`"),
            "Give both aliases the same value.",
        ),
        Some(index) => {
            (topology.write_index, topology.write_alias) = (Some(index.clone()), Some(name.to_owned()));
            return Ok(alias);
        }
    };
    Err(Error::job(KEY, cause).with_advice(advice))
}
