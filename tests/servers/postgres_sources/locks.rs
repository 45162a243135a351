//! What a run leaves running or locked on the server.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use super::support::{connect, count_active_statements, get_primary_url};
use crate::common::wait_until;
use crate::support::{TestEnvironment, create_product};

#[test]
fn a_timeout_or_a_signal_cancels_the_running_statement() {
    let mut client = connect(&get_primary_url());
    for uses_signal in [true, false] {
        let env = TestEnvironment::with_products(1);
        env.remove_job_key("source.table")
            .set_job_keys("source.query = 'select t.* from {name} t, pg_sleep(600)'");
        if !uses_signal {
            env.set_job_keys("source.timeout = '5s'");
        }
        let running = env.start("audit");
        let statement = format!("{} t, pg_sleep", env.name);
        wait_until("the statement sleeps", || {
            let sql = "select from pg_stat_activity where wait_event = 'PgSleep' and strpos(query, $1) > 0";
            !client.query(sql, &[&statement]).unwrap().is_empty()
        });
        if uses_signal {
            running.send_signal("TERM");
        }
        running.wait().assert_exit_code(3);
        wait_until("the statement has ended", || count_active_statements(&mut client, &statement) == 0);
    }
}

/// Starts a scan of about 20 seconds, runs `change` during it, and checks the verdict.
fn assert_scan_yields_to(change: &str, table: &str) {
    let env = TestEnvironment::with_index(serde_json::json!({"mappings": {"dynamic": false}}));
    // More than the socket buffers hold.
    env.load_documents(
        (0..4_000).map(|n| (create_product(n).0, serde_json::json!({"text": "x".repeat(1_800)}))),
    );
    env.execute_sql(
        "create view {name}_view as table {name}; update {name} set doc = '{}' where id in ('p0', 'p3999')",
    );
    let running =
        env.set_job_keys(&format!("source.table = '{table}'")).start("audit --depth full --rate 200");
    let is_scanning = "select from pg_stat_activity where application_name = 'trueup' and xact_start < now() - interval '1s' \
                       and (query like 'copy (%{name}%' or query = 'rollback to chunk')";
    wait_until("the scan has begun", || !env.query(is_scanning).is_empty());
    env.execute_sql("set lock_timeout = '8s'").execute_sql(change);
    running
        .wait()
        .assert_findings(&["p0 mismatched found", "p3999 mismatched found"])
        .assert_field("source_count", 4_000)
        .assert_field("settled", 0);
}

#[test]
fn a_scan_of_a_table_releases_its_lock_and_keeps_its_snapshot() {
    assert_scan_yields_to("alter table {name} add note text; update {name} set note = 'moved'", "{name}");
}

#[test]
fn a_scan_of_a_table_restarts_after_a_rewrite() {
    assert_scan_yields_to("vacuum full {name}", "{name}");
}

#[test]
fn a_scan_of_a_view_releases_its_lock_and_restarts() {
    assert_scan_yields_to("alter table {name} add note text", "{name}_view");
}

#[test]
fn a_scan_of_a_frequently_refreshed_materialized_view_completes() {
    let env = TestEnvironment::with_index(serde_json::json!({"mappings": {"dynamic": false}}));
    env.load_documents(
        (0..4_000).map(|n| (create_product(n).0, serde_json::json!({"text": "x".repeat(1_800)}))),
    );
    env.execute_sql("create materialized view {name}_copy as table {name}")
        .set_job_keys("source.table = '{name}_copy'");
    let (mut client, refresh) =
        (connect(&get_primary_url()), format!("refresh materialized view {}_copy", env.name));
    let (sender, receiver) = channel::<()>();
    let refresher = std::thread::spawn(move || {
        while receiver.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout) {
            client.batch_execute(&refresh).unwrap();
        }
    });
    let output = env.run("audit --depth full --rate 800");
    drop(sender);
    refresher.join().unwrap();
    output
        .assert_status("in_sync")
        .assert_output_contains("blocks `refresh materialized view`")
        .assert_field("source_count", 4_000);
}
