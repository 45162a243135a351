//! Lists the fields of a source document and a copy side by side.

use std::collections::{BTreeMap, HashSet};

use serde::Serialize;
use serde_json::value::RawValue;

use crate::document::canonical::is_volatile;
use crate::document::diff::list_differences;
use crate::document::edit::merge_ignored_fields;
use crate::document::json::{JsonKind, Node, Parser};
use crate::document::paths::{PathRules, Rule};
use crate::reconcile::compare::digest::Content;
use crate::reconcile::compare::documents::HashedCopy;
use crate::reconcile::compare::lookup_result::LookupResult;

#[derive(Debug, Serialize)]
pub struct FieldComparison {
    pub path: String,
    pub state: FieldState,
    /// The original JSON text. The key is omitted for an absent field, because `null` is a value.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub index: Option<Box<RawValue>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FieldState {
    Same,
    Differs,
    Ignored,
    Volatile,
    Opaque,
}

pub fn compare_fields(
    lookup: &LookupResult,
    hashed_copy: Option<&HashedCopy>,
    paths: &PathRules,
) -> Vec<FieldComparison> {
    let (mut source_parser, mut index_parser) = (Parser::default(), Parser::default());
    let hashed_copy = hashed_copy.filter(|hashed_copy| hashed_copy.digest.content != Content::Unreadable);
    let source = source_parser.parse(lookup.get_expected_document().map_or(b"{}", |expected| &expected.body));
    let index = index_parser.parse(hashed_copy.map_or(b"{}", |hashed_copy| &hashed_copy.copy.body));
    let (Ok(source), Ok(index)) = (source, index) else { return Vec::new() };
    let differing = list_differences(source, index, paths).into_iter().map(|difference| difference.path);
    list_rows([Some(source), Some(index)], paths, "", &differing.collect(), false)
}

/// Returns one row for each field. `differing` comes from the comparison, so the two cannot disagree.
fn list_rows(
    objects: [Option<Node<'_>>; 2],
    paths: &PathRules,
    prefix: &str,
    differing: &HashSet<String>,
    is_within_difference: bool,
) -> Vec<FieldComparison> {
    let (mut members, mut rows) = (BTreeMap::<_, [Option<Node<'_>>; 2]>::new(), Vec::new());
    for (side, object) in objects.into_iter().enumerate() {
        for (key, value) in object.into_iter().flat_map(Node::members) {
            members.entry(key.bytes()).or_default()[side] = Some(value);
        }
    }
    for (key, sides) in members {
        let (path, paths) = (format!("{prefix}{}", String::from_utf8_lossy(&key)), paths.get_child(&key));
        let differs = is_within_difference || differing.contains(&path);
        let has_members = |node: &Node<'_>| node.kind() == JsonKind::Object && node.members().count() > 0;
        let state = match differs {
            _ if paths.has_rule(Rule::Opaque) => FieldState::Opaque,
            _ if paths.has_rule(Rule::Ignored) => FieldState::Ignored,
            _ if sides.iter().flatten().all(|value| is_volatile(*value, paths)) => FieldState::Volatile,
            _ if sides.iter().flatten().all(has_members) => {
                rows.extend(list_rows(sides, paths, &(path + "."), differing, differs));
                continue;
            }
            true => FieldState::Differs,
            false => FieldState::Same,
        };
        let [source, index] = sides.map(|side| to_compact_json(side?));
        rows.push(FieldComparison { path, state, source, index });
    }
    rows
}

fn to_compact_json(value: Node<'_>) -> Option<Box<RawValue>> {
    let text = merge_ignored_fields(value, None, &PathRules::default()).ok()?;
    RawValue::from_string(String::from_utf8_lossy(&text).into_owned()).ok()
}
