//! Counts how many sampled documents support each candidate, for `init` and `check`.

use std::cmp::Reverse;
use std::hash::Hash;

use indexmap::IndexMap;
use indicatif::HumanCount;
use itertools::Itertools;

/// The number of votes for each candidate. In a tie, the candidate that was added first wins.
#[derive(Default)]
pub struct Votes<K>(IndexMap<K, u64>);

impl<K: Hash + Eq> FromIterator<K> for Votes<K> {
    fn from_iter<I: IntoIterator<Item = K>>(candidates: I) -> Self {
        let mut votes = Self(IndexMap::new());
        votes.add(candidates);
        votes
    }
}

impl<K: Hash + Eq> Votes<K> {
    pub fn add(&mut self, candidates: impl IntoIterator<Item = K>) {
        candidates.into_iter().for_each(|candidate| *self.0.entry(candidate).or_default() += 1);
    }

    /// Iterates from the most votes to the fewest.
    pub fn rank_by_count(&self) -> impl Iterator<Item = (&K, u64)> {
        self.0.iter().map(|(key, count)| (key, *count)).sorted_by_key(|(_, count)| Reverse(*count))
    }

    /// Returns the first in rank, if it has more than half of `total`.
    pub fn find_majority(&self, total: u64) -> Option<(&K, u64)> {
        self.rank_by_count().next().filter(|(_, count)| count * 2 > total)
    }

    /// Ranks the candidates that have a supermajority of `total`.
    pub fn list_supermajorities(&self, total: usize) -> impl Iterator<Item = (&K, u64)> {
        self.rank_by_count().filter(move |(_, count)| is_supermajority(*count as usize, total))
    }
}

/// `init` accepts a rule that four in five documents follow. The others may be drift.
pub fn is_supermajority(count: usize, total: usize) -> bool {
    count > 0 && count * 5 >= total * 4
}

/// Returns `980 of 1,000`, `all 1,000` or `both`.
pub fn format_fraction(count: u64, total: u64) -> String {
    match (count == total, total) {
        (true, 2) => "both".to_owned(),
        (true, 3..) => format!("all {}", HumanCount(total)),
        _ => format!("{} of {}", HumanCount(count), HumanCount(total)),
    }
}

/// Returns `980 of 1,000 sampled documents`.
pub fn format_sample_fraction(count: u64, total: u64) -> String {
    format!("{} sampled documents", format_fraction(count, total))
}
