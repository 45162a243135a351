//! An application that changes the table, its indexer, and the checks on both. None uses trueup's code.
//!
//! Later changes would hide the harm that a repair did. So the index must still hold what the indexer last wrote,
//! or something newer: just after each write of a repair, and before the indexer's next write to that id.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, JoinHandle, sleep};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use postgres::{Client, NoTls};
use serde_json::{Value, json};

use crate::Counters;
use crate::support::{TestEnvironment, get_server_url, search};

pub const DOCUMENTS: usize = 10_000;
const CHANGES_PER_SECOND: f64 = 2_000.0;
const TICK: Duration = Duration::from_millis(100);
/// The longest outage of a server.
const RETRY_TIMEOUT: Duration = Duration::from_secs(300);

/// Versions increase across all ids, and so also across a delete and a re-creation.
#[derive(Clone, Copy)]
struct Change {
    version: u64,
    is_delete: bool,
}

/// One transaction's changes, by id.
type Changes = BTreeMap<usize, Change>;

pub struct Writer {
    shared: Arc<Shared>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

struct Shared {
    name: String,
    is_external: bool,
    counters: Arc<Counters>,
    drops_events: AtomicBool,
    is_stopped: AtomicBool,
    /// For each id, the version of its latest delete in the source, set before that commits.
    deleted_at: Vec<AtomicU64>,
    /// For each id, the last change that the index acknowledged.
    written: Mutex<Changes>,
    /// The ids that any repair has written.
    repaired: Mutex<BTreeSet<usize>>,
    /// The index has every change that began before this.
    indexed_until: Mutex<Instant>,
    max_lag: Mutex<Duration>,
    violations: Mutex<Vec<String>>,
}

impl Writer {
    /// Returns once both sides hold every id.
    pub fn start(env: &TestEnvironment, counters: &Arc<Counters>) -> Self {
        let shared = Arc::new(Shared {
            name: env.name.clone(),
            is_external: env.is_external(),
            counters: counters.clone(),
            drops_events: false.into(),
            is_stopped: false.into(),
            deleted_at: (0..DOCUMENTS).map(|_| 0.into()).collect(),
            written: Mutex::default(),
            repaired: Mutex::default(),
            indexed_until: Instant::now().into(),
            max_lag: Mutex::default(),
            violations: Mutex::default(),
        });
        let first =
            Changes::from_iter((0..DOCUMENTS).map(|id| (id, Change { version: 1, is_delete: false })));
        shared.commit(&mut None, &first);
        shared.index_changes(&first);
        let ((events, queue), application, indexer) = (channel(), shared.clone(), shared.clone());
        let threads = vec![
            thread::spawn(move || application.run_application(&events)),
            thread::spawn(move || indexer.run_indexer(&queue)),
        ];
        Self { shared, threads: threads.into() }
    }

    /// Makes the indexer drop one event in fifty, which causes the drift to repair.
    pub fn drop_events(&self) {
        self.shared.drops_events.store(true, SeqCst);
    }

    /// The longest that a change took to reach the index, of those made since the last call.
    pub fn take_max_lag(&self) -> Duration {
        let now = Instant::now();
        retry_until_success(|| (*self.shared.indexed_until.lock() >= now).then_some(()));
        std::mem::take(&mut self.shared.max_lag.lock())
    }

    /// Returns once the indexer has caught up.
    pub fn stop(&self) {
        self.shared.is_stopped.store(true, SeqCst);
        self.threads.lock().drain(..).for_each(|thread| thread.join().unwrap());
    }

    /// Call this after the index has answered a repair's `_bulk`, and before the repair can verify.
    pub fn check_repair(&self, bulk: &[u8]) {
        let lines = serde_json::Deserializer::from_slice(bulk).into_iter::<Value>().map(Result::unwrap);
        let id = |line: Value| line.as_object()?.values().next()?["_id"].as_str()?.parse().ok();
        let ids = Vec::<usize>::from_iter(lines.filter_map(id));
        self.shared.repaired.lock().extend(&ids);
        self.shared.check_copies(&ids);
    }

    pub fn list_violations(&self) -> Vec<String> {
        self.shared.violations.lock().clone()
    }

    /// The ids whose documents differ between the table and the index.
    pub fn list_differences(&self) -> Vec<String> {
        let name = &self.shared.name;
        let rows = connect().unwrap().query(&format!("select id, doc::text from {name}"), &[]).unwrap();
        let mut source: BTreeMap<String, Value> =
            rows.iter().map(|row| (row.get(0), serde_json::from_str(row.get(1)).unwrap())).collect();
        search::send_json("POST", &format!("{name}/_refresh"), &Value::Null);
        let all = json!({"size": DOCUMENTS, "track_total_hits": true});
        let found = search::send_json("POST", &format!("{name}/_search"), &all)["hits"].take();
        let hits = found["hits"].as_array().unwrap();
        assert_eq!(found["total"]["value"], hits.len());
        let copies = hits.iter().map(|hit| (hit["_id"].as_str().unwrap(), &hit["_source"]));
        let different = copies.filter(|(id, copy)| source.remove(*id).as_ref() != Some(copy));
        let different = Vec::from_iter(different.map(|(id, _)| id.to_owned()));
        different.into_iter().chain(source.into_keys()).collect()
    }
}

impl Shared {
    /// After an outage, it catches up on the changes that were due.
    fn run_application(&self, events: &Sender<(Instant, Changes)>) {
        let (started, mut connection, mut change_count) = (Instant::now(), None, 0);
        while !self.is_stopped.load(SeqCst) {
            sleep(TICK);
            let due = (started.elapsed().as_secs_f64() * CHANGES_PER_SECOND) as u64 - change_count;
            let mut changes = Changes::new();
            for id in fastrand::choose_multiple(0..DOCUMENTS, (due as usize).min(DOCUMENTS / 5)) {
                change_count += 1;
                let change = Change { version: change_count + 1, is_delete: fastrand::u8(..10) == 0 };
                self.deleted_at[id].fetch_max(if change.is_delete { change.version } else { 0 }, SeqCst);
                changes.insert(id, change);
            }
            let committed_at = Instant::now();
            self.commit(&mut connection, &changes);
            events.send((committed_at, changes)).unwrap();
        }
        self.counters.add("writer: changes", change_count);
        self.counters.add(
            "writer: changes a second",
            (change_count as f64 / started.elapsed().as_secs_f64()).round() as u64,
        );
    }

    fn run_indexer(&self, queue: &Receiver<(Instant, Changes)>) {
        while let Ok(first) = queue.recv() {
            let batches = Vec::from_iter([first].into_iter().chain(queue.try_iter()));
            let is_lost = || self.drops_events.load(SeqCst) && fastrand::u8(..50) == 0;
            let (lost, kept): (Vec<_>, Vec<_>) =
                batches.iter().flat_map(|(_, changes)| changes.clone()).partition(|_| is_lost());
            self.counters.add("writer: events dropped", lost.len() as u64);
            let mut changes = Changes::new();
            changes.extend(kept);
            let repaired =
                Vec::from_iter(changes.keys().copied().filter(|id| self.repaired.lock().contains(id)));
            self.check_copies(&repaired);
            self.index_changes(&changes);
            let mut max_lag = self.max_lag.lock();
            *max_lag = batches[0].0.elapsed().max(*max_lag);
            *self.indexed_until.lock() = batches[batches.len() - 1].0;
        }
        self.check_copies(&Vec::from_iter(0..DOCUMENTS));
    }

    /// Finds newer data overwritten, a live document deleted, and an indexer's write that was blocked.
    fn check_copies(&self, ids: &[usize]) {
        let mut written = Changes::from_iter(ids.iter().map(|id| (*id, self.written.lock()[id])));
        written.retain(|_, change| !change.is_delete);
        if written.is_empty() {
            return;
        }
        let ids = json!({"ids": Vec::from_iter(written.keys().map(usize::to_string))}).to_string();
        let copies = retry_until_success(|| {
            let docs =
                self.post("_mget?filter_path=docs.found,docs._source,docs.error", &ids)?["docs"].take();
            docs.as_array().filter(|docs| docs.iter().all(|doc| doc["error"].is_null())).cloned()
        });
        assert_eq!(copies.len(), written.len());
        let mut harmed = 0;
        for ((id, Change { version, .. }), copy) in written.iter().zip(&copies) {
            let is_correct = match copy["_source"]["v"].as_u64() {
                Some(indexed_version) => {
                    indexed_version >= *version && copy["_source"] == create_document(*id, indexed_version)
                }
                None => self.deleted_at[*id].load(SeqCst) > *version,
            };
            if !is_correct {
                harmed += 1;
                self.violations
                    .lock()
                    .push(format!("{id} was written at version {version}, and is now {copy}"));
            }
        }
        self.counters.add("harm: copies checked", written.len() as u64);
        self.counters.add("harm: overwritten, deleted or blocked", harmed);
    }

    /// Idempotent, so that it can be retried when a commit's outcome is unknown.
    fn commit(&self, connection: &mut Option<Client>, changes: &Changes) {
        let statement = format!(
            "with change as (select * from unnest($1::text[], $2::int8[], $3::text[]) as c(id, version, doc)),
                  gone as (delete from {0} where id = any(array(select id from change where doc is null)))
             insert into {0} select id, version, doc::jsonb from change where doc is not null
             on conflict (id) do update set version = excluded.version, doc = excluded.doc",
            self.name
        );
        let ids = Vec::from_iter(changes.keys().map(usize::to_string));
        let versions = Vec::from_iter(changes.values().map(|change| change.version as i64));
        let bodies = Vec::from_iter(changes.iter().map(|(id, change)| change.to_body(*id)));
        retry_until_success(|| {
            let mut client = connection.take().or_else(|| connect().ok())?;
            client.execute(&statement, &[&ids, &versions, &bodies]).ok()?;
            *connection = Some(client);
            Some(())
        });
    }

    fn index_changes(&self, changes: &Changes) {
        let lines = changes.iter().map(|(id, change)| {
            let version = format!(r#","version":{},"version_type":"external""#, change.version);
            let target = format!(r#"{{"_id":"{id}"{}}}"#, if self.is_external { &version } else { "" });
            match change.to_body(*id) {
                Some(body) => format!("{{\"index\":{target}}}\n{body}\n"),
                None => format!("{{\"delete\":{target}}}\n"),
            }
        });
        let body = String::from_iter(lines);
        // A conflict should mean that a repair wrote first. `check_copies` detects any other cause.
        let is_done = |item: &Value| {
            item.as_object()
                .unwrap()
                .values()
                .all(|result| result["error"]["type"] == "version_conflict_engine_exception")
        };
        retry_until_success(|| {
            let reply = if body.is_empty() {
                Value::Null
            } else {
                self.post("_bulk?filter_path=items.*.error.type", &body)?
            };
            reply["items"].as_array().into_iter().flatten().all(is_done).then_some(())
        });
        self.written.lock().extend(changes);
    }

    fn post(&self, endpoint: &str, body: &str) -> Option<Value> {
        let request = search::HTTP.post(format!("{}/{}/{endpoint}", search::get_url(), self.name));
        let reply = request.header("content-type", "application/json").body(body.to_owned()).send().ok()?;
        reply.error_for_status().ok()?.json().ok()
    }
}

impl Change {
    fn to_body(self, id: usize) -> Option<String> {
        (!self.is_delete).then(|| create_document(id, self.version).to_string())
    }
}

fn create_document(id: usize, version: u64) -> Value {
    json!({"v": version, "name": format!("item {id} at {version}")})
}

fn connect() -> Result<Client, postgres::Error> {
    Client::connect(&get_server_url("TRUEUP_TEST_POSTGRES"), NoTls)
}

fn retry_until_success<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(
            started.elapsed() < RETRY_TIMEOUT,
            "a server stayed unavailable for longer than RETRY_TIMEOUT"
        );
        sleep(TICK);
    }
}
