//! The options of `audit`, `repair`, `sync` and `rebuild`.

use std::num::NonZeroU32;
use std::path::PathBuf;

use crate::error::{Error, Result};
use crate::index::definition::IndexDefinition;
use crate::model::depth::Depth;
use crate::model::partition::Partition;
use crate::model::refusal::GuardOverride;
use crate::report::Command;
use crate::storage::Location;

#[derive(Clone, Default)]
pub struct RunOptions {
    pub operation: Operation,
    /// The default depends on the job's stamps and on `ledger_location`.
    pub depth: Option<Depth>,
    /// Limits the run to these ids.
    pub id_input: Option<IdInput>,
    pub output_location: Option<Location>,
    /// Set for a partition of a group. Its report goes only there, and it sends no notifications.
    /// `output_location` is then the location of the group's merged report.
    pub group_report_location: Option<Location>,
    /// The default depends on the start time.
    pub sample_slot: Option<u64>,
    pub partition: Option<Partition>,
    pub ledger_location: Option<Location>,
    /// The memory limit of the join.
    pub memory_bytes: usize,
    /// Documents per second on each server.
    pub rate: Option<NonZeroU32>,
    pub overrides: Vec<GuardOverride>,
}

#[derive(Clone, Default)]
pub enum Operation {
    #[default]
    Audit,
    Repair,
    Sync,
    Rebuild(RebuildOptions),
}

#[derive(Clone)]
pub enum IdInput {
    /// One id per line.
    File(PathBuf),
    Stdin,
    /// The unrepaired findings of an earlier report.
    Report(Location),
}

#[derive(Clone)]
pub struct RebuildOptions {
    pub mapping_path: Option<PathBuf>,
    /// The content of the file at `mapping_path`.
    pub definition: IndexDefinition,
    /// Build no index, and only finish a rebuild that was interrupted after its swap.
    pub is_finish_only: bool,
}

impl RunOptions {
    /// `sync` and `rebuild` always compare whole documents, and `sync` reads its ids from standard input.
    pub fn new(operation: Operation, memory_bytes: usize) -> Self {
        let depth = matches!(operation, Operation::Sync | Operation::Rebuild(_)).then_some(Depth::Full);
        let id_input = matches!(operation, Operation::Sync).then_some(IdInput::Stdin);
        Self { operation, depth, id_input, memory_bytes, ..Self::default() }
    }

    pub(super) fn validate(&self) -> Result<()> {
        let is_unrestricted_audit =
            matches!(self.operation, Operation::Audit) && self.id_input.is_none() && self.partition.is_none();
        if self.depth == Some(Depth::Counts) && !is_unrestricted_audit {
            let cause = "--depth counts compares only document counts, so it cannot be used with `repair`, --ids, \
                         --from or --partition";
            return Err(Error::usage(cause).with_advice("Use --depth stamps."));
        }
        Ok(())
    }
}

impl Operation {
    pub fn to_command(&self) -> Command {
        match self {
            Self::Audit => Command::Audit,
            Self::Repair => Command::Repair,
            Self::Sync => Command::Sync,
            Self::Rebuild(_) => Command::Rebuild,
        }
    }
}
