use std::fmt::Debug;
use std::time::Duration;

use couchbase::authenticator::PasswordAuthenticator;
use couchbase::cluster::Cluster;
use couchbase::error::{Error, ErrorKind};
use couchbase::options::cluster_options::ClusterOptions;
use couchbase::options::query_options::QueryOptions;
use couchbase::results::query_results::QueryStatus;
use couchbase_standin::{Options, PASSWORD, StandIn, USERNAME};
use futures::StreamExt;
use serde_json::Value;

pub const PAGE: &str = "SELECT RAW [META(d).id, TOSTRING(META(d).cas), META(d).expiration, d.`at`.`utc`] \
    FROM `shop`.`sales`.`orders` AS d WHERE META(d).id > $after ORDER BY META(d).id LIMIT $n";
pub const KEYS: &str = "SELECT RAW META(d).id FROM `shop`.`sales`.`orders` AS d";
pub const COUNT: &str = "SELECT RAW COUNT(*) FROM `shop`.`sales`.`orders` AS d";

pub const MINUTE: Duration = Duration::from_secs(60);

/// One collection with a covering index, from the server's side and from the client's.
pub struct Fixture {
    pub server: StandIn,
    pub stored: couchbase_standin::Collection,
    pub cluster: Cluster,
    pub client: couchbase::collection::Collection,
}

/// The rows of a query, and its final status or error.
pub struct QueryResponse {
    pub rows: Vec<Value>,
    pub end: Result<QueryStatus, Error>,
}

impl Fixture {
    pub async fn new() -> Self {
        Self::with_options(Options::default()).await
    }

    pub async fn with_options(options: Options) -> Self {
        let server = StandIn::start(options).unwrap();
        let stored = server.collection("shop", "sales", "orders");
        stored.create_covering_index(&["at.utc"]);
        let cluster = connect(&server.connection_string(), build_password_options()).await;
        let client = cluster.bucket("shop").scope("sales").collection("orders");
        Self { server, stored, cluster, client }
    }

    /// Stores `{}` under `count` keys, and returns them in order.
    pub fn insert_documents(&self, count: usize) -> Vec<String> {
        let keys: Vec<String> = (0..count).map(|n| format!("k{n:05}")).collect();
        for key in &keys {
            self.stored.put(key, "{}");
        }
        keys
    }

    pub async fn query(&self, statement: &str, options: QueryOptions) -> QueryResponse {
        query(&self.cluster, statement, options).await
    }

    /// The rows of a statement that must succeed, with the parameters of a first page.
    pub async fn query_rows(&self, statement: &str) -> Vec<Value> {
        let response = self.query(statement, build_page_options("", 100)).await;
        assert_eq!(response.end.unwrap(), QueryStatus::Success);
        response.rows
    }

    pub async fn get_query_error(&self, statement: &str) -> ErrorKind {
        get_error_kind(self.query(statement, build_page_options("", 100)).await.end)
    }
}

pub fn build_password_options() -> ClusterOptions {
    ClusterOptions::new(PasswordAuthenticator::new(USERNAME, PASSWORD).into())
}

pub async fn connect(connection_string: &str, options: ClusterOptions) -> Cluster {
    tokio::time::timeout(MINUTE, Cluster::connect(connection_string, options)).await.unwrap().unwrap()
}

pub fn build_page_options(after: &str, limit: usize) -> QueryOptions {
    QueryOptions::new().add_named_parameter("after", after).unwrap().add_named_parameter("n", limit).unwrap()
}

pub async fn query(cluster: &Cluster, statement: &str, options: QueryOptions) -> QueryResponse {
    let mut rows = Vec::new();
    let end = async {
        let mut result = cluster.query(statement, options).await?;
        let mut stream = result.rows();
        while let Some(row) = stream.next().await {
            rows.push(row?);
        }
        drop(stream);
        Ok(result.metadata()?.status)
    }
    .await;
    QueryResponse { rows, end }
}

#[track_caller]
pub fn get_error_kind<T: Debug>(result: Result<T, Error>) -> ErrorKind {
    result.unwrap_err().kind().clone()
}

/// Polls until the condition holds, and fails after a minute.
pub async fn wait_until(condition: impl Fn() -> bool) {
    let wait = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(MINUTE, wait).await.expect("timed out waiting for the condition");
}
