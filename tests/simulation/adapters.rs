//! Implements the source, index and state traits on the simulation.

use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use trueup::document::json::Parser;
use trueup::error::{Error, Result};
use trueup::index::{IndexReader, IndexWriter, StateStore};
use trueup::model::records::{
    AliasTopology, IndexCopy, IndexLocation, Membership, Revision, SourceDocument, Write, WriteResult,
};
use trueup::model::stamp::Stamp;
use trueup::reconcile::ledger::{CopyRevision, ShardSummary, hash_location};
use trueup::scan_sink::{IdIterator, ScanPage, ScanSink, ScannedBody};
use trueup::source::{Source, SourceCapabilities};

use crate::application::schedule_concurrent_changes;
use crate::checker::Author;
use crate::connection::SimulatedConnection;
use crate::model::{SHARDS, Slot, create_key};
use crate::state::{IndexRequest, Mode, Simulation};

pub const STATE_KEY: &str = "job";
const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(4);
pub const INDEX: &str = "products-1";

pub struct ModelSource<'a> {
    pub connection: &'a SimulatedConnection,
    profile: SourceCapabilities,
}

impl<'a> ModelSource<'a> {
    pub fn new(connection: &'a SimulatedConnection) -> Self {
        let has_version = connection.simulation.lock().parameters.mode != Mode::InternalWithNoStamp;
        Self {
            connection,
            profile: SourceCapabilities {
                has_version,
                transaction_timeout: TRANSACTION_TIMEOUT,
                ..SourceCapabilities::default()
            },
        }
    }
}

fn get_source_document(simulation: &Simulation, id: &str) -> Option<SourceDocument> {
    let row = simulation
        .visible_rows
        .get(id)
        .map_or_else(|| simulation.get_row(id), |&at| simulation.history[id][at].clone());
    let version = (simulation.parameters.mode != Mode::InternalWithNoStamp).then_some(row.version);
    let stamp = Stamp { version, updated_at: None };
    let token = Some(simulation.history.get(id)?.len() as u64);
    Some(SourceDocument {
        id: id.to_owned(),
        stamp,
        token,
        changed_at: None,
        body: Ok(row.body?),
        metadata: None,
    })
}

#[async_trait]
impl Source for ModelSource<'_> {
    fn capabilities(&self) -> &SourceCapabilities {
        &self.profile
    }

    async fn count_documents(&self) -> Result<u64> {
        self.connection
            .send_request(|simulation| {
                simulation.history.keys().filter_map(|id| get_source_document(simulation, id)).count() as u64
            })
            .await
    }

    async fn is_empty(&self) -> Result<bool> {
        Ok(self.count_documents().await? == 0)
    }

    /// The pages do not share a snapshot.
    async fn scan(&self, sink: ScanSink<'_>) -> Result<()> {
        let (stream, ids) =
            (sink.start_stream(), Vec::from_iter(self.connection.simulation.lock().history.keys().cloned()));
        for ids in Vec::from_iter(ids.into_iter().filter(|id| sink.includes_id(id))).chunks(3) {
            let docs = self.fetch_documents(&Vec::from_iter(ids.iter().map(String::as_str))).await?;
            let include_bodies = sink.include_bodies;
            let deliver = move |page: &mut ScanPage| {
                docs.iter().try_for_each(|doc| {
                    page.add_source_document(
                        &doc.id,
                        doc.stamp,
                        doc.token,
                        ScannedBody::new(include_bodies, doc.body.as_deref().ok()),
                    )
                })
            };
            stream.process_page(0, deliver).await?;
        }
        stream.finish();
        Ok(())
    }

    async fn fetch_documents(&self, ids: &[&str]) -> Result<Vec<SourceDocument>> {
        let docs = self
            .connection
            .send_request(|simulation| {
                ids.iter().filter_map(|id| get_source_document(simulation, id)).collect()
            })
            .await;
        ids.iter().for_each(|id| schedule_concurrent_changes(&self.connection.simulation, id));
        docs
    }

    async fn find_existing_ids(&self, ids: &[&str]) -> Result<Vec<String>> {
        Ok(self.fetch_documents(ids).await?.into_iter().map(|doc| doc.id).collect())
    }

    async fn list_open_transactions(&self) -> Result<Vec<String>> {
        self.connection
            .send_request(|simulation| simulation.open_transactions.iter().cloned().collect())
            .await
    }

    async fn get_identity(&self) -> Result<Option<String>> {
        Ok(Some(String::new()))
    }
}

async fn deliver_hits(hits: Vec<(String, Slot)>, shard: Option<u32>, sink: ScanSink<'_>) -> Result<()> {
    let (stream, include_bodies) = (sink.start_stream(), sink.include_bodies);
    let read = move |page: &mut ScanPage| {
        hits.iter().try_for_each(|(id, slot)| {
            let (mut parser, routing) = (Parser::default(), slot.routing.as_deref());
            let body = parser.parse(slot.body.as_deref().unwrap()).unwrap();
            let stamp = page.read_index_stamp(Some(slot.version), |path| body.get_path(path));
            let copy_revision =
                CopyRevision { location_hash: hash_location(INDEX, routing), revision: slot.revision, shard };
            page.add_copy((INDEX, id, routing), stamp, Some(copy_revision), include_bodies.then_some(body))
        })
    };
    stream.process_page(0, read).await.map(|()| stream.finish())
}

/// An alias or a concrete index, as a run resolved it.
pub struct ModelIndex<'a> {
    connection: &'a SimulatedConnection,
    layout: AliasTopology,
}

impl<'a> ModelIndex<'a> {
    pub fn new(connection: &'a SimulatedConnection, name: &str, index: &str) -> Self {
        let (name, indices) = (name.to_owned(), vec![index.to_owned()]);
        Self {
            connection,
            layout: AliasTopology { name, indices, shard_count: SHARDS as u64, ..AliasTopology::default() },
        }
    }

    fn get_index_name(&self) -> &str {
        &self.layout.indices[0]
    }

    fn get_location(&self, slot: &Slot) -> IndexLocation {
        IndexLocation { index: self.get_index_name().to_owned(), routing: slot.routing.clone() }
    }

    async fn search(&self, matches: impl Fn(usize, &str) -> bool) -> Result<Vec<(String, Slot)>> {
        self.connection
            .send_request(|simulation| {
                let replica = simulation.stalled_replica.clone().filter(|_| simulation.rng.bool());
                let index = replica.as_ref().unwrap_or(simulation.get_index_by_name(self.get_index_name()));
                let hits = index.searchable.iter().filter(|((shard, id), _)| matches(*shard, id));
                hits.map(|((_, id), slot)| (id.clone(), slot.clone())).collect()
            })
            .await
    }
}

impl SimulatedConnection {
    /// Decides the result of one item of a bulk request. `sent_token` is the lease's token when it was sent.
    fn serve_write(&self, simulation: &mut Simulation, write: &Write, sent_token: u64) -> WriteResult {
        let Write { id, location, condition, body, .. } = write.clone();
        let (change, number) =
            (IndexRequest { id, routing: location.routing, condition: Some(condition), body }, self.number);
        // The journal keeps a stalled run's ids during the run that takes over, and for one more run.
        let is_after_journal_expiry = get_lease_token(simulation) > sent_token + 1;
        let author = |is_answered| Author::Run { number, is_answered, is_after_journal_expiry };
        if !simulation.draw_bool(simulation.parameters.fault_rate) {
            return simulation.apply(author(true), &change);
        }
        let author = author(false);
        match simulation.rng.u8(..4) {
            0 => return WriteResult::Retryable("429".to_owned()),
            1 => {}
            2 => drop(simulation.apply(author, &change)),
            _ => {
                let (shared, delay) = (self.simulation.clone(), simulation.draw_duration(4_000));
                tokio::spawn(async move {
                    for _ in 0..3 {
                        schedule_concurrent_changes(&shared, &change.id);
                        tokio::time::sleep(delay / 3).await;
                    }
                    let simulation = &mut *shared.lock();
                    // The journal keeps the id of an unacknowledged write for the next run.
                    simulation.apply(
                        Author::Run {
                            number,
                            is_answered: false,
                            is_after_journal_expiry: get_lease_token(simulation) > sent_token,
                        },
                        &change,
                    );
                });
            }
        }
        simulation.checker.counters.unanswered_writes += 1;
        WriteResult::Unknown("no reply".to_owned())
    }
}

#[async_trait]
impl IndexReader for ModelIndex<'_> {
    fn topology(&self) -> &AliasTopology {
        &self.layout
    }

    async fn check_alias_unchanged(&self) -> Result<()> {
        let aliased_index =
            self.connection.send_request(|simulation| simulation.cluster.aliased_index.clone()).await?;
        let has_moved =
            self.layout.is_alias() && !aliased_index.is_empty() && aliased_index != self.get_index_name();
        if has_moved { Err(Error::failed("the alias moved")) } else { Ok(()) }
    }

    async fn count_documents(&self) -> Result<u64> {
        Ok(self.search(|_, _| true).await?.len() as u64)
    }

    async fn scan_documents(&self, sink: ScanSink<'_>) -> Result<()> {
        for number in
            (0..SHARDS as u32).filter(|&number| sink.includes_shard(number, self.get_index_name(), number))
        {
            deliver_hits(self.search(|shard, _| shard == number as usize).await?, Some(number), sink).await?;
        }
        Ok(())
    }

    async fn scan_ids(&self, ids: IdIterator, sink: ScanSink<'_>) -> Result<()> {
        let ids: Vec<String> = ids.collect::<Result<_>>()?;
        deliver_hits(self.search(|_, id| ids.iter().any(|matches| matches == id)).await?, None, sink).await
    }

    async fn get_shard_summaries(&self) -> Result<Vec<Option<ShardSummary>>> {
        let mut shards = vec![ShardSummary::default(); SHARDS];
        for (id, slot) in self.search(|_, _| true).await? {
            shards[create_key(&id, slot.routing.as_deref()).0]
                .merge(ShardSummary::from_revision(slot.revision));
        }
        Ok(shards.into_iter().map(Some).collect())
    }

    async fn locate_copies(&self, ids: &[&str]) -> Result<Vec<(String, IndexLocation)>> {
        let hits = self.search(|_, id| ids.contains(&id)).await?;
        Ok(hits.into_iter().map(|(id, slot)| (id, self.get_location(&slot))).collect())
    }

    async fn sample_ids(&self, count: usize) -> Result<Vec<(String, IndexLocation)>> {
        let hits = self.search(|_, _| true).await?;
        Ok(hits.into_iter().take(count).map(|(id, slot)| (id, self.get_location(&slot))).collect())
    }

    async fn get_copies(&self, requests: &[(&str, &IndexLocation)]) -> Result<Vec<Option<IndexCopy>>> {
        let copy = |slot: &Slot| IndexCopy {
            location: self.get_location(slot),
            version: slot.version,
            revision: slot.revision,
            membership: Membership::Inside,
            body: slot.body.clone().unwrap(),
        };
        self.connection
            .send_request(|simulation| {
                let index = simulation.get_index_by_name(self.get_index_name());
                requests
                    .iter()
                    .map(|(id, location)| index.get(&create_key(id, location.routing.as_deref())).map(copy))
                    .collect()
            })
            .await
    }

    async fn find_diverged_shards(&self) -> Result<Vec<String>> {
        Ok(Vec::from_iter(
            self.connection
                .simulation
                .lock()
                .stalled_replica
                .as_ref()
                .map(|_| self.get_index_name().to_owned()),
        ))
    }

    async fn close(&self) {}
}

fn get_lease(simulation: &Simulation) -> serde_json::Value {
    simulation.state.get(STATE_KEY).map(|(json, _)| serde_json::from_slice(json).unwrap()).unwrap_or_default()
}

/// Increases with each run that acquires the lease.
fn get_lease_token(simulation: &Simulation) -> u64 {
    get_lease(simulation)["token"].as_u64().unwrap_or(0)
}

#[async_trait]
impl IndexWriter for SimulatedConnection {
    async fn write_batch(&self, writes: &[Write]) -> Vec<WriteResult> {
        let sent_token = {
            let simulation = &mut *self.simulation.lock();
            let holds_lease = get_lease(simulation)["holder"]["name"] == *self.get_holder_name();
            simulation.checker.require(holds_lease, || {
                format!("{} sent a write without the lease", self.get_holder_name())
            });
            get_lease_token(simulation)
        };
        self.count_write();
        self.simulate_hop().await;
        let written = {
            let simulation = &mut *self.simulation.lock();
            writes.iter().map(|write| self.serve_write(simulation, write, sent_token)).collect()
        };
        self.simulate_hop().await;
        written
    }
}

#[async_trait]
impl StateStore for SimulatedConnection {
    async fn get(&self, key: &str) -> Result<Option<(Bytes, Revision)>> {
        self.send_request(|simulation| simulation.state.get(key).cloned()).await
    }

    async fn put(&self, key: &str, json: Bytes, expected: Option<Revision>) -> Result<Option<Revision>> {
        self.send_request(|simulation| {
            if simulation.state.get(key).map(|(_, revision)| *revision) != expected {
                return None;
            }
            simulation.state_write_count += 1;
            let revision = Revision { seq_no: simulation.state_write_count, primary_term: 1 };
            simulation.state.insert(key.to_owned(), (json, revision));
            // The adapter retries a write whose reply was lost, and gets a conflict.
            (!simulation.draw_bool(simulation.parameters.fault_rate / 4.0)).then_some(revision)
        })
        .await
    }

    async fn filter_existing(&self, mut keys: Vec<String>) -> Result<Vec<String>> {
        let retain = |simulation: &mut Simulation| {
            keys.retain(|key| simulation.state.contains_key(key));
            keys
        };
        self.send_request(retain).await
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.send_request(|simulation| drop(simulation.state.remove(key))).await
    }
}
