//! Which relations a repair may write from.

use super::support::{Cleanup, use_unprivileged_role};
use crate::support::TestEnvironment;

const HIDE_ROWS: &str =
    "alter table {name} enable row level security; create policy tenant_rows on {name} using (id <> 'p0')";

#[track_caller]
fn assert_audit_only(env: &TestEnvironment, fragments: &[&str]) {
    let write_count = env.get_write_count();
    env.run("repair").assert_usage_error(fragments).assert_output_contains("source.authoritative");
    assert_eq!(env.get_write_count(), write_count);
    let limitations = env.run("audit").get_field("source_limitations").to_string();
    let diagnoses = env.run_without_report("check", "--json").stdout;
    assert!(
        fragments.iter().all(|fragment| limitations.contains(fragment) && diagnoses.contains(fragment)),
        "{limitations} {diagnoses}"
    );
}

#[test]
fn row_level_security_refuses_a_repair_and_is_named_in_the_verdict() {
    let env = TestEnvironment::with_products(20);
    let _role = use_unprivileged_role(&env);
    env.set_job_keys("repair.orphans = 'delete'")
        .execute_sql(HIDE_ROWS)
        .execute_sql("grant select on {name} to {name}");
    assert_audit_only(&env, &["row-level security", "tenant_rows"]);
    env.run("audit").assert_output_contains("tenant_rows");
    env.execute_sql("alter role {name} bypassrls").run("repair").assert_status("in_sync");
}

#[test]
fn row_level_security_is_evaluated_for_the_owner_of_a_view_or_a_security_definer_function() {
    let env = TestEnvironment::with_products(20);
    let _role = use_unprivileged_role(&env);
    env.execute_sql(HIDE_ROWS).execute_sql(
        "create view {name}_view as table {name};
         create function {name}_rows() returns setof {name} language plpgsql security definer
             as 'begin return query table {name}; end';
         create view {name}_call as select * from {name}_rows();
         grant select on {name}, {name}_view, {name}_call to {name}",
    );
    // The policy applies to the job's role, and not to the superuser that owns these.
    for view in ["view", "call"] {
        env.set_job_keys(&format!("source.table = '{{name}}_{view}'")).run("repair").assert_status("in_sync");
    }
    env.set_job_keys(&format!("source.url = '{}'", super::support::get_primary_url()));
    env.execute_sql("alter view {name}_view owner to {name}; alter function {name}_rows owner to {name}");
    for view in ["view", "call"] {
        assert_audit_only(env.set_job_keys(&format!("source.table = '{{name}}_{view}'")), &["tenant_rows"]);
    }
}

#[test]
fn a_materialized_view_is_found_behind_views_and_functions() {
    let env = TestEnvironment::with_products(20);
    env.execute_sql(
        "create materialized view {name}_copy as table {name}; create view {name}_view as table {name}_copy;
         create function {name}_doc({name}) returns jsonb language plpgsql
             as 'begin return (select doc from {name}_copy where id = $1.id); end'",
    );
    env.put_row("p0", 2, "{}");
    for table in ["copy", "view"] {
        assert_audit_only(
            env.set_job_keys(&format!("source.table = '{{name}}_{table}'")),
            &["materialized view", "_copy"],
        );
    }
    env.remove_job_key("source.table")
        .set_job_keys("source.query = 'select id, version, {name}_doc(t) as doc from {name} t'");
    assert_audit_only(&env, &["materialized view"]);
    env.execute_sql("refresh materialized view {name}_copy");
    env.set_job_keys("source.authoritative = true")
        .run("repair")
        .assert_status("repaired")
        .assert_output_contains("materialized view");
}

#[test]
fn an_unlogged_partition_and_a_foreign_child_table_refuse_a_repair() {
    let env = TestEnvironment::with_products(3);
    let _wrapper = Cleanup(env.clone(), "drop schema {name} cascade");
    env.execute_sql(
        "create schema {name}; create extension file_fdw schema {name}; create server {name} foreign data wrapper file_fdw;
         create foreign table {name}.child () inherits (public.{name}) server {name} options (filename '/dev/null');
         create table {name}.parent (like public.{name}) partition by list (version);
         create table {name}.logged partition of {name}.parent for values in (1);
         create unlogged table {name}.cache partition of {name}.parent default;
         insert into {name}.parent table public.{name}",
    );
    assert_audit_only(&env, &["foreign table", "child"]);
    assert_audit_only(env.set_job_keys("source.table = '{name}.parent'"), &["unlogged", "cache"]);
    // A partition that the query never reads is not part of the source.
    env.remove_job_key("source.table")
        .set_job_keys("source.query = 'select * from {name}.parent where version = 1'");
    env.run("repair").assert_status("in_sync").assert_field("source_limitations", serde_json::json!([]));
}

#[test]
fn a_materialized_view_that_only_a_late_row_reaches_stops_the_repair() {
    let env = TestEnvironment::with_products(200);
    env.execute_sql(
        "create materialized view {name}_copy as select id, '{}'::jsonb as doc from {name};
         create function {name}_doc({name}) returns jsonb language plpgsql as $$begin
             if $1.id = 'p199' then return (select doc from {name}_copy where id = $1.id); end if;
             return $1.doc;
         end$$",
    );
    env.remove_job_key("source.table")
        .set_job_keys("source.query = 'select id, version, {name}_doc(t) as doc from {name} t'");
    env.run("repair --depth full").assert_status("incomplete").assert_output_contains("materialized view");
    assert_eq!(env.get_write_count(), 200);
}
