//! Runs the write preflight against the index that the alias points to, before a rebuild writes anything.

use std::collections::BTreeSet;

use super::session::Rebuild;
use crate::engine::guard::MAX_REFUSALS;
use crate::engine::preflight::{Coverage, Preflight, PreflightResult};
use crate::engine::scan::{ScanRequest, find_candidates};
use crate::error::Result;
use crate::model::refusal::Refusal;
use crate::reconcile::compare::candidate::LookupRequest;
use crate::reconcile::compare::lookup_result::{LookupResult, Verdict};
use crate::reconcile::preflight::restriction::Restriction;
use crate::reconcile::preflight::screen::ProposedWrite;
use crate::util::progress::Phase;
use crate::util::spill::SpillQueue;

/// The drift candidates arrive in hash order, so the first ones are an unbiased sample.
const MAX_EVIDENCE_IDS: usize = 10_000;

#[derive(Clone, Copy)]
pub(super) struct OldIndexAudit {
    pub document_count: u64,
    /// The documents whose content was compared with a source document.
    pub paired_count: u64,
}

/// The new index may have other content than the old one, but must keep its fields, its routing and its
/// selection of rows. Returns `None` if the old index was not scanned.
pub(super) async fn validate_rebuild(rebuild: &Rebuild<'_>) -> Result<Option<OldIndexAudit>> {
    let (context, reader) = (rebuild.context, &rebuild.context.reader);
    let preflight = Preflight::new(reader, context.settings.orphans).for_rebuild();
    if reader.source.is_empty().await? {
        rebuild.refuse(Refusal::empty_source());
        return Ok(None);
    }
    if rebuild.policy.limits.trust_job {
        return preflight.learn_time_styles().await.map(|()| None);
    }
    let (stats, candidates) =
        rebuild.report.record_scan(find_candidates(context, ScanRequest::default()).await)?;
    let (mut requests, mut evidence_requests) = (SpillQueue::default(), Vec::new());
    for candidate in candidates.into_values() {
        let request = candidate?.request;
        requests.push(&request)?;
        evidence_requests.extend((evidence_requests.len() < MAX_EVIDENCE_IDS).then_some(request));
    }
    context.start_phase(Phase::Guards, 0);
    let coverage = Coverage {
        index_count: reader.index.count_documents().await?,
        is_complete: evidence_requests.len() as u64 == requests.len(),
    };
    let add_if_drifted = |lookup: &LookupResult| {
        if matches!(lookup.get_verdict(&reader.comparison), Verdict::Drift(_)) {
            preflight.add_drifted_lookup(lookup);
        }
    };
    reader.for_each_lookup(evidence_requests, add_if_drifted).await?;
    let restrictions = preflight.analyze_samples(coverage, |_, _| ()).await?.restrictions;
    let (job_wide, per_document): (Vec<_>, Vec<_>) = select_untrusted(rebuild, restrictions)
        .filter(Restriction::applies_to_rebuild)
        .partition(Restriction::applies_to_whole_job);
    job_wide.iter().take(MAX_REFUSALS).for_each(|restriction| rebuild.refuse(restriction.to_refusal()));
    if job_wide.is_empty() && !per_document.is_empty() {
        refuse_restricted_writes(rebuild, &preflight, &per_document, requests).await?;
    }
    let paired_count = stats.counts.hashed;
    Ok(stats.totals.map(|totals| OldIndexAudit { document_count: totals.index, paired_count }))
}

/// An earlier run built the live index, and the job may have changed since then.
pub(super) async fn validate_resumption(rebuild: &Rebuild<'_>) -> Result<()> {
    let (reader, limits) = (&rebuild.context.reader, rebuild.policy.limits);
    let preflight = Preflight::new(reader, rebuild.context.settings.orphans);
    if limits.trust_job {
        return preflight.learn_time_styles().await;
    }
    let index_count = reader.index.count_documents().await?;
    let PreflightResult { restrictions, sample_stats } =
        preflight.analyze_samples(Coverage { index_count, is_complete: false }, |_, _| ()).await?;
    let (versioning, is_gated) = (rebuild.write_context.versioning, rebuild.lease.outbox.gate.is_some());
    let refusals = (select_untrusted(rebuild, restrictions).filter(Restriction::applies_to_whole_job))
        .map(|restriction| restriction.to_refusal())
        .chain(sample_stats.check_scope().filter(|_| limits.allow_deletes.is_none()))
        .chain(sample_stats.check_versioning(versioning, is_gated, reader.index.topology(), index_count));
    for refusal in refusals.take(MAX_REFUSALS) {
        let cause =
            format!("the unfinished rebuild needs the job that started it. With this job, {}", refusal.cause);
        rebuild.refuse(Refusal { cause, ..refusal });
    }
    Ok(())
}

fn select_untrusted(
    rebuild: &Rebuild<'_>,
    restrictions: Vec<Restriction>,
) -> impl Iterator<Item = Restriction> {
    restrictions.into_iter().filter(|restriction| !restriction.is_trusted(&rebuild.policy.trusted_fields))
}

/// The swap is in effect a write to every id that differs, so one refused write refuses the swap.
async fn refuse_restricted_writes(
    rebuild: &Rebuild<'_>,
    preflight: &Preflight<'_>,
    restrictions: &[Restriction],
    requests: SpillQueue<LookupRequest>,
) -> Result<()> {
    let (reader, mut causes) = (&rebuild.context.reader, BTreeSet::new());
    for batch in reader.split_into_batches(requests.into_values()) {
        let lookups = reader.lookup_documents(&Vec::from_iter(&batch?)).await?;
        let writes = Vec::from_iter(
            lookups.iter().flat_map(|lookup| ProposedWrite::list_all(lookup, reader.index.topology())),
        );
        for restriction in preflight.find_restrictions(restrictions, &writes).await?.into_iter().flatten() {
            if causes.insert(&restriction.cause) {
                rebuild.refuse(restriction.to_refusal());
            }
        }
    }
    Ok(())
}
