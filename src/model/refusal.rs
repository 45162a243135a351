//! A guard's decision not to write, and the override that would allow the write.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The serialized names are stored in `report.json`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Guard {
    EmptySource,
    Projection,
    Versioning,
    Writes,
    Deletes,
    ExcludedRows,
    ForeignDocuments,
    SourceBehind,
    OpenTransaction,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GuardOverride {
    /// Skip the checks that the job matches the indexer.
    TrustJob,
    /// Skip those checks for one dotted field path.
    TrustField(String),
    /// Allow up to this many documents to be written or deleted.
    AllowWrites(u64),
    /// Allow up to this many documents to be deleted.
    AllowDeletes(u64),
}

/// The `Display` text is stored in the report, and as the `detail` of each refused finding.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub guard: Guard,
    /// What the guard found. It starts in lower case and has no final period.
    pub cause: String,
    /// What to do, in whole sentences.
    pub advice: String,
    /// `None` if the guard cannot be overridden.
    pub guard_override: Option<GuardOverride>,
}

impl Refusal {
    pub fn new(guard: Guard, cause: impl Into<String>, advice: impl Into<String>) -> Self {
        Self { guard, cause: cause.into(), advice: advice.into(), guard_override: None }
    }

    pub fn with_override(self, guard_override: GuardOverride) -> Self {
        Self { guard_override: Some(guard_override), ..self }
    }

    pub fn empty_source() -> Self {
        let cause = "the source is empty and the index is not";
        Self::new(Guard::EmptySource, cause, "Check the source's table, filter and privileges.")
    }

    pub fn for_open_transaction(timeout: Duration) -> Self {
        let cause = format!(
            "a transaction that writes to the source stayed open for source.timeout ({}), and may have indexed \
             uncommitted data",
            humantime::format_duration(timeout)
        );
        let advice = "End that transaction or raise source.timeout, then run again.";
        Self::new(Guard::OpenTransaction, cause, advice)
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}. {}", self.cause, self.advice)
    }
}
