//! How a verdict and its report describe the run's coverage.

mod id_lists;
mod open_findings;

use std::sync::{Arc, Mutex, mpsc};

use serde_json::{Value, json};

use crate::common::{RunOutput, RunningProcess, create_command, wait_until};
use crate::support::{Proxy, Reply, TestEnvironment};

fn read_file(output: &RunOutput, name: &str) -> String {
    std::fs::read_to_string(output.output_directory.join(name)).unwrap()
}

type RecordedRequests = Arc<Mutex<Vec<(String, String)>>>;

/// Starts a server that accepts every request, and records its path and body.
fn start_recorder() -> (Proxy, RecordedRequests) {
    let requests = Arc::new(Mutex::new(Vec::new()));
    let recorded = requests.clone();
    let server = Proxy::start(move |request| {
        recorded
            .lock()
            .unwrap()
            .push((request.path.clone(), String::from_utf8_lossy(&request.body).into_owned()));
        Reply::error(200, "accepted")
    });
    (server, requests)
}

/// Runs `trueup LINE`, where `JOB` is the job file of `env`, and reads the report in `out`.
fn start_command(env: &TestEnvironment, line: &str) -> RunningProcess {
    let mut command = create_command(env.directory.path());
    command.args(line.replace("JOB", &env.write_job_file()).split(' '));
    RunningProcess::start(command, env.directory.path().join("out"), b"")
}

#[test]
fn every_output_format_lists_the_excluded_fields() {
    let (env, (webhook, requests)) = (TestEnvironment::with_products(3), start_recorder());
    env.execute_sql("update {name} set doc = doc || '{\"price\": -1}'");
    env.set_job_keys(&format!(
        "document = {{ignore = ['price'], volatile = ['seller']}}\nreport.webhook_url = '{}'",
        webhook.url
    ));
    let output =
        env.run("audit").assert_status("in_sync").assert_field("excluded_fields", json!(["price", "seller"]));
    for text in [&output.stdout, &read_file(&output, "report.html"), &requests.lock().unwrap()[0].1] {
        assert!(text.contains("2 fields not compared: price, seller"), "{text}");
    }
}

#[test]
fn overrides_are_recorded_and_deleted_orphans_get_no_advice() {
    let env = TestEnvironment::with_products(20);
    env.set_job_keys("repair.orphans = 'delete'").execute_sql("delete from {name} where id = 'p1'");
    let output = env.run("repair --trust-job --allow-writes 2000").assert_status("repaired");
    let output = output
        .assert_field("overrides", json!(["--allow-writes 2000", "--trust-job"]))
        .assert_output_contains("--allow-writes 2000 --trust-job");
    assert!(
        !output.get_field("causes").to_string().contains("A repair deletes"),
        "{}",
        output.format_output()
    );
}

#[test]
fn the_job_hash_depends_on_the_keys_and_not_on_secrets() {
    let env = TestEnvironment::with_products(1);
    let get_hash =
        || env.run("audit").assert_status("in_sync").get_field("job_hash").as_str().unwrap().to_owned();
    let original = get_hash();
    env.set_job_keys("source.password = 'hunter2'");
    assert_eq!(get_hash(), original);
    env.set_job_keys("document.ignore = ['views']");
    assert_ne!(get_hash(), original);
}

#[test]
fn next_command_for_a_misconfigured_job_is_check() {
    let env = TestEnvironment::with_products(40);
    env.set_job_keys("document.transform = 'del(.price)'");
    for line in ["audit --rate 9000", "repair"] {
        let output = env.run(line).assert_status("drift");
        let next = output.get_field("next_command").as_str().unwrap();
        assert!(
            next.starts_with("trueup check ") && next.ends_with(".toml --repair"),
            "{}",
            output.format_output()
        );
        let mut mentions = output.stdout.lines().filter(|line| line.contains("--trust-"));
        assert!(mentions.clone().all(|line| line.trim_start().starts_with("refused")));
        assert_eq!(mentions.next().is_some(), line == "repair");
    }
}

#[test]
fn next_command_keeps_trust_field_when_it_overrides_a_volume_guard() {
    let env = TestEnvironment::with_products(40);
    env.execute_sql("update {name} set version = 2, doc = doc || '{\"price\": -1}' where id like 'p1%'");
    let output = env
        .run("repair --trust-field name")
        .assert_status("drift")
        .assert_output_contains("--trust-field name --allow-writes 11");
    env.run_next_command(&output).assert_status("repaired");
}

#[test]
fn a_refused_rebuild_gives_no_verdict_on_the_alias() {
    let env = TestEnvironment::with_products(40);
    env.set_job_keys("report.store = 'store'").put_row(
        "p1",
        2,
        json!({"name": "new", "price": 1, "seller": "s1"}),
    );
    for _ in 0..2 {
        env.run("audit").assert_status("drift");
    }
    let output = env
        .set_job_keys("document.fields = ['name']")
        .run("rebuild")
        .assert_status("drift")
        .assert_output_contains("no verdict");
    let metrics = read_file(&output, "metrics.prom");
    assert!(!metrics.contains("last_success") && !metrics.contains("trueup_lag"), "{metrics}");
    let history = start_command(&env, "history store --json").wait().parse_json();
    assert_eq!([&history["never_mended"], &history["runs"][2]["partial"]], [&json!(1), &json!(true)]);
}

#[test]
fn overlapping_runs_with_one_output_directory_each_write_a_complete_report() {
    let env = TestEnvironment::with_products(3);
    (0..6).for_each(|n| env.put_row(&format!("new{n}"), 1, "{}"));
    env.set_job_keys("report.store = 'store'").write_file("ids", "new0\n");
    let ((paused, is_paused), (resume, is_resumed)) = (mpsc::channel(), mpsc::channel());
    let is_resumed = Mutex::new(is_resumed);
    let _proxy = Proxy::intercept_once(
        &env,
        |request| request.is_get(),
        move |_, request| {
            paused.send(()).unwrap();
            is_resumed.lock().unwrap().recv().ok().and_then(|()| request.forward())
        },
    );
    let first = start_command(&env, "audit JOB --ids ids --out out");
    is_paused.recv().unwrap();
    start_command(&env, "audit JOB --out out").wait().assert_status("drift").assert_field("drift.missing", 6);
    resume.send(()).unwrap();
    let output = first.wait().assert_status("drift").assert_findings(&["new0 missing found"]);
    let stored =
        env.directory.path().join("store").join(&env.name).join(output.get_field("run_id").as_str().unwrap());
    for name in ["drift.ndjson", "drift.csv", "report.json"] {
        assert_eq!(std::fs::read_to_string(stored.join(name)).unwrap(), read_file(&output, name));
    }
    assert_eq!(read_file(&output, "drift.csv").lines().count(), 2);
    assert!(
        read_file(&output, "metrics.prom")
            .contains(&format!("trueup_drift_documents{{name=\"{}\"}} 6", env.name))
    );
}

#[test]
fn a_running_sync_pushes_its_metrics_in_its_own_group() {
    let (env, (gateway, requests)) = (TestEnvironment::with_products(1), start_recorder());
    env.set_job_keys(&format!("report.pushgateway_url = '{}'", gateway.url));
    let mut command = create_command(env.directory.path());
    let mut child = command.args(["sync", &env.write_job_file(), "--out", "out"]).spawn().unwrap();
    wait_until("the running sync has pushed", || !requests.lock().unwrap().is_empty());
    drop(child.stdin.take());
    RunningProcess { child, output_directory: env.directory.path().join("out") }
        .wait()
        .assert_status("in_sync")
        .assert_field("error", Value::Null);
    let requests = requests.lock().unwrap();
    assert!(
        requests.iter().all(|(path, _)| *path == format!("/metrics/job/trueup/name/{}/mode/sync", env.name))
    );
    for (push, value) in [(requests.first(), 1), (requests.last(), 0)] {
        let body = &push.unwrap().1;
        assert!(body.contains(&format!("trueup_run_in_progress{{name=\"{}\"}} {value}", env.name)), "{body}");
        assert!(!body.contains("last_success"));
    }
}
