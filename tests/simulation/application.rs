//! The application that changes the source, the live indexer that follows it, and corruption of copies.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, sleep, sleep_until};
use trueup::model::records::WriteCondition;

use crate::checker::Author;
use crate::state::{IndexRequest, Mode, Row, SETTLE, SharedSimulation, Simulation};

/// Few ids, so that runs, the application and the indexer often act on the same one.
pub const IDS: [&str; 4] = ["a", "b", "c", "d"];
/// Never changes, so that the source is never empty.
pub const CONSTANT_ID: &str = "anchor";
/// Exists only in the index.
pub const ORPHAN_ID: &str = "orphan";

/// Two of these route to the same shard.
const SELLERS: [&str; 3] = ["s0", "s1", "s2"];

pub fn populate(shared: &SharedSimulation) {
    let simulation = &mut *shared.lock();
    for id in IDS.into_iter().chain([CONSTANT_ID, ORPHAN_ID]) {
        simulation.history.insert(id.to_owned(), vec![Row::default()]);
        let row = generate_next_row(simulation, id, false);
        if id == ORPHAN_ID {
            simulation.apply(Author::Corruption, &create_index_request(simulation, id, &row));
        } else {
            commit_row(simulation, id, row);
            if id == CONSTANT_ID || !simulation.draw_bool(simulation.parameters.event_loss_rate) {
                index_row(simulation, id, 1);
            } else {
                simulation.checker.taint(id);
            }
        }
    }
}

/// Changes documents until `is_quiescent` is set.
pub async fn run_workload(shared: SharedSimulation) {
    while !shared.lock().is_quiescent {
        let (pause, id, corrupts) = {
            let simulation = &mut *shared.lock();
            (
                simulation.draw_duration(3_000),
                IDS[simulation.rng.usize(..IDS.len())],
                simulation.draw_bool(simulation.parameters.event_loss_rate / 4.0),
            )
        };
        if corrupts {
            corrupt_copy(&mut shared.lock(), id)
        } else {
            change_row(&shared, id)
        }
        sleep(pause).await;
    }
}

/// May schedule one or two changes to an id that a run has just read.
pub fn schedule_concurrent_changes(shared: &SharedSimulation, id: &str) {
    let simulation = &mut *shared.lock();
    if IDS.contains(&id) && simulation.draw_bool(simulation.parameters.race_rate) {
        let pauses = Vec::from_iter((0..simulation.rng.usize(1..=2)).map(|_| simulation.draw_duration(40)));
        let (shared, id) = (shared.clone(), id.to_owned());
        tokio::spawn(async move {
            for pause in pauses {
                sleep(pause).await;
                if !shared.lock().is_quiescent {
                    change_row(&shared, &id);
                }
            }
        });
    }
}

/// Recreates a deleted id at version 1, which the index rejects while it has the tombstone.
pub fn recreate_row(simulation: &mut Simulation, id: &str) {
    let row = Row { version: 1, ..generate_next_row(simulation, id, false) };
    let row = Row { body: Some(create_body(simulation.parameters.mode, 0, &row)), ..row };
    commit_row(simulation, id, row);
    simulation.checker.taint(id);
    simulation.checker.allow_rejections();
    index_row(simulation, id, simulation.history[id].len() - 1);
}

/// Updates or creates the row with a price that it has never had. The change is not indexed.
pub fn update_row(simulation: &mut Simulation, id: &str) -> usize {
    let row = generate_next_row(simulation, id, false);
    commit_row(
        simulation,
        id,
        Row { body: Some(create_body(simulation.parameters.mode, row.version + 10, &row)), ..row },
    );
    simulation.history[id].len() - 1
}

/// Deletes the row. The change is not indexed.
pub fn delete_row(simulation: &mut Simulation, id: &str) -> usize {
    let row = generate_next_row(simulation, id, true);
    commit_row(simulation, id, row);
    simulation.history[id].len() - 1
}

pub fn change_row(shared: &SharedSimulation, id: &str) {
    let simulation = &mut *shared.lock();
    let deletes = simulation.get_row(id).body.is_some() && simulation.rng.u8(..5) < 2;
    let row = generate_next_row(simulation, id, deletes);
    commit_row(simulation, id, row);
    let (history_index, is_lost) = (
        simulation.history[id].len() - 1,
        simulation.is_indexer_stopped || simulation.draw_bool(simulation.parameters.event_loss_rate),
    );
    let due = if is_lost {
        simulation.checker.taint(id);
        if simulation.is_indexer_stopped || simulation.rng.u8(..4) > 0 {
            return;
        }
        Instant::now() + SETTLE + simulation.draw_duration(5_000)
    } else {
        // In order, and within `settle`.
        let max_millis = if simulation.rng.bool() { 20 } else { SETTLE.as_millis() as u64 * 8 / 10 };
        let due = Instant::now() + simulation.draw_duration(max_millis);
        let last = simulation.event_deadlines.entry(id.to_owned()).or_insert(due);
        *last = due.max(*last + Duration::from_millis(1));
        *last
    };
    let (shared, id) = (shared.clone(), id.to_owned());
    tokio::spawn(async move {
        sleep_until(due).await;
        let simulation = &mut *shared.lock();
        if is_lost {
            simulation.checker.taint(&id);
        }
        index_row(simulation, &id, history_index);
        if simulation.is_in_sync(&id) && simulation.event_deadlines.get(&id).is_none_or(|last| *last <= due) {
            simulation.checker.mark_converged(&id);
        }
    });
}

fn generate_next_row(simulation: &mut Simulation, id: &str, deletes: bool) -> Row {
    let (last, parameters) = (simulation.get_row(id), simulation.parameters);
    if deletes {
        return Row {
            version: last.version + u64::from(parameters.deletes_raise_versions),
            body: None,
            ..last
        };
    }
    let routing = match last.routing {
        Some(routing) if simulation.rng.bool() => Some(routing),
        _ => parameters.is_routed.then(|| SELLERS[simulation.rng.usize(..SELLERS.len())].to_owned()),
    };
    let row = Row { version: last.version + 1, body: None, routing };
    // Values repeat, except without stamps, where a change back to an earlier value is undetectable.
    let price =
        if parameters.mode == Mode::InternalWithNoStamp { row.version } else { simulation.rng.u64(..3) };
    Row { body: Some(create_body(parameters.mode, price, &row)), ..row }
}

fn create_body(mode: Mode, price: u64, row: &Row) -> Bytes {
    let seller = row.routing.as_deref().unwrap_or_default();
    let version = if mode == Mode::Internal { row.version } else { 0 };
    format!(r#"{{"price":{price},"seller":"{seller}","version":{version}}}"#).into()
}

fn commit_row(simulation: &mut Simulation, id: &str, row: Row) {
    simulation.checker.record_source_write(id, &row);
    simulation.history.get_mut(id).unwrap().push(row);
}

/// Applies the indexer's event for the id's state at `history_index`.
pub fn index_row(simulation: &mut Simulation, id: &str, history_index: usize) {
    let [before, row] =
        [history_index - 1, history_index].map(|history_index| simulation.history[id][history_index].clone());
    let mut change = create_index_request(simulation, id, &row);
    if before.body.is_some() && before.routing != row.routing {
        // The delete and the write of a routing change have the same version, and may reach the same shard.
        change.condition = change.condition.map(|_| WriteCondition::ExternalGte(row.version));
        simulation.apply(
            Author::Indexer { history_index },
            &IndexRequest { routing: before.routing, body: None, ..change.clone() },
        );
    }
    simulation.apply(Author::Indexer { history_index }, &change);
}

fn create_index_request(simulation: &Simulation, id: &str, row: &Row) -> IndexRequest {
    let condition = if row.body.is_some() { WriteCondition::External } else { WriteCondition::ExternalGte };
    IndexRequest {
        id: id.to_owned(),
        routing: row.routing.clone(),
        condition: (simulation.parameters.mode == Mode::External).then(|| condition(row.version)),
        body: row.body.clone(),
    }
}

/// Changes a copy's content without changing its stamp.
fn corrupt_copy(simulation: &mut Simulation, id: &str) {
    let Some(slot) = simulation.get_index().iterate_copies(id).next().cloned() else { return };
    let text = String::from_utf8_lossy(slot.body.as_deref().unwrap()).replace(r#""price":"#, r#""price":9"#);
    let condition =
        (simulation.parameters.mode == Mode::External).then_some(WriteCondition::ExternalGte(slot.version));
    simulation.apply(
        Author::Corruption,
        &IndexRequest { id: id.to_owned(), routing: slot.routing, condition, body: Some(text.into()) },
    );
}
