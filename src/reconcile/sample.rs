//! Selects the documents to hash at depth `sample`, and estimates the drift outside the sample.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::compare::candidate::LookupRequest;
use crate::error::Result;
use crate::util::spill::SpillQueue;

pub const MIN_SAMPLE_SIZE: u64 = 1_000;

/// The ids whose hash is in `[slot * ratio, (slot + 1) * ratio)`, as a fraction of 2^64 that wraps around. If
/// the range has fewer than [`MIN_SAMPLE_SIZE`] ids, the sample extends past its end.
pub struct RotatingSample {
    start: u64,
    width: u128,
    /// An id whose hash is farther than this from `start` cannot be in the sample.
    max_distance: AtomicU64,
    selection: Mutex<Selection>,
}

#[derive(Default)]
struct Selection {
    in_range: SpillQueue<LookupRequest>,
    /// The nearest ids after the range, by their distance from `start`.
    after_range: BTreeMap<(u64, String), LookupRequest>,
}

impl RotatingSample {
    pub fn new(ratio: f64, slot: u64) -> Self {
        // Rounded up, so that `1 / ratio` ranges leave no gap.
        let width = (ratio.next_up() * 2_f64.powi(64)).ceil() as u128;
        let start = u128::from(slot).wrapping_mul(width) as u64;
        Self { start, width, max_distance: u64::MAX.into(), selection: Mutex::default() }
    }

    pub fn add_id(&self, hash: u64, build_request: impl FnOnce() -> LookupRequest) -> Result<()> {
        let distance = hash.wrapping_sub(self.start);
        if u128::from(distance) < self.width {
            return self.selection.lock().in_range.push(&build_request());
        }
        if distance <= self.max_distance.load(Ordering::Relaxed) {
            let (request, after_range) = (build_request(), &mut self.selection.lock().after_range);
            after_range.insert((distance, request.id.clone()), request);
            if after_range.len() as u64 > MIN_SAMPLE_SIZE
                && let Some(((farthest, _), _)) = after_range.pop_last()
            {
                self.max_distance.store(farthest, Ordering::Relaxed);
            }
        }
        Ok(())
    }

    pub fn into_requests(self) -> Result<SpillQueue<LookupRequest>> {
        let Selection { mut in_range, after_range } = self.selection.into_inner();
        let shortfall = MIN_SAMPLE_SIZE.saturating_sub(in_range.len()) as usize;
        after_range.values().take(shortfall).try_for_each(|request| in_range.push(request))?;
        Ok(in_range)
    }
}

/// The estimated number of drifted documents outside the sample, with a 95% confidence interval.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Estimate {
    pub likely: u64,
    pub low: u64,
    pub high: u64,
}

impl Estimate {
    /// Uses the Wilson score interval, which is also valid when `drifted` is 0.
    pub fn new(drifted: u64, sampled: u64, population: u64) -> Self {
        const Z: f64 = 1.96;
        let (n, unsampled) = (sampled.max(1) as f64, population.saturating_sub(sampled) as f64);
        let rate = drifted as f64 / n;
        let centre = rate + Z * Z / (2.0 * n);
        let spread = Z * (rate * (1.0 - rate) / n + Z * Z / (4.0 * n * n)).sqrt();
        let scale = unsampled / (1.0 + Z * Z / n);
        Self {
            likely: (rate * unsampled).ceil() as u64,
            low: ((centre - spread) * scale).floor() as u64,
            high: ((centre + spread) * scale).min(unsampled).ceil() as u64,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::model::records::hash_id;

    fn select_ids(ratio: f64, slot: u64, document_count: u32) -> BTreeSet<String> {
        let sample = RotatingSample::new(ratio, slot);
        (0..document_count).for_each(|n| {
            sample.add_id(hash_id(&n.to_string()), || LookupRequest::new(n.to_string())).unwrap()
        });
        sample.into_requests().unwrap().into_values().map(|request| request.unwrap().id).collect()
    }

    #[test]
    fn consecutive_slots_cover_every_id() {
        for (ratio, slots) in [(0.1, 10), (1.0 / 3.0, 3), (0.3, 4), (1.0, 1)] {
            let all: BTreeSet<String> =
                (20_820..20_820 + slots).flat_map(|slot| select_ids(ratio, slot, 15_000)).collect();
            assert_eq!(all.len(), 15_000, "{ratio}");
        }
    }

    #[test]
    fn the_sample_size_follows_the_ratio_with_a_minimum_of_1000() {
        assert!((1_900..2_100).contains(&select_ids(0.1, 7, 20_000).len()));
        assert_eq!(select_ids(0.01, u64::MAX, 20_000).len(), 1_000);
        assert_eq!(select_ids(0.01, 7, 600).len(), 600);
    }

    #[test]
    fn estimates_match_wilsons_interval() {
        assert_eq!(Estimate::new(10, 1_000, 101_000), Estimate { likely: 1_000, low: 544, high: 1_831 });
        assert_eq!(Estimate::new(0, 1_000, 101_000), Estimate { likely: 0, low: 0, high: 383 });
        assert_eq!(Estimate::new(5, 600, 600), Estimate::default());
    }
}
