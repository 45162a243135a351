//! A difference in the scan is only a drift candidate, until a recheck confirms it.

use std::sync::atomic::{AtomicI64, Ordering};

use serde_json::{Value, json};

use crate::common::RunOutput;
use crate::support::proxy::Request;
use crate::support::{Proxy, TestEnvironment, create_product, search};

#[test]
fn a_candidate_that_the_indexer_catches_up_with_is_settled() {
    let env = TestEnvironment::with_products(3);
    env.put_row("p0", 2, "{}");
    let _proxy = Proxy::intercept_once(&env, Request::is_get, |env, request| {
        env.put_copy("p0", 2, "{}");
        request.forward()
    });
    env.run("audit --depth stamps").assert_status("in_sync").assert_field("settled", 1);
}

#[test]
fn continuously_changing_rows_do_not_hide_a_stopped_indexer() {
    for is_stamped in [true, false] {
        let env = TestEnvironment::with_products(5);
        env.put_row("new", 1, "{}");
        if !is_stamped {
            env.set_job_keys("index.versioning = 'internal'");
        }
        let change = "update {name} set version = version + 1, doc = jsonb_build_object('price', version + 10) where id in ('p0', 'p1', 'new')";
        env.execute_sql(change);
        let _proxy = Proxy::intercept_all(&env, move |env, request| {
            env.execute_sql(change);
            request.forward()
        });
        let kind = if is_stamped { "stale" } else { "mismatched" };
        let [p0, p1] = ["p0", "p1"].map(|id| format!("{id} {kind} found"));
        env.run("audit")
            .assert_status("drift")
            .assert_findings(&[&p0, &p1, "new missing found"])
            .assert_field("settled", 0);
    }
}

/// Before each read of the index, the row's version rises by three, and the copy is set to `lag` versions
/// behind it.
fn audit_with_lagging_indexer(lag: i64, is_stamped: bool) -> RunOutput {
    let env = TestEnvironment::with_products(3);
    if !is_stamped {
        env.set_job_keys("index.versioning = 'internal'");
    }
    let version = AtomicI64::new(10);
    env.put_row("p0", 10, json!({"price": 10}));
    let _proxy = Proxy::intercept_all(&env, move |env, request| {
        if request.is_get() {
            let version = version.fetch_add(3, Ordering::Relaxed) + 3;
            env.put_row("p0", version, json!({"price": version}));
            env.put_copy("p0", (version - lag) as u64, json!({"price": version - lag}));
        }
        request.forward()
    });
    env.run("audit --depth full")
}

#[test]
fn a_lagging_copy_is_compared_with_the_source_state_at_the_first_read() {
    audit_with_lagging_indexer(1, true).assert_status("in_sync").assert_field("settled", 1);
    audit_with_lagging_indexer(3, false).assert_status("in_sync").assert_field("settled", 1);
    audit_with_lagging_indexer(8, true).assert_status("drift").assert_findings(&["p0 stale found"]);
    audit_with_lagging_indexer(1, false)
        .assert_status("in_sync")
        .assert_field("inconclusive", 1)
        .assert_output_contains("inconclusive");
}

#[test]
fn a_copy_that_is_nested_past_the_limit_is_a_finding() {
    let env = TestEnvironment::with_index(json!({"mappings": {"enabled": false}}));
    env.load_documents((0..3).map(create_product));
    env.put_copy("p0", 1, format!("{}1{}", r#"{"a":"#.repeat(201), "}".repeat(201)));
    for depth in ["sample", "full"] {
        env.run(&format!("audit --depth {depth}"))
            .assert_status("drift")
            .assert_findings(&["p0 mismatched found"]);
    }
}

#[test]
fn a_nondeterministic_projection_hides_no_drift() {
    let env = TestEnvironment::new();
    env.put_row("p0", 1, "{}");
    env.remove_job_key("source.table")
        .remove_job_key("source.document")
        .set_job_keys("source.query = 'select id, version, random() from {name}'");
    env.run("audit --depth full").assert_status("drift").assert_findings(&["p0 missing found"]);
    env.remove_job_key("source.version")
        .run("audit")
        .assert_status("drift")
        .assert_findings(&["p0 missing found"]);
}

#[test]
fn unrefreshed_writes_are_not_drift() {
    let env = TestEnvironment::with_index(json!({"settings": {"refresh_interval": -1}}));
    env.add_index(2, json!({"settings": {"refresh_interval": -1}}));
    env.load_documents((0..3).map(create_product));
    env.execute_sql("delete from {name} where id = 'p0'; insert into {name} values ('new', 1, '{}')");
    search::send_json("DELETE", &format!("{}/_doc/p0", env.get_index_name(1)), &Value::Null);
    search::send_json("PUT", &format!("{}/_doc/new", env.get_index_name(2)), &json!({}));
    let _proxy = Proxy::without_refresh(&env);
    env.run("audit --depth full").assert_status("in_sync").assert_field("settled", 2);
}

#[test]
fn only_a_run_with_candidates_waits_for_settle() {
    let env = TestEnvironment::with_products(3);
    env.set_job_keys("compare.settle = '1h'").run("audit").assert_status("in_sync");
    env.put_row("p0", 2, "{}");
    env.run("audit --timeout 3s")
        .assert_status("incomplete")
        .assert_findings(&[])
        .assert_output_contains("stopped by --timeout");
}
