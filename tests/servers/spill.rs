//! Runs that exceed `--memory`.

use std::process::{Command, Stdio};

use crate::common::{RunningProcess, create_command};
use crate::support::TestEnvironment;

#[test]
fn spilling_preserves_findings_reports_a_full_disk_and_leaves_no_files() {
    let env = TestEnvironment::with_products(10);
    // Long ids exceed the memory limit with few rows, which keeps the test fast.
    env.execute_sql(
        "insert into {name} select repeat('x', 400) || n, 1, '{}' from generate_series(1, 4000) n",
    );
    let temp_directory = env.directory.path().join("tmp");
    std::fs::create_dir(&temp_directory).unwrap();
    let run_audit = |blocks: &str| {
        let (mut command, output_directory) = (Command::new("sh"), env.directory.path().join(blocks));
        // A file size limit makes a write fail as it does on a full disk.
        let script =
            format!(r#"trap '' XFSZ; ulimit -f {blocks}; exec "$0" audit "$1" --memory 1MiB --out {blocks}"#);
        command.args(["-c", &script, env!("CARGO_BIN_EXE_trueup"), &env.write_job_file()]);
        command.env("TMPDIR", &temp_directory).current_dir(env.directory.path());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let output = RunningProcess::start(command, output_directory, b"").wait();
        assert_eq!(std::fs::read_dir(&temp_directory).unwrap().count(), 0);
        output
    };
    run_audit("unlimited")
        .assert_status("drift")
        .assert_field("drift.missing", 4_000)
        .assert_field("source_count", 4_010);
    run_audit("1000")
        .assert_status("incomplete")
        .assert_output_contains("cannot use a temporary file")
        .assert_output_contains("Set TMPDIR")
        .assert_findings(&[]);
}

#[test]
fn run_fails_when_it_exceeds_the_temp_space_limit() {
    let env = TestEnvironment::with_products(10);
    env.execute_sql(
        "insert into {name} select repeat('x', 400) || n, 1, '{}' from generate_series(1, 4000) n",
    );
    let run_audit = |limit: &str| {
        let mut command = create_command(env.directory.path());
        command
            .args(["audit", &env.write_job_file(), "--memory", "1MiB", "--out", limit])
            .env("TRUEUP_SCRATCH_LIMIT", limit);
        RunningProcess::start(command, env.directory.path().join(limit), b"").wait()
    };
    run_audit("1MiB")
        .assert_status("incomplete")
        .assert_output_contains("more temporary disk space than TRUEUP_SCRATCH_LIMIT allows (1.0 MiB)");
    run_audit("50MiB").assert_status("drift");
    run_audit("much").assert_usage_error(&["TRUEUP_SCRATCH_LIMIT is `much`"]);
}
