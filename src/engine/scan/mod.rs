//! The scan stage: compares both sides at the run's depth, and returns the drift candidates.

pub(crate) mod by_id;
mod classifier;
mod counts;
pub(crate) mod groups;
mod join;
pub mod ledger;
mod orphans;

use super::context::RunContext;
use super::stats::{Counts, SampleSize, ScanStats, StageResult};
use crate::error::Result;
use crate::model::depth::Depth;
use crate::reconcile::compare::candidate::{DriftCandidate, LookupRequest};
use crate::reconcile::compare::lookup_result::Verdict;
use crate::scan_sink::{ScanCollector, ScanOptions};
use crate::util::progress::{Gauge, Phase};
use crate::util::spill::SpillQueue;
use by_id::{find_candidates_by_id, recheck_open_findings};
use classifier::{JoinEvidence, JoinResult, TRIAL_SAMPLE_SIZE};
use join::{is_scan_cheaper, join_scans, scan_all_bodies, scan_both_sides};
use ledger::Ledger;

/// The ids that a run compares.
#[derive(Default)]
pub enum Scope {
    #[default]
    Everything,
    /// Without duplicates.
    Listed(SpillQueue<LookupRequest>),
}

#[derive(Default)]
pub struct ScanRequest<'a> {
    pub scope: Scope,
    /// Used at depth `full`.
    pub ledger: Option<&'a Ledger>,
    /// The ids that the previous run left drifted. Their content is compared at any depth.
    pub open_findings: SpillQueue<String>,
}

pub(crate) async fn find_candidates(
    context: &RunContext<'_>,
    ScanRequest { scope, ledger, open_findings }: ScanRequest<'_>,
) -> StageResult<ScanStats, SpillQueue<DriftCandidate>> {
    let mut stats = ScanStats::default();
    let find = async {
        let mut result = match (scope, context.settings.depth) {
            (Scope::Listed(requests), _) => return lookup_listed_ids(context, requests, &mut stats).await,
            (_, Depth::Counts) => return counts::compare_counts(context, open_findings, &mut stats).await,
            (_, Depth::Full) => scan_content(context, ledger, &mut stats).await?,
            _ => scan_stamps(context, ledger, open_findings, &mut stats).await?,
        };
        if context.settings.partition.is_some() {
            orphans::add_partition_orphans(context, &mut result).await?;
        }
        stats.totals = Some(result.stats.totals);
        stats.counts += result.stats.counts;
        Ok(result.candidates)
    };
    let output = context.shutdown.run_until_shutdown(Box::pin(find)).await;
    StageResult { stats, output }
}

async fn lookup_listed_ids(
    context: &RunContext<'_>,
    requests: SpillQueue<LookupRequest>,
    stats: &mut ScanStats,
) -> Result<SpillQueue<DriftCandidate>> {
    let (id_count, mut candidates) = (requests.len(), SpillQueue::default());
    let lookup_stats = find_candidates_by_id(context, Phase::Lookup, requests, &mut candidates).await?;
    stats.index_total = Some(context.reader.index.count_documents().await?);
    stats.listed_count = Some(id_count);
    stats.totals = Some(lookup_stats.totals);
    stats.counts += lookup_stats.counts;
    Ok(candidates)
}

async fn scan_content(
    context: &RunContext<'_>,
    ledger: Option<&Ledger>,
    stats: &mut ScanStats,
) -> Result<JoinResult> {
    match ledger {
        Some(ledger) => ledger::scan_with_ledger(context, ledger, stats).await,
        None => scan_all_bodies(context, None, &mut stats.counts).await,
    }
}

/// Depths `stamps` and `sample`.
async fn scan_stamps(
    context: &RunContext<'_>,
    ledger: Option<&Ledger>,
    mut open_findings: SpillQueue<String>,
    stats: &mut ScanStats,
) -> Result<JoinResult> {
    let mut scan = async |include_bodies: bool, counts: &mut Counts| {
        let collector = context.create_collector(ScanOptions { include_bodies, ..ScanOptions::default() });
        scan_both_sides(context, &collector).await?;
        add_open_findings(context, &collector, &mut open_findings).await?;
        join_scans(context, collector, JoinEvidence::Stamps, None, counts).await
    };
    let mut result = scan(false, &mut stats.counts).await?;
    if should_scan_bodies(context, &result).await? {
        tracing::info!(
            "many documents have a new stamp and unchanged content; scanning again with the bodies"
        );
        result = scan(true, &mut stats.counts).await?;
    }
    let mut sample_size = None;
    if let Some(sample) = result.sample.take() {
        let requests = sample.into_requests()?;
        let size = SampleSize { sampled: requests.len(), population: result.stats.stamps_agree };
        let sample_stats =
            find_candidates_by_id(context, Phase::Sample, requests, &mut result.candidates).await?;
        if context.settings.escalate && sample_stats.mismatch_count > 0 && size.sampled < size.population {
            tracing::info!("the sample found a mismatch; escalating to depth full");
            stats.is_escalated = true;
            return scan_content(context, ledger, stats).await;
        }
        result.stats.counts.hashed += sample_stats.counts.hashed;
        sample_size = Some(size);
    }
    let requests = std::mem::take(&mut result.open_findings);
    stats.counts += recheck_open_findings(context, requests, &mut result.candidates).await?;
    stats.sample = sample_size;
    Ok(result)
}

/// Adds `ids` to the join, so that none of them is also a candidate of the scan or part of the sample.
/// They also remain in `ids`, because the scan may be repeated.
async fn add_open_findings(
    context: &RunContext<'_>,
    collector: &ScanCollector,
    ids: &mut SpillQueue<String>,
) -> Result<()> {
    let gauge = Gauge::default();
    let stream = collector.create_sink(&gauge).start_stream();
    for batch in context.reader.split_into_batches(std::mem::take(ids).into_values()) {
        let batch = batch?;
        batch.iter().try_for_each(|id| ids.push(id))?;
        stream.process_page(0, move |page| batch.iter().try_for_each(|id| page.add_open_finding(id))).await?;
    }
    stream.finish();
    Ok(())
}

/// Whether a second scan with bodies is cheaper than looking up the candidates. Real drift needs a lookup
/// for its recheck in any case, so only the candidates that such a scan would clear are counted.
async fn should_scan_bodies(context: &RunContext<'_>, result: &JoinResult) -> Result<bool> {
    let reader = &context.reader;
    let (candidate_count, source_count) = (result.stats.paired_candidates, result.stats.totals.source);
    if !is_scan_cheaper(context, candidate_count, source_count) {
        return Ok(false);
    }
    let mut cleared_count = 0;
    for batch in reader.split_into_batches(result.trial_sample.iter().map(Ok)) {
        for lookup in reader.lookup_documents(&batch?).await? {
            cleared_count += u64::from(!matches!(lookup.get_verdict(&reader.comparison), Verdict::Drift(_)));
        }
    }
    Ok(is_scan_cheaper(context, candidate_count * cleared_count / TRIAL_SAMPLE_SIZE as u64, source_count))
}
