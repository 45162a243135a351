//! The cluster connection, and the timeout and retries that apply to every call.

use std::sync::Arc;
use std::time::Duration;

use couchbase::cluster::Cluster;
use couchbase::collection::Collection;
use couchbase::error::ErrorKind;
use couchbase::options::query_options::{QueryOptions, ScanConsistency};
use couchbase::results::query_results::QueryStatus;
use couchbase_core::retryfailfast::FailFastRetryStrategy;
use futures::TryStreamExt;
use humantime::format_duration;
use itertools::Itertools;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::address::SeedNodes;
use super::config::CouchbaseConfig;
use super::credentials::Credentials;
use super::handshake::{BucketInfo, perform_handshake};
use super::statement::Statement;
use crate::error::{Error, Result};
use crate::net::concurrency_limit::ConcurrencyLimiter;
use crate::net::retry::retry_transient;
use crate::source::key_filter::MAX_KEY_BYTES;

/// The timeout for each step of connecting. A healthy cluster needs much less than a second.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Outside the default collection, the collection id uses this many bytes of the key.
const COLLECTION_ID_BYTES: usize = 4;
/// A batch of reads from memory takes milliseconds. A batch that takes this much longer is waiting for a disk or a queue.
const SLOW_BATCH_MARGIN: Duration = Duration::from_millis(150);

pub struct Connection {
    cluster: Cluster,
    pub collection: Collection,
    pub bucket_info: BucketInfo,
    pub timeout: Duration,
    pub max_key_bytes: usize,
    /// The seed nodes, with their ports.
    pub hosts: String,
    /// Limits the batches of key-value reads in flight.
    pub concurrency_limiter: ConcurrencyLimiter,
}

impl Connection {
    pub async fn open(config: &CouchbaseConfig) -> Result<Arc<Self>> {
        crate::net::tls::install_provider();
        let seeds = SeedNodes::resolve(config.url.expose(), Instant::now() + CONNECT_TIMEOUT).await?;
        let credentials = Credentials::new(config, &seeds)?;
        let uses_capella_ca = seeds.uses_tls && credentials.roots.is_none();
        let (bucket_info, advice) = match uses_capella_ca {
            true => (
                BucketInfo::default(),
                "Check source.username and source.password, and that Capella allows this IP address.",
            ),
            false => (
                retry_transient(|| perform_handshake(config, &seeds, &credentials, CONNECT_TIMEOUT)).await?,
                "Check that every node is reachable under the host name that the cluster advertises.",
            ),
        };
        let hosts = seeds.nodes.iter().join(",");
        let connect = Cluster::connect(seeds.to_connection_string(), credentials.to_cluster_options());
        let Ok(result) = timeout(CONNECT_TIMEOUT, connect).await else {
            let duration = format_duration(CONNECT_TIMEOUT);
            let cause = format!("connection to Couchbase at {hosts} timed out after {duration}");
            return Err(Error::failed(cause).with_advice(advice));
        };
        let cluster = result.map_err(convert_client_error)?;
        Ok(Arc::new(Self {
            collection: cluster.bucket(&config.bucket).scope(&config.scope).collection(&config.collection),
            cluster,
            bucket_info,
            timeout: config.timeout,
            max_key_bytes: MAX_KEY_BYTES
                - if config.is_default_collection() { 0 } else { COLLECTION_ID_BYTES },
            hosts,
            concurrency_limiter: ConcurrencyLimiter::new("Couchbase", SLOW_BATCH_MARGIN),
        }))
    }

    pub async fn query<T: DeserializeOwned + Send + Sync + 'static>(
        self: &Arc<Self>,
        statement: Statement,
    ) -> Result<Vec<T>> {
        self.query_with_retry(statement, |error| Err(convert_client_error(error))).await
    }

    /// Returns `None` if the query service has no plan that this user may run.
    pub async fn explain_statement(self: &Arc<Self>, statement: Statement) -> Result<Option<Value>> {
        let text = format!("EXPLAIN {}", statement.text);
        let handle_error = |error| match is_index_unavailable(&error) {
            true => Ok(Vec::new()),
            false => Err(convert_client_error(error)),
        };
        let statement = Statement { text, allows_stale_index: true, ..statement };
        Ok(self.query_with_retry(statement, handle_error).await?.pop())
    }

    async fn query_with_retry<T: DeserializeOwned + Send + Sync + 'static>(
        self: &Arc<Self>,
        statement: Statement,
        handle_error: fn(couchbase::error::Error) -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        let attempt = || {
            let (connection, statement) = (self.clone(), statement.clone());
            run_task(apply_timeout(self.timeout, async move {
                match connection.query_once(statement).await {
                    Ok((rows, QueryStatus::Success)) => Ok(rows),
                    Ok((_, status)) => {
                        Err(Error::transient(format!("a Couchbase query ended with status {status:?}"))
                            .with_advice("If this persists, check the query service's load and its log."))
                    }
                    Err(error) => handle_error(error),
                }
            }))
        };
        retry_transient(attempt).await
    }

    /// Errors and the status arrive after the rows. Until then, a stopped query cannot be distinguished from a short page.
    async fn query_once<T: DeserializeOwned>(
        &self,
        statement: Statement,
    ) -> couchbase::error::Result<(Vec<T>, QueryStatus)> {
        let consistency = match statement.allows_stale_index {
            true => ScanConsistency::NotBounded,
            false => ScanConsistency::RequestPlus,
        };
        let mut options = QueryOptions::new()
            .read_only(true)
            .scan_consistency(consistency)
            .server_timeout(self.timeout)
            .retry_strategy(Arc::new(FailFastRetryStrategy::default()));
        for (name, value) in statement.parameters {
            options = options.add_named_parameter(name, value)?;
        }
        let mut result = self.cluster.query(statement.text, options).await?;
        let rows = result.rows().try_collect().await?;
        Ok((rows, result.metadata()?.status))
    }
}

/// Spawns `call`, so that it can use any core and does not time out while the caller is not polling it.
pub async fn run_task<T: Send + 'static>(
    call: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let result = AbortOnDropHandle::new(tokio::spawn(call)).await;
    result.unwrap_or_else(|_| Err(Error::failed("a task of the Couchbase client panicked or was cancelled")))
}

pub async fn apply_timeout<T>(duration: Duration, call: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(duration, call).await.map_err(|_| {
        let duration = format_duration(duration);
        Error::transient(format!("Couchbase did not respond within {duration} (source.timeout)")).with_advice(
            "Check the cluster's load, raise source.timeout, or lower source.streams or source.page_size.",
        )
    })?
}

/// Without an online index, the query service fails with error 4000, or falls back to a sequential scan.
/// If the user lacks the role for a sequential scan, it fails with error 13014, as for any other missing role.
fn is_index_unavailable(error: &couchbase::error::Error) -> bool {
    match error.kind() {
        ErrorKind::PlanningFailure => true,
        // The client exposes the server's message and reason only as text.
        ErrorKind::AuthenticationFailure => {
            let message = error.to_string();
            ["query_use_sequential_scans", "sequential scan"].iter().any(|text| message.contains(text))
        }
        _ => false,
    }
}

/// All calls are read-only, so every error that is not known to be permanent is retried.
pub fn convert_client_error(error: couchbase::error::Error) -> Error {
    let message = format!("Couchbase: {error}");
    match error.kind() {
        _ if is_index_unavailable(&error) => Error::transient(message)
            .with_context("the Couchbase index that lists the keys is offline or was dropped")
            .with_advice("Run `trueup check` to get its CREATE INDEX statement."),
        ErrorKind::AuthenticationFailure => Error::job("source.username", message)
            .with_advice("Grant the user the roles data_reader and query_select on the collection."),
        ErrorKind::BucketNotFound | ErrorKind::ScopeNotFound | ErrorKind::CollectionNotFound => {
            Error::job("source.collection", message)
                .with_advice("Check source.bucket, source.scope and source.collection.")
        }
        ErrorKind::ParsingFailure
        | ErrorKind::InvalidArgument(_)
        | ErrorKind::FeatureNotAvailable(_)
        | ErrorKind::UnsupportedOperation => Error::failed(message)
            .with_advice("Check the keys of [source], and that the server's version supports them."),
        _ => {
            Error::transient(message).with_advice("If this persists, check the state of the cluster's nodes.")
        }
    }
}
