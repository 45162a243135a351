//! A stopped indexer, short-lived rows, a lagging source, open transactions, and a diverged shard replica.

use std::time::Duration;

use tokio::time::sleep;
use trueup::model::depth::Depth;
use trueup::report::Command;

use crate::application::{self, IDS, change_row, delete_row, index_row, update_row};
use crate::process::{RunPlan, execute_run};
use crate::state::{Mode, REFRESH_INTERVAL, SETTLE, SharedSimulation};

/// Makes the indexer reliable, and leaves all source changes to the scenario.
async fn populate_in_sync(shared: &SharedSimulation) {
    shared.lock().parameters.event_loss_rate = 0.0;
    shared.lock().parameters.race_rate = 0.0;
    application::populate(shared);
    sleep(REFRESH_INTERVAL * 2).await;
}

fn generate_run_plan(shared: &SharedSimulation, command: Command) -> RunPlan {
    let depth = [Depth::Stamps, Depth::Sample, Depth::Full][shared.lock().rng.usize(..3)];
    RunPlan { depth, ..RunPlan::at_full_depth(command) }
}

/// Every row changes several times in each `settle`, and the checker requires each lasting drift to be found.
pub async fn run_beside_dead_indexer(shared: SharedSimulation) {
    application::populate(&shared);
    shared.lock().is_indexer_stopped = true;
    for id in IDS {
        let shared = shared.clone();
        tokio::spawn(async move {
            while !shared.lock().is_quiescent {
                if shared.lock().rng.u8(..20) == 0 {
                    change_row(&shared, id);
                } else {
                    let simulation = &mut *shared.lock();
                    update_row(simulation, id);
                    simulation.checker.taint(id);
                }
                let pause = shared.lock().draw_duration(300);
                sleep(pause + Duration::from_millis(1)).await;
            }
        });
    }
    sleep(REFRESH_INTERVAL * 3).await;
    execute_run(&shared, generate_run_plan(&shared, Command::Audit)).await;
    shared.lock().is_quiescent = true;
}

/// Each row is created during the scan and deleted before the recheck, so the run may see only its copy. The
/// indexer keeps within `settle`, so any finding is false.
pub async fn run_beside_short_lived_rows(shared: SharedSimulation) {
    populate_in_sync(&shared).await;
    for id in IDS {
        let simulation = &mut *shared.lock();
        let history_index = delete_row(simulation, id);
        index_row(simulation, id, history_index);
    }
    sleep(REFRESH_INTERVAL * 2).await;
    for id in IDS {
        let shared = shared.clone();
        let [start, lifetime] = [100, 1_000].map(|max_millis| shared.lock().draw_duration(max_millis));
        tokio::spawn(async move {
            sleep(start).await;
            {
                let simulation = &mut *shared.lock();
                let history_index = update_row(simulation, id);
                index_row(simulation, id, history_index);
                simulation.refresh_index();
            }
            sleep(lifetime + SETTLE / 2).await;
            let history_index = delete_row(&mut shared.lock(), id);
            sleep(SETTLE * 8 / 10).await;
            index_row(&mut shared.lock(), id, history_index);
        });
    }
    execute_run(&shared, generate_run_plan(&shared, Command::Audit)).await;
}

/// The run reads a replica that has stopped replaying, beside a healthy indexer. Only stamps reveal this.
pub async fn run_on_lagging_source(shared: SharedSimulation) {
    {
        let parameters = &mut shared.lock().parameters;
        parameters.mode = if parameters.mode == Mode::External { Mode::External } else { Mode::Internal };
    }
    populate_in_sync(&shared).await;
    {
        let simulation = &mut *shared.lock();
        for id in IDS {
            simulation.visible_rows.insert(id.to_owned(), simulation.history[id].len() - 1);
            // An audit correctly reports that the index differs from this source.
            simulation.checker.taint(id);
            let history_index = update_row(simulation, id);
            index_row(simulation, id, history_index);
        }
    }
    sleep(REFRESH_INTERVAL * 2).await;
    let ids = shared.lock().rng.bool().then(|| IDS[..1].to_vec());
    execute_run(&shared, RunPlan { ids, ..generate_run_plan(&shared, Command::Repair) }).await;
}

/// The application indexes each change at once, and commits it up to six seconds later.
pub async fn run_beside_open_transactions(shared: SharedSimulation) {
    populate_in_sync(&shared).await;
    for id in IDS {
        let shared = shared.clone();
        tokio::spawn(async move {
            for number in 0..4 {
                let (name, pause) = (format!("{id}{number}"), shared.lock().draw_duration(3_000));
                sleep(pause).await;
                let duration = {
                    let simulation = &mut *shared.lock();
                    simulation.visible_rows.insert(id.to_owned(), simulation.history[id].len() - 1);
                    simulation.open_transactions.insert(name.clone());
                    simulation.checker.taint(id);
                    let history_index = update_row(simulation, id);
                    index_row(simulation, id, history_index);
                    simulation.draw_duration(6_000)
                };
                sleep(duration).await;
                let simulation = &mut *shared.lock();
                simulation.visible_rows.remove(id);
                simulation.open_transactions.remove(&name);
            }
        });
    }
    for _ in 0..3 {
        sleep(REFRESH_INTERVAL * 2).await;
        execute_run(&shared, generate_run_plan(&shared, Command::Repair)).await;
    }
}

/// Half of the searches reach a replica that stalled at the start, as they may while a primary moves.
pub async fn run_beside_stalled_replica(shared: SharedSimulation) {
    application::populate(&shared);
    sleep(REFRESH_INTERVAL * 2).await;
    let replica = shared.lock().get_index().clone();
    shared.lock().stalled_replica = Some(replica);
    tokio::spawn(application::run_workload(shared.clone()));
    for command in [Command::Audit, Command::Repair, Command::Repair] {
        sleep(REFRESH_INTERVAL * 5).await;
        execute_run(&shared, generate_run_plan(&shared, command)).await;
    }
    shared.lock().is_quiescent = true;
}
