//! The statistics that the stages return.

use derive_more::AddAssign;

use crate::error::Result;

/// The result of a stage. `stats` covers the work that was done, even if the stage then failed.
#[must_use]
pub struct StageResult<S, T = ()> {
    pub stats: S,
    /// The input of the next stage.
    pub output: Result<T>,
}

/// Document counts that add up across stages. `docs/reports.md` describes the report key of the same name.
#[derive(Clone, Copy, Default, AddAssign)]
pub struct Counts {
    pub hashed: u64,
    /// The report key is `trusted`.
    pub verified_by_ledger: u64,
    pub unchanged: u64,
    pub newer: u64,
    pub excluded: u64,
    pub ignored_orphans: u64,
    pub settled: u64,
    pub inconclusive: u64,
    pub absent: u64,
    pub rechecked: u64,
    pub replayed: u64,
    pub deleted: u64,
}

/// The number of documents on each side, within the scope of the run.
#[derive(Clone, Copy, Default, AddAssign)]
pub struct Totals {
    pub source: u64,
    pub index: u64,
}

#[derive(Clone, Copy, Default)]
pub struct ScanStats {
    pub counts: Counts,
    /// `None` until both sides have been counted.
    pub totals: Option<Totals>,
    /// If the scope is a list of ids: its length, and the number of documents in the whole alias.
    pub listed_count: Option<u64>,
    pub index_total: Option<u64>,
    /// The verdict of depth `counts`.
    pub counts_differ: bool,
    /// The sample found a mismatch, so the scan was repeated at depth `full`.
    pub is_escalated: bool,
    pub sample: Option<SampleSize>,
    /// Why the stored ledger was not used.
    pub ledger_unused: Option<&'static str>,
}

#[derive(Clone, Copy)]
pub struct SampleSize {
    pub sampled: u64,
    /// The number of documents whose stamps agree, from which the sample was drawn.
    pub population: u64,
}

#[derive(Clone, Copy, Default, AddAssign)]
pub struct ConfirmStats {
    pub counts: Counts,
    /// Source documents that the scan counted without reading them, and that the transform drops.
    pub dropped_count: u64,
    /// Findings that came from the sample.
    pub sample_drift_count: u64,
}
