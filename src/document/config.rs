//! The `[document]` section of a job.

use schemars::JsonSchema;
use serde::Deserialize;

use super::envelope::Envelope;
use super::projection::Projection;
use super::transform::Transform;
use crate::error::{Error, Result};
use crate::util::cancellation::Cancellation;

/// How a source document becomes the indexed document. `transform`, `fields` and `envelope` apply in that order.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct DocumentConfig {
    /// A jq program, in which `$id` is the document id. If it has no output, the document is not indexed.
    pub transform: Option<String>,
    /// The dotted paths that are indexed. By default, all fields are indexed.
    pub fields: Option<Vec<String>>,
    /// The wrapper that the live indexer puts around each document. `ignore`, `volatile` and the index's stamps
    /// use the indexed paths, such as `doc.price` and `meta.cas`.
    pub envelope: Option<EnvelopeKind>,
    /// The connector's `metadataFieldName`. The default is `meta`, and `""` means no metadata.
    pub metadata_field: Option<String>,
    /// The connector's `documentContentAtTopLevel`: the content is not nested under `doc`.
    pub content_at_top_level: bool,
    /// The connector's `wrapCounters`: a counter is indexed as `{"value": n}`.
    pub wrap_counters: bool,
    /// Paths that the index owns. They are not compared, and a repair preserves their indexed values.
    pub ignore: Vec<String>,
    /// Paths that are not compared, and that a repair writes from the source.
    pub volatile: Vec<String>,
    /// Paths that the indexer computes from the source in a way that the job does not describe. They are
    /// not compared. A repair cannot build them, so it writes no document.
    pub opaque: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum EnvelopeKind {
    /// `{"doc": {...}, "meta": {...}}`, as Couchbase's Elasticsearch connector writes it.
    CouchbaseConnector,
}

impl DocumentConfig {
    /// Validates the keys that describe the envelope.
    pub fn validate(&self) -> Result<()> {
        let envelope_keys = [
            ("document.metadata_field", self.metadata_field.is_some()),
            ("document.content_at_top_level", self.content_at_top_level),
            ("document.wrap_counters", self.wrap_counters),
        ];
        if let Some((key, _)) = envelope_keys.iter().find(|(_, is_set)| *is_set && self.envelope.is_none()) {
            return Err(Error::job(key, "this key applies only to the connector's envelope")
                .with_advice("Add envelope = \"couchbase-connector\", or remove the key."));
        }
        if !self.content_at_top_level && self.metadata_field.as_deref() == Some("doc") {
            let cause = "cannot be `doc`, because that field holds the content";
            return Err(Error::job("document.metadata_field", cause)
                .with_advice("Set it to the connector's metadataFieldName."));
        }
        Ok(())
    }

    /// `cancellation` interrupts a running transform.
    pub fn build_projection(&self, cancellation: &Cancellation) -> Result<Projection> {
        let transform = self.transform.as_deref().map(Transform::compile).transpose()?;
        let transform = transform.map(|transform| transform.with_cancellation(cancellation.clone()));
        let envelope = self.build_envelope();
        Ok(Projection { envelope, ..Projection::new(transform, self.fields.as_deref()) })
    }

    pub fn build_envelope(&self) -> Option<Envelope> {
        self.envelope.map(|EnvelopeKind::CouchbaseConnector| Envelope {
            metadata_field: Some(self.metadata_field.as_deref().unwrap_or("meta"))
                .filter(|name| !name.is_empty())
                .map(String::from),
            content_at_top_level: self.content_at_top_level,
            wrap_counters: self.wrap_counters,
        })
    }
}
