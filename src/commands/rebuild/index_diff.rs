//! Compares the old index with the new one directly, without the source.

use std::collections::HashMap;
use std::sync::Arc;

use super::session::Rebuild;
use crate::engine::scan::groups::collect_groups;
use crate::error::Result;
use crate::index::IndexReader;
use crate::model::records::{IndexCopy, IndexLocation, Membership};
use crate::reconcile::compare::candidate::LookupRequest;
use crate::reconcile::compare::comparison::Comparison;
use crate::scan_sink::{ScanCollector, ScanOptions};
use crate::util::progress::Phase;
use crate::util::spill::SpillQueue;

/// Returns the ids whose content differs under `comparison`, or that only one index has. If `old` is `None`,
/// that is every id.
pub(super) async fn list_differing_ids(
    rebuild: &Rebuild<'_>,
    old: Option<&dyn IndexReader>,
    new: &dyn IndexReader,
    comparison: Arc<Comparison>,
) -> Result<SpillQueue<String>> {
    let context = rebuild.context;
    for index in old.into_iter().chain([new]) {
        rebuild.refresh_index(index).await?;
    }
    context.start_phase(Phase::Scan, 0);
    let options = ScanOptions { include_bodies: true, ..ScanOptions::default() };
    let collector = ScanCollector::new(comparison, context.settings.memory_bytes, options);
    let sides =
        old.map(|old| (old, &context.progress.source)).into_iter().chain([(new, &context.progress.index)]);
    let scans = sides.map(|(index, gauge)| index.scan_documents(collector.create_sink(gauge)));
    futures::future::try_join_all(scans).await?;
    collect_groups(collector, |group| match &group.copies[..] {
        [old, new] if old.content == new.content => None,
        _ => Some(group.id.to_owned()),
    })
    .await
}

pub(super) async fn list_only_in_old(
    rebuild: &Rebuild<'_>,
    old: &dyn IndexReader,
    new: &dyn IndexReader,
) -> Result<SpillQueue<LookupRequest>> {
    let context = rebuild.context;
    context.start_phase(Phase::Scan, 0);
    rebuild.refresh_index(old).await?;
    rebuild.refresh_index(new).await?;
    // Both scans deliver copies. Only those of `new` have revisions, which distinguishes the two.
    let options = ScanOptions { include_revisions: true, ..ScanOptions::default() };
    let collector = ScanCollector::new(Arc::default(), context.settings.memory_bytes, options);
    let mut old_sink = collector.create_sink(&context.progress.source);
    old_sink.include_revisions = false;
    let new_sink = collector.create_sink(&context.progress.index);
    futures::try_join!(old.scan_documents(old_sink), new.scan_documents(new_sink))?;
    collect_groups(collector, |group| group.copy_metadata.is_empty().then(|| group.to_lookup_request())).await
}

/// Reads one copy of each id from a single index: under the given routing, or else wherever a search finds it.
pub(super) async fn find_copies(
    index: &dyn IndexReader,
    ids_with_routing: &[(&str, Option<&str>)],
) -> Result<HashMap<String, IndexCopy>> {
    let name = index.topology().indices.concat();
    let locations = Vec::from_iter(ids_with_routing.iter().map(|&(id, routing)| {
        (id.to_owned(), IndexLocation { index: name.clone(), routing: routing.map(String::from) })
    }));
    let mut copies = fetch_copies(index, &locations).await?;
    let other_ids =
        Vec::from_iter(locations.iter().map(|(id, _)| id.as_str()).filter(|id| !copies.contains_key(*id)));
    if !other_ids.is_empty() {
        let mut locations = index.locate_copies(&other_ids).await?;
        // After the swap, a search through the alias shows the other index.
        locations.retain(|(_, location)| location.index == name);
        copies.extend(fetch_copies(index, &locations).await?);
    }
    Ok(copies)
}

/// Like [`find_copies`], for ids whose routing is unknown.
pub(super) async fn find_copies_by_id(
    index: &dyn IndexReader,
    ids: impl IntoIterator<Item = &String>,
) -> Result<HashMap<String, IndexCopy>> {
    find_copies(index, &Vec::from_iter(ids.into_iter().map(|id| (id.as_str(), None)))).await
}

async fn fetch_copies(
    index: &dyn IndexReader,
    locations: &[(String, IndexLocation)],
) -> Result<HashMap<String, IndexCopy>> {
    if locations.is_empty() {
        return Ok(HashMap::new());
    }
    let requested = Vec::from_iter(locations.iter().map(|(id, location)| (id.as_str(), location)));
    let copies = index.get_copies(&requested).await?;
    let copies = locations.iter().zip(copies).filter_map(|((id, _), copy)| Some((id.clone(), copy?)));
    Ok(copies.filter(|(_, copy)| copy.membership != Membership::Outside).collect())
}
