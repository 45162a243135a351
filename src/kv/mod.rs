//! The key-value store for `[gate]` and `[cache]`.

pub mod config;
pub mod probe;
pub mod redis;

use std::time::Duration;

use async_trait::async_trait;

use crate::error::Result;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyValueEntry {
    pub key: String,
    pub value: String,
    pub ttl: Duration,
}

/// The notification that a document was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamEvent<'a> {
    pub id: &'a str,
    pub alias: &'a str,
    /// The idempotency key: the same each time this event is sent, and different for every other event.
    pub key: &'a str,
}

/// Every call has a timeout. A call that fails may have been applied fully or partly, or may still be applied later.
/// The error is transient if the server could not be reached.
#[async_trait]
pub trait KeyValueStore: Send + Sync {
    async fn ping(&self) -> Result<()>;

    /// Returns the values in the order of `keys`.
    async fn get(&self, keys: &[&str]) -> Result<Vec<Option<Vec<u8>>>>;

    async fn set(&self, keys: &[&str], value: &str, ttl: Duration) -> Result<()>;

    /// Stores each entry whose key still has the value `expected`. This is atomic for each entry.
    async fn compare_and_set(&self, expected: &str, entries: &[KeyValueEntry]) -> Result<()>;

    async fn delete(&self, keys: &[&str]) -> Result<()>;

    /// Appends to a stream, and trims it to about `length` events.
    async fn append_events(&self, stream: &str, length: u64, events: &[StreamEvent<'_>]) -> Result<()>;

    /// Tests the privilege to append to `stream`, without adding an event.
    async fn check_append_access(&self, _stream: &str) -> Result<()> {
        Ok(())
    }
}
