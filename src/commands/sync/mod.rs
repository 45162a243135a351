//! `sync`: reads the ids of changed documents and writes those documents, until its input ends.

mod inbox;
mod session;

use std::time::Duration;

use super::lifecycle::run_under_lease;
use super::report_builder::ReportBuilder;
use crate::engine::context::RunContext;
use crate::engine::guard::{GuardOptions, Guards, PreflightSchedule, WritePolicy};
use crate::engine::repair::direct::DirectRepairer;
use crate::engine::repair::driver::WriteDriver;
use crate::engine::state::recovery::{JournalRecovery, open_free_sync_journal};
use crate::engine::write_context::{LeaseSession, WriteContext};
use crate::error::Result;
use crate::index::IndexReader;
use crate::index::admin::{IndexOpener, OpenedIndex};
use crate::reconcile::compare::candidate::LookupRequest;
use crate::report::Report;
pub use inbox::ChangeInput;
use inbox::Inbox;
use session::SyncSession;

const PREFLIGHT_INTERVAL: Duration = Duration::from_secs(300);

pub struct SyncOptions<'a> {
    pub changes: ChangeInput,
    /// Opens the alias again after a rebuild has moved it.
    pub opener: &'a dyn IndexOpener,
    /// `repair.max_deletes` applies to each period of this length.
    pub delete_period: Duration,
}

/// Also returns the ids that it read and did not process. They are in the journal too, unless saving it failed.
pub async fn sync(
    context: &RunContext<'_>,
    SyncOptions { changes, opener, delete_period }: SyncOptions<'_>,
    write_context: &WriteContext<'_>,
    policy: &WritePolicy,
    report: &ReportBuilder<'_>,
) -> (Report, Vec<String>) {
    let WriteContext { state, ref state_key, ref holder, versioning, .. } = *write_context;
    let (mut inbox, mut unfinished_ids, mut policy) = (Inbox::new(changes), Vec::new(), policy.clone());
    // Disable `repair.max_share`: the input is unbounded, so a ratio does not apply.
    policy.limits.allow_writes = Some(u64::MAX);
    report.update(|report| report.listed = Some(0));
    let work = async |lease: LeaseSession<'_>| {
        let recovery = &JournalRecovery::new(state, state_key, None);
        let (mut reopened, mut refusals) = (None::<OpenedIndex<'_>>, Vec::new());
        let result = loop {
            let (index, writer) = match &reopened {
                Some(OpenedIndex { index, writer }) => (&**index, &**writer),
                None => (context.reader.index, write_context.writer),
            };
            let result = {
                let context = &context.with_index(index);
                let schedule = PreflightSchedule::Periodic(PREFLIGHT_INTERVAL);
                let options =
                    GuardOptions { schedule, versioning, is_gated: true, earlier_refusals: refusals };
                let repairer = DirectRepairer::new(context, writer, write_context, Some(lease));
                let guards = Guards::new(context, policy.clone(), options);
                let driver = &WriteDriver::new(context, guards, repairer, Some(lease));
                let session = SyncSession { driver, lease, recovery, report, delete_period };
                let result = Box::pin(session.run(&mut inbox)).await;
                refusals = driver.guards.list_refusals();
                report.set_refusals(&refusals);
                context.close_index().await;
                result
            };
            let Err(error) = result else { break Ok(()) };
            match context.shutdown.run_until_shutdown(reopen_moved_alias(index, opener)).await {
                Ok(Some(opened)) => reopened = Some(opened),
                _ => break Err(error),
            }
        };
        unfinished_ids = inbox.close().await;
        unfinished_ids.iter().for_each(|id| lease.journal.defer_to_next_run(&LookupRequest::new(id)));
        result
    };
    let open_journal = open_free_sync_journal(state, state_key, holder);
    let report = run_under_lease(context, write_context, report, open_journal, work).await;
    // The run may have ended before it had a journal.
    unfinished_ids.extend(inbox.close().await);
    inbox.stats.unfinished = unfinished_ids.len() as u64;
    (Report { signals: Some(inbox.stats), ..report }, unfinished_ids)
}

/// Returns `None` if the alias has not moved, or if the run cannot follow it.
async fn reopen_moved_alias<'o>(
    index: &dyn IndexReader,
    opener: &'o dyn IndexOpener,
) -> Result<Option<OpenedIndex<'o>>> {
    if index.check_alias_unchanged().await.is_ok() {
        return Ok(None);
    }
    let opened = opener.open_index(&index.topology().name).await?;
    // The fingerprints include the routing of the alias, so it must be the same.
    let opened = opened.filter(|opened| opened.index.topology().routing == index.topology().routing);
    Ok(opened.inspect(|opened| {
        tracing::info!("following the alias to {}", opened.index.topology().indices.join(", "))
    }))
}
