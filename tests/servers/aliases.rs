//! Many shards, several indices, filters and routing.

use serde_json::{Value, json};

use crate::support::proxy::Request;
use crate::support::{Proxy, TestEnvironment, create_product, search};

#[test]
fn no_document_is_lost_over_many_shards_indices_and_pages() {
    let settings = json!({"settings": {"number_of_shards": 7, "max_result_window": 40}});
    let env = TestEnvironment::with_index(settings.clone());
    env.add_index(2, settings);
    env.load_documents((0..1_000).map(create_product));
    env.execute_sql("insert into {name} select 'q' || n, 1, '{}' from generate_series(1, 1000) as n");
    search::send_bulk(
        &env.get_index_name(2),
        (1..=1_000).map(|n| (json!({"_id": format!("q{n}")}), "{}".to_owned())),
    );
    for depth in ["stamps", "sample", "full"] {
        env.run(&format!("audit --depth {depth}"))
            .assert_status("in_sync")
            .assert_field("index_count", 2_000)
            .assert_field("settled", 0);
    }
    let stats = search::get_json(&format!("{}/_stats/search", env.name));
    assert_eq!(stats["_all"]["total"]["search"]["open_contexts"], 0);
}

#[test]
fn a_concrete_index_works_instead_of_an_alias() {
    let env = TestEnvironment::with_products(2);
    env.set_job_keys("index.alias = '{name}-1'").put_row("new", 1, "{}");
    env.run("repair").assert_status("repaired").assert_findings(&["new missing repaired"]);
}

#[test]
fn a_missing_document_needs_a_target_over_several_indices() {
    let env = TestEnvironment::with_products(1);
    env.add_index(2024, json!({}));
    env.put_row("known", 1, r#"{"at": "2024-05-01T00:00:00Z"}"#);
    env.put_row("future", 1, r#"{"at": "2031-05-01T00:00:00Z"}"#);
    env.put_row("undated", 1, "{}");
    env.run("repair")
        .assert_status("drift")
        .assert_field("outcomes.refused", 3)
        .assert_output_contains("Set index.target");
    let output = env
        .set_job_keys("index.target = '{name}-{at:%Y}'")
        .run("repair")
        .assert_status("drift")
        .assert_output_contains("not an index of the alias");
    output.assert_findings(&["known missing repaired", "future missing refused", "undated missing refused"]);
    assert_eq!(env.list_copies(), ["1 - p0", "2024 - known"]);
}

#[test]
fn one_correct_copy_remains_of_two_copies_in_two_indices() {
    for versioning in ["external", "internal"] {
        let env = TestEnvironment::new();
        env.set_job_keys(&format!("index.versioning = '{versioning}'"))
            .add_index(2, json!({"alias": {"is_write_index": true}}));
        for (id, in_old, in_new) in [("a", 2, 1), ("b", 1, 2), ("c", 1, 1), ("d", 2, 2)] {
            env.put_row(id, 2, r#"{"v": 2}"#);
            env.put_copy_at(1, None, id, in_old, json!({"v": in_old}));
            env.put_copy_at(2, None, id, in_new, json!({"v": in_new}));
        }
        env.run("repair").assert_status("repaired").assert_field("drift.misplaced", 4);
        assert_eq!(env.list_copies(), ["1 - a", "2 - b", "2 - c", "2 - d"]);
        env.run("audit --depth full").assert_status("in_sync");
    }
}

#[test]
fn a_copy_moves_to_its_routing_even_within_one_shard() {
    for (versioning, shard_count) in [("external", 1), ("external", 4), ("internal", 1), ("internal", 4)] {
        let env = TestEnvironment::with_index(
            json!({"settings": {"number_of_shards": shard_count}, "mappings": {"_routing": {"required": true}}}),
        );
        env.set_job_keys(&format!("index.versioning = '{versioning}'"))
            .run("audit")
            .assert_usage_error(&["index.routing"]);
        env.set_job_keys("index.routing = 'seller'\ndocument = {fields = ['n'], ignore = ['rank']}\nrepair.orphans = 'delete'");
        env.put_row("moved", 1, r#"{"seller": "b", "n": 1}"#);
        env.put_copy_at(1, Some("a"), "moved", 1, r#"{"n": 1, "rank": 5}"#);
        env.put_row("new", 1, r#"{"seller": 7, "n": 1}"#);
        env.put_copy_at(1, Some("c"), "old", 1, "{}");
        env.run("repair").assert_status("repaired").assert_findings(&[
            "moved misplaced repaired",
            "new missing repaired",
            "old orphaned repaired",
        ]);
        assert_eq!(env.list_copies(), ["1 7 new", "1 b moved"]);
        assert_eq!(
            search::get_json(&format!("{}/_doc/moved?routing=b", env.name))["_source"],
            json!({"n": 1, "rank": 5})
        );
    }
}

#[test]
fn a_listed_id_is_found_under_any_routing() {
    let env = TestEnvironment::with_index(json!({"settings": {"number_of_shards": 4}}));
    env.load_documents([create_product(0)]);
    env.set_job_keys("repair.orphans = 'delete'");
    ["a", "b"].iter().for_each(|routing| env.put_copy_at(1, Some(routing), "old", 1, "{}"));
    env.start_with_input("repair --ids -", b"old").wait().assert_status("repaired");
    assert_eq!(env.list_copies(), ["1 - p0"]);
}

#[test]
fn nothing_outside_the_alias_filter_is_written() {
    let env = TestEnvironment::with_index(json!({"alias": {"filter": {"term": {"shop": 1}}}}));
    env.set_job_keys("repair.orphans = 'delete'");
    env.load_documents([("mine".to_owned(), json!({"shop": 1}))]);
    env.put_row("mine", 2, r#"{"shop": 1, "n": 2}"#);
    env.put_row("new", 1, r#"{"shop": 1}"#);
    env.put_copy("old", 1, r#"{"shop": 1}"#);
    env.put_copy("theirs", 1, r#"{"shop": 2}"#);
    env.put_copy("shared", 1, r#"{"shop": 2}"#);
    env.put_row("shared", 5, r#"{"shop": 1}"#);
    let output = env
        .run("repair")
        .assert_status("drift")
        .assert_field("index_count", 2)
        .assert_output_contains("outside the alias's filter");
    output.assert_findings(&[
        "mine stale repaired",
        "new missing repaired",
        "old orphaned repaired",
        "shared missing refused",
    ]);
    env.start_with_input("repair --ids -", b"theirs").wait().assert_status("in_sync");
    assert_eq!([env.get_copy("theirs"), env.get_copy("shared")], [json!({"shop": 2}), json!({"shop": 2})]);
}

#[test]
fn a_copy_that_left_the_filter_since_the_last_refresh_is_not_deleted() {
    let env = TestEnvironment::with_index(
        json!({"alias": {"filter": {"term": {"shop": 1}}}, "settings": {"refresh_interval": -1}}),
    );
    env.set_job_keys("repair.orphans = 'delete'").load_documents([("mine".to_owned(), json!({"shop": 1}))]);
    env.put_copy("sold", 1, r#"{"shop": 1}"#);
    search::send_json("PUT", &format!("{}/_doc/sold", env.get_index_name(1)), &json!({"shop": 2}));
    let proxy = Proxy::without_refresh(&env);
    env.run("repair").assert_status("in_sync").assert_field("inconclusive", 1);
    drop(proxy);
    env.set_job_keys(&format!("index.url = '{}'", search::get_url()))
        .run("repair")
        .assert_status("in_sync")
        .assert_field("inconclusive", 0);
    assert_eq!(env.get_copy("sold"), json!({"shop": 2}));
}

#[test]
fn the_alias_routing_is_used_for_writes() {
    let env = TestEnvironment::with_index(
        json!({"alias": {"routing": "r", "filter": {"term": {"shop": 1}}}, "settings": {"number_of_shards": 4}}),
    );
    env.put_row("new", 1, r#"{"shop": 1}"#);
    env.put_row("p", 2, r#"{"shop": 1, "n": 2}"#);
    env.put_copy_at(1, Some("r"), "p", 1, r#"{"shop": 1}"#);
    env.run("repair")
        .assert_status("repaired")
        .assert_findings(&["new missing repaired", "p stale repaired"]);
    assert_eq!(env.list_copies(), ["1 r new", "1 r p"]);
}

#[test]
fn a_repair_stops_when_the_alias_moves_and_creates_no_index() {
    let env = TestEnvironment::with_products(3);
    env.put_row("p0", 2, "{}");
    let is_journal_entry =
        |request: &Request| request.path.contains("trueup-state") && request.body_contains("\"p0\"");
    let _proxy = Proxy::intercept_once(&env, is_journal_entry, |env, request| {
        env.add_index(2, json!({}));
        search::send_json("DELETE", &env.get_index_name(1), &Value::Null);
        request.forward()
    });
    env.run("repair")
        .assert_status("incomplete")
        .assert_output_contains("moved during the run")
        .assert_findings(&["p0 stale found"]);
    assert_eq!(search::get_json(&env.get_index_name(1))["status"], 404);
}

#[test]
fn a_created_document_outside_the_alias_filter_is_deleted_again() {
    let env = TestEnvironment::with_index(json!({"alias": {"filter": {"range": {"price": {"lt": 100}}}}}));
    env.load_documents((0..3).map(create_product));
    env.put_row("expensive", 1, json!({"price": 500}));
    // On a loaded machine, the index's own refresh can come after the run has stopped waiting for it.
    let _proxy = Proxy::intercept_all(&env, |env, request| {
        let reply = request.forward();
        request.is_bulk().then(|| env.list_copies());
        reply
    });
    env.run("repair")
        .assert_status("drift")
        .assert_findings(&["expensive missing failed"])
        .assert_output_contains("rolled back");
    assert_eq!(env.list_copies().len(), 3);
}

#[test]
fn a_creation_stays_in_the_journal_until_its_membership_is_known() {
    let alias = json!({"filter": {"range": {"price": {"lt": 100}}}});
    let env = TestEnvironment::with_index(json!({"alias": alias, "settings": {"refresh_interval": -1}}));
    env.load_documents((0..3).map(create_product));
    env.put_row("expensive", 1, json!({"price": 500}));
    let proxy = Proxy::without_refresh(&env);
    env.run("repair")
        .assert_status("drift")
        .assert_findings(&["expensive missing failed"])
        .assert_output_contains("no search shows yet");
    env.start_with_input("repair --ids -", b"p0").wait().assert_field("replayed", 1);
    drop(proxy);
    env.set_job_keys(&format!("index.url = '{}'", search::get_url()));
    env.start_with_input("repair --ids -", b"p0")
        .wait()
        .assert_findings(&["expensive missing failed"])
        .assert_output_contains("rolled back");
    assert_eq!(env.list_copies().len(), 3);
}
