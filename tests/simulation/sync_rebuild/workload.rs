//! The application, whose values repeat; the readers that fill the cache; and the check of the final state.

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, sleep};
use trueup::document::canonical::Fingerprint;
use trueup::document::json::Parser;
use trueup::document::paths::PathRules;
use trueup::model::records::{WriteCondition, WriteResult};

use super::cluster::{ClusterModel, FIRST_INDEX};
use crate::model::IndexModel;
use crate::state::{Mode, REFRESH_INTERVAL, Row, SharedSimulation, Simulation};

pub const IDS: [&str; 3] = ["x", "y", "z"];
/// Never changes, so that the source is never empty.
const CONSTANT_ID: &str = "anchor";
const SELLERS: [&str; 3] = ["s0", "s1", "s2"];

pub fn populate(simulation: &mut Simulation) {
    simulation.parameters.deletes_orphans = true;
    if simulation.parameters.mode == Mode::Internal {
        // With a version in the document, no body could repeat.
        simulation.parameters.mode = Mode::InternalWithNoStamp;
    }
    simulation.cluster.aliased_index = FIRST_INDEX.to_owned();
    simulation.cluster.indices.insert(FIRST_INDEX.to_owned(), IndexModel::default());
    for id in IDS.into_iter().chain([CONSTANT_ID]) {
        let row = generate_row(simulation, 1);
        let condition = (simulation.parameters.mode == Mode::External).then_some(WriteCondition::External(1));
        apply_request(
            simulation,
            "the start",
            FIRST_INDEX,
            id,
            row.routing.as_deref(),
            condition,
            row.body.clone(),
        );
        simulation.cluster.consumer_copies.insert(id.to_owned(), Vec::from_iter(row.body.clone()));
        simulation.history.insert(id.to_owned(), vec![row]);
    }
    simulation.cluster.refresh(|_| false);
}

fn generate_row(simulation: &mut Simulation, version: u64) -> Row {
    let seller =
        if simulation.rng.u8(..4) == 0 { SELLERS[simulation.rng.usize(..SELLERS.len())] } else { SELLERS[0] };
    let body = format!(r#"{{"price":{},"seller":"{seller}"}}"#, simulation.rng.u8(..2));
    Row {
        version,
        body: Some(body.into()),
        routing: simulation.parameters.is_routed.then(|| seller.to_owned()),
    }
}

fn change_row(simulation: &mut Simulation, id: &str) {
    let last = simulation.get_row(id);
    let version = last.version + 1;
    let row = match simulation.rng.u8(..8) {
        0 => Row { version, body: None, ..last },
        // A change to no indexed field.
        1 | 2 => Row { version, ..last },
        _ => generate_row(simulation, version),
    };
    simulation.checker.record_source_write(id, &row);
    let history = simulation.history.get_mut(id).unwrap();
    let comes_back = matches!(&history[..], [.., a, b] if a.body == row.body && b.body != row.body);
    history.push(row);
    simulation.cluster.signals.push_back((id.to_owned(), history.len() - 1));
    if comes_back {
        simulation.cluster.count_case("A, B, A");
    }
}

/// May schedule one or two changes to an id that a run is writing.
pub fn schedule_concurrent_changes(shared: &SharedSimulation, id: &str) {
    let simulation = &mut *shared.lock();
    if IDS.contains(&id) && simulation.draw_bool(simulation.parameters.race_rate) {
        let pauses = Vec::from_iter((0..simulation.rng.usize(1..=2)).map(|_| simulation.draw_duration(60)));
        let (shared, id) = (shared.clone(), id.to_owned());
        tokio::spawn(async move {
            for pause in pauses {
                sleep(pause).await;
                let simulation = &mut *shared.lock();
                if !simulation.is_quiescent {
                    change_row(simulation, &id);
                }
            }
        });
    }
}

/// Changes the source and causes Redis outages until `is_quiescent` is set.
pub async fn run_workload(shared: SharedSimulation) {
    while !shared.lock().is_quiescent {
        let pause = {
            let simulation = &mut *shared.lock();
            let id = IDS[simulation.rng.usize(..IDS.len())];
            change_row(simulation, id);
            if simulation.draw_bool(simulation.parameters.fault_rate / 4.0) {
                simulation.cluster.redis_is_down_until =
                    Some(Instant::now() + simulation.draw_duration(6_000));
            }
            simulation.draw_duration(1_500)
        };
        sleep(pause).await;
    }
}

/// Refreshes the indices and fills the cache from the alias, once per refresh interval.
pub async fn run_readers(shared: SharedSimulation) {
    loop {
        sleep(REFRESH_INTERVAL).await;
        let simulation = &mut *shared.lock();
        let gc_deletes = simulation.parameters.gc_deletes;
        simulation.cluster.refresh(|deleted_at| deleted_at.elapsed() > gc_deletes);
        for (key, value) in compute_cache_entries(&simulation.cluster) {
            simulation.cluster.keys.entry(key).or_insert(value);
        }
        let is_served = has_constant_document(simulation.cluster.get_live_index());
        simulation.checker.require(is_served, || "a search of the alias lacks a document".to_owned());
    }
}

/// An indexer that is independent of trueup. A write goes to the index that the alias had when it was sent.
pub async fn run_live_indexer(shared: SharedSimulation) {
    loop {
        let (next, pause) = {
            let simulation = &mut *shared.lock();
            let max_millis = if simulation.rng.bool() { 20 } else { 600 };
            (
                simulation
                    .cluster
                    .signals
                    .pop_front()
                    .map(|signal| (signal, simulation.cluster.aliased_index.clone())),
                simulation.draw_duration(max_millis),
            )
        };
        sleep(if next.is_some() { pause } else { Duration::from_millis(200) }).await;
        let Some(((id, history_index), index)) = next else { continue };
        let simulation = &mut *shared.lock();
        if index != simulation.cluster.aliased_index {
            simulation.cluster.count_case("write to the old index");
        }
        let [before, row] = [history_index - 1, history_index]
            .map(|history_index| simulation.history[&id][history_index].clone());
        let condition = (simulation.parameters.mode == Mode::External)
            .then_some(WriteCondition::ExternalGte(row.version));
        if before.body.is_some() && before.routing != row.routing {
            apply_request(simulation, "the indexer", &index, &id, before.routing.as_deref(), condition, None);
        }
        apply_request(simulation, "the indexer", &index, &id, row.routing.as_deref(), condition, row.body);
    }
}

pub fn apply_request(
    simulation: &mut Simulation,
    author_name: &str,
    index: &str,
    id: &str,
    routing: Option<&str>,
    condition: Option<WriteCondition>,
    body: Option<Bytes>,
) -> WriteResult {
    let note = format!("{author_name} writes {id} to {index}: {routing:?} {condition:?} {body:?}");
    // A write to a deleted index creates it.
    let written =
        simulation.cluster.indices.entry(index.to_owned()).or_default().apply(id, routing, condition, body);
    simulation.checker.record_note(format!("{note} {written:?}"));
    written
}

pub fn has_constant_document(index: &IndexModel) -> bool {
    index.searchable.keys().any(|(_, id)| id == CONSTANT_ID)
}

pub fn is_in_sync(simulation: &Simulation, index: &str, id: &str) -> bool {
    let row = simulation.get_row(id);
    let copies = simulation.cluster.indices[index].iterate_copies(id).map(|slot| (&slot.body, &slot.routing));
    copies.eq(row.body.is_some().then_some((&row.body, &row.routing)))
}

/// What each cache key would hold if it were filled now.
fn compute_cache_entries(cluster: &ClusterModel) -> Vec<(String, String)> {
    let shown = IDS.map(|id| (id, format!("{:?}", cluster.get_bodies(id))));
    let list = |seller: &str| {
        format!(
            "{:?}",
            BTreeSet::from_iter(shown.iter().filter(|(_, text)| text.contains(seller)).map(|(id, _)| id))
        )
    };
    let lists = SELLERS.map(|seller| (format!("seller:{seller}"), list(seller)));
    shown.iter().map(|(id, text)| (format!("doc:{id}"), text.clone())).chain(lists).collect()
}

/// `checks_redis` if trueup made every write, and so is responsible for the keys in Redis.
pub fn check_final_state(simulation: &mut Simulation, checks_redis: bool) {
    if !simulation.cluster.exempt_ids.is_empty() {
        return simulation.cluster.count_case("exempt seed");
    }
    let (cluster, mut violations) = (&simulation.cluster, Vec::new());
    violations.extend(
        IDS.iter()
            .filter(|id| !is_in_sync(simulation, &cluster.aliased_index, id))
            .map(|id| format!("the copy of {id}")),
    );
    for id in IDS.into_iter().filter(|_| checks_redis) {
        let fingerprint = cluster.get_live_index().iterate_copies(id).next().map(|slot| {
            let mut parser = Parser::default();
            let body = parser.parse(slot.body.as_deref().unwrap()).unwrap();
            Fingerprint::compute(body, slot.routing.as_deref(), &PathRules::default(), &mut Vec::new())
                .to_hex()
        });
        let stored = cluster.keys.get(&format!("fp:{id}")).filter(|value| !value.starts_with("claim:"));
        violations.extend(
            stored.filter(|_| stored != fingerprint.as_ref()).map(|_| format!("the fingerprint of {id}")),
        );
        violations.extend(
            (cluster.consumer_copies[id] != cluster.get_bodies(id))
                .then(|| format!("the stream's copy of {id}")),
        );
    }
    let is_stale = |(key, value): &(String, String)| {
        checks_redis && cluster.keys.get(key).is_some_and(|cached| cached != value)
    };
    violations.extend(
        compute_cache_entries(cluster).into_iter().filter(is_stale).map(|(key, _)| format!("the key {key}")),
    );
    simulation.checker.require(violations.is_empty(), || format!("wrong in the final state: {violations:?}"));
}
