//! One test's table, index, alias and job.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{get_server_url, search};
use crate::common::{RunOutput, RunningProcess, create_command, run_in_directory, wait_until};

/// The id and the document of the n-th product.
pub fn create_product(n: u32) -> (String, Value) {
    (format!("p{n}"), json!({"name": format!("item {n}"), "price": n, "seller": format!("s{}", n % 7)}))
}

pub struct TestEnvironment {
    /// The name of the job, the table and the alias. The first index is `{name}-1`.
    pub name: String,
    pub directory: TempDir,
    database: Mutex<postgres::Client>,
    job: Mutex<toml::Table>,
    run_count: AtomicU32,
}

impl TestEnvironment {
    /// An empty table and an empty index of two shards, with external versions.
    pub fn new() -> Arc<Self> {
        Self::with_index(json!({}))
    }

    /// Products 0 to `count - 1` on both sides, at version 1.
    pub fn with_products(count: u32) -> Arc<Self> {
        let env = Self::new();
        env.load_documents((0..count).map(create_product));
        env
    }

    /// `body` is the body of the create-index request.
    pub fn with_index(body: Value) -> Arc<Self> {
        let (name, postgres) =
            (format!("t{:012x}", fastrand::u64(..1 << 48)), get_server_url("TRUEUP_TEST_POSTGRES"));
        let client = postgres::Client::connect(&postgres, postgres::NoTls).unwrap();
        let env = Self {
            name,
            directory: TempDir::new().unwrap(),
            database: client.into(),
            job: Mutex::default(),
            run_count: 0.into(),
        };
        env.execute_sql("create table {name} (id text primary key, version bigint, doc jsonb)");
        env.add_index(1, body);
        env.set_job_keys(&format!(
            "name = '{{name}}'
             source = {{kind = 'postgres', url = '{postgres}', table = '{{name}}', id = 'id', document = 'doc', version = 'version'}}
             index = {{url = '{}', alias = '{{name}}', versioning = 'external'}}
             compare.settle = '0s'",
            search::get_url()
        ));
        Arc::new(env)
    }

    pub fn get_index_name(&self, number: u32) -> String {
        format!("{}-{number}", self.name)
    }

    /// `body.alias` holds the alias's options for this index, such as its filter.
    pub fn add_index(&self, number: u32, mut body: Value) {
        body["aliases"][&self.name] = body.as_object_mut().unwrap().remove("alias").unwrap_or(json!({}));
        body["settings"]["number_of_replicas"] = 0.into();
        body["settings"].as_object_mut().unwrap().entry("number_of_shards").or_insert(2.into());
        search::send_json("PUT", &self.get_index_name(number), &body);
    }

    /// Replaces `{name}` with the environment's name.
    #[track_caller]
    pub fn execute_sql(&self, statements: &str) -> &Self {
        self.database.lock().unwrap().batch_execute(&statements.replace("{name}", &self.name)).unwrap();
        self
    }

    /// Returns once the replica has replayed everything that the primary has written.
    pub fn wait_for_replica(&self) {
        let position: String = self.query("select pg_current_wal_lsn()::text")[0].get(0);
        let mut client =
            postgres::Client::connect(&get_server_url("TRUEUP_TEST_POSTGRES_REPLICA"), postgres::NoTls)
                .unwrap();
        let has_replayed = format!("select pg_last_wal_replay_lsn() >= '{position}'");
        wait_until("the replica has caught up", || client.query_one(&has_replayed, &[]).unwrap().get(0));
    }

    pub fn query(&self, statement: &str) -> Vec<postgres::Row> {
        self.database.lock().unwrap().query(&statement.replace("{name}", &self.name), &[]).unwrap()
    }

    /// Merges TOML into the job. Replaces `{name}` with the environment's name.
    pub fn set_job_keys(&self, toml: &str) -> &Self {
        let mut job = self.job.lock().unwrap();
        for (key, value) in toml.replace("{name}", &self.name).parse::<toml::Table>().unwrap() {
            match (job.get_mut(&key), value) {
                (Some(toml::Value::Table(section)), toml::Value::Table(more)) => section.extend(more),
                (_, value) => drop(job.insert(key, value)),
            }
        }
        self
    }

    /// Removes `section.key`, or a whole section.
    pub fn remove_job_key(&self, key: &str) -> &Self {
        let mut job = self.job.lock().unwrap();
        match key.split_once('.') {
            Some((section, key)) => job[section].as_table_mut().unwrap().remove(key),
            None => job.remove(key),
        };
        self
    }

    pub fn is_external(&self) -> bool {
        self.job.lock().unwrap()["index"].get("versioning").and_then(toml::Value::as_str) == Some("external")
    }

    /// Writes to both sides at version 1, as a healthy indexer would.
    pub fn load_documents(&self, documents: impl IntoIterator<Item = (String, Value)>) {
        let (ids, bodies): (Vec<_>, Vec<_>) =
            documents.into_iter().map(|(id, body)| (id, body.to_string())).unzip();
        let insert = format!(
            "insert into {} select id, 1, doc::jsonb from unnest($1::text[], $2::text[]) as t(id, doc)",
            self.name
        );
        self.database.lock().unwrap().execute(&insert, &[&ids, &bodies]).unwrap();
        self.index_documents(1, ids.into_iter().zip(bodies));
    }

    pub fn index_documents(&self, version: u64, documents: impl IntoIterator<Item = (String, String)>) {
        search::send_bulk(
            &self.get_index_name(1),
            documents.into_iter().map(|(id, body)| (self.create_bulk_action(&id, version), body)),
        );
    }

    /// Writes to the source only.
    pub fn put_row(&self, id: &str, version: i64, body: impl ToString) {
        let upsert = format!(
            "insert into {} values ($1, $2, $3::text::jsonb) on conflict (id) do update set version = $2, doc = excluded.doc",
            self.name
        );
        self.database.lock().unwrap().execute(&upsert, &[&id, &version, &body.to_string()]).unwrap();
    }

    /// Writes to the first index only.
    pub fn put_copy(&self, id: &str, version: u64, body: impl ToString) {
        self.put_copy_at(1, None, id, version, body);
    }

    pub fn put_copy_at(
        &self,
        index: u32,
        routing: Option<&str>,
        id: &str,
        version: u64,
        body: impl ToString,
    ) {
        let mut action = self.create_bulk_action(id, version);
        routing.inspect(|routing| action["routing"] = (*routing).into());
        search::send_bulk(&self.get_index_name(index), [(action, body.to_string())]);
    }

    fn create_bulk_action(&self, id: &str, version: u64) -> Value {
        if self.is_external() {
            json!({"_id": id, "version": version, "version_type": "external_gte"})
        } else {
            json!({"_id": id})
        }
    }

    /// The first index's copy, read in real time: null if there is none.
    pub fn get_copy(&self, id: &str) -> Value {
        search::get_json(&format!("{}/_doc/{}", self.get_index_name(1), search::percent_encode(id)))["_source"].take()
    }

    /// Every copy in the environment's indices, as `index-number routing id`, sorted.
    pub fn list_copies(&self) -> Vec<String> {
        search::send_json("POST", &format!("{}-*/_refresh", self.name), &Value::Null);
        let hits = search::get_json(&format!("{}-*/_search?size=1000", self.name))["hits"]["hits"].take();
        let format_location = |hit: &Value| {
            let text = |key| hit[key].as_str().unwrap_or("-");
            format!("{} {} {}", text("_index").rsplit('-').next().unwrap(), text("_routing"), text("_id"))
        };
        let mut copies = Vec::from_iter(hits.as_array().unwrap().iter().map(format_location));
        copies.sort();
        copies
    }

    /// The number of writes and deletes that the environment's indices have applied.
    pub fn get_write_count(&self) -> i64 {
        let stats = search::get_json(&format!("{}-*/_stats?level=shards", self.name));
        let shards = stats["indices"]
            .as_object()
            .unwrap()
            .values()
            .flat_map(|index| index["shards"].as_object().unwrap().values());
        shards.map(|copies| copies[0]["seq_no"]["max_seq_no"].as_i64().unwrap() + 1).sum()
    }

    pub fn write_file(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.directory.path().join(name);
        std::fs::write(&path, content).unwrap();
        path
    }

    /// Writes the job with its current keys, and returns the file name.
    pub fn write_job_file(&self) -> String {
        let name = format!("job{}.toml", self.run_count.fetch_add(1, Ordering::Relaxed));
        self.write_file(&name, self.job.lock().unwrap().to_string());
        name
    }

    /// Starts `trueup COMMAND JOB FLAGS... --out DIR`, where `line` is the command and the flags.
    pub fn start_with_input(&self, line: &str, input: &[u8]) -> RunningProcess {
        let (job, mut words) = (self.write_job_file(), line.split_whitespace());
        let output_directory = self.directory.path().join(job.replace(".toml", "-out"));
        let mut command = create_command(self.directory.path());
        command.args(words.next()).arg(job).args(words).arg("--out").arg(&output_directory);
        RunningProcess::start(command, output_directory, input)
    }

    pub fn start(&self, line: &str) -> RunningProcess {
        self.start_with_input(line, b"")
    }

    pub fn run(&self, line: &str) -> RunOutput {
        self.start(line).wait()
    }

    /// Runs `trueup COMMAND JOB REST...` for a command that writes no report.
    pub fn run_without_report(&self, command: &str, rest: &str) -> RunOutput {
        run_in_directory(self.directory.path(), &format!("{command} {} {rest}", self.write_job_file()))
    }

    /// Runs the report's `next_command` unchanged.
    pub fn run_next_command(&self, previous: &RunOutput) -> RunOutput {
        let words = shlex::split(previous.get_field("next_command").as_str().unwrap()).unwrap();
        let output_directory = previous
            .output_directory
            .with_extension(format!("next{}", self.run_count.fetch_add(1, Ordering::Relaxed)));
        let mut command = create_command(self.directory.path());
        command.args(&words[1..]).arg("--out").arg(&output_directory);
        RunningProcess::start(command, output_directory, b"").wait()
    }
}

impl Drop for TestEnvironment {
    fn drop(&mut self) {
        if let Ok(client) = self.database.get_mut() {
            // A stalled relay can keep a session open, with its lock on the table.
            let _ = client.batch_execute(&format!(
                "select pg_terminate_backend(pid) from pg_locks where relation = to_regclass('{0}') and pid <> pg_backend_pid();
                 drop table if exists {0} cascade",
                self.name
            ));
        }
        let indices = search::get_json(&format!("{}-*/_alias", self.name));
        indices
            .as_object()
            .into_iter()
            .flatten()
            .for_each(|(index, _)| drop(search::send_request("DELETE", index, String::new())));
    }
}
