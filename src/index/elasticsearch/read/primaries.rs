//! Sends reads to primary shards, since a replica can lag behind its primary or differ from it.
//!
//! OpenSearch has the preference `_primary`. Elasticsearch has none, so there each request names
//! the node that holds the primary, and a read of several shards is split by node.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::stream::{self, StreamExt, TryStreamExt};
use itertools::Itertools;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::OnceCell;
use tokio::time::Instant;

use super::hits;
use super::routing::{RoutingRule, infer_routing_rule};
use crate::document::json::{Node, Parser};
use crate::error::{Error, Result};
use crate::index::elasticsearch::alias::{Alias, MemberIndex};
use crate::index::elasticsearch::http::{Client, MAX_CONCURRENT_REQUESTS, encode_segment};
use crate::net::retry::retry_transient;

/// A request to a node that no longer has the shard fails, which clears the cached table immediately.
/// This limit covers a node whose primary has become a replica.
const ROUTING_TABLE_TTL: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shard {
    pub index: String,
    pub number: u32,
}

impl fmt::Display for Shard {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "shard {} of `{}`", self.number, self.index)
    }
}

/// The ids of the nodes that hold a shard's copies.
#[derive(Default)]
pub struct ShardNodes {
    pub primary: Option<String>,
    /// Only started replicas.
    pub replicas: Vec<String>,
}

/// The shards that a search of the alias reaches, which its routing may narrow.
pub struct RoutingTable {
    pub shards: BTreeMap<Shard, ShardNodes>,
    fetched_at: Instant,
}

pub struct Primaries {
    pub client: Client,
    pub alias: Arc<Alias>,
    routing_table: Mutex<Option<Arc<RoutingTable>>>,
    routing_rules: Mutex<HashMap<String, Arc<OnceCell<Option<RoutingRule>>>>>,
}

impl RoutingTable {
    pub fn get_primary_node(&self, shard: &Shard) -> Result<&str> {
        let node = self.shards.get(shard).and_then(|nodes| nodes.primary.as_deref());
        node.ok_or_else(|| {
            Error::transient(format!("{shard} has no active primary"))
                .with_advice("Check the cluster's health.")
        })
    }

    /// The nodes that hold a primary of `index`.
    pub fn list_primary_nodes(&self, index: &str) -> BTreeSet<&str> {
        let shards = self.shards.iter().filter(|(shard, _)| shard.index == index);
        shards.filter_map(|(_, nodes)| nodes.primary.as_deref()).collect()
    }
}

/// The preference that reads `shard_numbers` on `node`, and fails if the node has no copy of one.
pub fn format_node_preference(shard_numbers: &[u32], node: &str) -> String {
    format!("_shards:{}|_only_nodes:{node}", shard_numbers.iter().join(","))
}

/// Returns `&preference=...`, or an empty string.
pub fn format_preference_parameter(preference: Option<&str>) -> String {
    preference.map(|preference| format!("&preference={}", encode_segment(preference))).unwrap_or_default()
}

impl Primaries {
    pub fn new(client: Client, alias: Arc<Alias>) -> Self {
        Self { client, alias, routing_table: Mutex::default(), routing_rules: Mutex::default() }
    }

    /// Infers the rule on first use, and caches it.
    pub async fn get_routing_rule(&self, index: &str) -> Result<Option<RoutingRule>> {
        let rule = self.routing_rules.lock().entry(index.to_owned()).or_default().clone();
        rule.get_or_try_init(|| infer_routing_rule(&self.client, &self.alias, index)).await.copied()
    }

    pub async fn fetch_routing_table(&self) -> Result<Arc<RoutingTable>> {
        #[derive(Deserialize)]
        struct Reply {
            #[serde(default)]
            shards: Vec<Vec<ShardCopy>>,
        }
        #[derive(Deserialize)]
        struct ShardCopy {
            index: String,
            shard: u32,
            primary: bool,
            state: String,
            node: Option<String>,
        }
        let fields = "error,shards.index,shards.shard,shards.primary,shards.state,shards.node";
        let path = format!("{}/_search_shards?filter_path={fields}", encode_segment(&self.alias.name));
        let mut table = RoutingTable { shards: BTreeMap::new(), fetched_at: Instant::now() };
        for copy in self.client.get_json::<Reply>(&path).await?.shards.into_iter().flatten() {
            let nodes = table.shards.entry(Shard { index: copy.index, number: copy.shard }).or_default();
            match (&*copy.state, copy.primary) {
                ("STARTED" | "RELOCATING", true) => nodes.primary = copy.node,
                ("STARTED" | "RELOCATING", false) => nodes.replicas.extend(copy.node),
                _ => {}
            }
        }
        Ok(self.routing_table.lock().insert(Arc::new(table)).clone())
    }

    /// A shard with no live copy is not listed, and its documents must not count as missing.
    fn check_all_shards_listed(&self, table: &RoutingTable) -> Result<()> {
        let (listed_count, shard_count) = (table.shards.len() as u64, self.alias.count_shards());
        if self.alias.narrows_searches() || listed_count == shard_count {
            return Ok(());
        }
        let cause =
            format!("only {listed_count} of the {shard_count} shards of `{}` are available", self.alias.name);
        Err(Error::transient(cause).with_advice("Check the cluster's health."))
    }

    /// The order defines each shard's position, which ledgers store.
    pub async fn list_shards(&self) -> Result<Vec<Shard>> {
        retry_transient(|| async {
            let table = self.fetch_routing_table().await?;
            self.check_all_shards_listed(&table)?;
            Ok(table.shards.keys().cloned().collect())
        })
        .await
    }

    /// The routing table, if a read must name nodes to reach the primaries.
    pub async fn get_node_routing(&self) -> Result<Option<Arc<RoutingTable>>> {
        if self.alias.is_from_opensearch_2_9() || !self.alias.has_replicas() {
            return Ok(None);
        }
        let cached = self.routing_table.lock().clone();
        let table = match cached.filter(|table| table.fetched_at.elapsed() < ROUTING_TABLE_TTL) {
            Some(table) => table,
            None => self.fetch_routing_table().await?,
        };
        Ok(table.shards.values().any(|nodes| !nodes.replicas.is_empty()).then_some(table))
    }

    /// The preference of a read that names no node.
    pub fn get_default_preference(&self) -> Option<&'static str> {
        self.alias.is_from_opensearch_2_9().then_some("_primary")
    }

    pub async fn get_shard_preference(&self, shard: &Shard) -> Result<String> {
        Ok(match (self.get_node_routing().await?, self.get_default_preference()) {
            (Some(table), _) => format_node_preference(&[shard.number], table.get_primary_node(shard)?),
            (None, Some(preference)) => format!("_shards:{}|{preference}", shard.number),
            (None, None) => format!("_shards:{}", shard.number),
        })
    }

    /// Like [`retry_transient`], but each retry fetches the routing table again, since a primary may have moved.
    pub async fn retry_read<T, F: Future<Output = Result<T>>>(
        &self,
        mut read: impl FnMut() -> F,
    ) -> Result<T> {
        let mut is_retry = false;
        retry_transient(move || {
            if std::mem::replace(&mut is_retry, true) {
                *self.routing_table.lock() = None;
            }
            read()
        })
        .await
    }

    /// `index` is empty if the request names a point in time.
    pub fn build_search_path(&self, index: &str, preference: Option<&str>) -> String {
        let prefix = if index.is_empty() { String::new() } else { encode_segment(index) + "/" };
        let has_pipeline =
            |member: &MemberIndex| member.get_setting("index.search.default_pipeline").is_some();
        // A search pipeline can drop or rewrite hits. Older servers reject the parameter.
        let can_have_pipeline =
            self.alias.is_from_opensearch_2_9() || self.alias.members.values().any(has_pipeline);
        let pipeline = if can_have_pipeline { "&search_pipeline=_none" } else { "" };
        let preference = format_preference_parameter(preference);
        format!("{prefix}_search?allow_partial_search_results=false{pipeline}{preference}")
    }

    /// Makes one attempt to search `name`, the alias or one of its indices. The replies cover disjoint shards.
    pub async fn send_search(&self, name: &str, request: &Value) -> Result<Vec<Bytes>> {
        let mut requests = Vec::new();
        if let Some(table) = self.get_node_routing().await? {
            self.check_all_shards_listed(&table)?;
            let (is_alias, mut groups) = (name == self.alias.name, BTreeMap::<_, Vec<_>>::new());
            for shard in table.shards.keys().filter(|shard| is_alias || shard.index == name) {
                groups.entry((&shard.index, table.get_primary_node(shard)?)).or_default().push(shard.number);
            }
            for ((index, node), shard_numbers) in groups {
                let mut request = request.clone();
                if let Some(filter) = self.alias.get_filter(index).filter(|_| is_alias) {
                    request["query"] = json!({"bool": {"must": request["query"], "filter": filter}});
                }
                let path = self.build_search_path(index, Some(&format_node_preference(&shard_numbers, node)));
                requests.push((path, request));
            }
        } else {
            requests.push((self.build_search_path(name, self.get_default_preference()), request.clone()));
        }
        let send = |(path, request): (String, Value)| async move {
            self.client.post_once(&path, &request).await?.into_body()
        };
        stream::iter(requests).map(send).buffered(MAX_CONCURRENT_REQUESTS).try_collect().await
    }

    /// For a search with small replies. Returns the result of `read` for each reply.
    pub async fn search<T>(
        &self,
        name: &str,
        request: &Value,
        read: impl Fn(Node<'_>) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.retry_read(|| async {
            let (bodies, mut parser) = (self.send_search(name, request).await?, Parser::default());
            bodies.iter().map(|body| read(hits::parse_reply(&mut parser, body)?)).collect()
        })
        .await
    }
}
