//! `commands::runner`, called as a library.

use serde_json::json;
use trueup::commands::runner::options::{Operation, RunOptions};
use trueup::commands::runner::run_job;
use trueup::engine::shutdown::Shutdown;
use trueup::error::Error;
use trueup::job::JobFile;
use trueup::model::depth::Depth;
use trueup::report::Status;
use trueup::storage::Location;

use crate::support::TestEnvironment;

#[test]
fn concurrent_jobs_in_one_process_are_independent() {
    let envs = [3, 4, 5].map(TestEnvironment::with_products);
    envs[1].put_row("p1", 2, json!({}));
    let shutdowns = [(); 3].map(|()| Shutdown::default());
    shutdowns[2].cancel(Error::failed("cancelled by the test"));
    let runs = envs.iter().zip(&shutdowns).map(async |(env, shutdown)| {
        let directory = env.directory.path();
        let file =
            JobFile::load(&directory.join(env.set_job_keys("document.transform = '.'").write_job_file()));
        let options = RunOptions {
            depth: Some(Depth::Full),
            output_location: Some(Location::Directory(directory.join("out"))),
            ..RunOptions::new(Operation::Audit, 16 << 20)
        };
        let published =
            run_job(&file.unwrap(), &options, shutdown, async |_| std::future::pending().await).await;
        let report = published.unwrap().report;
        (report.status, report.source_count)
    });
    trueup::net::tls::install_provider();
    assert_eq!(
        tokio::runtime::Runtime::new().unwrap().block_on(futures::future::join_all(runs)),
        [(Status::InSync, Some(3)), (Status::Drift, Some(4)), (Status::Incomplete, None)]
    );
}
