//! Looks up ids on both sides with real-time reads.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::stream::{self, StreamExt, TryStreamExt};
use itertools::Itertools;

use super::transactions::{OpenTransactions, SHORT_WAIT};
use crate::error::Result;
use crate::index::IndexReader;
use crate::model::records::{IndexCopy, IndexLocation, SourceDocument, get_custom_routing, is_indexable};
use crate::reconcile::compare::candidate::LookupRequest;
use crate::reconcile::compare::comparison::{Buffers, Comparison};
use crate::reconcile::compare::documents::{ExpectedState, HashedCopy};
use crate::reconcile::compare::lookup_result::LookupResult;
use crate::source::Source;
use crate::util::batch::split_by_count;
use crate::util::thread_pool::offload;

const MAX_BATCH_IDS: usize = 1_000;
const MAX_BATCH_BYTES: usize = 4 << 20;
/// The mean body size of a batch with at least this many documents replaces the estimate.
const MIN_REPRESENTATIVE_BATCH: usize = 100;
/// Body sizes are unknown before the first batch, so the first estimate is high.
const INITIAL_BODY_BYTES: usize = 128 << 10;
pub const MAX_CONCURRENT_BATCHES: usize = 4;
/// A second pass is needed if the source document names a routing, and more only if that routing changes.
const MAX_PASSES: usize = 4;

pub struct DocumentReader<'a> {
    pub source: &'a dyn Source,
    pub index: &'a dyn IndexReader,
    pub comparison: Arc<Comparison>,
    /// False for an index to which no indexer writes, so that no source transaction can affect it.
    pub tracks_transactions: bool,
    /// The estimated mean size of a body.
    body_bytes: AtomicUsize,
    transactions: OpenTransactions,
}

/// What both sides returned for one id, before hashing.
struct RawLookup {
    id: String,
    /// Each with the routing under which it was requested.
    copies: Vec<(Option<String>, IndexCopy)>,
    open_transactions: Arc<[String]>,
    documents: Vec<SourceDocument>,
}

impl<'a> DocumentReader<'a> {
    pub fn new(source: &'a dyn Source, index: &'a dyn IndexReader, comparison: Arc<Comparison>) -> Self {
        Self {
            source,
            index,
            comparison,
            tracks_transactions: true,
            body_bytes: INITIAL_BODY_BYTES.into(),
            transactions: OpenTransactions::default(),
        }
    }

    /// A reader of the same source and another index.
    pub fn with_index(&self, index: &'a dyn IndexReader) -> Self {
        Self::new(self.source, index, self.comparison.clone())
    }

    /// Waits for the transactions in `names` to end. `None` means all that are open now. Returns false if one
    /// stays open for longer than `source.timeout`.
    pub async fn wait_for_transactions(&self, names: Option<&[String]>) -> Result<bool> {
        let timeout = self.source.capabilities().transaction_timeout;
        Ok(self.transactions.wait_for_completion(self.source, names, timeout).await?.is_empty())
    }

    /// Looks up several batches concurrently, and calls `visit` in the order of `requests`.
    pub async fn for_each_lookup(
        &self,
        requests: impl IntoIterator<Item = LookupRequest>,
        mut visit: impl FnMut(&LookupResult),
    ) -> Result<()> {
        let lookup_batch =
            async |batch: Result<Vec<LookupRequest>>| self.lookup_documents(&Vec::from_iter(&batch?)).await;
        let mut batches = stream::iter(self.split_into_batches(requests.into_iter().map(Ok)))
            .map(&lookup_batch)
            .buffered(MAX_CONCURRENT_BATCHES);
        while let Some(lookups) = batches.try_next().await? {
            lookups.iter().for_each(&mut visit);
        }
        Ok(())
    }

    /// Limits each batch by count, and by the estimated bytes of its lookup.
    pub fn split_into_batches<T>(
        &self,
        values: impl Iterator<Item = Result<T>>,
    ) -> impl Iterator<Item = Result<Vec<T>>> {
        split_by_count(values, || {
            let max_count = MAX_BATCH_IDS.min(self.index.max_batch_size());
            (MAX_BATCH_BYTES / self.body_bytes.load(Ordering::Relaxed).max(1)).clamp(1, max_count)
        })
    }

    /// A small batch can at most halve the estimate, so that a few small documents do not cause an
    /// oversized batch of large ones.
    fn record_body_bytes(&self, byte_count: usize, body_count: usize) {
        if let Some(mean) = byte_count.checked_div(body_count) {
            let is_representative = body_count >= MIN_REPRESENTATIVE_BATCH;
            let min_estimate =
                if is_representative { 0 } else { self.body_bytes.load(Ordering::Relaxed) / 2 };
            self.body_bytes.store(mean.max(min_estimate), Ordering::Relaxed);
        }
    }

    /// Returns each request with its result.
    pub async fn lookup_pairs(
        &self,
        requests: Vec<LookupRequest>,
    ) -> Result<Vec<(LookupRequest, LookupResult)>> {
        let lookups = self.lookup_documents(&Vec::from_iter(&requests)).await?;
        Ok(requests.into_iter().zip(lookups).collect())
    }

    /// The results are in the order of `requests`.
    pub async fn lookup_documents(&self, requests: &[&LookupRequest]) -> Result<Vec<LookupResult>> {
        self.read_all_locations(requests, false).await
    }

    /// Also lists the open source transactions, which may have written or deleted a copy.
    pub async fn lookup_before_write(
        &self,
        requests: impl IntoIterator<Item = &LookupRequest>,
    ) -> Result<Vec<LookupResult>> {
        self.read_all_locations(&Vec::from_iter(requests), self.tracks_transactions).await
    }

    async fn read_all_locations(
        &self,
        requests: &[&LookupRequest],
        lists_transactions: bool,
    ) -> Result<Vec<LookupResult>> {
        let mut pending = Vec::from_iter(self.get_initial_locations(requests).await?.into_iter().enumerate());
        let mut lookups = BTreeMap::new();
        for _ in 0..MAX_PASSES {
            let requests = Vec::from_iter(pending.iter().map(|(_, request)| request));
            let mut pass = self.read_both_sides(&requests, lists_transactions).await?.into_iter();
            pending.retain_mut(|(position, request)| {
                let Some(lookup) = pass.next() else { return false };
                let searched_count = request.locations.len();
                request.add_locations(self.list_locations_to_rule_out(&lookup));
                lookups.insert(*position, lookup);
                request.locations.len() > searched_count
            });
            if pending.is_empty() {
                break;
            }
        }
        Ok(lookups.into_values().collect())
    }

    /// Returns what the index should contain for each id, in order. It reads only the source.
    pub async fn get_expected_documents(&self, ids: &[&str]) -> Result<Vec<ExpectedState>> {
        let fetched = self.source.fetch_documents(ids).await?;
        let byte_count = count_body_bytes(&fetched);
        self.record_body_bytes(byte_count, fetched.len());
        let mut documents_by_id = fetched.into_iter().into_group_map_by(|document| document.id.clone());
        let groups = Vec::from_iter(ids.iter().map(|id| documents_by_id.remove(*id).unwrap_or_default()));
        let comparison = self.comparison.clone();
        offload(byte_count, move || {
            let mut buffers = Buffers::default();
            let build_state = |documents: Vec<_>| comparison.build_expected_state(&documents, &mut buffers);
            Ok(groups.into_iter().map(build_state).collect())
        })
        .await
    }

    async fn get_initial_locations(&self, requests: &[&LookupRequest]) -> Result<Vec<LookupRequest>> {
        let indices = &self.index.topology().indices;
        let needs_search = |request: &&&LookupRequest| {
            is_indexable(&request.id) && !(request.is_single_unrouted_copy && indices.len() == 1)
        };
        let unlocated =
            Vec::from_iter(requests.iter().filter(needs_search).map(|request| request.id.as_str()));
        let located =
            if unlocated.is_empty() { Vec::new() } else { self.index.locate_copies(&unlocated).await? };
        let located = located.into_iter().into_group_map();
        let add_locations = |request: &&LookupRequest| {
            let mut request = LookupRequest::clone(request);
            let mut locations = located.get(&request.id).cloned().unwrap_or_default();
            if let [index] = &indices[..] {
                let to_location = |routing| IndexLocation { index: index.clone(), routing };
                locations.extend(request.is_single_unrouted_copy.then(|| to_location(None)));
                if self.comparison.routing_field.is_none() {
                    locations.push(to_location(self.comparison.alias_routing.clone()));
                }
            }
            request.add_locations(locations);
            // An earlier report or the journal may name an index that has since left the alias.
            request
                .locations
                .retain(|location| indices.contains(&location.index) && is_indexable(&request.id));
            request
        };
        Ok(requests.iter().map(add_locations).collect())
    }

    /// A search does not see the newest writes. So a document is missing or misplaced only if a real-time
    /// get finds it in none of the locations to which the indexer would write it.
    fn list_locations_to_rule_out(&self, lookup: &LookupResult) -> Vec<IndexLocation> {
        let Some(expected) = lookup.get_expected_document() else { return Vec::new() };
        let is_found =
            lookup.copies().any(|hashed_copy| hashed_copy.is_at_expected_location(&lookup.id, expected));
        let lacks_routing = |index: &&String| {
            let routing = get_custom_routing(&lookup.id, expected.routing.as_deref());
            lookup.copies().any(|hashed_copy| {
                hashed_copy.copy.location.index == **index && !hashed_copy.has_routing(&lookup.id, routing)
            })
        };
        let indices = self.index.topology().indices.iter().filter(|index| !is_found || lacks_routing(index));
        indices
            .map(|index| IndexLocation { index: index.clone(), routing: expected.routing.clone() })
            .collect()
    }

    async fn read_both_sides(
        &self,
        requests: &[&LookupRequest],
        lists_transactions: bool,
    ) -> Result<Vec<LookupResult>> {
        // An id occurs twice if it was deleted between a partition's source scan and its index scan.
        let ids =
            Vec::from_iter(requests.iter().map(|request| request.id.as_str()).sorted_unstable().dedup());
        let requested: Vec<_> = requests
            .iter()
            .flat_map(|request| request.locations.iter().map(|location| (request.id.as_str(), location)))
            .collect();
        // Read the index first. The source document is then at least as new as the copy, so a write that is
        // conditional on that copy cannot replace newer data with older data.
        let copies =
            if requested.is_empty() { Vec::new() } else { self.index.get_copies(&requested).await? };
        let open_transactions = match lists_transactions {
            true => self.transactions.wait_for_completion(self.source, None, SHORT_WAIT).await?.into(),
            false => Arc::<[String]>::default(),
        };
        let fetched = self.source.fetch_documents(&ids).await?;

        let source_bytes = count_body_bytes(&fetched);
        let index_bytes: usize = copies.iter().flatten().map(|copy| copy.body.len()).sum();
        let body_count = fetched.len().max(copies.iter().flatten().count());
        self.record_body_bytes(source_bytes.max(index_bytes), body_count);

        let documents_by_id = fetched.into_iter().into_group_map_by(|document| document.id.clone());
        let mut copies = copies.into_iter();
        let build_raw_lookup = |request: &&LookupRequest| RawLookup {
            id: request.id.clone(),
            copies: request
                .locations
                .iter()
                .filter_map(|location| Some((location.routing.clone(), copies.next()??)))
                .collect(),
            open_transactions: open_transactions.clone(),
            documents: documents_by_id.get(&request.id).cloned().unwrap_or_default(),
        };
        let (raw_lookups, comparison) =
            (Vec::from_iter(requests.iter().map(build_raw_lookup)), self.comparison.clone());
        offload(source_bytes + index_bytes, move || {
            let mut buffers = Buffers::default();
            Ok(raw_lookups.into_iter().map(|raw| raw.into_result(&comparison, &mut buffers)).collect())
        })
        .await
    }
}

pub fn count_body_bytes(documents: &[SourceDocument]) -> usize {
    documents.iter().flat_map(|document| &document.body).map(|body| body.len()).sum()
}

impl RawLookup {
    fn into_result(mut self, comparison: &Comparison, buffers: &mut Buffers) -> LookupResult {
        self.copies.sort_by_key(|(_, copy)| std::cmp::Reverse(copy.revision.seq_no));
        let mut all_copies = Vec::<HashedCopy>::new();
        for (routing, copy) in self.copies {
            match all_copies.iter_mut().find(|hashed_copy| hashed_copy.copy.location == copy.location) {
                Some(hashed_copy) => hashed_copy.lookup_routings.push(routing),
                None => all_copies.push(HashedCopy {
                    lookup_routings: vec![routing],
                    ..comparison.hash_index_copy(&self.id, copy, buffers)
                }),
            }
        }
        let expected = comparison.build_expected_state(&self.documents, buffers);
        if let ExpectedState::Present(document) = &expected {
            for hashed_copy in &mut all_copies {
                comparison.apply_rounding_tolerance(&self.id, hashed_copy, document, buffers);
            }
        }
        LookupResult {
            id: self.id,
            source: self.documents.pop(),
            expected,
            all_copies,
            open_transactions: self.open_transactions,
        }
    }
}
