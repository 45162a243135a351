//! The lease, the journal, and runs that end early.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::common::RunningProcess;
use crate::support::proxy::Request;
use crate::support::{Proxy, TestEnvironment, get_server_url, search};

/// A repair whose first write is paused in the proxy.
struct PausedRepair {
    process: RunningProcess,
    release: Sender<()>,
    applied: Receiver<()>,
    proxy: Proxy,
}

fn pause_first_write(env: &Arc<TestEnvironment>, line: &str) -> PausedRepair {
    let ((arrived_sender, arrived), (release, released), (applied_sender, applied)) =
        (channel(), channel(), channel());
    let released = Mutex::new(released);
    let proxy = Proxy::intercept_once(env, Request::is_bulk, move |_, request| {
        arrived_sender.send(()).ok()?;
        released.lock().unwrap().recv().ok()?;
        request.forward().inspect(|_| applied_sender.send(()).unwrap_or_default())
    });
    let process = env.start(line);
    arrived.recv_timeout(std::time::Duration::from_secs(60)).unwrap();
    PausedRepair { process, release, applied, proxy }
}

fn create_environment_with_missing_document() -> Arc<TestEnvironment> {
    let env = TestEnvironment::with_products(3);
    env.set_job_keys("repair.lease = '3s'").put_row("new", 1, "{}");
    env
}

fn get_lease_document(env: &TestEnvironment) -> Value {
    search::get_json(&format!("trueup-state/_doc/{0}:{0}", env.name))["_source"].take()
}

#[test]
fn a_second_repair_names_the_holder_and_an_audit_needs_no_lease() {
    let env = create_environment_with_missing_document();
    let first = pause_first_write(&env, "repair");
    env.run("repair")
        .assert_status("incomplete")
        .assert_output_contains("another run holds the lease")
        .assert_output_contains(&format!("pid {}", first.process.child.id()));
    env.run("audit").assert_status("drift");
    first.release.send(()).unwrap();
    first.process.wait().assert_status("repaired");
    assert_eq!(
        (&get_lease_document(&env)["holder"], &get_lease_document(&env)["token"]),
        (&Value::Null, &json!(1))
    );
    env.run("repair").assert_status("in_sync").assert_field("replayed", 0);
}

#[test]
fn the_run_after_a_crash_undoes_a_write_that_raced_a_delete() {
    let env = create_environment_with_missing_document();
    let PausedRepair { process, release, applied, proxy: _proxy } = pause_first_write(&env, "repair");
    process.send_signal("KILL");
    process.wait();
    env.execute_sql("delete from {name} where id = 'new'");
    release.send(()).unwrap();
    applied.recv().unwrap();
    assert_eq!(env.get_copy("new"), json!({}));
    env.run("repair")
        .assert_status("repaired")
        .assert_field("replayed", 1)
        .assert_findings(&["new orphaned repaired"])
        .assert_output_contains("taking it over");
    assert_eq!((env.get_copy("new"), &get_lease_document(&env)["token"]), (Value::Null, &json!(2)));
    env.run("repair").assert_status("in_sync").assert_field("replayed", 1);
    env.run("repair").assert_status("in_sync").assert_field("replayed", 0);
}

#[test]
fn a_stalled_run_that_lost_its_lease_stops_writing() {
    let env = create_environment_with_missing_document();
    let stalled = pause_first_write(&env, "repair");
    stalled.process.send_signal("STOP");
    env.run("repair").assert_status("repaired").assert_output_contains("taking it over");
    env.put_row("new", 2, r#"{"n": 2}"#);
    let writes = env.get_write_count();
    stalled.release.send(()).unwrap();
    stalled.process.send_signal("CONT");
    stalled.process.wait().assert_status("incomplete").assert_output_contains("the lease was lost");
    assert_eq!((env.get_write_count(), &get_lease_document(&env)["token"]), (writes, &json!(2)));
}

#[test]
fn a_signal_lets_the_in_flight_batch_finish() {
    for signal in ["TERM", "INT"] {
        let env = create_environment_with_missing_document();
        let paused = pause_first_write(&env, "repair");
        paused.process.send_signal(signal);
        std::thread::sleep(std::time::Duration::from_millis(300));
        paused.release.send(()).unwrap();
        paused
            .process
            .wait()
            .assert_status("incomplete")
            .assert_output_contains(&format!("stopped by SIG{signal}"))
            .assert_findings(&["new missing repaired"]);
        assert_eq!(get_lease_document(&env)["holder"], Value::Null);
    }
}

#[test]
fn a_signal_does_not_wait_for_a_write_that_hangs() {
    let env = create_environment_with_missing_document();
    let paused = pause_first_write(&env, "repair");
    paused.process.send_signal("TERM");
    paused.process.wait().assert_status("incomplete").assert_findings(&["new missing failed"]);
    assert_eq!(
        (
            &get_lease_document(&env)["holder"],
            &get_lease_document(&env)["contents"]["for_next_run"]["entries"][0]["id"]
        ),
        (&Value::Null, &json!("new"))
    );
}

#[test]
fn a_stopped_scan_closes_its_points_in_time() {
    let env = TestEnvironment::with_products(500);
    let _proxy = Proxy::intercept_all(&env, |_, request| {
        std::thread::sleep(std::time::Duration::from_secs(if request.is_subsequent_page() { 60 } else { 0 }));
        request.forward()
    });
    env.run("audit --depth full --timeout 4s").assert_status("incomplete");
    let stats = search::get_json(&format!("{}/_stats/search", env.name));
    assert_eq!(stats["_all"]["total"]["search"]["open_contexts"], 0);
}

#[test]
fn thousands_of_deletes_are_replayed_from_pages_even_if_an_old_page_has_the_first_key() {
    // Enough ids that a full page is done before the last in-flight batch is recorded.
    let env = TestEnvironment::with_products(7_001);
    // This creates the state index.
    TestEnvironment::new().run("repair").assert_status("in_sync");
    let old_page = format!("trueup-state/_doc/{0}:{0}:1.0", env.name);
    search::send_json("PUT", &old_page, &json!({"format": 1, "entries": []}));
    env.set_job_keys("repair.orphans = 'delete'").execute_sql("delete from {name} where id <> 'p0'");
    env.run("repair --allow-writes 7000 --allow-deletes 7000").assert_status("repaired");
    let pages = get_lease_document(&env)["contents"]["for_next_run"]["pages"].take();
    let page_exists =
        || search::get_json(&format!("trueup-state/_doc/{}", pages[0].as_str().unwrap()))["found"].take();
    assert_eq!(page_exists(), true);
    env.run("repair").assert_status("in_sync").assert_field("replayed", 7_000);
    assert_eq!(page_exists(), false);
    search::send_json("DELETE", &old_page, &Value::Null);
}

#[test]
fn a_format_1_journal_is_replayed_and_a_later_format_is_not_modified() {
    let env = TestEnvironment::with_products(3);
    env.run("repair").assert_status("in_sync");
    env.put_copy("ghost", 1, "{}");
    let path = format!("trueup-state/_doc/{0}:{0}", env.name);
    let stored = include_str!("../formats/1/journal.json").replace("products-1", &env.get_index_name(1));
    search::send_json("PUT", &path, &serde_json::from_str(&stored).unwrap());
    env.run("repair")
        .assert_status("repaired")
        .assert_field("replayed", 3)
        .assert_findings(&["ghost orphaned repaired"]);
    search::send_json("PUT", &path, &json!({"format": 2}));
    env.run("repair").assert_status("incomplete").assert_output_contains("Upgrade trueup");
    assert_eq!(get_lease_document(&env), json!({"format": 2}));
}

/// A release of format 1 wrote this journal. It repaired `p1` while Redis was down, and was then stopped just
/// after a rebuild's swap.
#[test]
fn a_format_1_journal_has_its_pending_invalidation_delivered_and_its_swap_finished() {
    let (env, redis_url) = (TestEnvironment::with_products(3), get_server_url("TRUEUP_TEST_REDIS"));
    // This creates the state index.
    env.with_gate(&redis_url).with_cache(&redis_url).run("repair").assert_status("in_sync");
    let stored = include_str!("../formats/1/journal-unfinished-swap.json").replace("listings", &env.name);
    let journal: Value = serde_json::from_str(&stored).unwrap();
    let [old_index, new_index] = ["from", "to"].map(|key| journal["contents"]["swap"][key].as_str().unwrap());

    // `p1` is equal in the source and in both indices, so only the journal can cause its invalidation.
    env.put_row("p1", 2, json!({"seller": "moved"}));
    env.put_copy("p1", 2, json!({"seller": "moved"}));
    search::send_json("PUT", new_index, &json!({"settings": {"number_of_replicas": 0}}));
    let copies = [("p0", 1), ("p1", 2), ("p2", 1)].map(|(id, version)| {
        (json!({"_id": id, "version": version, "version_type": "external"}), env.get_copy(id).to_string())
    });
    search::send_bulk(new_index, copies);
    let actions = json!([
        {"remove": {"index": old_index, "alias": env.name}},
        {"add": {"index": new_index, "alias": env.name}},
    ]);
    search::send_json("POST", "_aliases", &json!({"actions": actions}));
    search::send_json("PUT", &format!("trueup-state/_doc/{0}:{0}", env.name), &journal);
    env.put_row("late", 1, "{}");
    let keys = ["fp:p1", "doc:p1", "seller:s1", "seller:moved", "doc:p2"];
    env.put_keys(&keys);

    env.run("rebuild --finish")
        .assert_status("repaired")
        .assert_findings(&["late missing repaired"])
        .assert_field("rebuild.old_index", old_index)
        .assert_field("rebuild.new_index", new_index)
        .assert_field("invalidation.pending", 0);
    assert_eq!(env.list_existing_keys(&keys), ["doc:p2"]);
    assert!(env.list_events().contains(&("p1".to_owned(), "65d74ad40234e888-0".to_owned())));
    assert_eq!(get_lease_document(&env)["contents"].get("swap"), None);
}
