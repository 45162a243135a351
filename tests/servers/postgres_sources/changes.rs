//! Truncations, swaps, rewrites and open transactions during a run.

use std::sync::Arc;

use tokio::runtime::Runtime;
use trueup::source::Source;
use trueup::source::postgres::Postgres;

use super::support::{
    Cleanup, connect, get_primary_url, replace_user, use_new_database, use_unprivileged_role,
};
use crate::support::proxy::Request;
use crate::support::{Proxy, TestEnvironment};

const RELOAD: &str = "insert into {name} select 'p' || n, 1, '{}' from generate_series(0, 2) n";
const PARTITION: &str = "alter table {name} rename to {name}_old;
    create table {name} (like {name}_old) partition by list (id);
    create table {name}_a partition of {name} for values in ('p0'); create table {name}_b partition of {name} default;
    insert into {name} table {name}_old; drop table {name}_old";

struct OpenSource {
    source: Postgres,
    runtime: Runtime,
}

impl OpenSource {
    fn new(user: &str, table: &str) -> Self {
        let url = replace_user(&get_primary_url(), user);
        let config = toml::from_str(&format!("url = '{url}'\ntable = '{table}'\nid = 'id'")).unwrap();
        let runtime = Runtime::new().unwrap();
        Self { source: runtime.block_on(Postgres::connect(&config)).unwrap(), runtime }
    }

    /// The errors of `fetch_documents`, `find_existing_ids` and `count_documents`.
    fn list_errors(&self) -> Vec<String> {
        let source = &self.source;
        let errors = self.runtime.block_on(async {
            [
                source.fetch_documents(&["p1"]).await.err(),
                source.find_existing_ids(&["p1"]).await.err(),
                source.count_documents().await.err(),
            ]
        });
        errors.into_iter().flatten().map(|error| error.to_string()).collect()
    }

    fn list_open_transactions(&self) -> Vec<String> {
        self.runtime.block_on(self.source.list_open_transactions()).unwrap()
    }
}

/// Opens the table as the superuser, and a view over it as a role that may read only the view.
fn open_table_and_view(env: &TestEnvironment) -> [OpenSource; 2] {
    env.execute_sql(
        "create view {name}_view as select id, doc from {name}; grant select on {name}_view to {name}",
    );
    [OpenSource::new("postgres", &env.name), OpenSource::new(&env.name, &format!("{}_view", env.name))]
}

/// `; ` separates transactions, and `;` statements of one transaction.
fn run_transactions(env: &TestEnvironment, sql: &str) {
    for transaction in sql.replace("RELOAD", RELOAD).split("; ") {
        env.execute_sql(transaction);
    }
}

fn create_environment(setup: &str) -> Arc<TestEnvironment> {
    let env = TestEnvironment::new();
    env.execute_sql(RELOAD).execute_sql(setup);
    env
}

#[test]
fn reads_fail_after_a_truncation_a_drop_or_a_swap() {
    for (setup, change) in [
        ("", "truncate {name}"),
        ("", "truncate {name}; RELOAD"),
        ("", "truncate {name};RELOAD;analyze {name}"),
        ("", "truncate {name}; alter table {name} add note text; RELOAD"),
        ("", "drop table {name} cascade"),
        (
            "",
            "alter table {name} rename to {name}_old;create table {name} as table {name}_old;alter table {name}_old owner to {name}",
        ),
        (PARTITION, "truncate {name}_a"),
        (PARTITION, "drop table {name}_a"),
        (PARTITION, "alter table {name} detach partition {name}_a;alter table {name}_a owner to {name}"),
    ] {
        let env = create_environment(setup);
        let _role = use_unprivileged_role(&env);
        let sources = open_table_and_view(&env);
        run_transactions(&env, change);
        for source in sources {
            let errors = source.list_errors();
            let count =
                errors.iter().filter(|error| error.contains("the source changed during the run")).count();
            assert_eq!(count, 3, "{change}: {errors:?}");
        }
    }
}

#[test]
fn a_rewrite_or_a_column_change_raises_the_revision_and_reads_continue() {
    for (setup, changes) in [
        (
            "",
            &[
                "vacuum full {name}",
                "update {name} set version = 2 where id = 'p0'; vacuum (full, analyze) {name}",
                "cluster {name} using {name}_pkey",
                "alter table {name} alter version type int; alter table {name} alter version set not null",
                "alter table {name} add rank float default random()",
                "alter table {name} rename rank to score",
                "alter table {name} drop score",
            ][..],
        ),
        (PARTITION, &["vacuum full {name}_a", "alter table {name} alter version type int"]),
    ] {
        let env = create_environment(setup);
        let _role = use_unprivileged_role(&env);
        let sources = open_table_and_view(&env);
        for change in changes {
            let revisions = sources.each_ref().map(|open| open.source.get_schema_revision());
            run_transactions(&env, change);
            for (open, revision) in sources.iter().zip(revisions) {
                assert_eq!(open.list_errors(), [""; 0], "{change}");
                assert!(open.source.get_schema_revision() > revision, "{change}");
            }
        }
        let revision = sources[0].source.get_schema_revision();
        run_transactions(&env, "delete from {name}; vacuum analyze {name}; RELOAD");
        assert_eq!((sources[0].list_errors(), sources[0].source.get_schema_revision()), (vec![], revision));
    }
}

#[test]
fn a_table_that_leaves_the_allow_list_during_a_run_fails_the_reads() {
    for (change, expected) in [
        ("alter table {name} enable row level security", "row-level security"),
        ("alter table {name} set unlogged", "unlogged"),
    ] {
        let env = create_environment("");
        let _role = use_unprivileged_role(&env);
        env.execute_sql("grant select on {name} to {name}");
        let source = OpenSource::new(&env.name, &env.name);
        env.execute_sql(change);
        let errors = source.list_errors();
        assert_eq!(errors.iter().filter(|error| error.contains(expected)).count(), 3, "{errors:?}");
    }
}

#[test]
fn a_truncation_before_the_recheck_makes_the_run_incomplete() {
    let env = TestEnvironment::with_products(20);
    env.put_row("missing", 1, "{}");
    let _proxy = Proxy::intercept_once(&env, Request::is_get, |env, request| {
        env.execute_sql("truncate {name}");
        request.forward()
    });
    env.run("audit --depth full").assert_status("incomplete").assert_output_contains("was truncated");
}

#[test]
fn an_unprivileged_role_lists_only_the_transactions_that_write_to_the_source() {
    let (env, other) = (create_environment(PARTITION), create_environment(""));
    let _role = use_unprivileged_role(&env);
    let [_, source] = open_table_and_view(&env);
    let mut client = connect(&get_primary_url());
    let (table, other_table) = (&env.name, &other.name);
    client
        .batch_execute(&format!("begin; select from {table} for key share; delete from {other_table}"))
        .unwrap();
    assert_eq!(source.list_open_transactions(), [""; 0]);

    client.batch_execute(&format!("update {table}_a set version = 2")).unwrap();
    let first = source.list_open_transactions();
    client.batch_execute(&format!("commit; begin; lock table {table}")).unwrap();
    let second = source.list_open_transactions();
    client.batch_execute("rollback").unwrap();
    assert!(!first.is_empty() && !second.is_empty() && first != second, "{first:?} {second:?}");
    crate::common::wait_until("no transaction is listed", || source.list_open_transactions().is_empty());
}

#[test]
fn reads_continue_after_partition_maintenance_that_loses_no_row() {
    let env = create_environment(PARTITION);
    env.execute_sql(
        "create table {name}_c partition of {name} for values in ('c');
         create table {name}_d partition of {name} for values in ('d')",
    );
    let _role = use_unprivileged_role(&env);
    let sources = open_table_and_view(&env);
    for change in [
        "drop table {name}_c",
        "alter table {name} detach partition {name}_d",
        "drop table {name}_d",
        "alter table {name}_a rename to {name}_e",
    ] {
        env.execute_sql(change);
        for source in &sources {
            assert_eq!(source.list_errors(), [""; 0], "{change}");
        }
    }
}

#[test]
fn a_replaced_function_or_a_changed_composite_type_raises_the_revision() {
    let env = create_environment("");
    let _schema = Cleanup(env.clone(), "drop schema {name} cascade");
    env.execute_sql(
        "create schema {name}; create type {name}.size as (width int);
         create function {name}.get_rank() returns int language sql as 'select 1';
         create view {name}.ranked as select id, {name}.get_rank(), null::{name}.size as size from {name}",
    );
    let open = OpenSource::new("postgres", &format!("{}.ranked", env.name));
    for change in [
        "create or replace function {name}.get_rank() returns int language sql as 'select 2'",
        "alter type {name}.size rename attribute width to height",
    ] {
        let revision = open.source.get_schema_revision();
        env.execute_sql(change);
        assert_eq!(open.list_errors(), [""; 0], "{change}");
        assert!(open.source.get_schema_revision() > revision, "{change}");
    }
}

#[test]
fn the_oids_of_a_scanned_server_that_is_not_a_replica_are_not_used_on_the_primary() {
    let env = TestEnvironment::new();
    let (mut client, _database) = use_new_database(&env, "");
    let setup = "create table first (id text, version int, doc text); create table second (like first);
                 create view products as table second";
    client.batch_execute(setup).unwrap();
    drop(client);
    // In the copy, the OID of the scanned table is that of an unlogged table which the view does not read.
    env.execute_sql("create database {name}_copy template {name}");
    let _copy = Cleanup(env.clone(), "drop database {name}_copy with (force)");
    let confirm_url = format!("{}/{}_copy", get_primary_url().rsplit_once('/').unwrap().0, env.name);
    let change = "create or replace view products as table first; alter table second set unlogged";
    connect(&confirm_url).batch_execute(change).unwrap();
    env.set_job_keys(&format!("source.table = 'products'\nsource.confirm_url = '{confirm_url}'"));
    env.run("audit --depth full").assert_status("in_sync");
}
