//! Implements [`IndexAdmin`]: creates an index, tunes it for a bulk load, and moves the aliases to it.

mod aliases;
mod client;
mod replicas;

use async_trait::async_trait;
use serde_json::{Value, json};

use super::config::IndexConfig;
use super::connection::Elasticsearch;
use super::http::{Method, Reply, build_protocol_error, encode_segment};
use super::read::hits;
use crate::document::json::Node;
use crate::error::{Error, Result};
use crate::index::admin::{Checkpoint, IndexAdmin, IndexOpener, OpenedIndex};
use crate::util::spill::SpillQueue;
use crate::util::text::quote_shell_word;
use aliases::build_swap_actions;
use client::AdminClient;

const MAX_PAGE_SIZE: usize = 1_000;

#[async_trait]
impl IndexOpener for AdminClient<'_> {
    async fn open_index(&self, name: &str) -> Result<Option<OpenedIndex<'_>>> {
        let Elasticsearch { config, document, client, topology, rate_limiter, .. } = self.elasticsearch;
        if client.send_with_retry(Method::Head, &encode_segment(name), None).await?.status == 404 {
            return Ok(None);
        }
        // If the alias has a routing, each write carries it, so the concrete index may require a routing.
        let routing = config.routing.clone().or(topology.routing.clone());
        let config = IndexConfig { alias: name.to_owned(), routing, ..config.clone() };
        let index = Elasticsearch::connect_with_client(client.clone(), config).await?;
        let index = index.with_document(document).with_rate_limiter(rate_limiter.clone());
        Ok(Some(OpenedIndex { writer: Box::new(index.create_writer()?), index: Box::new(index) }))
    }
}

#[async_trait]
impl IndexAdmin for AdminClient<'_> {
    async fn create_index(&self, index: &str) -> Result<()> {
        self.create_without_aliases(index).await?;
        self.wait_for_primaries(index).await
    }

    async fn restore_settings(&self, index: &str) -> Result<()> {
        let settings = self.get_definition().await?.build_serving_settings();
        let path = format!("{}/_settings", encode_segment(index));
        self.send_request(Method::Put, &path, Some(&settings)).await?.into_body().map(drop)
    }

    async fn wait_for_replicas(&self, index: &str) -> Result<()> {
        self.wait_until_replicated(index).await
    }

    async fn detect_shard_loss(&self, index: &str) -> Error {
        self.poll_until_shard_loss(index).await
    }

    async fn get_checkpoint(&self, index: &str) -> Result<Checkpoint> {
        let fields = "error,indices.*.shards.*.seq_no.max_seq_no";
        let path = format!("{}/_stats/docs?level=shards&filter_path={fields}", encode_segment(index));
        let stats: Value = self.send_request(Method::Get, &path, None).await?.parse_json()?;
        let read_shard = |(number, copies): (&String, &Value)| {
            let seq_nos = copies.as_array()?.iter().filter_map(|copy| copy["seq_no"]["max_seq_no"].as_i64());
            Some((number.parse().ok()?, seq_nos.max()?))
        };
        let shards = stats["indices"][index]["shards"].as_object();
        let seq_nos = shards.and_then(|shards| shards.iter().map(read_shard).collect()).map(Checkpoint);
        seq_nos.ok_or_else(|| {
            Error::failed(format!(
                "cannot track writes to `{index}`, because its shard stats have no `max_seq_no`"
            ))
            .with_advice(format!(
                "Check with `GET _cat/shards/{index}` that every shard is started, then retry."
            ))
        })
    }

    async fn list_written_ids(
        &self,
        index: &str,
        since: &Checkpoint,
        among: Option<&[String]>,
    ) -> Result<SpillQueue<String>> {
        self.refresh_index(index).await?;
        let (mut ids, page_size) = (SpillQueue::default(), MAX_PAGE_SIZE.min(self.alias.get_max_hits()));
        let id_filter = among.map_or(json!({"match_all": {}}), |ids| json!({"terms": {"_id": ids}}));
        for (shard, mut last_seq_no) in since.0.clone() {
            let parameters = format!("allow_partial_search_results=false&preference=_shards:{shard}");
            let path = format!("{}/_search?{parameters}", encode_segment(index));
            loop {
                let request = json!({
                    "size": page_size,
                    "query": {"bool": {"filter": [{"range": {"_seq_no": {"gt": last_seq_no}}}, id_filter]}},
                    // An index that never held a document has no mapping, not even for `_seq_no`.
                    "sort": [{"_seq_no": {"unmapped_type": "long"}}],
                    "seq_no_primary_term": true,
                    "_source": false,
                    "track_total_hits": false,
                });
                let page = self.search(&path, &request, read_written_ids).await?;
                for (id, seq_no) in &page {
                    ids.push(id)?;
                    last_seq_no = *seq_no;
                }
                if page.len() < page_size {
                    break;
                }
            }
        }
        Ok(ids)
    }

    async fn refresh_index(&self, index: &str) -> Result<()> {
        let path = format!("{}/_refresh", encode_segment(index));
        let reply: Value = self.send_request(Method::Post, &path, None).await?.parse_json()?;
        if reply["_shards"]["failed"] == 0 {
            return Ok(());
        }
        Err(Error::failed(format!("a shard of `{index}` failed to refresh"))
            .with_advice("Check the cluster's health."))
    }

    fn hides_documents(&self) -> bool {
        self.alias.narrows_searches()
            || self.alias.members.keys().any(|index| self.alias.get_filter(index).is_some())
    }

    async fn count_visible_documents(&self, index: &str) -> Result<u64> {
        let primaries = &self.elasticsearch.primaries;
        let path = primaries.build_search_path(index, primaries.get_default_preference());
        let query = self.alias.build_query(&self.current_index);
        let request = json!({"size": 0, "track_total_hits": true, "query": query});
        self.search(&path, &request, hits::read_total_count).await
    }

    async fn swap_aliases(&self, from: &str, to: &str) -> Result<()> {
        // An alias may have been added or changed during the load.
        let (aliases, name) = (self.read_aliases(from).await?, &self.alias.name);
        let advice = format!(
            "Run `GET _alias/{name}` to see its indices, and check whether another process moves it."
        );
        if !aliases.contains_key(name) {
            return Err(
                Error::failed(format!("the alias `{name}` no longer points to `{from}`")).with_advice(advice)
            );
        }
        let actions = build_swap_actions(&aliases, from, to);
        *self.aliases.lock() = aliases;
        let reply = self.send_request(Method::Post, "_aliases", Some(&actions)).await;
        // If a swap succeeded but its reply was lost, the retry fails. So the alias's state decides the result.
        if self.list_members(name).await? == [to] {
            return Ok(());
        }
        reply.and_then(Reply::into_body)?;
        Err(Error::failed(format!("after the swap, `{to}` is not the only index of the alias `{name}`"))
            .with_advice(advice))
    }

    fn list_other_aliases(&self) -> Vec<String> {
        self.aliases.lock().keys().filter(|name| **name != self.alias.name).cloned().collect()
    }

    fn format_swap_command(&self, from: &str, to: &str) -> String {
        let url = quote_shell_word(self.client.format_public_url("_aliases"));
        let actions = quote_shell_word(build_swap_actions(&self.aliases.lock(), from, to).to_string());
        format!("curl -X POST {url} -H 'content-type: application/json' -d {actions}")
    }

    async fn delete_index(&self, index: &str) -> Result<()> {
        self.send_request(Method::Delete, &encode_segment(index), None).await?.check_deleted()
    }
}

/// Each hit's id and sequence number.
fn read_written_ids(reply: Node<'_>) -> Result<Vec<(String, i64)>> {
    let read_hit = |hit: hits::Hit<'_>| {
        let revision = hit.revision().ok_or_else(|| build_protocol_error("a hit has no sequence number"))?;
        Ok((hit.get_id()?.into_owned(), revision.seq_no))
    };
    hits::iterate_hits(reply)?.map(read_hit).collect()
}
