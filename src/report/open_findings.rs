//! The ids that a job's earlier runs left drifted. The next run rechecks them regardless of its sample.
//!
//! A *baseline* is a run with a verdict on every id that also rechecked all earlier open findings. The open ids are
//! those of the newest baseline, and of each run that ended after it started, including partial and incomplete runs.

use std::collections::BTreeMap;

use futures::stream::{self, StreamExt};

use super::config::ReportSettings;
use super::model::Report;
use super::reader::{read_open_ids, read_report};
use super::run_id;
use crate::error::{Error, Result};
use crate::model::depth::Depth;
use crate::model::finding::Outcome;
use crate::model::partition::Partition;
use crate::reconcile::distinct::deduplicate_ids;
use crate::storage::{Location, Store};
use crate::util::spill::SpillQueue;
use crate::util::time::Timestamp;

const CONCURRENT_READS: usize = 4;
const MAX_RUNS: usize = 1_000;
/// After this many verdicts that are not baselines, the oldest is treated as one, which bounds the search.
const MAX_VERDICTS: u32 = 3;
/// Runs are listed by start time. One that started this long before a baseline may have ended after it.
const MAX_OVERLAP_MILLIS: i64 = 24 * 60 * 60 * 1_000;

#[derive(Default)]
pub struct OpenFindings {
    /// Has no duplicates.
    pub ids: SpillQueue<String>,
    /// The first error. If it is set, `ids` has only the ids that could be read.
    pub error: Option<Error>,
}

struct EarlierRun {
    store: Store,
    /// `None` for a run that was killed or is still running.
    report: Option<Report>,
    finished_at: Option<Timestamp>,
}

/// The start time of the newest baseline, for unpartitioned runs (`None`) and for each partition.
#[derive(Default)]
struct Baselines {
    started_at: BTreeMap<Option<Partition>, Timestamp>,
    verdict_counts: BTreeMap<Option<Partition>, u32>,
}

impl OpenFindings {
    /// Reads the job's store, and the report in `out` that this run will replace. A partition gets the ids of all
    /// partitions, because only the source knows which partition an id belongs to.
    pub async fn read(
        settings: &ReportSettings,
        partition: Option<Partition>,
        out: Option<&Location>,
    ) -> Self {
        let mut open = Self::default();
        let mut runs = Vec::new();
        if let Some(out) = out {
            runs.extend(open.record_error(read_output_directory(out).await));
        }
        let mut baselines = Baselines::default();
        runs.retain(|run| run.belongs_to_job(settings));
        runs.iter().for_each(|run| baselines.add_run(run));
        let listed = open.list_stored_runs(settings, partition, &mut baselines, &mut runs).await;
        open.record_error(listed);
        let since = baselines.get_coverage_start(partition);
        for run in runs.iter().filter(|run| !run.has_ended_before(since)) {
            let added = open.add_ids(run).await;
            // A killed run may have left no findings file, or a truncated line.
            if run.report.is_some() {
                open.record_error(added);
            }
        }
        let deduplicated = open.remove_duplicates();
        open.record_error(deduplicated);
        open
    }

    async fn list_stored_runs(
        &mut self,
        settings: &ReportSettings,
        partition: Option<Partition>,
        baselines: &mut Baselines,
        runs: &mut Vec<EarlierRun>,
    ) -> Result<()> {
        let store = settings.get_job_location().open()?;
        let names = store.list_directories().await?;
        // A run id has a resolution of one second, so the run started before the end of that second.
        let newest_first = names.iter().rev().filter_map(|name| {
            Some((store.join(name), Timestamp(run_id::parse_start_time(name)?.0 + 1_000)))
        });
        let read = async |(store, started_before): (Store, Timestamp)| {
            (read_report(&store).await, store, started_before)
        };
        let mut reports = stream::iter(newest_first.take(MAX_RUNS)).map(read).buffered(CONCURRENT_READS);
        while let Some((report, store, started_before)) = reports.next().await {
            let since = baselines.get_coverage_start(partition);
            let is_older = Some(started_before) <= since;
            let may_overlap = Some(Timestamp(started_before.0 + MAX_OVERLAP_MILLIS)) > since;
            let report = match report {
                Err(error) if is_older && may_overlap && !error.is_transient() => continue,
                Err(_) if is_older => break,
                // Avoids waiting for the same timeout for each remaining run.
                Err(error) if error.is_transient() => return Err(error),
                report => self.record_error(report).flatten(),
            };
            let finished_at = report.as_ref().map_or(Some(started_before), |report| report.finished_at);
            let run = EarlierRun { store, report, finished_at };
            if is_older && run.has_ended_before(since) {
                if may_overlap {
                    continue;
                }
                break;
            }
            if run.belongs_to_job(settings) {
                baselines.add_run(&run);
                runs.push(run);
            }
        }
        Ok(())
    }

    async fn add_ids(&mut self, run: &EarlierRun) -> Result<()> {
        let report = run.report.as_ref();
        if report.is_some_and(|report| report.count_findings() == report.get_outcome_count(Outcome::Repaired))
        {
            return Ok(());
        }
        read_open_ids(&run.store, report).await?.try_for_each(|id| self.ids.push(&id?))
    }

    fn remove_duplicates(&mut self) -> Result<()> {
        let requests = deduplicate_ids(std::mem::take(&mut self.ids).into_values())?;
        requests.into_values().try_for_each(|request| self.ids.push(&request?.id))
    }

    fn record_error<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.error = self.error.take().or(Some(error))).ok()
    }
}

async fn read_output_directory(out: &Location) -> Result<EarlierRun> {
    let store = out.open()?;
    let report = read_report(&store).await?;
    Ok(EarlierRun { store, finished_at: report.as_ref().and_then(|report| report.finished_at), report })
}

impl EarlierRun {
    fn belongs_to_job(&self, settings: &ReportSettings) -> bool {
        self.report
            .as_ref()
            .is_none_or(|report| report.name == settings.job_name && report.alias == settings.alias)
    }

    fn has_ended_before(&self, time: Option<Timestamp>) -> bool {
        self.finished_at.zip(time).is_some_and(|(finished_at, time)| finished_at < time)
    }
}

impl Baselines {
    fn add_run(&mut self, run: &EarlierRun) {
        let Some(report) = run.report.as_ref().filter(|report| report.has_full_verdict()) else { return };
        let Some(started_at) = report.started_at else { return };
        // A report without `job_hash` does not show that its run rechecked the open findings.
        let has_rechecked = report.job_hash.is_some() && report.open_findings_error.is_none();
        let is_baseline = (report.depth == Depth::Full || has_rechecked) && report.inconclusive == 0;
        let verdict_count = self.verdict_counts.entry(report.partition).or_default();
        *verdict_count += 1;
        if is_baseline || *verdict_count >= MAX_VERDICTS {
            let newest = self.started_at.entry(report.partition).or_insert(started_at);
            *newest = started_at.max(*newest);
        }
    }

    /// Returns the time since which baselines have covered all ids of `partition`. The baselines are an unpartitioned
    /// run, a run of the same partition, or runs of all partitions.
    fn get_coverage_start(&self, partition: Option<Partition>) -> Option<Timestamp> {
        let get_start = |partition: Option<Partition>| self.started_at.get(&partition).copied();
        let first_partitions = self.started_at.keys().flatten().filter(|first| first.index == 0);
        // The minimum is `None` if any partition has no baseline.
        let partitioned_starts = first_partitions.filter_map(|&Partition { count, .. }| {
            (0..count).map(|index| get_start(Some(Partition { index, count }))).min().flatten()
        });
        partitioned_starts.chain(get_start(None)).chain(get_start(partition)).max()
    }
}
