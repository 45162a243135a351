use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use serde_json::json;
use tempfile::tempdir;

use super::{
    HOSTILE_IDS, create_finding, create_settings, get_incomplete_fields, get_repository_path, publish_report,
    read_file,
};

/// Returns the value of the first series whose name starts with `name`.
fn get_metric_value(metrics: &str, name: &str) -> Option<f64> {
    metrics.lines().find(|line| line.starts_with(&format!("trueup_{name}")))?.rsplit(' ').next()?.parse().ok()
}

/// Returns the day of the last run, the day of the last success, and the drift. Day 0 is `NOW`.
fn get_run_state(metrics: &str) -> [Option<f64>; 3] {
    let day = |name| {
        get_metric_value(metrics, name)
            .map(|seconds| ((seconds - super::NOW as f64 / 1e3) / 86_400.0).round())
    };
    [day("last_run"), day("last_success"), get_metric_value(metrics, "drift_documents")]
}

/// Runs the job five times, and checks the output of `get_metrics` after each run.
fn assert_only_a_full_verdict_updates_the_last_success(
    report: &str,
    out: Option<&std::path::Path>,
    get_metrics: impl Fn() -> String,
) {
    let directory = tempdir().unwrap();
    let settings = create_settings(directory.path(), report);
    for (day, (overrides, findings, success, drift)) in (0..).zip([
        (get_incomplete_fields(), 0, None, None),
        (json!({"estimated_remaining": 40}), 2, Some(1.0), Some(42.0)),
        (get_incomplete_fields(), 1, Some(1.0), Some(42.0)),
        (json!({"listed": 1}), 0, Some(1.0), Some(42.0)),
        (json!({}), 0, Some(4.0), Some(0.0)),
    ]) {
        publish_report(
            Some(&settings),
            out,
            day,
            overrides,
            (0..findings).map(|n| create_finding(n, json!({}))),
        );
        assert_eq!(get_run_state(&get_metrics()), [Some(day as f64), success, drift], "day {day}");
    }
}

#[test]
fn a_failed_run_leaves_the_last_success_in_the_file_that_it_replaces() {
    let out = tempdir().unwrap();
    assert_only_a_full_verdict_updates_the_last_success("", Some(out.path()), || {
        read_file(out.path().join("metrics.prom"))
    });
}

#[test]
fn totals_that_differ_count_as_drift() {
    let out = tempdir().unwrap();
    publish_report(
        None,
        Some(out.path()),
        0,
        json!({"status": "drift", "counts_differ": true, "index_count": 993}),
        [],
    );
    assert_eq!(get_metric_value(&read_file(out.path().join("metrics.prom")), "drift_documents"), Some(7.0));
}

#[test]
fn the_alerts_and_the_docs_name_the_metrics_that_are_written() {
    let out = tempdir().unwrap();
    publish_report(
        Some(&create_settings(out.path(), "")),
        Some(out.path()),
        0,
        json!({"invalidation": {}}),
        [],
    );
    let names = |text: String| {
        let fragments = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        std::collections::BTreeSet::from_iter(
            fragments.filter(|word| word.starts_with("trueup_")).map(str::to_owned),
        )
    };
    let written = names(read_file(out.path().join("metrics.prom")));
    assert!(names(read_file(get_repository_path("cron/alerts/rules.yml"))).is_subset(&written));
    assert_eq!(names(read_file(get_repository_path("docs/reports.md"))), written);
}

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
#[ignore = "needs prometheus-pushgateway"]
fn a_failed_run_leaves_the_last_success_in_a_pushgateway() {
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let mut command = Command::new("prometheus-pushgateway");
    command.arg(format!("--web.listen-address={address}")).arg("--persistence.file=").stderr(Stdio::null());
    let _server = Server(command.spawn().expect("prometheus-pushgateway must be on PATH"));
    let client = reqwest::blocking::Client::builder().no_proxy().build().unwrap();
    let scrape = || client.get(format!("http://{address}/metrics")).send()?.text();
    assert!(
        (0..600).any(|_| scrape().inspect_err(|_| std::thread::sleep(Duration::from_millis(100))).is_ok())
    );
    let report = format!("store = 'store'\npushgateway_url = 'http://{address}'");
    assert_only_a_full_verdict_updates_the_last_success(&report, None, || scrape().unwrap());
}

#[test]
#[ignore = "needs promtool"]
fn promtool_accepts_the_metrics_and_the_alerts_pass_their_tests() {
    let promtool = |line: &str, input: Stdio| {
        let mut command = Command::new("promtool");
        let output = command
            .args(line.split(' '))
            .current_dir(get_repository_path("cron/alerts"))
            .stdin(input)
            .output();
        let output = output.expect("promtool must be on PATH");
        assert!(
            output.status.success(),
            "{line}: {}",
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
        );
    };
    promtool("check rules rules.yml", Stdio::null());
    promtool("test rules rules.test.yml", Stdio::null());
    let out = tempdir().unwrap();
    for overrides in [
        json!({"alias": HOSTILE_IDS.concat() + "\\", "partition": {"index": 0, "count": 2}}),
        json!({}),
        get_incomplete_fields(),
    ] {
        publish_report(
            Some(&create_settings(out.path(), "")),
            Some(out.path()),
            0,
            overrides,
            [create_finding("a", json!({}))],
        );
        promtool("check metrics", std::fs::File::open(out.path().join("metrics.prom")).unwrap().into());
    }
}
