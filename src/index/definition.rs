//! The settings and the mapping of a new index.

use std::path::Path;

use serde_json::{Map, Value, json};

use crate::document::paths::is_within;
use crate::error::{Error, Result};
use crate::util::text;

/// Settings, and setting prefixes, that describe one index's history or state.
const NOT_INHERITED: [&str; 17] = [
    "index.blocks",
    "index.creation_date",
    "index.creation_date_string",
    "index.downsample",
    "index.frozen",
    "index.history",
    "index.lifecycle.indexing_complete",
    "index.lifecycle.origination_date",
    "index.provided_name",
    "index.remote_store",
    "index.resize",
    "index.routing.allocation.initial_recovery",
    "index.shrink",
    "index.uuid",
    "index.verified_before_close",
    "index.verified_read_only",
    "index.version",
];
/// If the file has a key with the first prefix, no setting with the second is inherited: a mix would be inconsistent.
const REPLACED_TOGETHER: [(&str, &str); 5] = [
    ("index.analysis", "index.analysis"),
    ("index.similarity", "index.similarity"),
    ("index.sort", "index.sort"),
    ("index.number_of_shards", "index.number_of_routing_shards"),
    ("index.number_of_replicas", "index.auto_expand_replicas"),
];
/// Its default depends on the release that created the index, and `true` removes vectors from `_source`.
const EXCLUDE_SOURCE_VECTORS: &str = "index.mapping.exclude_source_vectors";
pub(super) const REPLICA_SETTINGS: [&str; 2] = ["index.number_of_replicas", "index.auto_expand_replicas"];
const LOAD_SETTINGS: [(&str, &str); 4] = [
    ("index.refresh_interval", "-1"),
    ("index.number_of_replicas", "0"),
    ("index.auto_expand_replicas", "false"),
    ("index.write.wait_for_active_shards", "1"),
];
/// The keys that identify a JSON object as a mapping.
const MAPPING_KEYS: [&str; 4] = ["properties", "dynamic", "dynamic_templates", "runtime"];
const FORMAT_ADVICE: &str =
    r#"Use the form {"settings": {...}, "mappings": {...}} or {"properties": {...}}."#;

/// A field that is `None` is inherited from the current index.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct IndexDefinition {
    /// The keys are flat.
    settings: Option<Map<String, Value>>,
    mappings: Option<Value>,
}

impl IndexDefinition {
    /// The file contains the body of a create-index request, or only a mapping.
    pub fn read(path: &Path) -> Result<Self> {
        let text = text::read_text_file(path).map_err(|error| Error::usage(error.to_string()));
        text.and_then(|text| Self::parse(&text))
            .map_err(|error| error.with_context(format!("cannot use the mapping file {}", path.display())))
    }

    fn parse(text: &str) -> Result<Self> {
        let mut file: Map<String, Value> = serde_json::from_str(text).map_err(|error| {
            Error::usage(format!("it is not a JSON object: {error}")).with_advice(FORMAT_ADVICE)
        })?;
        if MAPPING_KEYS.iter().any(|key| file.contains_key(*key)) {
            return Ok(Self { settings: None, mappings: Some(file.into()) });
        }
        let (settings, mappings) = (file.remove("settings"), file.remove("mappings"));
        let has_only_objects = settings.iter().chain(&mappings).all(Value::is_object);
        match file.keys().next() {
            Some(key) if key == "aliases" => Err(Error::usage("it has the key `aliases`").with_advice(
                "Remove `aliases`. The swap moves the current index's aliases to the new index.",
            )),
            None if has_only_objects && (settings.is_some() || mappings.is_some()) => {
                Ok(Self { settings: settings.map(flatten_settings), mappings })
            }
            _ => Err(Error::usage("it is neither a mapping nor the body of a create-index request")
                .with_advice(FORMAT_ADVICE)),
        }
    }

    /// `current` is the server's description of the current index, with flat settings and their defaults.
    /// The file's settings override the current ones, and `null` removes a setting.
    pub(super) fn inherit_from(self, current: &Value) -> Self {
        let mut settings = current["settings"].as_object().cloned().unwrap_or_default();
        if current["defaults"][EXCLUDE_SOURCE_VECTORS] == "false" {
            settings.entry(EXCLUDE_SOURCE_VECTORS).or_insert("false".into());
        }
        let overrides = self.settings.unwrap_or_default();
        let is_overridden = |group: &str| overrides.keys().any(|key| is_within(key, group));
        let replaced = REPLACED_TOGETHER.iter().filter(|(trigger, _)| is_overridden(trigger));
        let dropped = replaced.map(|(_, group)| *group).chain(NOT_INHERITED);
        let dropped = Vec::from_iter(dropped.chain(overrides.keys().map(String::as_str)));
        settings.retain(|key, _| !dropped.iter().any(|group| is_within(key, group)));
        settings.extend(overrides.into_iter().filter(|(_, value)| !value.is_null()));
        let mappings = self.mappings.or_else(|| current.get("mappings").cloned());
        Self { settings: Some(settings), mappings }
    }

    /// The request that creates the index with `LOAD_SETTINGS`, except for those in `kept_keys`.
    pub(super) fn build_create_request(&self, kept_keys: &[&str]) -> Value {
        let mut settings = self.settings.clone().unwrap_or_default();
        let overrides = LOAD_SETTINGS.iter().filter(|(key, _)| !kept_keys.contains(key));
        settings.extend(overrides.map(|&(key, value)| (key.to_owned(), value.into())));
        json!({"settings": settings, "mappings": self.mappings.clone().unwrap_or(json!({}))})
    }

    /// The values that replace `LOAD_SETTINGS` after the load. `null` resets a setting to its default.
    pub(super) fn build_serving_settings(&self) -> Value {
        let get_value =
            |key| self.settings.as_ref().and_then(|settings| settings.get(key)).cloned().unwrap_or_default();
        LOAD_SETTINGS.iter().map(|(key, _)| (*key, get_value(*key))).collect()
    }
}

/// The server accepts nested keys and dotted keys, each with or without the prefix `index.`.
fn flatten_settings(settings: Value) -> Map<String, Value> {
    let (mut flat, mut pending) = (Map::new(), vec![(String::new(), settings)]);
    while let Some((key, value)) = pending.pop() {
        match value {
            Value::Object(members) => {
                pending.extend(members.into_iter().map(|(name, value)| (format!("{key}.{name}"), value)));
            }
            leaf => {
                let name = key.strip_prefix(".index.").or(key.strip_prefix('.')).unwrap_or_default();
                flat.insert(format!("index.{name}"), leaf);
            }
        }
    }
    flat
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_definition(file: Option<&str>) -> IndexDefinition {
        let settings = json!({
            "index.uuid": "u", "index.version.created": "1", "index.blocks.write": "true",
            "index.number_of_shards": "3", "index.number_of_replicas": "2", "index.codec": "best_compression",
        });
        let current = json!({"settings": settings, "mappings": {"dynamic": "strict"}});
        file.map_or_else(IndexDefinition::default, |text| IndexDefinition::parse(text).unwrap())
            .inherit_from(&current)
    }

    #[test]
    fn all_settings_are_inherited_except_history_and_state() {
        let definition = build_definition(None);
        let (loading, serving) = (definition.build_create_request(&[]), definition.build_serving_settings());
        let mut keys = Vec::from_iter(loading["settings"].as_object().unwrap().keys());
        keys.retain(|key| serving.get(key).is_none());
        keys.sort();
        assert_eq!(keys, ["index.codec", "index.number_of_shards"]);
        assert_eq!(loading["settings"]["index.number_of_replicas"], "0");
        assert_eq!(serving["index.number_of_replicas"], "2");
        assert_eq!(serving.get("index.refresh_interval"), Some(&Value::Null));
    }

    #[test]
    fn the_settings_in_a_file_override_the_current_ones() {
        let file = r#"{"settings": {"refresh_interval": "5s", "index": {"sort.field": ["a"]}}}"#;
        let definition = build_definition(Some(file));
        let loading = definition.build_create_request(&[]);
        assert_eq!(loading["settings"]["index.sort.field"], json!(["a"]));
        assert_eq!(loading["settings"]["index.number_of_shards"], "3");
        assert_eq!(loading["settings"]["index.codec"], "best_compression");
        assert_eq!(loading["mappings"]["dynamic"], "strict");
        assert_eq!(definition.build_serving_settings()["index.refresh_interval"], "5s");
    }

    #[test]
    fn a_group_is_replaced_whole_a_null_removes_and_a_legacy_default_is_kept() {
        let settings = json!({
            "index.analysis.analyzer.old.type": "simple", "index.default_pipeline": "enrich",
            "index.sort.field": "a", "index.number_of_routing_shards": "6",
        });
        let current = json!({"settings": settings, "defaults": {EXCLUDE_SOURCE_VECTORS: "false"}});
        let file =
            r#"{"settings": {"analysis.analyzer.new.type": "stop", "sort": null, "number_of_shards": 4}}"#;
        let expected = json!({
            "index.analysis.analyzer.new.type": "stop", "index.default_pipeline": "enrich",
            "index.number_of_shards": 4, EXCLUDE_SOURCE_VECTORS: "false",
        });
        assert_eq!(json!(IndexDefinition::parse(file).unwrap().inherit_from(&current).settings), expected);
    }

    #[test]
    fn an_invalid_file_is_explained() {
        for (text, expected) in [
            ("[]", "not a JSON object"),
            ("{}", "Use the form"),
            (r#"{"mappings": 1}"#, "Use the form"),
            (r#"{"products-1": {"mappings": {}}}"#, "Use the form"),
            (r#"{"mappings": {}, "aliases": {}}"#, "Remove `aliases`"),
        ] {
            assert!(IndexDefinition::parse(text).unwrap_err().to_string().contains(expected), "{text}");
        }
    }
}
