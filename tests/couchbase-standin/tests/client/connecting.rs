use std::sync::Arc;
use std::time::Duration;

use couchbase::authenticator::{CertificateAuthenticator, PasswordAuthenticator};
use couchbase::cluster::Cluster;
use couchbase::error::ErrorKind;
use couchbase::options::cluster_options::{ClusterOptions, TlsOptions};
use couchbase::options::query_options::QueryOptions;
use couchbase_core::address::Address;
use couchbase_core::memdx::auth_mechanism::AuthMechanism;
use couchbase_core::memdx::client::Client;
use couchbase_core::memdx::connection::{ConnectOptions, ConnectionType, TcpConnection};
use couchbase_core::memdx::dispatcher::{Dispatcher, DispatcherOptions};
use couchbase_core::memdx::error::{self as memdx, ServerErrorKind};
use couchbase_core::memdx::op_auth_saslauto::{Credentials, SASLAuthAutoOptions};
use couchbase_core::memdx::op_bootstrap::{BootstrapOptions, OpBootstrap};
use couchbase_core::memdx::ops_core::OpsCore;
use couchbase_core::memdx::request::SelectBucketRequest;
use couchbase_core::memdx::status::Status;
use couchbase_standin::{Options, PASSWORD, StandIn, USERNAME};
use tokio::time::{Instant, timeout};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::support::*;

/// One handshake through the crate's own protocol layer, which reports what `connect` retries.
async fn authenticate(
    server: &StandIn,
    mechanism: AuthMechanism,
    password: &str,
    bucket: &str,
) -> Result<(), ServerErrorKind> {
    let deadline = Instant::now() + MINUTE;
    let port = server.connection_string().rsplit(':').next().unwrap().parse().unwrap();
    let address = Address { host: "127.0.0.1".into(), port };
    let connection =
        TcpConnection::connect(address, ConnectOptions { deadline, tcp_keep_alive_time: MINUTE });
    let (on_read_close_tx, _closed) = tokio::sync::oneshot::channel();
    let dispatch = DispatcherOptions {
        unsolicited_packet_handler: Arc::new(|_| Box::pin(async {})),
        orphan_handler: None,
        on_read_close_tx,
        disable_decompression: false,
        id: "probe".into(),
    };
    let client = Client::new(ConnectionType::Tcp(connection.await.unwrap()), dispatch);
    let credentials = Credentials::UserPass { username: USERNAME.into(), password: password.into() };
    let handshake = BootstrapOptions {
        hello: None,
        get_error_map: None,
        auth: Some(SASLAuthAutoOptions { credentials, enabled_mechs: vec![mechanism] }),
        select_bucket: Some(SelectBucketRequest::new(bucket.into())),
        get_cluster_config: None,
        deadline,
    };
    OpBootstrap::bootstrap(OpsCore {}, &client, handshake).await.map(|_| ()).map_err(|error| {
        match error.kind() {
            memdx::ErrorKind::Server(error) => error.kind().clone(),
            other => panic!("not the server's error: {other:?}"),
        }
    })
}

fn start_server() -> StandIn {
    StandIn::start(Options::default()).unwrap()
}

fn build_tls_options(server: &StandIn) -> TlsOptions {
    TlsOptions::new()
        .add_ca_certificate(CertificateDer::from_pem_slice(server.certificates().ca.as_bytes()).unwrap())
}

fn build_certificate_options(issuer: &StandIn) -> ClusterOptions {
    let pem = issuer.certificates();
    let cert_chain = vec![CertificateDer::from_pem_slice(pem.client_certificate.as_bytes()).unwrap()];
    let private_key = PrivateKeyDer::from_pem_slice(pem.client_key.as_bytes()).unwrap();
    ClusterOptions::new(CertificateAuthenticator { cert_chain, private_key }.into())
}

async fn assert_serves_over_tls(server: &StandIn, options: ClusterOptions) {
    let cas = server.default_collection().put("a", "{}");
    let cluster =
        connect(&server.tls_connection_string(), options.tls_options(build_tls_options(server))).await;
    assert_eq!(cluster.bucket("default").default_collection().get("a", None).await.unwrap().cas(), cas);
    assert_eq!(query(&cluster, "SELECT RAW COUNT(*) FROM `default`", QueryOptions::new()).await.rows, [1]);
}

#[tokio::test]
async fn every_mechanism_accepts_only_the_correct_password() {
    let server = start_server();
    for mechanism in [AuthMechanism::ScramSha512, AuthMechanism::Plain] {
        assert_eq!(authenticate(&server, mechanism.clone(), PASSWORD, "default").await, Ok(()));
        let result = authenticate(&server, mechanism, "wrong", "default").await;
        assert_eq!(result, Err(ServerErrorKind::UnknownStatus { status: Status::AuthError }));
    }
}

#[tokio::test]
async fn a_wrong_password_keeps_connect_waiting() {
    let server = start_server();
    let options = ClusterOptions::new(PasswordAuthenticator::new(USERNAME, "wrong").into());
    let connected = tokio::select! {
        _ = Cluster::connect(server.connection_string(), options) => true,
        () = wait_until(|| server.counters().auth_failures >= 2) => false,
    };
    assert!(!connected);
}

#[tokio::test]
async fn a_query_with_a_wrong_password_is_rejected() {
    let fixture = Fixture::new().await;
    fixture.cluster.set_authenticator(PasswordAuthenticator::new(USERNAME, "wrong").into()).await.unwrap();
    assert_eq!(fixture.get_query_error(COUNT).await, ErrorKind::AuthenticationFailure);
}

#[tokio::test]
async fn a_wrong_bucket_is_rejected() {
    let result = authenticate(&start_server(), AuthMechanism::ScramSha512, PASSWORD, "nope").await;
    assert_eq!(result, Err(ServerErrorKind::UnknownBucketName));
}

#[tokio::test]
async fn a_query_reports_a_wrong_bucket_scope_or_collection() {
    let fixture = Fixture::new().await;
    for (keyspace, expected, message) in [
        ("nope.sales.orders", ErrorKind::CollectionNotFound, "No bucket named nope"),
        ("shop.nope.orders", ErrorKind::ScopeNotFound, "default:shop.nope"),
        ("shop.sales.nope", ErrorKind::CollectionNotFound, "default:shop.sales.nope"),
    ] {
        let error = fixture
            .query(&format!("SELECT RAW COUNT(*) FROM {keyspace}"), QueryOptions::new())
            .await
            .end
            .unwrap_err();
        assert_eq!(*error.kind(), expected, "{error}");
        assert!(error.to_string().contains(message), "{error}");
    }
}

#[tokio::test]
async fn a_get_from_an_unknown_collection_is_retried_until_it_exists() {
    let fixture = Fixture::new().await;
    for (scope, collection) in [("sales", "later"), ("later", "orders")] {
        let client = fixture.cluster.bucket("shop").scope(scope).collection(collection);
        let mut get = Box::pin(client.get("a", None));
        let early = timeout(Duration::from_millis(300), &mut get).await;
        assert!(early.is_err(), "{early:?}");
        let cas = fixture.server.collection("shop", scope, collection).put("a", "{}");
        assert_eq!(timeout(MINUTE, get).await.unwrap().unwrap().cas(), cas);
    }
}

#[tokio::test]
async fn collections_have_separate_keys_for_any_collection_id_length() {
    let fixture = Fixture::new().await;
    for n in 0..200 {
        fixture.server.collection("shop", "sales", &format!("c{n}")).put("a", n.to_string());
    }
    for n in [0, 199] {
        let client = fixture.cluster.bucket("shop").scope("sales").collection(format!("c{n}"));
        assert_eq!(client.get("a", None).await.unwrap().content_as::<u32>().unwrap(), n);
    }
}

#[tokio::test]
async fn tls_accepts_a_password() {
    assert_serves_over_tls(&start_server(), build_password_options()).await;
}

#[tokio::test]
async fn tls_accepts_a_client_certificate() {
    let server = start_server();
    assert_serves_over_tls(&server, build_certificate_options(&server)).await;
}

#[tokio::test]
async fn a_client_certificate_from_another_authority_does_not_connect() {
    let server = start_server();
    let options = build_certificate_options(&start_server()).tls_options(build_tls_options(&server));
    let connecting = Cluster::connect(server.tls_connection_string(), options);
    assert!(!matches!(timeout(Duration::from_millis(700), connecting).await, Ok(Ok(_))));
}
