//! Selects the command to suggest after a run.

use std::mem::discriminant;

use super::options::{IdInput, Operation, RebuildOptions, RunOptions};
use crate::commands::next_command::{Action, Flag};
use crate::model::depth::Depth;
use crate::model::finding::{DriftKind, Outcome};
use crate::model::refusal::{Guard, GuardOverride};
use crate::reconcile::guard::exceeds_max_share;
use crate::report::{Command, RefusalRecord, Report, Status};
use crate::storage::Location;

/// A repair with a higher ratio of mismatched documents would be refused as a wrong projection.
const MAX_MISMATCHED_RATIO: f64 = 0.1;

pub struct FinishedRun<'a> {
    pub options: &'a RunOptions,
    pub report: &'a Report,
    pub report_location: &'a Location,
    /// True if the job and both systems allow `repair`.
    pub can_repair: bool,
}

impl FinishedRun<'_> {
    pub fn select_next_action(&self) -> Option<Action> {
        if self.indicates_misconfiguration() {
            return Some(Action::CheckRepair);
        }
        let (command, mut flags) = match &self.options.operation {
            Operation::Rebuild(rebuild) => (Command::Rebuild, self.select_rebuild_flags(rebuild)?),
            _ => self.select_follow_up_run()?,
        };
        flags.extend(self.options.rate.map(Flag::Rate));
        Some(Action::Run(command, flags))
    }

    /// Returns true if the drift is more likely caused by the job than by the data, so that writing would not help.
    fn indicates_misconfiguration(&self) -> bool {
        let report = self.report;
        use Guard::{Deletes, EmptySource, OpenTransaction, Writes};
        let is_about_job = |refusal: &RefusalRecord| {
            !matches!(refusal.guard, Writes | Deletes | EmptySource | OpenTransaction)
        };
        let mismatched_count =
            report.get_kind_count(DriftKind::Mismatched) + report.estimated_remaining.unwrap_or(0);
        let has_many_mismatches = report.command == Command::Audit
            && report
                .get_document_total()
                .is_some_and(|total| exceeds_max_share(mismatched_count, MAX_MISMATCHED_RATIO, total));
        report.status == Status::Drift && (has_many_mismatches || report.refusals.iter().any(is_about_job))
    }

    fn select_follow_up_run(&self) -> Option<(Command, Vec<Flag>)> {
        let report = self.report;
        let kept_orphan_count =
            if report.deletes_orphans { 0 } else { report.get_kind_count(DriftKind::Orphaned) };
        let repairable_count = report.count_findings()
            - kept_orphan_count
            - report.get_kind_count(DriftKind::Ahead)
            - report.get_kind_count(DriftKind::Unreadable);
        let command = if self.can_repair { Command::Repair } else { Command::Audit };
        let from_this_report = vec![Flag::From(self.report_location.clone())];
        Some(match report.status {
            Status::InSync | Status::Repaired | Status::Incomplete => return None,
            Status::Drift if !report.refusals.is_empty() => (Command::Repair, self.select_retry_flags()?),
            Status::Drift if report.counts_differ => (Command::Audit, Vec::new()),
            Status::Drift if report.estimated_remaining > Some(0) => {
                (command, vec![Flag::Depth(Depth::Full)])
            }
            Status::Drift if report.get_outcome_count(Outcome::Failed) > 0 => (command, from_this_report),
            Status::Drift if report.command == Command::Audit && repairable_count > 0 && self.can_repair => {
                (command, from_this_report)
            }
            Status::Drift => return None,
        })
    }

    /// Returns the flags that repeat this run with the volume limits raised.
    fn select_retry_flags(&self) -> Option<Vec<Flag>> {
        let RunOptions { depth, id_input, partition, ledger_location, .. } = self.options;
        let partial_sample = self.report.sample.filter(|sample| sample.sampled < sample.population);
        // An open transaction ends by itself, so that refusal needs no override.
        let refusals = self.report.refusals.iter().filter(|refusal| refusal.guard != Guard::OpenTransaction);
        Some(Vec::from_iter(itertools::chain!(
            depth.map(Flag::Depth),
            partial_sample.map(|sample| Flag::SampleSlot(sample.slot)),
            id_input.clone().map(|input| match input {
                IdInput::File(path) => Flag::Ids(path),
                IdInput::Stdin => Flag::From(self.report_location.clone()),
                IdInput::Report(location) => Flag::From(location),
            }),
            partition.map(Flag::Partition),
            ledger_location.clone().map(Flag::State),
            self.raise_volume_limits(refusals)?,
        )))
    }

    fn select_rebuild_flags(&self, rebuild: &RebuildOptions) -> Option<Vec<Flag>> {
        let report = self.report;
        let (has_failed, is_refused) = (report.error.is_some(), !report.refusals.is_empty());
        let flag = match report.rebuild.as_ref()?.swapped {
            true if has_failed || is_refused => Some(Flag::Finish),
            false if is_refused && !has_failed => rebuild.mapping_path.clone().map(Flag::Mapping),
            _ => return None,
        };
        Some(flag.into_iter().chain(self.raise_volume_limits(report.refusals.iter())?).collect())
    }

    /// Returns this run's overrides, with the limits that `refusals` require. Returns `None` if a refusal is not
    /// about volume, because a `--trust-*` flag is repeated but never suggested.
    fn raise_volume_limits<'a>(
        &self,
        refusals: impl Iterator<Item = &'a RefusalRecord>,
    ) -> Option<Vec<Flag>> {
        let mut overrides = self.options.overrides.clone();
        for refusal in refusals {
            let required = refusal.guard_override.as_ref().filter(|required| {
                matches!(required, GuardOverride::AllowWrites(_) | GuardOverride::AllowDeletes(_))
            })?;
            overrides.retain(|existing| discriminant(existing) != discriminant(required));
            overrides.push(required.clone());
        }
        Some(overrides.into_iter().map(Flag::Override).collect())
    }
}
