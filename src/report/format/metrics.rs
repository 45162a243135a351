//! Formats a report as Prometheus gauges.
//!
//! Only a run with a verdict on the whole alias emits the verdict metrics. Any other run leaves their
//! previous values, so it neither clears an alert nor erases the last success.

use std::fmt::{self, Display};
use std::time::Duration;

use prometheus_client::encoding::{EncodeMetric, MetricEncoder, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;
use strum::VariantArray;

use crate::report::model::{Lag, Report, Status};

/// The first verdict metric. Everything after it in the text is a verdict metric too.
const LAST_SUCCESS: &str = "last_success_timestamp_seconds";

type Labels = Vec<(&'static str, String)>;

/// Returns the labels that identify a job or one of its partitions. They are also its Pushgateway group.
pub fn list_identity_labels(report: &Report) -> Labels {
    let partition = report.partition.map(|partition| format!("{}of{}", partition.index, partition.count));
    [("name", report.name.clone())].into_iter().chain(partition.map(|value| ("partition", value))).collect()
}

pub fn render(report: &Report, run_interval: Option<Duration>) -> String {
    render_gauges(report, run_interval, false)
}

/// Renders a `sync` that is still running. The "last run" metrics describe the run so far.
pub fn render_in_progress(report: &Report) -> String {
    render_gauges(report, None, true)
}

/// Appends the verdict metrics of `previous`, the file that `text` replaces, if `text` has none and
/// `previous` has the same identity labels.
pub fn merge_previous_verdict(text: &str, previous: &str, report: &Report) -> String {
    let mut probe = Gauges::new(report);
    probe.add(LAST_SUCCESS, "", 0.0);
    let probe = probe.encode();
    let series = probe.lines().last().unwrap_or_default().trim_end_matches('0');
    let header = format!("# HELP trueup_{LAST_SUCCESS} ");
    let start = previous.find(&header).filter(|_| !text.contains(&header) && previous.contains(series));
    text.to_owned() + start.map_or("", |start| &previous[start..])
}

fn render_gauges(report: &Report, run_interval: Option<Duration>, is_in_progress: bool) -> String {
    let mut gauges = Gauges::new(report);
    let finished_at = report.finished_at.map_or(0, |time| time.0 / 1_000) as f64;
    let info = vec![
        ("alias", report.alias.clone()),
        ("command", report.command.to_string()),
        ("depth", report.depth.to_string()),
    ];
    let statuses = Status::VARIANTS.iter().map(|status| (status, u64::from(*status == report.status)));
    gauges.add(
        "run_in_progress",
        "1 while a sync is running, and 0 after a run has ended",
        is_in_progress.into(),
    );
    gauges.0.register("run_info", "The alias, command and depth of the last run", Samples(vec![(info, 1.0)]));
    gauges.add_family("run_status", "1 for the status of the last run", "status", statuses);
    gauges.add("last_run_timestamp_seconds", "When the last run ended", finished_at);
    gauges.add("run_duration_seconds", "The duration of the last run", report.seconds);
    if let Some(interval) = run_interval {
        gauges.add("run_interval_seconds", "The job's compare.every", interval.as_secs() as f64);
    }
    gauges.add_family("findings", "Findings of the last run, by kind", "kind", report.drift.clone());
    gauges.add_family("outcomes", "Findings of the last run, by outcome", "outcome", report.outcomes.clone());
    let counts = [
        ("refusals", "Guards that refused the last run's writes", report.refusals.len() as u64),
        ("hashed_documents", "Documents whose content the last run compared", report.hashed),
        (
            "trusted_documents",
            "Documents that the last run skipped as unchanged in the ledger",
            report.trusted,
        ),
        ("inconclusive_documents", "Ids that the last run's rechecks could not decide", report.inconclusive),
        (
            "rechecked_documents",
            "Open findings of earlier runs that the last run rechecked",
            report.rechecked,
        ),
        ("deleted_documents", "Ids for which the last run deleted a copy", report.deleted),
        ("excluded_fields", "Fields that the last run did not compare", report.excluded_fields.len() as u64),
        ("overrides", "The --trust-* and --allow-* flags of the last run", report.overrides.len() as u64),
        (
            "diverged_shards",
            "Shards whose replica differs from the primary",
            report.diverged_shards.len() as u64,
        ),
        (
            "source_limitations",
            "Reasons why the source may be stale or incomplete",
            report.source_limitations.len() as u64,
        ),
    ];
    for (name, help, count) in counts {
        gauges.add(name, help, count as f64);
    }
    if let Some(invalidation) = &report.invalidation {
        let help = "Ids whose Redis invalidation is left for the next run";
        gauges.add("invalidations_pending", help, invalidation.pending as f64);
    }
    if report.has_full_verdict() {
        gauges.add(LAST_SUCCESS, "When a run last reached a verdict on the whole alias", finished_at);
        let help = "Documents that the last successful run left drifted, including the sample's estimate";
        gauges.add("drift_documents", help, report.count_remaining_drift() as f64);
        let totals = [("source", report.source_count), ("index", report.index_count)];
        let totals = totals.into_iter().filter_map(|(side, count)| Some((side, count?)));
        gauges.add_family("documents", "Documents on each side", "side", totals);
        let Lag { median_seconds, p99_seconds, max_seconds } = report.lag.unwrap_or_default();
        for (statistic, seconds) in [("median", median_seconds), ("p99", p99_seconds), ("max", max_seconds)] {
            let help = "The age of the source changes that the index had not received";
            gauges.add(&format!("lag_{statistic}_seconds"), help, seconds);
        }
    }
    gauges.encode()
}

struct Gauges(Registry);

impl Gauges {
    fn new(report: &Report) -> Self {
        let labels =
            list_identity_labels(report).into_iter().map(|(name, value)| (name.into(), value.into()));
        Self(Registry::with_prefix_and_labels("trueup", labels))
    }

    fn add(&mut self, name: &str, help: &str, value: f64) {
        self.0.register(name, help, Samples(vec![(Labels::new(), value)]));
    }

    fn add_family(
        &mut self,
        name: &str,
        help: &str,
        label: &'static str,
        counts: impl IntoIterator<Item = (impl Display, u64)>,
    ) {
        let samples = counts.into_iter().map(|(key, count)| (vec![(label, key.to_string())], count as f64));
        self.0.register(name, help, Samples(samples.collect()));
    }

    /// Without the final `# EOF`, OpenMetrics gauges are valid in the Pushgateway's text format 0.0.4.
    fn encode(&self) -> String {
        let mut output = String::new();
        // Writing to a `String` cannot fail.
        let _ = text::encode_registry(&mut output, &self.0);
        output
    }
}

/// The samples of one gauge. Unlike the library's `Family`, this keeps their order.
#[derive(Debug)]
struct Samples(Vec<(Labels, f64)>);

impl EncodeMetric for Samples {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        // An integer is written without a decimal point.
        let encode_value = |encoder: &mut MetricEncoder, value: f64| match value as i64 {
            integer if integer as f64 == value => encoder.encode_gauge(&integer),
            _ => encoder.encode_gauge(&value),
        };
        self.0.iter().try_for_each(|(labels, value)| match labels.is_empty() {
            true => encode_value(&mut encoder, *value),
            false => encode_value(&mut encoder.encode_family(labels)?, *value),
        })
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Gauge
    }
}
