//! A snapshot of one shard.
//!
//! Over several shards or indices, OpenSearch's `_doc` and `_shard_doc` orders silently skip documents.
//! Within one shard, `_doc` is a total order on every server, and the cheapest.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};

use super::primaries::{Primaries, Shard, format_preference_parameter};
use crate::error::Result;
use crate::index::elasticsearch::family::Family;
use crate::index::elasticsearch::http::{Client, Method, encode_json, encode_segment};

/// Each search renews it. It limits how long a killed run leaves a point in time open.
const KEEP_ALIVE: &str = "5m";

#[derive(Clone)]
pub struct PointInTime {
    family: Family,
    /// Any reply may change it.
    id: Arc<Mutex<String>>,
}

impl PointInTime {
    /// Opens it on the shard's primary.
    pub async fn open(primaries: &Primaries, family: Family, shard: &Shard) -> Result<Self> {
        #[derive(Deserialize)]
        struct Opened {
            #[serde(alias = "pit_id")]
            id: String,
        }
        let endpoint = match family {
            Family::Elasticsearch => "_pit?",
            Family::OpenSearch => "_search/point_in_time?allow_partial_pit_creation=false&",
        };
        let open = || async {
            let preference = format_preference_parameter(Some(&primaries.get_shard_preference(shard).await?));
            let path =
                format!("{}/{endpoint}keep_alive={KEEP_ALIVE}{preference}", encode_segment(&shard.index));
            primaries.client.send_once(Method::Post, &path, None).await?.parse_json()
        };
        let Opened { id } = primaries.retry_read(open).await?;
        Ok(Self { family, id: Arc::new(id.into()) })
    }

    pub fn build_clause(&self) -> Value {
        json!({"id": *self.id.lock(), "keep_alive": KEEP_ALIVE})
    }

    pub fn update_id(&self, id: &str) {
        id.clone_into(&mut self.id.lock());
    }

    /// The `search_after` that starts after the Lucene number `document`. `sort` is `_doc`, then any `long` fields.
    pub fn build_search_after(&self, document: u64, sort: &Value) -> Value {
        // Elasticsearch adds `_shard_doc` to the order, as a tie-breaker.
        let key_count =
            sort.as_array().map_or(1, Vec::len) + usize::from(self.family == Family::Elasticsearch);
        [json!(document)].into_iter().chain(std::iter::repeat(json!(i64::MAX))).take(key_count).collect()
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.id, &other.id)
    }

    /// Makes one attempt, since the server also frees it when it expires.
    pub async fn close(&self, client: &Client) {
        let id = self.id.lock().clone();
        let (path, body) = match self.family {
            Family::Elasticsearch => ("_pit", json!({"id": id})),
            Family::OpenSearch => ("_search/point_in_time", json!({"pit_id": [id]})),
        };
        if let Err(error) = client.send_once(Method::Delete, path, encode_json(&body)).await {
            tracing::debug!("cannot close a point in time, which expires within {KEEP_ALIVE}: {error}");
        }
    }
}
