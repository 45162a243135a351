//! Large documents on nodes with a small heap.

use std::time::Duration;

use serde_json::json;

use crate::common::{RunOutput, RunningProcess};
use crate::nodes::Cluster;
use crate::support::{TestEnvironment, create_product, search};

const SMALL_COUNT: u32 = 30_000;
const LARGE_COUNT: u32 = 4_000;
/// The large documents total 780 MiB, which is more than a node's heap.
const MAX_RESIDENT_MIB: u64 = 300;

/// Also returns the run's peak resident memory in MiB.
fn wait_and_measure(mut running: RunningProcess) -> (RunOutput, u64) {
    let mut peak_kib = 0;
    while running.child.try_wait().unwrap().is_none() {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", running.child.id())).unwrap_or_default();
        let kib = status
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:")?.trim_end_matches("kB").trim().parse().ok());
        peak_kib = kib.unwrap_or(peak_kib);
        std::thread::sleep(Duration::from_millis(50));
    }
    (running.wait(), peak_kib >> 10)
}

#[test]
fn large_documents_after_small_ones_exhaust_neither_a_node_nor_the_run() {
    let _cluster = Cluster::lock();
    let env = TestEnvironment::with_index(json!({"mappings": {"dynamic": false}}));
    env.set_job_keys("repair.orphans = 'ignore'").load_documents((0..SMALL_COUNT).map(create_product));
    let body = json!({"text": "x".repeat(200 << 10)}).to_string();
    for first in (0..LARGE_COUNT).step_by(50) {
        env.index_documents(1, (first..first + 50).map(|n| (format!("q{n}"), body.clone())));
    }
    let ids = (0..5_000).map(|n| format!("p{n}\n")).chain((0..1_000).map(|n| format!("q{n}\n")));
    env.write_file("ids", String::from_iter(ids));
    for (flags, index_count) in [("--depth full", SMALL_COUNT + LARGE_COUNT), ("--ids ids", 6_000)] {
        let (output, peak_mib) = wait_and_measure(env.start(&format!("audit {flags} --memory 64MiB")));
        println!("audit {flags}: {peak_mib} MiB in {} s", output.get_field("seconds"));
        let output = output.assert_status("in_sync").assert_field("index_count", index_count);
        assert!(!output.stderr.contains("circuit_breaking_exception"), "{}", output.format_output());
        assert!(peak_mib < MAX_RESIDENT_MIB, "{flags} took {peak_mib} MiB");
        assert_eq!(search::get_json("_cluster/health")["number_of_nodes"], 3);
    }
}
