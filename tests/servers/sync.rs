//! `sync`, and the gate.

use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};

use crate::common::wait_until;
use crate::support::keys::run_redis_command;
use crate::support::proxy::Request;
use crate::support::relay::Relay;
use crate::support::{Proxy, Reply, TestEnvironment, create_product, get_server_url, search};

fn create_gated_env(count: u32) -> Arc<TestEnvironment> {
    let env = TestEnvironment::with_products(count);
    env.with_gate(&get_server_url("TRUEUP_TEST_REDIS"))
        .set_job_keys("document.fields = ['name', 'price', 'seller']");
    env
}

fn is_lookup(request: &Request) -> bool {
    request.path.contains("_mget") && !request.path.contains("trueup-state")
}

fn create_priced_product(price: u32) -> Value {
    json!({"name": "item 1", "price": price, "seller": "s1"})
}

fn list_product_ids(count: u32) -> String {
    Vec::from_iter((0..count).map(|n| create_product(n).0)).join(" ")
}

#[test]
fn the_gate_skips_a_change_to_fields_that_are_not_indexed() {
    let env = create_gated_env(100);
    env.run_sync(&list_product_ids(100)).assert_status("in_sync").assert_field("signals.skipped", 0);
    let ttls =
        Vec::from_iter((0..100).map(|n| run_redis_command::<u64>("TTL", format!("{}:fp:p{n}", env.name))));
    let (min_ttl, max_ttl) = (ttls.iter().min().unwrap(), ttls.iter().max().unwrap());
    assert!(*min_ttl > 600 && *max_ttl <= 1_000 && max_ttl - min_ttl > 100, "{ttls:?}");

    env.execute_sql("update {name} set version = 2, doc = doc || '{\"views\": 7}'");
    let (reads, writes) = (Arc::new(AtomicUsize::new(0)), env.get_write_count());
    let counter = reads.clone();
    let _proxy = Proxy::intercept_all(&env, move |_, request| {
        counter
            .fetch_add(usize::from(is_lookup(request) || request.path.contains("_search")), Ordering::SeqCst);
        request.forward()
    });
    env.run_sync(&list_product_ids(100)).assert_status("in_sync").assert_field("signals.skipped", 100);
    assert_eq!((reads.load(Ordering::SeqCst), env.get_write_count()), (0, writes));

    // This exceeds `repair.max_share`, which does not apply to `sync`.
    env.execute_sql(
        "update {name} set version = 3, doc = doc || '{\"price\": -1}' where (doc->'price')::int < 20",
    );
    env.run_sync(&list_product_ids(100))
        .assert_status("repaired")
        .assert_field("outcomes.repaired", 20)
        .assert_field("signals.skipped", 80);
    env.run_sync(&list_product_ids(100)).assert_status("in_sync").assert_field("signals.skipped", 100);
    assert_eq!(env.get_write_count(), writes + 20);
    env.run("audit --depth full").assert_status("in_sync");
}

#[test]
fn the_stored_fingerprint_is_the_documented_one() {
    let env = TestEnvironment::new();
    let vectors: Vec<Value> = serde_json::from_str(include_str!("../fingerprints/vectors.json")).unwrap();
    env.with_gate(&get_server_url("TRUEUP_TEST_REDIS")).put_row(
        "a",
        1,
        vectors[1]["document"].as_str().unwrap(),
    );
    env.run_sync("a").assert_status("repaired");
    assert_eq!(env.get_key("fp:a").as_deref(), vectors[1]["fingerprint"].as_str());
}

#[test]
fn ids_are_processed_on_arrival_while_a_repair_and_another_sync_run() {
    let env = create_gated_env(3);
    let (mut first, mut second) = (env.start_sync(), env.start_sync());
    for (version, price) in [(2, 50), (3, 1), (4, 50)] {
        env.put_row("p1", version, create_priced_product(price));
        [&mut first, &mut second][version as usize % 2].send_id("p1");
        wait_until("the change is indexed", || env.get_copy("p1") == create_priced_product(price));
    }
    env.put_row("unsignalled", 1, "{}");
    env.run("repair").assert_status("repaired").assert_findings(&["unsignalled missing repaired"]);
    first.close_input().assert_status("repaired").assert_field("signals.read", 2);
    // While verifying its own write, the first process may have seen and written the second one's change.
    assert_eq!(second.close_input().assert_field("signals.read", 1).exit_code, Some(0));
}

#[test]
fn repeated_ids_are_merged_and_an_invalid_line_does_not_end_the_input() {
    let env = create_gated_env(3);
    env.put_row("p1", 2, create_priced_product(50));
    let (input, writes) = (format!("\u{feff}{}\r\n\np2", "p1\r\n".repeat(5_000)), env.get_write_count());
    let output = env.start_with_input("sync --json", input.as_bytes()).wait();
    let output = output
        .assert_status("repaired")
        .assert_findings(&["p1 stale repaired"])
        .assert_field("signals.read", 5_001);
    assert!(output.get_field("signals.merged").as_u64() > Some(4_000) && env.get_write_count() == writes + 1);
    assert_eq!(serde_json::from_str::<Value>(&output.stdout).unwrap()["command"], "sync");

    env.put_row("p1", 3, create_priced_product(60));
    let input = [&b"\xc3\n"[..], &[b'x'; 5_000], b"\np1\n"].concat();
    env.start_with_input("sync", &input)
        .wait()
        .assert_status("incomplete")
        .assert_output_contains("line 1")
        .assert_output_contains("line 2")
        .assert_findings(&["p1 stale repaired"]);
}

#[test]
fn an_id_deleted_from_the_source_is_an_orphan() {
    let env = create_gated_env(3);
    env.run_sync("p1").assert_status("in_sync");
    env.execute_sql("delete from {name} where id = 'p1'");
    env.run_sync("p1 never").assert_status("drift").assert_findings(&["p1 orphaned found"]);
    env.set_job_keys("repair.orphans = 'ignore'")
        .run_sync("p1")
        .assert_status("in_sync")
        .assert_field("ignored_orphans", 1);
    env.set_job_keys("repair.orphans = 'delete'")
        .run_sync("p1")
        .assert_status("repaired")
        .assert_findings(&["p1 orphaned repaired"]);
    assert_eq!(env.list_existing_keys(&["fp:p1", "fp:never"]), [""; 0]);
    env.put_row("p1", 2, create_priced_product(1));
    env.run_sync("p1").assert_status("repaired").assert_findings(&["p1 missing repaired"]);
}

#[test]
fn a_document_that_changes_its_routing_twice_within_a_refresh_interval_keeps_one_copy() {
    let env = TestEnvironment::with_index(json!({"settings": {"number_of_shards": 5}}));
    env.with_gate(&get_server_url("TRUEUP_TEST_REDIS")).set_job_keys("index.routing = 'seller'");
    for (version, seller) in [(1, "a"), (2, "b"), (3, "c")] {
        env.put_row("p", version, json!({"seller": seller}));
        env.run_sync("p").assert_status("repaired");
    }
    assert_eq!(env.list_copies(), ["1 c p"]);
}

#[test]
fn a_write_during_a_gate_outage_does_not_hide_a_later_revert() {
    for command in ["sync", "repair"] {
        let (env, relay) = (create_gated_env(3), Relay::start());
        env.with_gate(&relay.url).run_sync("p1").assert_status("in_sync");
        relay.set_available(false);
        env.put_row("p1", 2, create_priced_product(50));
        env.start_with_input(command, b"p1")
            .wait()
            .assert_status("repaired")
            .assert_field("invalidation.pending", 1);
        relay.set_available(true);
        env.put_row("p1", 3, create_priced_product(1));
        env.run_sync("p1").assert_status("repaired").assert_field("invalidation.pending", 0);
        assert_eq!(env.get_copy("p1"), create_priced_product(1));
    }
}

#[test]
fn a_running_sync_delivers_pending_invalidations_after_a_redis_outage() {
    let (env, relay) = (create_gated_env(3), Relay::start());
    env.with_gate(&relay.url).with_cache(&relay.url).run_sync("p1").assert_status("in_sync");
    env.put_keys(&["doc:p1"]);
    relay.set_available(false);
    let mut process = env.start_sync();
    env.put_row("p1", 2, create_priced_product(50));
    process.send_id("p1");
    wait_until("the document is written without the gate", || {
        env.get_copy("p1") == create_priced_product(50)
    });
    relay.set_available(true);
    env.put_row("p1", 3, create_priced_product(1));
    process.send_id("p1");
    wait_until("the revert is indexed", || {
        env.get_copy("p1") == create_priced_product(1) && env.get_key("doc:p1").is_none()
    });
    process.close_input().assert_status("repaired").assert_field("invalidation.pending", 0);
}

#[test]
fn an_unresponsive_redis_does_not_prevent_writes() {
    let (env, silent_listener) = (create_gated_env(3), TcpListener::bind("127.0.0.1:0").unwrap());
    env.with_gate(&format!("redis://{}", silent_listener.local_addr().unwrap()))
        .set_job_keys("gate.timeout = '100ms'");
    env.put_row("p1", 2, create_priced_product(50));
    env.run_sync("p1 p2")
        .assert_status("repaired")
        .assert_findings(&["p1 stale repaired"])
        .assert_output_contains("timed out");
}

#[test]
fn a_fingerprint_is_not_stored_after_a_concurrent_write() {
    let env = create_gated_env(3);
    // The lookup of `p1` has completed when the slow run next resolves the alias.
    let lookup_state = AtomicUsize::new(0);
    let _proxy = Proxy::intercept_all(&env, move |env, request| {
        if is_lookup(request) {
            let _ = lookup_state.compare_exchange(0, 1, Ordering::SeqCst, Ordering::SeqCst);
        } else if request.path.contains("flat_settings")
            && lookup_state.compare_exchange(1, 2, Ordering::SeqCst, Ordering::SeqCst).is_ok()
        {
            env.put_row("p1", 2, create_priced_product(50));
            env.run_sync("p1").assert_status("repaired");
        }
        request.forward()
    });
    env.run_sync("p1").assert_status("in_sync");
    assert_eq!(env.get_copy("p1"), create_priced_product(50));
    env.put_row("p1", 3, create_priced_product(1));
    env.run_sync("p1").assert_status("repaired");
}

#[test]
fn a_refusal_ends_the_sync_and_names_the_next_command() {
    let env = create_gated_env(30);
    env.set_job_keys("repair = {orphans = 'delete', max_deletes = 2}")
        .execute_sql("delete from {name} where id in ('p1', 'p2', 'p3')");
    let mut process = env.start_sync();
    process.send_id("p1\np2\np3");
    let output = process.wait().assert_status("drift").assert_field("refusals.0.guard", "deletes");
    env.run_next_command(&output).assert_status("repaired");
    assert_eq!(env.list_copies().len(), 27);

    env.put_row("p4", 2, create_priced_product(50));
    env.set_job_keys("document.fields = ['name']")
        .run_sync("p4")
        .assert_status("drift")
        .assert_findings(&["p4 stale refused"])
        .assert_output_contains("--trust-field price");
    env.execute_sql("truncate {name}");
    env.run_sync("p5")
        .assert_status("drift")
        .assert_findings(&["p5 orphaned refused"])
        .assert_output_contains("the source is empty");
}

#[test]
fn the_next_run_processes_the_ids_that_sigterm_interrupted() {
    let env = create_gated_env(3);
    env.put_row("p1", 2, create_priced_product(50));
    let (sender, receiver) = std::sync::mpsc::channel();
    let _proxy = Proxy::intercept_once(&env, is_lookup, move |_, _| {
        sender.send(()).ok()?;
        std::thread::sleep(std::time::Duration::from_secs(60));
        None
    });
    let mut process = env.start_sync();
    process.send_id("p1");
    receiver.recv_timeout(std::time::Duration::from_secs(90)).unwrap();
    process.running.send_signal("TERM");
    let output = process.wait().assert_status("incomplete").assert_field("signals.unfinished", 1);
    assert_eq!(std::fs::read_to_string(output.output_directory.join("unfinished.txt")).unwrap(), "p1\n");
    env.run_sync("").assert_status("repaired").assert_findings(&["p1 stale repaired"]);
}

#[test]
fn a_write_block_ends_the_sync_and_the_unfinished_ids_are_stored_with_the_report() {
    let env = TestEnvironment::with_products(3);
    env.set_job_keys("report.store = 'store'").put_row("p1", 2, create_priced_product(50));
    let set_write_block = |is_blocked| {
        search::send_json(
            "PUT",
            &format!("{}/_settings", env.get_index_name(1)),
            &json!({"blocks.write": is_blocked}),
        )
    };
    set_write_block(true);
    let mut process = env.start_sync();
    process.send_id("p1");
    let output = process
        .wait()
        .assert_status("incomplete")
        .assert_output_contains("rejects all writes")
        .assert_field("signals.unfinished", 1);
    let stored =
        env.directory.path().join("store").join(&env.name).join(output.get_field("run_id").as_str().unwrap());
    assert_eq!(std::fs::read_to_string(stored.join("unfinished.txt")).unwrap(), "p1\n");
    set_write_block(false);
    for status in [401, 403] {
        let _proxy = Proxy::intercept_all(&env, move |_, request| {
            if request.is_bulk() { Reply::error(status, "security_exception") } else { request.forward() }
        });
        env.run_sync("").assert_status("incomplete").assert_output_contains("rejects all writes");
    }
    env.set_job_keys(&format!("index.url = '{}'", search::get_url()));
    env.run_sync("").assert_status("repaired").assert_findings(&["p1 stale repaired"]);
}
