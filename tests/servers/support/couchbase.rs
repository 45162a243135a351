//! One test's Couchbase collection, filled through the official client.
//!
//! The collection is in the stand-in, or in a real cluster if `TRUEUP_TEST_COUCHBASE` holds a connection string.
//! `tests/couchbase-server/compose.yaml` starts one.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use couchbase::authenticator::PasswordAuthenticator;
use couchbase::cluster::Cluster;
use couchbase::collection::Collection;
use couchbase::options::cluster_options::ClusterOptions;
use couchbase::options::kv_options::UpsertOptions;
use couchbase::options::query_options::QueryOptions;
use couchbase_standin::{Options, PASSWORD, StandIn, USERNAME};
use futures::stream::{self, StreamExt, TryStreamExt};
use serde_json::{Value, json};
use tokio::runtime::{Builder, Runtime};

use super::TestEnvironment;

const JSON_FLAGS: u32 = 2 << 24;
const TIMEOUT: Duration = Duration::from_secs(120);

pub struct CouchbaseFixture {
    pub client: Collection,
    cluster: Cluster,
    keyspace: String,
    stand_in: Option<(StandIn, couchbase_standin::Collection)>,
    runtime: Runtime,
}

impl CouchbaseFixture {
    /// Points the job of `env` at a new collection, with an index that covers `fields`.
    pub fn new(env: &TestEnvironment, fields: &[&str]) -> Self {
        let fixture = Self::without_index(env, std::env::var("TRUEUP_TEST_COUCHBASE").ok());
        fixture.create_covering_index(fields);
        fixture
    }

    /// For a test that needs faults or counters, which only the stand-in has.
    pub fn with_stand_in(env: &TestEnvironment) -> Self {
        let fixture = Self::without_index(env, None);
        fixture.create_covering_index(&[]);
        fixture
    }

    fn without_index(env: &TestEnvironment, cluster_url: Option<String>) -> Self {
        let get_setting = |name: &str, default: &str| {
            let value = cluster_url
                .as_ref()
                .and_then(|_| std::env::var(format!("TRUEUP_TEST_COUCHBASE_{name}")).ok());
            value.unwrap_or_else(|| default.to_owned())
        };
        let (user, password, bucket) = (
            get_setting("USERNAME", USERNAME),
            get_setting("PASSWORD", PASSWORD),
            get_setting("BUCKET", "shop"),
        );
        let server = cluster_url
            .is_none()
            .then(|| StandIn::start(Options { bucket: bucket.clone(), ..Options::default() }).unwrap());
        let url = cluster_url.or(server.as_ref().map(StandIn::connection_string)).unwrap();

        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let (cluster, client) = runtime.block_on(async {
            let options = ClusterOptions::new(PasswordAuthenticator::new(&user, &password).into());
            let cluster =
                tokio::time::timeout(TIMEOUT, Cluster::connect(&url, options)).await.unwrap().unwrap();
            let client = cluster.bucket(&bucket).scope("_default").collection(&env.name);
            (cluster, client)
        });
        let keyspace = format!("`{bucket}`.`_default`.`{}`", env.name);
        let mut fixture = Self { client, cluster, keyspace, stand_in: None, runtime };
        fixture.execute(&format!("CREATE COLLECTION {}", fixture.keyspace));
        fixture.stand_in = server.map(|server| {
            let stored = server.collection(&bucket, "_default", &env.name);
            (server, stored)
        });
        let [url, user, password] = [url, user, password].map(toml::Value::from);
        env.remove_job_key("source").set_job_keys(&format!(
            "source = {{kind = 'couchbase', url = {url}, username = {user}, password = {password}, bucket = '{bucket}', collection = '{{name}}'}}"
        ));
        fixture
    }

    fn create_covering_index(&self, fields: &[&str]) {
        // A real cluster builds one index at a time.
        static INDEX_BUILD_LOCK: Mutex<()> = Mutex::new(());
        let _guard = INDEX_BUILD_LOCK.lock();
        let fields = String::from_iter(fields.iter().map(|field| format!(", `{field}`")));
        let keys = format!("META().id, META().cas, META().expiration{fields}");
        self.execute(&format!("CREATE INDEX ix_trueup IF NOT EXISTS ON {} ({keys})", self.keyspace));
    }

    /// Retries on a real cluster, whose services discover a new collection at different times.
    pub fn execute(&self, statement: &str) {
        let started = Instant::now();
        while let Err(error) = self.try_execute(statement) {
            assert!(self.stand_in.is_none() && started.elapsed() < TIMEOUT, "{statement}: {error}");
            std::thread::sleep(Duration::from_millis(250));
        }
    }

    fn try_execute(&self, statement: &str) -> couchbase::error::Result<Vec<Value>> {
        self.block_on(async {
            self.cluster.query(statement, QueryOptions::new()).await?.rows().try_collect().await
        })
    }

    pub fn block_on<T>(&self, call: impl Future<Output = T>) -> T {
        self.runtime.block_on(async { tokio::time::timeout(TIMEOUT, call).await.unwrap() })
    }

    /// Stores these exact bytes, and returns the new CAS.
    pub fn put_document(&self, key: &str, body: impl AsRef<[u8]>) -> u64 {
        self.put_documents([(key, body)])[0]
    }

    pub fn put_documents(
        &self,
        documents: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<[u8]>)>,
    ) -> Vec<u64> {
        let put = stream::iter(documents).map(async |(key, body)| {
            self.client.upsert_raw(key, body.as_ref(), JSON_FLAGS, None).await.unwrap().cas()
        });
        self.block_on(put.buffered(64).collect())
    }

    /// Stores a document, and returns its CAS after it has expired. The document is not read.
    pub fn put_expired_document(&self, key: &str, body: &Value) -> u64 {
        let expiry = UpsertOptions::new().expiry(Duration::from_secs(1));
        let cas = self.block_on(self.client.upsert(key, body, expiry)).unwrap().cas();
        match &self.stand_in {
            Some((_, stored)) => stored.expire(key),
            None => std::thread::sleep(Duration::from_secs(3)),
        }
        cas
    }

    pub fn delete_document(&self, key: &str) {
        self.block_on(self.client.remove(key, None)).unwrap();
    }

    pub fn server(&self) -> &StandIn {
        &self.stand_in.as_ref().expect("this test needs the stand-in").0
    }

    /// The stand-in's handle for the collection, which bypasses the client.
    pub fn stored_collection(&self) -> &couchbase_standin::Collection {
        &self.stand_in.as_ref().expect("this test needs the stand-in").1
    }

    /// Writes each document to Couchbase, and its copy to the index as the connector would.
    pub fn load_documents(
        &self,
        env: &TestEnvironment,
        documents: impl IntoIterator<Item = (String, Value)>,
    ) {
        let documents = Vec::from_iter(documents);
        let stamps = self.put_documents(documents.iter().map(|(key, body)| (key, body.to_string())));
        let build_copy = |((key, body), cas): ((String, Value), u64)| {
            let copy = build_connector_copy(&key, &body, cas);
            (key, copy.to_string())
        };
        env.index_documents(1, documents.into_iter().zip(stamps).map(build_copy));
    }
}

impl Drop for CouchbaseFixture {
    fn drop(&mut self) {
        let _ = self.try_execute(&format!("DROP COLLECTION {}", self.keyspace));
    }
}

/// An environment with a connector index, with products `p0` to `p{count - 1}` on both sides.
pub fn create_connector_environment(
    count: u32,
    create_fixture: impl FnOnce(&TestEnvironment) -> CouchbaseFixture,
) -> (Arc<TestEnvironment>, CouchbaseFixture) {
    let env = TestEnvironment::new();
    let fixture = create_fixture(&env);
    env.set_job_keys(
        "index = {versioning = 'internal', version = 'meta.cas'}
         document.envelope = 'couchbase-connector'
         repair.orphans = 'delete'",
    );
    if count > 0 {
        fixture.load_documents(&env, (0..count).map(super::create_product));
    }
    (env, fixture)
}

/// The copy that the connector writes with its default configuration.
pub fn build_connector_copy(key: &str, document: &Value, cas: u64) -> Value {
    let meta = json!({
        "rev": format!("1-{cas:016x}0000000002000000"), "flags": JSON_FLAGS, "expiration": 0, "id": key, "vbucket": 1,
        "vbuuid": 227_813_271_580_438_u64, "seqno": 1, "revSeqno": 1, "cas": cas, "lockTime": 0,
    });
    json!({"meta": meta, "doc": document})
}
