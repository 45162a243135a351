//! Which writers exclude each other, and whose journals they replay.

use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::proxy::Request;
use crate::support::relay::Relay;
use crate::support::{Proxy, TestEnvironment, search};

/// Stores a format 1 journal under the job's key followed by `suffix`.
fn put_journal(env: &Arc<TestEnvironment>, suffix: &str) {
    // This creates the state index.
    TestEnvironment::new().run("repair").assert_status("in_sync");
    let stored = include_str!("../../formats/1/journal.json").replace("products-1", &env.get_index_name(1));
    let path = format!("trueup-state/_doc/{0}:{0}{suffix}", env.name);
    search::send_json("PUT", &path, &serde_json::from_str(&stored).unwrap());
}

#[test]
fn a_partitioned_repair_excludes_a_rebuild_and_an_unpartitioned_repair() {
    let partitioned_repair = "repair --partition 0/1";
    for (first, others) in [
        ("rebuild", &[partitioned_repair][..]),
        ("repair", &[partitioned_repair]),
        (partitioned_repair, &["rebuild", "repair"]),
    ] {
        let env = TestEnvironment::with_products(3);
        env.put_row("new", 1, "{}");
        let ((arrived_sender, arrived), (release, released)) = (channel(), channel());
        let released = Mutex::new(released);
        let _proxy = Proxy::intercept_once(&env, Request::is_bulk, move |_, request| {
            arrived_sender.send(()).ok()?;
            released.lock().unwrap().recv().ok().and_then(|()| request.forward())
        });
        let process = env.start(first);
        arrived.recv_timeout(Duration::from_secs(90)).unwrap();
        for other in others {
            env.run(other).assert_status("incomplete").assert_output_contains("another run holds the lease");
        }
        release.send(()).unwrap();
        process.wait().assert_exit_code(0);
    }
}

#[test]
fn every_writer_replays_the_journal_of_a_dead_run_even_if_no_lower_number_exists() {
    let cases = [
        ("sync", ":part-700"),
        ("repair", ":part-1"),
        ("repair --partition 0/2", ":part-2"),
        ("repair", ":sync-3"),
    ];
    for (command, suffix) in cases {
        let env = TestEnvironment::with_products(3);
        env.put_copy("ghost", 1, "{}");
        put_journal(&env, suffix);
        env.run(command)
            .assert_status("repaired")
            .assert_field("replayed", 3)
            .assert_findings(&["ghost orphaned repaired"]);
        assert_eq!(env.get_copy("ghost"), Value::Null);
    }
}

#[test]
fn every_writer_delivers_what_another_kind_of_writer_left_pending() {
    let partitioned_repair = "repair --partition 0/1";
    for (first, second) in [
        ("sync", partitioned_repair),
        ("sync", "rebuild"),
        ("repair", partitioned_repair),
        (partitioned_repair, "repair"),
    ] {
        let (env, relay) = (TestEnvironment::with_products(3), Relay::start());
        env.with_gate(&relay.url).put_keys(&["fp:p1"]);
        env.put_row("p1", 2, json!({"name": "new", "price": 1, "seller": "s1"}));
        relay.set_available(false);
        env.start_with_input(first, b"p1")
            .wait()
            .assert_status("repaired")
            .assert_field("invalidation.pending", 1);
        relay.set_available(true);
        env.run(second).assert_status("in_sync");
        assert_eq!(env.get_key("fp:p1"), None, "{second} after {first}");
    }
}
