//! Tables, views, queries, and the types of their columns.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::json;

use crate::support::proxy::Request;
use crate::support::{Proxy, TestEnvironment, create_product, get_server_url, relay};

#[test]
fn typed_columns_become_a_document_and_times_are_instants() {
    let env = TestEnvironment::with_index(json!({"mappings": {"dynamic": false}}));
    env.execute_sql(
        "drop table {name};
         create table {name} as select 7 as id, 1::int2 as version, 12345678901234567890.10::numeric as amount,
           0.1::float8 as ratio, true as live, null::text as note, array['a', 'b'] as tags, '{\"k\": [1]}'::json as extra,
           date '2024-03-01' as day, timestamp '2024-03-01 10:00:00.5' as at, array[timestamptz '2024-03-01 13:00+03'] as seen",
    );
    env.remove_job_key("source.document")
        .run("repair")
        .assert_status("repaired")
        .assert_findings(&["7 missing repaired"]);
    let (_, stored) =
        crate::support::search::send_request("GET", &format!("{}/_source/7", env.name), String::new());
    assert_eq!(
        stored,
        r#"{"id":7,"version":1,"amount":12345678901234567890.10,"ratio":0.1,"live":true,"note":null,"tags":["a","b"],"extra":{"k":[1]},"day":"2024-03-01","at":"2024-03-01T10:00:00.5","seen":["2024-03-01T10:00:00+00:00"]}"#
    );
    let reformatted = stored
        .replace("\"2024-03-01\"", "1709251200000")
        .replace("00:00.5", "00:00.500Z")
        .replace("+00:00", "Z");
    env.put_copy("7", 1, reformatted);
    env.run("audit --depth full").assert_status("in_sync").assert_field("hashed", 1);
}

#[test]
fn integer_and_uuid_ids_match_only_their_canonical_form() {
    let uuid = "0e0c7b4e-9d5a-4b0e-8f55-3c1f6a2b7d10";
    for (type_name, id, others) in [
        ("int4", "7", ["007", "abc", "99999999999999999999"]),
        ("uuid", uuid, [&uuid.to_uppercase(), "abc", "a\0b"]),
        ("char(3)", "a  ", ["a ", "A", "a\0"]),
    ] {
        let env = TestEnvironment::new();
        env.set_job_keys("repair.orphans = 'delete'").execute_sql(&format!("drop table {{name}}; create table {{name}} as select '{id}'::{type_name} as id, 1 as version, '{{}}' as doc"));
        others.iter().for_each(|other| env.put_copy(other, 1, "{}"));
        env.run("repair")
            .assert_status("repaired")
            .assert_field("drift.orphaned", 3)
            .assert_field("drift.missing", 1);
        assert_eq!(env.list_copies(), [format!("1 - {id}")]);
    }
}

#[test]
fn plain_and_partitioned_tables_are_read_in_block_ranges() {
    let padded = |n| (create_product(n).0, json!({"text": "x".repeat(1_000)}));
    let (plain, partitioned) = (TestEnvironment::new(), TestEnvironment::new());
    partitioned.execute_sql(
        "drop table {name}; create table {name} (id text, version bigint, doc jsonb) partition by range (id);
         create table {name}_a partition of {name} for values from (minvalue) to ('p4'); create table {name}_b partition of {name} default",
    );
    for env in [plain, partitioned] {
        env.load_documents((0..4_000).map(padded));
        env.execute_sql("update {name} set doc = '{}' where id in ('p0', 'p3999')");
        env.run("audit --depth full")
            .assert_findings(&["p0 mismatched found", "p3999 mismatched found"])
            .assert_field("source_count", 4_000)
            .assert_field("settled", 0);
    }
}

#[test]
fn identifiers_are_quoted_and_never_executed_as_sql() {
    let env = TestEnvironment::with_products(2);
    env.execute_sql(r#"create view "{name} ""V""; --" as select id as "Key; --", version as "a""b", doc as t from {name}"#);
    env.set_job_keys(
        r#"source = {table = 'public.{name} "V"; --', id = 'Key; --', version = 'a"b', document = 't'}"#,
    );
    env.run("audit").assert_status("in_sync").assert_field("hashed", 2);
    env.set_job_keys("source.table = '{name}; drop table {name}'")
        .run("audit")
        .assert_usage_error(&["source"]);
    assert_eq!(env.query("select from {name}").len(), 2);
}

#[test]
fn a_query_cannot_write_and_a_repeated_id_is_unreadable() {
    let env = TestEnvironment::with_products(2);
    env.execute_sql("create sequence {name}_s owned by {name}.version");
    env.remove_job_key("source.table")
        .set_job_keys(r#"source.query = "select id, doc, nextval('{name}_s') as version from {name}""#);
    env.run("audit").assert_status("incomplete").assert_output_contains("read-only transaction");
    env.set_job_keys(
        r#"source.query = "select * from {name} union all select * from {name} where id = 'p0' -- twice""#,
    );
    env.run("repair")
        .assert_status("drift")
        .assert_findings(&["p0 unreadable refused"])
        .assert_output_contains("2 documents with this id");
}

#[test]
fn an_invalid_name_is_reported_with_its_line_and_advice() {
    let env = TestEnvironment::with_products(1);
    let other_database = format!("source.url = '{}_absent'", get_server_url("TRUEUP_TEST_POSTGRES"));
    for (change, expected) in [
        ("source.version = 'verison'", ["source.version", "Did you mean `version`"]),
        ("source.id = 'doc'", ["source.id", "Cast it"]),
        ("source.table = 'absent'", ["source.table", "no table or view `absent`"]),
        (&other_database, ["source.url", "does not exist"]),
    ] {
        env.set_job_keys(change).run("audit").assert_usage_error(&expected).assert_output_contains(", line ");
    }
}

#[test]
fn a_null_id_makes_the_run_incomplete() {
    let env = TestEnvironment::with_products(1);
    env.remove_job_key("source.table")
        .set_job_keys("source.query = 'select null::text as id, version, doc from {name}'");
    env.run("audit").assert_status("incomplete").assert_output_contains("id is null").assert_findings(&[]);
}

/// Rewrites the table, and holds its lock until one of trueup's statements waits for it.
fn rewrite_table_during_read(env: &TestEnvironment) {
    let (name, url) = (env.name.clone(), get_server_url("TRUEUP_TEST_POSTGRES"));
    let mut client = postgres::Client::connect(&url, postgres::NoTls).unwrap();
    client
        .batch_execute(&format!("begin; alter table {name} alter version type bigint using version + 0"))
        .unwrap();
    std::thread::spawn(move || {
        let waiting = format!("select from pg_locks where relation = '{name}'::regclass and not granted");
        crate::common::wait_until("a reader waits for the lock", || {
            !client.query(&waiting, &[]).unwrap().is_empty()
        });
        client.batch_execute("commit").unwrap();
    });
}

#[test]
fn a_table_that_is_rewritten_during_a_read_is_not_read_as_empty() {
    let env = TestEnvironment::with_products(3);
    env.put_row("p0", 2, "{}");
    env.set_job_keys("repair.orphans = 'delete'");
    let before = [
        ("audit", "found", Request::is_get as fn(&Request) -> bool),
        ("repair", "repaired", Request::is_bulk),
    ];
    for (command, outcome, is_trigger) in before {
        let _proxy = Proxy::intercept_once(&env, is_trigger, |env, request| {
            rewrite_table_during_read(env);
            request.forward()
        });
        env.run(command).assert_findings(&[&format!("p0 stale {outcome}")]);
    }
    assert_eq!(env.list_copies().len(), 3);
}

#[test]
fn a_run_that_fails_over_to_a_replica_writes_nothing() {
    let env = TestEnvironment::with_products(3);
    env.put_row("p0", 2, "{}");
    env.wait_for_replica();
    let is_up = Arc::new(AtomicBool::new(true));
    let is_still_up = is_up.clone();
    let primary = relay::start_postgres_relay(&env, move |_| is_still_up.load(Ordering::Relaxed));
    let replica = url::Url::parse(&get_server_url("TRUEUP_TEST_POSTGRES_REPLICA")).unwrap();
    let (host, port) = (replica.host_str().unwrap(), replica.port().unwrap_or(5432));
    let relay_port = format!(":{}", primary.port().unwrap());
    env.set_job_keys(&format!(
        "source.url = '{}'",
        primary.as_str().replace(&relay_port, &format!("{relay_port},{host}:{port}"))
    ));
    let _proxy = Proxy::intercept_once(&env, Request::is_get, move |_, request| {
        is_up.store(false, Ordering::Relaxed);
        request.forward()
    });
    env.run("repair").assert_status("incomplete").assert_output_contains("now connects to a replica");
    assert_eq!(env.get_write_count(), 3);
}

#[test]
fn a_query_error_quotes_no_row_value() {
    let env = TestEnvironment::new();
    env.put_row("41111111111111111", 1, "{}");
    env.remove_job_key("source.table")
        .set_job_keys("source.query = 'select id::int, version, doc from {name}'");
    assert!(
        !env.run("audit")
            .assert_status("incomplete")
            .assert_output_contains("value out of range")
            .format_output()
            .contains("41111")
    );
}

#[test]
fn each_transaction_enables_tcp_keepalives() {
    let env = TestEnvironment::new();
    env.put_copy("p0", 1, json!({"idle": "60", "interval": "10"}));
    env.remove_job_key("source.table").set_job_keys(
        r#"source.query = """select 'p0' as id, 1 as version, json_build_object(
            'idle', current_setting('tcp_keepalives_idle'), 'interval', current_setting('tcp_keepalives_interval')) as doc""""#,
    );
    env.run("audit --depth full").assert_status("in_sync");
}
