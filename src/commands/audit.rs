//! `audit`: finds drift, and writes nothing.

use super::lifecycle::finish_run;
use super::report_builder::ReportBuilder;
use crate::engine::confirm::{ConfirmedDrift, confirm_candidates};
use crate::engine::context::RunContext;
use crate::engine::scan::{ScanRequest, Scope, find_candidates};
use crate::engine::stats::Totals;
use crate::error::Result;
use crate::report::Report;

pub async fn audit(context: &RunContext<'_>, request: ScanRequest<'_>, report: &ReportBuilder<'_>) -> Report {
    let add_findings = |confirmed: Vec<ConfirmedDrift>| {
        report.add_findings(&Vec::from_iter(confirmed.into_iter().map(|drift| drift.finding)))
    };
    let result = find_drift(context, request, report, add_findings).await;
    finish_run(context, report, result.map(drop), async {}).await
}

/// Runs the scan and confirm stages, and passes the findings to `accept`. Returns the totals of both sides
/// if the run covers all ids.
pub(super) async fn find_drift(
    context: &RunContext<'_>,
    request: ScanRequest<'_>,
    report: &ReportBuilder<'_>,
    accept: impl FnMut(Vec<ConfirmedDrift>) -> Result<()>,
) -> Result<Option<Totals>> {
    let (index, partition) = (context.reader.index, context.settings.partition);
    let is_full_scope = matches!(request.scope, Scope::Everything);
    let (scan_stats, candidates) = report.record_scan(find_candidates(context, request).await)?;
    let confirm_stats = report.record_confirm(confirm_candidates(context, candidates, accept).await)?;
    if is_full_scope && partition.is_none_or(|partition| partition.index == 0) {
        let diverged_shards = context.shutdown.run_until_shutdown(index.find_diverged_shards()).await?;
        report.update(|report| report.diverged_shards = diverged_shards);
    }
    context.shutdown.run_until_shutdown(index.check_alias_unchanged()).await?;
    let totals = scan_stats.totals.filter(|_| is_full_scope && partition.is_none());
    Ok(totals
        .map(|totals| Totals { source: totals.source.saturating_sub(confirm_stats.dropped_count), ..totals }))
}
