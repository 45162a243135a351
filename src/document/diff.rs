//! Lists the fields in which two documents differ.

use std::borrow::Cow;
use std::collections::BTreeMap;

use itertools::Itertools;

use super::canonical::{encode_canonical, is_compared};
use super::json::{JsonKind, Node};
use super::paths::{PathRules, Rule};

/// A dotted path with the value on each side. An array is one value.
pub struct Difference<'a> {
    pub path: String,
    pub source: Option<Node<'a>>,
    pub index: Option<Node<'a>>,
}

/// Returns the differences in path order.
pub fn list_differences<'a>(source: Node<'a>, index: Node<'a>, paths: &PathRules) -> Vec<Difference<'a>> {
    let mut differences = Vec::new();
    collect_differences(source, index, paths, "", &mut differences);
    differences
}

/// Like comparing fingerprints, except that a time also equals its rounded value, which a hash cannot express.
pub fn are_equivalent(left: Node<'_>, right: Node<'_>, paths: &PathRules) -> bool {
    let has_times = paths.has_rule(Rule::Instant) || paths.has_rule_below(Rule::Instant);
    match (left.kind(), right.kind()) {
        _ if left.raw() == right.raw() => true,
        (JsonKind::Object, JsonKind::Object) if has_times => list_differences(left, right, paths).is_empty(),
        (JsonKind::Array, JsonKind::Array) if has_times => {
            let mut pairs = left.elements().zip_longest(right.elements());
            pairs.all(|pair| pair.both().is_some_and(|(left, right)| are_equivalent(left, right, paths)))
        }
        _ => {
            let texts =
                paths.has_rule(Rule::Instant).then(|| left.to_scalar().zip(right.to_scalar())).flatten();
            texts.is_some_and(|(left, right)| paths.time_format.are_equal(&left, &right))
                || encode_canonical(left, paths) == encode_canonical(right, paths)
        }
    }
}

fn collect_differences<'a>(
    source: Node<'a>,
    index: Node<'a>,
    paths: &PathRules,
    prefix: &str,
    differences: &mut Vec<Difference<'a>>,
) {
    let mut members = BTreeMap::<Cow<'_, [u8]>, [Option<Node<'a>>; 2]>::new();
    for (side, object) in [source, index].into_iter().enumerate() {
        for (key, value) in object.members() {
            members.entry(key.bytes()).or_default()[side] = Some(value);
        }
    }
    for (key, sides) in members {
        let paths = paths.get_child(&key);
        let path = || format!("{prefix}{}", String::from_utf8_lossy(&key));
        match sides.map(|side| side.filter(|value| is_compared(*value, paths))) {
            [None, None] => {}
            [Some(a), Some(b)] if a.raw() == b.raw() => {}
            [Some(a), Some(b)] if a.kind() == JsonKind::Object && b.kind() == JsonKind::Object => {
                collect_differences(a, b, paths, &(path() + "."), differences);
            }
            [Some(a), Some(b)] if are_equivalent(a, b, paths) => {}
            [source, index] => differences.push(Difference { path: path(), source, index }),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::document::json::Parser;
    use crate::document::test_values::{build_seeded_config, generate_value, serialize_randomly};

    fn list_differing_paths(a: &str, b: &str) -> Vec<String> {
        let (mut left, mut right) = (Parser::default(), Parser::default());
        let (a, b) = (left.parse(a.as_bytes()).unwrap(), right.parse(b.as_bytes()).unwrap());
        list_differences(a, b, &PathRules::default()).into_iter().map(|difference| difference.path).collect()
    }

    #[test]
    fn names_changed_added_and_removed_fields() {
        let source = r#"{"same": 1.0, "o": {"x": 1, "y": [1, 2]}, "gone": null}"#;
        let index = r#"{"same": 1, "o": {"x": 1, "y": [2, 1]}, "new": {"z": 1}}"#;
        assert_eq!(list_differing_paths(source, index), ["gone", "new", "o.y"]);
    }

    proptest! {
        #![proptest_config(build_seeded_config(500))]

        #[test]
        fn finds_one_difference_for_one_change_and_none_for_another_serialization(value in generate_value(), seed: u64) {
            let document = |value, seed| format!(r#"{{"v":{}}}"#, serialize_randomly(value, seed));
            let mutated = value.mutate_leaf(seed);
            prop_assert_eq!(list_differing_paths(&document(&value, seed), &document(&value, !seed)).len(), 0);
            prop_assert_eq!(list_differing_paths(&document(&value, seed), &document(&mutated, !seed)).len(), 1);
        }
    }
}
