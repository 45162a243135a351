//! Stored reports that are damaged, and commands that are stopped while they read them.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use super::{create_finding, format_job_text, publish_report, read_file, run_trueup};
use crate::common::{RunningProcess, create_command};

/// `runs/a` has four findings.
fn store_report(overrides: Value) -> TempDir {
    let directory = tempdir().unwrap();
    publish_report(
        None,
        Some(&directory.path().join("runs/a")),
        0,
        overrides,
        (0..4).map(|n| create_finding(n, json!({}))),
    );
    fs::write(directory.path().join("job.toml"), format_job_text("")).unwrap();
    directory
}

fn get_single_partition_fields() -> Value {
    json!({"partition": {"index": 0, "count": 1}})
}

fn edit_report(directory: &Path, edit: impl FnOnce(&mut Value)) {
    let path = directory.join("runs/a/report.json");
    let mut report = read_file(&path).parse().unwrap();
    edit(&mut report);
    fs::write(path, report.to_string()).unwrap();
}

#[test]
fn findings_that_do_not_match_their_report_are_detected_by_each_reader() {
    let edits: [fn(String) -> String; 3] = [
        |text| text.split_inclusive('\n').take(3).collect(),
        |text| text.replacen("found", "repaired", 1),
        |text| text.replacen("stale", "missing", 1),
    ];
    for edit in edits {
        let directory = store_report(json!({}));
        let path = directory.path().join("runs/a/drift.ndjson");
        fs::write(&path, edit(read_file(&path))).unwrap();
        run_trueup(directory.path(), "audit job.toml --from runs/a --out out")
            .assert_usage_error(&["drift.ndjson", "its report counts"]);
        run_trueup(directory.path(), "history runs")
            .assert_output_contains("a: incomplete")
            .assert_output_contains("its report counts");
        edit_report(directory.path(), |report| {
            report["partition"] = get_single_partition_fields()["partition"].take()
        });
        run_trueup(directory.path(), "merge runs --out out")
            .assert_status("incomplete")
            .assert_output_contains("its report counts");
    }
}

#[test]
fn a_report_without_its_counts_is_never_read_as_no_drift() {
    let directory = store_report(get_single_partition_fields());
    edit_report(directory.path(), |report| drop(report.as_object_mut().unwrap().remove("drift")));
    run_trueup(directory.path(), "merge runs --out out")
        .assert_usage_error(&["runs/a/report.json", "no counts in `drift`"]);
    edit_report(directory.path(), |report| report["partition"] = Value::Null);
    publish_report(None, Some(&directory.path().join("runs/older")), -1, json!({}), []);
    let output = run_trueup(directory.path(), "history runs");
    assert!(
        output.stdout.contains("skipped") && output.stdout.contains("no counts in `drift`"),
        "{}",
        output.format_output()
    );
}

#[test]
fn a_partition_out_of_range_is_a_usage_error() {
    for (index, count) in [(0, 2_000_u64), (3, 1), (0, 4_000_000_000)] {
        let directory = store_report(json!({}));
        edit_report(directory.path(), |report| report["partition"] = json!({"index": index, "count": count}));
        run_trueup(directory.path(), "merge runs --out out")
            .assert_usage_error(&[&format!("partition.count is {count}")]);
    }
}

#[test]
fn sigterm_ends_merge_and_history_with_exit_3() {
    for line in ["merge runs --out out", "history runs"] {
        let directory = store_report(json!({}));
        let path = directory.path().join("runs/a/report.json");
        fs::remove_file(&path).unwrap();
        assert!(Command::new("mkfifo").arg(&path).status().unwrap().success());
        let mut command = create_command(directory.path());
        command.args(line.split(' '));
        let running = RunningProcess::start(command, directory.path().join("out"), b"");
        // This returns once the command has opened the pipe, which it then waits to read.
        let _writer = fs::File::options().write(true).open(&path).unwrap();
        running.send_signal("TERM");
        running.wait().assert_exit_code(3).assert_output_contains("stopped by SIGTERM");
    }
}
