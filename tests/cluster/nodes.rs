//! Controls the cluster's nodes, which are numbered 1 to 3. The tests' own requests go to node 1.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::process::Command;

use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value, json};

use crate::common::wait_until;
use crate::support::{get_server_url, search};

static CLUSTER_LOCK: Mutex<()> = Mutex::new(());

/// Exclusive use of the cluster. Dropping it restarts killed nodes and resets the cluster's settings.
pub struct Cluster {
    killed_nodes: RefCell<BTreeSet<usize>>,
    setting_keys: RefCell<BTreeSet<String>>,
    _guard: MutexGuard<'static, ()>,
}

impl Cluster {
    /// Call this before creating a `TestEnvironment`, so that the environment is dropped first.
    pub fn lock() -> Self {
        Self {
            killed_nodes: RefCell::default(),
            setting_keys: RefCell::default(),
            _guard: CLUSTER_LOCK.lock(),
        }
    }

    pub fn is_opensearch(&self) -> bool {
        search::get_json("_cluster/health")["cluster_name"].as_str().unwrap().ends_with("opensearch")
    }

    /// Sends SIGKILL to node 2 or 3.
    pub fn kill_node(&self, node: usize) {
        assert_ne!(node, 1, "the tests' own requests go to node 1");
        self.killed_nodes.borrow_mut().insert(node);
        control_server("kill", &get_node_url(node));
    }

    /// Returns once the node has joined the cluster again.
    pub fn restart_node(&self, node: usize) {
        control_server("restart", &get_node_url(node));
        self.killed_nodes.borrow_mut().remove(&node);
    }

    /// `settings` has flat keys.
    pub fn put_settings(&self, settings: Value) {
        self.setting_keys.borrow_mut().extend(settings.as_object().unwrap().keys().cloned());
        search::send_json("PUT", "_cluster/settings", &json!({"persistent": settings}));
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let defaults = Value::from_iter(self.setting_keys.take().into_iter().map(|key| (key, Value::Null)));
        search::send_request("PUT", "_cluster/settings", json!({"persistent": defaults}).to_string());
        self.killed_nodes.take().into_iter().for_each(|node| self.restart_node(node));
    }
}

/// `action` is `kill` or `restart`.
pub fn control_server(action: &str, url: &str) {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/servers");
    assert!(Command::new(script).args([action, url]).status().unwrap().success(), "cannot {action} {url}");
}

pub fn get_node_url(node: usize) -> String {
    match node {
        1 => search::get_url(),
        _ => get_server_url("TRUEUP_TEST_INDEX_NODES").split(' ').nth(node - 2).unwrap().to_owned(),
    }
}

/// Returns once every replica has started. A `TestEnvironment` creates its indices without replicas.
pub fn set_replica_count(index: &str, replica_count: u32) {
    search::send_json("PUT", &format!("{index}/_settings"), &json!({"number_of_replicas": replica_count}));
    wait_until_green(index);
}

pub fn wait_until_green(index: &str) {
    wait_until("the index is green", || {
        let path = format!(
            "_cluster/health/{index}?wait_for_status=green&wait_for_no_relocating_shards=true&timeout=1s"
        );
        search::get_json(&path)["timed_out"] == false
    });
}

/// The node of each primary shard of `index`, by shard number.
pub fn list_primary_nodes(index: &str) -> Vec<usize> {
    let reply = search::get_json(&format!("{index}/_search_shards"));
    let get_node = |copies: &Value| {
        let primary = copies.as_array().unwrap().iter().find(|copy| copy["primary"] == true).unwrap();
        let name = reply["nodes"][primary["node"].as_str().unwrap()]["name"].as_str().unwrap();
        name.strip_prefix("node-").unwrap().parse().unwrap()
    };
    reply["shards"].as_array().unwrap().iter().map(get_node).collect()
}
