//! The index that stores leases and journals, since a CronJob's pod has no persistent disk.

use async_trait::async_trait;
use bytes::Bytes;
use serde_json::{Value, json};

use crate::document::json::Parser;
use crate::error::{Error, Result};
use crate::index::StateStore;
use crate::index::elasticsearch::connection::Elasticsearch;
use crate::index::elasticsearch::http::{
    ALREADY_EXISTS, Client, Method, Reply, ServerError, build_protocol_error, encode_json, encode_segment,
};
use crate::index::elasticsearch::read::hits::{self, Hit};
use crate::model::records::Revision;
use crate::net::retry::retry_transient;

pub const STATE_INDEX: &str = "trueup-state";

pub struct StateIndex {
    client: Client,
}

impl Elasticsearch {
    pub fn create_state_store(&self) -> StateIndex {
        StateIndex { client: self.client.clone() }
    }
}

impl StateIndex {
    async fn send_request(
        &self,
        method: Method,
        key: &str,
        query: &str,
        body: Option<Bytes>,
    ) -> Result<Reply> {
        let path = format!("{STATE_INDEX}/_doc/{}{query}", encode_segment(key));
        check_access(self.client.send_with_retry(method, &path, body).await?)
    }

    async fn create_index(&self) -> Result<()> {
        let mut reply = self.put_index("0-1").await?;
        // OpenSearch's `cluster.routing.allocation.awareness.balance` rejects a number of copies that
        // is not a multiple of the number of zones. It accepts a copy on every node.
        if reply.status == 400 && reply.parse_server_error().kind != ALREADY_EXISTS {
            reply = self.put_index("0-all").await?;
        }
        if reply.parse_server_error().kind == ALREADY_EXISTS { Ok(()) } else { reply.into_body().map(drop) }
    }

    async fn put_index(&self, replica_range: &str) -> Result<Reply> {
        // A hidden index is excluded from searches of `*`.
        let settings = json!({"number_of_shards": 1, "auto_expand_replicas": replica_range, "hidden": true});
        let body = json!({"settings": settings, "mappings": {"dynamic": false}});
        check_access(self.client.send_with_retry(Method::Put, STATE_INDEX, encode_json(&body)).await?)
    }
}

fn check_access(reply: Reply) -> Result<Reply> {
    if reply.status != 403 {
        return Ok(reply);
    }
    let cause = format!("access to the index `{STATE_INDEX}` was denied: {}", reply.parse_server_error());
    let advice =
        "A repair needs the privileges to create, read and write this index. Grant them to the user.";
    Err(Error::failed(cause).with_advice(advice))
}

/// Returns the reply's `_source`, which is empty for a write, and its revision.
fn read_document(reply: Reply) -> Result<(Bytes, Revision)> {
    let (body, mut parser) = (reply.into_body()?, Parser::default());
    let hit = Hit::new(hits::parse_reply(&mut parser, &body)?);
    let revision =
        hit.revision().ok_or_else(|| build_protocol_error("a state document has no sequence number"))?;
    Ok((hit.source.map(|source| body.slice_ref(source.raw())).unwrap_or_default(), revision))
}

#[async_trait]
impl StateStore for StateIndex {
    async fn get(&self, key: &str) -> Result<Option<(Bytes, Revision)>> {
        let reply = self.send_request(Method::Get, key, "", None).await?;
        if reply.status != 404 {
            return read_document(reply).map(Some);
        }
        if reply.parse_server_error().kind == "index_not_found_exception" {
            self.create_index().await?;
        }
        Ok(None)
    }

    async fn filter_existing(&self, keys: Vec<String>) -> Result<Vec<String>> {
        if keys.is_empty() {
            return Ok(keys);
        }
        let path = format!("{STATE_INDEX}/_mget?_source=false&filter_path=error,docs.found,docs.error");
        let request = json!({"ids": keys});
        retry_transient(|| async {
            let reply: Value = check_access(self.client.post_once(&path, &request).await?)?.parse_json()?;
            let documents = reply["docs"].as_array().filter(|documents| documents.len() == keys.len());
            let documents =
                documents.ok_or_else(|| build_protocol_error("a multi-get reply lacks documents"))?;
            let mut existing = Vec::new();
            for (key, document) in keys.iter().zip(documents) {
                let is_found = document["found"].as_bool();
                if is_found.ok_or_else(|| ServerError::new(503, &document["error"]).into_error())? {
                    existing.push(key.clone());
                }
            }
            Ok(existing)
        })
        .await
    }

    async fn put(&self, key: &str, json: Bytes, expected: Option<Revision>) -> Result<Option<Revision>> {
        let query = match expected {
            Some(Revision { seq_no, primary_term }) => {
                format!("?if_seq_no={seq_no}&if_primary_term={primary_term}")
            }
            None => "?op_type=create".to_owned(),
        };
        let reply = self.send_request(Method::Put, key, &query, Some(json)).await?;
        if reply.status == 409 { Ok(None) } else { read_document(reply).map(|(_, revision)| Some(revision)) }
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.send_request(Method::Delete, key, "", None).await?.check_deleted()
    }
}
