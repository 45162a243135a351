//! Detects a source that is behind the index, from copies that have a later stamp than their row.

use std::cmp::Ordering;
use std::collections::BTreeSet;

use super::restriction::{Restriction, RestrictionScope};
use crate::reconcile::compare::comparison::Comparison;
use crate::reconcile::compare::documents::HashedCopy;
use crate::reconcile::compare::lookup_result::LookupResult;

/// One or two later copies may come from a rolled-back transaction or an isolated bad write.
const MIN_LATER_COUNT: usize = 3;
const MAX_IDS: usize = 100;

/// Whether a copy of the id has a later stamp than the source's document.
pub fn is_later_than_source(lookup: &LookupResult, comparison: &Comparison) -> bool {
    let Some(source) = &lookup.source else { return false };
    let compare =
        |hashed_copy: &HashedCopy| comparison.shared_stamps.compare(hashed_copy.digest.stamp, source.stamp);
    lookup.copies().any(|hashed_copy| compare(hashed_copy) == Some(Ordering::Greater))
}

#[derive(Clone, Default)]
pub struct StampEvidence {
    /// Excludes later copies that have the expected content: they have only an inflated version, and no newer
    /// data.
    later_ids: BTreeSet<String>,
    /// The documents without drift, and how many of them have a later copy.
    healthy_count: u64,
    healthy_later_count: u64,
}

impl StampEvidence {
    pub fn add(&mut self, lookup: &LookupResult, is_drifted: bool, comparison: &Comparison) {
        let is_later = is_later_than_source(lookup, comparison);
        if !is_drifted {
            self.healthy_count += u64::from(lookup.has_both_bodies());
            self.healthy_later_count += u64::from(is_later);
        } else if is_later && lookup.get_document_if_indexed().is_none() && self.later_ids.len() < MAX_IDS {
            self.later_ids.insert(lookup.id.clone());
        }
    }

    pub fn list_later_ids(&self) -> Vec<&str> {
        // An indexer that stamps each copy with the time of its own write makes every copy later.
        let is_normal = self.healthy_later_count * 2 > self.healthy_count;
        let is_source_behind = self.later_ids.len() >= MIN_LATER_COUNT && !is_normal;
        self.later_ids.iter().filter(|_| is_source_behind).map(String::as_str).collect()
    }
}

impl Restriction {
    /// `ids` are those whose copies were still later than their rows after the open transactions had ended.
    pub fn for_source_behind(ids: &[String]) -> Option<Self> {
        let cause = format!(
            "the source is behind the index: at least {} copies have a later stamp than their row, so a write would \
             replace newer data with older data",
            ids.len()
        );
        let advice = "Check that the source is the primary and was not restored from a backup.";
        let restriction = Self::new("source", RestrictionScope::Everything, cause, advice);
        (ids.len() >= MIN_LATER_COUNT).then(|| restriction.with_example(ids.first()))
    }
}
