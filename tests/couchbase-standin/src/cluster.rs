//! The state that both nodes share.

use std::collections::BTreeSet;
use std::io;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use crate::faults::FaultSchedule;
use crate::latency::Latency;
use crate::topology::{Ports, Topology};
use crate::{Collection, Counters, lock};

/// The only user, which has every privilege.
pub const USERNAME: &str = "trueup";
pub const PASSWORD: &str = "password";

pub const DEFAULT_NAME: &str = "_default";

/// Couchbase reserves the ids from 1 to 7; the default collection has 0.
const FIRST_COLLECTION_ID: u32 = 8;

#[derive(Clone, Debug)]
pub struct Options {
    /// The bucket that exists from the start.
    pub bucket: String,
    /// Added to every reply.
    pub delay: Duration,
    /// With no usable index, scan sequentially as 7.6 does, or else fail with error 4000.
    pub sequential_scan: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { bucket: "default".into(), delay: Duration::ZERO, sequential_scan: true }
    }
}

/// The first part of a collection's path that does not exist.
#[derive(Clone, Copy)]
pub enum MissingResource {
    Bucket,
    Scope,
    Collection,
}

pub struct Cluster {
    pub options: Options,
    pub latency: Latency,
    pub topology: Mutex<Topology>,
    pub kv_faults: Mutex<FaultSchedule>,
    pub query_faults: Mutex<FaultSchedule>,
    pub counters: Mutex<Counters>,
    pub statements: Mutex<BTreeSet<String>>,
    collections: Mutex<Vec<Collection>>,
    /// How many collections have been created or dropped.
    manifest_revision: AtomicU32,
}

impl Cluster {
    pub fn new(options: Options, nodes: Vec<Ports>) -> io::Result<Self> {
        Ok(Self {
            latency: Latency::new(options.delay)?,
            topology: Mutex::new(Topology::new(nodes)),
            kv_faults: Mutex::default(),
            query_faults: Mutex::default(),
            counters: Mutex::default(),
            statements: Mutex::default(),
            collections: Mutex::new(vec![Collection::new([&options.bucket, DEFAULT_NAME, DEFAULT_NAME], 0)]),
            manifest_revision: 0.into(),
            options,
        })
    }

    /// Returns the collection, after creating any missing bucket, scope or collection in `path`.
    pub fn ensure_collection(&self, path: [&str; 3]) -> Collection {
        let mut collections = lock(&self.collections);
        let mut ensure = |path: [&str; 3], id| {
            collections.iter().find(|existing| existing.path() == path).cloned().unwrap_or_else(|| {
                let next_id = FIRST_COLLECTION_ID + self.manifest_revision.fetch_add(1, Ordering::Relaxed);
                let collection = Collection::new(path, Option::unwrap_or(id, next_id));
                collections.push(collection.clone());
                collection
            })
        };
        ensure([path[0], DEFAULT_NAME, DEFAULT_NAME], Some(0));
        ensure(path, None)
    }

    pub fn remove_collection(&self, collection: &Collection) {
        lock(&self.collections).retain(|existing| existing.path() != collection.path());
        self.manifest_revision.fetch_add(1, Ordering::Relaxed);
    }

    pub fn find_collection(&self, path: [&str; 3]) -> Result<Collection, MissingResource> {
        let collections = lock(&self.collections);
        let find_by_prefix =
            |length| collections.iter().find(|existing| existing.path()[..length] == path[..length]);
        find_by_prefix(1).ok_or(MissingResource::Bucket)?;
        find_by_prefix(2).ok_or(MissingResource::Scope)?;
        find_by_prefix(3).cloned().ok_or(MissingResource::Collection)
    }

    pub fn find_collection_by_id(&self, bucket: &str, id: u32) -> Option<Collection> {
        let collections = lock(&self.collections);
        collections.iter().find(|existing| existing.id() == id && existing.path()[0] == bucket).cloned()
    }

    /// Increases with every new or dropped collection.
    pub fn manifest_uid(&self) -> u64 {
        u64::from(self.manifest_revision.load(Ordering::Relaxed)) + 1
    }

    pub fn update_counters(&self, update: impl FnOnce(&mut Counters)) {
        update(&mut lock(&self.counters));
    }

    pub fn reset_counters(&self) {
        *lock(&self.counters) = Counters::default();
        for collection in lock(&self.collections).iter() {
            collection.lock_store().reset_body_fetches();
        }
    }
}
