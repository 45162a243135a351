//! `--ids` and `explain` with ids that do not exist, and with input that does not end.

use std::process::{Command, Stdio};

use crate::common::{RunningProcess, create_command, wait_until};
use crate::support::TestEnvironment;

#[test]
fn an_empty_list_is_not_reported_as_in_sync() {
    let output = TestEnvironment::with_products(1)
        .run("audit --ids -")
        .assert_exit_code(0)
        .assert_output_contains("no id was given");
    assert!(!output.stdout.contains("in sync"));
}

#[test]
fn an_id_that_neither_side_has_is_not_reported_as_in_sync() {
    let env = TestEnvironment::with_products(1);
    for output in
        [env.run_without_report("explain", "typo"), env.start_with_input("audit --ids -", b"typo\n").wait()]
    {
        assert!(
            !output.assert_exit_code(0).assert_output_contains("neither side has").stdout.contains("in sync")
        );
    }
    let output = env.start_with_input("audit --ids -", b"typo\np0\n").wait();
    output.assert_output_contains("neither side has 1 of the 2 listed ids");
}

#[test]
fn a_million_duplicates_of_one_id_count_once_in_bounded_memory() {
    let env = TestEnvironment::with_products(1);
    env.write_file("ids", "p0\n".repeat(1_000_000));
    let (mut process, mut peak_kib) = (env.start("audit --ids ids"), 0);
    wait_until("the run has ended", || {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", process.child.id())).unwrap_or_default();
        let peak = status.split_whitespace().skip_while(|word| *word != "VmHWM:").nth(1);
        peak_kib = peak.map_or(peak_kib, |kib| kib.parse::<u64>().unwrap());
        process.child.try_wait().unwrap().is_some()
    });
    process.wait().assert_status("in_sync").assert_field("listed", 1);
    assert!((1..128 << 10).contains(&peak_kib), "the peak was {peak_kib} KiB");
}

#[test]
fn endless_input_is_refused_or_times_out() {
    let env = TestEnvironment::with_products(1);
    let run_audit = |script: &str| {
        let mut command = Command::new("sh");
        command
            .args(["-c", script])
            .arg(create_command(env.directory.path()).get_program())
            .arg(env.write_job_file());
        command
            .current_dir(env.directory.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        RunningProcess::start(command, env.directory.path().join("out"), b"").wait()
    };
    run_audit(r#"timeout 40 "$0" audit "$1" --ids /dev/zero --out out"#)
        .assert_usage_error(&["line 1", "over 4096 bytes"]);
    run_audit(r#"yes | timeout 40 "$0" audit "$1" --ids - --timeout 1s --out out"#)
        .assert_status("incomplete")
        .assert_output_contains("--timeout 1s");
}
