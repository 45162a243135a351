//! Builds JSON text from slices of other JSON text. Values are copied verbatim, so numbers keep every digit.

use std::borrow::Cow;
use std::collections::HashMap;

use indexmap::IndexMap;
use smallvec::SmallVec;

use super::canonical::encode_canonical;
use super::json::{JsonKind, Node};
use super::paths::{PathRules, Rule};

/// Writes the selected fields of an object. Returns whether there were any.
pub fn select_fields(object: Node<'_>, paths: &PathRules, out: &mut Vec<u8>) -> bool {
    out.push(b'{');
    for (key, value) in object.members() {
        let paths = paths.get_child(&key.bytes());
        if paths.has_rule(Rule::Selected) {
            write_item(Some(key), out, |out| {
                out.extend_from_slice(value.raw());
                true
            });
        } else if paths.has_rule_below(Rule::Selected) {
            write_item(Some(key), out, |out| select_nested_fields(value, paths, out));
        }
    }
    close_container(b'}', out)
}

fn select_nested_fields(value: Node<'_>, paths: &PathRules, out: &mut Vec<u8>) -> bool {
    match value.kind() {
        JsonKind::Object => select_fields(value, paths, out),
        JsonKind::Array => {
            out.push(b'[');
            value
                .elements()
                .for_each(|element| write_item(None, out, |out| select_nested_fields(element, paths, out)));
            close_container(b']', out)
        }
        _ => false,
    }
}

/// Returns the paths of the fields that [`select_fields`] omits.
pub fn list_unselected_paths(object: Node<'_>, paths: &PathRules) -> Vec<String> {
    let mut unselected = Vec::new();
    for (key, value) in object.members() {
        let (name, paths) = (key.to_string_lossy(), paths.get_child(&key.bytes()));
        match (paths.has_rule(Rule::Selected), paths.has_rule_below(Rule::Selected)) {
            (true, _) => {}
            (_, true) => unselected
                .extend(list_unselected_paths(value, paths).iter().map(|rest| format!("{name}.{rest}"))),
            _ => unselected.push(name),
        }
    }
    unselected
}

/// The structure of the source document cannot hold an ignored field of the indexed copy.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WouldLoseIgnored;

/// Returns `source` on one line, with the ignored fields of the `copy` that it replaces.
pub fn merge_ignored_fields(
    source: Node<'_>,
    copy: Option<Node<'_>>,
    paths: &PathRules,
) -> Result<Vec<u8>, WouldLoseIgnored> {
    let mut out = Vec::with_capacity(source.raw().len());
    let paths = if copy.is_some() { paths } else { &PathRules::default() };
    merge_value(Some(source), copy, paths, &mut out)?;
    Ok(out)
}

fn merge_value<'a>(
    source: Option<Node<'a>>,
    indexed: Option<Node<'a>>,
    paths: &PathRules,
    out: &mut Vec<u8>,
) -> Result<(), WouldLoseIgnored> {
    if paths.has_rule(Rule::Ignored) {
        return merge_value(indexed, None, &PathRules::default(), out);
    }
    let indexed = indexed.filter(|indexed| contains_ignored_field(*indexed, paths));
    let mut result = Ok(());
    let mut child = |key, source, indexed, paths, out: &mut Vec<u8>| {
        write_item(key, out, |out| {
            result = result.and(merge_value(source, indexed, paths, out));
            true
        });
    };
    match (source.map(Node::kind), indexed.map(Node::kind)) {
        // Fast path: most objects need no map, whose construction dominates the cost of planning a write.
        (Some(JsonKind::Object), None) if source.is_some_and(has_few_distinct_keys) => {
            out.push(b'{');
            for (key, value) in source.into_iter().flat_map(Node::members) {
                let paths = paths.get_child(&key.bytes());
                if !paths.has_rule(Rule::Ignored) {
                    child(Some(key), Some(value), None, paths, out);
                }
            }
            close_container(b'}', out);
        }
        (Some(JsonKind::Object), None) | (Some(JsonKind::Object) | None, Some(JsonKind::Object)) => {
            // The source may have a duplicate key, which the index would reject.
            let mut members = IndexMap::<Cow<'_, [u8]>, (Node<'_>, [Option<Node<'_>>; 2])>::new();
            for (side, object) in [source, indexed].into_iter().enumerate() {
                for (key, value) in object.into_iter().flat_map(Node::members) {
                    members.entry(key.bytes()).or_insert((key, [None, None])).1[side] = Some(value);
                }
            }
            out.push(b'{');
            for (name, (key, [source, indexed])) in members {
                let paths = paths.get_child(&name);
                let is_written = source.is_some() && !paths.has_rule(Rule::Ignored);
                if is_written || indexed.is_some_and(|indexed| contains_ignored_field(indexed, paths)) {
                    child(Some(key), source, indexed, paths, out);
                }
            }
            close_container(b'}', out);
        }
        (Some(JsonKind::Array), None | Some(JsonKind::Array)) => {
            // Positions can shift, so an element takes the ignored fields of an otherwise equal indexed element.
            let mut equal_elements = HashMap::<_, Vec<_>>::new();
            for element in indexed.into_iter().flat_map(Node::elements) {
                equal_elements.entry(encode_canonical(element, paths)).or_default().push(element);
            }
            equal_elements.values_mut().for_each(|elements| elements.reverse());
            out.push(b'[');
            for element in source.into_iter().flat_map(Node::elements) {
                let equal_element =
                    indexed.and_then(|_| equal_elements.get_mut(&encode_canonical(element, paths))?.pop());
                child(None, Some(element), equal_element, paths, out);
            }
            close_container(b']', out);
            if equal_elements.into_values().flatten().any(|element| contains_ignored_field(element, paths)) {
                return Err(WouldLoseIgnored);
            }
        }
        (_, None) => out.extend_from_slice(source.map_or(b"null", Node::raw)),
        (_, Some(_)) => return Err(WouldLoseIgnored),
    }
    result
}

fn has_few_distinct_keys(object: Node<'_>) -> bool {
    let mut seen = SmallVec::<[Cow<'_, [u8]>; 32]>::new();
    object.members().map(|(key, _)| key.bytes()).all(|key| {
        let is_new = seen.len() < seen.inline_size() && !seen.contains(&key);
        seen.push(key);
        is_new
    })
}

fn contains_ignored_field(value: Node<'_>, paths: &PathRules) -> bool {
    paths.has_rule(Rule::Ignored)
        || paths.has_rule_below(Rule::Ignored)
            && (value
                .members()
                .any(|(key, value)| contains_ignored_field(value, paths.get_child(&key.bytes())))
                || value.elements().any(|element| contains_ignored_field(element, paths)))
}

/// Writes a member or an element, followed by a comma. Writes nothing if `value` returns false.
fn write_item(key: Option<Node<'_>>, out: &mut Vec<u8>, value: impl FnOnce(&mut Vec<u8>) -> bool) {
    let start = out.len();
    if let Some(key) = key {
        out.extend_from_slice(key.raw());
        out.push(b':');
    }
    if value(out) { out.push(b',') } else { out.truncate(start) }
}

/// Returns whether the object or array has any items.
fn close_container(closer: u8, out: &mut Vec<u8>) -> bool {
    let has_items = out.pop_if(|last| *last == b',').is_some();
    out.push(closer);
    has_items
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::document::json::Parser;
    use crate::document::test_values::{build_seeded_config, generate_value, serialize_randomly};

    fn merge_texts(ignored: &[&str], source: &str, copy: &str) -> Result<String, WouldLoseIgnored> {
        let (mut left, mut right) = (Parser::default(), Parser::default());
        let (source, copy) = (left.parse(source.as_bytes()).unwrap(), right.parse(copy.as_bytes()).ok());
        merge_ignored_fields(source, copy, &PathRules::from_paths(Rule::Ignored, ignored))
            .map(|body| String::from_utf8(body).unwrap())
    }

    #[test]
    fn selection_descends_into_objects_and_arrays() {
        let text =
            br#"{"a": 1.10, "b": 2, "o": {"x": 1, "y": 2}, "l": [{"x": 1, "y": 2}, 3], "e": {"y": 1}}"#;
        let (mut parser, mut out) = (Parser::default(), Vec::new());
        let (root, paths) = (
            parser.parse(text).unwrap(),
            PathRules::from_paths(Rule::Selected, ["a", "o.x", "l.x", "e.x", "z"]),
        );
        select_fields(root, &paths, &mut out);
        assert_eq!(str::from_utf8(&out).unwrap(), r#"{"a":1.10,"o":{"x":1},"l":[{"x":1}]}"#);
        assert_eq!(list_unselected_paths(root, &paths), ["b", "o.y", "e.y"]);
    }

    #[test]
    fn ignored_fields_come_from_the_indexed_copy() {
        let source = r#"{"a": 2, "seen": 0, "rank": 0}"#;
        let copy = r#"{"a": 1, "old": 1, "seen": 7, "m": {"n": [1], "old": 1}}"#;
        assert_eq!(
            merge_texts(&["seen", "rank", "m.n"], source, copy).unwrap(),
            r#"{"a":2,"seen":7,"m":{"n":[1]}}"#
        );
        assert_eq!(merge_texts(&["seen"], source, "no copy").unwrap(), r#"{"a":2,"seen":0,"rank":0}"#);
    }

    #[test]
    fn ignored_fields_follow_their_array_elements_or_stop_the_write() {
        let copy = r#"{"l": [{"k": 1, "r": 10}, {"k": 2, "r": 20}]}"#;
        let reordered = merge_texts(&["l.r"], r#"{"l": [{"k": 3}, {"k": 2}, {"k": 1}]}"#, copy);
        assert_eq!(reordered.unwrap(), r#"{"l":[{"k":3},{"k":2,"r":20},{"k":1,"r":10}]}"#);
        assert_eq!(merge_texts(&["l.r"], r#"{"l": [{"k": 1}, {"k": 5}]}"#, copy), Err(WouldLoseIgnored));
        assert_eq!(merge_texts(&["l.r"], r#"{"l": null}"#, copy), Err(WouldLoseIgnored));
    }

    proptest! {
        #![proptest_config(build_seeded_config(500))]

        #[test]
        fn a_written_document_is_the_same_value_on_one_line(value in generate_value(), seed: u64) {
            let source = serialize_randomly(&value, seed);
            let written = merge_texts(&["unused"], &source, "{}").unwrap();
            let canonical = |text: &str| encode_canonical(Parser::default().parse(text.as_bytes()).unwrap(), &PathRules::default());
            prop_assert!(!written.contains('\n'));
            prop_assert_eq!(canonical(&written), canonical(&source));
        }
    }
}
