//! Reads go to primary shards, and replicas that differ from them are reported.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::channel;

use parking_lot::Mutex;
use serde_json::{Value, json};
use trueup::index::IndexReader;

use crate::adapter::connect_index;
use crate::nodes::{Cluster, list_primary_nodes, set_replica_count, wait_until_green};
use crate::support::proxy::Request;
use crate::support::{Proxy, Reply, TestEnvironment, create_product, search};

/// Three shards, each with a copy on every node.
fn create_replicated_environment(mut body: Value) -> Arc<TestEnvironment> {
    body["settings"]["number_of_shards"] = 3.into();
    let env = TestEnvironment::with_index(body);
    env.load_documents((0..300).map(create_product));
    set_replica_count(&env.get_index_name(1), 2);
    env
}

/// The sum of a statistic, such as `/get/total`, over the replicas of the environment's index.
fn sum_replica_statistic(env: &TestEnvironment, pointer: &str) -> u64 {
    let statistics = search::get_json(&format!("{}/_stats?level=shards", env.get_index_name(1)));
    let shards = statistics["indices"][env.get_index_name(1)]["shards"].as_object().unwrap().values();
    let replicas = shards
        .flat_map(|copies| copies.as_array().unwrap())
        .filter(|copy| copy["routing"]["primary"] == false);
    replicas.map(|copy| copy.pointer(pointer).unwrap().as_u64().unwrap()).sum()
}

#[test]
fn no_replica_serves_a_scan_a_count_or_a_lookup() {
    let _cluster = Cluster::lock();
    let env = create_replicated_environment(json!({"alias": {"filter": {"range": {"price": {"gte": 0}}}}}));
    env.put_copy("filtered", 1, r#"{"price": -1}"#);
    let (runtime, index) = connect_index(&env);
    assert_eq!(runtime.block_on(index.count_documents()).unwrap(), 300);
    assert_eq!(runtime.block_on(index.locate_copies(&["p1", "p2", "p3", "filtered"])).unwrap().len(), 3);
    assert_eq!(runtime.block_on(index.sample_ids(50)).unwrap().len(), 50);
    assert_eq!(runtime.block_on(index.list_newest_ids(50)).unwrap().len(), 50);
    assert_eq!(runtime.block_on(index.get_shard_summaries()).unwrap().len(), 3);
    assert_eq!(sum_replica_statistic(&env, "/search/query_total"), 0);

    env.execute_sql(r#"update {name} set version = 2, doc = doc || '{"price": 1000}' where id like 'p1_'"#);
    env.run("audit --depth full --partition 0/1").assert_status("drift").assert_field("index_count", 300);
    env.run("repair --depth sample").assert_status("repaired").assert_field("outcomes.repaired", 10);
    assert_eq!(
        ["/get/total", "/search/scroll_total"].map(|pointer| sum_replica_statistic(&env, pointer)),
        [0, 0]
    );
}

#[test]
fn a_primary_that_fails_over_during_a_scan_or_a_lookup_is_followed() {
    let cluster = Cluster::lock();
    let env = create_replicated_environment(json!({}));
    env.put_row("p0", 2, r#"{"name": "new"}"#);
    let triggers =
        [(Request::is_subsequent_page as fn(&Request) -> bool, "full"), (Request::is_get, "sample")];
    for (is_trigger, depth) in triggers {
        let node = list_primary_nodes(&env.get_index_name(1))
            .into_iter()
            .find(|node| *node != 1)
            .expect("node 1 holds every primary");
        let ((reached_sender, reached), (resume, resumed)) = (channel(), channel());
        let resumed = Mutex::new(resumed);
        let _proxy = Proxy::intercept_once(&env, is_trigger, move |_, request| {
            reached_sender.send(()).unwrap();
            resumed.lock().recv().unwrap();
            request.forward()
        });
        let running = env.start(&format!("audit --depth {depth}"));
        reached.recv_timeout(std::time::Duration::from_secs(90)).unwrap();
        cluster.kill_node(node);
        resume.send(()).unwrap();
        running
            .wait()
            .assert_status("drift")
            .assert_findings(&["p0 stale found"])
            .assert_field("index_count", 300);
        assert_eq!(sum_replica_statistic(&env, "/get/total"), 0);
        cluster.restart_node(node);
        wait_until_green(&env.get_index_name(1));
    }
}

#[test]
fn a_primary_that_relocates_between_two_reads_is_followed() {
    let _cluster = Cluster::lock();
    let env = TestEnvironment::with_index(json!({"settings": {"number_of_shards": 1}}));
    env.load_documents((0..50).map(create_product));
    set_replica_count(&env.get_index_name(1), 1);
    let _proxy = Proxy::intercept_once(&env, Request::is_get, |env, request| {
        let excluded_node = format!("node-{}", list_primary_nodes(&env.get_index_name(1))[0]);
        let settings = json!({"index.routing.allocation.exclude._name": excluded_node});
        search::send_json("PUT", &format!("{}/_settings", env.get_index_name(1)), &settings);
        crate::common::wait_until("the primary has moved", || {
            format!("node-{}", list_primary_nodes(&env.get_index_name(1))[0]) != excluded_node
        });
        request.forward()
    });
    env.run("audit --depth sample").assert_status("in_sync").assert_field("hashed", 50);
    assert_eq!(sum_replica_statistic(&env, "/get/total"), 0);
}

#[test]
fn replicas_are_not_reported_while_an_indexer_is_writing() {
    let _cluster = Cluster::lock();
    for refresh_interval in ["1s", "-1"] {
        let env = create_replicated_environment(json!({"settings": {"refresh_interval": refresh_interval}}));
        let (is_stopped, (runtime, index)) = (AtomicBool::new(false), connect_index(&env));
        let results = std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_stopped.load(SeqCst) {
                    let path = format!("{}/_doc/p{}", env.get_index_name(1), fastrand::u32(..300));
                    let (method, body) = if fastrand::u8(..5) == 0 { ("DELETE", "") } else { ("PUT", "{}") };
                    assert!(matches!(
                        search::send_request(method, &path, body.to_owned()).0,
                        200 | 201 | 404
                    ));
                }
            });
            let results = [(); 4].map(|()| runtime.block_on(index.find_diverged_shards()));
            is_stopped.store(true, SeqCst);
            results
        });
        assert_eq!(results.map(Result::unwrap).concat(), Vec::<String>::new());
    }
}

#[test]
fn a_stalled_replica_hides_no_drift_and_is_reported() {
    let cluster = Cluster::lock();
    let settings = if cluster.is_opensearch() { json!({"replication.type": "SEGMENT"}) } else { json!({}) };
    let env = create_replicated_environment(json!({"settings": settings, "mappings": {"dynamic": false}}));
    let _proxy = if cluster.is_opensearch() {
        cluster.put_settings(json!({"indices.replication.max_bytes_per_sec": "1kb"}));
        None
    } else {
        // Elasticsearch replicates before it acknowledges, so the proxy emulates a replica that lost a document.
        let routes = search::get_json(&format!("{}/_search_shards", env.get_index_name(1)));
        let mut copies = routes["shards"][0].as_array().unwrap().iter();
        let node = copies.find(|copy| copy["primary"] == false).unwrap()["node"].as_str().unwrap();
        let preference = format!("_shards%3A0%7C_only_nodes%3A{node}");
        Some(Proxy::intercept_all(&env, move |_, request| match request.path.ends_with(&preference) {
            true => {
                request.forward_and_edit(|reply| reply["aggregations"]["limited"]["doc_count"] = 1.into())
            }
            false => request.forward(),
        }))
    };
    let incompressible = String::from_iter(std::iter::repeat_with(fastrand::alphanumeric).take(200_000));
    let path = format!("{}/_doc/p0?version=1&version_type=external_gte&refresh=true", env.get_index_name(1));
    search::send_json("PUT", &path, &json!({"name": incompressible}));
    let (runtime, index) = connect_index(&env);
    let audit = env.start("audit --depth full");
    let diverged = runtime.block_on(index.find_diverged_shards()).unwrap();
    assert!(
        !diverged.is_empty() && diverged.iter().all(|text| text.contains("differed from the primary")),
        "{diverged:?}"
    );
    audit
        .wait()
        .assert_findings(&["p0 mismatched found"])
        .assert_output_contains("differed from the primary");
}

#[test]
fn the_replica_check_sends_nothing_without_replicas_and_is_quiet_without_the_privilege() {
    let _cluster = Cluster::lock();
    let (env, is_denied) = (TestEnvironment::with_products(3), Arc::new(AtomicBool::new(false)));
    let (requests, denies) = (Arc::new(Mutex::new(Vec::new())), is_denied.clone());
    let recorded = requests.clone();
    let _proxy = Proxy::intercept_all(&env, move |_, request| {
        recorded.lock().push(request.path.clone());
        if denies.load(SeqCst) && request.body_contains("aggs") {
            Reply::error(403, "security_exception")
        } else {
            request.forward()
        }
    });
    let (runtime, index) = connect_index(&env);
    requests.lock().clear();
    assert!(runtime.block_on(index.find_diverged_shards()).unwrap().is_empty());
    assert_eq!(*requests.lock(), Vec::<String>::new());

    set_replica_count(&env.get_index_name(1), 1);
    is_denied.store(true, SeqCst);
    let (runtime, index) = connect_index(&env);
    assert!(runtime.block_on(index.find_diverged_shards()).unwrap().is_empty());
}
