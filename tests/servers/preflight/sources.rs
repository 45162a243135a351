//! Nothing is written from a source that is behind, uncommitted or changing.

use std::sync::Mutex;

use serde_json::{Value, json};

use super::{create_table, index_rows, update_rows};
use crate::support::proxy::Request;
use crate::support::{Proxy, TestEnvironment, get_server_url, search};

fn begin_transaction(env: &TestEnvironment, statements: &str) -> postgres::Client {
    let mut client =
        postgres::Client::connect(&get_server_url("TRUEUP_TEST_POSTGRES"), postgres::NoTls).unwrap();
    client.batch_execute(&format!("begin; {}", statements.replace("{name}", &env.name))).unwrap();
    client
}

/// The application has indexed an update and an insert, and has not committed them.
fn index_before_commit(env: &TestEnvironment) -> postgres::Client {
    env.set_job_keys("index.versioning = 'internal'\nrepair.orphans = 'delete'");
    env.load_documents((0..20).map(|n| (format!("p{n}"), json!({"price": 1}))));
    let statements = r#"update {name} set doc = '{"price": 2}' where id = 'p0'; insert into {name} values ('new', 1, '{"price": 2}')"#;
    let client = begin_transaction(env, statements);
    ["p0", "new"].into_iter().for_each(|id| env.put_copy(id, 1, r#"{"price": 2}"#));
    client
}

#[test]
fn copies_of_an_open_transaction_stay_until_it_rolls_back() {
    let env = TestEnvironment::new();
    let mut transaction = index_before_commit(&env);
    transaction.batch_execute(&format!("delete from {} where id = 'p1'", env.name)).unwrap();
    search::send_json("DELETE", &format!("{}/_doc/p1?refresh=true", env.get_index_name(1)), &Value::Null);
    let output = env
        .set_job_keys("source.timeout = '3s'")
        .run("repair")
        .assert_status("drift")
        .assert_field("refusals.0.guard", "open_transaction");
    output.assert_findings(&["p0 mismatched refused", "new orphaned refused", "p1 missing refused"]);
    transaction.batch_execute("rollback").unwrap();
    env.run("repair").assert_status("repaired").assert_findings(&[
        "p0 mismatched repaired",
        "new orphaned repaired",
        "p1 missing repaired",
    ]);
}

#[test]
fn a_repair_waits_for_the_commit_and_then_writes_nothing() {
    let env = TestEnvironment::new();
    let mut transaction = index_before_commit(&env);
    let mut running = env.start("repair");
    let log = std::io::BufRead::lines(std::io::BufReader::new(running.child.stderr.as_mut().unwrap()));
    assert!(log.map(Result::unwrap).any(|line| line.contains("open transactions")));
    transaction.batch_execute("commit").unwrap();
    running.wait().assert_exit_code(0);
    assert_eq!((env.get_write_count(), env.get_copy("new")), (22, json!({"price": 2})));
}

#[test]
fn a_transaction_on_another_table_delays_nothing() {
    let (env, other) = (TestEnvironment::with_products(3), TestEnvironment::with_products(1));
    let _transaction = begin_transaction(&other, "delete from {name}");
    env.execute_sql("update {name} set version = 2, doc = '{}' where id = 'p0'");
    env.run("repair --timeout 60s").assert_status("repaired");
}

#[test]
fn nothing_is_written_from_a_source_that_was_restored_from_a_backup() {
    let env = create_table("n as price", 100, json!({}));
    index_rows(&env, "true", |row| row);
    env.execute_sql("update {name} set price = 0, updated_at = updated_at - interval '1 day' where id <= 3");
    env.execute_sql("delete from {name} where id = 100")
        .set_job_keys("repair.orphans = 'delete'")
        .write_file("ids.txt", "100");
    for command in ["repair", "repair --ids ids.txt", "rebuild"] {
        env.run(command).assert_status("drift").assert_field("refusals.0.guard", "source_behind");
    }
    assert_eq!(env.get_write_count(), 100);
}

#[test]
fn writes_stop_when_a_selected_column_is_renamed() {
    let env = create_table("'title' as title, n as price", 2_000, json!({}));
    index_rows(&env, "true", |row| row);
    update_rows(&env, "title = 'new'", "true");
    env.set_job_keys("document.fields = ['id', 'updated_at', 'title', 'price']");
    let pending_statement = Mutex::new(Some("alter table {name} rename price to amount"));
    let _proxy = Proxy::intercept_all(&env, move |env, request| {
        if request.is_bulk()
            && let Some(statement) = pending_statement.lock().unwrap().take()
        {
            env.execute_sql(statement);
        }
        request.forward()
    });
    env.run("repair --allow-writes 2000").assert_status("drift").assert_output_contains("erase `price`");
    let query = json!({"query": {"exists": {"field": "price"}}});
    env.list_copies();
    assert_eq!(
        crate::support::search::send_json("POST", &format!("{}/_count", env.name), &query)["count"],
        2_000
    );
}

#[test]
fn unplanned_deletes_count_against_max_share_and_are_reported_as_deletes() {
    for (condition, expected_count) in [("id > 1", 900), ("id = 2", 899)] {
        let env = create_table("n as price", 900, json!({}));
        index_rows(&env, "true", |row| row);
        update_rows(&env, "price = 0", "id <= 120");
        let _proxy = Proxy::intercept_once(&env, Request::is_bulk, move |env, request| {
            env.execute_sql(&format!("delete from {{name}} where {condition}"));
            request.forward()
        });
        let output = env.set_job_keys("repair.orphans = 'delete'").run("repair --allow-writes 900");
        if expected_count == 899 {
            output.assert_status("repaired").assert_field("deleted", 1).assert_field("drift.orphaned", 1);
            assert_eq!(env.list_copies().len(), expected_count);
        } else {
            output.assert_status("drift").assert_field("refusals.0.guard", "deletes");
            assert!(env.list_copies().len() >= expected_count - 90);
        }
    }
}
