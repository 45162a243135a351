//! `rebuild` on a cluster with replicas.

use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::common::wait_until;
use crate::nodes::{Cluster, list_primary_nodes, set_replica_count, wait_until_green};
use crate::support::proxy::Request;
use crate::support::{Proxy, TestEnvironment, create_product, search};

fn get_aliased_index(env: &TestEnvironment) -> String {
    search::get_json(&format!("_alias/{}", env.name)).as_object().unwrap().keys().cloned().collect()
}

#[test]
fn the_alias_stays_until_the_new_index_has_the_replicas_of_the_old() {
    let cluster = Cluster::lock();
    let env = TestEnvironment::with_products(50);
    set_replica_count(&env.get_index_name(1), 1);
    let throttle_key = "cluster.routing.allocation.node_concurrent_recoveries";
    cluster.put_settings(json!({throttle_key: 0}));

    let running = env.start("rebuild");
    wait_until("the new index is configured with replicas", || {
        let indices = search::get_json(&format!("{}-2*/_settings", env.name));
        indices
            .as_object()
            .unwrap()
            .values()
            .any(|index| index["settings"]["index"]["number_of_replicas"] == "1")
    });
    std::thread::sleep(Duration::from_secs(10));
    let aliased_while_throttled = get_aliased_index(&env);
    cluster.put_settings(json!({throttle_key: null}));
    let output = running.wait().assert_status("in_sync");
    assert_eq!(aliased_while_throttled, env.get_index_name(1));
    assert_eq!(output.get_field("rebuild.new_index"), &get_aliased_index(&env));
    assert_eq!(search::get_json(&format!("_cluster/health/{}", env.name))["status"], "green");
}

#[test]
fn a_node_that_dies_during_the_load_ends_the_rebuild_promptly() {
    let cluster = Cluster::lock();
    let env = TestEnvironment::with_index(json!({"settings": {"number_of_shards": 6}}));
    env.load_documents((0..500).map(create_product));
    set_replica_count(&env.get_index_name(1), 1);
    // The lease must outlive the node.
    env.run("repair").assert_status("in_sync");
    wait_until_green("trueup-state");

    let ((arrive, arrived), (release, released)) = (channel(), channel());
    let released = std::sync::Mutex::new(released);
    let _proxy = Proxy::intercept_once(&env, Request::is_bulk, move |_, request| {
        arrive.send(()).ok()?;
        released.lock().unwrap().recv().ok().and_then(|()| request.forward())
    });
    let running = env.start("rebuild --timeout 150s");
    arrived.recv_timeout(Duration::from_secs(90)).unwrap();
    let new_indices = format!("{}-2*", env.name);
    cluster.kill_node(list_primary_nodes(&new_indices).into_iter().find(|node| *node != 1).unwrap());
    let killed_at = Instant::now();
    release.send(()).unwrap();

    running.wait().assert_status("incomplete").assert_output_contains("has lost a primary shard");
    assert!(killed_at.elapsed() < Duration::from_secs(90));
    assert_eq!(get_aliased_index(&env), env.get_index_name(1));
    wait_until("the new index is deleted", || search::get_json(&new_indices) == json!({}));
}
