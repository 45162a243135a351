//! What the steps of a rebuild have in common.

use parking_lot::Mutex;

use crate::commands::report_builder::ReportBuilder;
use crate::engine::context::RunContext;
use crate::engine::guard::WritePolicy;
use crate::engine::state::journal::AliasSwap;
use crate::engine::state::recovery::JournalRecovery;
use crate::engine::write_context::{LeaseSession, WriteContext};
use crate::error::{Error, Result};
use crate::index::IndexReader;
use crate::index::admin::{IndexAdmin, OpenedIndex};
use crate::model::refusal::Refusal;
use crate::report::stats::RebuildStats;

pub(super) struct Rebuild<'a> {
    /// Reads the index that the alias pointed to at the start of the run.
    pub context: &'a RunContext<'a>,
    pub write_context: &'a WriteContext<'a>,
    pub policy: &'a WritePolicy,
    pub admin: &'a dyn IndexAdmin,
    pub lease: LeaseSession<'a>,
    pub recovery: JournalRecovery<'a>,
    pub report: &'a ReportBuilder<'a>,
    /// Any refusal prevents the swap. After the swap, it leaves the rebuild unfinished.
    pub refusals: Mutex<Vec<Refusal>>,
}

impl Rebuild<'_> {
    pub fn refuse(&self, refusal: Refusal) {
        self.refusals.lock().push(refusal);
    }

    pub fn is_refused(&self) -> bool {
        !self.refusals.lock().is_empty()
    }

    pub async fn open_index(&self, name: &str) -> Result<OpenedIndex<'_>> {
        let opened = self.context.shutdown.run_until_shutdown(self.admin.open_index(name)).await?;
        opened.ok_or_else(|| {
            Error::failed(format!("the index or alias `{name}` was deleted during the run"))
                .with_advice("Find out what deleted it, then run the rebuild again.")
        })
    }

    /// Refreshes the concrete index that `index` reads.
    pub async fn refresh_index(&self, index: &dyn IndexReader) -> Result<()> {
        self.admin.refresh_index(&index.topology().indices.concat()).await
    }

    pub fn reset_stats(&self, AliasSwap { from, to, .. }: &AliasSwap) {
        let stats =
            RebuildStats { old_index: from.clone(), new_index: to.clone(), ..RebuildStats::default() };
        self.report.update(|report| report.rebuild = Some(stats));
    }

    pub fn update_stats(&self, change: impl FnOnce(&mut RebuildStats)) {
        self.report.update(|report| change(report.rebuild.get_or_insert_default()));
    }

    pub fn record_swap(&self, swap: &AliasSwap) {
        let back_command = Some(self.admin.format_swap_command(&swap.to, &swap.from));
        self.update_stats(|stats| (stats.swapped, stats.back_command) = (true, back_command));
    }

    /// A rebuild scans several times, and reports these counts for its last scan only.
    pub fn reset_scan_counts(&self) {
        self.report.update(|report| (report.hashed, report.unchanged, report.excluded) = (0, 0, 0));
    }
}
