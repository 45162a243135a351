//! Derives the fields that an ingest pipeline changes from its definition.

use std::collections::BTreeSet;

use serde_json::Value;

use super::filter::list_strings;

const METADATA_FIELDS: [&str; 7] =
    ["_index", "_id", "_routing", "_version", "_version_type", "_if_seq_no", "_if_primary_term"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PipelineEffects {
    pub written: BTreeSet<String>,
    pub removed: BTreeSet<String>,
    /// The pipeline may also change other fields.
    pub is_opaque: bool,
    /// The pipeline changes a document's index, id, routing or version.
    pub redirects: bool,
}

impl PipelineEffects {
    pub fn unknown() -> Self {
        Self { is_opaque: true, ..Self::default() }
    }

    pub fn from_definition(pipeline: &Value) -> Self {
        let mut effects = Self::default();
        effects.add_processors(&pipeline["processors"]);
        effects.add_processors(&pipeline["on_failure"]);
        let changed = effects.list_changed_fields();
        effects.is_opaque |= changed.iter().any(|field| field.contains("{{"));
        effects.redirects |= changed.iter().any(|field| METADATA_FIELDS.contains(&field.as_str()));
        effects
    }

    pub fn list_changed_fields(&self) -> Vec<String> {
        self.written.union(&self.removed).cloned().collect()
    }

    fn add_processors(&mut self, processors: &Value) {
        let processors = processors.as_array().into_iter().flatten().filter_map(Value::as_object).flatten();
        for (kind, options) in processors {
            self.add_processor(kind, options);
            self.add_processors(&options["on_failure"]);
        }
    }

    fn add_processor(&mut self, kind: &str, options: &Value) {
        let (fields, target) =
            (list_strings(&options["field"]), options["target_field"].as_str().map(String::from));
        let target_or = |default: Vec<String>| target.clone().map_or(default, |target| vec![target]);
        let mapped = options["field_map"].as_object().into_iter().flatten();
        let removed = if matches!(kind, "remove" | "rename") { fields.clone() } else { Vec::new() };
        let written = match kind {
            "fail" => return,
            "reroute" | "date_index_name" => return self.redirects = true,
            "set" | "append" => fields,
            "bytes" | "convert" | "gsub" | "html_strip" | "join" | "lowercase" | "sort" | "split"
            | "trim" | "uppercase" | "urldecode" => target_or(fields),
            "date" => target_or(vec!["@timestamp".to_owned()]),
            "fingerprint" | "geoip" | "user_agent" => target_or(vec![kind.to_owned()]),
            "enrich" | "inference" | "rename" => target_or(Vec::new()),
            "text_embedding" | "sparse_encoding" => mapped.flat_map(|(_, to)| list_strings(to)).collect(),
            _ => Vec::new(),
        };
        self.is_opaque |= written.is_empty() && removed.is_empty();
        self.written.extend(written);
        self.removed.extend(removed);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn analyze_processors(processors: Value) -> PipelineEffects {
        PipelineEffects::from_definition(&json!({"processors": processors}))
    }

    #[test]
    fn known_processors_list_the_fields_that_they_change() {
        let effects = analyze_processors(json!([
            {"set": {"field": "seen", "on_failure": [{"append": {"field": "errors"}}]}},
            {"lowercase": {"field": "name", "target_field": "lower"}},
            {"rename": {"field": "old", "target_field": "new"}},
            {"remove": {"field": ["a", "b"]}},
            {"text_embedding": {"field_map": {"text": "vector"}}},
        ]));
        let expected = ["a", "b", "errors", "lower", "new", "old", "seen", "vector"];
        assert_eq!(effects.list_changed_fields(), expected);
        assert!(!effects.is_opaque && !effects.redirects);
    }

    #[test]
    fn other_processors_are_opaque_or_redirect() {
        for processor in [
            json!({"script": {"source": "ctx.a = 1"}}),
            json!({"drop": {}}),
            json!({"pipeline": {"name": "other"}}),
            json!({"remove": {"keep": "a"}}),
            json!({"set": {"field": "{{name}}"}}),
        ] {
            assert!(analyze_processors(json!([processor])).is_opaque, "{processor}");
        }
        assert!(analyze_processors(json!([{"set": {"field": "_id"}}])).redirects);
        assert!(analyze_processors(json!([{"reroute": {}}])).redirects);
    }
}
