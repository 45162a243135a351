//! PgBouncer in transaction mode, with one server connection.

use parking_lot::Mutex;

use crate::common::wait_until;
use crate::postgres_support::{
    Cleanup, connect, count_active_statements, create_large_environment, get_primary_url,
};
use crate::support::{TestEnvironment, get_server_url};

/// Locked by each test, because they share the one server connection.
static POOL: Mutex<()> = Mutex::new(());

fn use_pooler(env: &TestEnvironment) -> &TestEnvironment {
    env.set_job_keys(&format!(
        "source = {{url = '{}', timeout = '60s'}}",
        get_server_url("TRUEUP_TEST_PGBOUNCER")
    ))
}

#[test]
fn an_enum_column_works_on_every_run_and_no_session_state_remains() {
    let (_pool, env) = (POOL.lock(), TestEnvironment::with_products(3));
    let _type = Cleanup(env.clone(), "drop type {name}_state cascade");
    env.execute_sql("create type {name}_state as enum ('on'); alter table {name} add state {name}_state");
    for version in 2..6 {
        env.put_row(
            "p0",
            version,
            crate::support::create_product(0).1.to_string().replace("item", &format!("v{version}")),
        );
        use_pooler(&env).run("repair --depth full").assert_status("repaired");
    }
    let leaked = "select name from pg_prepared_statements union all \
                  select name from pg_settings where source = 'session' and name <> 'application_name'";
    let messages = connect(&get_server_url("TRUEUP_TEST_PGBOUNCER")).simple_query(leaked).unwrap();
    assert!(
        !messages.iter().any(|message| matches!(message, postgres::SimpleQueryMessage::Row(_))),
        "{messages:?}"
    );
}

#[test]
fn a_large_table_is_scanned_with_a_pool_size_of_one() {
    let (_pool, env) = (POOL.lock(), create_large_environment());
    env.execute_sql(
        "create view {name}_view as table {name}; update {name} set doc = '{}' where id = 'p3999'",
    );
    for table in ["{name}", "{name}_view"] {
        let output =
            use_pooler(&env).set_job_keys(&format!("source.table = '{table}'")).run("audit --depth full");
        output.assert_findings(&["p3999 mismatched found"]).assert_field("source_count", 4_000);
    }
}

#[test]
fn a_timeout_cancels_the_statement_behind_the_pooler() {
    let (_pool, env) = (POOL.lock(), TestEnvironment::with_products(1));
    use_pooler(&env).remove_job_key("source.table");
    env.set_job_keys("source = {timeout = '5s', query = 'select t.* from {name} t, pg_sleep(600)'}");
    env.run("audit").assert_exit_code(3).assert_output_contains("source.timeout");
    let mut client = connect(&get_primary_url());
    wait_until("the statement has ended", || count_active_statements(&mut client, &env.name) == 0);
}
