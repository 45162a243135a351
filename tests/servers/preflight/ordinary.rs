//! Ordinary drift, which the preflight must not refuse.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{create_table, index_rows, update_rows, with_field};
use crate::support::TestEnvironment;

fn create_catalog(row_count: u32) -> Arc<TestEnvironment> {
    let env =
        create_table("'item ' || n as name, n as price, 'tenant-' || n % 5 as tenant", row_count, json!({}));
    index_rows(&env, "true", |row| row);
    env.set_job_keys("repair.orphans = 'delete'");
    env
}

#[track_caller]
fn assert_repairs(env: &TestEnvironment, count: u64) {
    env.run_without_report("check", "--repair").assert_exit_code(0);
    env.run("repair --depth full --allow-writes 500")
        .assert_status("repaired")
        .assert_field("outcomes.repaired", count)
        .assert_field("refusals", json!([]));
}

#[test]
fn a_long_outage_is_repaired() {
    let env = create_catalog(300);
    update_rows(&env, "price = price + 1, name = 'new ' || name", "id > 10");
    env.execute_sql(
        "insert into {name} select id + 300, updated_at, name, price, tenant from {name} where id > 100",
    );
    env.execute_sql("delete from {name} where id % 7 = 0 and id <= 300");
    assert_repairs(&env, 491);
}

#[test]
fn a_new_tenant_during_an_outage_is_repaired() {
    let env = create_catalog(300);
    env.execute_sql(
        "insert into {name} select n, now(), 'item', n, 'tenant-new' from generate_series(301, 350) n",
    );
    assert_repairs(&env, 50);
}

#[test]
fn a_deleted_customer_and_a_purge_of_old_ids_are_repaired() {
    let env = create_catalog(300);
    env.execute_sql("delete from {name} where tenant = 'tenant-3'");
    assert_repairs(&env, 60);
    env.execute_sql("delete from {name} where id <= 100");
    assert_repairs(&env, 80);
}

#[test]
fn a_new_column_is_backfilled_once_the_indexer_writes_it() {
    let env = create_catalog(300);
    env.execute_sql("alter table {name} add colour text default 'red'");
    index_rows(&env, "id in (5, 6)", |row| row);
    assert_repairs(&env, 298);
}

#[test]
fn corrupted_copies_are_repaired_in_an_index_larger_than_the_sample() {
    let env = create_catalog(5_000);
    index_rows(&env, "id % 20 = 0", |row| with_field(row, "price", -1));
    assert_repairs(&env, 250);
}

#[test]
fn a_tiny_index_and_an_empty_one_are_repaired() {
    let env = create_catalog(3);
    index_rows(&env, "true", |row| with_field(row, "name", Value::Null));
    assert_repairs(&env, 3);
    let env = create_table("n as price, n > 5 as is_new", 50, json!({}));
    env.run("repair").assert_status("drift").assert_field("refusals.0.guard", "writes");
    env.run("repair --allow-writes 50").assert_status("repaired");
}

#[test]
fn an_ignored_counter_is_preserved_and_does_not_block_a_create() {
    let env = create_table("n as price", 50, json!({}));
    index_rows(&env, "id < 50", |row| with_field(row, "views", 7));
    update_rows(&env, "price = 0", "id = 1");
    assert_repairs(env.set_job_keys("document.ignore = ['views']"), 2);
    assert_eq!(env.get_copy("1")["views"], 7);
}

#[test]
fn expired_documents_that_are_ignored_do_not_contradict_internal_versions() {
    let env = create_catalog(600);
    env.execute_sql("delete from {name} where id > 100").set_job_keys("repair.orphans = 'ignore'");
    update_rows(&env, "price = 0", "id = 1");
    env.run("repair").assert_status("repaired");
}
