//! Helpers for the tests of PostgreSQL sources.
#![allow(dead_code, reason = "each test target uses only some of the helpers")]

use std::sync::Arc;

use postgres::{Client, NoTls};
use url::Url;

use crate::common::{RunOutput, RunningProcess, create_command};
use crate::support::{TestEnvironment, get_server_url};

pub fn connect(url: &str) -> Client {
    Client::connect(url, NoTls).unwrap()
}

pub fn get_primary_url() -> String {
    get_server_url("TRUEUP_TEST_POSTGRES")
}

pub fn replace_user(url: &str, user: &str) -> String {
    let mut url = Url::parse(url).unwrap();
    url.set_username(user).unwrap();
    url.into()
}

/// Runs SQL when it is dropped, also after a failed assertion.
pub struct Cleanup(pub Arc<TestEnvironment>, pub &'static str);

impl Drop for Cleanup {
    fn drop(&mut self) {
        let result = connect(&get_primary_url()).batch_execute(&self.1.replace("{name}", &self.0.name));
        assert!(result.is_ok() || std::thread::panicking(), "{result:?}");
    }
}

/// Makes the job log in as a new role without privileges, which has the environment's name.
pub fn use_unprivileged_role(env: &Arc<TestEnvironment>) -> Cleanup {
    env.execute_sql("create role {name} login");
    env.set_job_keys(&format!("source.url = '{}'", replace_user(&get_primary_url(), &env.name)));
    Cleanup(env.clone(), "drop owned by {name} cascade; drop role {name}")
}

/// Makes the job read a new database, which has the environment's name.
pub fn use_new_database(env: &Arc<TestEnvironment>, options: &str) -> (Client, Cleanup) {
    env.execute_sql(&format!("create database {{name}} template template0 {options}"));
    let mut url = Url::parse(&get_primary_url()).unwrap();
    url.set_path(&env.name);
    env.set_job_keys(&format!("source.url = '{url}'"));
    (connect(url.as_str()), Cleanup(env.clone(), "drop database {name} with (force)"))
}

/// Runs `audit --depth full` with these environment variables.
pub fn audit_with_environment(env: &TestEnvironment, variables: &[(&str, &str)]) -> RunOutput {
    let job = env.write_job_file();
    let output_directory = env.directory.path().join(job.replace(".toml", "-out"));
    let mut command = create_command(env.directory.path());
    command
        .envs(variables.iter().copied())
        .args(["audit", &job, "--depth", "full", "--out"])
        .arg(&output_directory);
    RunningProcess::start(command, output_directory, b"").wait()
}

/// Loads 4,000 documents of 1 KB, which is enough for a scan over several connections.
pub fn create_large_environment() -> Arc<TestEnvironment> {
    let env = TestEnvironment::with_index(serde_json::json!({"mappings": {"dynamic": false}}));
    env.load_documents((0..4_000).map(|n| (format!("p{n}"), serde_json::json!({"text": "x".repeat(1_000)}))));
    env
}

/// Counts the sessions that are running a statement that contains `text`.
pub fn count_active_statements(client: &mut Client, text: &str) -> i64 {
    let sql = "select count(*) from pg_stat_activity where state = 'active' and strpos(query, $1) > 0";
    client.query_one(sql, &[&text]).unwrap().get(0)
}
