//! The gate, invalidation and the swap: racing runs that crash, stall and lose Redis at any step.
//!
//! No scenario ends in a repair, which would hide a lost write. Only the journals are replayed.

mod adapters;
pub mod cluster;
mod runs;
mod workload;

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::mpsc::channel;
use tokio::time::{Instant, sleep, timeout};
use trueup::report::Status;

use crate::state::SharedSimulation;
use crate::{get_seeds, run_scenario, run_seeds};
use runs::{Operation, generate_fault, run_operation};

/// How long the source keeps changing.
const WORKLOAD_DURATION: Duration = Duration::from_secs(20);
/// Longer than any delayed write or tombstone.
const QUIESCENCE_PERIOD: Duration = Duration::from_secs(70);

/// Runs one `sync` after another. The signals of a run that ended without a verdict are delivered again.
async fn run_sync_loop(shared: &SharedSimulation) {
    while !shared.lock().is_quiescent || !shared.lock().cluster.signals.is_empty() {
        let (scheduled_fault, until) = {
            let simulation = &mut *shared.lock();
            (
                generate_fault(simulation, 150).filter(|_| !simulation.is_quiescent),
                Instant::now() + simulation.draw_duration(30_000),
            )
        };
        let ((sender, ids), mut taken) = (channel(1_000), Vec::new());
        let deliver_signals = async {
            while Instant::now() < until && !sender.is_closed() {
                let pause = {
                    let simulation = &mut *shared.lock();
                    while let Some(signal) = simulation.cluster.signals.pop_front() {
                        let _ = sender.try_send(signal.0.clone());
                        taken.push(signal);
                    }
                    let max_millis = if simulation.rng.u8(..8) == 0 { 2_000 } else { 100 };
                    simulation.draw_duration(max_millis)
                };
                sleep(pause).await;
            }
            drop(sender);
        };
        let (report, ()) =
            futures::join!(run_operation(shared, Operation::Sync(ids), scheduled_fault), deliver_signals);
        if report.is_none_or(|report| report.status == Status::Incomplete) {
            shared.lock().cluster.signals.extend(taken);
        }
    }
}

/// Starts `operation` at a random time while the source is changing.
async fn run_at_random_time(shared: &SharedSimulation, operation: Operation) {
    let (pause, scheduled_fault) = {
        let simulation = &mut *shared.lock();
        (simulation.draw_duration(WORKLOAD_DURATION.as_millis() as u64), generate_fault(simulation, 200))
    };
    sleep(pause).await;
    run_operation(shared, operation, scheduled_fault).await;
}

async fn run_concurrent_commands(
    shared: SharedSimulation,
    others: impl IntoIterator<Item = Operation>,
    syncs: usize,
) {
    workload::populate(&mut shared.lock());
    tokio::spawn(workload::run_workload(shared.clone()));
    tokio::spawn(workload::run_readers(shared.clone()));
    if syncs == 0 {
        tokio::spawn(workload::run_live_indexer(shared.clone()));
    }
    let stop_workload = async {
        sleep(WORKLOAD_DURATION).await;
        shared.lock().is_quiescent = true;
    };
    let others = join_all(others.into_iter().map(|operation| run_at_random_time(&shared, operation)));
    futures::join!(stop_workload, others, join_all((0..syncs).map(|_| run_sync_loop(&shared))));

    sleep(QUIESCENCE_PERIOD).await;
    if shared.lock().state.values().any(|(json, _)| json.windows(6).any(|text| text == b"\"swap\"")) {
        shared.lock().cluster.count_case("unfinished swap");
        run_operation(&shared, Operation::Finish, None).await;
    }
    let (_, no_ids) = channel(1);
    let last = run_operation(&shared, Operation::Sync(no_ids), None).await.unwrap();
    let simulation = &mut *shared.lock();
    let is_done = last.status.exit_code() == 0 && last.invalidation.is_some_and(|done| done.pending == 0);
    simulation.checker.require(is_done, || "a run without faults left pending work".to_owned());
    workload::check_final_state(simulation, syncs > 0);
}

/// Also fails if one of `edge_cases` occurred too rarely.
fn check_seeds<F: Future<Output = ()>>(
    seeds: Range<u64>,
    scenario: impl Fn(SharedSimulation) -> F + Sync,
    edge_cases: &[&str],
) {
    let (counters, count) = (Mutex::new(BTreeMap::<&str, u64>::new()), seeds.end - seeds.start);
    run_seeds(seeds, async |shared: SharedSimulation| {
        let ends = timeout(Duration::from_secs(400), scenario(shared.clone())).await.is_ok();
        shared.lock().checker.require(ends, || "the runs never end".to_owned());
        shared
            .lock()
            .cluster
            .case_counts
            .iter()
            .for_each(|(case, times)| *counters.lock().entry(case).or_default() += times);
    });
    let counters = counters.into_inner();
    println!("{counters:?}");
    let times = |case: &str| counters.get(case).copied().unwrap_or(0);
    assert!(
        edge_cases.iter().all(|case| times(case) >= count / 50),
        "an edge case occurred too rarely: {counters:?}"
    );
    assert!(
        times("exempt seed") <= count / 20 + 1,
        "too many seeds were exempt from the final check: {counters:?}"
    );
}

#[test]
fn the_gate_loses_no_write_and_no_key_stays_stale() {
    let edge_cases = [
        "A, B, A",
        "skipped signal",
        "overtaken fingerprint",
        "late write",
        "repeated event",
        "lost get",
        "lost claim",
        "lost store",
        "lost delete",
        "lost event",
    ];
    check_seeds(
        get_seeds(0..400),
        |shared| run_concurrent_commands(shared, [Operation::Repair], 2),
        &edge_cases,
    );
}

#[test]
fn a_swap_loses_no_write_of_a_live_indexer() {
    let edge_cases = ["swap with a gap", "write to the old index", "unfinished swap", "discarded index"];
    check_seeds(
        get_seeds(0..400),
        |shared| run_concurrent_commands(shared, [Operation::Rebuild, Operation::Rebuild], 0),
        &edge_cases,
    );
}

#[test]
fn a_swap_beside_sync_leaves_no_fingerprint_or_key_of_the_old_index() {
    let edge_cases = ["swap with a gap", "skipped signal", "unfinished swap"];
    check_seeds(
        get_seeds(0..400),
        |shared| run_concurrent_commands(shared, [Operation::Rebuild, Operation::Repair], 1),
        &edge_cases,
    );
}

#[test]
fn a_seed_with_every_command_replays_exactly() {
    let trace = |seed| {
        run_scenario(seed, |shared| {
            run_concurrent_commands(shared, [Operation::Rebuild, Operation::Repair], 2)
        })
        .1()
    };
    (0..5).for_each(|seed| assert_eq!(trace(seed), trace(seed)));
}
