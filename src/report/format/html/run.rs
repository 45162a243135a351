//! Renders `report.html`.

use askama::Template;
use itertools::Itertools;
use strum::VariantArray;

use super::chart::{Bar, Bars, Columns, Segment};
use super::timeline;
use super::values::{format_minute, format_number, format_percent};
use crate::model::finding::{DriftKind, Outcome};
use crate::report::analysis::aggregate::{FindingAggregate, KindCounts};
use crate::report::format::summary;
use crate::report::model::{Cause, Pattern, Report, Status};
use crate::report::units::{format_count, format_duration};
use crate::util::text::capitalize;

const MAX_BARS: usize = 8;

#[derive(Template)]
#[template(path = "run.html", config = "src/report/format/html/askama.toml")]
struct Page<'a> {
    report: &'a Report,
    timeline: Option<Columns>,
    charts: [Bars; 3],
    /// JSON, already safe inside a `<script>`.
    rows: Vec<&'a str>,
}

pub fn render(report: &Report, aggregate: &FindingAggregate) -> askama::Result<String> {
    let charts =
        [build_kind_chart(report), build_field_chart(aggregate), build_location_chart(report, aggregate)];
    Page {
        report,
        timeline: timeline::build_chart(report, &aggregate.timeline),
        charts,
        rows: aggregate.rows.select_rows(),
    }
    .render()
}

impl Page<'_> {
    /// Returns the advice that is shown if the report has no next command.
    fn describe_next_step(&self) -> &'static str {
        match self.report.status {
            Status::InSync if self.report.absent > 0 || self.report.listed == Some(0) => {
                "Check that the list has the intended ids, in the same format as the index's `_id`."
            }
            Status::InSync => "Nothing to do.",
            Status::Repaired => "Nothing is left to repair. Fix the causes below, or the drift may recur.",
            Status::Incomplete => "Fix the cause of the error, then run the same command again.",
            Status::Drift if !self.report.refusals.is_empty() => {
                "Fix the cause of the refusal, then run again."
            }
            Status::Drift => {
                "The job cannot repair these findings with its current settings. See the causes below, and run \
                 `trueup check`."
            }
        }
    }

    /// Returns the label, value and note of each headline figure.
    fn list_figures(&self) -> Vec<(&'static str, String, String)> {
        let report = self.report;
        let format_total = |total: Option<u64>| total.map_or("unknown".to_owned(), format_number);
        let scope = if report.partition.is_some() && report.listed.is_none() {
            "this partition"
        } else {
            "the whole index"
        };
        let format_ratio = |number| {
            let total = report.get_document_total();
            total.map(|total| format!("{} of {scope}", format_percent(number, total))).unwrap_or_default()
        };
        let difference = match report.source_count.zip(report.index_count) {
            Some((source, index)) if index < source => format!("{} fewer", format_number(source - index)),
            Some((source, index)) if index > source => format!("{} more", format_number(index - source)),
            Some(_) => "same as the source".to_owned(),
            None => String::new(),
        };
        let (source_label, index_label) = match report.listed {
            Some(_) => ("Listed ids in the source", "Listed ids in the index"),
            None => ("In the source", "In the index"),
        };
        let mut figures = vec![
            (source_label, format_total(report.source_count), String::new()),
            (index_label, format_total(report.index_count), difference),
            ("Content compared", format_number(report.hashed), format_ratio(report.hashed)),
        ];
        figures.extend((report.trusted > 0).then(|| {
            ("Unchanged in the ledger", format_number(report.trusted), format_ratio(report.trusted))
        }));
        match report.count_implied_drift() {
            0 => figures.push((
                "Findings",
                format_number(report.count_findings()),
                format_ratio(report.count_findings()),
            )),
            implied => {
                let total = report.count_findings().saturating_add(implied);
                figures.push(("Estimated drift", format_number(total), format_ratio(total)));
                figures.push(("Findings", format_number(report.count_findings()), "listed by id".to_owned()));
            }
        }
        figures.extend(report.lag.map(|lag| {
            (
                "Median lag",
                format_duration(lag.median_seconds),
                format!("maximum {}", format_duration(lag.max_seconds)),
            )
        }));
        figures
    }

    /// Returns the run's metadata, and the summary lines that the top of the page does not show.
    fn list_details(&self) -> Vec<summary::Line> {
        let report = self.report;
        let phases = report.timings.iter().filter(|(_, seconds)| **seconds >= 0.05);
        let mut details = vec![
            ("run", report.run_id.clone()),
            ("job hash", report.job_hash.clone().unwrap_or_default()),
            ("indices", report.indices.join(", ")),
            (
                "time",
                phases.map(|(phase, seconds)| format!("{phase} {}", format_duration(*seconds))).join(", "),
            ),
            ("source", summary::describe_source(report).unwrap_or_default()),
        ];
        details.retain(|(_, text)| !text.is_empty());
        [details, summary::list_count_lines(report), summary::list_stats_lines(report)].concat()
    }

    fn list_kinds(&self) -> Vec<DriftKind> {
        DriftKind::VARIANTS.iter().copied().filter(|&kind| self.report.get_kind_count(kind) > 0).collect()
    }

    fn list_outcomes(&self) -> Vec<Outcome> {
        Outcome::VARIANTS
            .iter()
            .copied()
            .filter(|&outcome| self.report.get_outcome_count(outcome) > 0)
            .collect()
    }
}

fn join_kinds(cause: &Cause) -> String {
    cause.kinds.iter().join(" ")
}

fn build_kind_chart(report: &Report) -> Bars {
    let bar = |(&kind, &count): (&DriftKind, &u64)| Bar {
        label: kind.to_string(),
        note: match kind {
            DriftKind::Unreadable => "cannot be parsed or transformed",
            DriftKind::Orphaned => "only in the index",
            DriftKind::Missing => "only in the source",
            DriftKind::Misplaced => "wrong routing, or a second copy",
            DriftKind::Ahead => "version higher than in the source",
            DriftKind::Stale => "stamp and content differ",
            DriftKind::Mismatched => "only the content differs",
        },
        counts: KindCounts::new(kind, count),
        kinds: kind.to_string(),
        ..Bar::default()
    };
    let mut bars = Vec::from_iter(report.drift.iter().filter(|(_, count)| **count > 0).map(bar));
    bars.sort_by_key(|bar| std::cmp::Reverse(bar.counts.total()));
    Bars { title: "By kind", bars, footnote: String::new() }
}

fn build_field_chart(aggregate: &FindingAggregate) -> Bars {
    let ranked = aggregate.fields.rank_keys(DriftKind::VARIANTS);
    let footnote = match ranked.len().saturating_sub(MAX_BARS) {
        _ if ranked.is_empty() => "No finding has differing fields.".to_owned(),
        _ if aggregate.fields.has_evicted => {
            "Thousands of fields differ, so these counts are lower bounds.".to_owned()
        }
        0 => String::new(),
        more => format!("Not shown: {}.", format_count(more as u64, "more field")),
    };
    let bar = |(field, counts): (&str, KindCounts)| Bar {
        label: field.to_owned(),
        search: field.to_owned(),
        counts,
        ..Bar::default()
    };
    Bars { title: "By field", bars: ranked.into_iter().take(MAX_BARS).map(bar).collect(), footnote }
}

fn build_location_chart(report: &Report, aggregate: &FindingAggregate) -> Bars {
    let locations = aggregate.rank_locations(&report.indices);
    let rest = locations.get(MAX_BARS..).filter(|rest| !rest.is_empty()).map(|rest| {
        let finding_count = rest.iter().map(|(_, counts)| counts.total()).sum();
        format!(
            "Not shown: {} in {}.",
            format_count(finding_count, "finding"),
            format_count(rest.len() as u64, "more location")
        )
    });
    let bar = |((index, shard), counts): ((&str, Option<u32>), KindCounts)| {
        let shard = shard.map(|shard| format!("shard {shard}"));
        let label = match (index, &shard) {
            ("", _) => {
                return Bar {
                    label: "not in any index".to_owned(),
                    kinds: DriftKind::Missing.to_string(),
                    counts,
                    ..Bar::default()
                };
            }
            (_, Some(shard)) => format!("{index}, {shard}"),
            (_, None) => index.to_owned(),
        };
        // The row of a missing document has no index name.
        let search = shard.filter(|_| report.indices.len() == 1).unwrap_or_else(|| label.clone());
        Bar { label, search, counts, ..Bar::default() }
    };
    Bars {
        title: "By index and shard",
        bars: locations.into_iter().take(MAX_BARS).map(bar).collect(),
        footnote: rest.unwrap_or_default(),
    }
}
