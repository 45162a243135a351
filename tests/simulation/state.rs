//! The state of one seed: the source, the index, the state index and the checker.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use parking_lot::Mutex;
use tokio::time::Instant;
use trueup::model::partition::Partition;
use trueup::model::records::{Revision, WriteCondition, WriteResult};

use crate::checker::{Author, Checker};
use crate::model::{IndexModel, Slot, create_key};
use crate::sync_rebuild::cluster::ClusterModel;

pub const SETTLE: Duration = Duration::from_secs(1);
pub const REFRESH_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    External,
    /// The documents carry the source's version in a field.
    Internal,
    InternalWithNoStamp,
}

/// The parameters that a seed determines.
#[derive(Clone, Copy, Debug)]
pub struct Parameters {
    pub mode: Mode,
    pub is_routed: bool,
    pub deletes_orphans: bool,
    /// Otherwise a delete carries the version of the row that it removed.
    pub deletes_raise_versions: bool,
    pub gc_deletes: Duration,
    /// The probabilities that an indexer event is dropped or very late, that a request fails,
    /// and that a run's read is followed by a change to the same id.
    pub event_loss_rate: f64,
    pub fault_rate: f64,
    pub race_rate: f64,
}

impl Parameters {
    pub fn generate(rng: &mut Rng) -> Self {
        Self {
            mode: [Mode::External, Mode::External, Mode::Internal, Mode::InternalWithNoStamp][rng.usize(..4)],
            is_routed: rng.u8(..3) == 0,
            deletes_orphans: rng.bool(),
            deletes_raise_versions: rng.bool(),
            gc_deletes: Duration::from_millis([100, 2_000, 60_000][rng.usize(..3)]),
            event_loss_rate: [0.0, 0.3, 0.3, 0.6][rng.usize(..4)],
            fault_rate: [0.0, 0.1, 0.4][rng.usize(..3)],
            race_rate: [0.1, 0.3][rng.usize(..2)],
        }
    }
}

/// One state of one source document.
#[derive(Clone, Debug, Default)]
pub struct Row {
    pub version: u64,
    /// `None` while the row does not exist.
    pub body: Option<Bytes>,
    pub routing: Option<String>,
}

/// A request that changes the index.
#[derive(Clone, Debug)]
pub struct IndexRequest {
    pub id: String,
    pub routing: Option<String>,
    pub condition: Option<WriteCondition>,
    pub body: Option<Bytes>,
}

pub type SharedSimulation = Arc<Mutex<Simulation>>;

pub struct Simulation {
    pub parameters: Parameters,
    pub rng: Rng,
    /// Every state that each id has had. The first is absence.
    pub history: BTreeMap<String, Vec<Row>>,
    index: IndexModel,
    next_refresh: Instant,
    pub state: BTreeMap<String, (Bytes, Revision)>,
    pub state_write_count: i64,
    /// The stored ledger of each partition.
    pub ledgers: BTreeMap<Option<Partition>, File>,
    /// The number of writing runs that have started.
    pub run_count: usize,
    /// When the indexer's last event for each id is due.
    pub event_deadlines: BTreeMap<String, Instant>,
    /// Nothing changes the source and no request fails.
    pub is_quiescent: bool,
    /// The indexer drops every event.
    pub is_indexer_stopped: bool,
    /// For ids whose latest states a run cannot read, the history index of the state that it reads.
    pub visible_rows: BTreeMap<String, usize>,
    /// The names of the source's open transactions.
    pub open_transactions: BTreeSet<String>,
    /// A replica of the index that has stopped replicating, and still answers some searches.
    pub stalled_replica: Option<IndexModel>,
    pub checker: Checker,
    pub cluster: ClusterModel,
}

impl Simulation {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let parameters = Parameters::generate(&mut rng);
        Self {
            parameters,
            rng,
            history: BTreeMap::new(),
            index: IndexModel::default(),
            next_refresh: Instant::now(),
            state: BTreeMap::new(),
            state_write_count: 0,
            ledgers: BTreeMap::new(),
            run_count: 0,
            event_deadlines: BTreeMap::new(),
            is_quiescent: false,
            is_indexer_stopped: false,
            visible_rows: BTreeMap::new(),
            open_transactions: BTreeSet::new(),
            stalled_replica: None,
            checker: Checker::new(parameters),
            cluster: ClusterModel::default(),
        }
    }

    pub fn draw_bool(&mut self, probability: f64) -> bool {
        !self.is_quiescent && self.rng.f64() < probability
    }

    pub fn draw_duration(&mut self, max_millis: u64) -> Duration {
        Duration::from_millis(self.rng.u64(..=max_millis))
    }

    pub fn get_row(&self, id: &str) -> Row {
        self.history.get(id).and_then(|rows| rows.last()).cloned().unwrap_or_default()
    }

    /// Returns the index, after any refresh and tombstone expiry that is due.
    pub fn get_index(&mut self) -> &IndexModel {
        let (now, gc_deletes) = (Instant::now(), self.parameters.gc_deletes);
        if now >= self.next_refresh {
            self.index.refresh();
            self.next_refresh = now + REFRESH_INTERVAL;
        }
        self.index.expire_tombstones(|deleted_at| now > deleted_at + gc_deletes);
        &self.index
    }

    pub fn refresh_index(&mut self) {
        self.index.refresh();
    }

    /// Returns the cluster's index of this name, or else the single index.
    pub fn get_index_by_name(&mut self, name: &str) -> &IndexModel {
        if self.cluster.indices.contains_key(name) { &self.cluster.indices[name] } else { self.get_index() }
    }

    pub fn apply(&mut self, author: Author, change: &IndexRequest) -> WriteResult {
        let IndexRequest { id, routing, condition, body } = change;
        let before = self.get_index().get_slot(&create_key(id, routing.as_deref())).cloned();
        let written = self.index.apply(id, routing.as_deref(), *condition, body.clone());
        let (is_applied, rows) = (written != WriteResult::Conflict, &self.history[id]);
        self.checker.check_index_write(author, change, is_applied, before.as_ref(), rows, &self.index);
        written
    }

    /// Whether the index has exactly the source's content. A copy with an older version still counts.
    pub fn is_in_sync(&self, id: &str) -> bool {
        self.has_copy_of(id, &self.get_row(id))
    }

    fn has_copy_of(&self, id: &str, row: &Row) -> bool {
        let copies = self.index.iterate_copies(id).map(|slot| (&slot.body, &slot.routing));
        copies.eq(row.body.is_some().then_some((&row.body, &row.routing)))
    }

    /// Whether nothing has written the copy since `since`, and it differs from every state that the source
    /// has had since then. With `by_stamp`, their versions must differ too.
    pub fn has_lasting_drift(&self, id: &str, since: Instant, by_stamp: bool) -> bool {
        let Some(change_count) = self.checker.count_changes_if_copy_is_unchanged(id, since) else {
            return false;
        };
        let get_version = |slot: &Slot| match self.parameters.mode {
            Mode::External => Some(slot.version),
            _ => {
                serde_json::from_slice::<serde_json::Value>(slot.body.as_ref()?).unwrap()["version"].as_u64()
            }
        };
        let has_version = |row: &Row| {
            row.body.is_some()
                && self.index.iterate_copies(id).any(|slot| get_version(slot) == Some(row.version))
        };
        self.history[id]
            .iter()
            .rev()
            .take(change_count + 1)
            .all(|row| !(self.has_copy_of(id, row) || by_stamp && has_version(row)))
    }
}
