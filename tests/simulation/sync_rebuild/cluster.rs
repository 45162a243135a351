//! The state beyond one index: a movable alias, Redis, and the consumers of Redis.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bytes::Bytes;
use tokio::time::Instant;

use crate::model::IndexModel;

pub const ALIAS: &str = "products";
pub const FIRST_INDEX: &str = "products-0";

#[derive(Default)]
pub struct ClusterModel {
    pub indices: BTreeMap<String, IndexModel>,
    /// The indices whose refresh is off.
    pub loading: BTreeSet<String>,
    pub aliased_index: String,
    /// The changes that no indexer has consumed yet: an id and a history index.
    pub signals: VecDeque<(String, usize)>,
    pub keys: BTreeMap<String, String>,
    pub redis_is_down_until: Option<Instant>,
    /// What a consumer of the stream last fetched for each id, and the idempotency keys that it has seen.
    pub consumer_copies: BTreeMap<String, Vec<Bytes>>,
    pub events: BTreeSet<String>,
    /// Ids with a write that was applied after every journal had correctly dropped the id.
    pub exempt_ids: BTreeSet<String>,
    /// How often each edge case occurred.
    pub case_counts: BTreeMap<&'static str, u64>,
}

impl ClusterModel {
    pub fn get_live_index(&self) -> &IndexModel {
        &self.indices[&self.aliased_index]
    }

    /// The bodies of the alias's copies of an id.
    pub fn get_bodies(&self, id: &str) -> Vec<Bytes> {
        self.get_live_index().iterate_copies(id).filter_map(|slot| slot.body.clone()).collect()
    }

    pub fn count_case(&mut self, case: &'static str) {
        *self.case_counts.entry(case).or_default() += 1;
    }

    pub fn refresh(&mut self, is_expired: impl Fn(Instant) -> bool) {
        for (name, index) in &mut self.indices {
            index.expire_tombstones(&is_expired);
            if !self.loading.contains(name) {
                index.refresh();
            }
        }
    }
}
