//! A pass compares the whole source with the new index, and repairs each difference immediately.

use super::removals::{DeleteBudget, select_deletable_orphans};
use super::session::Rebuild;
use crate::engine::context::RunContext;
use crate::engine::guard::{GuardOptions, Guards, PreflightSchedule};
use crate::engine::repair::direct::DirectRepairer;
use crate::engine::repair::driver::WriteDriver;
use crate::engine::scan::{ScanRequest, find_candidates};
use crate::engine::stats::Totals;
use crate::engine::write_context::LeaseSession;
use crate::error::Result;
use crate::index::{IndexReader, IndexWriter};
use crate::model::depth::Depth;
use crate::model::finding::Finding;
use crate::model::refusal::Refusal;
use crate::reconcile::compare::candidate::{DriftCandidate, LookupRequest};
use crate::reconcile::compare::digest::Content;
use crate::reconcile::plan::OrphanPolicy;
use crate::util::spill::SpillQueue;

/// The new index, and how to write to it.
#[derive(Clone, Copy)]
pub(super) struct Target<'a> {
    pub index: &'a dyn IndexReader,
    pub writer: &'a dyn IndexWriter,
    /// `None` before the swap.
    pub lease: Option<LeaseSession<'a>>,
    /// The index that it replaces, unless that has been deleted.
    pub old: Option<&'a dyn IndexReader>,
    pub delete_budget: &'a DeleteBudget,
}

pub(super) struct PassResult {
    pub totals: Option<Totals>,
    /// Set if the deletes exceeded the target's budget, in which case none was sent.
    pub refused_deletes: Option<(Refusal, SpillQueue<LookupRequest>)>,
}

pub(super) fn get_cheapest_depth(context: &RunContext<'_>) -> Depth {
    if context.reader.comparison.shared_stamps.has_any() { Depth::Stamps } else { Depth::Full }
}

/// Runs one pass.
pub(super) async fn reconcile_index(
    rebuild: &Rebuild<'_>,
    target: Target<'_>,
    depth: Depth,
    mut on_findings: impl FnMut(Vec<Finding>) -> Result<()>,
) -> Result<PassResult> {
    let (shutdown, report) = (&rebuild.context.shutdown, rebuild.report);
    rebuild.reset_scan_counts();
    let run_pass = async |driver: &WriteDriver<'_>| {
        shutdown.run_until_shutdown(rebuild.refresh_index(target.index)).await?;
        let (stats, candidates) =
            report.record_scan(find_candidates(driver.context, ScanRequest::default()).await)?;
        driver.guards.set_scanned_totals(stats.totals);
        let (mut writes, mut orphans) = (SpillQueue::default(), SpillQueue::default());
        for candidate in candidates.into_values() {
            let DriftCandidate { request, source, copy, .. } = candidate?;
            let is_orphan = copy.is_some() && source.is_none_or(|source| source.content == Content::Dropped);
            if is_orphan { orphans.push(&request)? } else { writes.push(&request)? }
        }
        let deletes =
            shutdown.run_until_shutdown(select_deletable_orphans(rebuild, orphans, target.old)).await?;
        report.record_writes(driver.converge_all(writes, &mut on_findings).await)?;
        if let Err(refusal) = target.delete_budget.reserve(deletes.len()) {
            return Ok(PassResult { totals: stats.totals, refused_deletes: Some((refusal, deletes)) });
        }
        report.record_writes(driver.converge_all(deletes, &mut on_findings).await)?;
        Ok(PassResult { totals: stats.totals, refused_deletes: None })
    };
    run_with_driver(rebuild, target, depth, run_pass).await
}

/// Runs `work` with a write driver for `target`.
pub(super) async fn run_with_driver<T>(
    rebuild: &Rebuild<'_>,
    Target { index, writer, lease, delete_budget, .. }: Target<'_>,
    depth: Depth,
    work: impl AsyncFnOnce(&WriteDriver<'_>) -> Result<T>,
) -> Result<T> {
    let mut context = rebuild.context.with_index(index);
    // This run either loaded the index from this job or validated the job against it, so its orphans are safe to delete.
    (context.settings.depth, context.settings.orphans) = (depth, OrphanPolicy::Delete);
    // No indexer writes to the index until the alias points to it.
    context.reader.tracks_transactions = index.topology().is_alias();
    let mut policy = rebuild.policy.clone();
    (policy.limits.allow_writes, policy.limits.allow_deletes) = (Some(u64::MAX), Some(delete_budget.limit));
    let options = GuardOptions {
        schedule: PreflightSchedule::Prevalidated,
        versioning: rebuild.write_context.versioning,
        is_gated: lease.is_some_and(|lease| lease.outbox.gate.is_some()),
        earlier_refusals: rebuild.refusals.lock().clone(),
    };
    let repairer = DirectRepairer::new(&context, writer, rebuild.write_context, lease);
    let driver = WriteDriver::new(&context, Guards::new(&context, policy, options), repairer, lease);
    let result = Box::pin(work(&driver)).await;
    *rebuild.refusals.lock() = driver.guards.list_refusals();
    context.close_index().await;
    result
}
