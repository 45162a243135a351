//! A model of an index with two shards.
//!
//! `tests/servers/model.rs` compares its responses with those of real servers.

use std::collections::BTreeMap;

use bytes::Bytes;
use tokio::time::Instant;
use trueup::model::records::{Revision, WriteCondition, WriteResult};

pub const SHARDS: usize = 2;

/// A shard and an id.
pub type Key = (usize, String);

/// A document or its tombstone.
#[derive(Clone, Debug)]
pub struct Slot {
    pub routing: Option<String>,
    pub version: u64,
    pub revision: Revision,
    pub body: Option<Bytes>,
    written_at: Instant,
}

#[derive(Clone, Debug, Default)]
pub struct IndexModel {
    slots: BTreeMap<Key, Slot>,
    write_counts: [i64; SHARDS],
    /// The documents as of the last refresh.
    pub searchable: BTreeMap<Key, Slot>,
}

pub fn create_key(id: &str, routing: Option<&str>) -> Key {
    (routing.unwrap_or(id).bytes().map(usize::from).sum::<usize>() % SHARDS, id.to_owned())
}

impl IndexModel {
    /// Deletes if `body` is `None`. Without a `condition`, it is a plain internally versioned write.
    pub fn apply(
        &mut self,
        id: &str,
        routing: Option<&str>,
        condition: Option<WriteCondition>,
        body: Option<Bytes>,
    ) -> WriteResult {
        let key = create_key(id, routing);
        let (live, version) = (self.get(&key), self.slots.get(&key).map(|slot| slot.version));
        let next = version.unwrap_or(0) + 1;
        let (holds, version) = match condition {
            None => (true, next),
            Some(WriteCondition::Absent) => (live.is_none(), next),
            Some(WriteCondition::Unchanged(revision)) => {
                (live.is_some_and(|slot| slot.revision == revision), next)
            }
            Some(WriteCondition::External(new)) => (version < Some(new), new),
            Some(WriteCondition::ExternalGte(new)) => (version <= Some(new), new),
        };
        if !holds {
            return WriteResult::Conflict;
        }
        let revision = Revision { seq_no: self.write_counts[key.0], primary_term: 1 };
        self.write_counts[key.0] += 1;
        let routing = routing.map(String::from);
        self.slots.insert(key, Slot { routing, version, revision, body, written_at: Instant::now() });
        WriteResult::Applied(revision)
    }

    /// Reads in real time.
    pub fn get(&self, key: &Key) -> Option<&Slot> {
        self.get_slot(key).filter(|slot| slot.body.is_some())
    }

    /// Also returns a tombstone.
    pub fn get_slot(&self, key: &Key) -> Option<&Slot> {
        self.slots.get(key)
    }

    pub fn iterate_copies(&self, id: &str) -> impl Iterator<Item = &Slot> {
        (0..SHARDS).filter_map(|shard| self.get(&(shard, id.to_owned())))
    }

    pub fn refresh(&mut self) {
        self.searchable = self.slots.clone();
        self.searchable.retain(|_, slot| slot.body.is_some());
    }

    pub fn expire_tombstones(&mut self, is_expired: impl Fn(Instant) -> bool) {
        self.slots.retain(|_, slot| slot.body.is_some() || !is_expired(slot.written_at));
    }
}
