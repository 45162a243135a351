//! Redis access for tests, the job's gate and cache, and a running `sync`.

use std::io::Write;
use std::process::ChildStdin;

use redis::{FromRedisValue, ToRedisArgs};

use super::{TestEnvironment, get_server_url};
use crate::common::{RunOutput, RunningProcess, create_command};

#[track_caller]
pub fn run_redis_command<T: FromRedisValue>(command: &str, arguments: impl ToRedisArgs) -> T {
    let client = redis::Client::open(get_server_url("TRUEUP_TEST_REDIS")).unwrap();
    redis::cmd(command).arg(arguments).query(&mut client.get_connection().unwrap()).unwrap()
}

/// A `sync` whose input stays open.
pub struct SyncProcess {
    pub running: RunningProcess,
    input: ChildStdin,
}

impl SyncProcess {
    pub fn send_id(&mut self, id: &str) {
        self.input.write_all(format!("{id}\n").as_bytes()).unwrap();
    }

    pub fn close_input(self) -> RunOutput {
        drop(self.input);
        self.running.wait()
    }

    /// Waits for the process to exit while its input is still open.
    pub fn wait(self) -> RunOutput {
        self.running.wait()
    }
}

impl TestEnvironment {
    /// Configures a gate whose keys are `{name}:fp:ID`. The long timeout allows for a busy machine.
    pub fn with_gate(&self, url: &str) -> &Self {
        self.set_job_keys(&format!(
            "gate = {{url = '{url}', key = '{{name}}:fp:{{id}}', ttl = '1000s', timeout = '30s'}}"
        ))
    }

    /// Configures the cache keys `{name}:doc:ID` and `{name}:seller:SELLER`, and the stream `{name}:events`.
    pub fn with_cache(&self, url: &str) -> &Self {
        self.set_job_keys(&format!(
            "[cache]
             url = '{url}'
             keys = ['{{name}}:doc:{{id}}', '{{name}}:seller:{{seller}}']
             stream = '{{name}}:events'
             delay = '0s'
             timeout = '30s'"
        ))
    }

    pub fn get_key(&self, key: &str) -> Option<String> {
        run_redis_command("GET", format!("{}:{key}", self.name))
    }

    pub fn put_keys(&self, keys: &[&str]) {
        keys.iter().for_each(|key| {
            run_redis_command("SET", (format!("{}:{key}", self.name), "cached", "EX", 1_000))
        });
    }

    pub fn list_existing_keys<'a>(&self, keys: &[&'a str]) -> Vec<&'a str> {
        keys.iter().copied().filter(|key| self.get_key(key).is_some()).collect()
    }

    /// Each event's id and idempotency key, sorted.
    pub fn list_events(&self) -> Vec<(String, String)> {
        let entries: Vec<(String, std::collections::HashMap<String, String>)> =
            run_redis_command("XRANGE", (format!("{}:events", self.name), "-", "+"));
        assert!(entries.iter().all(|(_, fields)| fields["alias"] == self.name));
        let mut events =
            Vec::from_iter(entries.iter().map(|(_, fields)| (fields["id"].clone(), fields["key"].clone())));
        events.sort();
        events
    }

    /// `ids` is space-separated.
    pub fn run_sync(&self, ids: &str) -> RunOutput {
        self.start_with_input("sync", ids.replace(' ', "\n").as_bytes()).wait()
    }

    pub fn start_sync(&self) -> SyncProcess {
        let job = self.write_job_file();
        let output_directory = self.directory.path().join(job.replace(".toml", "-out"));
        let mut child = create_command(self.directory.path())
            .args(["sync", &job, "--out"])
            .arg(&output_directory)
            .spawn()
            .unwrap();
        SyncProcess {
            input: child.stdin.take().unwrap(),
            running: RunningProcess { child, output_directory },
        }
    }
}
