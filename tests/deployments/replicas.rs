//! Replicas that are paused, disconnected, balanced, or that cancel statements.

use std::sync::Arc;
use std::thread::{sleep, spawn};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use crate::common::wait_until;
use crate::postgres_support::{
    connect, create_large_environment, get_primary_url, replace_user, use_unprivileged_role,
};
use crate::support::{Proxy, TestEnvironment, create_product, get_server_url, relay};

static REPLICA: Mutex<()> = Mutex::new(());

/// Exclusive use of the replica, which is restored to its defaults afterwards.
struct Replica {
    url: String,
    _lock: MutexGuard<'static, ()>,
}

impl Replica {
    /// Makes the job scan the replica, once that has the environment's rows.
    fn acquire(env: &TestEnvironment) -> Self {
        let replica = Self { _lock: REPLICA.lock(), url: get_replica_url() };
        env.set_job_keys(&format!("source.url = '{}'", replica.url)).wait_for_replica();
        replica
    }

    fn configure(&self, change: &str) {
        let mut client = connect(&self.url);
        client.batch_execute(&format!("alter system {change}")).unwrap();
        client.batch_execute("select pg_reload_conf()").unwrap();
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        resume_replay();
    }
}

fn get_replica_url() -> String {
    get_server_url("TRUEUP_TEST_POSTGRES_REPLICA")
}

fn pause_replay() {
    let mut client = connect(&get_replica_url());
    client.batch_execute("select pg_wal_replay_pause()").unwrap();
    let is_paused = "select pg_get_wal_replay_pause_state() = 'paused'";
    wait_until("replay is paused", || client.query_one(is_paused, &[]).unwrap().get(0));
}

fn resume_replay() {
    connect(&get_replica_url()).batch_execute("select pg_wal_replay_resume()").unwrap();
}

fn confirm_on_primary(env: &TestEnvironment) -> &TestEnvironment {
    env.set_job_keys(&format!("source.confirm_url = '{}'", get_primary_url()))
}

#[test]
fn a_scan_waits_until_the_replica_has_the_primary_position() {
    let env = TestEnvironment::with_products(20);
    let _replica = Replica::acquire(&env);
    pause_replay();
    env.put_row("p0", 2, "{}");
    confirm_on_primary(&env).set_job_keys("source.timeout = '3s'");
    for command in ["audit --depth full", "audit --depth counts"] {
        env.run(command).assert_status("incomplete").assert_output_contains("replay is paused");
    }
    let running = env.set_job_keys("source.timeout = '90s'").start("audit --depth full");
    sleep(Duration::from_secs(2));
    resume_replay();
    running.wait().assert_findings(&["p0 stale found"]);
}

#[test]
fn a_paused_replica_without_confirm_url_gives_no_verdict() {
    let env = TestEnvironment::with_products(20);
    let replica = Replica::acquire(&env);
    env.set_job_keys("source.timeout = '3s'")
        .run("audit")
        .assert_status("in_sync")
        .assert_output_contains("is a replica");
    pause_replay();
    env.load_documents([create_product(20)]);
    let mut client = connect(&replica.url);
    let has_received = "select pg_last_wal_receive_lsn() > pg_last_wal_replay_lsn()";
    wait_until("the replica has received the change", || client.query_one(has_received, &[]).unwrap().get(0));
    env.run("audit").assert_status("incomplete").assert_output_contains("its lag is").assert_findings(&[]);
    env.start_with_input("audit --ids -", b"p20\n")
        .wait()
        .assert_status("incomplete")
        .assert_output_contains("its lag is");
    env.run_without_report("check", "").assert_exit_code(3).assert_output_contains("replay is paused");
}

#[test]
fn a_disconnected_replica_gives_no_verdict_and_an_unprivileged_role_gets_a_limitation() {
    let env = TestEnvironment::with_products(3);
    let _role = use_unprivileged_role(&env);
    let replica = Replica::acquire(env.execute_sql("grant select on {name} to {name}"));
    env.set_job_keys(&format!(
        "source = {{url = '{}', timeout = '3s'}}",
        replace_user(&replica.url, &env.name)
    ));
    env.run("audit").assert_status("in_sync").assert_output_contains("pg_read_all_stats");

    let mut client = connect(&replica.url);
    let original: String = client.query_one("show primary_conninfo", &[]).unwrap().get(0);
    let mut count_receivers = || client.query("select from pg_stat_wal_receiver", &[]).unwrap().len();
    replica.configure("set primary_conninfo = ''");
    wait_until("the replica is disconnected", || count_receivers() == 0);
    let output = env.set_job_keys(&format!("source.url = '{}'", replica.url)).run("audit");
    replica.configure(&format!("set primary_conninfo = $${original}$$"));
    wait_until("the replica is connected", || count_receivers() == 1);
    output.assert_status("incomplete").assert_output_contains("not streaming");
}

#[test]
fn a_rebuild_from_a_lagging_replica_loses_no_write() {
    let env = TestEnvironment::with_products(20);
    let _replica = Replica::acquire(&env);
    let _proxy = Proxy::intercept_once(
        &env,
        |request| request.path.starts_with("/_aliases"),
        |env, request| {
            pause_replay();
            env.load_documents((20..25).map(create_product));
            spawn(|| {
                sleep(Duration::from_secs(5));
                resume_replay();
            });
            request.forward()
        },
    );
    confirm_on_primary(&env).run("rebuild").assert_exit_code(0);
    crate::support::search::send_json("POST", &format!("{}/_refresh", env.name), &serde_json::Value::Null);
    assert_eq!(crate::support::search::get_json(&format!("{}/_count", env.name))["count"], 25);
}

#[test]
fn a_balancer_over_two_replicas_gives_a_complete_scan() {
    let env = create_large_environment();
    let replica = Replica::acquire(&env);
    let urls = [replica.url.clone(), get_server_url("TRUEUP_TEST_POSTGRES_SECOND_REPLICA")];
    let mut second = connect(&urls[1]);
    wait_until("the second replica has the table", || {
        second.simple_query(&format!("select from {} limit 0", env.name)).is_ok()
    });
    env.execute_sql("update {name} set doc = '{}' where id in ('p0', 'p3999')");
    relay::start_postgres_balancer(&env, &urls, |_| true);
    for _ in 0..2 {
        let output = confirm_on_primary(&env).run("audit --depth full");
        output
            .assert_findings(&["p0 mismatched found", "p3999 mismatched found"])
            .assert_field("source_count", 4_000);
    }
}

/// Causes a recovery conflict with each of the first `conflict_count` scans, and returns the run's result.
fn audit_with_conflicts(env: &Arc<TestEnvironment>, conflict_count: usize) -> crate::common::RunOutput {
    let (mut running, mut client) = (env.start("audit --depth full"), connect(&get_replica_url()));
    let list_scans = format!(
        "select pid from pg_stat_activity where wait_event = 'PgSleep' and query like 'copy (%{}%'",
        env.name
    );
    let mut conflicted_pids = std::collections::HashSet::<i32>::new();
    while running.child.try_wait().unwrap().is_none() && conflicted_pids.len() < conflict_count {
        for row in client.query(&list_scans, &[]).unwrap() {
            if conflicted_pids.insert(row.get(0)) {
                // The replica replays this lock.
                env.execute_sql("begin; lock table {name}; select txid_current(); commit");
            }
        }
        sleep(Duration::from_millis(20));
    }
    running.wait()
}

#[test]
fn a_recovery_conflict_is_retried_and_then_explained() {
    let env = TestEnvironment::with_products(1);
    let replica = Replica::acquire(&env);
    env.remove_job_key("source.table").set_job_keys(
        r#"source.query = "select t.* from {name} t, pg_sleep(case when current_query() like 'copy%' then 5 else 0 end)""#,
    );
    replica.configure("set max_standby_streaming_delay = 0");
    let (once, always) = (audit_with_conflicts(&env, 1), audit_with_conflicts(&env, usize::MAX));
    replica.configure("reset max_standby_streaming_delay");
    once.assert_status("in_sync").assert_output_contains("retrying in");
    let output = always.assert_status("incomplete");
    assert!(output.report.to_string().contains("hot_standby_feedback"), "{}", output.format_output());
}
