//! Drift that one sample found is still reported when later samples do not cover it.

use std::sync::Arc;

use super::start_command;
use crate::common::RunOutput;
use crate::support::TestEnvironment;

/// Runs a command without `--out`, so that its report goes to the default store.
fn run_with_default_store(env: &TestEnvironment, line: &str) -> RunOutput {
    let output = start_command(env, &format!("{line} --json")).wait();
    RunOutput { report: output.stdout.lines().last().unwrap().parse().unwrap(), ..output }
}

/// Returns an environment in which `p7` is mismatched, and a `--sample-slot` flag whose sample excludes `p7`.
fn create_hidden_mismatch() -> (Arc<TestEnvironment>, String) {
    let env = TestEnvironment::with_products(4_000);
    env.set_job_keys("compare.sample = 0.25")
        .execute_sql("update {name} set doc = doc || '{\"price\": -1}' where id = 'p7'");
    let mut flags = (0..4).map(|slot| format!("--sample-slot {slot}"));
    let flag = flags.find(|flag| env.run(&format!("audit {flag}")).findings.is_empty()).unwrap();
    env.write_file("p7", "p7\n");
    env.write_file("p8", "p8\n");
    (env, flag)
}

#[test]
fn an_open_finding_survives_partial_incomplete_and_shallow_runs_until_it_is_repaired() {
    let (env, flag) = create_hidden_mismatch();
    run_with_default_store(&env, "audit JOB --depth full").assert_field("drift.mismatched", 1);
    run_with_default_store(&env, "audit JOB --ids p8").assert_status("in_sync");
    run_with_default_store(&env, "audit JOB --timeout 1ms").assert_status("incomplete");
    for flags in [&flag, "--depth stamps", "--depth counts", &flag] {
        run_with_default_store(&env, &format!("audit JOB {flags}"))
            .assert_status("drift")
            .assert_field("drift.mismatched", 1)
            .assert_field("rechecked", 1);
    }
    run_with_default_store(&env, &format!("repair JOB {flag}")).assert_status("repaired");
    run_with_default_store(&env, &format!("audit JOB {flag}"))
        .assert_status("in_sync")
        .assert_field("rechecked", 0);
}

#[test]
fn a_finding_of_a_partial_run_is_rechecked_once_by_a_group() {
    let (env, _) = create_hidden_mismatch();
    run_with_default_store(&env, "audit JOB --ids p7").assert_status("drift");
    for group in ["first", "second"] {
        let mut outputs = Vec::from_iter((0..3).map(|index| {
            run_with_default_store(
                &env,
                &format!("audit JOB --depth stamps --group {group} --partition {index}/3"),
            )
        }));
        outputs
            .pop()
            .unwrap()
            .assert_field("parts", 3)
            .assert_status("drift")
            .assert_field("drift.mismatched", 1);
    }
}

#[test]
fn the_report_in_a_reused_output_directory_is_rechecked() {
    let (env, flag) = create_hidden_mismatch();
    for flags in ["--depth full", &flag] {
        start_command(&env, &format!("audit JOB {flags} --out out"))
            .wait()
            .assert_findings(&["p7 mismatched found"]);
    }
}

#[test]
fn a_corrupt_earlier_report_is_reported_and_does_not_fail_the_run() {
    let env = TestEnvironment::with_products(1);
    let run_id = run_with_default_store(&env, "audit JOB").get_field("run_id").as_str().unwrap().to_owned();
    env.write_file(&format!("reports/{}/{run_id}/report.json", env.name), "{");
    start_command(&env, "audit JOB")
        .wait()
        .assert_exit_code(0)
        .assert_output_contains("may not have been rechecked")
        .assert_output_contains(&run_id);
}

#[test]
fn a_finding_of_a_long_run_that_ends_after_later_runs_is_rechecked() {
    let (env, flag) = create_hidden_mismatch();
    let mut report = run_with_default_store(&env, "audit JOB --ids p7").report;
    let path = format!("reports/{}/{}/report.json", env.name, report["run_id"].as_str().unwrap());
    // A report of another alias is ignored, as that of a run in progress would be.
    let mut hidden_report = report.clone();
    hidden_report["alias"] = "other".into();
    env.write_file(&path, hidden_report.to_string());
    for _ in 0..2 {
        // Run ids have a resolution of one second.
        std::thread::sleep(std::time::Duration::from_millis(1_100));
        report["finished_at"] = run_with_default_store(&env, &format!("audit JOB {flag}"))
            .assert_status("in_sync")
            .get_field("finished_at")
            .clone();
    }
    env.write_file(&path, report.to_string());
    run_with_default_store(&env, &format!("audit JOB {flag}"))
        .assert_status("drift")
        .assert_field("rechecked", 1);
}
