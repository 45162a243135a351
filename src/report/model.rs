//! The result of a run. It is serialized as `report.json`, so its field names are a stored format.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use strum::{Display, VariantArray};

use super::refusal::RefusalRecord;
use super::stats::{RebuildStats, SyncStats};
use crate::error::Result;
use crate::model::depth::Depth;
use crate::model::finding::{DriftKind, Outcome};
use crate::model::invalidation::InvalidationStats;
use crate::model::partition::Partition;
use crate::util::progress::Phase;
use crate::util::time::{Clock, Timestamp};

/// The version of the files in a report directory. Adding a key does not increase it.
pub const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Command {
    #[default]
    Audit,
    Repair,
    Sync,
    Rebuild,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, Serialize, Deserialize, VariantArray)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Status {
    InSync,
    Repaired,
    Drift,
    /// The run failed or was stopped, so it has no verdict.
    #[default]
    Incomplete,
}

impl Status {
    pub fn exit_code(self) -> u8 {
        match self {
            Self::InSync | Self::Repaired => 0,
            Self::Drift => 1,
            Self::Incomplete => 3,
        }
    }
}

/// `docs/reports.md` describes each key.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub format: u32,
    pub name: String,
    pub run_id: String,
    pub command: Command,
    pub alias: String,
    pub indices: Vec<String>,
    /// The total shard count of `indices`.
    pub shards: u64,
    /// The routing that the alias applies to every document.
    pub alias_routing: Option<String>,
    /// The indexed fields that hold a stamp, and therefore differ in every stale document.
    pub stamp_fields: Vec<String>,
    /// The paths in `ignore`, `volatile` and `opaque`, which were not compared.
    pub excluded_fields: Vec<String>,
    /// Each `--trust-*` and `--allow-*` flag that was given, with its value.
    pub overrides: Vec<String>,
    /// A hash of the job's keys and values, excluding secrets.
    pub job_hash: Option<String>,
    pub source_host: Option<String>,
    pub source_database: Option<String>,
    /// The reasons why the source may be stale or incomplete.
    pub source_limitations: Vec<String>,
    /// The shards that have a replica which differs from the primary.
    pub diverged_shards: Vec<String>,
    /// Whether the job has `repair.orphans = "delete"`.
    pub deletes_orphans: bool,
    pub status: Status,
    pub depth: Depth,
    /// Whether the run started at depth `sample`, and continued at `full` after a mismatch.
    pub escalated: bool,
    /// The number of ids, if the run was limited to a list.
    pub listed: Option<u64>,
    /// Set if the report covers one partition of a run.
    pub partition: Option<Partition>,
    /// The number of partitions that were merged into this report.
    pub parts: Option<u32>,
    pub source_count: Option<u64>,
    pub index_count: Option<u64>,
    /// The document count of the whole alias, if the run was limited to a list of ids.
    pub index_total: Option<u64>,
    /// The verdict of depth `counts`.
    pub counts_differ: bool,
    /// Documents whose content was compared.
    pub hashed: u64,
    /// Documents that were not read, because the ledger shows them unchanged.
    pub trusted: u64,
    /// Why `--state` did not skip any read.
    pub ledger_unused: Option<String>,
    pub drift: BTreeMap<DriftKind, u64>,
    pub outcomes: BTreeMap<Outcome, u64>,
    /// Ids that differed in the scan and matched at the recheck.
    pub settled: u64,
    /// Ids that differed, and changed on both sides at every recheck. They do not affect the status.
    pub inconclusive: u64,
    /// Listed ids that neither side has.
    pub absent: u64,
    /// Open findings of earlier runs that this run checked again.
    pub rechecked: u64,
    /// Why some open findings of earlier runs could not be read.
    pub open_findings_error: Option<String>,
    /// Ids for which this run deleted a copy, planned or not.
    pub deleted: u64,
    pub unchanged: u64,
    pub newer: u64,
    pub excluded: u64,
    pub ignored_orphans: u64,
    pub replayed: u64,
    pub sample: Option<SampleCoverage>,
    pub estimated_remaining: Option<u64>,
    pub estimated_remaining_bounds: Option<Bounds>,
    pub lag: Option<Lag>,
    /// Set if the job has a `[gate]` or a `[cache]`, and the command can write.
    pub invalidation: Option<InvalidationStats>,
    pub signals: Option<SyncStats>,
    pub rebuild: Option<RebuildStats>,
    pub causes: Vec<Cause>,
    pub refusals: Vec<RefusalRecord>,
    pub next_command: Option<String>,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
    pub seconds: f64,
    /// Seconds in each phase.
    pub timings: BTreeMap<Phase, f64>,
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SampleCoverage {
    pub share: f64,
    pub slot: u64,
    /// The documents whose stamps match. Only a content comparison can detect drift in them.
    pub population: u64,
    pub sampled: u64,
    pub drifted: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bounds {
    pub low: u64,
    pub high: u64,
}

/// The ages of the source changes that the index has not received.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Lag {
    pub median_seconds: f64,
    pub p99_seconds: f64,
    pub max_seconds: f64,
}

/// A likely cause of drift. In its texts, backticks enclose identifiers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cause {
    pub pattern: Pattern,
    /// The number of findings that match the pattern.
    pub findings: u64,
    pub kinds: Vec<DriftKind>,
    /// The time window (`FIRST..LAST`), field, routing, shard or message that the findings have in common.
    pub subject: Option<String>,
    pub title: String,
    pub evidence: String,
    pub advice: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pattern {
    Outage,
    Backlog,
    Field,
    Routing,
    Shard,
    Mapping,
    Reason,
    /// The findings have only their drift kind in common.
    #[serde(other)]
    Kind,
}

impl Report {
    /// Creates a report that has no verdict yet.
    pub fn new(name: &str, run_id: &str, command: Command, alias: &str, clock: &Clock) -> Self {
        Self {
            format: FORMAT_VERSION,
            name: name.to_owned(),
            run_id: run_id.to_owned(),
            command,
            alias: alias.to_owned(),
            drift: DriftKind::VARIANTS.iter().map(|&kind| (kind, 0)).collect(),
            outcomes: Outcome::VARIANTS.iter().map(|&outcome| (outcome, 0)).collect(),
            started_at: Some(clock.started_at()),
            ..Self::default()
        }
    }

    /// Sets the end time. If `result` is an error, the status becomes `incomplete` and the findings stay.
    pub fn finish(mut self, result: Result<()>, clock: &Clock) -> Self {
        (self.finished_at, self.seconds) = (Some(clock.now()), clock.elapsed().as_millis() as f64 / 1e3);
        if let Err(error) = result {
            (self.status, self.error) = (Status::Incomplete, Some(error.to_string()));
        }
        self
    }

    pub fn count_findings(&self) -> u64 {
        self.drift.values().copied().fold(0, u64::saturating_add)
    }

    /// Whether the run's scope was every id, as opposed to a list of ids or the input of `sync`.
    pub fn is_full_scope(&self) -> bool {
        self.listed.is_none() && self.command != Command::Sync && !self.is_refused_without_comparison()
    }

    /// Whether a guard ended the run before it compared the alias with the source. Before its swap, a
    /// rebuild compares only the new index.
    pub fn is_refused_without_comparison(&self) -> bool {
        let has_compared = match self.command {
            Command::Sync => true,
            Command::Rebuild if !self.rebuild.as_ref().is_some_and(|rebuild| rebuild.swapped) => false,
            _ => self.source_count.is_some(),
        };
        self.status == Status::Drift && !self.refusals.is_empty() && !has_compared
    }

    pub fn has_full_verdict(&self) -> bool {
        self.status != Status::Incomplete && self.is_full_scope()
    }

    /// Returns the difference between the document counts if depth `counts` reported it as drift, or else 0.
    pub fn get_count_difference(&self) -> u64 {
        let totals = self.source_count.zip(self.index_count).filter(|_| self.counts_differ);
        totals.map_or(0, |(source, index)| source.abs_diff(index))
    }

    /// Counts the drifted documents that have no finding, and that the sample or the document counts imply.
    pub fn count_implied_drift(&self) -> u64 {
        let unexplained_difference = self.get_count_difference().saturating_sub(self.count_findings());
        self.estimated_remaining.unwrap_or(0).saturating_add(unexplained_difference)
    }

    /// Returns the denominator for percentages: the document count of the whole alias, or of this partition.
    pub fn get_document_total(&self) -> Option<u64> {
        let compared = self.source_count.max(self.index_count);
        match self.status {
            Status::Incomplete => None,
            _ if self.is_full_scope() => compared,
            _ => self.index_total.map(|total| total.max(compared.unwrap_or(0))),
        }
    }

    /// Counts the unrepaired findings plus the implied drift. At least 1 if the status is `drift`.
    pub fn count_remaining_drift(&self) -> u64 {
        let unrepaired = self.count_findings().saturating_sub(self.get_outcome_count(Outcome::Repaired));
        unrepaired.saturating_add(self.count_implied_drift()).max((self.status == Status::Drift).into())
    }

    pub fn get_kind_count(&self, kind: DriftKind) -> u64 {
        self.drift.get(&kind).copied().unwrap_or(0)
    }

    pub fn get_outcome_count(&self, outcome: Outcome) -> u64 {
        self.outcomes.get(&outcome).copied().unwrap_or(0)
    }
}
