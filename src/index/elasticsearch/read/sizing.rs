//! Bounds reads by id in bytes, although a request can limit only the number of ids.

use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::sync::OnceCell;

use crate::error::Result;
use crate::util::batch::{BatchLimits, split_into_batches};

/// The target size of one reply.
pub const PAGE_BYTES: usize = 4 << 20;
/// The maximum size of a caller's batch if all of its documents are large.
pub const MAX_BATCH_BYTES: usize = 16 << 20;
const MAX_REQUEST_BYTES: usize = 2 * PAGE_BYTES;
/// One id in this many is read before the others.
const SAMPLE_STRIDE: usize = 32;
/// The number of ids in a request while no size is known.
pub const FIRST_REQUEST_IDS: usize = 8;
const REQUEST_GROWTH: usize = 8;

/// What is known about the size of the alias's documents.
#[derive(Default)]
pub struct SizeEstimate {
    /// The mean of the last read by id. 0 before the first read.
    mean_bytes: AtomicUsize,
    /// The size that about one document in 200 exceeds.
    large_bytes: OnceCell<usize>,
    requested_id_count: AtomicUsize,
}

impl SizeEstimate {
    pub fn get_max_batch_size(&self) -> usize {
        let bytes = self.mean_bytes.load(Ordering::Relaxed).max(self.large_bytes.get().copied().unwrap_or(0));
        MAX_BATCH_BYTES.checked_div(bytes).map_or(usize::MAX, |id_count| id_count.max(1))
    }

    /// The ids that follow a scan are in the order of their hashes, so their mean size predicts the next batch.
    pub fn skip_index_sample(&self) {
        let _ = self.large_bytes.set(0);
    }

    /// Counts a read of `id_count` ids. Awaits `sample_sizes` once, when enough ids have been read for a caller's
    /// batches to grow: listed ids can be in any order, so the sizes read so far do not predict the next ones.
    pub async fn sample_index_once(
        &self,
        id_count: usize,
        sample_sizes: impl Future<Output = Result<Vec<usize>>>,
    ) -> Result<()> {
        let estimate_large_bytes = || async {
            let mut sizes = sample_sizes.await?;
            // The largest document may be a rare outlier, which must not shrink every batch.
            sizes.sort_unstable();
            Ok(sizes.iter().rev().nth(usize::from(sizes.len() > 1)).copied().unwrap_or(0))
        };
        if self.requested_id_count.fetch_add(id_count, Ordering::Relaxed) + id_count < SAMPLE_STRIDE {
            return Ok(());
        }
        self.large_bytes.get_or_try_init(estimate_large_bytes).await.map(drop)
    }
}

/// The maximum number of ids in the request after one of `id_count` ids, given the document `sizes` seen.
pub fn limit_next_request(id_count: usize, sizes: &[usize]) -> usize {
    let largest_bytes = sizes.iter().copied().fold(1, usize::max);
    (PAGE_BYTES / largest_bytes).clamp(1, id_count * REQUEST_GROWTH)
}

/// Splits one batch of ids into requests. It reads every 32nd id first, and assumes that each other
/// document is as large as the larger of the two sampled ones around it. No id is read twice.
pub struct BatchPlan<'a> {
    estimate: &'a SizeEstimate,
    /// By position in the batch. 0 for a document that is absent or not read yet.
    sizes: Vec<usize>,
    pending_samples: Vec<usize>,
    pending_others: Vec<usize>,
    sample_request_ids: usize,
}

impl<'a> BatchPlan<'a> {
    pub fn new(estimate: &'a SizeEstimate, id_count: usize) -> Self {
        let is_sample = |position: &usize| {
            id_count <= SAMPLE_STRIDE || position.is_multiple_of(SAMPLE_STRIDE) || position + 1 == id_count
        };
        let (pending_samples, pending_others) = (0..id_count).partition(is_sample);
        let sample_request_ids = match estimate.mean_bytes.load(Ordering::Relaxed) {
            0 => FIRST_REQUEST_IDS,
            _ => 2 * SAMPLE_STRIDE,
        };
        let sample_request_ids = sample_request_ids.min(estimate.get_max_batch_size().div_ceil(2));
        Self { estimate, sizes: vec![0; id_count], pending_samples, pending_others, sample_request_ids }
    }

    /// The positions of the next request's ids. Call `record_sizes` before the next call.
    pub fn take_request(&mut self) -> Option<Vec<usize>> {
        if !self.pending_samples.is_empty() {
            let id_count = self.sample_request_ids.min(self.pending_samples.len());
            return Some(self.pending_samples.drain(..id_count).collect());
        }
        let mean_bytes = self.estimate.mean_bytes.load(Ordering::Relaxed);
        let estimate_bytes = |position: &usize| {
            let previous = position / SAMPLE_STRIDE * SAMPLE_STRIDE;
            let next = (previous + SAMPLE_STRIDE).min(self.sizes.len() - 1);
            // An absent document does not predict the sizes of its neighbours.
            Some(self.sizes[previous].max(self.sizes[next])).filter(|bytes| *bytes > 0).unwrap_or(mean_bytes)
        };
        let limits = BatchLimits { max_count: usize::MAX, max_bytes: MAX_REQUEST_BYTES };
        let positions =
            split_into_batches(self.pending_others.iter().copied(), limits, estimate_bytes).next()?;
        self.pending_others.drain(..positions.len());
        Some(positions)
    }

    /// `sizes` has the byte count of each document at `positions`, or 0 if the document is absent.
    pub fn record_sizes(&mut self, positions: &[usize], sizes: &[usize]) {
        positions.iter().zip(sizes).for_each(|(position, bytes)| self.sizes[*position] = *bytes);
        self.sample_request_ids = limit_next_request(positions.len(), sizes);
        let found_count = sizes.iter().filter(|bytes| **bytes > 0).count();
        let mean_bytes = sizes.iter().sum::<usize>().checked_div(found_count).unwrap_or(1);
        self.estimate.mean_bytes.store(mean_bytes, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The byte count of each request for a batch with these `sizes`, after one batch of small documents.
    fn read_batch(sizes: &[usize]) -> Vec<usize> {
        let estimate = SizeEstimate { mean_bytes: 800.into(), ..SizeEstimate::default() };
        let (mut plan, mut requests, mut all_positions) =
            (BatchPlan::new(&estimate, sizes.len()), Vec::new(), Vec::new());
        while let Some(positions) = plan.take_request() {
            let request_sizes = Vec::from_iter(positions.iter().map(|position| sizes[*position]));
            plan.record_sizes(&positions, &request_sizes);
            requests.push(request_sizes.iter().sum());
            all_positions.extend(positions);
        }
        all_positions.sort_unstable();
        assert_eq!(all_positions, Vec::from_iter(0..sizes.len()));
        requests
    }

    #[test]
    fn small_documents_take_at_most_two_requests() {
        let request_counts = [0, 1, 32, 33, 1_000].map(|id_count| read_batch(&vec![800; id_count]).len());
        assert_eq!(request_counts, [0, 1, 1, 2, 2]);
    }

    #[test]
    fn requests_are_bounded_wherever_the_large_documents_are() {
        for large in [0..1_000, 0..100, 417..700, 950..1_000] {
            let sizes = Vec::from_iter((0..1_000).map(|n| if large.contains(&n) { 200 << 10 } else { 800 }));
            assert!(read_batch(&sizes).iter().all(|bytes| *bytes <= MAX_REQUEST_BYTES), "{large:?}");
        }
    }
}
