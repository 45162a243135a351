//! Finds the most frequent keys of a stream in bounded memory.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::kind_counts::KindCounts;
use crate::model::finding::DriftKind;
use crate::util::text::truncate_chars;

const MAX_KEYS: usize = 4_096;
pub const MAX_KEY_CHARS: usize = 300;

/// Exact for up to [`MAX_KEYS`] keys. When it is full it evicts the less frequent half, so a count is then a
/// lower bound.
#[derive(Default)]
pub struct FrequencyCounter {
    counts: HashMap<String, KindCounts>,
    pub has_evicted: bool,
}

impl FrequencyCounter {
    pub fn add(&mut self, key: &str, increment: KindCounts) {
        let key = if key.len() > MAX_KEY_CHARS { truncate_chars(key, MAX_KEY_CHARS) } else { key.into() };
        if let Some(counts) = self.counts.get_mut(&*key) {
            return *counts += increment;
        }
        if self.counts.len() == MAX_KEYS {
            let mut totals = Vec::from_iter(self.counts.values().map(KindCounts::total));
            let median = *totals.select_nth_unstable(MAX_KEYS / 2).1;
            self.counts.retain(|_, counts| counts.total() > median);
            self.has_evicted = true;
        }
        self.counts.insert(key.into_owned(), increment);
    }

    /// Returns the keys that have findings of `kinds`, most frequent first.
    pub fn rank_keys(&self, kinds: &[DriftKind]) -> Vec<(&str, KindCounts)> {
        let counted = self.counts.iter().filter(|(_, counts)| counts.sum_kinds(kinds) > 0);
        let mut ranked = Vec::from_iter(counted.map(|(key, counts)| (key.as_str(), *counts)));
        ranked.sort_unstable_by_key(|(key, counts)| (Reverse(counts.sum_kinds(kinds)), *key));
        ranked
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frequent_key_survives_the_eviction_of_rare_keys() {
        let (mut counter, one) = (FrequencyCounter::default(), KindCounts::new(DriftKind::Stale, 1));
        for n in 0..100_000 {
            counter.add(&if n % 100 == 0 { "common".to_owned() } else { n.to_string() }, one);
        }
        assert!(counter.has_evicted && counter.counts.len() <= MAX_KEYS);
        assert_eq!(
            counter.rank_keys(&[DriftKind::Stale])[0],
            ("common", KindCounts::new(DriftKind::Stale, 1_000))
        );
    }
}
