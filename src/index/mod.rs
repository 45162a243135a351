//! The search index. Reading and writing are separate traits, so that an audit has no writer.

pub mod admin;
pub mod definition;
pub mod elasticsearch;
pub mod incompatibility;
pub mod inspector;
pub mod mapping;

use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;

use crate::error::Result;
use crate::model::records::{AliasTopology, IndexCopy, IndexLocation, Revision, Write, WriteResult};
use crate::reconcile::ledger::ShardSummary;
use crate::scan_sink::{IdIterator, ScanSink};

/// The maximum delay until a search sees a write. The adapter refreshes an index whose refresh interval is longer.
pub const MAX_SEARCH_LAG: Duration = Duration::from_secs(1);

/// A failure must never look like an absent document: every method returns a complete result or an error.
#[async_trait]
pub trait IndexReader: Send + Sync {
    fn topology(&self) -> &AliasTopology;

    /// The maximum number of ids in one batch, so that `--rate` never delays a batch for long and large
    /// documents fit in memory. It changes as the sizes of documents become known.
    fn max_batch_size(&self) -> usize {
        usize::MAX
    }

    /// The longest refresh interval of the alias's indices. `None` if one of them has refresh disabled.
    fn refresh_interval(&self) -> Option<Duration> {
        Some(Duration::from_secs(1))
    }

    /// Fails if the alias's indices, filter or routing have changed since the run started.
    async fn check_alias_unchanged(&self) -> Result<()>;

    /// Like every search, the count may be up to [`MAX_SEARCH_LAG`] old.
    async fn count_documents(&self) -> Result<u64>;

    /// Delivers every document of the shards that `sink` includes, in any order.
    async fn scan_documents(&self, sink: ScanSink<'_>) -> Result<()>;

    /// Delivers every copy of `ids`, as `scan_documents` would.
    async fn scan_ids(&self, ids: IdIterator, sink: ScanSink<'_>) -> Result<()>;

    /// One summary for each shard, by position. `None` for a shard that cannot be summarized exactly.
    async fn get_shard_summaries(&self) -> Result<Vec<Option<ShardSummary>>>;

    /// The location of every copy of `ids` in the alias, under any routing.
    async fn locate_copies(&self, ids: &[&str]) -> Result<Vec<(String, IndexLocation)>>;

    /// Up to `count` randomly sampled documents.
    async fn sample_ids(&self, count: usize) -> Result<Vec<(String, IndexLocation)>>;

    /// Up to `count` of the most recently indexed documents, the newest first.
    async fn list_newest_ids(&self, _count: usize) -> Result<Vec<(String, IndexLocation)>> {
        Ok(Vec::new())
    }

    /// What the index would store for each of these writes after its ingest pipelines, in order: the
    /// body, or `None` if a pipeline drops or fails the document. Nothing is stored. The outer `None`
    /// means that the user lacks the privilege to simulate.
    async fn simulate_ingest(&self, _writes: &[Write]) -> Result<Option<Vec<Option<Bytes>>>> {
        Ok(None)
    }

    /// Describes each shard whose replicas differ from its primary for longer than replication takes.
    async fn find_diverged_shards(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Reads in real time. The results are in the order of `keys`.
    async fn get_copies(&self, keys: &[(&str, &IndexLocation)]) -> Result<Vec<Option<IndexCopy>>>;

    /// The shard of `index` for `routing`, which is the id of an unrouted document. `None` if it is unknown.
    async fn find_shard(&self, _index: &str, _routing: &str) -> Option<u32> {
        None
    }

    /// Releases the server resources that an interrupted scan left open.
    async fn close(&self);
}

#[async_trait]
pub trait IndexWriter: Send + Sync {
    /// Returns each write's result, in order. It never resends a write that may have been applied.
    async fn write_batch(&self, writes: &[Write]) -> Vec<WriteResult>;
}

/// Small documents that outlive a run: the lease and the journal.
#[async_trait]
pub trait StateStore: Send + Sync {
    /// Reads in real time.
    async fn get(&self, key: &str) -> Result<Option<(Bytes, Revision)>>;

    /// The `keys` that exist, read in real time.
    async fn filter_existing(&self, keys: Vec<String>) -> Result<Vec<String>> {
        let mut existing = Vec::new();
        for key in keys {
            if self.get(&key).await?.is_some() {
                existing.push(key);
            }
        }
        Ok(existing)
    }

    /// Stores `json` durably if the key's revision is `expected`, or if `expected` is `None` and the key is absent.
    /// Returns `None` on a conflict, which a retry also gets if the reply to a successful write was lost.
    async fn put(&self, key: &str, json: Bytes, expected: Option<Revision>) -> Result<Option<Revision>>;

    async fn delete(&self, key: &str) -> Result<()>;
}
