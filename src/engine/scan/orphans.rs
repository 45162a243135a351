//! Finds the indexed ids that the source lacks. The source is queried only after the copy was seen.

use std::collections::HashSet;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::by_id::find_candidates_by_id;
use super::classifier::JoinResult;
use super::groups::collect_groups;
use crate::engine::context::RunContext;
use crate::engine::lookup::DocumentReader;
use crate::error::Result;
use crate::reconcile::compare::candidate::DriftCandidate;
use crate::reconcile::join::JoinGroup;
use crate::reconcile::ledger::hash_location;
use crate::reconcile::plan::OrphanPolicy;
use crate::scan_sink::ScanOptions;
use crate::util::batch::split_by_count;
use crate::util::progress::Phase;
use crate::util::spill::SpillQueue;

/// No bodies are read, so a batch can be large.
const MAX_BATCH_IDS: usize = 5_000;

/// An id in the shards of this partition.
#[derive(Serialize, Deserialize)]
struct IndexedId {
    candidate: DriftCandidate,
    copy_count: u64,
    min_location_hash: Option<u32>,
}

/// Moves `result.orphans` to `result.candidates`, and returns how many of them have settled.
///
/// The source scan may have passed an id before its row was created. If the row were then deleted just before
/// the recheck, the id would appear to have been an orphan throughout. So an id that the source now has
/// gets a new first lookup.
pub(super) async fn recheck_orphans(context: &RunContext<'_>, result: &mut JoinResult) -> Result<u64> {
    let (orphans, candidates) = (std::mem::take(&mut result.orphans), &mut result.candidates);
    let mut created = SpillQueue::default();
    let check_batch = async |batch: Vec<DriftCandidate>| {
        split_by_presence(&context.reader, batch, |candidate| candidate).await
    };
    let collect = |(present, absent): (Vec<DriftCandidate>, Vec<DriftCandidate>)| {
        present.iter().try_for_each(|candidate| created.push(&candidate.request))?;
        absent.iter().try_for_each(|candidate| candidates.push(candidate))
    };
    let batches = split_by_count(orphans.into_values(), || MAX_BATCH_IDS);
    context.process_batches(batches, check_batch, collect).await?;
    if created.is_empty() {
        return Ok(0);
    }
    let max_candidate_count = candidates.len() + created.len();
    find_candidates_by_id(context, Phase::Lookup, created, candidates).await?;
    Ok(max_candidate_count - candidates.len())
}

/// A partition looks up its source ids in the index, which covers every id that the source has. That leaves
/// the orphans. Each belongs to the partition whose shards have its copy with the lowest location hash.
pub(super) async fn add_partition_orphans(context: &RunContext<'_>, result: &mut JoinResult) -> Result<()> {
    context.start_phase(Phase::Scan, 0);
    let collector =
        context.create_collector(ScanOptions { include_revisions: true, ..ScanOptions::default() });
    context.reader.index.scan_documents(collector.create_sink(&context.progress.index)).await?;
    let to_indexed_id = |group: &JoinGroup<'_>| {
        let mut candidate = group.to_candidate();
        // The shards of another partition may have more copies.
        candidate.request.is_single_unrouted_copy = false;
        let min_location_hash = group.copy_metadata.iter().map(|copy| copy.copy_revision.location_hash).min();
        Some(IndexedId { candidate, copy_count: group.copies.len() as u64, min_location_hash })
    };
    let indexed_ids = collect_groups(collector, to_indexed_id).await?;

    result.stats.totals.index = 0;
    let check_batch = async |batch: Vec<IndexedId>| {
        let copy_count: u64 = batch.iter().map(|indexed| indexed.copy_count).sum();
        Ok((copy_count, select_own_orphans(&context.reader, batch).await?))
    };
    let collect = |(copy_count, orphans): (u64, Vec<DriftCandidate>)| {
        result.stats.totals.index += copy_count;
        if context.settings.orphans == OrphanPolicy::Ignore {
            result.stats.counts.ignored_orphans += orphans.len() as u64;
            return Ok(());
        }
        orphans.iter().try_for_each(|orphan| result.candidates.push(orphan))
    };
    context.start_phase(Phase::Lookup, indexed_ids.len());
    let batches = split_by_count(indexed_ids.into_values(), || MAX_BATCH_IDS);
    context.process_batches(batches, check_batch, collect).await
}

/// Returns the items whose ids the source has, and the others.
async fn split_by_presence<T>(
    reader: &DocumentReader<'_>,
    batch: Vec<T>,
    get_candidate: fn(&T) -> &DriftCandidate,
) -> Result<(Vec<T>, Vec<T>)> {
    let ids = Vec::from_iter(batch.iter().map(|item| get_candidate(item).request.id.as_str()));
    let existing_ids = HashSet::<String>::from_iter(reader.source.find_existing_ids(&ids).await?);
    Ok(batch.into_iter().partition(|item| existing_ids.contains(&get_candidate(item).request.id)))
}

async fn select_own_orphans(
    reader: &DocumentReader<'_>,
    batch: Vec<IndexedId>,
) -> Result<Vec<DriftCandidate>> {
    let (_, orphans) = split_by_presence(reader, batch, |indexed| &indexed.candidate).await?;
    if orphans.is_empty() {
        return Ok(Vec::new());
    }
    let ids = Vec::from_iter(orphans.iter().map(|orphan| orphan.candidate.request.id.as_str()));
    let copies = reader.index.locate_copies(&ids).await?.into_iter();
    let hashes =
        copies.map(|(id, location)| (id, hash_location(&location.index, location.routing.as_deref())));
    let min_hashes = hashes.into_grouping_map().min();
    let is_in_partition = |IndexedId { candidate, min_location_hash, .. }: &IndexedId| {
        min_hashes.get(&candidate.request.id).is_none_or(|hash| *min_location_hash <= Some(*hash))
    };
    Ok(orphans.into_iter().filter(is_in_partition).map(|orphan| orphan.candidate).collect())
}
