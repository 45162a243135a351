//! The features of one index that can make it incompatible with a job.

use std::collections::BTreeMap;

use serde_json::Value;

use super::filter::{FieldFilter, list_strings};
use super::pipeline::PipelineEffects;
use crate::index::elasticsearch::alias::MemberIndex;
use crate::index::elasticsearch::family::Family;

/// The first index version, of Elasticsearch 9.2, that excludes vectors from `_source` by default.
/// The server's `include_defaults` does not report that default correctly.
const VECTORS_EXCLUDED_SINCE: u64 = 9_035_000;
pub const ELASTICSEARCH_VECTOR_TYPES: [&str; 3] = ["dense_vector", "sparse_vector", "rank_vectors"];
/// The index modes that store `_source` by default.
const STORING_MODES: [&str; 3] = ["standard", "lookup", "vectordb_document"];
/// The index modes whose `_source` is synthetic by default, and can be stored.
const SYNTHETIC_MODES: [&str; 2] = ["time_series", "logsdb"];

#[derive(Default)]
pub struct IndexFeatures {
    /// The mapped fields that a document supplies, with their types.
    pub field_types: BTreeMap<String, String>,
    pub date_formats: BTreeMap<String, Option<String>>,
    pub has_no_source: bool,
    pub rebuilds_source: bool,
    /// An `index.mode` that is in neither `STORING_MODES` nor `SYNTHETIC_MODES`.
    pub unknown_mode: Option<String>,
    /// The semantic fields, and the fields in which the server stores their embeddings.
    pub semantic_fields: Vec<String>,
    pub has_read_only_alias: bool,
    pub source_filter: Option<FieldFilter>,
    pub excluded_vectors: Vec<String>,
    pub rebuilt_vectors: Vec<String>,
    /// The ingest pipelines that a repair's write passes through, in order.
    pub pipelines: Vec<IngestPipeline>,
    pub field_security: Option<FieldFilter>,
    pub has_document_security: bool,
    pub is_in_data_stream: bool,
    pub has_no_sequence_numbers: bool,
}

pub struct IngestPipeline {
    pub name: String,
    pub effects: PipelineEffects,
    /// `index.pipeline` names it, so the job's author knows about it.
    pub is_named: bool,
    pub is_trusted: bool,
}

impl IndexFeatures {
    pub fn from_mapping(family: Family, member: &MemberIndex, mappings: &Value) -> Self {
        let has_setting = |key, value: &str| {
            member.get_setting(key).is_some_and(|setting| setting.eq_ignore_ascii_case(value))
        };
        let source = &mappings["_source"];
        let index_mode = member.get_setting("index.mode").unwrap_or("standard").to_ascii_lowercase();
        let default_mode = SYNTHETIC_MODES.contains(&&*index_mode).then_some("synthetic");
        let is_known_mode = default_mode.is_some() || STORING_MODES.contains(&&*index_mode);
        let mode =
            source["mode"].as_str().or(member.get_setting("index.mapping.source.mode")).or(default_mode);
        let has_mode = |name: &str| mode.is_some_and(|mode| mode.eq_ignore_ascii_case(name));
        let mut features = Self {
            field_types: collect_field_types(mappings),
            has_no_source: source["enabled"] == false || has_mode("disabled"),
            rebuilds_source: mode.is_some() && !has_mode("stored") && !has_mode("disabled")
                || has_setting("index.derived_source.enabled", "true"),
            unknown_mode: (!is_known_mode).then_some(index_mode),
            source_filter: FieldFilter::new(&source["includes"], &source["excludes"]),
            is_in_data_stream: member.data_stream.is_some(),
            // A time series generates its own ids, and by default has no sequence numbers since Elasticsearch 9.4.
            // A columnar index has none either, although its settings do not show that.
            has_no_sequence_numbers: has_setting("index.disable_sequence_numbers", "true")
                || has_setting("index.mode", "time_series")
                || !is_known_mode,
            ..Self::default()
        };
        let get_parameter = |path: &str, parameter: &str| {
            let field = path.split('.').fold(mappings, |object, name| &object["properties"][name]);
            field[parameter].as_str().map(String::from)
        };
        features.semantic_fields = features.list_fields_of_types(&["semantic_text", "semantic"]);
        for path in
            features.list_fields_of_types(&["semantic"]).iter().filter(|_| family == Family::OpenSearch)
        {
            let parent = &path[..path.rfind('.').map_or(0, |offset| offset + 1)];
            let info_path =
                get_parameter(path, "semantic_info_field_name").map(|name| format!("{parent}{name}"));
            features.semantic_fields.push(info_path.unwrap_or_else(|| format!("{path}_semantic_info")));
        }
        let get_format = |path: String| (path.clone(), get_parameter(&path, "format"));
        features.date_formats =
            features.list_fields_of_types(&["date", "date_nanos"]).into_iter().map(get_format).collect();
        let excludes_by_default = family == Family::Elasticsearch
            && member.get_numeric_setting("index.version.created") >= Some(VECTORS_EXCLUDED_SINCE);
        let setting = member.get_setting("index.mapping.exclude_source_vectors");
        if setting.map_or(excludes_by_default, |setting| setting == "true") {
            features.excluded_vectors = features.list_fields_of_types(&ELASTICSEARCH_VECTOR_TYPES);
        }
        if has_setting("index.knn.derived_source.enabled", "true") {
            features.rebuilt_vectors = features.list_fields_of_types(&["knn_vector"]);
        }
        features
    }

    pub fn list_fields_of_types(&self, types: &[&str]) -> Vec<String> {
        let fields = self.field_types.iter().filter(|(_, field_type)| types.contains(&field_type.as_str()));
        fields.map(|(path, _)| path.clone()).collect()
    }
}

fn collect_field_types(mappings: &Value) -> BTreeMap<String, String> {
    let (mut fields, mut copy_targets, mut pending) =
        (BTreeMap::new(), Vec::new(), vec![(String::new(), mappings)]);
    while let Some((prefix, object)) = pending.pop() {
        for (name, field) in object["properties"].as_object().into_iter().flatten() {
            let (path, field_type) = (format!("{prefix}{name}"), field["type"].as_str().unwrap_or("object"));
            copy_targets.extend(list_strings(&field["copy_to"]));
            if field.get("properties").is_some() {
                pending.push((path + ".", field));
            } else if field_type != "alias" {
                fields.insert(path, field_type.to_owned());
            }
        }
    }
    fields.retain(|path, _| !copy_targets.contains(path));
    fields
}
