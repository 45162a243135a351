//! The operations of `sync` and `rebuild` that go beyond the alias as it was resolved when the run started.

use std::collections::BTreeMap;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::{IndexReader, IndexWriter};
use crate::error::{Error, Result};
use crate::util::spill::SpillQueue;

/// The highest sequence number in each shard of an index, by shard number.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint(pub BTreeMap<u32, i64>);

impl Checkpoint {
    /// The number of writes and deletes that the index applied after `earlier`.
    pub fn count_writes_since(&self, earlier: &Self) -> u64 {
        let count = |(shard, seq_no): (&u32, &i64)| u64::try_from(seq_no - earlier.0.get(shard)?).ok();
        self.0.iter().filter_map(count).sum()
    }
}

pub struct OpenedIndex<'a> {
    pub index: Box<dyn IndexReader + 'a>,
    pub writer: Box<dyn IndexWriter + 'a>,
}

#[async_trait]
pub trait IndexOpener: Sync {
    /// Resolves the current state of an alias or a concrete index. `None` if `name` does not exist.
    async fn open_index(&self, name: &str) -> Result<Option<OpenedIndex<'_>>>;
}

/// Creates indices for the job's alias, and moves the alias between them.
#[async_trait]
pub trait IndexAdmin: IndexOpener {
    /// Creates `index` outside every alias, with refresh disabled and without replicas.
    async fn create_index(&self, index: &str) -> Result<()>;

    /// Restores the refresh interval and the replicas of `index`.
    async fn restore_settings(&self, index: &str) -> Result<()>;

    /// Waits until each shard of `index` has as many active copies as the shards of the alias's index, or as
    /// many as its settings specify.
    async fn wait_for_replicas(&self, index: &str) -> Result<()>;

    /// Returns only when the index has lost every copy of a shard.
    async fn detect_shard_loss(&self, index: &str) -> Error;

    async fn get_checkpoint(&self, index: &str) -> Result<Checkpoint>;

    /// The ids of the documents that were written after `since`. If `among` is given, only those ids are searched.
    async fn list_written_ids(
        &self,
        index: &str,
        since: &Checkpoint,
        among: Option<&[String]>,
    ) -> Result<SpillQueue<String>>;

    async fn refresh_index(&self, index: &str) -> Result<()>;

    /// Whether the alias's filter or routing may hide some documents of its index.
    fn hides_documents(&self) -> bool;

    /// The number of documents in `index` that match the alias's filter.
    async fn count_visible_documents(&self, index: &str) -> Result<u64>;

    /// Atomically moves every alias of `from`, with its filter and routing. They may have moved even after an error.
    async fn swap_aliases(&self, from: &str, to: &str) -> Result<()>;

    /// The aliases that a swap moves in addition to the job's alias.
    fn list_other_aliases(&self) -> Vec<String> {
        Vec::new()
    }

    /// A shell command that is equivalent to `swap_aliases`.
    fn format_swap_command(&self, from: &str, to: &str) -> String;

    async fn delete_index(&self, index: &str) -> Result<()>;
}
