//! The Redis keys to delete and the stream event to publish after an index write.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

/// Stored in the journal, so its field names are a stored format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PendingInvalidation {
    /// Keys to delete in `[gate]`.
    pub gate: BTreeSet<String>,
    /// Keys to delete in `[cache]`.
    pub cache: BTreeSet<String>,
    /// The idempotency key of the event to publish.
    pub event: Option<String>,
}

impl PendingInvalidation {
    pub fn count_operations(&self) -> usize {
        self.gate.len() + self.cache.len() + usize::from(self.event.is_some())
    }

    pub fn is_empty(&self) -> bool {
        self.count_operations() == 0
    }

    pub fn mark_delivered(&mut self, is_gate_delivered: bool, is_cache_delivered: bool) {
        if is_gate_delivered {
            self.gate.clear();
        }
        if is_cache_delivered {
            (self.cache, self.event) = Default::default();
        }
    }

    /// An event does not describe the change, so one event covers both writes. Consumers may have seen either
    /// idempotency key already and would drop it as a duplicate, so two different keys are hashed into a new
    /// one.
    pub fn merge(&mut self, later: Self) {
        self.gate.extend(later.gate);
        self.cache.extend(later.cache);
        self.event = match (self.event.take(), later.event) {
            (Some(one), Some(other)) if one != other => {
                Some(format!("{:032x}", xxh3_128(format!("{one} {other}").as_bytes())))
            }
            (one, other) => one.or(other),
        };
    }
}

/// The invalidations that a run delivered. It is stored in `report.json`, if the job has a `[gate]` or a
/// `[cache]` and the run could write.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct InvalidationStats {
    pub gate_keys: u64,
    pub cache_keys: u64,
    pub events: u64,
    /// The number of ids whose invalidation stays in the journal for the next run.
    pub pending: u64,
    /// The last error from Redis.
    pub error: Option<String>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merging_different_events_creates_a_new_idempotency_key() {
        let with_event =
            |key: &str| PendingInvalidation { event: Some(key.to_owned()), ..PendingInvalidation::default() };
        let mut pending = with_event("unsent");
        pending.merge(with_event("unsent"));
        assert_eq!(pending, with_event("unsent"));
        pending.merge(with_event("sent"));
        assert!(
            ![with_event("unsent"), with_event("sent"), PendingInvalidation::default()].contains(&pending)
        );
    }
}
