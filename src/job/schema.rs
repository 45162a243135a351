//! The job file's JSON Schema, generated from the configuration types.

use schemars::Schema;
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use serde_json::{Map, Value, json};

use super::config::Job;
use crate::config::secret::SECRET_KEYS;

/// Uses draft 7 without `$ref`, which every TOML editor supports.
pub fn build_schema() -> Value {
    let settings = SchemaSettings::draft07()
        .with(|settings| settings.inline_subschemas = true)
        .with_transform(RecursiveTransform(drop_nulls))
        .with_transform(RecursiveTransform(add_file_keys))
        .with_transform(RecursiveTransform(unwrap_description));
    let mut schema = settings.into_generator().into_root_schema_for::<Job>().to_value();
    schema["title"] = "A trueup job".into();
    schema
}

/// Returns every dotted key with its schema. A key that several source kinds accept is listed once per kind.
pub fn list_keys() -> Vec<(String, Value)> {
    let mut keys = Vec::new();
    collect_keys(&build_schema(), "", &mut keys);
    keys
}

fn collect_keys(schema: &Value, prefix: &str, keys: &mut Vec<(String, Value)>) {
    for (name, property) in schema["properties"].as_object().into_iter().flatten() {
        let previous_count = keys.len();
        collect_keys(property, &format!("{prefix}{name}."), keys);
        if keys.len() == previous_count {
            keys.push((format!("{prefix}{name}"), property.clone()));
        }
    }
    let choices = ["oneOf", "anyOf"].into_iter().filter_map(|keyword| schema[keyword].as_array()).flatten();
    choices.for_each(|choice| collect_keys(choice, prefix, keys));
}

/// TOML has no null, so an optional key is omitted instead.
fn drop_nulls(schema: &mut Schema) {
    let Some(schema) = schema.as_object_mut() else { return };
    schema.retain(|_, value| !value.is_null());
    if let Some(Value::Array(values)) = schema.get_mut("enum") {
        values.retain(|value| !value.is_null());
    }
    if let Some(Value::Array(types)) = schema.get_mut("type") {
        types.retain(|name| name != "null");
        if let [only] = &types[..] {
            schema["type"] = only.clone();
        }
    }
    if let Some(Value::Array(choices)) = schema.get_mut("anyOf") {
        choices.retain(|choice| choice["type"] != "null");
        if let [Value::Object(only)] = &choices.clone()[..] {
            schema.retain(|keyword, _| keyword != "anyOf");
            for (keyword, value) in only {
                schema.entry(keyword).or_insert_with(|| value.clone());
            }
        }
    }
}

/// Adds a `_file` key for each secret. The configuration types have none, because the loader replaces
/// `password_file` with `password` before deserialization.
fn add_file_keys(schema: &mut Schema) {
    let Some(Value::Object(properties)) = schema.get_mut("properties") else { return };
    let (mut with_files, mut secrets) = (Map::new(), Vec::new());
    for (name, property) in std::mem::take(properties) {
        with_files.insert(name.clone(), property);
        if SECRET_KEYS.contains(&name.as_str()) {
            let description = format!(
                "A file that contains `{name}`. A relative path is resolved from the directory of the job file."
            );
            with_files.insert(format!("{name}_file"), json!({"description": description, "type": "string"}));
            secrets.push(name);
        }
    }
    *properties = with_files;
    let Some(Value::Array(required)) = schema.get_mut("required") else { return };
    secrets.retain(|name| required.iter().any(|key| key == name));
    required.retain(|key| !secrets.iter().any(|name| key == name));
    if !secrets.is_empty() {
        let require_either =
            |name| json!({"oneOf": [{"required": [name]}, {"required": [format!("{name}_file")]}]});
        schema.insert("allOf".to_owned(), secrets.iter().map(require_either).collect());
    }
}

/// Removes the line breaks that a description inherits from its doc comment.
fn unwrap_description(schema: &mut Schema) {
    if let Some(Value::String(description)) = schema.get_mut("description") {
        *description = description.replace('\n', " ");
    }
}
