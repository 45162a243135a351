//! A collection, and the calls that change it without going through a client.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use crate::clock::get_unix_secs;
use crate::lock;
use crate::query::Index;
use crate::store::{Content, Store};

/// The flags by which Couchbase's clients mark a body's format.
const JSON_FLAGS: u32 = 2 << 24;
const BINARY_FLAGS: u32 = 3 << 24;

/// A handle on one collection. Calls that need a live document panic without one.
#[derive(Clone)]
pub struct Collection(Arc<Shared>);

struct Shared {
    path: [String; 3],
    id: u32,
    store: Mutex<Store>,
    indexes: Mutex<Vec<Index>>,
    denies_sequential_scans: AtomicBool,
}

impl Collection {
    pub(crate) fn new(path: [&str; 3], id: u32) -> Self {
        let path = path.map(str::to_owned);
        Self(Arc::new(Shared {
            path,
            id,
            store: Mutex::default(),
            indexes: Mutex::default(),
            denies_sequential_scans: false.into(),
        }))
    }

    /// The names of the bucket, the scope and the collection.
    pub fn path(&self) -> [&str; 3] {
        self.0.path.each_ref().map(String::as_str)
    }

    /// The id that prefixes this collection's keys on the wire.
    pub fn id(&self) -> u32 {
        self.0.id
    }

    /// Stores these exact bytes, JSON or not, and returns the new CAS.
    pub fn put(&self, key: impl AsRef<[u8]>, body: impl AsRef<[u8]>) -> u64 {
        self.lock_store().write(key.as_ref(), build_content(body.as_ref()), None)
    }

    /// Stores a document under a chosen CAS.
    pub fn put_with_cas(&self, key: &str, body: impl AsRef<[u8]>, cas: u64) {
        self.lock_store().write(key.as_bytes(), build_content(body.as_ref()), Some(cas));
    }

    /// Gives a document another CAS. A failover can leave a lower CAS.
    pub fn set_cas(&self, key: &str, cas: u64) {
        let mut store = self.lock_store();
        let content = get_live_content(&mut store, key);
        store.write(key.as_bytes(), content, Some(cas));
    }

    /// Leaves a tombstone and returns its CAS.
    pub fn delete(&self, key: &str) -> u64 {
        self.lock_store().delete(key.as_bytes())
    }

    /// Puts a document's expiry in the past and keeps its CAS. A get no longer finds it, but it stays in
    /// the index until [`purge_expired`](Self::purge_expired).
    pub fn expire(&self, key: &str) {
        let mut store = self.lock_store();
        let content = Content { expiry: get_unix_secs() - 1, ..get_live_content(&mut store, key) };
        let cas = store.get_slot(key.as_bytes()).map(|slot| slot.document.cas);
        store.write(key.as_bytes(), content, cas);
    }

    /// Turns every expired document into a tombstone.
    pub fn purge_expired(&self) {
        self.lock_store().purge_expired();
    }

    /// Locks a document and returns the CAS that unlocks it.
    pub fn lock(&self, key: &str, duration: Duration) -> u64 {
        self.lock_store().lock(key.as_bytes(), duration).unwrap_or_else(|| panic_on_missing_key(key))
    }

    pub fn unlock(&self, key: &str) {
        self.lock_store().get_live_slot(key.as_bytes()).unwrap_or_else(|| panic_on_missing_key(key)).unlock();
    }

    /// A live document's body and real CAS, whether it is locked or not.
    pub fn get(&self, key: &str) -> Option<(Vec<u8>, u64)> {
        let mut store = self.lock_store();
        let document = &store.get_live_slot(key.as_bytes())?.document;
        Some((document.content.body.to_vec(), document.cas))
    }

    /// Subsequent changes reach the index this long after they are made, in order.
    pub fn set_index_lag(&self, lag: Duration) {
        self.lock_store().index_lag = lag;
    }

    /// The CAS of each later change reaches the index through a double, and loses its last digits.
    pub fn round_cas_in_index(&self) {
        self.lock_store().index_rounds_cas = true;
    }

    /// Adds `ix_trueup`, on the key, the CAS, the expiry and these dotted field paths.
    pub fn create_covering_index(&self, fields: &[&str]) {
        self.lock_indexes().push(Index::covering(fields));
    }

    /// Adds a covering index `WHERE META().id LIKE 'key_prefix%'`.
    pub fn create_partial_index(&self, key_prefix: &str) {
        self.lock_indexes().push(Index { key_prefix: Some(key_prefix.to_owned()), ..Index::covering(&[]) });
    }

    /// Adds a covering index on `META().id DESC`.
    pub fn create_descending_index(&self) {
        self.lock_indexes().push(Index {
            name: "ix_descending".into(),
            is_descending: true,
            ..Index::covering(&[])
        });
    }

    /// Revokes the role `query_use_sequential_scans`, which 7.6.3 and later require.
    pub fn deny_sequential_scans(&self) {
        self.0.denies_sequential_scans.store(true, Ordering::Relaxed);
    }

    pub(crate) fn denies_sequential_scans(&self) -> bool {
        self.0.denies_sequential_scans.load(Ordering::Relaxed)
    }

    pub fn create_primary_index(&self) {
        self.lock_indexes().push(Index::primary(None));
    }

    pub fn drop_indexes(&self) {
        self.lock_indexes().clear();
    }

    /// How often this key's body was read, by a key-value request or by a query's `Fetch`.
    pub fn get_body_fetch_count(&self, key: &str) -> u64 {
        self.lock_store().get_slot(key.as_bytes()).map_or(0, |slot| slot.body_fetches)
    }

    pub(crate) fn lock_store(&self) -> MutexGuard<'_, Store> {
        lock(&self.0.store)
    }

    pub(crate) fn lock_indexes(&self) -> MutexGuard<'_, Vec<Index>> {
        lock(&self.0.indexes)
    }
}

fn build_content(body: &[u8]) -> Content {
    let content = Content::new(body, JSON_FLAGS, 0);
    if content.is_json { content } else { Content { flags: BINARY_FLAGS, ..content } }
}

fn get_live_content(store: &mut Store, key: &str) -> Content {
    store.get_live_slot(key.as_bytes()).unwrap_or_else(|| panic_on_missing_key(key)).document.content.clone()
}

fn panic_on_missing_key(key: &str) -> ! {
    panic!("no live document has the key {key:?}")
}
