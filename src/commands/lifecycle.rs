//! The start and the end of a run: the lease, the cleanup and the final report.

use super::report_builder::ReportBuilder;
use crate::engine::context::RunContext;
use crate::engine::invalidation::outbox::Outbox;
use crate::engine::shutdown::CLEANUP_TIMEOUT;
use crate::engine::state::journal::Journal;
use crate::engine::write_context::{LeaseSession, WriteContext};
use crate::error::Result;
use crate::report::Report;
use crate::util::progress::Phase;

/// Acquires a lease through `open_journal`, and runs `work` while renewing the lease and delivering invalidations.
pub(super) async fn run_under_lease<'j>(
    context: &RunContext<'_>,
    write_context: &WriteContext<'_>,
    report: &ReportBuilder<'_>,
    open_journal: impl Future<Output = Result<Journal<'j>>>,
    work: impl AsyncFnOnce(LeaseSession<'_>) -> Result<()>,
) -> Report {
    context.start_phase(Phase::Lease, 0);
    let shutdown = &context.shutdown;
    let journal = match shutdown.run_until_shutdown(open_journal).await {
        Ok(journal) => journal,
        Err(error) => return finish_run(context, report, Err(error), async {}).await,
    };
    let alias = &context.reader.index.topology().name;
    let outbox = Outbox::new(write_context.invalidation_targets.clone(), alias, write_context.seed);
    let renew_lease = async {
        shutdown.request(journal.lease.renew_until_error().await);
        std::future::pending().await
    };
    let work = Box::pin(work(LeaseSession { journal: &journal, outbox: &outbox }));
    let result = tokio::select! {
        biased;
        result = outbox.deliver_during(work, &journal, shutdown) => result,
        never = renew_lease => never,
    };
    report.update(|report| report.invalidation = outbox.get_stats());
    let release_lease = async {
        if let Err(error) = journal.lease.release().await {
            tracing::warn!(
                "could not release the lease, so the next run will wait for it to expire: {error}"
            );
        }
    };
    finish_run(context, report, result, release_lease).await
}

pub(super) async fn finish_run(
    context: &RunContext<'_>,
    report: &ReportBuilder<'_>,
    result: Result<()>,
    cleanup: impl Future<Output = ()>,
) -> Report {
    // The lease and any open point in time expire, so a failed cleanup does not change the status.
    let _ =
        tokio::time::timeout(CLEANUP_TIMEOUT, futures::future::join(context.reader.index.close(), cleanup))
            .await;
    // This records the time of the last phase.
    context.start_phase(Phase::Connect, 0);
    report.build_report(result)
}
