//! Builds the [`Report`] of a run from the results of its stages.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::engine::context::{PhaseTimer, RunContext, RunSettings};
use crate::engine::stats::{ConfirmStats, Counts, SampleSize, ScanStats, StageResult};
use crate::error::Result;
use crate::model::depth::Depth;
use crate::model::finding::Finding;
use crate::model::refusal::Refusal;
use crate::report::totals::FindingTotals;
use crate::report::writer::ReportWriter;
use crate::report::{Report, SampleCoverage};

/// Receives findings as soon as their outcome is final.
pub trait FindingSink {
    fn write_findings(&self, findings: &[Finding]) -> Result<()>;
}

impl FindingSink for ReportWriter {
    fn write_findings(&self, findings: &[Finding]) -> Result<()> {
        ReportWriter::write_findings(self, findings)
    }
}

/// Its methods take `&self`, because `sync` builds a periodic report while its batches are adding results.
pub struct ReportBuilder<'a> {
    report: Mutex<Report>,
    finding_totals: Mutex<FindingTotals>,
    sink: &'a dyn FindingSink,
    timer: Arc<PhaseTimer>,
    settings: RunSettings,
}

impl<'a> ReportBuilder<'a> {
    /// `initial_report` has the values that were known before connecting.
    pub fn new(initial_report: Report, context: &RunContext<'_>, sink: &'a dyn FindingSink) -> Self {
        let RunContext { reader, settings, timer, .. } = context;
        let (topology, stamps) = (reader.index.topology(), &reader.comparison.index_stamps);
        let capabilities = reader.source.capabilities();
        let report = Report {
            depth: settings.depth,
            partition: settings.partition,
            indices: topology.indices.clone(),
            shards: topology.shard_count,
            alias_routing: topology.routing.clone(),
            stamp_fields: stamps.version_field.iter().chain(&stamps.updated_at_field).cloned().collect(),
            source_host: capabilities.host.clone(),
            source_database: capabilities.database.clone(),
            source_limitations: capabilities.limitations.clone(),
            ..initial_report
        };
        let (timer, settings) = (timer.clone(), settings.clone());
        Self { report: report.into(), finding_totals: Mutex::default(), sink, timer, settings }
    }

    /// The report of a run that ends now with `result`.
    pub fn build_report(&self, result: Result<()>) -> Report {
        let report = Report { timings: self.timer.get_timings(), ..self.report.lock().clone() };
        self.finding_totals.lock().conclude(report, result, &self.timer.clock)
    }

    pub(super) fn update(&self, change: impl FnOnce(&mut Report)) {
        change(&mut self.report.lock());
    }

    pub(super) fn add_findings(&self, findings: &[Finding]) -> Result<()> {
        let mut totals = self.finding_totals.lock();
        findings.iter().for_each(|finding| totals.add_finding(finding, self.timer.clock.now()));
        self.sink.write_findings(findings)
    }

    pub(super) fn set_refusals(&self, refusals: &[Refusal]) {
        self.update(|report| report.refusals = refusals.iter().map(Into::into).collect());
    }

    pub(super) fn add_counts(&self, counts: Counts) {
        self.update(|report| {
            report.hashed += counts.hashed;
            report.trusted += counts.verified_by_ledger;
            report.unchanged += counts.unchanged;
            report.newer += counts.newer;
            report.excluded += counts.excluded;
            report.ignored_orphans += counts.ignored_orphans;
            report.settled += counts.settled;
            report.inconclusive += counts.inconclusive;
            report.absent += counts.absent;
            report.rechecked += counts.rechecked;
            report.replayed += counts.replayed;
            report.deleted += counts.deleted;
        });
    }

    /// Like the other `record_` methods, this adds the statistics even if the stage failed.
    pub(super) fn record_scan<T>(&self, result: StageResult<ScanStats, T>) -> Result<(ScanStats, T)> {
        let StageResult { stats, output } = result;
        self.add_counts(stats.counts);
        self.update(|report| {
            if let Some(totals) = stats.totals {
                (report.source_count, report.index_count) = (Some(totals.source), Some(totals.index));
            }
            report.listed = stats.listed_count.or(report.listed);
            report.index_total = stats.index_total.or(report.index_total);
            if stats.is_escalated {
                (report.depth, report.escalated) = (Depth::Full, true);
            }
            if let Some(reason) = stats.ledger_unused {
                report.ledger_unused = Some(reason.to_owned());
            }
            if let Some(SampleSize { sampled, population }) = stats.sample {
                let (share, slot) = (self.settings.sample_ratio, self.settings.sample_slot);
                report.sample = Some(SampleCoverage { share, slot, population, sampled, drifted: 0 });
            }
            report.counts_differ = stats.counts_differ;
        });
        Ok((stats, output?))
    }

    pub(super) fn record_confirm(&self, result: StageResult<ConfirmStats>) -> Result<ConfirmStats> {
        let StageResult { stats, output } = result;
        self.add_counts(stats.counts);
        self.update(|report| {
            report.source_count = report.source_count.map(|count| count.saturating_sub(stats.dropped_count));
            if let Some(sample) = &mut report.sample {
                sample.drifted += stats.sample_drift_count;
            }
        });
        output.map(|()| stats)
    }

    pub(super) fn record_writes(&self, StageResult { stats, output }: StageResult<Counts>) -> Result<()> {
        self.add_counts(stats);
        output
    }
}
