//! The guards refuse the writes of a misconfigured job.

use std::sync::Arc;

use serde_json::json;

use crate::support::proxy::Request;
use crate::support::{Proxy, TestEnvironment, create_product, search};

#[test]
fn too_many_writes_are_refused_until_the_printed_command_is_run() {
    let env = TestEnvironment::with_products(100);
    env.execute_sql("update {name} set version = 2, doc = doc || '{\"price\": -1}' where id like 'p1%'");
    let refused = env
        .run("repair --depth stamps")
        .assert_status("drift")
        .assert_field("outcomes.refused", 11)
        .assert_field("refusals.0.guard", "writes");
    env.run("repair --allow-writes 10 --allow-deletes 99 --trust-job")
        .assert_status("drift")
        .assert_field("outcomes.refused", 11);
    assert_eq!(env.get_write_count(), 100);
    env.run_next_command(&refused.assert_output_contains("--depth stamps --allow-writes 11"))
        .assert_status("repaired");
}

#[test]
fn one_command_overrides_every_guard_that_refused() {
    let env = TestEnvironment::with_products(40);
    env.set_job_keys("repair = {orphans = 'delete', max_deletes = 5}")
        .execute_sql("delete from {name} where id like 'p2%'");
    let ids: String = (0..40).map(|n| format!("p{n}\n")).collect();
    let refused = env
        .start_with_input("repair --ids -", ids.as_bytes())
        .wait()
        .assert_status("drift")
        .assert_field("outcomes.refused", 11);
    env.run("repair --allow-writes 11").assert_status("drift").assert_field("refusals.0.guard", "deletes");
    assert_eq!(env.get_write_count(), 40);
    env.run_next_command(&refused.assert_output_contains("--allow-writes 11 --allow-deletes 11"))
        .assert_status("repaired");
    assert_eq!(env.list_copies().len(), 29);
}

#[test]
fn a_wrong_projection_is_refused_at_depth_stamps_and_with_ids() {
    let env = TestEnvironment::with_products(50);
    env.set_job_keys("document.transform = '.price += 1'").put_row("new", 1, r#"{"price": 1}"#);
    env.write_file("ids.txt", "new");
    for flags in ["--depth stamps", "--ids ids.txt --allow-writes 99"] {
        env.run(&format!("repair {flags}"))
            .assert_status("drift")
            .assert_findings(&["new missing refused"])
            .assert_output_contains("50 of 50")
            .assert_output_contains("`price`");
    }
    assert_eq!(env.get_write_count(), 50);
    env.run("repair --depth stamps --trust-job").assert_status("repaired");
}

#[test]
fn an_omitted_routing_is_reported() {
    let env = TestEnvironment::new();
    env.execute_sql("insert into {name} select n, 1, '{}' from generate_series(1, 30) as n");
    search::send_bulk(
        &env.get_index_name(1),
        (1..=30).map(|n| (json!({"_id": n.to_string(), "routing": "r"}), "{}".to_owned())),
    );
    env.run("repair --allow-writes 30")
        .assert_status("drift")
        .assert_field("outcomes.refused", 30)
        .assert_output_contains("set index.routing");
}

/// Fifty documents, at version 5 in the source and indexed once, and one that is missing.
fn create_environment(versioning: &str) -> Arc<TestEnvironment> {
    let env = TestEnvironment::new();
    env.set_job_keys(&format!("index.versioning = '{versioning}'"));
    (0..50).map(create_product).for_each(|(id, body)| env.put_row(&id, 5, body));
    env.index_documents(5, (0..50).map(create_product).map(|(id, body)| (id, body.to_string())));
    env.put_row("new", 5, "{}");
    env
}

#[test]
fn versions_that_contradict_the_job_are_refused_either_way() {
    for (actual, configured) in [("external", "internal"), ("internal", "external")] {
        let env = create_environment(actual);
        let output = env
            .set_job_keys(&format!("index.versioning = '{configured}'"))
            .run("repair")
            .assert_status("drift")
            .assert_field("refusals.0.guard", "versioning");
        assert!(output.stdout.contains(&format!("index.versioning = \"{actual}\"")));
        assert_eq!(env.get_write_count(), 50);
        env.set_job_keys(&format!("index.versioning = '{actual}'")).run("repair").assert_status("repaired");
    }
}

#[test]
fn internal_versions_that_equal_the_sources_are_not_classified_as_external() {
    let env = create_environment("internal");
    (1..5).for_each(|_| {
        env.index_documents(0, (0..50).map(create_product).map(|(id, body)| (id, body.to_string())))
    });
    env.run("repair").assert_status("repaired");
}

#[test]
fn a_source_truncated_during_the_writes_does_not_empty_the_index() {
    let env = TestEnvironment::with_products(400);
    env.set_job_keys("repair.orphans = 'delete'")
        .execute_sql("update {name} set version = 2, doc = '{}' where id like '%0'");
    let _proxy = Proxy::intercept_once(&env, Request::is_bulk, |env, request| {
        env.execute_sql("truncate {name}");
        request.forward()
    });
    env.run("repair")
        .assert_status("incomplete")
        .assert_field("deleted", 0)
        .assert_output_contains("was truncated");
    assert_eq!(env.list_copies().len(), 400);
}

#[test]
fn the_delete_limit_applies_while_writing() {
    let env = TestEnvironment::with_products(400);
    env.set_job_keys("repair = {orphans = 'delete', max_deletes = 20}")
        .execute_sql("update {name} set version = 2, doc = '{}' where id like '%0'");
    let _proxy = Proxy::intercept_once(&env, Request::is_bulk, |env, request| {
        env.execute_sql("delete from {name} where id <> 'p1'");
        request.forward()
    });
    env.run("repair").assert_status("drift").assert_field("refusals.0.guard", "deletes");
    assert_eq!(env.list_copies().len(), 400);
}

#[test]
fn an_external_repair_needs_the_sources_version() {
    let env = TestEnvironment::with_products(2);
    env.execute_sql("update {name} set version = null, doc = '{}' where id = 'p0'");
    env.run("repair")
        .assert_status("drift")
        .assert_findings(&["p0 stale refused"])
        .assert_output_contains("needs a source version");
    env.remove_job_key("source.version").run("repair").assert_usage_error(&["source.version"]);
}
