//! Include and exclude patterns for fields, as in a mapping's `_source` and in a role's field security.

use std::collections::BTreeSet;

use serde_json::Value;
use wildmatch::WildMatchPattern;

#[derive(Debug, Default)]
pub struct FieldFilter {
    /// `None` includes every field.
    includes: Option<Vec<String>>,
    excludes: Vec<String>,
}

impl FieldFilter {
    /// `None` if the patterns hide no field.
    pub fn new(includes: &Value, excludes: &Value) -> Option<Self> {
        let includes = Some(list_strings(includes))
            .filter(|patterns| !patterns.is_empty() && !patterns.iter().any(|pattern| pattern == "*"));
        let filter = Self { includes, excludes: list_strings(excludes) };
        (filter.includes.is_some() || !filter.excludes.is_empty()).then_some(filter)
    }

    /// An allow list hides every field that it does not name, including unmapped fields.
    pub fn is_allow_list(&self) -> bool {
        self.includes.is_some()
    }

    /// The outermost hidden paths among `known` and the literal exclude patterns.
    pub fn list_hidden_paths<'a>(&'a self, known: impl IntoIterator<Item = &'a str>) -> Vec<String> {
        let named = self.excludes.iter().map(|pattern| pattern.trim_end_matches(".*"));
        let named = named.filter(|path| !path.contains('*'));
        let hidden = BTreeSet::from_iter(known.into_iter().filter(|path| self.is_hidden(path)).chain(named));
        let is_outermost =
            |path: &&&str| !iterate_ancestors(path).skip(1).any(|outer| hidden.contains(outer));
        hidden.iter().filter(is_outermost).map(|path| (*path).to_owned()).collect()
    }

    fn is_hidden(&self, path: &str) -> bool {
        let matches_any = |patterns: &[String]| {
            iterate_ancestors(path).any(|path| patterns.iter().any(|pattern| matches_wildcard(pattern, path)))
        };
        matches_any(&self.excludes) || self.includes.as_deref().is_some_and(|includes| !matches_any(includes))
    }
}

/// Yields `a.b.c`, `a.b` and `a` for `a.b.c`.
fn iterate_ancestors(path: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(path), |path| Some(path.rsplit_once('.')?.0))
}

/// `*` matches any text, including dots. `?` is a literal, so NUL takes the role of the one-character wildcard.
pub fn matches_wildcard(pattern: &str, text: &str) -> bool {
    WildMatchPattern::<'*', '\0'>::new(pattern).matches(text)
}

/// `value` is one string or an array of strings.
pub fn list_strings(value: &Value) -> Vec<String> {
    let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    values.iter().filter_map(Value::as_str).map(String::from).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_star_matches_any_text_and_a_question_mark_only_itself() {
        let matching = [("*", ""), ("a*", "a.b"), ("*_vec", "a.b_vec"), ("a*b*c", "a-b-c"), ("a?", "a?")];
        for (pattern, text) in matching {
            assert!(matches_wildcard(pattern, text), "{pattern}");
        }
        for (pattern, text) in [("a", "ab"), ("a*a", "a"), ("a*b*c", "a-c"), ("a?", "ab")] {
            assert!(!matches_wildcard(pattern, text), "{pattern}");
        }
    }

    #[test]
    fn the_outermost_hidden_paths_are_named() {
        let known = ["name", "meta.a", "meta.b", "shop.id", "shop.name_vec"];
        let hidden =
            |includes, excludes| FieldFilter::new(&includes, &excludes).unwrap().list_hidden_paths(known);
        assert_eq!(
            hidden(json!([]), json!(["meta.*", "*_vec", "unmapped"])),
            ["meta", "shop.name_vec", "unmapped"]
        );
        assert_eq!(hidden(json!(["shop", "meta.a"]), json!("shop.id")), ["meta.b", "name", "shop.id"]);
        assert!(FieldFilter::new(&json!(["*"]), &Value::Null).is_none());
    }
}
