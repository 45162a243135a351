//! How a Couchbase collection is listed and read, and its special documents.

use std::time::Duration;

use serde_json::json;

use crate::support::couchbase::{build_connector_copy, create_connector_environment};
use crate::support::{CouchbaseFixture, TestEnvironment, create_product};

fn create_fixture(env: &TestEnvironment) -> CouchbaseFixture {
    CouchbaseFixture::new(env, &[])
}

#[test]
fn depth_stamps_fetches_no_body_whose_stamp_matches_with_a_covering_or_a_primary_index() {
    let (env, couchbase) = create_connector_environment(300, CouchbaseFixture::with_stand_in);
    couchbase.put_document("p7", "{}");
    for get_metas in [0, 300] {
        couchbase.server().reset_counters();
        let output = env
            .run("audit --depth stamps")
            .assert_status("drift")
            .assert_findings(&["p7 stale found"])
            .assert_field("settled", 0);
        let counters = couchbase.server().counters();
        assert_eq!(
            (counters.gets, couchbase.stored_collection().get_body_fetch_count("p7"), counters.query_fetches),
            (1, 1, 0)
        );
        // The recheck also reads the drift candidate's metadata.
        assert_eq!(counters.get_metas, get_metas + 1);
        assert_eq!(output.stderr.contains("CREATE INDEX"), get_metas == 300);
        couchbase.stored_collection().drop_indexes();
        couchbase.stored_collection().create_primary_index();
    }
    env.run("repair --depth full").assert_status("repaired").assert_field("hashed", 300);
}

#[test]
fn a_missing_index_exits_2_with_a_statement_that_creates_it() {
    let (env, couchbase) = create_connector_environment(3, CouchbaseFixture::with_stand_in);
    env.set_job_keys("source.updated_at = 'order.a`t'");
    couchbase.stored_collection().drop_indexes();
    let output = env.run("audit").assert_usage_error(&["no Couchbase index", "CREATE INDEX"]);
    couchbase.execute(output.stderr.lines().find(|line| line.contains("CREATE INDEX")).unwrap());
    couchbase.server().reset_counters();
    env.run("audit --depth stamps").assert_status("in_sync");
    assert_eq!(couchbase.server().counters().gets, 0);
}

#[test]
fn keys_that_share_a_long_prefix_are_split_into_even_ranges_and_listed_once() {
    let (env, couchbase) = create_connector_environment(0, CouchbaseFixture::with_stand_in);
    let prefixed_keys = (0..800).map(|n| format!("tenant::acme::order::2027::{n:06}"));
    let keys =
        prefixed_keys.chain(["!", "A", "_", "_sync", "_t", "z", "é", "😀", "\u{10ffff}"].map(String::from));
    couchbase.load_documents(&env, keys.map(|key| (key, json!({"n": 1}))));
    couchbase.server().reset_counters();
    env.set_job_keys("source.page_size = 11")
        .run("audit --depth stamps")
        .assert_status("in_sync")
        .assert_field("source_count", 809)
        .assert_field("settled", 0);
    // Only split-point queries may read a stale index: one for each of 20 splits, and one for each of the 2 last ranges.
    let counters = couchbase.server().counters();
    assert!((22..28).contains(&(counters.selects - counters.request_plus)), "{counters:?}");

    couchbase.server().reset_counters();
    env.run("audit --depth counts").assert_status("in_sync").assert_field("source_count", 809);
    assert_eq!(couchbase.server().counters().request_plus, 22, "each range must be counted by its own query");
}

#[test]
fn a_collection_is_listed_and_read_in_its_own_scope() {
    let (env, couchbase) = create_connector_environment(3, CouchbaseFixture::with_stand_in);
    let sales_collection = couchbase.server().collection("shop", "sales", &env.name);
    sales_collection.create_covering_index(&[]);
    sales_collection.put("p1", r#"{"scope": "sales"}"#);
    sales_collection.put("s1", "{}");
    env.set_job_keys("source.scope = 'sales'")
        .run("audit --depth full")
        .assert_status("drift")
        .assert_findings(&["p0 orphaned found", "p1 stale found", "p2 orphaned found", "s1 missing found"]);
}

#[test]
fn an_id_too_long_for_a_key_of_the_collection_is_an_orphan() {
    let (env, couchbase) = create_connector_environment(30, create_fixture);
    couchbase.load_documents(&env, [("k".repeat(246), json!({}))]);
    let ids = [247, 250, 251].map(|length| "k".repeat(length));
    env.index_documents(
        1,
        ids.clone().map(|id| (id.clone(), build_connector_copy(&id, &json!({}), 1).to_string())),
    );
    let findings = ids.map(|id| format!("{id} orphaned found"));
    env.run("audit --depth full")
        .assert_status("drift")
        .assert_findings(&findings.each_ref().map(String::as_str));
}

#[test]
fn a_key_that_is_not_utf_8_does_not_hide_other_keys_at_the_end_of_a_page() {
    let (env, couchbase) = create_connector_environment(0, CouchbaseFixture::with_stand_in);
    couchbase.load_documents(
        &env,
        ["a0", "a1", "b", "c\u{fffd}1", "c\u{fffd}2", "c\u{fffd}3", "c\u{fffd}4"]
            .map(|key| (key.to_owned(), json!({}))),
    );
    couchbase.stored_collection().put(b"a\x80", "{}");
    couchbase.put_document("aé", "{}");
    env.set_job_keys("source.page_size = 3")
        .run("audit --depth full")
        .assert_status("drift")
        .assert_findings(&["aé missing found", "a\u{fffd} unreadable found"]);

    couchbase.stored_collection().put(b"a\x81", "{}");
    env.run("audit --depth full").assert_status("incomplete").assert_output_contains("not UTF-8");
}

#[test]
fn only_keys_that_match_the_prefix_and_the_regexes_are_selected() {
    let (env, couchbase) = create_connector_environment(12, create_fixture);
    couchbase.put_documents(["o1", "p", "p1x", "p99", "q1"].map(|key| (key, "{}")));
    env.set_job_keys("source.key_prefix = 'p'").run("audit").assert_findings(&[
        "p missing found",
        "p1x missing found",
        "p99 missing found",
    ]);
    env.set_job_keys("source = {key_regex = 'p[0-9]+', exclude_key_regex = 'p9.'}")
        .remove_job_key("source.key_prefix");
    for depth in ["counts", "full"] {
        env.run(&format!("audit --depth {depth}")).assert_status("in_sync").assert_field("source_count", 12);
    }
    env.start_with_input("repair --ids -", b"o1\np99\n").wait().assert_status("in_sync");
}

#[test]
fn system_keys_binary_values_counters_tombstones_and_expired_documents_are_not_missing() {
    let (env, couchbase) = create_connector_environment(4, create_fixture);
    couchbase.put_documents([
        ("_txn:atr-1-#1", "\0"),
        ("_sync:seq", "7"),
        ("_connector:cbes:checkpoint:0", "{}"),
        ("deleted", "{}"),
    ]);
    couchbase.put_documents([
        ("image", &b"\x89PNG\xff"[..]),
        ("truncated", b"{\"a\": "),
        ("list", b"[{}]"),
        ("empty", b""),
    ]);
    couchbase.put_document("hits", "7");
    couchbase.delete_document("deleted");
    couchbase.put_expired_document("session", &json!({}));
    for depth in ["counts", "stamps", "full"] {
        env.run(&format!("audit --depth {depth}"))
            .assert_status("in_sync")
            .assert_field("source_count", 4)
            .assert_field("settled", 0);
    }
}

#[test]
fn a_copy_of_an_expired_or_non_json_document_is_an_orphan() {
    let (env, couchbase) = create_connector_environment(4, create_fixture);
    let (key, body) = create_product(1);
    env.put_copy(&key, 1, build_connector_copy(&key, &body, couchbase.put_expired_document(&key, &body)));
    couchbase.put_document("p2", b"\x00\x01");
    env.run("repair --depth stamps")
        .assert_status("repaired")
        .assert_findings(&["p1 orphaned repaired", "p2 orphaned repaired"]);
}

#[test]
fn a_collection_whose_documents_have_all_expired_is_empty() {
    let (env, couchbase) = create_connector_environment(1, create_fixture);
    couchbase.put_expired_document("p0", &json!({}));
    env.start_with_input("repair --ids -", b"p0")
        .wait()
        .assert_status("drift")
        .assert_field("refusals.0.guard", "empty_source");
}

#[test]
fn a_locked_document_is_compared_and_repaired_with_its_real_cas() {
    let (env, couchbase) = create_connector_environment(4, create_fixture);
    let cas = couchbase.put_document("p2", "{}");
    for key in ["p1", "p2"] {
        couchbase.block_on(couchbase.client.get_and_lock(key, Duration::from_secs(30), None)).unwrap();
    }
    env.run("repair --depth full")
        .assert_status("repaired")
        .assert_findings(&["p2 stale repaired"])
        .assert_field("unchanged", 0);
    assert_eq!(env.get_copy("p2")["meta"]["cas"], cas);
}

#[test]
fn with_a_primary_index_the_run_waits_for_a_lock_and_reports_it_after_the_timeout() {
    let (env, couchbase) = create_connector_environment(4, CouchbaseFixture::with_stand_in);
    couchbase.stored_collection().drop_indexes();
    couchbase.stored_collection().create_primary_index();
    couchbase.put_document("p1", "{}");
    couchbase.stored_collection().lock("p1", Duration::from_secs(600));
    let waiting_run = env.start("audit --depth stamps");
    env.set_job_keys("source.timeout = '2s'")
        .run("audit --depth stamps")
        .assert_findings(&["p1 unreadable found"])
        .assert_output_contains("stayed locked");
    couchbase.stored_collection().unlock("p1");
    waiting_run.wait().assert_findings(&["p1 stale found"]);
}

#[test]
fn a_cas_is_compared_for_exact_equality() {
    let (env, couchbase) = create_connector_environment(4, CouchbaseFixture::with_stand_in);
    let get_cas = |key| couchbase.stored_collection().get(key).unwrap().1;
    let (earlier, next) = (get_cas("p1") - 60_000_000_000, get_cas("p2") + 1);
    couchbase.stored_collection().put_with_cas("p1", "{}", earlier);
    couchbase.stored_collection().put_with_cas("p2", "{}", next);
    env.run("repair --depth stamps")
        .assert_status("repaired")
        .assert_findings(&["p1 stale repaired", "p2 stale repaired"]);
    assert_eq!(
        ["p1", "p2"].map(|key| env.get_copy(key)["meta"]["cas"].as_u64()),
        [Some(earlier), Some(next)]
    );
    env.list_copies();
    env.run("audit --depth stamps")
        .assert_status("in_sync")
        .assert_field("settled", 0)
        .assert_field("unchanged", 0);
}

#[test]
fn a_rounded_cas_in_the_couchbase_index_hides_no_drift() {
    let (env, couchbase) = create_connector_environment(4, CouchbaseFixture::with_stand_in);
    couchbase.stored_collection().round_cas_in_index();
    couchbase.stored_collection().put_with_cas("p1", "{}", (1 << 60) + 1);
    env.run("audit --depth stamps").assert_findings(&["p1 stale found"]).assert_field("settled", 0);
}

/// The conformance suite checks `statements.sqlpp` with Couchbase's own grammar and Python SDK.
#[test]
fn the_statements_sent_are_those_that_the_conformance_suite_checks() {
    let (env, couchbase) = create_connector_environment(2, CouchbaseFixture::with_stand_in);
    env.set_job_keys("source.updated_at = 'at.utc'");
    couchbase.stored_collection().drop_indexes();
    let advice = env.run("audit").stderr;
    couchbase.execute(advice.lines().last().unwrap().trim());
    couchbase.put_document("p1", "{}");
    couchbase.stored_collection().lock("p1", Duration::from_secs(600));
    for command in ["audit --depth counts", "audit --depth stamps", "repair --depth full"] {
        env.run(command);
    }
    env.set_job_keys("source.key_prefix = 'none'")
        .start_with_input("repair --ids -", b"p0")
        .wait()
        .assert_status("drift");

    let mut sent = couchbase.server().statements();
    sent.retain(|statement| !statement.contains("COLLECTION") && !statement.contains("IF NOT EXISTS"));
    let sent = sent.join("\n").replace(&env.name, "_default") + "\n";
    assert!(
        sent == include_str!("../couchbase-standin/conformance/statements.sqlpp"),
        "trueup sent:\n{sent}"
    );
}

#[test]
fn the_ledger_reads_only_bodies_whose_cas_changed_and_is_invalidated_by_dropping_the_collection() {
    let (env, couchbase) = create_connector_environment(1_200, CouchbaseFixture::with_stand_in);
    env.remove_job_key("index.version")
        .run("audit --state state")
        .assert_status("in_sync")
        .assert_field("hashed", 1_200);
    couchbase.put_document("p1", "{}");
    couchbase.server().reset_counters();
    let output = env.run("audit --state state").assert_findings(&["p1 mismatched found"]);
    // The sample of 1,000 is still hashed.
    assert!(
        output.get_field("trusted").as_u64() >= Some(199) && couchbase.server().counters().gets < 1_010,
        "{}",
        output.format_output()
    );

    let keyspace = format!("shop._default.`{}`", env.name);
    for statement in ["DROP COLLECTION", "CREATE COLLECTION", "CREATE PRIMARY INDEX ON"] {
        couchbase.execute(&format!("{statement} {keyspace}"));
    }
    env.run("audit --state state").assert_field("trusted", 0).assert_output_contains("the source's identity");
}

#[test]
fn partitions_find_each_finding_once_and_read_each_body_once() {
    let (env, couchbase) = create_connector_environment(60, CouchbaseFixture::with_stand_in);
    couchbase.put_documents([("p1", "{}"), ("new", "{}"), ("p3", "3"), ("hits", "7")]);
    couchbase.delete_document("p2");
    let outputs =
        [0, 1, 2].map(|partition| env.run(&format!("audit --depth full --partition {partition}/3")));
    let format_finding =
        |finding: &serde_json::Value| format!("{} {}", finding["id"], finding["kind"]).replace('"', "");
    let mut findings =
        Vec::from_iter(outputs.iter().flat_map(|partition| &partition.findings).map(format_finding));
    findings.sort();
    assert_eq!(findings, ["new missing", "p1 stale", "p2 orphaned", "p3 orphaned"]);
    assert_eq!(couchbase.stored_collection().get_body_fetch_count("p9"), 1);
}

#[test]
fn check_reports_how_keys_are_listed_and_suggests_a_covering_index() {
    let (env, couchbase) = create_connector_environment(5, CouchbaseFixture::with_stand_in);
    env.run_without_report("check", "--json").assert_exit_code(0).assert_output_contains("ix_trueup covers");
    couchbase.stored_collection().drop_indexes();
    couchbase.stored_collection().create_primary_index();
    env.run_without_report("check", "--json")
        .assert_exit_code(0)
        .assert_output_contains("lists only keys")
        .assert_output_contains("CREATE INDEX ix_trueup");
}
