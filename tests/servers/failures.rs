//! A failing server causes no false verdict, and no write that is based on incomplete data.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use serde_json::{Value, json};

use crate::support::proxy::Request;
use crate::support::{Proxy, Reply, TestEnvironment, search};

#[test]
fn a_server_that_is_down_leaves_a_report_and_no_secret() {
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let (one, other) = (TestEnvironment::with_products(1), TestEnvironment::with_products(1));
    one.set_job_keys(&format!("index.url = 'http://user:hunter2@{closed}'"));
    other.set_job_keys(&format!("source.url = 'postgres://user:hunter2@{closed}/db'"));
    for running in [one.start("repair"), other.start("repair")] {
        let output =
            running.wait().assert_status("incomplete").assert_output_contains("refused").assert_findings(&[]);
        assert!(!output.format_output().contains("hunter2"));
    }
}

#[test]
fn a_page_that_silently_lacks_a_hit_fails_the_count() {
    let env = TestEnvironment::with_products(500);
    let _proxy = Proxy::intercept_once(&env, Request::is_subsequent_page, |_, request| {
        request.forward_and_edit(|reply| drop(reply["hits"]["hits"].as_array_mut().unwrap().remove(0)))
    });
    env.run("audit --depth full")
        .assert_status("incomplete")
        .assert_output_contains("but the scan read")
        .assert_findings(&[]);
}

#[test]
fn a_lost_point_in_time_restarts_only_its_own_shard() {
    let env = TestEnvironment::with_products(500);
    let (has_expired, opened) = (AtomicBool::new(false), Arc::new(AtomicUsize::new(0)));
    let counter = opened.clone();
    let _proxy = Proxy::intercept_all(&env, move |_, request| {
        counter.fetch_add(request.path.contains("keep_alive").into(), Ordering::SeqCst);
        if request.is_subsequent_page() && !has_expired.swap(true, Ordering::SeqCst) {
            let id = serde_json::from_slice::<Value>(&request.body).unwrap()["pit"]["id"].take();
            search::send_request("DELETE", "_pit", json!({"id": id}).to_string());
            search::send_request("DELETE", "_search/point_in_time", json!({"pit_id": [id]}).to_string());
        }
        request.forward()
    });
    let output = env
        .run("audit --depth full")
        .assert_status("in_sync")
        .assert_field("index_count", 500)
        .assert_field("settled", 0);
    assert_eq!(output.stderr.matches("restarting the scan of shard").count(), 1);
    // One for each of the two shards, and one for the restart.
    assert_eq!(opened.load(Ordering::SeqCst), 3);
}

#[test]
fn a_failed_get_is_not_treated_as_a_missing_document() {
    let env = TestEnvironment::with_products(3);
    let _proxy = Proxy::intercept_once(
        &env,
        |request| request.path.starts_with("/_mget"),
        |_, request| {
            request.forward_and_edit(|reply| {
                reply["docs"][0] =
                    json!({"_id": "p0", "error": {"type": "no_shard_available_action_exception"}})
            })
        },
    );
    env.run("audit")
        .assert_status("in_sync")
        .assert_field("settled", 0)
        .assert_output_contains("no_shard_available_action_exception");
}

#[test]
fn a_write_is_retried_after_a_429_a_503_or_a_lost_reply() {
    let faults: [fn(&TestEnvironment, &Request) -> Option<Reply>; 4] = [
        |_, _| Reply::error(429, "es_rejected_execution_exception"),
        |_, _| Reply::error(503, "unavailable_shards_exception"),
        |_, _| None,
        |_, request| request.forward().and(None),
    ];
    for fault in faults {
        let env = TestEnvironment::with_products(3);
        env.put_row("p0", 2, "{}");
        let _proxy = Proxy::intercept_once(&env, Request::is_bulk, fault);
        env.run("repair").assert_status("repaired").assert_findings(&["p0 stale repaired"]);
        assert_eq!(env.get_write_count(), 4);
    }
}

#[test]
fn an_index_that_fails_every_write_leaves_no_verdict() {
    let env = TestEnvironment::with_products(3);
    env.put_row("p0", 2, "{}");
    let _proxy = Proxy::intercept_all(&env, |_, request| {
        if request.is_bulk() { Reply::error(503, "unavailable_shards_exception") } else { request.forward() }
    });
    env.run("repair")
        .assert_status("incomplete")
        .assert_findings(&["p0 stale failed"])
        .assert_output_contains("unavailable_shards_exception");
}

#[test]
fn a_rejected_bulk_request_is_split_until_the_oversized_document_is_isolated() {
    let env = TestEnvironment::with_products(1);
    ["a", "b", "huge", "c"].iter().for_each(|id| env.put_row(id, 1, "{}"));
    let _proxy = Proxy::intercept_all(&env, |_, request| {
        if request.is_bulk() && request.body_contains("huge") {
            Reply::error(413, "")
        } else {
            request.forward()
        }
    });
    env.run("repair").assert_status("drift").assert_findings(&[
        "a missing repaired",
        "b missing repaired",
        "huge missing failed",
        "c missing repaired",
    ]);
}

#[test]
fn a_conflict_with_a_delete_tombstone_is_explained() {
    let env = TestEnvironment::with_products(3);
    search::send_json("DELETE", &format!("{}/_doc/p0?refresh=true", env.get_index_name(1)), &Value::Null);
    env.run("repair")
        .assert_status("drift")
        .assert_findings(&["p0 missing failed"])
        .assert_output_contains("gc_deletes");
}

#[test]
fn from_refuses_a_run_that_had_no_verdict_and_no_findings() {
    let env = TestEnvironment::with_products(3);
    env.put_row("p0", 2, "{}");
    let stopped =
        env.set_job_keys("compare.settle = '1h'").run("audit --timeout 1s").assert_status("incomplete");
    env.run(&format!("repair --from {}", stopped.output_directory.display()))
        .assert_usage_error(&["no verdict", "without --from"]);
}
