//! `check` finds each error in a job, says what to change, and changes nothing itself.

use serde_json::{Value, json};

use crate::support::couchbase::{CouchbaseFixture, create_connector_environment};
use crate::support::{Proxy, Reply, TestEnvironment, create_product, get_server_url, search};

struct CheckResult(Value);

#[track_caller]
fn run_check(env: &TestEnvironment, exit_code: i32) -> CheckResult {
    CheckResult(env.run_without_report("check", "--json").assert_exit_code(exit_code).parse_json())
}

impl CheckResult {
    /// Returns the matching line.
    #[track_caller]
    fn assert_line(&self, topic: &str, level: &str, expected: &str) -> &Value {
        let is_match = |line: &&Value| {
            line["topic"] == topic
                && line["level"] == level
                && line["message"].as_str().unwrap().contains(expected)
        };
        let line = self.0["checks"].as_array().unwrap().iter().find(is_match);
        line.unwrap_or_else(|| panic!("no {level} on {topic} contains `{expected}` in {:#}", self.0))
    }
}

#[test]
fn a_correct_job_passes_and_the_index_is_unchanged() {
    let env = TestEnvironment::with_products(40);
    env.put_row("p3", 2, json!({"name": "changed"}));
    let get_index_state = || (env.get_write_count(), search::get_json(&format!("{}/_mapping", env.name)));
    let before = get_index_state();
    let result = run_check(&env, 0);
    assert!(
        result.0["checks"].as_array().unwrap().iter().all(|line| line["level"] == "ok"),
        "{:#}",
        result.0
    );
    assert_eq!(
        result.assert_line("projection", "ok", "39 of 40 sampled documents agree (1 stale)")["example"],
        "p3"
    );
    result.assert_line("versioning", "ok", "could not be verified from the sample");
    env.run_without_report("check", "--repair")
        .assert_exit_code(0)
        .assert_output_contains("ready to audit and to repair\n");
    assert_eq!(get_index_state(), before);
}

#[test]
fn source_and_index_errors_are_reported_together_with_their_lines() {
    let env = TestEnvironment::new();
    let result = run_check(env.set_job_keys("source.id = 'di'\nindex.alias = '{name}-absent'"), 2);
    assert_eq!(result.assert_line("source", "problem", "no column `di`")["key"], "source.id");
    assert!(result.assert_line("index", "problem", "no alias or index")["line"].as_u64() > Some(1));
}

#[test]
fn a_server_failure_gives_exit_code_3() {
    let env = TestEnvironment::with_products(1);
    let _proxy = Proxy::intercept_once(
        &env,
        |request| request.path.contains("_search_shards"),
        |_, _| Reply::error(400, "broken"),
    );
    run_check(&env, 3).assert_line("index", "failed", "broken");
}

#[test]
fn a_lookup_that_scans_the_table_gets_a_statement_that_creates_an_index() {
    let env = TestEnvironment::with_products(3);
    env.execute_sql("alter table {name} drop constraint {name}_pkey");
    let result = run_check(&env, 0);
    env.execute_sql(result.assert_line("plan", "warning", "reads all of")["statement"].as_str().unwrap());
    run_check(&env, 0).assert_line("plan", "ok", "uses an index");
    env.remove_job_key("source.table")
        .set_job_keys("source.query = 'select lower(id) as id, version, doc from {name}'");
    run_check(&env, 0).assert_line("plan", "warning", "without a cast");
}

#[test]
fn a_role_that_cannot_read_every_row_is_reported() {
    let env = TestEnvironment::with_products(3);
    env.execute_sql("create role {name} login; alter role {name} set statement_timeout = '5min'");
    env.set_job_keys(&format!(
        "source.url = '{}'",
        get_server_url("TRUEUP_TEST_POSTGRES").replacen("//postgres@", "//{name}@", 1)
    ));
    let denied = env.run_without_report("check", "");
    env.execute_sql("grant select on {name} to {name}; alter table {name} enable row level security; create policy some_rows on {name} using (id < 'p2')");
    let limited = env.run_without_report("check", "--json");
    env.execute_sql("drop owned by {name}; drop role {name}");
    denied.assert_exit_code(2).assert_output_contains("permission denied");
    let limited = CheckResult(limited.assert_exit_code(0).parse_json());
    limited.assert_line("source", "warning", "row-level security");
    limited.assert_line("source", "warning", "statement_timeout is 5min");
}

#[test]
fn a_wrong_projection_id_or_stamp_is_a_problem() {
    let env = TestEnvironment::with_products(40);
    for (change, topic, expected) in [
        ("document.fields = ['name', 'seller']", "projection", "would erase `price`"),
        ("document.transform = '.price += 1'", "projection", "would change `price`"),
        ("document.transform = '.name + 1'", "projection", "all 40 sampled documents are unreadable"),
        ("document.transform = 'empty'", "projection", "the transform drops them"),
    ] {
        run_check(env.set_job_keys(change), 2).assert_line(topic, "problem", expected);
        env.remove_job_key("document");
    }
    env.execute_sql("alter table {name} add at timestamptz default now()");
    run_check(env.set_job_keys("source.updated_at = 'at'\nindex.updated_at = 'modified'"), 2).assert_line(
        "stamps",
        "problem",
        "index.updated_at",
    );
    env.execute_sql("update {name} set id = 'product:' || id");
    run_check(&env, 2).assert_line("projection", "problem", "ids are the index's `_id`");
}

#[test]
fn the_field_that_the_indexer_routes_by_is_found() {
    let env = TestEnvironment::with_products(20);
    run_check(env.set_job_keys("index.routing = 'seller'"), 2).assert_line(
        "routing",
        "problem",
        "remove the key",
    );

    let env = TestEnvironment::new();
    (0..20).map(create_product).for_each(|(id, body)| env.put_row(&id, 1, body));
    search::send_bulk(
        &env.get_index_name(1),
        (0..20)
            .map(create_product)
            .map(|(id, body)| (json!({"_id": id, "routing": body["seller"]}), body.to_string())),
    );
    let result = run_check(&env, 2);
    result.assert_line("routing", "problem", "set routing = \"seller\"");
    result.assert_line("projection", "ok", "the same content");
    run_check(env.set_job_keys("index.routing = 'seller'"), 0).assert_line("routing", "ok", "by `seller`");
}

#[test]
fn versioning_is_checked_against_the_indexed_versions() {
    let env = TestEnvironment::with_products(40);
    env.execute_sql("update {name} set version = 500");
    env.index_documents(500, (0..40).map(create_product).map(|(id, body)| (id, body.to_string())));
    run_check(&env, 0).assert_line("versioning", "ok", "external: all 40");
    run_check(env.set_job_keys("index.versioning = 'internal'"), 2).assert_line(
        "versioning",
        "problem",
        "Set versioning = \"external\"",
    );
    let unset = run_check(env.remove_job_key("index.versioning"), 0);
    unset.assert_line("versioning", "audit_only", "Set versioning = \"external\"");
    assert_eq!((&unset.0["can_audit"], &unset.0["can_repair"]), (&json!(true), &json!(false)));
    env.run_without_report("check", "--repair")
        .assert_exit_code(2)
        .assert_output_contains("but not to repair");
}

#[test]
fn the_mapping_the_refresh_interval_and_the_alias_topology_are_reported() {
    let env = TestEnvironment::with_index(json!({"settings": {"refresh_interval": "30s"}}));
    env.load_documents((0..20).map(create_product));
    env.add_index(2, json!({"mappings": {"properties": {"price": {"type": "long"}}}}));
    env.put_row("new", 1, json!({"price": "on request"}));
    let result = run_check(env.set_job_keys("compare.settle = '15s'"), 0);
    result.assert_line("mapping", "warning", "`price` is not valid for the type `long`");
    result.assert_line("refresh", "ok", "a run refreshes its primary shards");
    result.assert_line("target", "warning", "several indices");
}

#[test]
fn a_write_block_or_a_missing_write_privilege_allows_an_audit() {
    let env = TestEnvironment::with_products(3);
    let set_write_block = |is_blocked: bool| {
        search::send_json(
            "PUT",
            &format!("{}/_settings", env.name),
            &json!({"index.blocks.write": is_blocked}),
        )
    };
    set_write_block(true);
    run_check(&env, 0).assert_line("repair", "audit_only", "index.blocks.write");
    set_write_block(false);

    let _proxy = Proxy::intercept_all(&env, |_, request| {
        match request.is_bulk() || request.path.contains("_has_privileges") {
            true => Reply::error(403, "security_exception"),
            false => request.forward(),
        }
    });
    run_check(&env, 0).assert_line("repair", "audit_only", "rejects this user's writes");
}

#[test]
fn an_unreachable_cache_is_only_a_warning() {
    let env = TestEnvironment::with_products(1);
    env.set_job_keys("cache.keys = ['{id}']");
    env.set_job_keys(&format!("cache.url = 'unix://{}/absent.sock'", env.directory.path().display()));
    run_check(&env, 0).assert_line("cache", "warning", "Redis");
}

#[test]
fn an_incompatibility_blocks_the_operations_that_the_job_does_not_account_for() {
    let env = TestEnvironment::with_index(json!({"mappings": {"_source": {"excludes": ["price"]}}}));
    env.load_documents((0..3).map(create_product));
    run_check(&env, 2).assert_line("hazards", "problem", "excludes `price` from `_source`");
    env.run_without_report("explain", "p1").assert_exit_code(2).assert_output_contains("cannot be audited");
    run_check(env.set_job_keys("document.ignore = ['price']"), 0).assert_line(
        "hazards",
        "audit_only",
        "would erase these fields",
    );
    run_check(env.set_job_keys("document = {ignore = [], volatile = ['price']}"), 0).assert_line(
        "hazards",
        "ok",
        "accounts for that",
    );
}

#[test]
fn couchbase_with_no_index_or_only_a_primary_one_gets_the_statement_that_covers_the_job() {
    let (env, fixture) = create_connector_environment(3, CouchbaseFixture::with_stand_in);
    fixture.stored_collection().drop_indexes();
    let statement = run_check(&env, 2).assert_line("source", "problem", "no Couchbase index lists the keys")
        ["statement"]
        .clone();
    fixture.stored_collection().create_primary_index();
    assert_eq!(run_check(&env, 0).assert_line("plan", "warning", "")["statement"], statement);
    fixture.execute(statement.as_str().unwrap().trim_end_matches(';'));
    run_check(&env, 0).assert_line("plan", "ok", "");
}
