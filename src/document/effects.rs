//! Computes how writing a document over an indexed copy changes each leaf field, including those inside arrays.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::canonical::{is_volatile, parse_instant};
use super::diff::are_equivalent;
use super::json::{JsonKind, Node};
use super::paths::{PathRules, Rule};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Change {
    Unchanged,
    Dropped,
    Added,
    /// Null is not a type here, so a change from or to null is `Changed`.
    Retyped,
    Changed,
}

pub struct FieldEffect<'a> {
    pub path: String,
    pub change: Change,
    pub is_volatile: bool,
    /// The values at the path. There are several if the path descends into an array.
    pub written: Vec<Node<'a>>,
    pub stored: Vec<Node<'a>>,
}

impl FieldEffect<'_> {
    /// Whether either side holds a string that is not a timestamp.
    pub fn has_text(&self) -> bool {
        let mut values = flatten_arrays(&self.stored).into_iter().chain(flatten_arrays(&self.written));
        values.any(|value| is_string(value) && parse_instant(value).is_none())
    }
}

/// Whether any of `values` is other than null, `""`, `{}`, or an array of those.
pub fn has_content(values: &[Node<'_>]) -> bool {
    flatten_arrays(values).into_iter().any(|value| match value.kind() {
        JsonKind::Null => false,
        JsonKind::Object => value.members().next().is_some(),
        _ => !is_string(value) || !value.bytes().is_empty(),
    })
}

/// Omits the fields in `ignore` and `opaque`, which a write preserves.
pub fn list_effects<'a>(
    written: Node<'a>,
    stored: Option<Node<'a>>,
    paths: &PathRules,
) -> Vec<FieldEffect<'a>> {
    let mut effects = Vec::new();
    add_members([&[written], stored.as_slice()], paths, "", false, &mut effects);
    effects
}

/// Returns every leaf of `document`, without applying any rule.
pub fn list_leaves(document: Node<'_>) -> Vec<(String, Vec<Node<'_>>)> {
    let effects = list_effects(document, None, &PathRules::default());
    effects.into_iter().map(|effect| (effect.path, effect.written)).collect()
}

pub fn is_string(value: Node<'_>) -> bool {
    matches!(value.kind(), JsonKind::Text | JsonKind::EscapedText)
}

/// The index treats an array as its elements, at any depth.
pub fn flatten_arrays<'a>(values: &[Node<'a>]) -> Vec<Node<'a>> {
    let flatten = |value: &Node<'a>| match value.kind() {
        JsonKind::Array => flatten_arrays(&Vec::from_iter(value.elements())),
        _ => vec![*value],
    };
    values.iter().flat_map(flatten).collect()
}

fn add_members<'a>(
    sides: [&[Node<'a>]; 2],
    paths: &PathRules,
    prefix: &str,
    is_in_volatile: bool,
    effects: &mut Vec<FieldEffect<'a>>,
) {
    let mut members = BTreeMap::<Cow<'_, [u8]>, [Vec<Node<'a>>; 2]>::new();
    for (side, objects) in sides.into_iter().enumerate() {
        for (key, value) in objects.iter().flat_map(|object| object.members()) {
            members.entry(key.bytes()).or_default()[side].push(value);
        }
    }
    for (key, [written, stored]) in members {
        let (path, paths) = (format!("{prefix}{}", String::from_utf8_lossy(&key)), paths.get_child(&key));
        if paths.has_rule(Rule::Ignored) {
            continue;
        }
        let is_volatile =
            is_in_volatile || written.iter().chain(&stored).all(|value| is_volatile(*value, paths));
        let flat = [flatten_arrays(&written), flatten_arrays(&stored)];
        let has_objects =
            flat.each_ref().map(|side| side.iter().any(|value| value.kind() == JsonKind::Object));
        let has_members = flat.iter().flatten().any(|value| value.members().next().is_some());
        let descends =
            has_members && (has_objects[0] || written.is_empty()) && (has_objects[1] || stored.is_empty());
        let is_retyped =
            have_different_types(&written, &stored, paths) || have_different_types(&flat[0], &flat[1], paths);
        if descends && !is_retyped {
            add_members([&flat[0], &flat[1]], paths, &format!("{path}."), is_volatile, effects);
        }
        let is_equal = || {
            written.len() == stored.len()
                && written.iter().zip(&stored).all(|(left, right)| are_equivalent(*left, *right, paths))
        };
        let change = match (written.is_empty(), stored.is_empty()) {
            (true, _) | (_, true) if descends => continue,
            (true, _) => Change::Dropped,
            (_, true) => Change::Added,
            _ if is_retyped => Change::Retyped,
            _ if descends || is_equal() => Change::Unchanged,
            _ => Change::Changed,
        };
        effects.push(FieldEffect { path, change, is_volatile, written, stored });
    }
}

fn have_different_types(left: &[Node<'_>], right: &[Node<'_>], paths: &PathRules) -> bool {
    let get_type_bit = |value: &Node<'_>| match value.kind() {
        JsonKind::Null => 0_u8,
        JsonKind::True | JsonKind::False => 1,
        // A write converts a time to the format of the indexed copies.
        JsonKind::Number if !paths.has_rule(Rule::Instant) => 2,
        JsonKind::Number | JsonKind::Text | JsonKind::EscapedText => 4,
        JsonKind::Array => 8,
        JsonKind::Object => 16,
    };
    let [left, right] = [left, right].map(|side| side.iter().map(get_type_bit).fold(0, |all, bit| all | bit));
    left != 0 && right != 0 && left & right == 0
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::document::json::Parser;

    fn list_changes(written: &str, stored: &str) -> Vec<(String, Change)> {
        let (mut left, mut right) = (Parser::default(), Parser::default());
        let (written, stored) =
            (left.parse(written.as_bytes()).unwrap(), right.parse(stored.as_bytes()).unwrap());
        let effects = list_effects(written, Some(stored), &PathRules::default()).into_iter();
        effects
            .filter(|effect| effect.change != Change::Unchanged)
            .map(|effect| (effect.path, effect.change))
            .collect()
    }

    #[test]
    fn each_change_has_the_path_of_its_leaf() {
        for (written, stored, path, change) in [
            (r#"{"lines":[{"sku":1}]}"#, r#"{"lines":[{"sku":1,"cost":2}]}"#, "lines.cost", Change::Dropped),
            (r#"{}"#, r#"{"a":{"b":1}}"#, "a.b", Change::Dropped),
            (r#"{"a":{"b":1}}"#, r#"{"a":{}}"#, "a.b", Change::Added),
            (r#"{"a":"1"}"#, r#"{"a":1}"#, "a", Change::Retyped),
            (r#"{"a":[1]}"#, r#"{"a":1}"#, "a", Change::Retyped),
            (r#"{"a":["1"]}"#, r#"{"a":[1]}"#, "a", Change::Retyped),
            (r#"{"a":null}"#, r#"{"a":{"b":1}}"#, "a", Change::Changed),
            (r#"{"a":[]}"#, r#"{"a":[{"b":1}]}"#, "a", Change::Changed),
        ] {
            assert_eq!(list_changes(written, stored), [(path.to_owned(), change)], "{written} over {stored}");
        }
    }
}
