//! One collection's documents, and the index service's view of them, which may lag.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::value::RawValue;

use crate::clock::{HybridClock, get_unix_secs};

/// The CAS that a read reports for a locked document.
pub const LOCKED_CAS: u64 = u64::MAX;

pub type Key = Arc<[u8]>;

/// What a writer supplies.
#[derive(Clone, Default)]
pub struct Content {
    pub body: Arc<[u8]>,
    pub is_json: bool,
    pub flags: u32,
    /// Unix seconds; zero means never.
    pub expiry: u32,
}

impl Content {
    /// Like the real server, decides from the bytes alone whether the body is JSON.
    pub fn new(body: &[u8], flags: u32, expiry: u32) -> Self {
        let is_json = serde_json::from_slice::<&RawValue>(body).is_ok();
        Self { body: body.into(), is_json, flags, expiry }
    }
}

/// One revision of a live document.
#[derive(Clone, Default)]
pub struct Document {
    pub content: Content,
    pub cas: u64,
}

/// Everything that the data service knows of a key, which may be a tombstone.
#[derive(Default)]
pub struct Slot {
    pub document: Document,
    pub revision: u64,
    /// A sequence number per collection. Couchbase has one per vBucket.
    pub seqno: u64,
    pub body_fetches: u64,
    deleted: bool,
    lock: Option<(u64, Instant)>,
}

impl Slot {
    pub fn is_live(&self) -> bool {
        !self.deleted && !self.is_expired()
    }

    /// The CAS that unlocks the document, if it is locked.
    pub fn lock_cas(&self) -> Option<u64> {
        self.lock.filter(|(_, until)| Instant::now() < *until).map(|(cas, _)| cas)
    }

    /// The CAS that readers see.
    pub fn visible_cas(&self) -> u64 {
        self.lock_cas().map_or(self.document.cas, |_| LOCKED_CAS)
    }

    pub fn unlock(&mut self) {
        self.lock = None;
    }

    fn is_expired(&self) -> bool {
        let expiry = self.document.content.expiry;
        expiry != 0 && expiry <= get_unix_secs()
    }
}

/// A change that has not reached the index. `document` is `None` for a deletion.
struct Change {
    due_at: Instant,
    key: Key,
    document: Option<Document>,
}

#[derive(Default)]
pub struct Store {
    pub index_lag: Duration,
    pub index_rounds_cas: bool,
    data: HashMap<Key, Slot>,
    index: BTreeMap<Key, Document>,
    unindexed: VecDeque<Change>,
    clock: HybridClock,
    changes: u64,
}

impl Store {
    /// The key's slot, whether it is live, expired or a tombstone.
    pub fn get_slot(&self, key: &[u8]) -> Option<&Slot> {
        self.data.get(key)
    }

    pub fn get_live_slot(&mut self, key: &[u8]) -> Option<&mut Slot> {
        self.data.get_mut(key).filter(|slot| slot.is_live())
    }

    pub fn live_documents(&self) -> impl Iterator<Item = (&Key, &Document)> {
        self.data.iter().filter(|(_, slot)| slot.is_live()).map(|(key, slot)| (key, &slot.document))
    }

    /// Stores a revision and returns its CAS. A given `cas` is stored unchanged, as in replication.
    pub fn write(&mut self, key: &[u8], content: Content, cas: Option<u64>) -> u64 {
        let cas = cas.unwrap_or_else(|| self.clock.next_cas());
        self.record_change(key, Document { content, cas }, false);
        cas
    }

    /// Leaves a tombstone and returns its CAS.
    pub fn delete(&mut self, key: &[u8]) -> u64 {
        let cas = self.clock.next_cas();
        self.record_change(key, Document { cas, ..Document::default() }, true);
        cas
    }

    /// Locks a live document and returns the CAS that unlocks it. A lock is not a change: the index
    /// keeps the document's real CAS.
    pub fn lock(&mut self, key: &[u8], duration: Duration) -> Option<u64> {
        let cas = self.clock.next_cas();
        self.get_live_slot(key)?.lock = Some((cas, Instant::now() + duration));
        Some(cas)
    }

    /// Turns expired documents into tombstones, as the expiry pager does.
    pub fn purge_expired(&mut self) {
        let expired = self.data.iter().filter(|(_, slot)| slot.is_expired());
        for key in expired.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            self.delete(&key);
        }
    }

    pub fn reset_body_fetches(&mut self) {
        self.data.values_mut().for_each(|slot| slot.body_fetches = 0);
    }

    /// When the index will hold every change made so far, if it does not yet.
    pub fn get_last_due_time(&self) -> Option<Instant> {
        self.unindexed.iter().map(|change| change.due_at).max()
    }

    /// The index as of now.
    pub fn get_index(&mut self) -> &BTreeMap<Key, Document> {
        self.apply_due_changes(Instant::now());
        &self.index
    }

    fn record_change(&mut self, key: &[u8], document: Document, deleted: bool) {
        let key = self.data.get_key_value(key).map_or_else(|| key.into(), |(key, _)| key.clone());
        let slot = self.data.entry(key.clone()).or_default();
        slot.document = document.clone();
        slot.revision += 1;
        self.changes += 1;
        slot.seqno = self.changes;
        slot.deleted = deleted;
        slot.lock = None;

        let now = Instant::now();
        let round_to_double = |cas: u64| (cas as f64).to_string().parse().unwrap_or(cas);
        let cas = if self.index_rounds_cas { round_to_double(document.cas) } else { document.cas };
        let document = (!deleted).then_some(Document { cas, ..document });
        self.unindexed.push_back(Change { due_at: now + self.index_lag, key, document });
        self.apply_due_changes(now);
    }

    fn apply_due_changes(&mut self, now: Instant) {
        while let Some(change) = self.unindexed.pop_front_if(|change| change.due_at <= now) {
            match change.document {
                Some(document) => self.index.insert(change.key, document),
                None => self.index.remove(&change.key),
            };
        }
    }
}
