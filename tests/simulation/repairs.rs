//! Audits and repairs that overlap, crash and stall beside a live indexer, followed by runs without faults.

use std::time::Duration;

use tokio::time::sleep;
use trueup::model::depth::Depth;
use trueup::model::finding::{DriftKind, Outcome};
use trueup::report::{Command, Status};

use crate::application::{self, IDS, ORPHAN_ID};
use crate::checker::Author;
use crate::connection::{FaultTrigger, ProcessFault};
use crate::process::{RunPlan, execute_run};
use crate::state::{Mode, SharedSimulation, Simulation};

/// Longer than any delayed event, delayed write or tombstone.
const QUIESCENCE_PERIOD: Duration = Duration::from_secs(120);

pub async fn run_overlapping_repairs(shared: SharedSimulation) {
    application::populate(&shared);
    tokio::spawn(application::run_workload(shared.clone()));
    let mut start = Duration::ZERO;
    let runs = [(); 4].map(|()| {
        let (simulation, shared) = (&mut *shared.lock(), &shared);
        start += simulation.draw_duration(9_000);
        let plan = generate_run_plan(simulation);
        async move {
            sleep(start).await;
            execute_run(shared, plan).await;
        }
    });
    futures::future::join_all(runs).await;
    shared.lock().is_quiescent = true;
    sleep(QUIESCENCE_PERIOD).await;

    replay_journal(&shared).await;
    let deleted = repair_without_faults(&shared).await;
    if shared.lock().parameters.mode == Mode::External && !deleted.is_empty() {
        recreate_deleted_rows(&shared, &deleted).await;
    }
}

fn generate_run_plan(simulation: &mut Simulation) -> RunPlan {
    let rng = &mut simulation.rng;
    let trigger =
        if rng.bool() { FaultTrigger::Hop(rng.u32(..120)) } else { FaultTrigger::Write(rng.u32(..2)) };
    RunPlan {
        command: if rng.u8(..6) == 0 { Command::Audit } else { Command::Repair },
        depth: [Depth::Stamps, Depth::Sample, Depth::Full][rng.usize(..3)],
        ids: (rng.u8(..6) == 0).then(|| IDS[..rng.usize(1..=IDS.len())].to_vec()),
        scheduled_fault: [None, Some((ProcessFault::Crash, trigger)), Some((ProcessFault::Stall, trigger))]
            [rng.usize(..3)],
        partition: None,
        uses_ledger: rng.bool(),
    }
}

/// A repair of no ids only replays the journal, and must undo the raced writes of earlier runs.
async fn replay_journal(shared: &SharedSimulation) {
    execute_run(shared, RunPlan { ids: Some(Vec::new()), ..RunPlan::at_full_depth(Command::Repair) }).await;
    let checker = &mut shared.lock().checker;
    let left =
        checker.list_raced_ids(|author| matches!(author, Author::Run { is_after_journal_expiry: false, .. }));
    checker.require(left.is_empty(), || format!("the journal did not undo the writes of {left:?}"));
}

/// Returns the ids that the repair deleted.
async fn repair_without_faults(shared: &SharedSimulation) -> Vec<String> {
    sleep(QUIESCENCE_PERIOD).await;
    let (report, findings) = execute_run(shared, RunPlan::at_full_depth(Command::Repair)).await.unwrap();
    let simulation = &mut *shared.lock();
    let drifted = Vec::from_iter(simulation.history.keys().filter(|id| !simulation.is_in_sync(id)).cloned());
    let is_kept =
        |id: &String| !simulation.parameters.deletes_orphans && simulation.get_row(id).body.is_none();
    let agrees = drifted.iter().all(is_kept);
    simulation.checker.require(agrees, || format!("after a run without faults, {drifted:?} still differ"));
    let is_correct =
        if drifted.is_empty() { report.status.exit_code() == 0 } else { report.status == Status::Drift };
    simulation
        .checker
        .require(is_correct, || format!("the verdict of a run without faults is {}", report.status));
    let deleted = findings
        .into_iter()
        .filter(|finding| (finding.kind, finding.outcome) == (DriftKind::Orphaned, Outcome::Repaired));
    deleted.map(|finding| finding.id).filter(|id| id != ORPHAN_ID).collect()
}

/// The index rejects these rows until their tombstones expire, so the next run must find them in the journal.
async fn recreate_deleted_rows(shared: &SharedSimulation, ids: &[String]) {
    ids.iter().for_each(|id| application::recreate_row(&mut shared.lock(), id));
    sleep(QUIESCENCE_PERIOD).await;
    replay_journal(shared).await;
    let simulation = &mut *shared.lock();
    let agrees = ids.iter().all(|id| simulation.is_in_sync(id));
    simulation
        .checker
        .require(agrees, || format!("of {ids:?}, a recreated row is still missing from the index"));
}
