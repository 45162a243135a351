//! A second cluster: as a logical subscriber, after a restore from files, and with prepared transactions.

use std::process::Command;

use parking_lot::Mutex;
use trueup::source::Source;
use trueup::source::postgres::Postgres;

use crate::common::wait_until;
use crate::postgres_support::{Cleanup, connect, get_primary_url};
use crate::support::{TestEnvironment, create_product, get_server_url};

const SERVER_NAME: &str = "postgresql-standalone";
/// Locked by each test, because one restarts the server.
static STANDALONE: Mutex<()> = Mutex::new(());

fn get_url() -> String {
    get_server_url("TRUEUP_TEST_POSTGRES_STANDALONE")
}

fn execute(env: &TestEnvironment, sql: &str) {
    connect(&get_url()).batch_execute(&sql.replace("{name}", &env.name)).unwrap();
}

/// Creates the environment's table on the standalone server, and makes the job read it.
fn create_table(env: &TestEnvironment) {
    execute(
        env,
        "create table {name} (id text primary key, version bigint, doc jsonb) with (autovacuum_enabled = off)",
    );
    env.set_job_keys(&format!("source.url = '{}'", get_url()));
}

/// `action` is `backup` or `restore`, which the server's start script performs while it is stopped.
fn restart_with(action: &str) {
    std::fs::write(format!("{}/{SERVER_NAME}/{action}", get_server_url("TRUEUP_SERVERS_RUN")), "").unwrap();
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/servers"));
    assert!(command.args(["restart", SERVER_NAME]).status().unwrap().success());
}

#[test]
fn a_logical_subscriber_refuses_a_repair() {
    let (_server, env) = (STANDALONE.lock(), TestEnvironment::with_products(20));
    let _publication = Cleanup(env.clone(), "drop publication {name}");
    env.execute_sql("create publication {name} for table {name}");
    create_table(&env);
    execute(&env, "create view {name}_view as table {name}");
    execute(
        &env,
        &format!("create subscription {{name}} connection '{}' publication {{name}}", get_primary_url()),
    );
    let (mut client, all_rows) = (connect(&get_url()), format!("table {}", env.name));
    wait_until("the subscriber has the rows", || client.query(&all_rows, &[]).unwrap().len() == 20);
    execute(&env, "alter subscription {name} disable");
    env.load_documents([create_product(20)]);

    env.set_job_keys("repair.orphans = 'delete'");
    let (table_repair, audit) = (env.run("repair"), env.run("audit"));
    let view_repair = env.set_job_keys("source.table = '{name}_view'").run("repair");
    execute(&env, "drop subscription {name}");
    for output in [table_repair, view_repair] {
        output.assert_usage_error(&["logical subscription", "source.authoritative"]);
    }
    audit.assert_status("drift").assert_output_contains("logical subscription");
    assert_eq!(env.list_copies().len(), 21);
}

#[test]
fn a_restore_from_files_drops_the_ledger() {
    let (_server, env) = (STANDALONE.lock(), TestEnvironment::new());
    env.index_documents(1, (0..3_000).map(|n| (format!("p{n}"), r#"{"price": 1}"#.to_owned())));
    create_table(&env);
    execute(&env, r#"insert into {name} select 'p' || n, 1, '{"price": 1}' from generate_series(0, 2999) n"#);
    // The same transaction id writes the row in both histories.
    let set_price = |price: u32| {
        let sql = format!(
            "update {} set doc = '{{\"price\": {price}}}' where id = 'p7' returning xmin::text",
            env.name
        );
        connect(&get_url()).query_one(&sql, &[]).unwrap().get::<_, String>(0)
    };
    restart_with("backup");
    let first_transaction_id = set_price(1);
    env.run("audit --state state").assert_status("in_sync");
    env.run("audit --state state").assert_status("in_sync").assert_field("trusted", 2_000);

    restart_with("restore");
    assert_eq!(set_price(2), first_transaction_id);
    let output =
        env.run("audit --state state").assert_findings(&["p7 mismatched found"]).assert_field("trusted", 0);
    assert!(output.get_field("ledger_unused").to_string().contains("restored"), "{}", output.format_output());
}

#[test]
fn a_transaction_keeps_its_name_when_it_is_prepared() {
    let (_server, env, runtime) =
        (STANDALONE.lock(), TestEnvironment::new(), tokio::runtime::Runtime::new().unwrap());
    create_table(&env);
    let config =
        toml::from_str(&format!("url = '{}'\ntable = '{}'\nid = 'id'", get_url(), env.name)).unwrap();
    let source = runtime.block_on(Postgres::connect(&config)).unwrap();
    let list_transactions = || runtime.block_on(source.list_open_transactions()).unwrap();
    let mut client = connect(&get_url());
    client.batch_execute(&format!("begin; insert into {} values ('a', 1, '{{}}')", env.name)).unwrap();
    let open = list_transactions();
    client.batch_execute("prepare transaction 'order'").unwrap();
    let prepared = list_transactions();
    client.batch_execute("commit prepared 'order'").unwrap();
    assert_eq!((open.len(), prepared, list_transactions()), (1, open, vec![]));
}
