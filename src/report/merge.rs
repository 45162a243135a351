//! Merges the reports of a partitioned run. The partitions' findings are disjoint, so their counts add up.

use std::collections::BTreeMap;
use std::time::Duration;

use itertools::Itertools;

use super::model::{Report, SampleCoverage, Status};
use super::reader::{read_report, read_verified_findings};
use super::refusal::RefusalRecord;
use super::totals::FindingTotals;
use super::writer::ReportWriter;
use crate::error::{Error, Result};
use crate::model::depth::Depth;
use crate::model::invalidation::InvalidationStats;
use crate::model::partition::Partition;
use crate::storage::{Location, Store};
use crate::util::time::{Clock, Timestamp};

const BATCH_SIZE: usize = 1_000;
const MAX_LISTED_ERRORS: usize = 10;

struct PartitionReport {
    partition: Partition,
    store: Store,
    report: Report,
}

/// One report for each partition of a run, in partition order.
pub struct PartitionReports(Vec<PartitionReport>);

impl PartitionReports {
    /// Reads the report at each location, or those in its subdirectories if it has none.
    /// The partitions must have started within `max_start_span` of each other.
    pub async fn read(locations: &[Location], max_start_span: Duration) -> Result<Self> {
        let mut inputs = Vec::new();
        for location in locations {
            inputs.extend(read_location(location).await?);
        }
        inputs.sort_by_key(|input| input.partition);
        check_same_settings(&inputs)?;
        check_each_partition_once(&inputs)?;
        check_same_run(&inputs, max_start_span)?;
        Ok(Self(inputs))
    }

    pub fn first(&self) -> &Report {
        &self.0[0].report
    }

    pub fn reports(&self) -> impl Iterator<Item = &Report> {
        self.0.iter().map(|input| &input.report)
    }

    pub fn started_at(&self) -> Option<Timestamp> {
        self.reports().filter_map(|report| report.started_at).min()
    }

    pub fn contains_store(&self, store: &Store) -> bool {
        self.0.iter().any(|input| input.store.is_same_as(store))
    }

    /// Copies every finding to `writer`, and derives the verdict by the rules of a single run.
    /// If `shutdown` fails first, the report is incomplete and has that error.
    pub async fn merge(
        &self,
        run_id: &str,
        writer: &ReportWriter,
        shutdown: impl Future<Output = Result<()>>,
    ) -> Report {
        let mut totals = FindingTotals::default();
        let result = tokio::select! {
            biased;
            Err(error) = shutdown => Err(error),
            result = self.copy_findings(&mut totals, writer) => result,
        };
        let mut merged = totals.conclude(self.sum_reports(run_id), result, &Clock::system());
        // A partition can have the status `drift` without a finding, for example after a refusal.
        if merged.status != Status::Incomplete && self.reports().any(|report| report.status == Status::Drift)
        {
            merged.status = Status::Drift;
        }
        let finished_at = self.reports().filter_map(|report| report.finished_at).max();
        let duration = finished_at.zip(self.started_at()).map(|(end, start)| end.duration_since(start));
        Report { finished_at, seconds: duration.unwrap_or_default().as_secs_f64(), ..merged }
    }

    /// Continues after a partition that is incomplete or damaged, and then fails with the errors of all.
    async fn copy_findings(&self, totals: &mut FindingTotals, writer: &ReportWriter) -> Result<()> {
        let mut errors = Vec::new();
        for input in &self.0 {
            let result = input.copy_findings(totals, writer).await;
            let error = match input.report.status {
                Status::Incomplete => {
                    Some(input.report.error.clone().unwrap_or_else(|| "it has no verdict".to_owned()))
                }
                _ => result.err().map(|error| error.to_string()),
            };
            errors.extend(error.map(|error| format!("partition {}: {error}", input.partition)));
        }
        if errors.is_empty() { Ok(()) } else { Err(Error::failed(join_errors(errors))) }
    }

    /// Combines the fields that are not derived from the findings.
    fn sum_reports(&self, run_id: &str) -> Report {
        let first = self.first();
        let sum = |count: fn(&Report) -> u64| self.reports().map(count).fold(0, u64::saturating_add);
        let sum_known = |count: fn(&Report) -> Option<u64>| {
            self.reports().map(count).try_fold(0_u64, |total, count| Some(total.saturating_add(count?)))
        };
        let union =
            |list: fn(&Report) -> &[String]| self.reports().flat_map(list).unique().cloned().collect_vec();
        let job_hashes = union(|report| report.job_hash.as_slice());
        if job_hashes.len() > 1 {
            tracing::warn!(
                "the partitions ran different versions of the job, so the merged report has no job_hash"
            );
        }
        let hosts = union(|report| report.source_host.as_slice());
        let samples = self.reports().filter_map(|report| report.sample);
        let invalidations = self.reports().filter_map(|report| report.invalidation.clone());
        let mut timings = BTreeMap::<_, f64>::new();
        for (&phase, &seconds) in self.reports().flat_map(|report| &report.timings) {
            // The partitions ran concurrently.
            timings.entry(phase).and_modify(|longest| *longest = longest.max(seconds)).or_insert(seconds);
        }
        let refusals = self.0.iter().flat_map(|PartitionReport { partition, report, .. }| {
            report.refusals.iter().map(move |refusal| RefusalRecord {
                cause: format!("partition {partition}: {}", refusal.cause),
                ..refusal.clone()
            })
        });
        let escalated = self.reports().all(|report| report.escalated);
        Report {
            run_id: run_id.to_owned(),
            partition: None,
            parts: Some(self.0.len() as u32),
            depth: if escalated { Depth::Full } else { get_requested_depth(first) },
            escalated,
            excluded_fields: union(|report| &report.excluded_fields),
            overrides: union(|report| &report.overrides),
            job_hash: job_hashes.into_iter().exactly_one().ok(),
            source_host: (!hosts.is_empty()).then(|| hosts.join(", ")),
            source_database: self.reports().find_map(|report| report.source_database.clone()),
            source_limitations: union(|report| &report.source_limitations),
            diverged_shards: union(|report| &report.diverged_shards),
            // Each partition counts the whole alias.
            index_total: self.reports().filter_map(|report| report.index_total).max(),
            inconclusive: sum(|report| report.inconclusive),
            absent: sum(|report| report.absent),
            rechecked: sum(|report| report.rechecked),
            open_findings_error: self.reports().find_map(|report| report.open_findings_error.clone()),
            deleted: sum(|report| report.deleted),
            listed: sum_known(|report| report.listed),
            source_count: sum_known(|report| report.source_count),
            index_count: sum_known(|report| report.index_count),
            counts_differ: self.reports().any(|report| report.counts_differ),
            hashed: sum(|report| report.hashed),
            trusted: sum(|report| report.trusted),
            ledger_unused: self.reports().find_map(|report| report.ledger_unused.clone()),
            settled: sum(|report| report.settled),
            unchanged: sum(|report| report.unchanged),
            newer: sum(|report| report.newer),
            excluded: sum(|report| report.excluded),
            ignored_orphans: sum(|report| report.ignored_orphans),
            replayed: sum(|report| report.replayed),
            sample: samples.reduce(|total, next| SampleCoverage {
                population: total.population.saturating_add(next.population),
                sampled: total.sampled.saturating_add(next.sampled),
                drifted: total.drifted.saturating_add(next.drifted),
                ..total
            }),
            invalidation: invalidations.reduce(|total, next| InvalidationStats {
                gate_keys: total.gate_keys.saturating_add(next.gate_keys),
                cache_keys: total.cache_keys.saturating_add(next.cache_keys),
                events: total.events.saturating_add(next.events),
                pending: total.pending.saturating_add(next.pending),
                error: total.error.or(next.error),
            }),
            refusals: refusals.collect(),
            next_command: None,
            started_at: self.started_at(),
            timings,
            error: None,
            ..first.clone()
        }
    }
}

impl PartitionReport {
    async fn copy_findings(&self, totals: &mut FindingTotals, writer: &ReportWriter) -> Result<()> {
        let mut findings = read_verified_findings(&self.store, &self.report).await?;
        let now = self.report.finished_at.unwrap_or(Timestamp(0));
        loop {
            let mut batch = Vec::new();
            let result = findings
                .by_ref()
                .take(BATCH_SIZE)
                .try_for_each(|finding| finding.map(|finding| batch.push(finding)));
            batch.iter().for_each(|finding| totals.add_finding(finding, now));
            writer.write_findings(&batch)?;
            if result.is_err() || batch.is_empty() {
                return result;
            }
            // Allows a shutdown to interrupt the merge.
            tokio::task::yield_now().await;
        }
    }
}

async fn read_location(location: &Location) -> Result<Vec<PartitionReport>> {
    let store = location.open()?;
    if let Some(report) = read_report(&store).await? {
        let Some(partition) = report.partition else {
            return Err(Error::usage(format!("{location} is the report of a whole run, not of a partition"))
                .with_advice("Pass the reports of runs that used --partition."));
        };
        return Ok(vec![PartitionReport { partition, store, report }]);
    }
    let mut inputs = Vec::new();
    for name in store.list_directories().await? {
        let store = store.join(&name);
        let report = read_report(&store).await?;
        inputs.extend(
            report.and_then(|report| Some(PartitionReport { partition: report.partition?, store, report })),
        );
    }
    if inputs.is_empty() {
        return Err(Error::usage(format!("{location} contains no partition report (report.json)"))
            .with_advice("Pass the report directories of runs that used --partition. If one of those runs was killed, run it again."));
    }
    Ok(inputs)
}

fn get_requested_depth(report: &Report) -> Depth {
    if report.escalated { Depth::Sample } else { report.depth }
}

fn check_same_settings(inputs: &[PartitionReport]) -> Result<()> {
    let check = |name: &str, get_value: fn(&Report) -> Option<String>| {
        let mut values =
            inputs.iter().filter_map(|input| Some((get_value(&input.report)?, &input.store.location)));
        let Some((first, first_location)) = values.next() else { return Ok(()) };
        let Some((other, other_location)) = values.find(|(value, _)| *value != first) else { return Ok(()) };
        Err(Error::usage(format!(
            "the partitions differ in their {name}: {first_location} has {first}, and {other_location} has {other}"
        ))
        .with_advice("Pass the partitions of one run."))
    };
    /// A partition that failed early has not recorded its depth, scope or indices.
    fn keep_complete(report: &Report) -> Option<&Report> {
        (report.status != Status::Incomplete).then_some(report)
    }
    check("job", |report| Some(report.name.clone()))?;
    check("alias", |report| Some(report.alias.clone()))?;
    check("source database", |report| report.source_database.clone())?;
    check("command", |report| Some(report.command.to_string()))?;
    check("partition count", |report| Some(report.partition?.count.to_string()))?;
    check("depth", |report| Some(get_requested_depth(keep_complete(report)?).to_string()))?;
    check("scope", |report| {
        Some(keep_complete(report)?.listed.map_or("every id", |_| "listed ids").to_owned())
    })?;
    check("indices", |report| Some(keep_complete(report)?.indices.join(", ")))?;
    check("sample", |report| {
        report.sample.map(|sample| format!("slot {} at ratio {}", sample.slot, sample.share))
    })
    .map_err(|error| error.with_advice("Run every partition with the same --sample-slot."))
}

fn check_each_partition_once(inputs: &[PartitionReport]) -> Result<()> {
    let first = inputs.first().ok_or_else(|| Error::usage("no report directory was given"))?;
    let count = first.partition.count;
    let errors = Vec::from_iter((0..count).filter_map(|index| {
        let partition = Partition { index, count };
        let matching = inputs.iter().filter(|input| input.partition == partition);
        match matching.map(|input| &input.store.location).at_most_one() {
            Ok(Some(_)) => None,
            Ok(None) => Some(format!("partition {partition} is missing")),
            Err(mut locations) => {
                Some(format!("partition {partition} is duplicated in {}", locations.join(" and ")))
            }
        }
    }));
    if errors.is_empty() {
        return Ok(());
    }
    Err(Error::usage(join_errors(errors))
        .with_advice(format!("Pass each of the {count} partitions exactly once.")))
}

/// A partition that fails to start leaves the report of an earlier run in its directory.
fn check_same_run(inputs: &[PartitionReport], max_start_span: Duration) -> Result<()> {
    let starts = inputs.iter().filter_map(|input| Some((input.report.started_at?, &input.store.location)));
    let Some((last_start, newest)) = starts.clone().max_by_key(|(start, _)| *start) else { return Ok(()) };
    let too_early = starts.filter(|(start, _)| last_start.duration_since(*start) > max_start_span);
    let errors = too_early.map(|(start, location)| format!("{location} started at {start}")).collect_vec();
    if errors.is_empty() {
        return Ok(());
    }
    Err(Error::usage(format!(
        "the partitions belong to different runs: {}, which is over {} before {newest} started at {last_start}",
        join_errors(errors),
        humantime::format_duration(max_start_span)
    ))
    .with_advice("Run the earlier partitions again. With --group, use a new group name."))
}

fn join_errors(mut errors: Vec<String>) -> String {
    if errors.len() > MAX_LISTED_ERRORS {
        let omitted_count = errors.split_off(MAX_LISTED_ERRORS).len();
        errors.push(format!("and {omitted_count} more"));
    }
    errors.join("; ")
}
