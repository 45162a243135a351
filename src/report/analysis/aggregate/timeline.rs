//! A histogram of findings by the time of their source change.

use std::collections::BTreeMap;

use super::kind_counts::KindCounts;
use crate::model::finding::DriftKind;
use crate::util::time::Timestamp;

const MAX_BUCKETS: usize = 16_384;
/// The year 10000. A time before 1970 or after this is a placeholder, not the time of a change.
const MAX_TIMESTAMP_MILLIS: i64 = 253_402_300_800_000;

/// A gap of this many times the mean gap between findings is unlikely to occur by chance.
const SIGNIFICANT_GAP_FACTOR: i64 = 20;

/// Returns the smallest round duration above `millis`. Each step divides all larger steps.
pub fn get_next_step_millis(millis: i64) -> i64 {
    const DAY: i64 = 86_400;
    const SECONDS: [i64; 16] =
        [1, 5, 10, 30, 60, 300, 600, 1_800, 3_600, 10_800, 21_600, 43_200, DAY, 7 * DAY, 28 * DAY, 364 * DAY];
    let longer = std::iter::successors(Some(728 * DAY), |seconds| seconds.checked_mul(2));
    let mut steps = SECONDS.into_iter().chain(longer).map(|seconds| seconds.saturating_mul(1_000));
    steps.find(|&step| step > millis).unwrap_or(i64::MAX)
}

/// A group of findings, with the first and the last change time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub first: Timestamp,
    pub last: Timestamp,
    pub counts: KindCounts,
}

impl Window {
    pub fn get_duration_millis(&self) -> i64 {
        self.last.0 - self.first.0
    }

    /// Whether the gap between the end of this window and `time` is too long to have occurred by chance.
    pub fn has_ended_by(&self, time: Timestamp) -> bool {
        let max_chance_gap =
            self.get_duration_millis() * SIGNIFICANT_GAP_FACTOR / self.counts.total().max(1) as i64;
        time.0.saturating_sub(self.last.0) > max_chance_gap.max(self.get_duration_millis() / 10).max(300_000)
    }

    fn merge(&mut self, other: Self) {
        (self.first, self.last) = (self.first.min(other.first), self.last.max(other.last));
        self.counts += other.counts;
    }
}

/// Stores only non-empty buckets, and widens them when there are more than [`MAX_BUCKETS`].
pub struct Timeline {
    pub bucket_millis: i64,
    buckets: BTreeMap<i64, Window>,
}

impl Default for Timeline {
    fn default() -> Self {
        Self { bucket_millis: get_next_step_millis(0), buckets: BTreeMap::new() }
    }
}

impl Timeline {
    pub fn add(&mut self, time: Timestamp, counts: KindCounts) {
        if (1..MAX_TIMESTAMP_MILLIS).contains(&time.0) {
            self.insert(Window { first: time, last: time, counts });
        }
        while self.buckets.len() > MAX_BUCKETS {
            self.bucket_millis = get_next_step_millis(self.bucket_millis);
            std::mem::take(&mut self.buckets).into_values().for_each(|window| self.insert(window));
        }
    }

    fn insert(&mut self, window: Window) {
        let bucket = self.buckets.entry(window.first.0 / self.bucket_millis);
        bucket.and_modify(|bucket| bucket.merge(window)).or_insert(window);
    }

    /// In time order.
    pub fn buckets(&self) -> impl Iterator<Item = &Window> {
        self.buckets.values()
    }

    /// Finds the shortest interval that contains half of the findings of `kinds`, and extends it on both sides
    /// while more such findings follow closely.
    pub fn find_burst(&self, kinds: &[DriftKind]) -> Option<Window> {
        let buckets = Vec::from_iter(self.buckets().filter(|bucket| bucket.counts.sum_kinds(kinds) > 0));
        let count = |position: usize| buckets[position].counts.sum_kinds(kinds);
        let half = (0..buckets.len()).map(count).sum::<u64>().div_ceil(2);
        let (mut from, mut interval_count) = (0, 0);
        let intervals = (0..buckets.len()).filter_map(|to| {
            interval_count += count(to);
            while interval_count - count(from) >= half {
                interval_count -= count(from);
                from += 1;
            }
            (interval_count >= half).then(|| (buckets[to].last.0 - buckets[from].first.0, from, to))
        });
        let (millis, mut from, mut to) = intervals.min()?;
        let max_gap =
            (millis / 4).max(millis * SIGNIFICANT_GAP_FACTOR / half as i64).max(get_next_step_millis(0));
        let is_close = |earlier: usize| buckets[earlier + 1].first.0 - buckets[earlier].last.0 <= max_gap;
        // A bucket is added only if it has at least a tenth of the interval's mean count.
        let min_count = half / (to - from + 1) as u64 / 10;
        while from > 0 && is_close(from - 1) && count(from - 1) >= min_count {
            from -= 1;
        }
        while to + 1 < buckets.len() && is_close(to) && count(to + 1) >= min_count {
            to += 1;
        }
        let mut burst = *buckets[from];
        buckets[from + 1..=to].iter().for_each(|&&bucket| burst.merge(bucket));
        Some(burst)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: i64 = 3_600_000;
    const START: i64 = 1_700_000_000_000;

    #[test]
    fn finds_an_outage_among_years_of_scattered_drift() {
        let (mut timeline, one) = (Timeline::default(), KindCounts::new(DriftKind::Stale, 1));
        let scattered = (0..20_000).map(|n| START - n * HOUR - 1);
        let outage = (0..50_000).map(|n| START - 500 * HOUR + n * 100);
        for time in scattered.chain(outage).chain([i64::MIN, 0, i64::MAX]) {
            timeline.add(Timestamp(time), one);
        }
        assert!(timeline.buckets.len() <= MAX_BUCKETS);
        assert_eq!(timeline.buckets().map(|bucket| bucket.counts.total()).sum::<u64>(), 70_000);
        let burst = timeline.find_burst(&[DriftKind::Stale]).unwrap();
        assert!(
            burst.get_duration_millis() <= 6 * HOUR && (50_000..50_010).contains(&burst.counts.total()),
            "{burst:?}"
        );
        assert_eq!(timeline.find_burst(&[DriftKind::Missing]), None);
    }
}
