//! The sections of `report.json` that only `sync` and `rebuild` write.

use serde::{Deserialize, Serialize};

/// Counts of the input lines of `sync`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SyncStats {
    pub read: u64,
    /// Duplicates of an id that was still queued.
    pub merged: u64,
    /// Ids for which the gate already held the source's fingerprint.
    pub skipped: u64,
    /// Ids that were read but not processed when the run ended.
    pub unfinished: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct RebuildStats {
    pub old_index: String,
    pub new_index: String,
    pub loaded: u64,
    /// Documents written to the new index between the load and the swap.
    pub caught_up: u64,
    pub swapped: bool,
    /// The command that moves the alias back to the old index.
    pub back_command: Option<String>,
    /// The old index's other aliases, which move together with the job's alias.
    pub other_aliases: Vec<String>,
    /// Writes that the old index applied after the swap.
    pub old_index_writes: u64,
    /// Documents that were written in both indices around the swap, and whose `ignore` fields differ.
    pub ignore_conflicts: u64,
}
