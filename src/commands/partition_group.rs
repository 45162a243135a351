//! `--group`: the partitions of a run coordinate through the report store, and the last one to finish merges
//! their reports.
//!
//! No coordinator process is needed, because each decision is a file that can be created only once:
//!
//! | File in `STORE/.groups/JOB/GROUP` | Content |
//! |---|---|
//! | `sample-slot` | The sample slot of the first partition to start. Every partition uses it. |
//! | `part-I/` | The report of partition I. It is immutable once it has a verdict. |
//! | `ended-K` | The index of the K-th partition to reach a verdict. The N-th partition merges. |
//! | `merged` | Empty. The merged report is stored, and the partitions' reports can be deleted. |
//!
//! So a partition that is killed at any point resumes from there when it is run again.

use std::convert::Infallible;
use std::time::Duration;

use super::merge::publish_merged_report;
use super::published_report::PublishedReport;
use super::runner::{self, options::RunOptions};
use crate::config::validate_name;
use crate::engine::shutdown::Shutdown;
use crate::error::{Error, ErrorKind, Result};
use crate::job::JobFile;
use crate::model::partition::Partition;
use crate::report::merge::PartitionReports;
use crate::report::{Status, reader, retention};
use crate::storage::Store;
use crate::util::progress::Progress;
use crate::util::time::Clock;

const SAMPLE_SLOT_FILE: &str = "sample-slot";
const MERGED_FILE: &str = "merged";
/// The partitions of a group must start within `compare.every` or this duration, whichever is longer, to allow
/// for retries. A larger gap means that the group name was reused.
const MIN_START_WINDOW: Duration = Duration::from_secs(24 * 3_600);

/// A name that is safe as a path segment.
#[derive(Clone, Debug)]
pub struct GroupName(String);

impl std::str::FromStr for GroupName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        validate_name(text, 128).map(|()| Self(text.to_owned()))
    }
}

/// One partition's membership of a group.
pub struct GroupMember<'a> {
    file: &'a JobFile,
    options: &'a RunOptions,
    partition: Partition,
    store: Store,
}

impl<'a> GroupMember<'a> {
    pub async fn join(group: &GroupName, file: &'a JobFile, options: &'a RunOptions) -> Result<Self> {
        let (job, GroupName(name)) = (&file.job, group);
        let partition = options.partition.ok_or_else(|| Error::usage("--group requires --partition"))?;
        // Expired reports may fill the volume that the group's files need.
        retention::apply_policy(&job.to_report_settings(), Clock::system().now()).await;
        let store = job.report.get_store_location().join(".groups").join(&job.name).join(name).open()?;
        if store.download(MERGED_FILE).await?.is_some() {
            return Err(Error::usage(format!("group `{name}` has already finished"))
                .with_advice("Use a new --group name for each run."));
        }
        Ok(Self { file, options, partition, store })
    }

    /// Runs this partition as [`runner::run_job`] does, unless an earlier attempt stored a verdict.
    pub async fn run_partition(
        &self,
        shutdown: &Shutdown,
        observe_progress: impl AsyncFnOnce(&Progress) -> Infallible,
    ) -> Result<PublishedReport> {
        let store = self.get_partition_store(self.partition.index);
        let stored_report = reader::read_report(&store).await?;
        if let Some(report) = stored_report.filter(|report| report.status != Status::Incomplete) {
            tracing::info!("partition {} already has a verdict from run {}", self.partition, report.run_id);
            return Ok(PublishedReport { report, location: store.location, publish_error: None });
        }
        let current_slot = self.file.job.compare.get_sample_slot(Clock::system().now());
        let proposed_slot = self.options.sample_slot.unwrap_or(current_slot);
        let options = RunOptions {
            sample_slot: Some(self.propose_number(SAMPLE_SLOT_FILE, proposed_slot).await?),
            group_report_location: Some(store.location),
            ..self.options.clone()
        };
        runner::run_job(self.file, &options, shutdown, observe_progress).await
    }

    /// Records that this partition finished with `status`. Returns the merged report if it is the last partition
    /// to reach a verdict.
    pub async fn merge_if_last(
        &self,
        status: Status,
        shutdown: &Shutdown,
    ) -> Result<Option<PublishedReport>> {
        // A usage error would exit with 2, which promises that nothing was changed.
        let to_failure = |error: Error| error.with_kind(ErrorKind::Failed);
        if status == Status::Incomplete || !self.record_completion().await.map_err(to_failure)? {
            return Ok(None);
        }
        let merged = self.merge_partitions(shutdown).await.map_err(to_failure)?;
        Ok(Some(PublishedReport { publish_error: merged.publish_error.map(to_failure), ..merged }))
    }

    fn get_partition_store(&self, index: u32) -> Store {
        self.store.join(&format!("part-{index}"))
    }

    /// Returns the first number that any partition proposed for `file_name`.
    async fn propose_number(&self, file_name: &str, number: u64) -> Result<u64> {
        let stored = self.store.write_if_absent(file_name, number.to_string()).await?;
        stored.trim().parse().map_err(|_| {
            Error::usage(format!("{} is corrupt: it contains no number", self.store.location.join(file_name)))
                .with_advice("Run all partitions again with a new --group name.")
        })
    }

    /// Claims the first free `ended-K` file, or finds the one that an earlier attempt claimed. Returns true if it
    /// is the last one. Listing the other partitions' reports would be racy: two partitions could both see all
    /// reports, or, through a cache, neither could.
    async fn record_completion(&self) -> Result<bool> {
        let Partition { index, count } = self.partition;
        for rank in 1..=count {
            if self.propose_number(&format!("ended-{rank}"), index.into()).await? == u64::from(index) {
                tracing::info!(
                    "{rank} of {count} partitions have finished. The last one merges the reports."
                );
                return Ok(rank == count);
            }
        }
        Err(Error::usage(format!("the group has more than {count} partitions"))
            .with_advice("Use the same N in --partition I/N for every partition."))
    }

    async fn merge_partitions(&self, shutdown: &Shutdown) -> Result<PublishedReport> {
        let job = &self.file.job;
        let stores = Vec::from_iter((0..self.partition.count).map(|index| self.get_partition_store(index)));
        let locations = Vec::from_iter(stores.iter().map(|store| store.location.clone()));
        let partitions = PartitionReports::read(&locations, job.compare.every.max(MIN_START_WINDOW)).await?;
        let output_location = self.options.output_location.as_ref();
        let merged = publish_merged_report(&partitions, Some(job), output_location, shutdown).await?;
        if merged.report.status != Status::Incomplete
            && merged.publish_error.is_none()
            && let Err(error) = self.close_group(&stores).await
        {
            tracing::warn!(
                "the merged report is stored, but the partitions' reports were not deleted: {error}"
            );
        }
        Ok(merged)
    }

    async fn close_group(&self, partition_stores: &[Store]) -> Result<()> {
        self.store.write(MERGED_FILE, "").await?;
        for store in partition_stores {
            retention::delete_report(store).await?;
        }
        Ok(())
    }
}
