//! Implements Redis, index administration and writes to any index on a simulated connection.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::{Instant, sleep};
use trueup::error::{Error, Result};
use trueup::index::IndexWriter;
use trueup::index::admin::{Checkpoint, IndexAdmin, IndexOpener, OpenedIndex};
use trueup::kv::{KeyValueEntry, KeyValueStore, StreamEvent};
use trueup::model::records::{Write, WriteResult};
use trueup::util::spill::SpillQueue;

use super::cluster::{ALIAS, ClusterModel};
use super::workload::{self, schedule_concurrent_changes};
use crate::adapters::ModelIndex;
use crate::connection::SimulatedConnection;
use crate::model::IndexModel;
use crate::process::LEASE_MILLIS;
use crate::state::Simulation;

/// One run's client for all simulated servers.
pub struct SimulatedClient(pub Arc<SimulatedConnection>);

impl SimulatedClient {
    /// Delays some writes to the gate, so that other runs overtake them.
    async fn delay_randomly(&self) {
        let pause = {
            let simulation = &mut *self.0.simulation.lock();
            if simulation.draw_bool(0.2) { simulation.draw_duration(3_000) } else { Duration::ZERO }
        };
        sleep(pause).await;
    }

    /// A failed call may be applied at once, later, or never.
    async fn call_redis<T>(
        &self,
        step: &'static str,
        serve: impl FnOnce(&mut ClusterModel) -> T + Send + 'static,
    ) -> Result<T> {
        let shared = self.0.simulation.clone();
        self.0.simulate_hop().await;
        let answer = {
            let simulation = &mut *shared.lock();
            let is_down =
                !simulation.is_quiescent && simulation.cluster.redis_is_down_until > Some(Instant::now());
            if is_down || simulation.draw_bool(simulation.parameters.fault_rate / 4.0) {
                simulation.cluster.count_case(step);
                match if is_down { 0 } else { simulation.rng.u8(..3) } {
                    0 => {}
                    1 => drop(serve(&mut simulation.cluster)),
                    _ => {
                        let (shared, delay) = (shared.clone(), simulation.draw_duration(3_000));
                        tokio::spawn(async move {
                            sleep(delay).await;
                            serve(&mut shared.lock().cluster);
                        });
                    }
                }
                simulation.checker.record_note(format!("{}: {step}", self.0.get_holder_name()));
                Err(Error::failed("Redis is unavailable"))
            } else {
                let answer = serve(&mut simulation.cluster);
                let gate =
                    Vec::from_iter(simulation.cluster.keys.iter().filter(|(key, _)| key.starts_with("fp:")));
                simulation
                    .checker
                    .record_note(format!("{}: no {step}; {gate:.8?}", self.0.get_holder_name()));
                Ok(answer)
            }
        };
        self.0.simulate_hop().await;
        answer
    }
}

fn to_owned_keys(keys: &[&str]) -> Vec<String> {
    keys.iter().map(|key| (*key).to_owned()).collect()
}

#[async_trait]
impl KeyValueStore for SimulatedClient {
    async fn ping(&self) -> Result<()> {
        self.call_redis("lost ping", |_| ()).await
    }

    async fn get(&self, keys: &[&str]) -> Result<Vec<Option<Vec<u8>>>> {
        let keys = to_owned_keys(keys);
        self.call_redis("lost get", move |cluster| {
            keys.iter().map(|key| cluster.keys.get(key).map(|value| value.clone().into())).collect()
        })
        .await
    }

    async fn set(&self, keys: &[&str], value: &str, _: Duration) -> Result<()> {
        let entries = Vec::from_iter(to_owned_keys(keys).into_iter().map(|key| (key, value.to_owned())));
        self.delay_randomly().await;
        self.call_redis("lost claim", move |cluster| cluster.keys.extend(entries)).await
    }

    async fn compare_and_set(&self, expected: &str, entries: &[KeyValueEntry]) -> Result<()> {
        let (expected, entries) = (expected.to_owned(), entries.to_vec());
        self.delay_randomly().await;
        let replace = move |cluster: &mut ClusterModel| {
            for KeyValueEntry { key, value, .. } in entries {
                match cluster.keys.get(&key) == Some(&expected) {
                    true => drop(cluster.keys.insert(key, value)),
                    false => cluster.count_case("overtaken fingerprint"),
                }
            }
        };
        self.call_redis("lost store", replace).await
    }

    async fn delete(&self, keys: &[&str]) -> Result<()> {
        let keys = to_owned_keys(keys);
        self.call_redis("lost delete", move |cluster| cluster.keys.retain(|key, _| !keys.contains(key))).await
    }

    async fn append_events(&self, _: &str, _: u64, events: &[StreamEvent<'_>]) -> Result<()> {
        let events = Vec::from_iter(events.iter().map(|event| (event.id.to_owned(), event.key.to_owned())));
        let consume = move |cluster: &mut ClusterModel| {
            for (id, key) in events {
                match cluster.events.insert(key) {
                    true => drop(cluster.consumer_copies.insert(id.clone(), cluster.get_bodies(&id))),
                    false => cluster.count_case("repeated event"),
                }
            }
        };
        self.call_redis("lost event", consume).await
    }
}

/// `is_late` if the write is applied so long after it was sent that a later run may have read the id.
fn apply_write(simulation: &mut Simulation, author_name: &str, write: &Write, is_late: bool) -> WriteResult {
    let Write { id, location, condition, body, through_alias } = write.clone();
    let name = if through_alias { simulation.cluster.aliased_index.clone() } else { location.index };
    let written = workload::apply_request(
        simulation,
        author_name,
        &name,
        &id,
        location.routing.as_deref(),
        Some(condition),
        body,
    );
    let is_awaited = simulation.state.values().any(|(json, _)| {
        let journal = &serde_json::from_slice::<serde_json::Value>(json).unwrap()["contents"];
        let entries = [&journal["in_hand"], &journal["for_next_run"]["entries"]]
            .map(|entries| entries.as_array().cloned());
        entries.into_iter().flatten().flatten().any(|entry| entry["id"] == *id && entry["owed"].is_object())
    });
    if is_late && written != WriteResult::Conflict && name == simulation.cluster.aliased_index {
        simulation.cluster.count_case("late write");
        if !is_awaited {
            simulation.cluster.exempt_ids.insert(id);
        }
    }
    written
}

#[async_trait]
impl IndexWriter for SimulatedClient {
    async fn write_batch(&self, writes: &[Write]) -> Vec<WriteResult> {
        let (connection, sent_at) = (&self.0, Instant::now());
        connection.count_write();
        writes.iter().for_each(|write| schedule_concurrent_changes(&connection.simulation, &write.id));
        connection.simulate_hop().await;
        let serve = |write: &Write| {
            let (simulation, author_name) =
                (&mut *connection.simulation.lock(), connection.get_holder_name());
            let is_late = sent_at.elapsed().as_millis() > LEASE_MILLIS.into();
            if !simulation.draw_bool(simulation.parameters.fault_rate / 2.0) {
                return apply_write(simulation, &author_name, write, is_late);
            }
            match simulation.rng.u8(..4) {
                0 => return WriteResult::Retryable("429".to_owned()),
                1 => {}
                2 => drop(apply_write(simulation, &author_name, write, is_late)),
                _ => {
                    let (shared, delay, write) =
                        (connection.simulation.clone(), simulation.draw_duration(3_000), write.clone());
                    tokio::spawn(async move {
                        sleep(delay).await;
                        apply_write(&mut shared.lock(), &author_name, &write, true);
                    });
                }
            }
            WriteResult::Unknown("no reply".to_owned())
        };
        let written = writes.iter().map(serve).collect();
        writes.iter().for_each(|write| schedule_concurrent_changes(&connection.simulation, &write.id));
        connection.simulate_hop().await;
        written
    }
}

#[async_trait]
impl IndexOpener for SimulatedClient {
    async fn open_index(&self, name: &str) -> Result<Option<OpenedIndex<'_>>> {
        let resolve = |simulation: &mut Simulation| {
            let index = if name == ALIAS { &simulation.cluster.aliased_index } else { name };
            simulation.cluster.indices.contains_key(index).then(|| ModelIndex::new(&self.0, name, index))
        };
        let index = self.0.send_request(resolve).await?;
        Ok(index.map(|index| OpenedIndex { index: Box::new(index), writer: Box::new(Self(self.0.clone())) }))
    }
}

#[async_trait]
impl IndexAdmin for SimulatedClient {
    async fn create_index(&self, index: &str) -> Result<()> {
        let create = |simulation: &mut Simulation| {
            simulation.cluster.indices.insert(index.to_owned(), IndexModel::default());
            simulation.cluster.loading.insert(index.to_owned());
        };
        self.0.send_request(create).await
    }

    async fn restore_settings(&self, index: &str) -> Result<()> {
        self.0.send_request(|simulation| simulation.cluster.loading.retain(|name| name != index)).await
    }

    async fn wait_for_replicas(&self, _: &str) -> Result<()> {
        self.0.send_request(|_| ()).await
    }

    async fn detect_shard_loss(&self, _: &str) -> Error {
        std::future::pending().await
    }

    /// The model's indexer writes through the alias, and its documents have no ignored field.
    async fn get_checkpoint(&self, _: &str) -> Result<Checkpoint> {
        self.0.send_request(|_| Checkpoint::default()).await
    }

    async fn list_written_ids(
        &self,
        _: &str,
        _: &Checkpoint,
        _: Option<&[String]>,
    ) -> Result<SpillQueue<String>> {
        self.0.send_request(|_| SpillQueue::default()).await
    }

    async fn refresh_index(&self, index: &str) -> Result<()> {
        self.0
            .send_request(|simulation| {
                simulation.cluster.indices.get_mut(index).into_iter().for_each(IndexModel::refresh)
            })
            .await
    }

    fn hides_documents(&self) -> bool {
        false
    }

    async fn count_visible_documents(&self, index: &str) -> Result<u64> {
        self.0.send_request(|simulation| simulation.get_index_by_name(index).searchable.len() as u64).await
    }

    async fn swap_aliases(&self, from: &str, to: &str) -> Result<()> {
        // A swap can lose only the writes just before it.
        workload::IDS.iter().for_each(|id| schedule_concurrent_changes(&self.0.simulation, id));
        sleep(Duration::from_millis(100)).await;
        let swap = |simulation: &mut Simulation| {
            if simulation.cluster.aliased_index != from {
                return Err(Error::failed("the alias is not there"));
            }
            let is_ready = !simulation.cluster.loading.contains(to)
                && workload::has_constant_document(simulation.get_index_by_name(to));
            simulation.checker.require(is_ready, || format!("the alias moved to {to} before it could serve"));
            let is_behind = workload::IDS.iter().any(|id| !workload::is_in_sync(simulation, to, id));
            simulation.cluster.count_case(if is_behind { "swap with a gap" } else { "swap" });
            simulation.checker.record_note(format!("the alias moves to {to}"));
            to.clone_into(&mut simulation.cluster.aliased_index);
            Ok(())
        };
        self.0.send_request(swap).await?
    }

    fn format_swap_command(&self, from: &str, to: &str) -> String {
        format!("{from} {to}")
    }

    async fn delete_index(&self, index: &str) -> Result<()> {
        let discard = |simulation: &mut Simulation| {
            simulation.cluster.count_case("discarded index");
            let is_live = simulation.cluster.aliased_index == index;
            simulation.checker.require(!is_live, || format!("{index} was discarded under the alias"));
            simulation.cluster.indices.retain(|name, _| name != index || is_live);
        };
        self.0.send_request(discard).await
    }
}
