//! Bounds a scan's pages in bytes, although a search can limit only the number of hits.
//!
//! No server reports a document's size without returning the document. So a reader fetches a sparse
//! random sample of the documents ahead of it, and assumes that each document is as large as the
//! larger of the samples on either side. A run of large documents is missed only if it holds no
//! sample, and is then about one sampling interval long.

use std::collections::VecDeque;

use super::sizing::PAGE_BYTES;

/// If the samples predict a page of more bytes than this, the page is sized document by document.
const MAX_UNCUT_BYTES: usize = 4 * PAGE_BYTES;
/// Larger indices are sampled more sparsely, down to the longest interval.
const TARGET_SAMPLE_COUNT: u64 = 2_000;
const MIN_INTERVAL: u64 = 24;
const MAX_INTERVAL: u64 = 128;

/// A Lucene document number, and the byte count of its hit.
pub type SizedHit = (u64, usize);

/// What the reader must do before it can request a page.
#[derive(Debug, PartialEq)]
pub enum Step {
    /// Fetch up to `hit_count` samples from the document number `start`, for `add_samples`.
    Sample { start: u64, hit_count: usize },
    /// List the next document numbers, for `add_listing`.
    List,
    /// Request the page.
    Read { hit_count: usize },
}

pub struct Lookahead {
    /// The mean number of documents for each sample.
    pub interval: usize,
    /// The samples that the reader has not passed.
    samples: VecDeque<SizedHit>,
    passed_sample_bytes: usize,
    /// The first document number that is not sampled yet. `None` at the end of the shard.
    sample_start: Option<u64>,
    /// The numbers of the next hits. Deleted, nested and filtered documents leave gaps.
    listing: VecDeque<u64>,
}

impl Lookahead {
    /// `document_count` is the total of the whole scan.
    pub fn new(document_count: u64, start: u64) -> Self {
        Self {
            interval: (document_count / TARGET_SAMPLE_COUNT).clamp(MIN_INTERVAL, MAX_INTERVAL) as usize,
            samples: VecDeque::new(),
            passed_sample_bytes: 0,
            sample_start: Some(start),
            listing: VecDeque::new(),
        }
    }

    pub fn add_samples(&mut self, samples: Vec<SizedHit>, requested_count: usize) {
        self.sample_start =
            samples.last().filter(|_| samples.len() >= requested_count).map(|(number, _)| number + 1);
        self.samples.extend(samples);
    }

    pub fn add_listing(&mut self, hits: Vec<SizedHit>) {
        self.listing = hits.into_iter().map(|(number, _)| number).collect();
    }

    /// Plans a page of at most `max_hits` from the document number `next`.
    /// `mean_bytes` is the mean size of the last page's hits.
    pub fn plan_page(&mut self, next: u64, max_hits: usize, mean_bytes: usize) -> Step {
        while let Some((_, bytes)) = self.samples.pop_front_if(|(number, _)| *number < next) {
            self.passed_sample_bytes = bytes;
        }
        while self.listing.pop_front_if(|number| *number < next).is_some() {}

        // The number of samples within a page varies by chance, so more than the mean are examined.
        let needed_count = max_hits * 3 / (2 * self.interval) + 8;
        let sample_bytes = || self.samples.iter().take(needed_count).map(|(_, bytes)| *bytes);
        let may_be_large =
            (self.passed_sample_bytes + sample_bytes().sum::<usize>()) * self.interval > MAX_UNCUT_BYTES;
        let lacks_samples =
            if may_be_large { self.samples.is_empty() } else { self.samples.len() < needed_count };
        match self.sample_start {
            Some(start) if lacks_samples => {
                let largest_bytes = sample_bytes().fold(mean_bytes.max(self.passed_sample_bytes), usize::max);
                let hit_count = (PAGE_BYTES / largest_bytes.max(1)).clamp(1, (self.interval / 2).max(32));
                Step::Sample { start, hit_count }
            }
            _ if !may_be_large => Step::Read { hit_count: max_hits },
            _ if self.listing.is_empty() => Step::List,
            _ => Step::Read { hit_count: self.count_fitting_hits().clamp(1, max_hits) },
        }
    }

    /// How many of the listed documents fit in a page.
    fn count_fitting_hits(&self) -> usize {
        let (mut samples, mut previous_bytes, mut page_bytes) =
            (self.samples.iter().peekable(), self.passed_sample_bytes, 0);
        let fits = |number: &&u64| {
            while let Some((_, bytes)) = samples.next_if(|(sampled, _)| sampled < *number) {
                previous_bytes = *bytes;
            }
            page_bytes += match samples.peek() {
                Some((_, next_bytes)) => previous_bytes.max(*next_bytes),
                None if self.sample_start.is_none() => previous_bytes,
                None => return false,
            };
            page_bytes <= PAGE_BYTES
        };
        self.listing.iter().take_while(fits).count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Scans a shard, and returns the byte count of each reply. A size of 0 means a deleted document.
    fn scan_shard(runs: &[(usize, usize)], seed: u64) -> Vec<usize> {
        let sizes = runs.iter().flat_map(|&(count, bytes)| std::iter::repeat_n(bytes, count));
        let hits = Vec::from_iter((0..).zip(sizes).filter(|(_, bytes)| *bytes > 0));
        let list_from = |start| hits[hits.partition_point(|(number, _)| *number < start)..].iter().copied();
        let (mut lookahead, mut rng) = (Lookahead::new(hits.len() as u64, 0), fastrand::Rng::with_seed(seed));
        let (mut next, mut mean_bytes, mut replies) = (0, hits[0].1, Vec::new());
        let sum_bytes = |hits: &[SizedHit]| hits.iter().map(|(_, bytes)| bytes).sum::<usize>();
        while list_from(next).next().is_some() {
            match lookahead.plan_page(next, (PAGE_BYTES / mean_bytes).max(1), mean_bytes) {
                Step::Sample { start, hit_count } => {
                    let is_sampled = |_: &SizedHit| rng.usize(..lookahead.interval) == 0;
                    let samples = Vec::from_iter(list_from(start).filter(is_sampled).take(hit_count));
                    replies.push(sum_bytes(&samples));
                    lookahead.add_samples(samples, hit_count);
                }
                Step::List => lookahead.add_listing(list_from(next).take(1_000).collect()),
                Step::Read { hit_count } => {
                    let page = Vec::from_iter(list_from(next).take(hit_count));
                    replies.push(sum_bytes(&page));
                    (next, mean_bytes) = (page[page.len() - 1].0 + 1, sum_bytes(&page) / page.len());
                }
            }
        }
        replies
    }

    #[test]
    fn replies_are_bounded_in_any_order_of_sizes() {
        let (small, large, deleted) = ((30_000, 500), (2_000, 200 << 10), (20_000, 0));
        for runs in [
            &[small, large][..],
            &[large, small, large],
            &[small, deleted, large, small],
            &[small, (400, 400 << 10), small],
        ] {
            for seed in 0..10 {
                let largest_reply = scan_shard(runs, seed).into_iter().max().unwrap();
                assert!(largest_reply <= MAX_UNCUT_BYTES, "{largest_reply} bytes for {runs:?}, seed {seed}");
            }
        }
    }

    #[test]
    fn uniform_documents_are_read_in_full_pages_with_few_samples() {
        let replies = scan_shard(&[(500_000, 800)], 0);
        assert!(replies.len() < 170, "{} replies", replies.len());
        assert!(replies.iter().sum::<usize>() < 500_000 * 810);
    }
}
