//! Settings of the whole cluster, or of one node.

use serde_json::json;
use trueup::index::IndexReader;

use crate::adapter::connect_index;
use crate::nodes::{Cluster, get_node_url, set_replica_count};
use crate::support::{TestEnvironment, create_product, search};

/// Adds a stale, a missing and an orphaned document, which each need a different write.
fn add_drift(env: &TestEnvironment) {
    env.set_job_keys("repair.orphans = 'delete'").put_row("p0", 2, create_product(1).1);
    env.put_row("p20", 1, create_product(20).1);
    env.put_copy("p21", 1, create_product(21).1);
}

#[test]
fn a_node_that_forbids_an_explicit_index_serves_repair_and_rebuild() {
    let _cluster = Cluster::lock();
    let env = TestEnvironment::with_products(20);
    set_replica_count(&env.get_index_name(1), 1);
    add_drift(&env);
    env.set_job_keys(&format!("index.url = '{}'", get_node_url(3)))
        .run_without_report("check", "--repair")
        .assert_exit_code(0);
    env.run("repair").assert_status("repaired").assert_field("outcomes.repaired", 3);
    env.run("rebuild").assert_exit_code(0).assert_field("rebuild.swapped", true);
}

#[test]
fn zone_awareness_allows_repair_and_rebuild() {
    let cluster = Cluster::lock();
    let env = TestEnvironment::with_products(20);
    set_replica_count(&env.get_index_name(1), 2);
    add_drift(&env);
    search::send_request("DELETE", "trueup-state", String::new());
    cluster.put_settings(json!({
        "cluster.routing.allocation.awareness.attributes": "zone",
        "cluster.routing.allocation.awareness.force.zone.values": "zone-1,zone-2,zone-3",
    }));
    if cluster.is_opensearch() {
        cluster.put_settings(json!({"cluster.routing.allocation.awareness.balance": true}));
    }
    env.run("repair").assert_status("repaired").assert_field("outcomes.repaired", 3);
    env.run("rebuild").assert_exit_code(0).assert_field("rebuild.swapped", true);
}

#[test]
fn a_slow_default_refresh_hides_no_write_on_any_primary() {
    let cluster = Cluster::lock();
    let mut settings = json!({"number_of_shards": 3});
    // Only OpenSearch has a default for the cluster.
    if cluster.is_opensearch() {
        cluster.put_settings(json!({"cluster.default.index.refresh_interval": "10m"}));
    } else {
        settings["refresh_interval"] = "10m".into();
    }
    let env = TestEnvironment::with_index(json!({"settings": settings}));
    env.load_documents((0..20).map(create_product));
    set_replica_count(&env.get_index_name(1), 1);
    for n in 20..30 {
        search::send_json("PUT", &format!("{}/_doc/p{n}", env.get_index_name(1)), &create_product(n).1);
    }
    env.run("audit --depth full").assert_status("drift").assert_field("drift.orphaned", 10);
    assert_eq!(connect_index(&env).1.refresh_interval().map(|interval| interval.as_secs()), Some(600));
}
