//! Sends requests in the plain JSON that both Elasticsearch and OpenSearch accept.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use elasticsearch::http::Method;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::address::Address;
use super::cluster::{Cluster, Request, TransportError};
use super::reply::{Reply, build_internal_error};
use crate::error::Result;
use crate::index::elasticsearch::config::IndexConfig;
use crate::net::retry::retry_transient;

/// For an operation that sends one request for each shard, node or sample.
pub const MAX_CONCURRENT_REQUESTS: usize = 8;

#[derive(Clone)]
pub struct Client {
    cluster: Arc<Cluster>,
}

/// Identifies a document in the body of a multi-get or bulk request.
#[derive(Serialize)]
pub struct DocumentKey<'a> {
    /// `None` if the request's path names the index.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub _index: Option<&'a str>,
    pub _id: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub routing: Option<&'a str>,
}

/// Percent-encodes `name` as one segment of a URL path.
pub fn encode_segment(name: &str) -> String {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    utf8_percent_encode(name, ESCAPED).to_string()
}

pub fn encode_json(body: &Value) -> Option<Bytes> {
    Some(body.to_string().into())
}

/// Encodes `{"docs": docs}` without building a [`Value`].
pub fn encode_docs(docs: &[impl Serialize]) -> Result<Bytes> {
    let body = serde_json::to_vec(&BTreeMap::from([("docs", docs)]));
    body.map(Bytes::from).map_err(|error| build_internal_error("serialize a request as JSON", error))
}

impl Client {
    pub fn new(config: &IndexConfig) -> Result<Self> {
        Ok(Self { cluster: Arc::new(Cluster::new(Address::new(config)?)) })
    }

    /// Makes one attempt. Any reply is `Ok`, whatever its status.
    pub async fn send_once(&self, method: Method, path: &str, body: Option<Bytes>) -> Result<Reply> {
        self.try_deliver(method, path, body).await.map_err(|failure| failure.error)
    }

    pub async fn post_once(&self, path: &str, body: &Value) -> Result<Reply> {
        self.send_once(Method::Post, path, encode_json(body)).await
    }

    /// Like `send_once`, for a request that is not idempotent: the error says whether it may have arrived.
    pub async fn try_deliver(
        &self,
        method: Method,
        path: &str,
        body: Option<Bytes>,
    ) -> Result<Reply, TransportError> {
        let (cluster, request) = (self.cluster.clone(), Request { method, path: path.to_owned(), body });
        // In its own task, a request releases its permit even while its caller is not polled.
        let task = AbortOnDropHandle::new(tokio::spawn(async move { cluster.send_request(request).await }));
        task.await.unwrap_or_else(|_| {
            let error = build_internal_error("complete a request to the index", "its task ended early");
            Err(TransportError { error, may_have_arrived: true })
        })
    }

    /// Sends an idempotent request until the reply is not a transient error.
    pub async fn send_with_retry(&self, method: Method, path: &str, body: Option<Bytes>) -> Result<Reply> {
        retry_transient(|| async { self.send_once(method, path, body.clone()).await?.fail_if_transient() })
            .await
    }

    pub async fn get_json<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.send_with_retry(Method::Get, path, None).await?.parse_json()
    }

    /// For an endpoint that the user may lack the privilege for. Returns `null` for an error reply.
    pub async fn get_json_or_null(&self, path: &str) -> Result<Value> {
        Ok(self.send_with_retry(Method::Get, path, None).await?.parse_json().unwrap_or_default())
    }

    /// Call this when a successful reply reports that the server rejected some documents because it is overloaded.
    pub fn back_off(&self, sent_at: Instant) {
        self.cluster.limiter.back_off(sent_at);
    }

    /// Whether a node has rejected an index name in the body of a multi-get or bulk request.
    pub fn needs_index_in_path(&self) -> bool {
        self.cluster.needs_index_in_path.load(Ordering::Relaxed)
    }

    /// Returns whether `reply` is such a rejection, and records it for `needs_index_in_path`.
    pub fn detect_explicit_index_refusal(&self, reply: &Reply) -> bool {
        let is_refusal = reply.status == 400 && reply.parse_server_error().forbids_explicit_index();
        self.cluster.needs_index_in_path.fetch_or(is_refusal, Ordering::Relaxed);
        is_refusal
    }

    /// A URL without credentials, to show to the user.
    pub fn format_public_url(&self, path: &str) -> String {
        format!("{}{path}", self.cluster.address.nodes[0])
    }
}
