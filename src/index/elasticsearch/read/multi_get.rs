//! Real-time reads of documents, from their primary shards.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures::future::try_join_all;
use itertools::Itertools;

use super::hits::{self, Hit};
use super::primaries::{RoutingTable, Shard, format_preference_parameter};
use super::sizing::{BatchPlan, FIRST_REQUEST_IDS, MAX_BATCH_BYTES, limit_next_request};
use crate::document::json::{JsonKind, Node, Parser};
use crate::error::{Error, Result};
use crate::index::IndexReader;
use crate::index::elasticsearch::alias::MemberIndex;
use crate::index::elasticsearch::bisect::send_bisecting;
use crate::index::elasticsearch::connection::Elasticsearch;
use crate::index::elasticsearch::http::{
    DocumentKey, Method, build_protocol_error, encode_docs, encode_segment,
};
use crate::model::records::{IndexCopy, IndexLocation, Membership, Revision};
use crate::util::thread_pool::offload;

const INDEX_SAMPLE_COUNT: usize = 256;

type Key<'a> = (&'a str, &'a IndexLocation);
type Copies = Vec<Option<IndexCopy>>;

/// What the keys of one request share.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Destination<'a> {
    /// Set if the path must name the index.
    index: Option<&'a str>,
    preference: Option<String>,
}

impl Elasticsearch {
    /// The results are in the order of `keys`.
    pub(super) async fn multi_get(&self, keys: &[Key<'_>]) -> Result<Copies> {
        // An index that requires a routing has no unrouted copy, and fails a get without a routing.
        let can_exist = |position: &usize| {
            let IndexLocation { index, routing } = keys[*position].1;
            routing.is_some() || !self.alias.members.get(index).is_some_and(MemberIndex::needs_routing)
        };
        let possible = Vec::from_iter((0..keys.len()).filter(can_exist));
        self.sizes.sample_index_once(possible.len(), self.sample_document_sizes()).await?;
        let (mut copies, mut plan) = (vec![None; keys.len()], BatchPlan::new(&self.sizes, possible.len()));
        while let Some(positions) = plan.take_request() {
            let request_keys = Vec::from_iter(positions.iter().map(|position| keys[possible[*position]]));
            let results = send_bisecting(&request_keys, |keys| self.fetch_copies(keys)).await?;
            let sizes =
                Vec::from_iter(results.iter().map(|copy| copy.as_ref().map_or(0, |copy| copy.body.len())));
            plan.record_sizes(&positions, &sizes);
            positions.into_iter().zip(results).for_each(|(position, copy)| copies[possible[position]] = copy);
        }
        self.rate_limiter.consume_quota(possible.len()).await;
        let mut found: Vec<_> =
            keys.iter().zip(&mut copies).filter_map(|((id, _), copy)| Some((*id, copy.as_mut()?))).collect();
        self.apply_filters(&mut found).await?;
        Ok(copies)
    }

    /// The byte counts of randomly sampled documents.
    async fn sample_document_sizes(&self) -> Result<Vec<usize>> {
        // This search scores every document, so it can fail although reads by id succeed.
        let sample = self.sample_ids(INDEX_SAMPLE_COUNT.min(self.rate_limiter.max_batch_size())).await;
        let sample = sample.unwrap_or_else(|error| {
            tracing::warn!("batch sizes are estimated without a sample of the index: {error}");
            Vec::new()
        });
        let ids = Vec::from_iter(sample.iter().map(|(id, _)| id.as_str()));
        let (mut sizes, mut pending, mut id_limit) = (Vec::new(), &ids[..], FIRST_REQUEST_IDS / 2);
        // A sample of this many bytes already contains large documents.
        while !pending.is_empty() && sizes.iter().sum::<usize>() < MAX_BATCH_BYTES / 2 {
            let chunk;
            (chunk, pending) =
                pending.split_at(id_limit.min(pending.len()).min(self.alias.get_max_query_ids()));
            // With a source filter the server rewrites each document, so the reply is valid JSON.
            let request = serde_json::json!({
                "query": {"ids": {"values": chunk}}, "size": chunk.len(), "track_total_hits": false,
                "_source": {"excludes": ["_trueup"]},
            });
            let read_sizes =
                |reply: Node<'_>| Ok(Vec::from_iter(hits::iterate_hits(reply)?.map(|hit| hit.byte_count)));
            sizes.extend(self.primaries.search(&self.alias.name, &request, read_sizes).await?.concat());
            self.rate_limiter.consume_quota(chunk.len()).await;
            id_limit = limit_next_request(chunk.len(), &sizes);
        }
        Ok(sizes)
    }

    /// `None` if one of several documents is not valid JSON. A single such document gets an empty body.
    async fn fetch_copies(&self, keys: &[Key<'_>]) -> Result<Option<Copies>> {
        match self.primaries.retry_read(|| self.get_from_primaries(keys, true)).await? {
            None if keys.len() == 1 => {
                self.primaries.retry_read(|| self.get_from_primaries(keys, false)).await
            }
            copies => Ok(copies),
        }
    }

    /// Makes one attempt. `None` if a document is not valid JSON.
    async fn get_from_primaries(&self, keys: &[Key<'_>], with_source: bool) -> Result<Option<Copies>> {
        let (table, needs_index) =
            (self.primaries.get_node_routing().await?, self.client.needs_index_in_path());
        let mut groups = BTreeMap::<_, Vec<usize>>::new();
        for (position, key) in keys.iter().enumerate() {
            let preference = match &table {
                Some(table) => Some(self.choose_node_preference(table, *key).await?),
                None => self.primaries.get_default_preference().map(String::from),
            };
            let index = needs_index.then_some(key.1.index.as_str());
            groups.entry(Destination { index, preference }).or_default().push(position);
        }
        let mut requests = Vec::new();
        for (destination, positions) in &groups {
            let group_keys = positions.iter().map(|position| keys[*position]).collect();
            requests.push(self.send_multi_get(destination, group_keys, with_source));
        }
        let (replies, mut copies) = (try_join_all(requests).await?, vec![None; keys.len()]);
        for (positions, results) in groups.values().zip(replies) {
            let Some(results) = results else { return Ok(None) };
            positions.iter().zip(results).for_each(|(position, copy)| copies[*position] = copy);
        }
        Ok(Some(copies))
    }

    async fn choose_node_preference(&self, table: &RoutingTable, (id, location): Key<'_>) -> Result<String> {
        let rule = self.primaries.get_routing_rule(&location.index).await?;
        let number = rule.and_then(|rule| rule.find_shard(id, location.routing.as_deref().unwrap_or(id)));
        let shard = number.map(|number| Shard { index: location.index.clone(), number });
        Ok(match shard.filter(|shard| table.shards.contains_key(shard)) {
            Some(shard) => format!("_only_nodes:{}", table.get_primary_node(&shard)?),
            // The shard is unknown, or outside the alias's routing.
            None => match table.list_primary_nodes(&location.index).into_iter().join(",") {
                nodes if nodes.is_empty() => "_local".to_owned(),
                nodes => format!("_prefer_nodes:{nodes}"),
            },
        })
    }

    async fn send_multi_get(
        &self,
        destination: &Destination<'_>,
        keys: Vec<Key<'_>>,
        with_source: bool,
    ) -> Result<Option<Copies>> {
        let docs = Vec::from_iter(keys.iter().map(|(id, location)| DocumentKey {
            _index: destination.index.is_none().then_some(&location.index),
            _id: id,
            routing: location.routing.as_deref(),
        }));
        let path = format!(
            "{}_mget?realtime=true{}{}",
            destination.index.map(|index| encode_segment(index) + "/").unwrap_or_default(),
            if with_source { "" } else { "&_source=false" },
            format_preference_parameter(destination.preference.as_deref())
        );
        let reply = self.client.send_once(Method::Post, &path, Some(encode_docs(&docs)?)).await?;
        if destination.index.is_none() && self.client.detect_explicit_index_refusal(&reply) {
            return Err(Error::transient(
                "the node has `rest.action.multi.allow_explicit_index: false`, so requests now name the index in their path",
            ));
        }
        let (sent_at, body) = (reply.sent_at, reply.into_body()?);
        let reply_bytes = body.len();
        let read = move || match read_copies(&body, with_source) {
            Err(_) if with_source && hits::is_invalid_json(&body) => Ok(None),
            result => result.map(Some),
        };
        match offload(reply_bytes, read).await {
            Ok(Some(copies)) if copies.len() != keys.len() => {
                Err(build_protocol_error("a multi-get reply has the wrong number of documents"))
            }
            Err(error) if error.is_transient() => {
                self.client.back_off(sent_at);
                Err(error)
            }
            result => result,
        }
    }
}

fn read_copies(body: &Bytes, with_source: bool) -> Result<Copies> {
    let mut parser = Parser::default();
    let docs = hits::parse_reply(&mut parser, body)?
        .get("docs")
        .ok_or_else(|| build_protocol_error("a multi-get reply has no `docs`"))?;
    let read = |hit: Hit<'_>| match (hit.found.map(Node::kind), hit.error) {
        (Some(JsonKind::False), None) => Ok(None),
        (Some(JsonKind::True), None) => Ok(Some(IndexCopy {
            location: hit.get_location()?,
            version: hit.version().unwrap_or_default(),
            revision: hit.revision().unwrap_or(Revision::NONE),
            membership: Membership::Inside,
            body: if with_source { body.slice_ref(hit.get_body()?.raw()) } else { Bytes::new() },
        })),
        // The failure of one document arrives with HTTP 200, and does not mean that the document is absent.
        (_, error) => match hits::parse_server_error(503, error) {
            error if error.kind == "index_not_found_exception" => {
                Err(Error::failed("an index of the alias was deleted during the run")
                    .with_advice("Run the command again."))
            }
            error => Err(error.into_error()),
        },
    };
    docs.elements().map(Hit::new).map(read).collect()
}
