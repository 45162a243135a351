//! After the swap: repairs the changes that reached only the old index, and invalidates the Redis keys of
//! the documents that the swap changed.

use std::time::Duration;

use futures::FutureExt;
use tokio::time::{Instant, sleep_until};

use super::ignored_fields::{IgnoredFieldWriter, sync_late_ignored_fields};
use super::index_diff::{find_copies_by_id, list_differing_ids};
use super::pass::{Target, get_cheapest_depth, reconcile_index, run_with_driver};
use super::removals::{DeleteBudget, refuse_removals};
use super::session::Rebuild;
use crate::engine::repair::driver::WriteDriver;
use crate::engine::state::journal::AliasSwap;
use crate::error::{Error, Result};
use crate::index::IndexReader;
use crate::index::admin::OpenedIndex;
use crate::model::depth::Depth;
use crate::model::finding::{Finding, Outcome};
use crate::reconcile::compare::candidate::LookupRequest;
use crate::util::progress::Phase;
use crate::util::spill::SpillQueue;

/// The minimum time allowed for a write that resolved the alias before the swap to be applied.
const MIN_IN_FLIGHT_TIME: Duration = Duration::from_secs(1);
/// If any write is applied after the swap, the old index is watched for this multiple of the in-flight time.
const WATCH_FACTOR: u32 = 3;

/// `old_alias_view` reads the old index with the alias's filter and routing. A resumed rebuild has none.
pub(super) async fn catch_up_after_swap(
    rebuild: &Rebuild<'_>,
    swap: &AliasSwap,
    old_alias_view: Option<&dyn IndexReader>,
) -> Result<()> {
    let Rebuild { context, admin, .. } = *rebuild;
    let (alias, settled_at) =
        (&context.reader.index.topology().name, Instant::now() + context.settings.settle);
    let OpenedIndex { index, writer } = rebuild.open_index(alias).await?;
    if index.topology().indices != [swap.to.clone()] {
        return Err(Error::failed(format!("alias `{alias}` no longer points to the new index {}", swap.to))
            .with_advice("Find out what moved the alias, then run an audit."));
    }
    let old = context.shutdown.run_until_shutdown(admin.open_index(&swap.from)).await?;
    let old = old.as_ref().map(|opened| &*opened.index);
    let writer = IgnoredFieldWriter {
        writer: &*writer,
        old: old.map(|old| old_alias_view.unwrap_or(old)),
        new: Some(&*index),
        comparison: &context.reader.comparison,
    };
    let repair = Box::pin(repair_after_swap(rebuild, swap, &writer, &*index, old, settled_at));
    match old {
        Some(_) => watch_old_index(rebuild, swap, repair).await?,
        None => repair.await?,
    }
    if !rebuild.is_refused() {
        rebuild.lease.journal.set_swap(None);
    }
    context.shutdown.run_until_shutdown(admin.refresh_index(&swap.to)).await
}

async fn repair_after_swap(
    rebuild: &Rebuild<'_>,
    swap: &AliasSwap,
    writer: &IgnoredFieldWriter<'_>,
    index: &dyn IndexReader,
    old: Option<&dyn IndexReader>,
    settled_at: Instant,
) -> Result<()> {
    let Rebuild { context, lease, report, .. } = *rebuild;
    let shutdown = &context.shutdown;
    // This must precede any repair, whose write would be mistaken for a write of the indexer.
    let checkpoint = sync_late_ignored_fields(rebuild, swap, &swap.old_checkpoint, index, writer).await?;
    let document_count = shutdown.run_until_shutdown(index.count_documents()).await?;
    let delete_budget = &DeleteBudget::for_live_index(rebuild.policy.limits, document_count);
    let target = Target { index, writer, lease: Some(lease), old, delete_budget };
    let report_all = |findings: Vec<Finding>| report.add_findings(&findings);
    // Only the full pass reports unrepaired findings, so that each is reported once.
    let report_repaired = |mut findings: Vec<Finding>| {
        findings.retain(|finding| finding.outcome == Outcome::Repaired);
        report_all(findings)
    };
    if !context.settings.settle.is_zero() {
        // Clients see stale documents until this pass ends. The next pass covers the indexer's in-flight writes.
        reconcile_index(rebuild, target, get_cheapest_depth(context), report_repaired).await?;
        context.start_phase(Phase::Settle, 0);
        shutdown.run_until_shutdown(sleep_until(settled_at).map(Ok)).await?;
        sync_late_ignored_fields(rebuild, swap, &checkpoint, index, writer).await?;
    }
    // An indexer may write before its transaction commits, and the source shows that change only after the commit.
    if !shutdown.run_until_shutdown(context.reader.wait_for_transactions(None)).await? {
        let cause =
            "a source transaction that may have written to the old index is still open after source.timeout";
        let advice = "Run `trueup rebuild --finish` when the transaction has ended.";
        return Err(Error::failed(cause).with_advice(advice));
    }
    let full_pass = reconcile_index(rebuild, target, Depth::Full, report_all).await?;
    if let Some((refusal, deletes)) = full_pass.refused_deletes {
        // The swap stays in the journal, so `rebuild --finish` can do the rest.
        let reader = context.reader.with_index(index);
        return shutdown.run_until_shutdown(refuse_removals(rebuild, &reader, refusal, deletes)).await;
    }
    let requests = shutdown.run_until_shutdown(list_swap_invalidations(rebuild, old, index)).await?;
    shutdown.run_until_shutdown(rebuild.recovery.recover_all_journals(lease.journal)).await?;
    let invalidate = async |driver: &WriteDriver<'_>| {
        driver.guards.set_scanned_totals(full_pass.totals);
        report.record_writes(driver.converge_all(requests, report_repaired).await)?;
        report.record_writes(driver.replay_journal(report_all).await)
    };
    run_with_driver(rebuild, target, Depth::Full, invalidate).await
}

/// The swap is in effect a write to every id whose two copies differ, so it needs the same invalidations.
async fn list_swap_invalidations(
    rebuild: &Rebuild<'_>,
    old: Option<&dyn IndexReader>,
    new: &dyn IndexReader,
) -> Result<SpillQueue<LookupRequest>> {
    let (context, outbox, mut requests) = (rebuild.context, rebuild.lease.outbox, SpillQueue::default());
    if !outbox.is_enabled() {
        return Ok(requests);
    }
    let ids = list_differing_ids(rebuild, old, new, context.reader.comparison.clone()).await?;
    let create_requests = async |ids: Vec<String>| {
        let mut copies_by_index = Vec::new();
        for index in old.into_iter().chain([new]) {
            copies_by_index.push(find_copies_by_id(index, &ids).await?);
        }
        let create_request = |id: &String| {
            let mut request = LookupRequest::new(id);
            let bodies = copies_by_index.iter().filter_map(|copies| Some(&*copies.get(id)?.body));
            outbox.add_invalidations_for_bodies(&mut request.pending_invalidation, id, bodies);
            request
        };
        Ok(Vec::from_iter(ids.iter().map(create_request)))
    };
    let collect = |batch: Vec<LookupRequest>| batch.iter().try_for_each(|request| requests.push(request));
    context.process_queue(Phase::Lookup, ids, create_requests, collect).await?;
    Ok(requests)
}

/// Runs `work`, and then fails if the old index received writes for longer than in-flight requests can explain.
/// That detects an indexer that writes to the old index by name, so that the alias receives no more updates.
async fn watch_old_index(
    rebuild: &Rebuild<'_>,
    swap: &AliasSwap,
    work: impl Future<Output = Result<()>>,
) -> Result<()> {
    let (context, started_at) = (rebuild.context, Instant::now());
    let in_flight_time = MIN_IN_FLIGHT_TIME.max(context.settings.settle / 2);
    let get_checkpoint_after = |delay| {
        context.shutdown.run_until_shutdown(async move {
            sleep_until(started_at + delay).await;
            rebuild.admin.get_checkpoint(&swap.from).await
        })
    };
    let at_swap = get_checkpoint_after(Duration::ZERO).await?;
    // Not `try_join`, which would drop a write that is in flight.
    let (result, after_in_flight) = futures::join!(work, get_checkpoint_after(in_flight_time));
    let after_in_flight = result.and(after_in_flight)?;
    let mut last = get_checkpoint_after(in_flight_time).await?;
    if last.count_writes_since(&at_swap) > 0 {
        last = get_checkpoint_after(in_flight_time * WATCH_FACTOR).await?;
    }
    let write_count = last.count_writes_since(&at_swap);
    rebuild.update_stats(|stats| stats.old_index_writes = write_count);
    if last.count_writes_since(&after_in_flight) == 0 {
        return Ok(());
    }
    let cause = format!(
        "the old index {} received {write_count} writes after the swap, which are not visible through the alias",
        swap.from
    );
    Err(Error::failed(cause).with_advice(
        "Make the indexer write through an alias instead of to the index name, then run `trueup rebuild --finish`.",
    ))
}
