//! Everything before the swap: creates, loads and verifies the new index.

use super::ignored_fields::{IgnoredFieldWriter, sync_ignored_fields};
use super::load::load_index;
use super::pass::{Target, get_cheapest_depth, reconcile_index};
use super::removals::{DeleteBudget, check_removals, may_exceed_removal_limits};
use super::session::Rebuild;
use super::validate::{OldIndexAudit, validate_rebuild};
use crate::engine::state::journal::AliasSwap;
use crate::error::Result;
use crate::index::admin::OpenedIndex;
use crate::model::depth::Depth;
use crate::model::finding::{Finding, Outcome};
use crate::util::progress::Phase;
use crate::util::spill::SpillQueue;

pub(super) async fn create_and_build(
    rebuild: &Rebuild<'_>,
    swap: &mut AliasSwap,
    old_index_audit: Option<OldIndexAudit>,
) -> Result<()> {
    let (name, shutdown) = (swap.to.clone(), &rebuild.context.shutdown);
    tracing::info!("creating {name}");
    shutdown.run_with_grace_period(rebuild.admin.create_index(&name)).await?;
    // A request to a lost shard would wait for `index.timeout`, and then be retried.
    let watch_shards = async {
        shutdown.request(rebuild.admin.detect_shard_loss(&name).await);
        std::future::pending().await
    };
    tokio::select! {
        biased;
        result = Box::pin(build_index(rebuild, &name, swap, old_index_audit)) => result,
        never = watch_shards => never,
    }
}

async fn build_index(
    rebuild: &Rebuild<'_>,
    name: &str,
    swap: &mut AliasSwap,
    old_index_audit: Option<OldIndexAudit>,
) -> Result<()> {
    let Rebuild { context, admin, .. } = *rebuild;
    let shutdown = &context.shutdown;
    let OpenedIndex { index, writer } = rebuild.open_index(name).await?;
    let (index, old) = (&*index, Some(context.reader.index));
    let writer =
        &IgnoredFieldWriter { writer: &*writer, old, new: None, comparison: &context.reader.comparison };
    load_index(rebuild, index, writer).await?;
    if !rebuild.is_refused() && may_exceed_removal_limits(rebuild, old_index_audit) {
        shutdown.run_until_shutdown(check_removals(rebuild, &swap.from, index)).await?;
    }
    if rebuild.is_refused() {
        return Ok(());
    }
    context.start_phase(Phase::Restore, 0);
    shutdown.run_until_shutdown(index.check_alias_unchanged()).await?;
    shutdown.run_until_shutdown(admin.restore_settings(name)).await?;
    shutdown.run_until_shutdown(admin.wait_for_replicas(name)).await?;

    // No client reads this index yet, so its writes need no invalidation, and a crash leaves nothing to repair.
    // They must not be journaled: a later repair could delete a journaled id from the old index, regardless
    // of `repair.orphans`. Deletes are unlimited here, because `check_document_loss` checks the final count.
    let target = Target { index, writer, lease: None, old, delete_budget: &DeleteBudget::new(u64::MAX) };
    let mut unrepaired = SpillQueue::default();
    for (depth, is_last_pass) in [(get_cheapest_depth(context), false), (Depth::Full, true)] {
        let record_findings = |findings: Vec<Finding>| {
            let (repaired, others): (Vec<_>, Vec<_>) =
                findings.iter().partition(|finding| finding.outcome == Outcome::Repaired);
            rebuild.update_stats(|stats| stats.caught_up += repaired.len() as u64);
            others.into_iter().filter(|_| is_last_pass).try_for_each(|finding| unrepaired.push(finding))
        };
        reconcile_index(rebuild, target, depth, record_findings).await?;
    }
    swap.old_checkpoint = shutdown.run_until_shutdown(admin.get_checkpoint(&swap.from)).await?;
    sync_ignored_fields(rebuild, index, writer).await?;
    swap.new_checkpoint = shutdown.run_until_shutdown(admin.get_checkpoint(name)).await?;
    shutdown.run_until_shutdown(check_document_loss(rebuild, name, unrepaired)).await?;
    if rebuild.is_refused() {
        return Ok(());
    }
    // A node may have left the cluster since the replicas were built.
    shutdown.run_until_shutdown(admin.wait_for_replicas(name)).await?;
    // The load may have read the source with other columns than the preflight did. This check must come last.
    if context.reader.source.get_schema_revision() != 0 {
        shutdown.run_until_shutdown(validate_rebuild(rebuild)).await?;
    }
    Ok(())
}

/// `unrepaired` are the documents that could not be written to the new index as the source has them.
async fn check_document_loss(
    rebuild: &Rebuild<'_>,
    name: &str,
    unrepaired: SpillQueue<Finding>,
) -> Result<()> {
    let (reader, admin) = (&rebuild.context.reader, rebuild.admin);
    admin.refresh_index(name).await?;
    let (old_count, new_count) =
        futures::try_join!(reader.index.count_documents(), admin.count_visible_documents(name))?;
    if let Some(refusal) = rebuild.policy.limits.check_rebuild_loss(old_count, new_count, unrepaired.len()) {
        rebuild.refuse(refusal);
    }
    if rebuild.is_refused() {
        for findings in reader.split_into_batches(unrepaired.into_values()) {
            rebuild.report.add_findings(&findings?)?;
        }
    }
    Ok(())
}
