//! Scans both sides and joins them by id.

use std::sync::Arc;

use parking_lot::Mutex;

use super::classifier::{JoinClassifier, JoinEvidence, JoinResult, TRIAL_SAMPLE_SIZE};
use super::orphans::recheck_orphans;
use crate::engine::context::RunContext;
use crate::engine::stats::Counts;
use crate::error::Result;
use crate::model::depth::Depth;
use crate::reconcile::ledger::file::LedgerWriter;
use crate::reconcile::plan::OrphanPolicy;
use crate::reconcile::sample::RotatingSample;
use crate::scan_sink::{ScanCollector, ScanOptions};
use crate::util::progress::Phase;
use crate::util::thread_pool::offload;

/// Scans and compares every body. If `ledger` is set, the result for each id is recorded in it.
pub(super) async fn scan_all_bodies(
    context: &RunContext<'_>,
    ledger: Option<Arc<LedgerWriter>>,
    counts: &mut Counts,
) -> Result<JoinResult> {
    let options =
        ScanOptions { include_bodies: true, include_revisions: ledger.is_some(), ..Default::default() };
    let collector = context.create_collector(options);
    scan_both_sides(context, &collector).await?;
    join_scans(context, collector, JoinEvidence::Content, ledger, counts).await
}

pub(super) async fn scan_both_sides(context: &RunContext<'_>, collector: &ScanCollector) -> Result<()> {
    context.start_phase(Phase::Scan, 0);
    let (source, index, progress) = (context.reader.source, context.reader.index, context.progress);
    let (source_sink, index_sink) =
        (collector.create_sink(&progress.source), collector.create_sink(&progress.index));
    if context.settings.partition.is_some() {
        source.scan(source_sink).await?;
        return index.scan_ids(collector.take_source_ids(), index_sink).await;
    }
    futures::try_join!(source.scan(source_sink), index.scan_documents(index_sink)).map(drop)
}

/// Classifies each id. The ids that settled during the scan are added to `counts`, because they count even if
/// the caller discards the result and scans again.
pub(super) async fn join_scans(
    context: &RunContext<'_>,
    collector: ScanCollector,
    evidence: JoinEvidence,
    ledger: Option<Arc<LedgerWriter>>,
    counts: &mut Counts,
) -> Result<JoinResult> {
    context.start_phase(Phase::Join, 0);
    let settings = &context.settings;
    let is_sampled = match evidence {
        JoinEvidence::Stamps => settings.depth == Depth::Sample,
        JoinEvidence::Content => false,
        JoinEvidence::Ledger => true,
    };
    let classifier = JoinClassifier {
        comparison: context.reader.comparison.clone(),
        evidence,
        ignores_orphans: settings.orphans == OrphanPolicy::Ignore,
        has_whole_seconds: collector.has_whole_seconds(),
        sample: is_sampled.then(|| RotatingSample::new(settings.sample_ratio, settings.sample_slot)),
        ledger,
        result: Mutex::default(),
    };
    let (join, finished_streams) = collector.into_join();
    let mut result = offload(join.get_byte_count(), move || {
        join.finish(&|stream_id| finished_streams.contains(&stream_id), &|| classifier.create_visitor())?;
        Ok(JoinResult { sample: classifier.sample, ..classifier.result.into_inner() })
    })
    .await?;
    counts.settled += Box::pin(recheck_orphans(context, &mut result)).await?;
    Ok(result)
}

/// Whether scanning all bodies is cheaper than fetching `id_count` of them. A body costs about a tenth as
/// much in a scan as in a fetch.
pub(super) fn is_scan_cheaper(context: &RunContext<'_>, id_count: u64, document_count: u64) -> bool {
    context.reader.source.capabilities().has_cheap_bodies
        && id_count >= (document_count / 10).max(10 * TRIAL_SAMPLE_SIZE as u64)
}
