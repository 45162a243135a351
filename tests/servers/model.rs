//! Compares the simulation's index model with a real index, through the adapter.

use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use serde_json::{Value, json};
use trueup::index::elasticsearch::Elasticsearch;
use trueup::index::{IndexReader, IndexWriter};
use trueup::job::JobFile;
use trueup::model::records::{IndexLocation, Revision, Write, WriteCondition, WriteResult};

use crate::support::{TestEnvironment, search};
use index_model::{IndexModel, create_key};

#[path = "../simulation/model.rs"]
#[expect(dead_code, reason = "the simulation uses the rest")]
mod index_model;

const OPERATION_COUNT: usize = 250;

struct IndexPair {
    index: String,
    real: Elasticsearch,
    model: IndexModel,
    /// Ids and routings that the model and the server send to the same shards.
    names: Vec<String>,
    runtime: tokio::runtime::Runtime,
}

#[test]
fn the_index_model_returns_the_same_results_as_a_real_index() {
    trueup::net::tls::install_provider();
    let seeds = std::env::var("TRUEUP_MODEL_SEEDS").map_or(2, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        let settings = json!({"gc_deletes": "1h", "refresh_interval": -1, "translog.durability": "async"});
        let env = TestEnvironment::with_index(json!({"settings": settings}));
        let (mut pair, mut rng) = (IndexPair::new(&env), Rng::with_seed(seed));
        for step in 1..=OPERATION_COUNT {
            let id = pair.names[rng.usize(..2)].clone();
            let routing = rng.bool().then(|| pair.names[rng.usize(..pair.names.len())].clone());
            let location = IndexLocation { index: pair.index.clone(), routing };
            match rng.u8(..20) {
                _ if step % 100 == 0 => pair.expire_deletes(),
                0 => pair.refresh_and_search(),
                1..=3 => {
                    pair.check_unconditional_write(&id, &location, rng.bool().then(|| create_body(step)))
                }
                _ => pair.check_conditional_write(&mut rng, &id, &location, step),
            }
            pair.check_get(&id, &location);
        }
    }
}

fn create_body(step: usize) -> Bytes {
    format!(r#"{{"step":{step}}}"#).into()
}

impl IndexPair {
    fn new(env: &TestEnvironment) -> Self {
        let (index, runtime) = (env.get_index_name(1), tokio::runtime::Runtime::new().unwrap());
        let job = JobFile::load(&env.directory.path().join(env.write_job_file())).unwrap().job;
        let get_real_shard = |name: &str| {
            search::get_json(&format!("{index}/_search_shards?routing={name}"))["shards"][0][0]["shard"]
                .take()
        };
        let list_names_on = |shard| {
            let names = (0..).map(|n| format!("k{n}"));
            Vec::from_iter(
                names
                    .filter(|name| create_key(name, None).0 == shard && get_real_shard(name) == shard)
                    .take(2),
            )
        };
        let names =
            list_names_on(0).into_iter().zip(list_names_on(1)).flat_map(<[String; 2]>::from).collect();
        Self {
            real: runtime.block_on(Elasticsearch::connect(&job.index)).unwrap(),
            model: IndexModel::default(),
            index,
            names,
            runtime,
        }
    }

    fn check_conditional_write(&mut self, rng: &mut Rng, id: &str, location: &IndexLocation, step: usize) {
        let routing = location.routing.as_deref();
        let slot = self.model.get_slot(&create_key(id, routing));
        let version = (slot.map_or(5, |slot| slot.version) + rng.u64(..4)).saturating_sub(2);
        let seq_no = (slot.map_or(0, |slot| slot.revision.seq_no) - rng.i64(0..2)).max(0);
        let condition = match rng.u8(..4) {
            0 => WriteCondition::Absent,
            1 => WriteCondition::Unchanged(Revision { seq_no, primary_term: 1 }),
            2 => WriteCondition::External(version),
            _ => WriteCondition::ExternalGte(version),
        };
        let body = (condition == WriteCondition::Absent || rng.bool()).then(|| create_body(step));
        let write =
            Write { id: id.to_owned(), location: location.clone(), through_alias: false, condition, body };
        let real = self
            .runtime
            .block_on(self.real.create_writer().unwrap().write_batch(std::slice::from_ref(&write)));
        assert_eq!(real, [self.model.apply(id, routing, Some(condition), write.body.clone())], "{write:?}");
    }

    /// Writes as an indexer with internal versioning does.
    fn check_unconditional_write(&mut self, id: &str, location: &IndexLocation, body: Option<Bytes>) {
        let query =
            location.routing.as_ref().map(|routing| format!("?routing={routing}")).unwrap_or_default();
        let text = String::from_utf8(body.clone().unwrap_or_default().into()).unwrap();
        let method = if body.is_some() { "PUT" } else { "DELETE" };
        let reply: Value = serde_json::from_str(
            &search::send_request(method, &format!("{}/_doc/{id}{query}", self.index), text).1,
        )
        .unwrap();
        let real =
            WriteResult::Applied(Revision { seq_no: reply["_seq_no"].as_i64().unwrap(), primary_term: 1 });
        assert_eq!(real, self.model.apply(id, location.routing.as_deref(), None, body), "{reply}");
    }

    fn check_get(&self, id: &str, location: &IndexLocation) {
        let real = self.runtime.block_on(self.real.get_copies(&[(id, location)])).unwrap().remove(0);
        let model = self.model.get(&create_key(id, location.routing.as_deref())).cloned();
        assert_eq!(
            real.map(|copy| (copy.location.routing, copy.version, copy.revision, Some(copy.body))),
            model.map(|slot| (slot.routing, slot.version, slot.revision, slot.body)),
        );
    }

    fn refresh_and_search(&mut self) {
        search::send_json("POST", &format!("{}/_refresh", self.index), &Value::Null);
        self.model.refresh();
        let ids = Vec::from_iter(self.names.iter().map(String::as_str));
        let located = self.runtime.block_on(self.real.locate_copies(&ids)).unwrap();
        let mut real = Vec::from_iter(located.into_iter().map(|(id, location)| (id, location.routing)));
        real.sort_by_key(|(id, routing)| create_key(id, routing.as_deref()));
        let model = self.model.searchable.iter().map(|((_, id), slot)| (id.clone(), slot.routing.clone()));
        assert_eq!(real, Vec::from_iter(model));
    }

    /// The server reads a clock that ticks five times a second, and prunes deletes at a refresh.
    fn expire_deletes(&mut self) {
        let path = format!("{}/_settings", self.index);
        search::send_json("PUT", &path, &json!({"gc_deletes": "0s"}));
        for _ in 0..2 {
            std::thread::sleep(Duration::from_millis(600));
            self.refresh_and_search();
        }
        search::send_json("PUT", &path, &json!({"gc_deletes": "1h"}));
        self.model.expire_tombstones(|_| true);
    }
}
