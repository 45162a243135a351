//! The top level of a job, and the sections that belong to no other module. Field comments become the
//! descriptions in the JSON Schema, so they are written for operators.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::config::duration;
use crate::document::config::DocumentConfig;
use crate::index::elasticsearch::config::IndexConfig;
use crate::kv::config::{CacheConfig, GateConfig};
use crate::reconcile::plan::OrphanPolicy;
use crate::report::config::ReportConfig;
use crate::source::registry::AnySourceConfig;
use crate::util::time::Timestamp;

/// One source, one alias, and how to compare and repair them.
#[derive(Clone, Debug, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Job {
    /// The name of the job's reports and lease. It may contain letters, digits, `.`, `_` and `-`.
    pub name: String,
    pub source: AnySourceConfig,
    pub index: IndexConfig,
    #[serde(default)]
    pub document: DocumentConfig,
    #[serde(default)]
    pub compare: CompareConfig,
    #[serde(default)]
    pub repair: RepairConfig,
    pub gate: Option<GateConfig>,
    pub cache: Option<CacheConfig>,
    #[serde(default)]
    pub report: ReportConfig,
}

/// How much to compare, and when a difference counts as drift.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct CompareConfig {
    /// The ratio of documents whose content is compared at depth `sample`. The sample has at least 1,000 documents.
    pub sample: f64,
    /// The interval between runs. The sample rotates once per interval.
    #[serde(with = "duration")]
    #[schemars(with = "String")]
    pub every: Duration,
    /// The live indexer's normal lag. trueup waits this long before it rechecks a difference.
    #[serde(with = "duration")]
    #[schemars(with = "String")]
    pub settle: Duration,
    /// Continue at depth `full` if the sample finds a mismatch.
    pub escalate: bool,
}

impl CompareConfig {
    /// Returns the number of `every` intervals since the epoch, which selects the sampled ids.
    pub fn get_sample_slot(&self, time: Timestamp) -> u64 {
        time.0.unsigned_abs() / self.every.as_millis() as u64
    }
}

impl Default for CompareConfig {
    fn default() -> Self {
        Self {
            sample: 0.01,
            every: Duration::from_secs(86_400),
            settle: Duration::from_secs(15),
            escalate: false,
        }
    }
}

/// The limits of a repair.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct RepairConfig {
    /// What to do with documents that are in the index but not in the source.
    pub orphans: OrphanPolicy,
    /// Refuse to write or delete more than this ratio of the documents.
    pub max_share: f64,
    /// Refuse to delete more documents than this.
    pub max_deletes: u64,
    /// How long a run may write after it last renewed its lease. After a crash, the next run waits this long.
    #[serde(with = "duration")]
    #[schemars(with = "String")]
    pub lease: Duration,
}

impl Default for RepairConfig {
    fn default() -> Self {
        Self {
            orphans: OrphanPolicy::Report,
            max_share: 0.1,
            max_deletes: 1_000,
            lease: Duration::from_secs(15),
        }
    }
}
