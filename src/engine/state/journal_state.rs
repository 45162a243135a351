//! The journal's stored format. The serialized names must not change.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::index::admin::Checkpoint;
use crate::model::invalidation::PendingInvalidation;
use crate::model::records::{IndexLocation, Revision};
use crate::reconcile::compare::candidate::LookupRequest;

/// Every renewal rewrites the lease document, so ids beyond this count move to separate page documents.
const MAX_INLINE_IDS: usize = 2_000;

#[derive(Default, Serialize, Deserialize)]
pub struct JournalState {
    /// The ids that earlier runs left, until this run has replayed them.
    pub(super) to_replay: PagedEntries,
    /// The ids that are being written.
    #[serde(rename = "in_hand")]
    pub(super) in_flight: Entries,
    pub(super) for_next_run: PagedEntries,
    #[serde(default, skip_serializing_if = "DelayedInvalidations::is_empty")]
    pub(super) delayed: DelayedInvalidations,
    /// Set from just before an alias swap until the catch-up after it has ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) swap: Option<AliasSwap>,
}

impl JournalState {
    pub fn is_empty(&self) -> bool {
        self.to_replay.is_empty()
            && self.in_flight.0.is_empty()
            && self.for_next_run.is_empty()
            && self.delayed.is_empty()
    }

    /// For the state of a run that has ended, and so will not deliver its delayed invalidations.
    pub(super) fn move_delayed_to_replay(&mut self) {
        let DelayedInvalidations { batches, pages, .. } = std::mem::take(&mut self.delayed);
        batches.into_values().for_each(|entries| self.to_replay.entries.add_all(entries));
        self.to_replay.pages.extend(pages.into_values());
    }

    /// Moves all ids of `other` to `to_replay`.
    pub(super) fn take_entries_from(&mut self, other: &mut Self) {
        let mut in_flight = std::mem::take(&mut other.in_flight);
        self.to_replay.add_all(std::mem::take(&mut other.to_replay));
        self.to_replay.add_all(std::mem::take(&mut other.for_next_run));
        self.to_replay.entries.add_all(in_flight.clone());
        // The previous holder may be stalled rather than dead, so its write may be applied after this run's
        // replay. The next run therefore replays these ids again, with a new event key.
        let event_keys = in_flight.0.values_mut().flat_map(|entry| &mut entry.pending_invalidation.event);
        event_keys.for_each(|key| key.push_str("-late"));
        self.for_next_run.entries.add_all(in_flight);
    }
}

/// A rebuild's move of the alias from one index to another.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct AliasSwap {
    pub from: String,
    pub to: String,
    /// The checkpoint of `from` when its `ignore` fields were last copied.
    #[serde(default)]
    pub old_checkpoint: Checkpoint,
    /// The checkpoint of `to` just before the swap.
    #[serde(default)]
    pub new_checkpoint: Checkpoint,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct JournalEntry {
    /// Where the id may have been written. Empty if it only needs a lookup.
    #[serde(rename = "places")]
    locations: BTreeSet<IndexLocation>,
    #[serde(rename = "owed", default, skip_serializing_if = "PendingInvalidation::is_empty")]
    pending_invalidation: PendingInvalidation,
    /// The revision of a copy that a repair created, and that may be outside the alias's filter.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    created: Option<Revision>,
}

/// Entries by id. They are stored as a list, so that no id becomes a field name in the state index.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(from = "Vec<StoredEntry>", into = "Vec<StoredEntry>")]
pub(super) struct Entries(pub BTreeMap<String, JournalEntry>);

#[derive(Serialize, Deserialize)]
struct StoredEntry {
    id: String,
    #[serde(flatten)]
    entry: JournalEntry,
}

impl Entries {
    pub fn add(&mut self, request: &LookupRequest) {
        let entry = JournalEntry {
            locations: request.locations.iter().cloned().collect(),
            pending_invalidation: request.pending_invalidation.clone(),
            created: request.created,
        };
        self.add_entry(request.id.clone(), entry);
    }

    fn add_entry(&mut self, id: String, newer: JournalEntry) {
        let entry = self.0.entry(id).or_default();
        entry.locations.extend(newer.locations);
        entry.pending_invalidation.merge(newer.pending_invalidation);
        entry.created = newer.created.or(entry.created);
    }

    fn add_all(&mut self, newer: Self) {
        newer.0.into_iter().for_each(|(id, entry)| self.add_entry(id, entry));
    }

    pub fn into_requests(self) -> impl Iterator<Item = LookupRequest> {
        self.0.into_iter().map(|(id, JournalEntry { locations, pending_invalidation, created })| {
            LookupRequest {
                is_journaled: !locations.is_empty(),
                locations: Vec::from_iter(locations),
                pending_invalidation,
                created,
                ..LookupRequest::new(id)
            }
        })
    }

    /// Copies the first `MAX_INLINE_IDS` entries, if there are more than that.
    pub fn collect_overflow(&self) -> Option<Self> {
        let page = self.0.iter().take(MAX_INLINE_IDS).map(|(id, entry)| (id.clone(), entry.clone()));
        (self.0.len() > MAX_INLINE_IDS).then(|| Self(page.collect()))
    }
}

impl From<Vec<StoredEntry>> for Entries {
    fn from(entries: Vec<StoredEntry>) -> Self {
        Self(entries.into_iter().map(|StoredEntry { id, entry }| (id, entry)).collect())
    }
}

impl From<Entries> for Vec<StoredEntry> {
    fn from(entries: Entries) -> Self {
        entries.0.into_iter().map(|(id, entry)| StoredEntry { id, entry }).collect()
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct PagedEntries {
    pub entries: Entries,
    /// The keys of the pages that have more entries.
    pub pages: Vec<String>,
}

impl PagedEntries {
    pub fn is_empty(&self) -> bool {
        self.entries.0.is_empty() && self.pages.is_empty()
    }

    pub fn add_all(&mut self, newer: Self) {
        self.entries.add_all(newer.entries);
        self.pages.extend(newer.pages);
    }
}

/// A state document with entries that do not fit in the lease document.
#[derive(Serialize, Deserialize)]
pub(super) struct Page<T> {
    pub format: u32,
    pub entries: T,
}

/// The cache invalidations that wait for `cache.delay`, in batches that are numbered from 1.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct DelayedInvalidations {
    pub batches: BTreeMap<u64, Entries>,
    /// The keys of the pages that have earlier batches, by the number of the last batch in each.
    pub pages: BTreeMap<u64, String>,
    #[serde(skip)]
    pub last_added: u64,
    #[serde(skip)]
    pub last_finished: u64,
}

impl DelayedInvalidations {
    fn is_empty(&self) -> bool {
        self.batches.is_empty() && self.pages.is_empty()
    }

    /// If the inline batches exceed `MAX_INLINE_IDS`, returns the number of the last and all their entries.
    pub fn collect_overflow(&self) -> Option<(u64, Entries)> {
        let id_count: usize = self.batches.values().map(|entries| entries.0.len()).sum();
        let last_number = *self.batches.keys().next_back().filter(|_| id_count > MAX_INLINE_IDS)?;
        let mut entries = Entries::default();
        self.batches.values().for_each(|batch| entries.add_all(batch.clone()));
        Some((last_number, entries))
    }

    pub fn take_finished_pages(&mut self) -> Vec<String> {
        let unfinished = self.pages.split_off(&(self.last_finished + 1));
        std::mem::replace(&mut self.pages, unfinished).into_values().collect()
    }
}
