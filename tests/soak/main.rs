//! Repairs beside a busy writer, through faulty proxies, with kills and restarts. `scripts/soak` runs it.
//!
//! Each versioning mode has its own table, index, writer and repairs, and the two run in parallel. On
//! the three-node cluster each index has a replica, and one node is killed instead of restarting the server.

#[path = "../common/mod.rs"]
mod common;
mod faults;
#[allow(dead_code, reason = "the soak uses a subset")]
#[path = "../cluster/nodes.rs"]
mod nodes;
#[allow(dead_code, unused_imports, reason = "the soak uses a subset")]
#[path = "../servers/support/mod.rs"]
mod support;
mod writer;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde_json::json;

use common::{RunOutput, RunningProcess};
use faults::Faults;
use support::{TestEnvironment, get_server_url};
use writer::{DOCUMENTS, Writer};

const DEPTHS: [&str; 3] = ["full", "stamps", "sample"];
/// While the index is down, every document may become stale.
const GUARD_OVERRIDES: &str = "--allow-writes 100000 --allow-deletes 100000";

/// Counts by label.
#[derive(Default)]
pub struct Counters(Mutex<BTreeMap<String, u64>>);

impl Counters {
    pub fn add(&self, label: &str, count: u64) {
        *self.0.lock().entry(label.to_owned()).or_default() += count;
    }

    fn get(&self, label: &str) -> u64 {
        self.0.lock().get(label).copied().unwrap_or_default()
    }
}

struct Soak<'a> {
    environment: Arc<TestEnvironment>,
    faults: Faults,
    writer: Arc<Writer>,
    counters: Arc<Counters>,
    /// Locked while a server restarts, so that the following runs do not all fail during the outage.
    restart: &'a Mutex<()>,
}

#[test]
fn repairs_under_faults_do_no_harm_and_a_last_one_leaves_both_sides_equal() {
    let repairs: usize = std::env::var("TRUEUP_SOAK_REPAIRS").map_or(8, |count| count.parse().unwrap());
    assert!(repairs >= 8, "the kills and restarts need at least 8 repairs");
    let (started, restart) = (Instant::now(), Mutex::new(()));
    let modes = [
        ("external", "TRUEUP_TEST_POSTGRES", repairs / 4),
        ("internal", "TRUEUP_TEST_INDEX", repairs / 4 + 1),
    ];
    let soaks = modes.map(|(versioning, ..)| Soak::start(versioning, &restart));
    run_in_parallel(&soaks, |soak, _| (0..repairs.div_ceil(20)).for_each(|n| soak.run_audit(n)));
    run_in_parallel(&soaks, |soak, mode| {
        soak.writer.drop_events();
        let (_, variable, restart_at) = modes[mode];
        (0..repairs / 2).for_each(|n| soak.run_repair(n, (n + 1 == restart_at).then_some(variable)));
    });
    run_in_parallel(&soaks, |soak, _| soak.finish());

    println!("\n{repairs} repairs over {DOCUMENTS} ids in each mode, in {:.0?}", started.elapsed());
    println!("{:52}{:>10}{:>10}", "", modes[0].0, modes[1].0);
    let rows = soaks.iter().flat_map(|soak| soak.counters.0.lock().clone().into_keys());
    for row in std::collections::BTreeSet::from_iter(rows) {
        println!("{row:52}{:>10}{:>10}", soaks[0].counters.get(&row), soaks[1].counters.get(&row));
    }
    for soak in &soaks {
        assert_eq!(soak.writer.list_violations(), Vec::<String>::new());
        assert!(
            soak.counters.get("repairs: documents repaired") > 0 && soak.counters.get("server restarts") == 1
        );
    }
}

fn is_on_cluster() -> bool {
    std::env::var_os("TRUEUP_TEST_INDEX_NODES").is_some()
}

fn run_in_parallel(soaks: &[Soak<'_>], task: impl Fn(&Soak<'_>, usize) + Sync) {
    thread::scope(|scope| {
        for (mode, soak) in soaks.iter().enumerate() {
            let task = &task;
            scope.spawn(move || task(soak, mode));
        }
    });
}

impl<'a> Soak<'a> {
    fn start(versioning: &str, restart: &'a Mutex<()>) -> Self {
        let env = TestEnvironment::with_index(
            json!({"mappings": {"dynamic": false, "properties": {"v": {"type": "long"}}}}),
        );
        env.set_job_keys(&format!("index = {{versioning = '{versioning}', version = 'v'}}"));
        env.set_job_keys("repair = {orphans = 'delete', lease = '2s'}");
        if is_on_cluster() {
            nodes::set_replica_count(&env.get_index_name(1), 1);
        }
        let counters = Arc::<Counters>::default();
        let writer = Arc::new(Writer::start(&env, &counters));
        let faults = Faults::start(&env, writer.clone(), counters.clone());
        Self { environment: env, faults, writer, counters, restart }
    }

    /// The writer is healthy while its lag stays within `settle`. On an overloaded machine it may not.
    /// The audit's findings are then correct, and the audit is repeated with a longer `settle`.
    fn run_audit(&self, n: usize) {
        for settle in [1, 2, 4, 8, 16] {
            self.writer.take_max_lag();
            self.environment.set_job_keys(&format!("compare.settle = '{settle}s'"));
            let output = self.environment.run(&format!("audit --depth {}", DEPTHS[n % 3]));
            if output.exit_code == Some(1) && self.writer.take_max_lag() >= Duration::from_secs(settle) {
                self.counters.add("audits: repeated, as the writer lagged past settle", 1);
                continue;
            }
            let output = output.assert_status("in_sync").assert_findings(&[]);
            self.counters.add("audits: in_sync", 1);
            return self
                .counters
                .add("audits: candidates that settled", output.get_field("settled").as_u64().unwrap());
        }
        panic!("the writer never kept up");
    }

    /// `restarted` is the environment variable with the URL of a server to restart during the repair.
    fn run_repair(&self, n: usize, restarted: Option<&str>) {
        let restart_guard = self.restart.lock();
        self.environment.set_job_keys("compare.settle = '300ms'");
        let mut running = self
            .environment
            .start(&format!("repair --depth {} {GUARD_OVERRIDES} --timeout 3m", DEPTHS[n % 3]));
        if let Some(variable) = restarted {
            self.await_write_or_time(&mut running);
            let (mut url, started) = (get_server_url(variable), Instant::now());
            if variable == "TRUEUP_TEST_INDEX" && is_on_cluster() {
                // The writer and the proxy use node 1.
                let primary_nodes = nodes::list_primary_nodes(&self.environment.get_index_name(1));
                url = nodes::get_node_url(primary_nodes.into_iter().find(|node| *node != 1).unwrap_or(2));
                nodes::control_server("kill", &url);
                self.counters.add("nodes killed", 1);
            }
            nodes::control_server("restart", &url);
            self.counters.add("server restarts", 1);
            self.counters.add("server restarts: seconds", started.elapsed().as_secs());
        }
        drop(restart_guard);
        if restarted.is_none() && (n == 0 || n > 3 && fastrand::u8(..10) < 3) {
            self.await_write_or_time(&mut running);
            running.child.kill().unwrap();
        }
        self.record_result(&running.wait());
    }

    /// Waits for a random time in a run, or in half of the calls for its next write, since writes are brief.
    fn await_write_or_time(&self, running: &mut RunningProcess) {
        let limit = Duration::from_millis(if fastrand::bool() { 60_000 } else { fastrand::u64(..3_000) });
        let (started, writes) = (Instant::now(), self.counters.get(faults::WRITES));
        while started.elapsed() < limit
            && self.counters.get(faults::WRITES) == writes
            && running.child.try_wait().unwrap().is_none()
        {
            sleep(Duration::from_millis(5));
        }
        sleep(Duration::from_millis(fastrand::u64(..30)));
    }

    fn record_result(&self, output: &RunOutput) {
        if output.exit_code.is_none() && output.report.is_null() {
            assert!(!output.stderr.contains("panicked"), "{}", output.format_output());
            return self.counters.add("repairs: ended killed", 1);
        }
        let (status, count) =
            (output.get_field("status").as_str(), |path| output.get_field(path).as_u64().unwrap_or_default());
        let outcome = match (output.exit_code, status) {
            (None, _) => "killed",
            (Some(0 | 1 | 3), Some(status)) => status,
            _ => panic!("{}", output.format_output()),
        };
        // The job is valid, every document is readable and no version is ahead, so nothing may be refused.
        assert!(
            count("outcomes.refused") == 0 && !output.stderr.contains("panicked"),
            "{}",
            output.format_output()
        );
        assert!(!output.format_output().contains("--timeout"), "{}", output.format_output());
        self.counters.add(&format!("repairs: ended {outcome}"), 1);
        self.counters.add("repairs: documents repaired", count("outcomes.repaired"));
        self.counters.add(
            "repairs: documents left to the next run",
            count("outcomes.failed") + count("outcomes.found"),
        );
        self.counters.add("repairs: ids replayed from the journal", count("replayed"));
        if matches!(output.exit_code, Some(1 | 3)) {
            let left = output.findings.iter().find(|finding| finding["outcome"] != "repaired");
            let reason =
                output.get_field("error").as_str().or(left.and_then(|finding| finding["detail"].as_str()));
            println!("a repair ended {outcome}: {}", reason.unwrap_or("its sample implies more drift"));
        }
    }

    fn finish(&self) {
        self.writer.stop();
        self.faults.stop();
        self.counters
            .add("last run: documents that differed before it", self.writer.list_differences().len() as u64);
        self.environment.run(&format!("repair --depth full {GUARD_OVERRIDES}")).assert_exit_code(0);
        let differences = self.writer.list_differences();
        self.counters.add("last run: documents that differed after it", differences.len() as u64);
        assert_eq!(differences, Vec::<String>::new());
    }
}
