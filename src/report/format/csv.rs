//! Formats findings as CSV rows that a spreadsheet displays unchanged.

use crate::model::finding::Finding;
use crate::model::stamp::Stamp;

pub const HEADER: [&str; 14] = [
    "id",
    "kind",
    "outcome",
    "index",
    "routing",
    "source_version",
    "source_updated_at",
    "index_version",
    "index_updated_at",
    "fields",
    "detail",
    "shard",
    "changed_at",
    "values",
];

pub fn format_row(finding: &Finding) -> [String; 14] {
    let version = |stamp: Option<Stamp>| Some(stamp?.version?.to_string());
    let updated_at = |stamp: Option<Stamp>| Some(stamp?.updated_at?.to_string());
    [
        Some(finding.id.clone()),
        Some(finding.kind.to_string()),
        Some(finding.outcome.to_string()),
        finding.index.clone(),
        finding.routing.clone(),
        version(finding.source_stamp),
        updated_at(finding.source_stamp),
        version(finding.index_stamp),
        updated_at(finding.index_stamp),
        Some(finding.fields.join(" ")),
        finding.detail.clone(),
        finding.shard.map(|shard| shard.to_string()),
        finding.changed_at.map(|time| time.to_string()),
        finding.values.as_ref().and_then(|values| serde_json::to_string(values).ok()),
    ]
    .map(|cell| escape_cell(cell.unwrap_or_default()))
}

/// Prefixes an apostrophe to a cell that a spreadsheet would evaluate as a formula or reformat as a number.
/// A cell that starts with an apostrophe gets another, so removing one always restores the value.
fn escape_cell(cell: String) -> String {
    let start = cell.trim_start();
    let is_formula = start.starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠', '\''])
        || cell.starts_with(['\t', '\r', '\n']);
    let is_number =
        start.starts_with(|c: char| c.is_ascii_digit() || c == '.') && cell.trim().parse::<f64>().is_ok();
    // A spreadsheet keeps 15 digits, and shows more than 11 with an exponent.
    let is_preserved = cell.len() <= 11 && cell.parse::<u64>().is_ok_and(|number| number.to_string() == cell);
    if is_formula || is_number && !is_preserved { format!("'{cell}") } else { cell }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_formulas_and_numbers_that_would_be_reformatted() {
        for cell in ["=1+1", " @SUM(A1)", "-2", "+x", "\tx", "'a", "9007199254740993", "007", "1e5", "1.10"] {
            assert_eq!(escape_cell(cell.to_owned()), format!("'{cell}"));
        }
        for cell in ["", "42", "product::1", "a=b", "nan", "2024-03-01T10:00:00.000Z"] {
            assert_eq!(escape_cell(cell.to_owned()), cell);
        }
    }
}
