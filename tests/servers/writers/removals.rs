//! What a rebuild may remove, at its swap and after it.

use serde_json::{Value, json};

use crate::rebuild::{assert_alias_unchanged, get_alias_document, is_swap};
use crate::support::{Proxy, TestEnvironment, create_product, search};

fn count_alias_documents(env: &TestEnvironment) -> u64 {
    search::send_json("POST", &format!("{}/_refresh", env.name), &Value::Null);
    search::get_json(&format!("{}/_count", env.name))["count"].as_u64().unwrap()
}

#[test]
fn orphans_count_against_the_limits_even_if_missing_documents_offset_them() {
    let env = TestEnvironment::with_products(200);
    env.set_job_keys("repair.max_deletes = 5")
        .execute_sql("update {name} set id = 'new' || id where (doc->'price')::int < 6");
    let output = env
        .run("rebuild")
        .assert_status("drift")
        .assert_output_contains("repair.max_deletes")
        .assert_field("drift.orphaned", 6);
    assert_alias_unchanged(&env);
    env.run_next_command(&output).assert_status("in_sync").assert_field("rebuild.swapped", true);

    env.remove_job_key("repair")
        .execute_sql("update {name} set id = 'new' || id where (doc->'price')::int >= 150");
    env.run("rebuild")
        .assert_status("drift")
        .assert_output_contains("repair.max_share")
        .assert_field("refusals.0.lifted_by", "--allow-deletes 50");
    env.set_job_keys("document.transform = 'select(.price < 100)'");
    env.run("rebuild --allow-deletes 99")
        .assert_status("drift")
        .assert_field("refusals.0.lifted_by", "--allow-deletes 100");
}

#[test]
fn ignored_orphans_are_never_removed() {
    let env = TestEnvironment::with_products(20);
    env.set_job_keys("repair.orphans = 'ignore'").put_copy("archived", 1, create_product(1).1);
    env.run("rebuild --allow-deletes 5")
        .assert_status("drift")
        .assert_output_contains("repair.orphans")
        .assert_findings(&["archived orphaned refused"]);
    assert_alias_unchanged(&env);

    env.put_row("archived", 1, create_product(1).1);
    let _proxy = Proxy::intercept_once(&env, is_swap, |env, request| {
        env.execute_sql("delete from {name} where id in ('p1', 'p2')");
        search::send_json("DELETE", &format!("{}/_doc/p2", env.get_index_name(1)), &Value::Null);
        request.forward()
    });
    env.run("rebuild").assert_status("repaired").assert_findings(&["p2 orphaned repaired"]);
    assert_eq!(get_alias_document(&env, "p1"), create_product(1).1);
}

#[test]
fn documents_outside_the_alias_filter_are_not_removed_from_the_other_aliases() {
    let env = TestEnvironment::with_index(json!({"alias": {"filter": {"exists": {"field": "price"}}}}));
    env.load_documents((0..20).map(create_product));
    env.put_copy_at(1, Some("tenant"), "other", 1, json!({"title": "of another job"}));
    search::send_json("PUT", &format!("{}/_alias/all-{}", env.get_index_name(1), env.name), &json!({}));
    env.run("rebuild")
        .assert_status("drift")
        .assert_output_contains("outside the filter")
        .assert_field("refusals.0.guard", "foreign_documents");
    assert_alias_unchanged(&env);
}

#[test]
fn rows_that_are_deleted_during_a_rebuild_are_not_limited_by_max_deletes() {
    for command in ["rebuild", "rebuild --allow-deletes 1"] {
        let env = TestEnvironment::with_products(400);
        env.set_job_keys("repair.max_deletes = 2");
        let _proxy = Proxy::intercept_all(&env, |env, request| {
            if request.is_bulk() {
                env.execute_sql("delete from {name} where (doc->'price')::int < 5");
            } else if is_swap(request) {
                env.execute_sql("delete from {name} where (doc->'price')::int < 35");
            }
            request.forward()
        });
        env.run(command).assert_status("repaired").assert_field("outcomes.repaired", 30);
        assert_eq!(count_alias_documents(&env), 365);
    }
}

#[test]
fn a_source_that_loses_most_rows_after_the_swap_loses_no_document_until_that_is_allowed() {
    let env = TestEnvironment::with_products(100);
    let _proxy = Proxy::intercept_once(&env, is_swap, |env, request| {
        env.execute_sql("delete from {name} where (doc->'price')::int >= 10").put_row("p1", 2, "{}");
        request.forward()
    });
    let output = env
        .run("rebuild")
        .assert_status("drift")
        .assert_field("outcomes.refused", 90)
        .assert_field("rebuild.swapped", true);
    assert_eq!((count_alias_documents(&env), get_alias_document(&env, "p1")), (100, json!({})));
    env.run_next_command(&output).assert_status("repaired").assert_field("outcomes.repaired", 90);
    assert_eq!(count_alias_documents(&env), 10);
}

#[test]
fn a_table_that_is_truncated_after_the_swap_loses_no_document() {
    let env = TestEnvironment::with_products(100);
    let _proxy = Proxy::intercept_once(&env, is_swap, |env, request| {
        env.execute_sql("truncate {name}").put_row("p0", 1, create_product(0).1);
        request.forward()
    });
    let output = env.run("rebuild");
    assert_eq!(count_alias_documents(&env), 100);
    output.assert_status("incomplete").assert_field("rebuild.swapped", true);
}
