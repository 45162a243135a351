//! Depth `counts`.

use std::cmp::Ordering;

use super::by_id::recheck_open_findings;
use super::classifier::JoinEvidence;
use super::join::join_scans;
use crate::engine::context::RunContext;
use crate::engine::stats::{ScanStats, Totals};
use crate::error::Result;
use crate::reconcile::compare::candidate::{DriftCandidate, LookupRequest};
use crate::reconcile::plan::OrphanPolicy;
use crate::scan_sink::ScanOptions;
use crate::util::progress::Phase;
use crate::util::spill::SpillQueue;

/// While an indexer is running, the totals are seldom equal at one instant. They are reported as different
/// only if, after `compare.settle`, the index total is still above or still below both source totals.
/// Only `open_findings` can become candidates.
pub(super) async fn compare_counts(
    context: &RunContext<'_>,
    open_findings: SpillQueue<String>,
    stats: &mut ScanStats,
) -> Result<SpillQueue<DriftCandidate>> {
    let compare = |totals: Totals| match totals.index.cmp(&totals.source) {
        Ordering::Greater if context.settings.orphans == OrphanPolicy::Ignore => Ordering::Equal,
        ordering => ordering,
    };
    let projection = &context.reader.comparison.projection;
    // A transform may drop documents, and only their bodies show which.
    let mut scans_source = projection.transform.is_some();
    let mut first = count_both_sides(context, scans_source, stats).await?;
    if first.index != first.source && projection.skips_non_objects && !scans_source {
        tracing::info!(
            "the totals differ; scanning the source, because some keys may not hold a JSON object"
        );
        scans_source = true;
        first = count_both_sides(context, scans_source, stats).await?;
    }
    let ordering = compare(first);
    if ordering != Ordering::Equal {
        context.wait_to_settle().await;
        let second = count_both_sides(context, scans_source, stats).await?;
        stats.counts_differ =
            compare(Totals { source: first.source, ..second }) == ordering && compare(second) == ordering;
    }
    let (mut requests, mut candidates) = (SpillQueue::default(), SpillQueue::default());
    for id in open_findings.into_values() {
        requests.push(&LookupRequest::new(id?))?;
    }
    stats.counts += recheck_open_findings(context, requests, &mut candidates).await?;
    Ok(candidates)
}

async fn count_both_sides(
    context: &RunContext<'_>,
    scans_source: bool,
    stats: &mut ScanStats,
) -> Result<Totals> {
    context.start_phase(Phase::Count, 0);
    let reader = &context.reader;
    let count_source = async {
        if !scans_source {
            return reader.source.count_documents().await;
        }
        let collector =
            context.create_collector(ScanOptions { include_bodies: true, ..ScanOptions::default() });
        reader.source.scan(collector.create_sink(&context.progress.source)).await?;
        let result = join_scans(context, collector, JoinEvidence::Content, None, &mut stats.counts).await?;
        Ok(result.stats.totals.source)
    };
    let (index, source) = futures::try_join!(reader.index.count_documents(), count_source)?;
    Ok(*stats.totals.insert(Totals { source, index }))
}
