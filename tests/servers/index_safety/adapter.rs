//! Connects the index adapter directly, without the binary.

use tokio::runtime::Runtime;
use trueup::index::elasticsearch::Elasticsearch;
use trueup::job::JobFile;

use crate::support::TestEnvironment;

pub fn connect_index(env: &TestEnvironment) -> (Runtime, Elasticsearch) {
    trueup::net::tls::install_provider();
    let job = JobFile::load(&env.directory.path().join(env.write_job_file())).unwrap().job;
    let runtime = Runtime::new().unwrap();
    let index = runtime.block_on(Elasticsearch::connect(&job.index)).unwrap();
    (runtime, index)
}
