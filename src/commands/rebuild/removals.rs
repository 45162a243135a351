//! Limits what a rebuild removes: the documents that the swap would drop, and the deletes after the swap.

use std::cell::Cell;

use super::index_diff::{find_copies_by_id, list_only_in_old};
use super::session::Rebuild;
use super::validate::OldIndexAudit;
use crate::engine::lookup::DocumentReader;
use crate::error::Result;
use crate::index::IndexReader;
use crate::model::finding::{DriftKind, Finding, Outcome};
use crate::model::records::Membership;
use crate::model::refusal::{Guard, GuardOverride, Refusal};
use crate::reconcile::compare::candidate::LookupRequest;
use crate::reconcile::compare::lookup_result::{LookupResult, Verdict};
use crate::reconcile::guard::{MIN_GUARDED_COUNT, WriteLimits, exceeds_max_share};
use crate::reconcile::plan::OrphanPolicy;
use crate::util::progress::Phase;
use crate::util::spill::SpillQueue;

/// How many documents all passes over one index may delete in total.
pub(super) struct DeleteBudget {
    pub limit: u64,
    reserved: Cell<u64>,
}

/// The documents of the old index that the source lacks.
#[derive(Default)]
struct Removals {
    requests: SpillQueue<LookupRequest>,
    /// How many of them are outside the alias filter.
    outside_count: u64,
}

impl DeleteBudget {
    pub fn new(limit: u64) -> Self {
        Self { limit, reserved: 0.into() }
    }

    /// These rows were deleted during the rebuild, so `max_deletes` does not apply, and `allow_deletes` can
    /// only raise the limit.
    pub fn for_live_index(limits: WriteLimits, document_count: u64) -> Self {
        let ratio_limit = (limits.max_share * document_count as f64) as u64;
        Self::new(ratio_limit.max(MIN_GUARDED_COUNT).max(limits.allow_deletes.unwrap_or(0)))
    }

    /// Reserves all `count` deletes or none.
    pub fn reserve(&self, count: u64) -> Result<(), Refusal> {
        let total = self.reserved.get() + count;
        if total <= self.limit {
            self.reserved.set(total);
            return Ok(());
        }
        let cause = format!(
            "{total} documents left the source during the rebuild, which exceeds the limit of {} from \
             repair.max_share, so they stay in the index",
            self.limit
        );
        Err(build_limit_refusal(cause, total))
    }
}

fn build_limit_refusal(cause: String, delete_count: u64) -> Refusal {
    Refusal::new(Guard::Deletes, cause, "Check that the source is complete.")
        .with_override(GuardOverride::AllowDeletes(delete_count))
}

/// False if the audit of the old index paired so many documents that the rest are within every limit.
pub(super) fn may_exceed_removal_limits(rebuild: &Rebuild<'_>, audit: Option<OldIndexAudit>) -> bool {
    rebuild.admin.hides_documents()
        || rebuild.context.settings.orphans == OrphanPolicy::Ignore
        || audit.is_none_or(|OldIndexAudit { document_count, paired_count }| {
            let unpaired_count = document_count.saturating_sub(paired_count);
            find_exceeded_limit(rebuild.policy.limits, unpaired_count, document_count).is_some()
        })
}

/// Call this directly after the load. `new` then still has the rows that were deleted during the load, so
/// they do not count as removals.
pub(super) async fn check_removals(
    rebuild: &Rebuild<'_>,
    old_name: &str,
    new: &dyn IndexReader,
) -> Result<()> {
    // The swap moves every alias, so the whole index counts, and not only what the job's alias shows.
    let (context, old) = (rebuild.context, rebuild.open_index(old_name).await?.index);
    let reader = context.reader.with_index(&*old);
    let candidates = list_only_in_old(rebuild, &*old, new).await;
    futures::join!(old.close(), new.close());
    let mut removals = confirm_removals(rebuild, &reader, candidates?).await?;
    if removals.requests.is_empty() {
        return Ok(());
    }
    let document_count = old.count_documents().await?;
    if find_refusal(rebuild, &removals, document_count).is_some() {
        // The indexer may be about to delete them.
        context.wait_to_settle().await;
        removals = confirm_removals(rebuild, &reader, removals.requests).await?;
    }
    let Some(refusal) = find_refusal(rebuild, &removals, document_count) else { return Ok(()) };
    refuse_removals(rebuild, &reader, refusal, removals.requests).await
}

fn find_refusal(rebuild: &Rebuild<'_>, removals: &Removals, document_count: u64) -> Option<Refusal> {
    let (context, limits, count) = (rebuild.context, rebuild.policy.limits, removals.requests.len());
    if removals.outside_count > 0 && !limits.trust_job {
        let cause = format!(
            "the swap would remove {} documents that are outside the filter of `{}` and that the source lacks",
            removals.outside_count,
            context.reader.index.topology().name
        );
        let advice =
            "Rebuild with a job whose alias and source cover the whole index, or use `trueup repair`.";
        let refusal = Refusal::new(Guard::ForeignDocuments, cause, advice);
        return Some(refusal.with_override(GuardOverride::TrustJob));
    }
    if count > 0 && context.settings.orphans == OrphanPolicy::Ignore {
        let cause = format!(
            "the swap would remove {count} documents that only the index has, and repair.orphans is \"ignore\""
        );
        let advice = "If they may be removed, set repair.orphans = \"report\".";
        return Some(Refusal::new(Guard::Deletes, cause, advice));
    }
    let limit = find_exceeded_limit(limits, count, document_count)?;
    let cause = format!("the swap would remove {count} of {document_count} documents, which exceeds {limit}");
    Some(build_limit_refusal(cause, count))
}

/// Returns the name and value of the limit that removing `count` of `document_count` documents exceeds.
fn find_exceeded_limit(limits: WriteLimits, count: u64, document_count: u64) -> Option<String> {
    let WriteLimits { max_share, max_deletes, allow_deletes, .. } = limits;
    match allow_deletes {
        Some(limit) => {
            (count > limit).then(|| format!("the number of deletes allowed for this run ({limit})"))
        }
        None if count > max_deletes => Some(format!("repair.max_deletes ({max_deletes})")),
        None => exceeds_max_share(count, max_share, document_count)
            .then(|| format!("repair.max_share ({max_share})")),
    }
}

/// Records the refusal, and reports a finding for each of its documents in the index that `reader` reads.
pub(super) async fn refuse_removals(
    rebuild: &Rebuild<'_>,
    reader: &DocumentReader<'_>,
    refusal: Refusal,
    requests: SpillQueue<LookupRequest>,
) -> Result<()> {
    rebuild.refuse(refusal.clone());
    let build_finding = |(_, lookup): (LookupRequest, LookupResult)| {
        let mut finding =
            lookup.build_finding(DriftKind::Orphaned, &reader.comparison, reader.index.topology());
        finding.set_outcome(Outcome::Refused, &refusal);
        finding
    };
    let build_findings = async |requests| {
        Ok(Vec::from_iter(lookup_orphans(reader, requests).await?.into_iter().map(build_finding)))
    };
    let report = |findings: Vec<Finding>| rebuild.report.add_findings(&findings);
    rebuild.context.process_queue(Phase::Lookup, requests, build_findings, report).await
}

/// With `repair.orphans = "ignore"`, an orphan is deleted only if the indexer has deleted it from `old`.
pub(super) async fn select_deletable_orphans(
    rebuild: &Rebuild<'_>,
    orphans: SpillQueue<LookupRequest>,
    old: Option<&dyn IndexReader>,
) -> Result<SpillQueue<LookupRequest>> {
    if rebuild.context.settings.orphans != OrphanPolicy::Ignore {
        return Ok(orphans);
    }
    let mut deletes = SpillQueue::default();
    let Some(old) = old else { return Ok(deletes) };
    for requests in rebuild.context.reader.split_into_batches(orphans.into_values()) {
        let requests = requests?;
        let old_copies = find_copies_by_id(old, requests.iter().map(|request| &request.id)).await?;
        for request in requests.iter().filter(|request| !old_copies.contains_key(&request.id)) {
            deletes.push(request)?;
        }
    }
    Ok(deletes)
}

async fn confirm_removals(
    rebuild: &Rebuild<'_>,
    reader: &DocumentReader<'_>,
    candidates: SpillQueue<LookupRequest>,
) -> Result<Removals> {
    let confirm_batch = async |requests: Vec<LookupRequest>| {
        let mut orphans = Vec::new();
        for (mut request, lookup) in lookup_orphans(reader, requests).await? {
            request.add_locations(lookup.list_locations());
            orphans.push(request);
        }
        let locations = Vec::from_iter(
            orphans.iter().filter_map(|request| Some((request.id.as_str(), request.locations.first()?))),
        );
        let mut outside_count = 0;
        if !locations.is_empty() {
            let copies = rebuild.context.reader.index.get_copies(&locations).await?;
            outside_count =
                copies.iter().flatten().filter(|copy| copy.membership == Membership::Outside).count();
        }
        Ok((orphans, outside_count))
    };
    let mut removals = Removals::default();
    let collect = |(orphans, outside_count): (Vec<LookupRequest>, usize)| {
        removals.outside_count += outside_count as u64;
        orphans.iter().try_for_each(|request| removals.requests.push(request))
    };
    rebuild.context.process_queue(Phase::Lookup, candidates, confirm_batch, collect).await?;
    Ok(removals)
}

async fn lookup_orphans(
    reader: &DocumentReader<'_>,
    requests: Vec<LookupRequest>,
) -> Result<Vec<(LookupRequest, LookupResult)>> {
    let mut pairs = reader.lookup_pairs(requests).await?;
    pairs.retain(|(_, lookup)| lookup.get_verdict(&reader.comparison) == Verdict::Drift(DriftKind::Orphaned));
    Ok(pairs)
}
