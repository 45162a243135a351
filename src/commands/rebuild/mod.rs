//! `rebuild`: loads a new index next to the old one, verifies it, and moves the alias to it.
//!
//! The live indexer is not involved, and writes to the old index until the swap. So the new index lacks the
//! writes that came after its last comparison with the source. Each of those writes follows a change in the
//! source, so a comparison that starts after the swap finds them all. That step is the *catch-up*.

mod build;
mod catch_up;
mod ignored_fields;
mod index_diff;
mod load;
mod pass;
mod removals;
mod session;
mod validate;

use super::lifecycle::run_under_lease;
use super::report_builder::ReportBuilder;
use crate::engine::context::RunContext;
use crate::engine::guard::WritePolicy;
use crate::engine::shutdown::CLEANUP_TIMEOUT;
use crate::engine::state::journal::{AliasSwap, Journal};
use crate::engine::state::recovery::JournalRecovery;
use crate::engine::write_context::{LeaseSession, WriteContext};
use crate::error::{Error, Result};
use crate::index::admin::IndexAdmin;
use crate::report::{Report, Status};
use crate::util::progress::Phase;
use build::create_and_build;
use catch_up::catch_up_after_swap;
use session::Rebuild;
use validate::{validate_rebuild, validate_resumption};

/// The alias must point to one index. If `new_index` is `None`, this only finishes a rebuild that was
/// interrupted after its swap.
pub async fn rebuild(
    context: &RunContext<'_>,
    admin: &dyn IndexAdmin,
    new_index: Option<&str>,
    write_context: &WriteContext<'_>,
    policy: &WritePolicy,
    report: &ReportBuilder<'_>,
) -> Report {
    let WriteContext { state, ref state_key, ref holder, .. } = *write_context;
    let work = async |lease: LeaseSession<'_>| {
        let (recovery, refusals) = (JournalRecovery::new(state, state_key, None), Default::default());
        let rebuild = Rebuild { context, write_context, policy, admin, lease, recovery, report, refusals };
        let result = resume_and_replace(&rebuild, new_index).await;
        report.set_refusals(&rebuild.refusals.lock());
        result
    };
    let open_journal = Journal::open(state, state_key, holder.clone());
    let mut report = run_under_lease(context, write_context, report, open_journal, work).await;
    if report.error.is_none() && !report.refusals.is_empty() {
        report.status = Status::Drift;
    }
    if let Some(stats) = &mut report.rebuild {
        stats.other_aliases = admin.list_other_aliases();
    }
    report
}

async fn resume_and_replace(rebuild: &Rebuild<'_>, new_index: Option<&str>) -> Result<()> {
    let (context, journal) = (rebuild.context, rebuild.lease.journal);
    context.shutdown.run_until_shutdown(rebuild.recovery.ensure_exclusive()).await?;
    let topology = context.reader.index.topology();
    let current_index = topology.indices.concat();
    let unfinished_swap = journal.get_swap().filter(|swap| swap.to == current_index);
    match &unfinished_swap {
        Some(swap) => resume_rebuild(rebuild, swap).await?,
        None => journal.set_swap(None),
    }
    match new_index {
        Some(name) if !rebuild.is_refused() => {
            let swap = AliasSwap { from: current_index, to: name.to_owned(), ..AliasSwap::default() };
            replace_index(rebuild, swap).await
        }
        None if unfinished_swap.is_none() => {
            Err(Error::failed(format!("alias `{}` has no unfinished rebuild", topology.name))
                .with_advice("Omit --finish to start a new rebuild."))
        }
        _ => Ok(()),
    }
}

async fn resume_rebuild(rebuild: &Rebuild<'_>, swap: &AliasSwap) -> Result<()> {
    tracing::info!("finishing the rebuild that moved the alias from {} to {}", swap.from, swap.to);
    rebuild.reset_stats(swap);
    rebuild.record_swap(swap);
    rebuild.context.shutdown.run_until_shutdown(validate_resumption(rebuild)).await?;
    if rebuild.is_refused() { Ok(()) } else { catch_up_after_swap(rebuild, swap, None).await }
}

async fn replace_index(rebuild: &Rebuild<'_>, mut swap: AliasSwap) -> Result<()> {
    let Rebuild { context, admin, lease: LeaseSession { journal, .. }, .. } = *rebuild;
    let shutdown = &context.shutdown;
    rebuild.reset_stats(&swap);
    rebuild.reset_scan_counts();
    let old_index_audit = shutdown.run_until_shutdown(validate_rebuild(rebuild)).await?;
    if rebuild.is_refused() {
        return Ok(());
    }
    let prepare_swap = async {
        create_and_build(rebuild, &mut swap, old_index_audit).await?;
        if !rebuild.is_refused() {
            context.start_phase(Phase::Swap, 0);
            journal.set_swap(Some(swap.clone()));
            shutdown.run_until_shutdown(journal.lease.save()).await?;
            shutdown.run_until_shutdown(context.reader.index.check_alias_unchanged()).await?;
            shutdown.run_until_shutdown(journal.lease.ensure_held()).await?;
        }
        Ok(())
    };
    let result = prepare_swap.await;
    if result.is_err() || rebuild.is_refused() {
        journal.set_swap(None);
        if !matches!(tokio::time::timeout(CLEANUP_TIMEOUT, admin.delete_index(&swap.to)).await, Ok(Ok(()))) {
            tracing::warn!("could not delete the unfinished index {}. Delete it if it exists.", swap.to);
        }
        return result;
    }
    // From here on the alias may point to the new index, so that index is never deleted.
    shutdown.run_with_grace_period(admin.swap_aliases(&swap.from, &swap.to)).await.map_err(|error| {
        Error::failed(error.to_string()).with_advice(format!(
            "If the alias now points to {0}, run `trueup rebuild --finish`. Otherwise, delete {0}.",
            swap.to
        ))
    })?;
    rebuild.record_swap(&swap);
    catch_up_after_swap(rebuild, &swap, Some(context.reader.index)).await
}
