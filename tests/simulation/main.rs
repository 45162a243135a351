//! Runs the real commands against a model source, index and live indexer, on a paused clock.
//!
//! A seed determines everything, so a failure replays: `TRUEUP_SEEDS=17..18` runs one seed and prints its trace.

mod adapters;
mod application;
mod checker;
mod connection;
mod deployments;
mod model;
mod process;
mod repairs;
mod state;
mod strategies;
mod sync_rebuild;

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use rayon::prelude::*;

use checker::Counters;
use state::{SharedSimulation, Simulation};

fn get_seeds(default: Range<u64>) -> Range<u64> {
    std::env::var("TRUEUP_SEEDS").map_or(default, |range| {
        let (start, end) = range.split_once("..").expect("write TRUEUP_SEEDS like 0..2000");
        start.parse().unwrap()..end.parse().unwrap()
    })
}

/// Returns the final state, and a function that formats the trace.
fn run_scenario<F: Future<Output = ()>>(
    seed: u64,
    scenario: impl Fn(SharedSimulation) -> F,
) -> (SharedSimulation, impl Fn() -> String) {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let (shared, start) = runtime.block_on(async {
        let (shared, start) = (Arc::new(Mutex::new(Simulation::new(seed))), tokio::time::Instant::now());
        scenario(shared.clone()).await;
        (shared, start)
    });
    let simulation = shared.clone();
    let trace = move || {
        let simulation = simulation.lock();
        let line =
            |(at, event): &(tokio::time::Instant, _)| format!("{:>9} {event:?}\n", (*at - start).as_millis());
        format!(
            "{:?}\n{}",
            simulation.parameters,
            String::from_iter(simulation.checker.trace.iter().map(line))
        )
    };
    (shared, trace)
}

/// Fails on the first seed with a violation. Otherwise returns the counters of all seeds.
fn run_seeds<F: Future<Output = ()>>(
    seeds: Range<u64>,
    scenario: impl Fn(SharedSimulation) -> F + Sync,
) -> Counters {
    let counters = Mutex::new(Counters::default());
    let failure = seeds.clone().into_par_iter().find_map_any(|seed| {
        let (shared, trace) = run_scenario(seed, &scenario);
        *counters.lock() += shared.lock().checker.counters;
        let violation = shared.lock().checker.violations.first().cloned()?;
        Some(format!("{}seed {seed}: {violation}", trace()))
    });
    if let Some(failure) = failure {
        panic!("{failure}");
    }
    println!("seeds {seeds:?}: {:?}", counters.lock());
    counters.into_inner()
}

#[test]
fn no_repair_harms_the_index_or_gives_a_false_verdict() {
    let seeds = get_seeds(0..2_000);
    let min_count = (seeds.end - seeds.start) / 100;
    let Counters {
        writes,
        deletes,
        conflicts,
        raced_writes,
        unanswered_writes,
        crashes,
        stalls,
        lost_leases,
        findings,
        changing_row_drift: _,
    } = run_seeds(seeds, repairs::run_overlapping_repairs);
    let counts =
        [writes, deletes, conflicts, raced_writes, unanswered_writes, crashes, stalls, lost_leases, findings];
    assert!(counts.iter().all(|count| *count >= min_count), "an edge case occurred too rarely: {counts:?}");
}

#[test]
fn lasting_drift_is_found_beside_a_dead_indexer() {
    let seeds = get_seeds(0..400);
    assert!(
        run_seeds(seeds.clone(), deployments::run_beside_dead_indexer).changing_row_drift
            > seeds.end - seeds.start
    );
}

#[test]
fn a_short_lived_row_is_not_an_orphan() {
    let seeds = get_seeds(0..400);
    // Each audit that completes finds the one real orphan.
    let finding_count = run_seeds(seeds.clone(), deployments::run_beside_short_lived_rows).findings;
    assert!(finding_count > (seeds.end - seeds.start) / 2);
}

#[test]
fn nothing_is_written_from_a_lagging_source() {
    let counters = run_seeds(get_seeds(0..400), deployments::run_on_lagging_source);
    assert!(counters.findings > 0 && counters.writes + counters.deletes == 0, "{counters:?}");
}

#[test]
fn no_copy_of_an_open_transaction_is_overwritten() {
    let seeds = get_seeds(0..400);
    assert!(
        run_seeds(seeds.clone(), deployments::run_beside_open_transactions).findings
            > seeds.end - seeds.start
    );
}

#[test]
fn a_stalled_shard_replica_causes_no_harm_and_is_reported() {
    assert!(run_seeds(get_seeds(0..400), deployments::run_beside_stalled_replica).writes > 0);
}

#[test]
fn a_ledger_and_partitions_find_exactly_what_a_plain_audit_finds() {
    let seeds = get_seeds(0..200);
    assert!(
        run_seeds(seeds.clone(), strategies::compare_audit_strategies).findings > seeds.end - seeds.start
    );
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..20 {
        assert_eq!(
            run_scenario(seed, repairs::run_overlapping_repairs).1(),
            run_scenario(seed, repairs::run_overlapping_repairs).1()
        );
    }
}
