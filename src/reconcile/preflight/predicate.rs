//! A condition on one column of a source record, such as an indexer could filter on.

use std::collections::BTreeMap;

use super::signature::get_id_prefix;
use crate::document::canonical::parse_instant;
use crate::document::effects::is_string;
use crate::document::json::{JsonKind, Node, Parser};

/// The id prefix counts as a column with this name, because an indexer may select rows by key.
const ID_PREFIX: &str = "$id";
/// Longer values are assumed not to occur in an indexer's filter.
const MAX_VALUE_BYTES: usize = 100;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ValueCondition {
    /// Null or absent.
    Null,
    NotNull,
    /// Equal to this JSON text.
    Equal(String),
}

/// A condition on one column, or on one nested field of the record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RowPredicate {
    pub path: String,
    pub value: ValueCondition,
}

/// The columns that are not null, each with its value if an indexer could filter on that.
pub struct Columns(pub(super) BTreeMap<String, Option<String>>);

impl Columns {
    pub fn read(id: &str, record: &[u8]) -> Self {
        let prefix = serde_json::Value::from(get_id_prefix(id)).to_string();
        let mut columns = Self([(ID_PREFIX.to_owned(), Some(prefix))].into());
        if let Some(record) = Parser::default().parse_traversable(record) {
            columns.add_members(record, "", true);
        }
        columns
    }

    fn add_members(&mut self, object: Node<'_>, prefix: &str, is_top_level: bool) {
        for (key, value) in object.members().filter(|(_, value)| value.kind() != JsonKind::Null) {
            let path = format!("{prefix}{}", key.to_string_lossy());
            // A text column may contain the document as JSON.
            let (text, mut parser) = (value.bytes(), Parser::default());
            let inner = (is_top_level && is_string(value) && text.starts_with(b"{"))
                .then(|| parser.parse_traversable(&text));
            self.add_members(inner.flatten().unwrap_or(value), &format!("{path}."), false);
            // Rows that were written together have the same time, but no indexer filters on one instant.
            let is_time = is_string(value) && text.contains(&b'-') && parse_instant(value).is_some();
            let is_comparable =
                value.raw().len() <= MAX_VALUE_BYTES && !is_time && value.members().next().is_none();
            self.0.insert(path, is_comparable.then(|| value.to_json()));
        }
    }

    pub fn matches(&self, predicate: &RowPredicate) -> bool {
        match (&predicate.value, self.0.get(&predicate.path)) {
            (ValueCondition::Null, column) => column.is_none(),
            (ValueCondition::NotNull, column) => column.is_some(),
            (ValueCondition::Equal(expected), column) => {
                column.is_some_and(|value| value.as_ref() == Some(expected))
            }
        }
    }
}

impl RowPredicate {
    /// Returns a clause that describes the matching rows, and a null-safe filter that excludes them.
    pub(super) fn describe(&self, shows_values: bool) -> (String, String) {
        let path = &self.path;
        let (condition, sql, jq): (&str, &str, &str) = match &self.value {
            ValueCondition::Equal(prefix) if path == ID_PREFIX => {
                let filter = "a filter on the id in [source] or on `$id` in document.transform";
                return (format!("whose id has the prefix {prefix}"), filter.to_owned());
            }
            ValueCondition::Null => ("null", "is not null", "!= null"),
            ValueCondition::NotNull => ("not null", "is null", "== null"),
            ValueCondition::Equal(json) if shows_values || matches!(json.as_str(), "true" | "false") => {
                let literal = json.replace('\'', "''").replace('"', "'");
                (json, &format!("is distinct from {literal}"), &format!("!= {json}"))
            }
            ValueCondition::Equal(_) => {
                ("VALUE (report.values = true shows it)", "is distinct from VALUE", "!= VALUE")
            }
        };
        let mut filter = format!(
            "`select(.{path} {jq})` at the start of document.transform (followed by `|` if it has other filters)"
        );
        if !path.contains('.') {
            filter = format!(
                "`where {path} {sql}` in source.query (a complete `select` statement, which replaces source.table), \
                 or with {filter}"
            );
        }
        (format!("whose `{path}` is {condition}"), filter)
    }
}
