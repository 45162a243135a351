//! Implements [`IndexReader`] with the other modules of `read`.

use std::cmp::Reverse;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::{self, StreamExt, TryStreamExt};
use itertools::Itertools;
use serde_json::json;
use tokio::time::timeout;

use super::lookup::list_locations;
use super::{hits, scan, scan_ids};
use crate::error::{Error, ErrorKind, Result};
use crate::index::IndexReader;
use crate::index::elasticsearch::alias::Alias;
use crate::index::elasticsearch::connection::Elasticsearch;
use crate::index::elasticsearch::http::MAX_CONCURRENT_REQUESTS;
use crate::model::records::{AliasTopology, IndexCopy, IndexLocation, Write};
use crate::reconcile::ledger::ShardSummary;
use crate::scan_sink::{IdIterator, ScanSink};

const FIND_SHARD_TIMEOUT: Duration = Duration::from_secs(15);

#[async_trait]
impl IndexReader for Elasticsearch {
    fn topology(&self) -> &AliasTopology {
        &self.topology
    }

    fn max_batch_size(&self) -> usize {
        self.rate_limiter.max_batch_size().min(self.sizes.get_max_batch_size())
    }

    fn refresh_interval(&self) -> Option<Duration> {
        self.refresher.interval
    }

    async fn check_alias_unchanged(&self) -> Result<()> {
        for alias in std::iter::once(&*self.alias).chain(&self.write_alias) {
            let name = &alias.name;
            return Err(match Alias::resolve(&self.client, name).await {
                Ok(current) if current.is_same_as(alias) => continue,
                Ok(_) => Error::failed(format!("the alias `{name}` moved during the run"))
                    .with_advice("Run the command again."),
                // The name resolved when the run started, so the job is valid.
                Err(error) if error.is_job() => Error { kind: ErrorKind::Failed, key: None, ..error }
                    .with_context(format!("`{name}` changed during the run")),
                Err(error) => error,
            });
        }
        Ok(())
    }

    async fn count_documents(&self) -> Result<u64> {
        self.refresh_slow_indices().await?;
        let request = json!({"query": {"match_all": {}}, "size": 0, "track_total_hits": true});
        Ok(self.primaries.search(&self.alias.name, &request, hits::read_total_count).await?.into_iter().sum())
    }

    async fn scan_documents(&self, sink: ScanSink<'_>) -> Result<()> {
        scan::scan_documents(self, sink.with_rate_limiter(&self.rate_limiter)).await
    }

    async fn scan_ids(&self, ids: IdIterator, sink: ScanSink<'_>) -> Result<()> {
        scan_ids::scan_ids(self, ids, sink.with_rate_limiter(&self.rate_limiter)).await
    }

    async fn get_shard_summaries(&self) -> Result<Vec<Option<ShardSummary>>> {
        self.refresh_slow_indices().await?;
        let shards = self.primaries.list_shards().await?;
        let summaries = stream::iter(shards).map(|shard| self.summarize_shard(shard));
        summaries.buffered(MAX_CONCURRENT_REQUESTS).try_collect().await
    }

    async fn locate_copies(&self, ids: &[&str]) -> Result<Vec<(String, IndexLocation)>> {
        Ok(list_locations(self.find_ids(&self.alias.name, ids, None).await?, usize::MAX))
    }

    async fn sample_ids(&self, count: usize) -> Result<Vec<(String, IndexLocation)>> {
        // The seed makes a rerun of a refused command draw the same sample. A seed requires a field.
        let has_seq_nos = self.inspection.has_sequence_numbers();
        let random = if has_seq_nos { json!({"seed": 1, "field": "_seq_no"}) } else { json!({}) };
        let size = count.min(self.alias.get_max_hits());
        let request = json!({"size": size, "query": {"function_score": {"random_score": random}}});
        let mut hits = self.search_locations(&self.alias.name, request).await?;
        hits.sort_by(|a, b| b.score.total_cmp(&a.score));
        Ok(list_locations(hits, count))
    }

    /// Reads the write index, or else the last index by name.
    async fn list_newest_ids(&self, count: usize) -> Result<Vec<(String, IndexLocation)>> {
        let index = self.topology.write_index.as_ref().or(self.topology.indices.last());
        let Some(index) = index.filter(|_| self.inspection.has_sequence_numbers()) else {
            return Ok(Vec::new());
        };
        let request = json!({
            "size": count.min(self.alias.get_max_hits()),
            "query": self.alias.build_query(index),
            "sort": [{"_seq_no": {"order": "desc", "unmapped_type": "long"}}],
        });
        let mut hits = self.search_locations(index, request).await?;
        hits.sort_by_key(|hit| Reverse(hit.revision));
        Ok(list_locations(hits, count))
    }

    async fn find_diverged_shards(&self) -> Result<Vec<String>> {
        self.compare_replicas().await
    }

    async fn simulate_ingest(&self, writes: &[Write]) -> Result<Option<Vec<Option<Bytes>>>> {
        self.simulate_pipelines(writes).await
    }

    async fn get_copies(&self, keys: &[(&str, &IndexLocation)]) -> Result<Vec<Option<IndexCopy>>> {
        self.multi_get(keys).await
    }

    /// The result only labels a finding, so a failure returns `None`.
    async fn find_shard(&self, index: &str, routing: &str) -> Option<u32> {
        let rule = timeout(FIND_SHARD_TIMEOUT, self.primaries.get_routing_rule(index)).await.ok()?.ok()??;
        rule.list_shards(routing).into_iter().exactly_one().ok()
    }

    async fn close(&self) {
        let points = std::mem::take(&mut *self.open_points.lock());
        futures::future::join_all(points.iter().map(|point| point.close(&self.client))).await;
    }
}
