//! The output of `history`: the trend of each job.

use indicatif::HumanCount;
use itertools::Itertools;

use super::layout::{escape_control_characters, escape_line, format_row};
use crate::commands::history::HistoryResult;
use crate::report::analysis::history::{History, StoredRun};
use crate::report::format::summary::describe_stored_run;
use crate::report::units::{format_count, format_duration};
use crate::report::{Report, Status};

// These limits apply only to the terminal. The history page shows more.
const MAX_SPARKLINE_RUNS: usize = 60;
const MAX_RECURRING_IDS: usize = 10;

pub fn render_history(HistoryResult { histories, page_location }: &HistoryResult) -> String {
    let page = match page_location {
        Ok(location) => location.to_string(),
        Err(error) => format!(
            "not written: {}. Choose a directory with --out.",
            error.to_string().trim_end_matches('.')
        ),
    };
    histories.iter().map(render_job_history).join("\n") + &format_row("page", &page)
}

fn render_job_history(history: &History) -> String {
    let run_count = format_count(history.runs.len() as u64, "run");
    let mut text = format!("{}: {run_count}", escape_control_characters(&history.name));
    match history.runs.iter().filter(|run| run.partial).count() {
        0 => text.push('\n'),
        count => text += &format!(", {count} of them partial\n"),
    }
    let reports = history.list_full_scope_runs();
    let reports = &reports[reports.len().saturating_sub(MAX_SPARKLINE_RUNS)..];
    let describe_run = |run: &StoredRun| format!("{}: {}", run.output_directory, describe_stored_run(run));
    let count_drift = |report: &Report| report.count_findings() as f64 + report.count_implied_drift() as f64;
    let recurrence = &history.recurrence;
    let (recurred, never_repaired) =
        (HumanCount(recurrence.recurred_count), HumanCount(recurrence.never_repaired_count));
    let last_run =
        history.get_last_whole_run().map_or("no run has compared the whole alias".to_owned(), describe_run);
    let rows = [
        ("last run", Some(last_run)),
        ("since then", history.runs.last().filter(|run| run.partial).map(describe_run)),
        ("drift", format_trend(reports, count_drift, |count| HumanCount(count as u64).to_string())),
        ("lag", format_trend(reports, |report| report.lag.unwrap_or_default().max_seconds, format_duration)),
        ("duration", format_trend(reports, |report| report.seconds, format_duration)),
        ("ids", Some(format!("{recurred} recurred after a repair, {never_repaired} never repaired"))),
    ];
    text.extend(rows.into_iter().filter_map(|(label, line)| Some(format_row(label, &line?))));
    for id in recurrence.recurring.iter().take(MAX_RECURRING_IDS) {
        let status = match id.returns {
            0 => "never repaired".to_owned(),
            1 => "recurred once".to_owned(),
            count => format!("recurred {count} times"),
        };
        let line = format!("{}: {status}; found by {} runs, last as {}", id.id, id.runs, id.kind);
        text += &format_row("", &escape_line(&line));
    }
    text.extend(history.errors.iter().map(|error| format_row("skipped", error)));
    text
}

/// Returns a sparkline with the last and the peak value, or `None` if no run has a verdict.
/// In the sparkline, `×` is a run without a verdict, and `·` is zero.
fn format_trend(
    reports: &[&Report],
    get_value: fn(&Report) -> f64,
    format_value: fn(f64) -> String,
) -> Option<String> {
    const LEVELS: [char; 9] = ['·', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let values = Vec::from_iter(
        reports.iter().map(|report| (report.status != Status::Incomplete).then(|| get_value(report))),
    );
    let last = *values.iter().flatten().next_back()?;
    let peak = values.iter().flatten().copied().fold(0.0, f64::max);
    let to_level = |value: f64| LEVELS[((value / peak * 8.0).ceil() as usize).min(8)];
    let sparkline = String::from_iter(values.iter().map(|value| value.map_or('×', to_level)));
    Some(format!("{sparkline}  last {}, peak {}", format_value(last), format_value(peak)))
}
