//! The mapping of one index, and the detection of documents that it is certain to reject.

use serde_json::Value;

use crate::document::json::{JsonKind, Node};
use crate::util::time::Timestamp;
use crate::util::time::format::TimeFormat;

const NUMERIC_TYPES: [&str; 9] =
    ["long", "integer", "short", "byte", "double", "float", "half_float", "scaled_float", "unsigned_long"];

pub struct Mapping {
    root: Value,
    ignores_malformed: bool,
}

/// The dotted path of a field, and the reason that its value is rejected.
pub type Rejection = (String, String);

impl Mapping {
    pub fn new(root: Value, ignores_malformed: bool) -> Self {
        Self { root, ignores_malformed }
    }

    pub fn list_top_level_fields(&self) -> impl Iterator<Item = &str> {
        let fields = self.root["properties"].as_object().into_iter().flatten();
        fields.filter(|(_, field)| field["type"] != "alias").map(|(name, _)| name.as_str())
    }

    pub fn has_doc_values(&self, path: &str, types: &[&str]) -> bool {
        let is_match =
            |field: &&Value| types.iter().any(|name| field["type"] == *name) && field["doc_values"] != false;
        resolve_path(&self.root, path).first().is_some_and(is_match)
    }

    /// Whether `path` is inside a `nested` object.
    pub fn is_nested(&self, path: &str) -> bool {
        resolve_path(&self.root, path).iter().any(|field| field["type"] == "nested")
    }

    /// The first field that the mapping rejects. Only common types are checked, so `None` does not prove validity.
    pub fn find_rejection(&self, document: Node<'_>) -> Option<Rejection> {
        self.check_value(document, &self.root, false, "")
    }

    fn check_value(&self, value: Node<'_>, field: &Value, is_strict: bool, path: &str) -> Option<Rejection> {
        let field_type = field["type"].as_str().unwrap_or("object");
        let is_lenient = field["ignore_malformed"].as_bool().unwrap_or(self.ignores_malformed);
        let fits = match (field_type, value.kind()) {
            _ if field["enabled"] == false => true,
            (_, JsonKind::Null) => true,
            (_, JsonKind::Array) => {
                return value
                    .elements()
                    .find_map(|element| self.check_value(element, field, is_strict, path));
            }
            ("object" | "nested", JsonKind::Object) => {
                return value.members().find_map(|(key, value)| {
                    self.check_member(&key.to_scalar()?, value, field, is_strict, path)
                });
            }
            ("object" | "nested", _) | ("text" | "keyword", JsonKind::Object) => false,
            _ if is_lenient => true,
            ("boolean", _) => matches!(value.to_scalar().as_deref(), Some("true" | "false" | "")),
            ("date", JsonKind::Text) if field["format"].is_null() => {
                value.to_scalar().is_some_and(|text| could_be_date(&text))
            }
            ("date" | "date_nanos", JsonKind::Text | JsonKind::Number) => {
                let format = TimeFormat::new(field["format"].as_str(), None);
                value.to_scalar().and_then(|text| format.accepts(&text)) != Some(false)
            }
            _ if NUMERIC_TYPES.contains(&field_type) => {
                value.to_scalar().is_some_and(|text| text.is_empty() || text.trim().parse::<f64>().is_ok())
            }
            _ => true,
        };
        (!fits).then(|| (path.to_owned(), format!("is not valid for the type `{field_type}`")))
    }

    fn check_member(
        &self,
        key: &str,
        value: Node<'_>,
        object: &Value,
        is_strict: bool,
        path: &str,
    ) -> Option<Rejection> {
        let is_strict = object.get("dynamic").map_or(is_strict, |dynamic| dynamic == "strict");
        let build_path = |name| if path.is_empty() { String::from(name) } else { format!("{path}.{name}") };
        let (name, rest) = key.split_once('.').unzip();
        match (object["properties"].get(key), name.and_then(|name| object["properties"].get(name))) {
            (Some(field), _) => self.check_value(value, field, is_strict, &build_path(key)),
            (_, Some(inner)) => inner
                .get("properties")
                .and_then(|_| self.check_member(rest?, value, inner, is_strict, &build_path(name?))),
            _ => is_strict.then(|| (build_path(key), "is not in the strict mapping".to_owned())),
        }
    }
}

/// The mapping of the field at `path`, followed by those of its ancestors. Empty if the field is not mapped.
/// It follows multi-fields, and the dotted field names of `subobjects: false`.
fn resolve_path<'a>(parent: &'a Value, path: &str) -> Vec<&'a Value> {
    let get_child = |name: &str| parent["properties"].get(name).or_else(|| parent["fields"].get(name));
    let resolve_below = |(offset, _)| {
        let child = get_child(&path[..offset])?;
        let fields = resolve_path(child, &path[offset + 1..]);
        (!fields.is_empty()).then(|| [fields, vec![child]].concat())
    };
    get_child(path)
        .map(|field| vec![field])
        .or_else(|| path.match_indices('.').find_map(resolve_below))
        .unwrap_or_default()
}

/// The default date format accepts any prefix of an ISO 8601 time, but no space.
fn could_be_date(text: &str) -> bool {
    let is_iso_prefix = text.get(..4).is_some_and(|year| year.parse::<u16>().is_ok()) && !text.contains('/');
    !text.contains(' ') && (is_iso_prefix || Timestamp::parse(text).is_some())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::document::json::Parser;

    fn find_rejected_path(document: Value) -> Option<String> {
        let properties = json!({
            "price": {"type": "long"}, "at": {"type": "date"}, "name": {"type": "text"}, "where": {"type": "geo_point"},
            "any": {"type": "long", "ignore_malformed": true}, "raw": {"type": "object", "enabled": false},
            "open": {"dynamic": "true", "properties": {}}, "lines": {"properties": {"n": {"type": "integer"}}},
        });
        let mapping = Mapping::new(json!({"dynamic": "strict", "properties": properties}), false);
        mapping
            .find_rejection(Parser::default().parse(document.to_string().as_bytes()).unwrap())
            .map(|(path, _)| path)
    }

    #[test]
    fn a_path_resolves_through_objects_dotted_names_and_multi_fields() {
        let properties = json!({
            "a": {"type": "nested", "properties": {"b.c": {"type": "long"}}},
            "name": {"type": "text", "fields": {"raw": {"type": "keyword"}}},
            "plain": {"type": "long", "doc_values": false},
        });
        let mapping = Mapping::new(json!({"properties": properties}), false);
        let has_doc_values = |path| mapping.has_doc_values(path, &["long", "keyword"]);
        assert_eq!(["a.b.c", "name.raw"].map(has_doc_values), [true; 2]);
        assert_eq!(["a.b", "name", "plain", "other"].map(has_doc_values), [false; 4]);
        assert!(mapping.is_nested("a.b.c") && !mapping.is_nested("name.raw"));
    }

    #[test]
    fn values_that_the_index_coerces_or_ignores_are_not_rejected() {
        let document = json!({
            "price": ["12", 1.5, null], "at": "2024-03", "name": 7, "where": {"lat": 1, "lon": 2}, "any": "x",
            "raw": 3, "open": {"new": 1}, "lines.n": 1,
        });
        assert_eq!(find_rejected_path(document), None);
    }

    #[test]
    fn a_rejected_value_is_reported_by_its_path() {
        for (document, path) in [
            (json!({"price": "n/a"}), "price"),
            (json!({"at": "2024-03-01 10:00:00"}), "at"),
            (json!({"name": {"en": "x"}}), "name"),
            (json!({"lines": 1}), "lines"),
            (json!({"lines": [{"n": 1}, {"m": 1}]}), "lines.m"),
            (json!({"lines.n": "x"}), "lines.n"),
            (json!({"colour": "red"}), "colour"),
        ] {
            assert_eq!(find_rejected_path(document).as_deref(), Some(path));
        }
    }
}
