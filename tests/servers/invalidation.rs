//! The invalidation of the gate and the cache after a repair's writes, and the stream's events.

use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::json;

use crate::support::proxy::Request;
use crate::support::relay::Relay;
use crate::support::{Proxy, TestEnvironment, create_product, get_server_url};

/// The keys of `p1`, including those of its old seller and its new seller.
const STALE_KEYS: [&str; 4] = ["fp:p1", "doc:p1", "seller:s1", "seller:moved"];

fn create_environment_with_stale_document(url: &str) -> Arc<TestEnvironment> {
    let env = TestEnvironment::with_products(3);
    env.with_gate(url).with_cache(url).put_row("p1", 2, json!({"seller": "moved"}));
    env.put_keys(&STALE_KEYS);
    env
}

#[test]
fn only_the_keys_of_the_old_and_new_copy_are_deleted_after_the_write() {
    let env = create_environment_with_stale_document(&get_server_url("TRUEUP_TEST_REDIS"));
    env.set_job_keys("repair.orphans = 'delete'").put_copy("ghost", 1, json!({"seller": "gone"}));
    let other_keys = ["fp:ghost", "seller:gone", "fp:p2", "doc:p2", "seller:s2"];
    env.put_keys(&other_keys);
    env.run("audit").assert_status("drift").assert_field("invalidation", json!(null));

    let keys_at_write = Arc::new(Mutex::new(Vec::new()));
    let recorded_keys = keys_at_write.clone();
    let _proxy = Proxy::intercept_once(&env, Request::is_bulk, move |env, request| {
        *recorded_keys.lock().unwrap() = env.list_existing_keys(&STALE_KEYS);
        request.forward()
    });
    let counts = json!({"gate_keys": 2, "cache_keys": 5, "events": 2, "pending": 0, "error": null});
    env.run("repair").assert_status("repaired").assert_field("invalidation", counts);
    assert_eq!(*keys_at_write.lock().unwrap(), STALE_KEYS);
    assert_eq!(
        env.list_existing_keys(&[&STALE_KEYS[..], &other_keys].concat()),
        ["fp:p2", "doc:p2", "seller:s2"]
    );

    env.put_copy("p1", 2, "{}");
    env.run("repair").assert_status("repaired");
    let (ids, keys): (Vec<_>, std::collections::BTreeSet<_>) = env.list_events().into_iter().unzip();
    assert_eq!((ids, keys.len()), (["ghost", "p1", "p1"].map(String::from).to_vec(), 3));
}

#[test]
fn an_outage_leaves_the_deletions_pending_until_a_run_reaches_redis() {
    let relay = Relay::start();
    let env = create_environment_with_stale_document(&relay.url);
    relay.set_available(false);
    env.run("repair")
        .assert_status("repaired")
        .assert_field("invalidation.pending", 1)
        .assert_output_contains("The next run retries");
    env.run("repair").assert_status("in_sync").assert_field("invalidation.pending", 1);
    assert_eq!((env.list_existing_keys(&STALE_KEYS), env.list_events()), (STALE_KEYS.to_vec(), Vec::new()));

    relay.set_available(true);
    env.run("repair")
        .assert_status("in_sync")
        .assert_field("replayed", 1)
        .assert_field("invalidation.pending", 0);
    env.run("repair").assert_status("in_sync").assert_field("replayed", 0);
    assert_eq!((env.list_existing_keys(&STALE_KEYS).len(), env.list_events().len()), (0, 1));
}

#[test]
fn the_run_after_a_crash_deletes_the_keys_of_the_replaced_copy() {
    let env = create_environment_with_stale_document(&get_server_url("TRUEUP_TEST_REDIS"));
    let ((applied_sender, applied_receiver), (_reply_sender, reply_receiver)) = (channel(), channel::<()>());
    let reply_receiver = Mutex::new(reply_receiver);
    let _proxy = Proxy::intercept_once(&env, Request::is_bulk, move |_, request| {
        let reply = request.forward();
        applied_sender.send(()).ok().and(reply_receiver.lock().unwrap().recv().ok()).and(reply)
    });
    let process = env.set_job_keys("repair.lease = '2s'").start("repair");
    applied_receiver.recv_timeout(Duration::from_secs(90)).unwrap();
    process.send_signal("KILL");
    process.wait();
    assert_eq!(env.list_existing_keys(&STALE_KEYS), STALE_KEYS);
    env.run("repair").assert_status("in_sync").assert_field("invalidation.cache_keys", 3);
    assert_eq!((env.list_existing_keys(&STALE_KEYS).len(), env.list_events().len()), (0, 1));
}

#[test]
fn deletions_are_limited_by_cache_rate() {
    let env = TestEnvironment::with_products(1);
    env.with_cache(&get_server_url("TRUEUP_TEST_REDIS"))
        .set_job_keys("cache = {keys = ['{name}:doc:{id}'], rate = 5}");
    (1..=10).map(create_product).for_each(|(id, body)| env.put_row(&id, 1, body));
    let output = env.run("repair").assert_status("repaired").assert_field("invalidation.cache_keys", 10);
    assert!(output.get_field("timings.repair").as_f64().unwrap() >= 1.8, "{}", output.format_output());
}

#[test]
fn a_wrong_password_is_a_job_error() {
    let env = create_environment_with_stale_document(&get_server_url("TRUEUP_TEST_REDIS"));
    let output = env.set_job_keys("gate = {username = 'nobody', password = 'hunter2'}").run("repair");
    let output = output.assert_usage_error(&["gate.url", "refused the credentials"]);
    assert!(!output.format_output().contains("hunter2") && env.get_copy("p1") == create_product(1).1);
}
