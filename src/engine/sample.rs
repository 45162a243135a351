//! Samples documents for `init`, `check` and the write preflight.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::lookup::DocumentReader;
use crate::error::Result;
use crate::index::IndexReader;
use crate::model::records::{IndexCopy, IndexLocation};
use crate::reconcile::compare::candidate::LookupRequest;
use crate::reconcile::compare::lookup_result::LookupResult;
use crate::reconcile::sample_stats::SAMPLE_SIZE;

const NEWEST_SAMPLE_SIZE: usize = 200;
/// The limits of [`for_each_sampled_copy`], whose caller keeps the copies in memory.
const COPY_SAMPLE_SIZE: usize = 500;
const COPY_BATCH_SIZE: usize = 25;
const MAX_COPY_SAMPLE_BYTES: usize = 32 << 20;

/// Looks up a random sample of the indexed ids on both sides. Returns those ids.
pub async fn sample_index(
    reader: &DocumentReader<'_>,
    visit: impl FnMut(&LookupResult),
) -> Result<BTreeSet<String>> {
    let mut requests = BTreeMap::<String, LookupRequest>::new();
    for (id, location) in reader.index.sample_ids(SAMPLE_SIZE).await? {
        requests.entry(id.clone()).or_insert_with(|| create_request(id, None)).add_locations([location]);
    }
    let ids = requests.keys().cloned().collect();
    reader.for_each_lookup(requests.into_values(), visit).await?;
    Ok(ids)
}

/// Looks up a sample of the source's ids on both sides, except for `skipped_ids`.
pub async fn sample_source(
    reader: &DocumentReader<'_>,
    skipped_ids: &BTreeSet<String>,
    visit: impl FnMut(&LookupResult),
) -> Result<()> {
    let ids = BTreeSet::from_iter(reader.source.list_sample_ids(SAMPLE_SIZE).await?);
    reader.for_each_lookup(ids.difference(skipped_ids).map(LookupRequest::new), visit).await
}

/// Looks up the most recently indexed ids, newest first. `visit` also receives the shard, if it is known.
pub async fn sample_newest(
    reader: &DocumentReader<'_>,
    mut visit: impl FnMut(&LookupResult, Option<u32>),
) -> Result<()> {
    let copies = reader.index.list_newest_ids(NEWEST_SAMPLE_SIZE).await?;
    let mut shards = HashMap::new();
    for (id, location) in &copies {
        let routing = location.routing.as_ref().unwrap_or(id);
        shards.insert(id.clone(), reader.index.find_shard(&location.index, routing).await);
    }
    let requests = copies.into_iter().map(|(id, location)| create_request(id, Some(location)));
    reader.for_each_lookup(requests, |lookup| visit(lookup, shards.get(&lookup.id).copied().flatten())).await
}

/// Reads a random sample of copies from the index alone, for a caller that has no comparison yet.
pub async fn for_each_sampled_copy(
    index: &dyn IndexReader,
    mut visit: impl FnMut(&str, IndexCopy),
) -> Result<()> {
    let mut byte_count = 0;
    for batch in index.sample_ids(COPY_SAMPLE_SIZE).await?.chunks(COPY_BATCH_SIZE) {
        let locations = Vec::from_iter(batch.iter().map(|(id, location)| (id.as_str(), location)));
        for ((id, _), copy) in batch.iter().zip(index.get_copies(&locations).await?) {
            let Some(copy) = copy else { continue };
            byte_count += copy.body.len();
            visit(id, copy);
        }
        if byte_count > MAX_COPY_SAMPLE_BYTES {
            break;
        }
    }
    Ok(())
}

/// The sample names the location of each copy, so the lookup needs no search to find it.
fn create_request(id: String, location: Option<IndexLocation>) -> LookupRequest {
    LookupRequest {
        locations: Vec::from_iter(location),
        is_single_unrouted_copy: true,
        ..LookupRequest::new(id)
    }
}
