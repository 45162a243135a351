//! `--group`: partitions that coordinate through the report store.

use std::sync::Arc;

use serde_json::json;

use crate::common::{RunOutput, RunningProcess, create_command};
use crate::support::TestEnvironment;

const EXPECTED_FINDINGS: [&str; 2] = ["p1 stale found", "p2 stale found"];

fn create_drifted_environment() -> Arc<TestEnvironment> {
    let env = TestEnvironment::with_products(40);
    env.put_row("p1", 2, json!({}));
    env.put_row("p2", 2, json!({}));
    env
}

fn run_partition(env: &TestEnvironment, partition: &str, flags: &str) -> RunOutput {
    env.run(&format!("audit --group tonight --partition {partition} {flags}"))
}

#[test]
fn exactly_one_of_concurrent_partitions_merges() {
    let env = create_drifted_environment();
    env.set_job_keys("report.store = 'store'");
    let processes =
        Vec::from_iter((0..4).map(|index| env.start(&format!("audit --group g --partition {index}/4"))));
    let mut merged = Vec::from_iter(
        processes.into_iter().map(|process| process.wait()).filter(|output| output.output_directory.exists()),
    );
    merged
        .pop()
        .unwrap()
        .assert_status("drift")
        .assert_findings(&EXPECTED_FINDINGS)
        .assert_field("parts", 4)
        .assert_field("source_count", 40);
    assert!(merged.is_empty());
    let store = env.directory.path().join("store");
    assert_eq!(store.join(&env.name).read_dir().unwrap().count(), 1, "only the merged report is stored");
    assert!(!store.join(format!(".groups/{}/g/part-0", env.name)).exists());
}

#[test]
fn late_partition_uses_the_first_sample_slot_and_is_merged() {
    let env = create_drifted_environment();
    env.set_job_keys("compare.every = '1s'");
    run_partition(&env, "1/2", "--sample-slot 7");
    std::thread::sleep(std::time::Duration::from_millis(1_100));
    run_partition(&env, "0/2", "").assert_status("drift").assert_field("sample.slot", 7);
    run_partition(&env, "0/2", "").assert_usage_error(&["has already finished", "a new --group name"]);
}

#[test]
fn restarted_partition_resumes() {
    let env = create_drifted_environment();
    run_partition(&env, "0/2", "");
    assert!(
        !run_partition(&env, "0/2", "")
            .assert_output_contains("already has a verdict")
            .output_directory
            .exists()
    );

    let failed = run_partition(&env, "1/2", "--timeout 1ms");
    assert!(failed.exit_code == Some(3) && !failed.output_directory.exists(), "{}", failed.format_output());

    // The merged report cannot be stored, so the last partition fails after it has a verdict.
    let (job, output_directory) =
        (env.write_job_file(), env.write_file("not-a-directory", "").join("merged"));
    let mut command = create_command(env.directory.path());
    command.args(["audit", &job, "--group", "tonight", "--partition", "1/2", "--out"]).arg(&output_directory);
    assert_eq!(
        RunningProcess::start(command, output_directory, b"")
            .wait()
            .assert_output_contains("not-a-directory")
            .exit_code,
        Some(3)
    );

    run_partition(&env, "1/2", "")
        .assert_output_contains("already has a verdict")
        .assert_status("drift")
        .assert_findings(&EXPECTED_FINDINGS);
}
