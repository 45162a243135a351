//! Counts the findings of a run, and derives the verdict from them.

use std::collections::BTreeMap;
use std::time::Duration;

use hdrhistogram::Histogram;
use strum::VariantArray;

use super::model::{Bounds, Lag, Report, Status};
use crate::error::Result;
use crate::model::depth::Depth;
use crate::model::finding::{DriftKind, Finding, Outcome};
use crate::reconcile::sample::Estimate;
use crate::util::time::{Clock, Timestamp};

#[derive(Clone)]
pub struct FindingTotals {
    kind_counts: BTreeMap<DriftKind, u64>,
    outcome_counts: BTreeMap<Outcome, u64>,
    /// The age of each source change that the index has not received.
    age_millis: Option<Histogram<u64>>,
    max_age: Duration,
}

impl Default for FindingTotals {
    fn default() -> Self {
        Self {
            kind_counts: DriftKind::VARIANTS.iter().map(|&kind| (kind, 0)).collect(),
            outcome_counts: Outcome::VARIANTS.iter().map(|&outcome| (outcome, 0)).collect(),
            age_millis: Histogram::new(3).ok(),
            max_age: Duration::ZERO,
        }
    }
}

impl FindingTotals {
    pub fn add_finding(&mut self, finding: &Finding, now: Timestamp) {
        *self.kind_counts.entry(finding.kind).or_default() += 1;
        *self.outcome_counts.entry(finding.outcome).or_default() += 1;
        if let (DriftKind::Missing | DriftKind::Stale, Some(changed_at)) = (finding.kind, finding.changed_at)
        {
            let age = now.duration_since(changed_at);
            self.max_age = self.max_age.max(age);
            // The histogram resizes itself, so it accepts any value.
            let _ = self.age_millis.as_mut().map(|ages| ages.record(age.as_millis() as u64));
        }
    }

    /// Sets the counts, the lag, the estimate and the status of `report`, and finishes it with `result`.
    pub fn conclude(&self, mut report: Report, result: Result<()>, clock: &Clock) -> Report {
        (report.drift, report.outcomes) = (self.kind_counts.clone(), self.outcome_counts.clone());
        let estimate = match report.sample {
            _ if result.is_err() || report.listed.is_some() || report.source_count.is_none() => None,
            Some(sample) => Some(Estimate::new(sample.drifted, sample.sampled, sample.population)),
            None => (report.depth == Depth::Full).then(Estimate::default),
        };
        report.estimated_remaining = estimate.map(|estimate| estimate.likely);
        report.estimated_remaining_bounds = estimate.map(|Estimate { low, high, .. }| Bounds { low, high });
        report.lag = self.get_lag();
        let repaired = report.get_outcome_count(Outcome::Repaired);
        let has_drift = report.count_findings() > repaired
            || report.counts_differ
            || report.estimated_remaining > Some(0);
        report.status = match (has_drift, repaired) {
            (true, _) => Status::Drift,
            (false, 0) => Status::InSync,
            (false, _) => Status::Repaired,
        };
        report.finish(result, clock)
    }

    fn get_lag(&self) -> Option<Lag> {
        let ages = self.age_millis.as_ref().filter(|ages| !ages.is_empty())?;
        let max_seconds = self.max_age.as_secs_f64();
        let get_seconds = |quantile| (ages.value_at_quantile(quantile) as f64 / 1e3).min(max_seconds);
        Some(Lag { median_seconds: get_seconds(0.5), p99_seconds: get_seconds(0.99), max_seconds })
    }
}
