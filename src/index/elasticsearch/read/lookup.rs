//! Searches that return counts and locations, but no document bodies.

use std::collections::HashMap;
use std::time::Duration;

use serde_json::{Value, json};

use super::hits::{self, Hit};
use super::primaries::Shard;
use crate::document::json::{Node, Parser};
use crate::error::Result;
use crate::index::elasticsearch::bisect::send_bisecting;
use crate::index::elasticsearch::connection::Elasticsearch;
use crate::model::records::{IndexCopy, IndexLocation, Membership, Revision};
use crate::reconcile::ledger::ShardSummary;

/// The polls must span more than [`crate::index::MAX_SEARCH_LAG`].
const REFRESH_POLL_COUNT: usize = 6;
const REFRESH_POLL_INTERVAL: Duration = Duration::from_millis(250);

pub struct LocatedHit {
    pub id: String,
    pub location: IndexLocation,
    pub revision: Option<Revision>,
    pub score: f64,
}

/// The ids and locations of the first `count` hits.
pub fn list_locations(hits: Vec<LocatedHit>, count: usize) -> Vec<(String, IndexLocation)> {
    hits.into_iter().take(count).map(|hit| (hit.id, hit.location)).collect()
}

impl Elasticsearch {
    pub(super) async fn summarize_shard(&self, shard: Shard) -> Result<Option<ShardSummary>> {
        let request = json!({
            "query": self.alias.build_query(&shard.index), "size": 1, "_source": false,
            "sort": [{"_seq_no": {"order": "desc", "unmapped_type": "long"}}],
            "seq_no_primary_term": true, "track_total_hits": true, "aggs": {"all": {"sum": {"field": "_seq_no"}}},
        });
        let read = || async {
            let preference = self.primaries.get_shard_preference(&shard).await?;
            let path = self.primaries.build_search_path(&shard.index, Some(&preference));
            let reply = self.client.post_once(&path, &request).await?.fail_if_transient()?;
            // The index has no sequence numbers that can be aggregated.
            if reply.status == 400 {
                return Ok(None);
            }
            let (body, mut parser) = (reply.into_body()?, Parser::default());
            let reply = hits::parse_reply(&mut parser, &body)?;
            let document_count = hits::read_total_count(reply)?;
            let max_revision = hits::iterate_hits(reply)?.next().and_then(|hit| hit.revision());
            let sum = hits::read_exact_sum(reply, "aggregations.all.value");
            Ok(sum.map(|seq_no_sum| ShardSummary { document_count, seq_no_sum, max_revision }))
        };
        self.primaries.retry_read(read).await
    }

    /// If the search is split by node, `request.size` applies to each node.
    pub(super) async fn search_locations(&self, index: &str, mut request: Value) -> Result<Vec<LocatedHit>> {
        let locate = |hit: Hit<'_>| {
            let score = hit.score.and_then(Node::parse_number).unwrap_or(0.0);
            let (id, location) = (hit.get_id()?.into_owned(), hit.get_location()?);
            Ok(LocatedHit { id, location, revision: hit.revision(), score })
        };
        (request["_source"], request["track_total_hits"]) = (false.into(), false.into());
        request["seq_no_primary_term"] = true.into();
        self.refresh_slow_indices().await?;
        let read = |reply: Node<'_>| hits::iterate_hits(reply)?.map(locate).collect::<Result<Vec<_>>>();
        let found = Vec::from_iter(self.primaries.search(index, &request, read).await?.into_iter().flatten());
        self.rate_limiter.consume_quota(found.len()).await;
        Ok(found)
    }

    /// Every searchable copy of `ids`. A copy that matches `filter` has a positive score.
    pub(super) async fn find_ids(
        &self,
        index: &str,
        ids: &[&str],
        filter: Option<&Value>,
    ) -> Result<Vec<LocatedHit>> {
        let mut hits = Vec::new();
        for ids in ids.chunks(self.alias.get_max_query_ids()) {
            hits.extend(send_bisecting(ids, |ids| self.search_ids(index, ids, filter)).await?);
        }
        Ok(hits)
    }

    /// `None` if the reply is full, so that `ids` may have more copies.
    async fn search_ids(
        &self,
        index: &str,
        ids: &[&str],
        filter: Option<&Value>,
    ) -> Result<Option<Vec<LocatedHit>>> {
        let scored = Vec::from_iter(filter.map(|filter| json!({"constant_score": {"filter": filter}})));
        let size = self.get_id_search_size(ids.len());
        let query = json!({"bool": {"filter": {"ids": {"values": ids}}, "should": scored}});
        let hits = self.search_locations(index, json!({"size": size, "query": query})).await?;
        Ok((hits.len() < size || ids.len() == 1).then_some(hits))
    }

    /// The `size` of a search for `id_count` ids, which leaves room for one copy of an id on each shard.
    pub(super) fn get_id_search_size(&self, id_count: usize) -> usize {
        (id_count + self.topology.shard_count as usize).min(self.alias.get_max_hits())
    }

    /// Sets the `membership` of each copy. A get ignores the alias's filter, so a search must apply it.
    /// A hit is valid for a copy only if it has the same revision.
    pub(super) async fn apply_filters(&self, found: &mut [(&str, &mut IndexCopy)]) -> Result<()> {
        for index in &self.topology.indices {
            let Some(filter) = self.alias.get_filter(index) else { continue };
            let mut unknown: Vec<_> =
                found.iter_mut().filter(|(_, copy)| copy.location.index == *index).collect();
            unknown.iter_mut().for_each(|(_, copy)| copy.membership = Membership::Unknown);
            for poll in 0..REFRESH_POLL_COUNT {
                if unknown.is_empty() {
                    break;
                }
                if poll > 0 {
                    tokio::time::sleep(REFRESH_POLL_INTERVAL).await;
                }
                let ids = Vec::from_iter(unknown.iter().map(|(id, _)| *id));
                let hits = self.find_ids(index, &ids, Some(filter)).await?;
                let hits: HashMap<_, _> =
                    hits.iter().map(|hit| ((hit.id.as_str(), &hit.location.routing), hit)).collect();
                unknown.retain_mut(|(id, copy)| {
                    let Some(hit) = hits.get(&(*id, &copy.location.routing)) else { return true };
                    if hit.revision == Some(copy.revision) {
                        copy.membership =
                            if hit.score > 0.0 { Membership::Inside } else { Membership::Outside };
                        return false;
                    }
                    // A search that shows a later revision will never show this one.
                    hit.revision.is_none_or(|revision| revision.seq_no < copy.revision.seq_no)
                });
            }
        }
        Ok(())
    }
}
