//! The output of `explain`: the source document and its indexed copy, side by side.

use std::borrow::Cow;
use std::sync::LazyLock;

use console::{Alignment, Style, measure_text_width, pad_str, style, truncate_str};
use itertools::Itertools;
use regex::{Captures, Regex};
use serde::Serialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::layout::{escape_line, format_next_command, format_wrapped_row, get_terminal_width};
use crate::commands::explain::{
    ExplainVerdict, Explanation, FieldComparison, FieldState, IndexSide, RepairAction,
};
use crate::commands::next_command::{Action, NextCommand};
use crate::job::JobFile;
use crate::model::stamp::Stamp;
use crate::util::text::format_name_list;
use crate::util::time::Clock;

/// A table with more fields than this shows only those that differ, except with `--all`.
const MAX_ROWS: usize = 40;
const MAX_PATH_WIDTH: usize = 36;

#[derive(Serialize)]
pub struct ExplainOutput<'a> {
    name: &'a str,
    #[serde(flatten)]
    explanation: Explanation,
    /// The source changed less than `compare.settle` ago, so a run would recheck the document before reporting it.
    may_settle: bool,
    next_command: Option<NextCommand>,
}

impl<'a> ExplainOutput<'a> {
    pub fn new(file: &'a JobFile, explanation: Explanation) -> Self {
        let Explanation { id, verdict, source, repair, .. } = &explanation;
        let changed_at = source.as_ref().and_then(|source| source.changed_at);
        let is_recent = changed_at
            .is_some_and(|time| Clock::system().now().duration_since(time) < file.job.compare.settle);
        let would_write = repair.iter().any(|action| !matches!(action, RepairAction::Leave { .. }));
        // An id list has one id per line, so it cannot contain an id with a control character.
        let next_command = (would_write && !id.contains(char::is_control))
            .then(|| NextCommand::new(file.path(), Action::RepairDocument(id.clone())));
        let may_settle = *verdict == ExplainVerdict::Drift && is_recent;
        Self { name: &file.job.name, explanation, may_settle, next_command }
    }

    pub fn get_exit_code(&self) -> u8 {
        (self.explanation.verdict == ExplainVerdict::Drift).into()
    }

    pub fn render_text(&self, shows_all: bool) -> String {
        let sections =
            [self.render_header(), render_table(&self.explanation.fields, shows_all), self.render_footer()];
        sections.into_iter().filter(|section| !section.is_empty()).join("\n")
    }

    fn render_header(&self) -> String {
        let Explanation { id, verdict, kind, meaning, source, copies, .. } = &self.explanation;
        let status = match (kind, verdict) {
            _ if source.is_none() && copies.is_empty() => style("absent".to_owned()).yellow(),
            (Some(kind), _) => style(kind.to_string()).yellow(),
            (_, ExplainVerdict::InSync) => style("in sync".to_owned()).green(),
            _ => style("not drift".to_owned()).green(),
        };
        let mut text =
            format!("{}: {} is {}: {}\n", self.name, escape_line(id), status.bold(), escape_line(meaning));
        let source_line = source.as_ref().map(|source| {
            let stamp = Stamp { updated_at: source.stamp.updated_at.or(source.changed_at), ..source.stamp };
            let metadata = list_metadata(stamp, source.routing.as_deref());
            if metadata.is_empty() { "present".to_owned() } else { metadata.join(", ") }
        });
        text += &format_wrapped_row("source", source_line.as_deref().unwrap_or("absent"));
        text.extend(copies.iter().map(|copy| format_wrapped_row("index", &describe_copy(copy))));
        text.extend(copies.is_empty().then(|| format_wrapped_row("index", "absent")));
        text
    }

    fn render_footer(&self) -> String {
        let Explanation { source, fields, repair, .. } = &self.explanation;
        let omitted_paths = source.as_ref().map_or(&[][..], |source| &source.not_indexed);
        let excluded_paths = Vec::from_iter(fields.iter().filter(is_excluded).map(|field| &field.path));
        let lag_note = "The source changed less than compare.settle ago, so the indexer may still catch up.";
        let notes = [
            (!omitted_paths.is_empty())
                .then(|| ("omitted", format!("{} (not in document.fields)", omitted_paths.join(", ")))),
            (!excluded_paths.is_empty())
                .then(|| ("excluded", format!("not compared: {}", format_name_list(excluded_paths)))),
            self.may_settle.then(|| ("lag", lag_note.to_owned())),
        ];
        let labels = ["repair"].into_iter().chain(std::iter::repeat("then"));
        let rows = notes.into_iter().flatten().chain(labels.zip(repair.iter().map(describe_action)));
        let rows = rows.map(|(label, text)| format_wrapped_row(label, &text));
        rows.chain(self.next_command.iter().map(format_next_command)).collect()
    }
}

fn list_metadata(stamp: Stamp, routing: Option<&str>) -> Vec<String> {
    Vec::from_iter(itertools::chain!(
        stamp.version.map(|version| format!("version {version}")),
        stamp.updated_at.map(|time| format!("updated {time}")),
        routing.map(|routing| format!("routing {routing}")),
    ))
}

fn describe_copy(copy: &IndexSide) -> String {
    let mut items = list_metadata(copy.stamp, copy.routing.as_deref());
    items.push(format!("in {}", copy.index));
    items.extend(copy.is_outside_filter.then(|| "outside the alias's filter".to_owned()));
    items.join(", ")
}

fn describe_action(action: &RepairAction) -> String {
    let (description, index, routing, condition) = match action {
        RepairAction::Write { index, routing, condition } => {
            ("write the source document to", index, routing, condition)
        }
        RepairAction::Delete { index, routing, condition } => {
            ("delete the copy in", index, routing, condition)
        }
        RepairAction::Leave { reason } => return format!("nothing: {reason}"),
    };
    let routing = routing.as_ref().map(|routing| format!(" with routing {routing}")).unwrap_or_default();
    format!("{description} {index}{routing}, {condition}")
}

fn is_excluded(field: &&FieldComparison) -> bool {
    !matches!(field.state, FieldState::Same | FieldState::Differs)
}

fn render_table(fields: &[FieldComparison], shows_all: bool) -> String {
    let shows_every_field = shows_all || fields.len() <= MAX_ROWS;
    let shown_fields =
        Vec::from_iter(fields.iter().filter(|field| shows_every_field || field.state == FieldState::Differs));
    let paths = Vec::from_iter(shown_fields.iter().map(|field| match serde_json::to_value(field.state) {
        Ok(Value::String(rule)) if is_excluded(field) => format!("{} ({rule})", escape_line(&field.path)),
        _ => escape_line(&field.path),
    }));
    let terminal_width = get_terminal_width();
    let path_width = measure_column("field", &paths).min(MAX_PATH_WIDTH);
    let max_value_width =
        if shows_all { usize::MAX } else { (terminal_width.saturating_sub(path_width + 8) / 2).max(20) };
    let values = Vec::from_iter(shown_fields.iter().map(|field| truncate_values(field, max_value_width)));
    let source_width =
        measure_column("source", values.iter().map(|[source, _]| source)).min(terminal_width / 2);
    let format_row = |symbol: char, cells: [&str; 3], styles: [&Style; 3]| {
        let pad_cell = |column: usize, width| {
            styles[column].apply_to(pad_str(cells[column], width, Alignment::Left, None))
        };
        let symbol = styles[0].apply_to(symbol);
        format!("  {symbol} {}  {}  {}\n", pad_cell(0, path_width), pad_cell(1, source_width), pad_cell(2, 0))
    };
    let (plain, dim, highlighted) = (Style::new(), Style::new().dim(), Style::new().yellow().bold());
    let (added, removed) = (Style::new().green(), Style::new().red());
    let mut text = String::from_iter(
        (!shown_fields.is_empty()).then(|| format_row(' ', ["field", "source", "index"], [&dim; 3])),
    );
    for ((field, path), [source, index]) in shown_fields.iter().zip(&paths).zip(&values) {
        // The symbol shows the change that a repair would make to the index.
        let (symbol, styles) = match (field.state, &field.source, &field.index) {
            (FieldState::Same, ..) => (' ', [&plain; 3]),
            (FieldState::Differs, Some(_), None) => ('+', [&highlighted, &added, &dim]),
            (FieldState::Differs, None, Some(_)) => ('-', [&highlighted, &dim, &removed]),
            (FieldState::Differs, ..) => ('~', [&highlighted, &added, &removed]),
            _ => (' ', [&dim; 3]),
        };
        text += &format_row(symbol, [path, source, index], styles);
    }
    if let hidden_count @ 1.. = fields.len() - shown_fields.len() {
        let note = format!("{hidden_count} fields that do not differ are hidden. Use --all to show them.");
        text += &format!("    {}\n", dim.apply_to(note));
    }
    text
}

fn measure_column<'a>(title: &str, cells: impl IntoIterator<Item = &'a String>) -> usize {
    cells.into_iter().map(|cell| measure_text_width(cell)).fold(title.len(), usize::max)
}

/// Removes unnecessary escapes from the strings in `json`, so that equal strings are displayed identically.
fn normalize_escapes(json: &str) -> Cow<'_, str> {
    static STRING: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#""(?:[^"\\]|\\.)*""#).expect("the pattern is valid"));
    STRING.replace_all(json, |string: &Captures<'_>| {
        serde_json::from_str::<Value>(&string[0])
            .map_or_else(|_| string[0].to_owned(), |text| text.to_string())
    })
}

/// Truncates the source value and the index value to `max_width` columns each, keeping their first difference visible.
fn truncate_values(field: &FieldComparison, max_width: usize) -> [String; 2] {
    let mut values = [&field.source, &field.index]
        .map(|value| escape_line(&normalize_escapes(value.as_deref().map_or("(absent)", RawValue::get))));
    if values.iter().all(|value| measure_text_width(value) <= max_width) {
        return values;
    }
    let common_chars = values[0].chars().zip(values[1].chars()).map_while(|(a, b)| (a == b).then_some(a));
    let common_prefix = String::from_iter(common_chars);
    if field.state == FieldState::Differs && measure_text_width(&common_prefix) > max_width / 2 {
        let skipped_count = common_prefix.chars().count().saturating_sub(max_width / 4);
        values = values.map(|value| format!("…{}", value.chars().skip(skipped_count).join("")));
    }
    values.map(|value| truncate_str(&value, max_width, "…").into_owned())
}
