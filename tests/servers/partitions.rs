//! `--partition`: the partitions together have the same findings as a single run.

use std::sync::Arc;

use serde_json::json;

use crate::common::RunOutput;
use crate::support::{TestEnvironment, create_product};

/// Two indices of three shards, with drift of every kind that partitioning could miss or report twice.
fn create_drifted_environment() -> Arc<TestEnvironment> {
    let env = TestEnvironment::with_index(
        json!({"settings": {"number_of_shards": 3}, "alias": {"is_write_index": true}}),
    );
    env.add_index(2, json!({"settings": {"number_of_shards": 3}}));
    env.load_documents((0..300).map(create_product));
    env.set_job_keys("index.target = '{name}-1'");
    for n in 0..3 {
        env.put_row(&format!("missing{n}"), 1, create_product(1_000 + n).1);
        env.put_row(&format!("p{n}"), 2, json!({"name": "stale"}));
        env.put_copy(&format!("p1{n}"), 1, json!({"name": "mismatched"}));
        env.put_copy_at(2, None, &format!("p2{n}"), 1, create_product(20 + n).1);
        for (index, routing) in [(1, None), (2, None), (2, Some("x")), (1, Some("y"))] {
            env.put_copy_at(index, routing, &format!("orphan{n}"), 1, json!({}));
        }
    }
    env
}

fn collect_findings_and_counts(outputs: &[RunOutput]) -> (Vec<String>, [u64; 2]) {
    let mut findings =
        Vec::from_iter(outputs.iter().flat_map(|output| &output.findings).map(ToString::to_string));
    findings.sort();
    (
        findings,
        ["source_count", "index_count"]
            .map(|key| outputs.iter().map(|output| output.get_field(key).as_u64().unwrap()).sum()),
    )
}

fn run_partitions(env: &TestEnvironment, line: &str, count: u32) -> Vec<RunOutput> {
    let processes =
        Vec::from_iter((0..count).map(|index| env.start(&format!("{line} --partition {index}/{count}"))));
    processes.into_iter().map(|process| process.wait()).collect()
}

#[test]
fn partitions_report_each_finding_once_and_their_counts_add_up() {
    let env = create_drifted_environment();
    for (flags, count) in
        [("--depth stamps", 2), ("--depth sample", 3), ("--state state", 4), ("--state state", 4)]
    {
        let line = format!("audit {flags}");
        let expected = collect_findings_and_counts(&[env.run(&line).assert_status("drift")]);
        assert_eq!(expected.0.len(), if flags.contains("stamps") { 12 } else { 15 });
        assert_eq!(collect_findings_and_counts(&run_partitions(&env, &line, count)), expected, "{flags}");
    }
}

#[test]
fn partitions_repair_concurrently_with_separate_leases() {
    let env = create_drifted_environment();
    env.set_job_keys("repair.orphans = 'delete'");
    for output in run_partitions(&env, "repair --depth full", 3) {
        assert_eq!(output.exit_code, Some(0), "{}", output.format_output());
    }
    assert_eq!(env.list_copies().len(), 303);
    env.run("audit --depth full").assert_status("in_sync");
}

#[test]
fn max_deletes_is_divided_among_partitions() {
    let env = TestEnvironment::with_index(json!({"settings": {"number_of_shards": 1}}));
    env.load_documents((0..100).map(create_product));
    env.execute_sql("delete from {name} where id in ('p1', 'p2', 'p3')");
    env.set_job_keys("repair = {orphans = 'delete', max_deletes = 4}");
    let outputs = run_partitions(&env, "repair", 2);
    let refused = outputs
        .into_iter()
        .find(|output| output.exit_code == Some(1))
        .unwrap()
        .assert_output_contains("exceeds the limit of 2");
    env.run_next_command(&refused).assert_status("repaired").assert_field("partition.count", 2);
}

#[test]
fn empty_partition_does_not_trigger_the_empty_source_guard() {
    let env = TestEnvironment::with_products(1);
    (0..4).for_each(|n| env.put_copy(&format!("orphan{n}"), 1, json!({})));
    run_partitions(env.set_job_keys("repair.orphans = 'delete'"), "repair", 2);
    assert_eq!(env.list_copies(), ["1 - p0"]);
}
