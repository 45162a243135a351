//! The interface of a job's `[source]` section.

use std::fmt::Debug;
use std::num::NonZeroU32;
use std::sync::Arc;

use async_trait::async_trait;
use serde::de::DeserializeOwned;
use toml::de::ValueDeserializer;

use super::context::{JobSettings, SourceContext};
use super::infer::RecordSample;
use super::{Source, SourceCapabilities};
use crate::config::draft::Draft;
use crate::error::Result;

/// The parsed `[source]` section of one kind of source.
#[async_trait]
pub trait SourceConfig: Debug + Send + Sync + 'static {
    /// Runs the checks that need no connection.
    fn validate(&self, _job: JobSettings<'_>) -> Result<()> {
        Ok(())
    }

    async fn connect(&self, context: &SourceContext<'_>) -> Result<Box<dyn Source>>;

    /// The most documents per second to read from the source, given the rate `requested` for the run.
    fn get_rate_limit(&self, requested: Option<NonZeroU32>) -> Option<NonZeroU32> {
        requested
    }

    /// Whether a value that is not a JSON object is excluded from the index. Otherwise it is `unreadable`.
    fn skips_non_objects(&self) -> bool {
        false
    }

    /// The job's own query. The preflight uses its literals to recognize documents that belong to another job.
    fn get_query(&self) -> Option<&str> {
        None
    }

    /// For `init`: reads the records that have `ids`, which were sampled from the index. Unless
    /// `is_id_given`, `source.id` is a placeholder, and each field that could contain the ids is searched.
    async fn sample_records(&self, ids: &[&str], is_id_given: bool) -> Result<RecordSample>;

    /// For `init`: sets the keys that can be inferred from the ids sampled from the index.
    fn infer_from_ids(&self, _draft: &mut Draft, _indexed_ids: &[&str]) {}

    /// For `init`: adds TODOs and examples for this source's keys, after the drafted job has connected.
    fn annotate_draft(&self, _draft: &mut Draft, _capabilities: &SourceCapabilities) {}
}

/// Deserializes a `[source]` section from which `kind` was removed.
pub fn parse_config<T: SourceConfig + DeserializeOwned>(
    value: ValueDeserializer<'_>,
) -> Result<Arc<dyn SourceConfig>, toml::de::Error> {
    Ok(Arc::new(T::deserialize(value)?))
}
