//! One drifted document. A finding is a line of `drift.ndjson`, so its serialized names are a stored format.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use strum::{Display, VariantArray};

use super::stamp::Stamp;
use crate::util::time::Timestamp;

/// Starts a `detail` that comes from the indexer's rejection log. A finding has no key for the origin of its
/// detail, and stored findings are read again, so this tag is part of the stored format and must not change.
const REJECTION_LOG_TAG: &str = "the connector logged a rejection";

/// A finding has the first kind that applies.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display, VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum DriftKind {
    /// The source document cannot be parsed or projected.
    Unreadable,
    /// The index has the document, but the source does not, or the transform drops it.
    Orphaned,
    /// The source has the document, but the index does not.
    Missing,
    /// The copy has the wrong routing or is in the wrong index, or there is an extra copy.
    Misplaced,
    /// The external version is above the source's, so the index rejects the indexer's next writes.
    Ahead,
    /// Both the stamps and the content differ.
    Stale,
    /// The content differs, but the stamps agree or the job has none.
    Mismatched,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display, VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Outcome {
    /// The run does not write, or it ended before this write.
    Found,
    /// The source and the index agreed when they were read again.
    Repaired,
    /// A guard or a repair rule refused the write.
    Refused,
    /// The index rejected the write, or it could not be verified.
    Failed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub id: String,
    pub kind: DriftKind,
    pub outcome: Outcome,
    /// The concrete index that contains the drifted copy.
    pub index: Option<String>,
    /// That copy's routing, or the routing that a missing document should have.
    pub routing: Option<String>,
    /// The shard for this routing, if it can be determined.
    pub shard: Option<u32>,
    pub source_stamp: Option<Stamp>,
    pub index_stamp: Option<Stamp>,
    /// When the source last changed the document.
    pub changed_at: Option<Timestamp>,
    /// The dotted paths that differ.
    pub fields: Vec<String>,
    pub detail: Option<String>,
    /// The values of each of `fields`, if `report.values` is set.
    pub values: Option<BTreeMap<String, FieldValues>>,
}

/// The value of a field on each side, as JSON text that may be truncated. `None` if the field is absent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FieldValues {
    pub source: Option<String>,
    pub index: Option<String>,
}

impl Finding {
    pub fn set_outcome(&mut self, outcome: Outcome, detail: impl fmt::Display) {
        (self.outcome, self.detail) = (outcome, Some(detail.to_string()));
    }

    /// Records that the index rejected the indexer's write. `description` continues the sentence that
    /// `REJECTION_LOG_TAG` starts.
    pub fn set_rejection_log_detail(&mut self, description: &str) {
        self.detail = Some(format!("{REJECTION_LOG_TAG} {description}"));
    }

    pub fn has_rejection_log_detail(&self) -> bool {
        self.detail.as_ref().is_some_and(|detail| detail.starts_with(REJECTION_LOG_TAG))
    }
}
