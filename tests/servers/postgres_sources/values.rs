//! Ids and values that must equal what the application's driver reads.

use serde_json::json;

use super::support::{Cleanup, audit_with_environment, use_new_database};
use crate::support::TestEnvironment;

#[test]
fn a_view_is_evaluated_with_the_database_settings_and_columns_are_not() {
    let env = TestEnvironment::with_index(json!({"mappings": {"dynamic": false}}));
    let (mut client, _database) = use_new_database(&env, "");
    env.execute_sql("alter database {name} set timezone = 'Europe/Paris'; alter database {name} set intervalstyle = iso_8601");
    let setup = "create table orders as select 'a' as id, 1 as version, timestamptz '2024-03-01 23:30:00.5+00' as placed_at,
                     array[timestamptz '2024-07-01 10:00+00', null] as seen, interval '1 day' as delay;
                 create view report as select id, version, placed_at, seen, placed_at::date as day, delay::text from orders";
    client.batch_execute(setup).unwrap();
    let mut expected = json!({
        "id": "a", "version": 1, "placed_at": "2024-03-01T23:30:00.5+00:00", "seen": ["2024-07-01T10:00:00+00:00", null],
        "day": "2024-03-02", "delay": "P1D",
    });
    env.remove_job_key("source.document")
        .set_job_keys("source.table = 'report'")
        .run("repair")
        .assert_status("repaired");
    assert_eq!(env.get_copy("a"), expected);
    env.run("audit --depth full").assert_status("in_sync");
    audit_with_environment(&env, &[("PGTZ", "UTC")]).assert_findings(&["a mismatched found"]);

    expected["delay"] = "1 day".into();
    expected.as_object_mut().unwrap().remove("day");
    env.put_copy("a", 1, expected);
    env.set_job_keys("source.table = 'orders'").run("audit --depth full").assert_status("in_sync");
}

#[test]
fn a_char_key_is_padded_unless_the_index_has_trimmed_ids() {
    for width in [6, 0] {
        let env = TestEnvironment::new();
        env.execute_sql("alter table {name} alter id type char(6)").set_job_keys("repair.orphans = 'delete'");
        env.load_documents((0..20).map(|n| (format!("{n:<width$}"), json!({"n": n}))));
        env.run("repair --depth full").assert_status("in_sync");
        env.put_row("new", 1, json!({"n": 20}));
        env.run("repair").assert_findings(&[&format!("{:<width$} missing repaired", "new")]);
    }
}

#[test]
fn numeric_domain_enum_and_extension_keys_are_supported() {
    let types = TestEnvironment::new();
    let _schema = Cleanup(types.clone(), "drop schema {name} cascade");
    types.execute_sql(
        "create schema {name}; create extension ltree schema {name}; create type {name}.size as enum ('small');
         create domain {name}.code as numeric(19, 0) check (value > 0); create domain {name}.named as {name}.size",
    );
    let url =
        format!("{}?options=-c%20search_path%3Dpublic,{}", super::support::get_primary_url(), types.name);
    for (type_name, id) in [
        ("numeric(19, 0)", "9999999999999999999"),
        ("code", "7"),
        ("named", "small"),
        ("ltree", "top.science"),
        ("inet", "192.0.2.1"),
    ] {
        let env = TestEnvironment::new();
        env.set_job_keys(&format!("source.url = '{url}'\nrepair.orphans = 'delete'")).execute_sql(&format!(
            "set search_path = public, {}; drop table {{name}};
             create table {{name}} as select '{id}'::{type_name} as id, 1 as version, '{{}}' as doc",
            types.name
        ));
        ["-1", "not an id!"].iter().for_each(|orphan| env.put_copy(orphan, 1, "{}"));
        env.run("repair").assert_status("repaired").assert_field("drift.orphaned", 2);
        assert_eq!(env.list_copies(), [format!("1 - {id}")]);
    }
}

#[test]
fn a_null_id_fails_each_partition_of_a_partitioned_run() {
    let env = TestEnvironment::with_products(10);
    env.execute_sql("alter table {name} drop constraint {name}_pkey, alter id drop not null; insert into {name} values (null, 1, '{}')");
    for partition in ["0/2", "1/2"] {
        env.run(&format!("audit --partition {partition}"))
            .assert_status("incomplete")
            .assert_output_contains("id is null");
    }
}

#[test]
fn a_sql_ascii_row_that_is_not_utf8_is_unreadable() {
    let env = TestEnvironment::new();
    let (mut client, _database) = use_new_database(&env, "encoding 'SQL_ASCII' locale 'C'");
    let setup = r#"create table notes (id text, version int, doc text);
                   insert into notes values ('é', 1, '{"t": "é"}'), ('b', 1, E'{"t": "\xe9"}'), (E'c\xe9', 1, '{}'), ('d', 1, '{}')"#;
    client.batch_execute(setup).unwrap();
    ["é", "b"].iter().for_each(|id| env.put_copy(id, 1, json!({"t": "é"})));
    let expected = ["b unreadable found", r"c\xe9 unreadable found", "d missing found"];
    for command in ["audit", "audit --depth full"] {
        env.set_job_keys("source.table = 'notes'")
            .run(command)
            .assert_status("drift")
            .assert_findings(&expected);
    }
}

#[test]
fn the_padding_of_a_char_key_is_detected_when_the_sample_has_no_short_key() {
    for id in ["a", "a     "] {
        let env = TestEnvironment::new();
        env.execute_sql("alter table {name} alter id type char(6)");
        env.load_documents(
            (0..12_000).map(|n| (format!("{n:06}"), json!({}))).chain([(id.to_owned(), json!({}))]),
        );
        env.run("audit --depth full").assert_status("in_sync");
    }
}

#[test]
fn a_server_error_does_not_reveal_a_row_value() {
    for (statement, expected) in [
        ("raise exception 'invalid: %', value", "P0001"),
        ("raise exception 'invalid: %', value using errcode = '55000'", "55000"),
        ("perform value::int", "22P02"),
    ] {
        let env = TestEnvironment::new();
        let _function = Cleanup(env.clone(), "drop function {name}_check");
        env.put_row("a", 1, json!({"card": "confidential"}));
        env.execute_sql(&format!(
            "create function {{name}}_check(value text) returns bool language plpgsql as $$ begin {statement}; return true; end $$"
        ));
        env.remove_job_key("source.table")
            .set_job_keys("source.query = 'select * from {name} where {name}_check(doc::text)'");
        let output = env.run("audit").assert_output_contains(expected);
        assert!(
            !format!("{}{}{}", output.stdout, output.stderr, output.report).contains("confidential"),
            "{statement}"
        );
    }
}
