//! The confirm stage: rechecks each drift candidate after `compare.settle`.

use itertools::Itertools;

use super::context::RunContext;
use super::stats::{ConfirmStats, StageResult};
use crate::error::Result;
use crate::model::finding::{DriftKind, Finding};
use crate::reconcile::compare::candidate::{DriftCandidate, LookupRequest, MAX_RECHECKS, RecheckResult};
use crate::reconcile::compare::digest::Content;
use crate::reconcile::compare::documents::ExpectedState;
use crate::reconcile::compare::lookup_result::{LookupResult, Verdict};
use crate::reconcile::plan::OrphanPolicy;
use crate::util::progress::Phase;
use crate::util::spill::SpillQueue;

pub struct ConfirmedDrift {
    pub finding: Finding,
    /// Locates the document for a later lookup.
    pub request: LookupRequest,
    /// The lookup that confirmed the finding.
    pub lookup: LookupResult,
}

#[derive(Default)]
struct RecheckedBatch {
    confirmed: Vec<ConfirmedDrift>,
    undecided: Vec<DriftCandidate>,
}

/// Passes the findings to `accept` one batch at a time, because their number is unbounded.
pub async fn confirm_candidates(
    context: &RunContext<'_>,
    mut candidates: SpillQueue<DriftCandidate>,
    mut accept: impl FnMut(Vec<ConfirmedDrift>) -> Result<()>,
) -> StageResult<ConfirmStats> {
    let mut stats = ConfirmStats::default();
    let recheck_all = async {
        for round in 1..=MAX_RECHECKS {
            if candidates.is_empty() {
                break;
            }
            context.wait_to_settle().await;
            let queue = std::mem::take(&mut candidates);
            let recheck = async |batch| recheck_batch(context, batch, round == MAX_RECHECKS).await;
            let consume = |result: StageResult<ConfirmStats, RecheckedBatch>| {
                stats += result.stats;
                let RecheckedBatch { confirmed, undecided } = result.output?;
                undecided.iter().try_for_each(|candidate| candidates.push(candidate))?;
                if confirmed.is_empty() { Ok(()) } else { accept(confirmed) }
            };
            context.process_queue(Phase::Confirm, queue, recheck, consume).await?;
        }
        stats.counts.inconclusive += candidates.len();
        Ok(())
    };
    let output = context.shutdown.run_until_shutdown(recheck_all).await;
    StageResult { stats, output }
}

async fn recheck_batch(
    context: &RunContext<'_>,
    candidates: Vec<DriftCandidate>,
    is_last_round: bool,
) -> Result<StageResult<ConfirmStats, RecheckedBatch>> {
    let reader = &context.reader;
    let (comparison, topology) = (&*reader.comparison, reader.index.topology());
    let requests = Vec::from_iter(candidates.iter().map(|candidate| &candidate.request));
    let lookups = reader.lookup_documents(&requests).await?;
    let (mut stats, mut batch) = (ConfirmStats::default(), RecheckedBatch::default());
    for (candidate, lookup) in candidates.into_iter().zip(lookups) {
        let counts = &mut stats.counts;
        counts.hashed += u64::from(lookup.has_both_bodies() && !candidate.was_hashed());
        let is_dropped = matches!(lookup.expected, ExpectedState::Dropped);
        let was_unread = candidate.source.is_some_and(|source| source.content == Content::Unread);
        stats.dropped_count += u64::from(is_dropped && was_unread);
        let is_ignored = context.settings.get_orphan_policy(&candidate.request) == OrphanPolicy::Ignore
            && lookup.get_verdict(comparison) == Verdict::Drift(DriftKind::Orphaned);
        match candidate.recheck(&lookup, comparison, is_last_round) {
            _ if is_ignored => counts.ignored_orphans += 1,
            RecheckResult::Cleared(Verdict::OnlyStampsDiffer) => counts.unchanged += 1,
            RecheckResult::Cleared(Verdict::Newer) => counts.newer += 1,
            RecheckResult::Cleared(_) if is_dropped && candidate.copy.is_none() => counts.excluded += 1,
            // The two sides differed only in the rounding of a timestamp.
            RecheckResult::Cleared(_) if candidate.is_unchanged_in(&lookup) => {}
            RecheckResult::Cleared(_) | RecheckResult::CaughtUp => counts.settled += 1,
            RecheckResult::Confirmed(kind) => {
                stats.sample_drift_count += u64::from(candidate.is_sampled);
                let (finding, mut request) =
                    (lookup.build_finding(kind, comparison, topology), candidate.request);
                request.add_locations(lookup.list_locations());
                batch.confirmed.push(ConfirmedDrift { finding, request, lookup });
            }
            RecheckResult::Undecided => batch.undecided.push(DriftCandidate::from_lookup(
                &lookup,
                candidate.request,
                candidate.is_sampled,
            )),
        }
    }
    if batch.confirmed.is_empty() {
        return Ok(StageResult { stats, output: Ok(batch) });
    }
    let mut findings = Vec::from_iter(batch.confirmed.iter_mut().map(|drift| &mut drift.finding));
    for finding in &mut findings {
        // The shard of a missing document is known only if the alias has a single index.
        if let Some(index) = finding.index.as_ref().or(topology.indices.iter().exactly_one().ok()) {
            finding.shard =
                reader.index.find_shard(index, finding.routing.as_ref().unwrap_or(&finding.id)).await;
        }
    }
    reader.source.annotate_findings(&mut findings, topology).await;
    // An index that has left the alias falls behind the source, which is not drift of the alias.
    Ok(StageResult { stats, output: reader.index.check_alias_unchanged().await.map(|()| batch) })
}
