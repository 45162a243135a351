//! The summary of a report.

use console::Style;

use super::layout::{escape_control_characters, format_row};
use crate::report::format::summary::{describe_run, describe_verdict, list_lines};
use crate::report::{Report, Status};
use crate::storage::Location;

pub fn render_summary(report: &Report, location: &Location) -> String {
    let style = match report.status {
        Status::InSync | Status::Repaired => Style::new().green(),
        Status::Drift => Style::new().yellow(),
        Status::Incomplete => Style::new().red(),
    };
    let verdict = style.bold().apply_to(describe_verdict(report));
    let mut text =
        format!("{}: {verdict} ({})\n", escape_control_characters(&report.name), describe_run(report));
    let rows = list_lines(report).into_iter().chain([("report", location.to_string())]);
    text.extend(rows.map(|(label, line)| format_row(label, &line)));
    text
}
