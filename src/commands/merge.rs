//! `merge`: combines the reports of a partitioned run into one report.

use itertools::Itertools;

use super::blocking::run_blocking;
use super::next_command::NextCommand;
use super::published_report::PublishedReport;
use crate::engine::shutdown::Shutdown;
use crate::error::{Error, Result};
use crate::job::{CompareConfig, Job};
use crate::report::merge::PartitionReports;
use crate::report::writer::ReportWriter;
use crate::report::{Report, Status, run_id};
use crate::storage::Location;
use crate::util::time::Clock;

/// Each of `locations` is the report directory of a partition, or the parent directory of several. If `job` is
/// set, the merged report is also stored and sent as its `[report]` section specifies.
pub async fn merge_reports(
    locations: Vec<Location>,
    job: Option<&Job>,
    output_location: Option<&Location>,
    shutdown: &Shutdown,
) -> Result<PublishedReport> {
    let max_span = job.map_or(CompareConfig::default().every, |job| job.compare.every);
    let read = async move || PartitionReports::read(&locations, max_span).await;
    publish_merged_report(&run_blocking(shutdown, read).await?, job, output_location, shutdown).await
}

pub(super) async fn publish_merged_report(
    partitions: &PartitionReports,
    job: Option<&Job>,
    output_location: Option<&Location>,
    shutdown: &Shutdown,
) -> Result<PublishedReport> {
    let job_name = &partitions.first().name;
    if let Some(job) = job.filter(|job| job.name != *job_name) {
        let cause = format!("the partitions belong to job `{job_name}`, not to `{}`", job.name);
        return Err(Error::usage(cause).with_advice(format!("Pass the job file of `{job_name}`.")));
    }
    let output_store = output_location.map(Location::open).transpose()?;
    if let Some(store) = output_store.filter(|store| partitions.contains_store(store)) {
        return Err(Error::usage(format!("{} contains the report of one of the partitions", store.location))
            .with_advice("Choose another directory with --out."));
    }
    let run_id = run_id::generate(partitions.started_at().unwrap_or_else(|| Clock::system().now()));
    let writer =
        ReportWriter::create(job.map(Job::to_report_settings).as_ref(), &run_id, output_location).await?;
    let mut report =
        partitions.merge(&run_id, &writer, shutdown.run_until_shutdown(std::future::pending())).await;
    report.next_command =
        merge_next_commands(partitions, &writer.location).filter(|_| report.status == Status::Drift);
    Ok(PublishedReport::publish(report, &writer).await)
}

/// Returns the distinct next commands of the partitions, one per line. Commands that only continue from a
/// partition's findings become one command that continues from the merged report.
fn merge_next_commands(partitions: &PartitionReports, merged_location: &Location) -> Option<String> {
    let get_command = |report: &Report| {
        let stored = report.next_command.as_ref()?;
        let redirected =
            NextCommand::redirect_stored(stored, merged_location).filter(|_| report.refusals.is_empty());
        Some(redirected.map_or_else(|| stored.clone(), |command| command.to_string()))
    };
    Some(partitions.reports().filter_map(get_command).unique().join("\n")).filter(|lines| !lines.is_empty())
}
