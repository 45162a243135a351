//! Bugs that similar tools have had, each reduced to a small input.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::support::proxy::Request;
use crate::support::{Proxy, TestEnvironment, create_product, get_server_url, search};

/// An environment of three products for each value of `index.versioning`.
fn create_versioned_environments() -> [Arc<TestEnvironment>; 2] {
    ["external", "internal"].map(|versioning| {
        let env = TestEnvironment::new();
        env.set_job_keys(&format!("index.versioning = '{versioning}'"))
            .load_documents((0..3).map(create_product));
        env
    })
}

#[test]
fn c01_a_filter_that_matches_no_row_deletes_nothing() {
    let env = TestEnvironment::with_products(3);
    env.remove_job_key("source.table")
        .set_job_keys("source.query = 'select * from {name} where false'\nrepair.orphans = 'delete'");
    let output = env
        .run("repair --trust-job --allow-writes 9 --allow-deletes 9")
        .assert_status("drift")
        .assert_output_contains("the source is empty");
    output
        .assert_findings(&["p0 orphaned refused", "p1 orphaned refused", "p2 orphaned refused"])
        .assert_field("next_command", Value::Null);
    assert_eq!(env.list_copies().len(), 3);
}

#[test]
fn c02_a_source_that_fails_on_its_second_page_makes_no_orphans() {
    let env = TestEnvironment::with_products(9_000);
    env.remove_job_key("source.table").set_job_keys("repair.orphans = 'delete'");
    env.set_job_keys(
        r#"source.query = "select id, doc, version / (id <> 'p8900')::int as version from {name}""#,
    );
    env.run("repair --depth full")
        .assert_status("incomplete")
        .assert_output_contains("division by zero")
        .assert_findings(&[]);
    assert_eq!(env.get_write_count(), 9_000);
}

fn reply_with_failed_shard(_: &TestEnvironment, request: &Request) -> Option<crate::support::Reply> {
    request.forward_and_edit(|reply| {
        reply["_shards"] = json!({"total": 1, "successful": 0, "failed": 1});
        reply["hits"]["hits"] = json!([]);
    })
}

#[test]
fn c03_a_page_with_a_failed_shard_is_read_again_or_ends_the_run() {
    let env = TestEnvironment::with_products(500);
    let _once = Proxy::intercept_once(&env, Request::is_subsequent_page, reply_with_failed_shard);
    env.run("audit --depth full")
        .assert_status("in_sync")
        .assert_field("index_count", 500)
        .assert_field("settled", 0)
        .assert_output_contains("retrying in");
    let _always = Proxy::intercept_all(&env, |env, request| {
        if request.is_subsequent_page() { reply_with_failed_shard(env, request) } else { request.forward() }
    });
    env.run("audit --depth full").assert_status("incomplete").assert_findings(&[]);
}

#[test]
fn c04_an_orphan_past_ten_thousand_documents_is_found() {
    let env = TestEnvironment::with_index(json!({"settings": {"number_of_shards": 1}}));
    env.load_documents((0..10_000).map(create_product));
    env.put_copy("zz", 1, "{}");
    for depth in ["stamps", "full"] {
        env.run(&format!("audit --depth {depth}"))
            .assert_status("drift")
            .assert_findings(&["zz orphaned found"])
            .assert_field("index_count", 10_001);
    }
}

#[test]
fn c05_a_write_by_the_application_during_a_repair_is_not_overwritten() {
    for env in create_versioned_environments() {
        env.put_copy("p0", 1, r#"{"price": -1}"#);
        env.put_row("new", 1, r#"{"price": 1}"#);
        let _proxy = Proxy::intercept_once(&env, Request::is_bulk, |env, request| {
            for id in ["p0", "new"] {
                env.put_row(id, 2, r#"{"price": 2}"#);
                env.put_copy(id, 2, r#"{"price": 2}"#);
            }
            request.forward_and_edit(|reply| assert_eq!(reply["errors"], true))
        });
        env.run("repair").assert_status("repaired");
        assert_eq!([env.get_copy("p0"), env.get_copy("new")], [json!({"price": 2}), json!({"price": 2})]);
        assert_eq!(env.get_write_count(), 6, "the repair's own writes must both have been refused");
    }
}

#[test]
fn c06_a_row_deleted_during_a_repair_is_not_recreated() {
    for (env, orphans) in create_versioned_environments().into_iter().zip(["report", "ignore"]) {
        env.set_job_keys(&format!("repair.orphans = '{orphans}'"));
        env.put_row("new", 1, "{}");
        env.put_row("p0", 2, "{}");
        let _proxy = Proxy::intercept_once(&env, Request::is_bulk, |env, request| {
            env.execute_sql("delete from {name} where id in ('new', 'p0')");
            request.forward()
        });
        env.run("repair").assert_status("repaired");
        assert_eq!(env.list_copies(), ["1 - p1", "1 - p2"]);
    }
}

#[test]
fn c07_a_repair_keeps_an_ignored_field() {
    for env in create_versioned_environments() {
        env.set_job_keys("document.ignore = ['rank']");
        env.put_copy("p0", 1, r#"{"price": 1, "rank": 0.25}"#);
        env.put_row("p0", 2, r#"{"price": 2}"#);
        assert_eq!(env.run("repair").assert_status("repaired").findings[0]["fields"], json!(["price"]));
        assert_eq!(env.get_copy("p0"), json!({"price": 2, "rank": 0.25}));
    }
}

#[test]
fn c08_collation_and_letter_case_cause_no_drift() {
    let env = TestEnvironment::new();
    env.execute_sql(r#"alter table {name} alter id type text collate "en-US-x-icu""#);
    env.load_documents(
        ["a-c", "ab", "B", "b", "IŞIK", "ışık", "İ", "i"].map(|id| (id.to_owned(), json!({"id": id}))),
    );
    for depth in ["stamps", "sample", "full"] {
        env.run(&format!("audit --depth {depth}"))
            .assert_status("in_sync")
            .assert_field("source_count", 8)
            .assert_field("settled", 0);
    }
}

#[test]
fn c09_awkward_ids_and_values_are_repaired_byte_for_byte() {
    let env = TestEnvironment::with_products(1);
    let ids = ["a\"b", "a\\b", "a/b", "a\nb", "😀", "a'; drop table x; --", " a%2Fb?c#d ", "{a,b}"];
    ids.iter().for_each(|id| env.put_row(id, 1, json!({"text": id})));
    env.run("repair").assert_status("repaired").assert_field("drift.missing", ids.len());
    ids.iter().for_each(|id| assert_eq!(env.get_copy(id), json!({"text": id})));
    env.run("audit --depth full").assert_status("in_sync");
}

#[test]
fn c10_key_order_space_and_number_spelling_cause_no_drift() {
    let env = TestEnvironment::new();
    env.put_row("p", 1, r#"{"a":1,"b":2.0}"#);
    env.put_copy("p", 1, r#"{ "b": 2, "a": 1 }"#);
    env.run("audit --depth full")
        .assert_status("in_sync")
        .assert_field("hashed", 1)
        .assert_field("settled", 0);
}

#[test]
fn c11_the_last_digit_of_a_large_integer_is_compared() {
    for transform in ["", "document.transform = '.'"] {
        let env = TestEnvironment::new();
        env.set_job_keys(transform).put_row("p", 1, r#"{"n": 9007199254740993}"#);
        env.put_copy("p", 1, r#"{"n": 9007199254740992}"#);
        env.run("repair").assert_status("repaired").assert_findings(&["p mismatched repaired"]);
        assert_eq!(env.get_copy("p")["n"].as_u64(), Some(9_007_199_254_740_993));
    }
}

#[test]
fn c12_update_times_are_compared_to_the_millisecond() {
    let env = TestEnvironment::new();
    env.execute_sql("drop table {name}; create table {name} as select 'p' as id, timestamptz '2024-03-01 13:00:00.123999+03' as at");
    env.remove_job_key("source.document")
        .remove_job_key("source.version")
        .set_job_keys("source.updated_at = 'at'\nindex = {updated_at = 'at', versioning = 'internal'}");
    env.put_copy("p", 1, r#"{"id": "p", "at": "2024-03-01T10:00:00.123Z"}"#);
    for depth in ["stamps", "full"] {
        env.run(&format!("audit --depth {depth}"))
            .assert_status("in_sync")
            .assert_field("settled", 0)
            .assert_field("unchanged", 0);
    }
    env.execute_sql("update {name} set at = at + interval '1 microsecond'");
    env.run("audit --depth stamps").assert_status("drift").assert_findings(&["p stale found"]);
}

#[test]
fn c13_a_write_block_fails_with_the_servers_reason() {
    let env = TestEnvironment::with_products(3);
    env.put_row("p0", 2, "{}");
    search::send_json("PUT", &format!("{}/_settings", env.name), &json!({"index.blocks.write": true}));
    env.run("repair")
        .assert_status("drift")
        .assert_findings(&["p0 stale failed"])
        .assert_output_contains("cluster_block_exception");
}

#[test]
fn c14_one_rejected_document_does_not_fail_its_batch() {
    let env = TestEnvironment::with_index(
        json!({"mappings": {"dynamic": "strict", "properties": {"a": {"type": "long"}}}}),
    );
    for (id, body) in
        [("p1", r#"{"a": 1}"#), ("p2", r#"{"b": 1}"#), ("p3", r#"{"a": 1}"#), ("p4", r#"{"a": "hunter2"}"#)]
    {
        env.put_row(id, 1, body);
    }
    let output =
        env.run("repair").assert_status("drift").assert_output_contains("strict_dynamic_mapping_exception");
    assert!(!output.format_output().contains("hunter2"));
    output.assert_findings(&[
        "p1 missing repaired",
        "p2 missing failed",
        "p3 missing repaired",
        "p4 missing failed",
    ]);
}

#[test]
fn c15_a_stale_document_in_an_older_index_is_repaired_in_place() {
    for env in create_versioned_environments() {
        env.add_index(2, json!({"alias": {"is_write_index": true}}));
        env.put_row("p0", 2, r#"{"price": 2}"#);
        assert_eq!(env.run("repair").assert_status("repaired").findings[0]["index"], env.get_index_name(1));
        assert_eq!(env.list_copies(), ["1 - p0", "1 - p1", "1 - p2"]);
        assert_eq!(env.get_copy("p0"), json!({"price": 2}));
    }
}

#[test]
fn c16_a_product_under_two_routings_keeps_only_the_correct_one() {
    for versioning in ["external", "internal"] {
        let env = TestEnvironment::with_index(json!({"settings": {"number_of_shards": 4}}));
        env.set_job_keys(&format!("index = {{routing = 'seller', versioning = '{versioning}'}}"));
        env.put_row("p", 2, r#"{"seller": "b"}"#);
        env.put_copy_at(1, Some("a"), "p", 1, r#"{"seller": "a"}"#);
        env.put_copy_at(1, Some("b"), "p", 2, r#"{"seller": "b"}"#);
        assert_eq!(env.list_copies(), ["1 a p", "1 b p"]);
        assert_eq!(
            env.run("repair").assert_status("repaired").assert_findings(&["p misplaced repaired"]).findings
                [0]["routing"],
            "a"
        );
        assert_eq!(env.list_copies(), ["1 b p"]);
    }
}

#[test]
fn c17_a_document_with_nested_children_counts_once() {
    let env = TestEnvironment::with_index(json!({"mappings": {"properties": {"parts": {"type": "nested"}}}}));
    env.load_documents([("p".to_owned(), json!({"parts": [{"n": 1}, {"n": 2}]}))]);
    for depth in ["counts", "stamps", "full"] {
        env.run(&format!("audit --depth {depth}")).assert_status("in_sync").assert_field("index_count", 1);
    }
}

#[test]
fn c18_a_version_above_the_sources_is_never_written() {
    let env = TestEnvironment::new();
    env.put_row("p", 2, r#"{"price": 1}"#);
    env.put_copy("p", 28, r#"{"price": 2}"#);
    let output = env.run("repair --trust-job").assert_status("drift").assert_findings(&["p ahead refused"]);
    assert!(output.stdout.contains("rebuild"));
    assert_eq!(env.get_write_count(), 1);
}

#[test]
fn c19_a_changed_child_row_shows_at_depth_full() {
    let env = TestEnvironment::new();
    env.execute_sql("alter table {name} add parent text; insert into {name} values ('p', 1, null, null), ('c', 1, '\"new\"', 'p')");
    env.remove_job_key("source.table").remove_job_key("source.document");
    env.set_job_keys("source.query = 'select p.id, p.version, jsonb_agg(c.doc) as parts from {name} p join {name} c on c.parent = p.id group by p.id;'");
    env.put_copy("p", 1, r#"{"id": "p", "version": 1, "parts": ["old"]}"#);
    env.run("audit --depth stamps").assert_status("in_sync");
    assert_eq!(
        env.run("audit --depth full")
            .assert_status("drift")
            .assert_findings(&["p mismatched found"])
            .findings[0]["fields"],
        json!(["parts"])
    );
}

#[test]
fn c20_an_update_that_the_indexer_correctly_skipped_is_not_drift() {
    let env = TestEnvironment::with_products(30);
    env.set_job_keys("document.fields = ['name', 'price', 'seller']");
    env.execute_sql(r#"update {name} set version = 2, doc = doc || '{"views": 9}'"#);
    for depth in ["stamps", "sample", "full"] {
        env.run(&format!("repair --depth {depth}")).assert_status("in_sync").assert_field("unchanged", 30);
    }
    assert_eq!(env.get_write_count(), 30);
}

#[test]
fn c21_a_mistyped_alias_is_named_and_not_created() {
    let env = TestEnvironment::with_products(3);
    let typo = format!("{}x", env.name);
    env.set_job_keys(&format!("index.alias = '{typo}'")).run("repair").assert_usage_error(&[
        &typo,
        "index.alias",
        "line",
    ]);
    assert_eq!(search::get_json(&typo)["status"], 404);
}

#[test]
fn c22_a_replica_or_an_export_may_not_repair() {
    let env = TestEnvironment::with_products(3);
    env.put_row("p0", 2, "{}");
    let replica = get_server_url("TRUEUP_TEST_POSTGRES_REPLICA");
    env.wait_for_replica();
    env.set_job_keys(&format!("source.url = '{replica}'"))
        .run("repair")
        .assert_usage_error(&["replica", "confirm_url"]);
    env.run("audit").assert_status("drift").assert_field("next_command", Value::Null);
    env.set_job_keys(&format!("source.confirm_url = '{replica}'"))
        .run("repair")
        .assert_usage_error(&["source.confirm_url", "primary"]);
    assert_eq!(env.get_write_count(), 3);
    env.set_job_keys(&format!("source.confirm_url = '{}'", get_server_url("TRUEUP_TEST_POSTGRES")))
        .run("repair")
        .assert_status("repaired");

    env.write_file("old.ndjson", r#"{"id": "p0", "version": 9}"#);
    env.remove_job_key("source")
        .set_job_keys("source = {kind = 'file', path = 'old.ndjson', id = 'id', version = 'version'}");
    env.run("repair").assert_usage_error(&["authoritative"]);
    assert_eq!(env.get_write_count(), 4);
}

#[test]
fn c23_a_field_missing_from_the_job_is_named_and_not_erased() {
    for (count, depth) in [(3, "full"), (50, "stamps")] {
        let env = TestEnvironment::with_products(count);
        env.set_job_keys("document.fields = ['name', 'price']");
        env.execute_sql(r#"update {name} set version = 2, doc = doc || '{"price": 99}' where id = 'p0'"#);
        let output = env
            .run(&format!("repair --depth {depth}"))
            .assert_status("drift")
            .assert_field("outcomes.repaired", 0);
        assert!(output.stdout.contains("`seller`"), "{}", output.format_output());
        assert_eq!(env.get_write_count(), i64::from(count));
    }
}
