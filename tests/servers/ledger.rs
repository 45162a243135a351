//! `--state`: the reads that the ledger saves, and every reason to discard it.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::Arc;

use serde_json::{Value, json};

use crate::common::RunOutput;
use crate::support::{Proxy, Reply, TestEnvironment, create_product, get_server_url, search};

const AUDIT: &str = "audit --state state";

/// Creates more documents than the minimum sample of 1,000, and verifies them once.
fn create_verified_environment() -> Arc<TestEnvironment> {
    let env = TestEnvironment::with_products(1_200);
    env.run(AUDIT)
        .assert_status("in_sync")
        .assert_field("depth", "full")
        .assert_field("hashed", 1_200)
        .assert_field("trusted", 0);
    env
}

#[track_caller]
fn assert_ledger_discarded(output: RunOutput, reason: &str) -> RunOutput {
    assert!(
        output.get_field("ledger_unused").as_str().is_some_and(|text| text.contains(reason)),
        "{}",
        output.format_output()
    );
    output.assert_field("trusted", 0)
}

#[test]
fn an_unchanged_index_is_not_scanned_and_only_the_sample_is_read() {
    let env = create_verified_environment();
    let _proxy = Proxy::intercept_all(&env, |_, request| match request.path.contains("keep_alive") {
        true => Reply::error(400, "a_shard_was_scanned"),
        false => request.forward(),
    });
    for _ in 0..2 {
        let output = env.run(AUDIT).assert_status("in_sync").assert_field("ledger_unused", Value::Null);
        output
            .assert_field("hashed", 1_000)
            .assert_field("trusted", 200)
            .assert_field("source_count", 1_200)
            .assert_field("index_count", 1_200);
    }
}

#[test]
fn every_change_on_either_side_is_found_and_a_repair_is_verified_again() {
    let env = create_verified_environment();
    // The rotating sample contains few of these ids.
    env.execute_sql("update {name} set doc = doc || '{\"price\": -1}' where id = 'p1'; delete from {name} where id = 'p2'");
    env.put_row("new", 1, json!({"name": "new"}));
    env.put_copy("p3", 1, json!({"name": "wrong"}));
    search::send_json(
        "DELETE",
        &format!("{}/_doc/p4?refresh=true&version=1&version_type=external_gte", env.get_index_name(1)),
        &Value::Null,
    );
    env.put_copy_at(1, Some("elsewhere"), "unknown", 1, json!({}));
    env.put_row("p5", 2, create_product(5).1);
    let drift =
        ["p1 mismatched", "p2 orphaned", "new missing", "p3 mismatched", "p4 missing", "unknown orphaned"];
    let with_outcome = |outcome| drift.map(|finding| format!("{finding} {outcome}"));
    for _ in 0..2 {
        let output = env
            .run(AUDIT)
            .assert_status("drift")
            .assert_field("ledger_unused", Value::Null)
            .assert_field("unchanged", 1);
        output.assert_findings(&with_outcome("found").each_ref().map(String::as_str));
    }
    env.put_row("p4", 2, create_product(4).1);
    env.set_job_keys("repair.orphans = 'delete'").run("repair --state state").assert_status("repaired");
    env.list_copies();
    env.run(AUDIT)
        .assert_status("in_sync")
        .assert_field("ledger_unused", Value::Null)
        .assert_field("trusted", 196);
    env.run(AUDIT).assert_status("in_sync").assert_field("trusted", 200);
}

#[test]
fn documents_that_the_transform_drops_are_recorded_too() {
    let env = TestEnvironment::with_products(20);
    env.put_row("draft", 1, json!({"draft": true}));
    env.set_job_keys("document.transform = 'select(.draft | not)'");
    for excluded in [1, 1, 2, 2] {
        if excluded == 2 {
            env.put_row("draft2", 1, json!({"draft": true}));
        }
        env.run(AUDIT)
            .assert_status("in_sync")
            .assert_field("excluded", excluded)
            .assert_field("source_count", 20);
    }
}

#[test]
fn a_change_to_the_projection_discards_the_ledger() {
    let env = create_verified_environment();
    assert_ledger_discarded(env.set_job_keys("document.fields = ['name', 'price']").run(AUDIT), "projection")
        .assert_status("drift");
}

#[test]
fn a_change_to_the_indexs_uuid_mapping_or_filter_discards_the_ledger() {
    let env = TestEnvironment::with_products(20);
    let changes: [&dyn Fn(); 3] = [
        &|| {
            search::send_json("DELETE", &env.get_index_name(1), &Value::Null);
            env.add_index(1, json!({}));
            env.index_documents(1, (0..20).map(create_product).map(|(id, body)| (id, body.to_string())));
        },
        &|| {
            drop(search::send_json(
                "PUT",
                &format!("{}/_mapping", env.get_index_name(1)),
                &json!({"properties": {"new": {"type": "long"}}}),
            ))
        },
        &|| {
            drop(search::send_json(
                "PUT",
                &format!("{}/_alias/{}", env.get_index_name(1), env.name),
                &json!({"filter": {"match_all": {}}}),
            ))
        },
    ];
    env.run(AUDIT).assert_status("in_sync");
    for change in changes {
        change();
        assert_ledger_discarded(env.run(AUDIT), "the index's").assert_status("in_sync");
    }
}

/// A restore over a closed index keeps its UUID and gives it this setting. A snapshot needs a
/// repository on the server's disk, so the proxy adds the setting instead.
#[test]
fn a_new_history_of_the_index_discards_the_ledger() {
    let env = TestEnvironment::with_products(20);
    env.run(AUDIT).assert_status("in_sync");
    let _proxy = Proxy::intercept_all(&env, |env, request| match request.path.contains("flat_settings") {
        true => request.forward_and_edit(|reply| {
            reply[env.get_index_name(1)]["settings"]["index.history.uuid"] = "new".into()
        }),
        false => request.forward(),
    });
    assert_ledger_discarded(env.run(AUDIT), "the index's").assert_status("in_sync");
}

#[test]
fn a_change_to_the_table_or_its_columns_discards_the_ledger() {
    let env = TestEnvironment::with_products(20);
    env.execute_sql("create type {name}_state as enum ('on')").run(AUDIT).assert_status("in_sync");
    for change in [
        "alter table {name} add column state {name}_state default 'on'",
        "alter type {name}_state rename value 'on' to 'live'",
        "alter table {name} rename column state to status",
        "create table {name}_new as table {name}; drop table {name}; alter table {name}_new rename to {name}",
    ] {
        assert_ledger_discarded(env.execute_sql(change).run(AUDIT), "the source's").assert_status("in_sync");
    }
    env.execute_sql("drop type {name}_state cascade");
}

#[test]
fn a_corrupt_file_is_discarded_and_replaced() {
    let env = create_verified_environment();
    let path = env.directory.path().join(format!("state/{}.ledger", env.name));
    for position in [100, std::fs::metadata(&path).unwrap().len() as usize - 20] {
        let mut bytes = std::fs::read(&path).unwrap();
        bytes[position] ^= 1;
        std::fs::write(&path, bytes).unwrap();
        assert_ledger_discarded(env.run(AUDIT), "checksum")
            .assert_status("in_sync")
            .assert_field("hashed", 1_200);
    }
    env.run(AUDIT).assert_field("trusted", 200);
}

/// The fields of a composite type are not columns of the table, and renaming one changes no token.
#[test]
fn a_contradicting_sample_discards_the_ledger() {
    let env = TestEnvironment::new();
    env.execute_sql(
        "create type {name}_size as (wide int); alter table {name} drop doc, add size {name}_size",
    );
    env.execute_sql("insert into {name} values ('a', 1, row(3))").remove_job_key("source.document");
    env.put_copy("a", 1, json!({"id": "a", "version": 1, "size": {"wide": 3}}));
    env.run(AUDIT).assert_status("in_sync");
    let output = env.execute_sql("alter type {name}_size rename attribute wide to tall").run(AUDIT);
    assert_ledger_discarded(output, "contradicted").assert_findings(&["a mismatched found"]);
    env.execute_sql("drop type {name}_size cascade");
}

#[test]
fn the_ledger_is_disabled_for_row_level_security_a_view_and_a_query() {
    let env = TestEnvironment::with_products(20);
    env.execute_sql("alter table {name} enable row level security; create view {name}_view as table {name}");
    assert_ledger_discarded(env.run(AUDIT), "no change token").assert_status("in_sync");
    assert_ledger_discarded(env.set_job_keys("source.table = '{name}_view'").run(AUDIT), "no change token")
        .assert_status("in_sync");
    env.remove_job_key("source.table").set_job_keys("source.query = 'table {name}'");
    assert_ledger_discarded(env.run(AUDIT), "no change token").assert_status("in_sync");
    assert!(!env.directory.path().join("state").exists());
}

#[test]
fn a_replica_shares_its_primarys_ledger_and_another_database_does_not() {
    let (env, primary) = (create_verified_environment(), get_server_url("TRUEUP_TEST_POSTGRES"));
    env.wait_for_replica();
    env.set_job_keys(&format!("source.url = '{}'", get_server_url("TRUEUP_TEST_POSTGRES_REPLICA")));
    env.run(AUDIT).assert_status("in_sync").assert_field("trusted", 200);

    env.execute_sql("create database {name}");
    let mut other = url::Url::parse(&primary).unwrap();
    other.set_path(&env.name);
    let create = format!("create table {} (id text, version bigint, doc jsonb)", env.name);
    postgres::Client::connect(other.as_str(), postgres::NoTls).unwrap().batch_execute(&create).unwrap();
    assert_ledger_discarded(env.set_job_keys(&format!("source.url = '{other}'")).run(AUDIT), "the source's");
    env.execute_sql("drop database {name} with (force)");
}

/// Starts its own servers, because a promotion cannot be undone.
#[test]
fn another_cluster_and_a_new_timeline_each_discard_the_ledger() {
    let (env, names) = (TestEnvironment::new(), ["TRUEUP_TEST_POSTGRES", "TRUEUP_TEST_POSTGRES_REPLICA"]);
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/servers"));
    let script = format!("printenv {}; cat", names.join(" "));
    command.args(["run", "postgresql", "postgresql-replica", "--", "sh", "-c", &script]);
    let command = names.iter().fold(&mut command, Command::env_remove);
    let mut servers = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut urls = BufReader::new(servers.stdout.take().unwrap()).lines().map(Result::unwrap);
    let (primary, replica) = (urls.next().unwrap(), urls.next().unwrap());
    let connect = |url| postgres::Client::connect(url, postgres::NoTls).unwrap();

    env.run(AUDIT).assert_status("in_sync");
    connect(&primary)
        .batch_execute(&format!("create table {} (id text, version bigint, doc jsonb)", env.name))
        .unwrap();
    assert_ledger_discarded(
        env.set_job_keys(&format!("source.url = '{primary}'")).run(AUDIT),
        "the source's",
    );
    crate::common::wait_until("the replica has the table", || {
        connect(&replica).query(&format!("table {}", env.name), &[]).is_ok()
    });
    env.set_job_keys(&format!("source.url = '{replica}'"))
        .run(AUDIT)
        .assert_field("ledger_unused", Value::Null);
    connect(&replica).batch_execute("select pg_promote()").unwrap();
    assert_ledger_discarded(env.run(AUDIT), "the source's").assert_status("in_sync");
    drop(servers.stdin.take());
    servers.wait().unwrap();
}
