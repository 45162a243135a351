//! Finds drift candidates among given ids, by lookups instead of a scan.

use crate::engine::context::RunContext;
use crate::engine::stats::{Counts, Totals};
use crate::error::Result;
use crate::model::depth::Depth;
use crate::reconcile::compare::candidate::{DriftCandidate, LookupRequest};
use crate::reconcile::compare::documents::ExpectedState;
use crate::reconcile::compare::lookup_result::{LookupResult, Verdict};
use crate::util::progress::Phase;
use crate::util::spill::SpillQueue;

#[derive(Default)]
pub struct LookupStats {
    pub counts: Counts,
    pub totals: Totals,
    /// Drifted documents whose stamps agree.
    pub mismatch_count: u64,
}

/// Adds the ids on which the two sides differ to `candidates`.
pub async fn find_candidates_by_id(
    context: &RunContext<'_>,
    phase: Phase,
    requests: SpillQueue<LookupRequest>,
    candidates: &mut SpillQueue<DriftCandidate>,
) -> Result<LookupStats> {
    find_candidates_with_observer(context, phase, requests, candidates, |_, _, _| Ok(())).await
}

/// Also calls `observe` for each id whose content is compared.
pub async fn find_candidates_with_observer(
    context: &RunContext<'_>,
    phase: Phase,
    requests: SpillQueue<LookupRequest>,
    candidates: &mut SpillQueue<DriftCandidate>,
    mut observe: impl FnMut(&LookupRequest, &LookupResult, Verdict) -> Result<()>,
) -> Result<LookupStats> {
    let (mut stats, comparison) = (LookupStats::default(), &*context.reader.comparison);
    let lookup_batch = async |requests| context.reader.lookup_pairs(requests).await;
    let classify_batch = |batch: Vec<(LookupRequest, LookupResult)>| {
        let LookupStats { counts, totals, mismatch_count } = &mut stats;
        for (request, lookup) in batch {
            let stamps_agree = lookup.stamps_agree(comparison) == Some(true);
            totals.source +=
                u64::from(!matches!(lookup.expected, ExpectedState::Absent | ExpectedState::Dropped));
            totals.index += lookup.copies().count() as u64;
            counts.absent += u64::from(lookup.source.is_none() && lookup.copies().next().is_none());
            let needs_content = request.is_journaled || request.is_open_finding;
            if stamps_agree && context.settings.depth == Depth::Stamps && !needs_content {
                continue;
            }
            counts.hashed += u64::from(lookup.has_both_bodies());
            let verdict = lookup.get_verdict(comparison);
            observe(&request, &lookup, verdict)?;
            match verdict {
                Verdict::Agrees => {}
                Verdict::OnlyStampsDiffer => counts.unchanged += 1,
                Verdict::Newer => counts.newer += 1,
                Verdict::Drift(_) => {
                    *mismatch_count += u64::from(stamps_agree);
                    let is_sampled = phase == Phase::Sample && stamps_agree;
                    candidates.push(&DriftCandidate::from_lookup(&lookup, request, is_sampled))?;
                }
            }
        }
        Ok(())
    };
    context.process_queue(phase, requests, lookup_batch, classify_batch).await?;
    Ok(stats)
}

/// Compares the content of the previous run's open findings, and adds those that still differ to `candidates`.
pub(super) async fn recheck_open_findings(
    context: &RunContext<'_>,
    requests: SpillQueue<LookupRequest>,
    candidates: &mut SpillQueue<DriftCandidate>,
) -> Result<Counts> {
    let mut counts = Counts { rechecked: requests.len(), ..Counts::default() };
    if !requests.is_empty() {
        counts.hashed =
            find_candidates_by_id(context, Phase::Lookup, requests, candidates).await?.counts.hashed;
    }
    Ok(counts)
}
