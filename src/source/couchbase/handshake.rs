//! A single handshake with a data node, through the client's protocol layer.
//!
//! The client's `connect` retries forever without reporting errors, even for a wrong password. This handshake
//! makes one attempt, and reports which setting the server rejected.

use std::sync::Arc;
use std::time::Duration;

use couchbase::authenticator::Authenticator;
use couchbase_core::address::Address;
use couchbase_core::cbconfig::TerseConfig;
use couchbase_core::memdx::auth_mechanism::AuthMechanism;
use couchbase_core::memdx::client::Client;
use couchbase_core::memdx::connection::{ConnectOptions, ConnectionType, TcpConnection, TlsConnection};
use couchbase_core::memdx::dispatcher::{Dispatcher, DispatcherOptions};
use couchbase_core::memdx::error::{self as memdx, ErrorKind, ServerErrorKind};
use couchbase_core::memdx::hello_feature::HelloFeature;
use couchbase_core::memdx::op_auth_saslauto::{Credentials as SaslCredentials, SASLAuthAutoOptions};
use couchbase_core::memdx::op_bootstrap::{BootstrapOptions, OpBootstrap};
use couchbase_core::memdx::ops_core::OpsCore;
use couchbase_core::memdx::ops_util::OpsUtil;
use couchbase_core::memdx::request::{
    GetClusterConfigRequest, GetCollectionIdRequest, HelloRequest, SelectBucketRequest,
};
use couchbase_core::memdx::status::Status;
use futures::stream::{FuturesUnordered, StreamExt};
use tokio::time::{Instant, timeout_at};

use super::address::SeedNodes;
use super::config::CouchbaseConfig;
use super::credentials::Credentials;
use crate::error::{Error, Result, get_root_cause};
use crate::net::tls;

/// What the cluster reports about the bucket and the collection.
#[derive(Clone, Debug, Default)]
pub struct BucketInfo {
    pub bucket_uuid: Option<String>,
    pub collection_id: Option<u32>,
    pub vbucket_count: Option<usize>,
}

struct Handshake<'a> {
    config: &'a CouchbaseConfig,
    credentials: &'a Credentials,
    deadline: Instant,
}

/// Succeeds if any seed node accepts the handshake. Otherwise a job error, such as a wrong password, takes
/// precedence over an unreachable node.
pub async fn perform_handshake(
    config: &CouchbaseConfig,
    seeds: &SeedNodes,
    credentials: &Credentials,
    timeout: Duration,
) -> Result<BucketInfo> {
    let handshake = &Handshake { config, credentials, deadline: Instant::now() + timeout };
    let mut attempts = FuturesUnordered::from_iter(seeds.nodes.iter().map(|node| async move {
        let node = Address { host: node.host.clone(), port: node.port };
        match timeout_at(handshake.deadline, handshake.query_node(&node)).await {
            Ok(result) => result.map_err(|error| handshake.convert_error(&node, &error)),
            Err(_) => Err(handshake.build_timeout_error(&node)),
        }
    }));
    let mut reported_error = None;
    while let Some(result) = attempts.next().await {
        match result {
            Ok(bucket_info) => return Ok(bucket_info),
            Err(error) => reported_error = reported_error.filter(Error::is_job).or(Some(error)),
        }
    }
    Err(reported_error.unwrap_or_else(|| {
        Error::job("source.url", "the DNS SRV record of this host lists no nodes")
            .with_advice("List the nodes in source.url instead.")
    }))
}

impl Handshake<'_> {
    async fn query_node(&self, node: &Address) -> Result<BucketInfo, memdx::Error> {
        let client = self.connect_to_node(node.clone()).await?;
        let features = vec![HelloFeature::Xerror, HelloFeature::SelectBucket, HelloFeature::Collections];
        let steps = BootstrapOptions {
            hello: Some(HelloRequest::new(b"trueup".to_vec(), features)),
            get_error_map: None,
            auth: self.build_sasl_options(),
            select_bucket: Some(SelectBucketRequest::new(self.config.bucket.clone())),
            get_cluster_config: Some(GetClusterConfigRequest::new()),
            deadline: self.deadline,
        };
        let response = OpBootstrap::bootstrap(OpsCore {}, &client, steps).await?.cluster_config;
        let cluster_config =
            response.and_then(|response| serde_json::from_slice::<TerseConfig>(&response.config).ok());
        let (bucket_uuid, server_map) =
            cluster_config.map(|config| (config.uuid, config.vbucket_server_map)).unwrap_or_default();

        let collection_id = if self.config.is_default_collection() {
            0
        } else {
            let request = GetCollectionIdRequest::new(&self.config.scope, &self.config.collection);
            OpsUtil {}.get_collection_id(&client, request).await?.recv().await?.collection_id
        };
        let vbucket_count = server_map.map(|map| map.vbucket_map.len());
        Ok(BucketInfo { bucket_uuid, collection_id: Some(collection_id), vbucket_count })
    }

    async fn connect_to_node(&self, node: Address) -> Result<Client, memdx::Error> {
        let options =
            ConnectOptions { deadline: self.deadline, tcp_keep_alive_time: Duration::from_secs(60) };
        let connection = match self.credentials.tls.clone() {
            Some(tls) => ConnectionType::Tls(TlsConnection::connect(node, tls, options).await?),
            None => ConnectionType::Tcp(TcpConnection::connect(node, options).await?),
        };
        let dispatch = DispatcherOptions {
            unsolicited_packet_handler: Arc::new(|_| Box::pin(async {})),
            orphan_handler: None,
            on_read_close_tx: tokio::sync::oneshot::channel().0,
            disable_decompression: false,
            id: "handshake".into(),
        };
        Ok(Client::new(connection, dispatch))
    }

    /// Like the client, this sends the plaintext password only over TLS.
    fn build_sasl_options(&self) -> Option<SASLAuthAutoOptions> {
        let Authenticator::PasswordAuthenticator(user) = &self.credentials.authenticator else { return None };
        let (username, password) = (user.username.clone(), user.password.clone());
        let enabled_mechs = match self.credentials.tls {
            Some(_) => vec![AuthMechanism::Plain],
            None => vec![AuthMechanism::ScramSha512, AuthMechanism::ScramSha256, AuthMechanism::ScramSha1],
        };
        Some(SASLAuthAutoOptions {
            credentials: SaslCredentials::UserPass { username, password },
            enabled_mechs,
        })
    }

    fn convert_error(&self, node: &Address, error: &memdx::Error) -> Error {
        let CouchbaseConfig { bucket, scope, collection, .. } = self.config;
        let server_error = match error.kind() {
            ErrorKind::Server(server_error) => server_error,
            ErrorKind::Resource(resource_error) => resource_error.cause(),
            _ => return self.convert_connection_error(node, error),
        };
        let status = server_error.status();
        match server_error.kind() {
            _ if status == Status::AuthError => {
                Error::job("source.password", "Couchbase rejected the username or the password")
                    .with_advice("Check source.username and source.password.")
            }
            ServerErrorKind::UnknownBucketName => Error::job(
                "source.bucket",
                format!("Couchbase has no bucket `{bucket}` that this user may read"),
            )
            .with_advice("Check the bucket name and the user's roles."),
            ServerErrorKind::UnknownScopeName => {
                Error::job("source.scope", format!("the bucket `{bucket}` has no scope `{scope}`"))
                    .with_advice("Check the name, which is case-sensitive.")
            }
            ServerErrorKind::UnknownCollectionName => Error::job(
                "source.collection",
                format!("the scope `{bucket}.{scope}` has no collection `{collection}`"),
            )
            .with_advice("Check the name, which is case-sensitive."),
            _ => Error::transient(format!("the handshake with Couchbase at {node} failed: {status}"))
                .with_advice("If this persists, check the state of that node and of the bucket."),
        }
    }

    fn convert_connection_error(&self, node: &Address, error: &memdx::Error) -> Error {
        let server = format!("Couchbase at {node}");
        if let Some(tls_error) = tls::convert_handshake_error("source", &server, error) {
            return tls_error;
        }
        let was_closed = matches!(error.kind(), ErrorKind::Cancelled(_) | ErrorKind::Dispatch { .. });
        if Instant::now() >= self.deadline {
            self.build_timeout_error(node)
        } else if was_closed && self.config.cert_file.is_some() {
            // TLS 1.3 rejects a client certificate only after the TLS handshake, so the alert may be lost.
            let cause = format!("{server} closed the connection after it received this client certificate");
            Error::job("source.cert_file", cause)
                .with_advice("Check that the cluster trusts the certificate's CA.")
        } else {
            Error::transient(format!("cannot reach {server}: {}", get_root_cause(error)))
                .with_advice("Check that the server is running at the address in the job.")
        }
    }

    fn build_timeout_error(&self, node: &Address) -> Error {
        let port = if self.credentials.tls.is_some() { 11207 } else { 11210 };
        Error::failed(format!("the handshake with Couchbase at {node} timed out"))
            .with_advice(format!("Check source.url: the data service usually listens on port {port}."))
    }
}
