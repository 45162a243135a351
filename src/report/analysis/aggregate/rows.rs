//! The findings in the page's table, as JSON that is safe inside a `<script>` element.

use std::collections::BTreeMap;

use serde_json::json;

use crate::model::finding::{DriftKind, Finding, Outcome};
use crate::model::stamp::Stamp;
use crate::util::text::truncate_chars;

/// The limit for each combination of kind and outcome, so that a rare one is shown even if it arrives last.
const MAX_GROUP_BYTES: usize = 1 << 20;
const MAX_TABLE_BYTES: usize = 3 << 20;
const MAX_FIELDS: usize = 20;
/// Above the index's limit of 512 bytes for an id.
const MAX_CELL_CHARS: usize = 600;

#[derive(Default)]
pub struct TableRows(BTreeMap<(DriftKind, Outcome), Group>);

#[derive(Default)]
struct Group {
    rows: Vec<String>,
    bytes: usize,
}

impl TableRows {
    pub fn add(&mut self, finding: &Finding) {
        let group = self.0.entry((finding.kind, finding.outcome)).or_default();
        if group.bytes < MAX_GROUP_BYTES {
            let row = format_row(finding);
            group.bytes += row.len();
            group.rows.push(row);
        }
    }

    /// Selects rows from the groups round-robin, up to [`MAX_TABLE_BYTES`].
    pub fn select_rows(&self) -> Vec<&str> {
        let longest = self.0.values().map(|group| group.rows.len()).max().unwrap_or(0);
        let interleaved = (0..longest)
            .flat_map(|position| self.0.values().filter_map(move |group| group.rows.get(position)));
        let mut bytes = 0;
        let fits = |row: &&String| {
            bytes += row.len();
            bytes <= MAX_TABLE_BYTES
        };
        interleaved.take_while(fits).map(String::as_str).collect()
    }
}

/// The cells are in the order that `table.js` expects. A version is a string, because JavaScript would round it.
fn format_row(finding: &Finding) -> String {
    let format_cell = |text: &str| truncate_chars(text, MAX_CELL_CHARS).into_owned();
    let [source_stamp, index_stamp] = format_stamps(finding.source_stamp, finding.index_stamp);
    let fields = finding.fields.iter().take(MAX_FIELDS).map(|field| {
        match finding.values.as_ref().and_then(|values| values.get(field)) {
            Some(values) => {
                json!([
                    format_cell(field),
                    values.source.as_deref().map(format_cell),
                    values.index.as_deref().map(format_cell)
                ])
            }
            None => json!([format_cell(field)]),
        }
    });
    let row = json!([
        format_cell(&finding.id),
        finding.kind,
        finding.outcome,
        finding.index.as_deref().map(format_cell),
        finding.shard,
        finding.routing.as_deref().map(format_cell),
        finding.changed_at,
        source_stamp,
        index_stamp,
        Vec::from_iter(fields),
        finding.fields.len().saturating_sub(MAX_FIELDS),
        finding.detail.as_deref().map(format_cell),
    ]);
    // Only `<` can close the element or start a comment in it.
    row.to_string().replace('<', "\\u003c")
}

/// Returns the first stamp component that both sides have and that differs, so a version is never paired with a time.
fn format_stamps(source: Option<Stamp>, index: Option<Stamp>) -> [Option<String>; 2] {
    let stamps = [source, index].map(Option::unwrap_or_default);
    let versions = stamps.map(|stamp| stamp.version.map(|version| version.to_string()));
    let times = stamps.map(|stamp| stamp.updated_at.map(|time| time.to_string()));
    let differs =
        |[source, index]: &[Option<String>; 2]| source.is_some() && index.is_some() && source != index;
    [versions, times].into_iter().find(differs).unwrap_or_default()
}
