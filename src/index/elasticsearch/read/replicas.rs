//! Finds replicas that differ from their primary.
//!
//! Copies are compared by the count and the sum of their documents' sequence numbers. While an indexer is
//! writing, these are rarely equal at one instant, so a mismatch is polled again over the documents up to a
//! fixed sequence number. That set only shrinks, and healthy copies pass through the same states of it: each
//! soon contains no more than the other did at an earlier poll.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::stream::{self, StreamExt};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::hits;
use super::primaries::{Shard, format_node_preference};
use super::refresh::refresh_node;
use crate::document::json::{Node, Parser};
use crate::error::Result;
use crate::index::elasticsearch::connection::Elasticsearch;
use crate::index::elasticsearch::http::{MAX_CONCURRENT_REQUESTS, build_protocol_error};

/// How long a replica is given to catch up.
const REPLICATION_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A slow cluster gets this many polls, even past the timeout.
const MIN_POLL_COUNT: usize = 4;

/// The totals of one shard copy.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Summary {
    total_count: u64,
    max_seq_no: i64,
    /// The number of documents up to `History::seq_no_limit`.
    count: u64,
    /// The sum over the same documents. `None` if it is too large to be exact.
    seq_no_sum: Option<u64>,
}

impl Summary {
    fn is_at_most(self, other: Self) -> bool {
        self.count <= other.count
            && self.seq_no_sum.zip(other.seq_no_sum).is_none_or(|(own, other)| own <= other)
    }
}

/// The polls of one replica and its primary.
#[derive(Default)]
struct History {
    /// The highest sequence number at the first poll.
    seq_no_limit: Option<i64>,
    /// The primary's and the replica's summaries, at each poll where both had reached the limit.
    baselines: Vec<(Summary, Summary)>,
}

impl History {
    /// Adds a poll, and returns whether the copies are now known to agree.
    fn add_poll(&mut self, primary: Summary, replica: Summary) -> bool {
        let limit = *self.seq_no_limit.get_or_insert(primary.max_seq_no.max(replica.max_seq_no));
        if primary.max_seq_no != replica.max_seq_no && primary.max_seq_no.min(replica.max_seq_no) < limit {
            return false;
        }
        self.baselines.push((primary, replica));
        self.baselines.iter().any(|&(old_primary, old_replica)| {
            replica.is_at_most(old_primary) && primary.is_at_most(old_replica)
        })
    }
}

struct ReplicaCheck {
    shard: Shard,
    primary_node: String,
    replica_node: String,
    history: History,
    /// The primary's and the replica's counts at the last poll.
    document_counts: (u64, u64),
}

impl Elasticsearch {
    pub(super) async fn compare_replicas(&self) -> Result<Vec<String>> {
        if !self.alias.has_replicas() || !self.inspection.has_sequence_numbers() {
            return Ok(Vec::new());
        }
        let mut checks = Vec::new();
        for (shard, nodes) in &self.primaries.fetch_routing_table().await?.shards {
            let Some(primary_node) = &nodes.primary else { continue };
            checks.extend(nodes.replicas.iter().map(|replica_node| ReplicaCheck {
                shard: shard.clone(),
                primary_node: primary_node.clone(),
                replica_node: replica_node.clone(),
                history: History::default(),
                document_counts: (0, 0),
            }));
        }
        let deadline = Instant::now() + REPLICATION_TIMEOUT;
        for poll_count in 1.. {
            self.refresh_copies(&checks).await;
            let polls =
                stream::iter(checks).map(|check| self.poll_replica(check)).buffered(MAX_CONCURRENT_REQUESTS);
            checks = polls.collect::<Vec<_>>().await.into_iter().flatten().collect();
            if checks.is_empty() || poll_count >= MIN_POLL_COUNT && Instant::now() >= deadline {
                break;
            }
            sleep(POLL_INTERVAL).await;
        }
        let describe = |check: ReplicaCheck| {
            let ReplicaCheck { shard, replica_node, document_counts: (on_primary, on_replica), .. } = check;
            format!(
                "{shard}: the replica on node {replica_node} still differed from the primary after \
                 {REPLICATION_TIMEOUT:?} ({on_replica} documents on the replica, {on_primary} on the primary)"
            )
        };
        Ok(checks.into_iter().map(describe).collect())
    }

    async fn refresh_copies(&self, checks: &[ReplicaCheck]) {
        let mut copies = BTreeSet::new();
        for check in checks.iter().filter(|check| self.refresher.is_slow(&check.shard.index)) {
            copies.extend([&check.primary_node, &check.replica_node].map(|node| (&check.shard.index, node)));
        }
        for (index, node) in copies {
            if let Err(error) = refresh_node(&self.primaries, index, node).await {
                tracing::debug!("cannot refresh `{index}` on node {node}: {error}");
            }
        }
    }

    /// Returns `check` if the copies may still differ. A copy that has moved, or that the user may
    /// not search, is not compared.
    async fn poll_replica(&self, mut check: ReplicaCheck) -> Option<ReplicaCheck> {
        let (shard, limit) = (&check.shard, check.history.seq_no_limit);
        let summaries = futures::try_join!(
            self.summarize_copy(shard, &check.primary_node, limit),
            self.summarize_copy(shard, &check.replica_node, limit)
        );
        let log_error = |error: &_| tracing::debug!("cannot compare the copies of {shard}: {error}");
        let (primary, replica) = summaries.inspect_err(log_error).ok()?;
        check.document_counts = (primary.total_count, replica.total_count);
        (!check.history.add_poll(primary, replica)).then_some(check)
    }

    async fn summarize_copy(&self, shard: &Shard, node: &str, seq_no_limit: Option<i64>) -> Result<Summary> {
        let filter = seq_no_limit
            .map_or(json!({"match_all": {}}), |limit| json!({"range": {"_seq_no": {"lte": limit}}}));
        let aggregations = json!({
            "newest": {"max": {"field": "_seq_no"}},
            "limited": {"filter": filter, "aggs": {"sum": {"sum": {"field": "_seq_no"}}}},
        });
        let query = self.alias.build_query(&shard.index);
        let request = json!({"query": query, "size": 0, "track_total_hits": true, "aggs": aggregations});
        let preference = format_node_preference(&[shard.number], node);
        let path = self.primaries.build_search_path(&shard.index, Some(&preference));
        let body = self.client.post_once(&path, &request).await?.into_body()?;
        let mut parser = Parser::default();
        let reply = hits::parse_reply(&mut parser, &body)?;
        let get_number = |path| reply.get_path(path).and_then(Node::parse_number::<f64>);
        Ok(Summary {
            total_count: hits::read_total_count(reply)?,
            max_seq_no: get_number("aggregations.newest.value").map_or(-1, |seq_no| seq_no as i64),
            count: get_number("aggregations.limited.doc_count")
                .ok_or_else(|| build_protocol_error("a search reply has no aggregations"))?
                as u64,
            seq_no_sum: hits::read_exact_sum(reply, "aggregations.limited.sum.value"),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    /// Whether the copies agree within 30 polls. Each closure returns a copy's sequence numbers at a poll.
    fn find_agreement(primary: impl Fn(i64) -> Range<i64>, replica: impl Fn(i64) -> Range<i64>) -> bool {
        let mut history = History::default();
        (0..30).any(|poll| {
            let limit = history.seq_no_limit.unwrap_or(i64::MAX);
            let summarize = |seq_nos: Range<i64>| Summary {
                total_count: seq_nos.clone().count() as u64,
                max_seq_no: seq_nos.end - 1,
                count: seq_nos.clone().filter(|seq_no| *seq_no <= limit).count() as u64,
                seq_no_sum: Some(seq_nos.filter(|seq_no| *seq_no <= limit).sum::<i64>() as u64),
            };
            history.add_poll(summarize(primary(poll)), summarize(replica(poll)))
        })
    }

    #[test]
    fn a_lagging_copy_agrees_and_a_stalled_one_does_not() {
        // Each poll, the indexer updates the ten oldest of 1,000 documents.
        let updating = |poll: i64| 100 + poll * 10..1_100 + poll * 10;
        assert!(find_agreement(updating, |poll| updating(poll - 5)));
        assert!(find_agreement(|poll| updating(poll - 5), updating));
        assert!(!find_agreement(updating, |_| updating(-1)));
        assert!(!find_agreement(updating, |poll| updating(poll.min(0) - 1)));
    }

    #[test]
    fn a_replica_that_misses_a_delete_or_a_document_does_not_agree() {
        assert!(find_agreement(|_| 0..10, |_| 0..10));
        for replica in [0..11, 0..9, 1..10] {
            assert!(!find_agreement(|_| 0..10, |_| replica.clone()), "{replica:?}");
        }
    }
}
