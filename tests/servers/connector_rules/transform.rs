//! A transform that loops, recurses or allocates without a bound.

use std::time::Duration;

use crate::common::{RunOutput, RunningProcess, wait_until};
use crate::support::TestEnvironment;

/// Kills the process if it does not exit, so that a failure leaves nothing running.
fn wait_for_exit(mut running: RunningProcess) -> RunOutput {
    let has_exited = || wait_until("the run has ended", || running.child.try_wait().unwrap().is_some());
    if std::panic::catch_unwind(std::panic::AssertUnwindSafe(has_exited)).is_err() {
        running.child.kill().unwrap();
    }
    running.wait()
}

#[test]
fn a_document_that_exceeds_a_limit_of_the_transform_is_unreadable() {
    let env = TestEnvironment::with_products(20);
    for (program, limit) in [
        ("def f: 1 + f; f", "stack"),
        (".name * 1000000000000000", "memory limit"),
        (".name as $name | [range(300) | $name * 100000] | {name: $name}", "memory limit"),
        ("reduce range(1000000) as $n (.; {a: .})", "nested deeper"),
        ("def f: f; f", "infinite loop"),
    ] {
        env.set_job_keys(&format!("document.transform = 'if $id == \"p3\" then {program} end'"));
        wait_for_exit(env.start("audit --depth full"))
            .assert_findings(&["p3 unreadable found"])
            .assert_output_contains(limit);
    }
}

#[test]
fn a_transform_that_exceeds_a_limit_on_many_documents_ends_the_run() {
    let env = TestEnvironment::with_products(50);
    env.set_job_keys("document.transform = 'def f: 1 + f; f'");
    env.run("repair --depth full")
        .assert_status("incomplete")
        .assert_output_contains("on more than 10 documents");
    assert_eq!(env.get_write_count(), 50);
}

#[test]
fn a_looping_transform_is_stopped_by_the_timeout_and_by_sigterm() {
    let env = TestEnvironment::with_products(50);
    env.set_job_keys("document.transform = 'until(false; .)'");
    wait_for_exit(env.start("audit --depth full --timeout 3s"))
        .assert_status("incomplete")
        .assert_field("error", "stopped by --timeout 3s");
    let audit = env.start("audit --depth full");
    std::thread::sleep(Duration::from_secs(4));
    audit.send_signal("TERM");
    wait_for_exit(audit).assert_status("incomplete").assert_field("error", "stopped by SIGTERM");
}
