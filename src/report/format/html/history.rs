//! Renders `history.html`.

use askama::Template;
use itertools::Itertools;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::chart::{Column, Columns, Segment, Tick, Unit};
use super::values::{format_minute, format_number};
use crate::report::analysis::history::{History, StoredRun};
use crate::report::format::summary;
use crate::report::model::{Report, Status};
use crate::report::units::format_duration;
use crate::util::text::capitalize;

const MAX_TICKS: usize = 6;

#[derive(Template)]
#[template(path = "history.html", config = "src/report/format/html/askama.toml")]
struct Page<'a> {
    title: String,
    jobs: Vec<JobSection<'a>>,
    has_links: bool,
}

struct JobSection<'a> {
    history: &'a History,
    last: &'a Report,
}

/// Set `has_links` if the page is written to the directory that was read, so that relative links work.
pub fn render(histories: &[History], has_links: bool) -> askama::Result<String> {
    let title = histories.iter().map(|history| &history.name).join(", ");
    let jobs = histories
        .iter()
        .filter_map(|history| Some(JobSection { history, last: &history.runs.last()?.report }));
    Page { title, jobs: jobs.collect(), has_links }.render()
}

impl JobSection<'_> {
    fn get_status(&self) -> Status {
        self.history.get_last_whole_run().map_or(Status::Incomplete, |run| run.report.status)
    }

    fn format_headline(&self) -> String {
        let label = if self.last.is_full_scope() { "Last run" } else { "Last whole run" };
        match self.history.get_last_whole_run() {
            Some(run) => format!("{label}: {}", summary::describe_stored_run(run)),
            None => "No run has compared the whole alias".to_owned(),
        }
    }

    fn format_link(&self, run: &StoredRun) -> String {
        const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-');
        let segments = self.history.directory.iter().chain([&run.output_directory]);
        String::from_iter(segments.map(|name| format!("{}/", utf8_percent_encode(name, ESCAPED))))
            + "report.html"
    }

    fn list_figures(&self) -> Vec<(&'static str, String, String)> {
        let (runs, recurrence) = (self.history.list_full_scope_runs(), &self.history.recurrence);
        let count_runs =
            |status| format_number(runs.iter().filter(|run| run.status == status).count() as u64);
        vec![
            ("In sync", count_runs(Status::InSync), "runs".to_owned()),
            ("Repaired", count_runs(Status::Repaired), "runs".to_owned()),
            ("Drift", count_runs(Status::Drift), "runs".to_owned()),
            ("Incomplete", count_runs(Status::Incomplete), "runs".to_owned()),
            ("Partial", format_number((self.history.runs.len() - runs.len()) as u64), "runs".to_owned()),
            ("Recurred", format_number(recurrence.recurred_count), "ids".to_owned()),
            ("Never repaired", format_number(recurrence.never_repaired_count), "ids".to_owned()),
        ]
    }

    fn build_charts(&self) -> [Columns; 3] {
        let mut drift = self.build_chart("Findings", Unit::Documents, |report| {
            let kinds = report
                .drift
                .iter()
                .map(|(kind, number)| (kind.to_string(), *number as f64, format_number(number)));
            let (class, number) = (
                if report.counts_differ { "count_difference" } else { "estimated" },
                report.count_implied_drift(),
            );
            kinds.chain([(class.to_owned(), number as f64, format_number(number))]).collect()
        });
        drift.footnote = "Each column is a run over the whole alias. Shaded runs were incomplete.".to_owned();
        let lag =
            self.build_chart("Age of the changes that the index had not received", Unit::Seconds, |report| {
                let lag = report.lag.unwrap_or_default();
                vec![
                    ("median".to_owned(), lag.median_seconds, format_duration(lag.median_seconds)),
                    (
                        "maximum".to_owned(),
                        lag.max_seconds - lag.median_seconds,
                        format_duration(lag.max_seconds),
                    ),
                ]
            });
        let duration = self.build_chart("Duration", Unit::Seconds, |report| {
            vec![("duration".to_owned(), report.seconds, format_duration(report.seconds))]
        });
        [drift, lag, duration]
    }

    /// `list_segments` returns the CSS class, size and tooltip text of each segment of a run. Partial runs are
    /// omitted, because their counts are not comparable.
    fn build_chart(
        &self,
        title: &'static str,
        unit: Unit,
        list_segments: impl Fn(&Report) -> Vec<(String, f64, String)>,
    ) -> Columns {
        let runs = self.history.list_full_scope_runs();
        let column = |report: &&Report| {
            let mut segments = list_segments(report);
            segments.retain(|(_, size, _)| *size > 0.0);
            let figures =
                String::from_iter(segments.iter().map(|(class, _, figure)| format!("\n{class}: {figure}")));
            Column {
                tooltip: format!(
                    "{}\n{}{figures}",
                    format_minute(report.started_at),
                    summary::describe_verdict(report)
                ),
                segments: segments.into_iter().map(|(class, size, _)| Segment { class, size }).collect(),
                is_marked: report.status == Status::Incomplete,
            }
        };
        let span = runs
            .first()
            .zip(runs.last())
            .and_then(|(first, last)| Some(last.started_at?.duration_since(first.started_at?)));
        let pattern = if span.is_some_and(|span| span.as_secs() < 2 * 86_400) { "%H:%M" } else { "%b %-d" };
        let stride = runs.len().div_ceil(MAX_TICKS).max(1);
        let ticks =
            runs.iter().enumerate().skip(stride / 2).step_by(stride).filter_map(|(position, report)| {
                let percent = 100.0 * (position as f64 + 0.5) / runs.len() as f64;
                Some(Tick { percent, label: report.started_at?.format(pattern)? }).filter(|_| percent < 97.0)
            });
        Columns::new(title, unit, runs.iter().map(column).collect(), ticks.collect())
    }
}
