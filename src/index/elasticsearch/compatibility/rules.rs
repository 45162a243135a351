//! Derives a job's incompatibilities from the features of its indices.

use std::collections::BTreeSet;

use super::features::{ELASTICSEARCH_VECTOR_TYPES, IndexFeatures, IngestPipeline};
use super::filter::FieldFilter;
use super::inspection::Inspection;
use crate::document::config::DocumentConfig;
use crate::document::paths::is_within;
use crate::index::incompatibility::BlockedOperation::{self, *};
use crate::index::incompatibility::Incompatibility;
use crate::index::incompatibility::IncompatibilityCause::{self, *};
use crate::model::records::FieldCatalog;

#[derive(Default)]
pub struct Compatibility {
    pub incompatibilities: Vec<Incompatibility>,
    /// Fields that no read returns. A write that omits one may erase it.
    pub required_fields: BTreeSet<String>,
}

struct CompatibilityChecker<'a> {
    index: &'a str,
    features: &'a IndexFeatures,
    document: &'a DocumentConfig,
    compatibility: &'a mut Compatibility,
}

impl Inspection {
    pub fn check_compatibility(&self, document: &DocumentConfig) -> Compatibility {
        let mut compatibility = Compatibility::default();
        for (index, features) in &self.indices {
            CompatibilityChecker { index, features, document, compatibility: &mut compatibility }
                .check_index();
        }
        compatibility
    }

    /// If the indices map a date field with different formats, the last index by name takes precedence.
    pub fn build_field_catalog(&self, document: &DocumentConfig) -> FieldCatalog {
        let mut catalog = FieldCatalog::default();
        for features in self.indices.values() {
            catalog.date_formats.extend(features.date_formats.clone());
            catalog.vectors.extend(features.list_fields_of_types(&ELASTICSEARCH_VECTOR_TYPES));
            catalog.vectors.extend(features.list_fields_of_types(&["knn_vector", "rank_features"]));
            catalog.computed.extend(features.semantic_fields.clone());
            for IngestPipeline { effects, .. } in &features.pipelines {
                catalog.pipeline_outputs.extend(effects.written.clone());
                catalog.has_opaque_pipeline |= effects.is_opaque;
                let changed = effects.list_changed_fields();
                catalog.has_altering_pipeline |=
                    effects.is_opaque || changed.iter().any(|field| is_compared(document, features, field));
            }
        }
        catalog
    }
}

fn is_opaque(document: &DocumentConfig, features: &IndexFeatures, field: &str) -> bool {
    covers_field(document.opaque.iter().chain(&features.semantic_fields), field)
}

fn is_compared(document: &DocumentConfig, features: &IndexFeatures, field: &str) -> bool {
    !covers_field(document.ignore.iter().chain(&document.volatile), field)
        && !is_opaque(document, features, field)
}

fn covers_field<'a>(paths: impl IntoIterator<Item = &'a String>, field: &str) -> bool {
    paths.into_iter().any(|path| is_within(field, path))
}

impl CompatibilityChecker<'_> {
    fn check_index(&mut self) {
        let features = self.features;
        if let Some(mode) = &features.unknown_mode {
            self.add_incompatibility(IndexMode(mode.clone()), Vec::new(), Comparison);
        }
        if !features.semantic_fields.is_empty() {
            self.add_incompatibility(SemanticFields, features.semantic_fields.clone(), Nothing);
        }
        let flags = [
            (features.has_document_security, DocumentSecurity, Counts),
            (features.has_no_source, SourceDisabled, Comparison),
            (features.rebuilds_source, SourceRebuilt, Comparison),
            (features.has_read_only_alias, ReadOnlyAlias, Writes),
            (features.is_in_data_stream, DataStream, Writes),
            (features.has_no_sequence_numbers, NoSequenceNumbers, Writes),
        ];
        for (_, cause, blocks) in flags.into_iter().filter(|(applies, ..)| *applies) {
            self.add_incompatibility(cause, Vec::new(), blocks);
        }
        match features.source_filter.as_ref().map(|filter| self.list_hidden_fields(filter)) {
            Some(Some(fields)) => self.add_hidden_fields(SourceFiltered, fields),
            Some(None) => self.add_incompatibility(SourceFiltered, Vec::new(), Comparison),
            None => {}
        }
        if !features.excluded_vectors.is_empty() {
            self.add_hidden_fields(VectorsExcluded, features.excluded_vectors.clone());
        }
        if !features.rebuilt_vectors.is_empty() {
            self.add_altered_fields(VectorsRebuilt, features.rebuilt_vectors.clone(), Nothing);
        }
        // The server also filters the mapping for this user, so the fields that a write would erase are unknown.
        match features.field_security.as_ref().map(|filter| self.list_hidden_fields(filter)) {
            Some(Some(fields)) => self.add_altered_fields(FieldSecurity, fields, Writes),
            Some(None) => self.add_incompatibility(FieldSecurity, Vec::new(), Comparison),
            None => {}
        }
        features.pipelines.iter().for_each(|pipeline| self.add_pipeline(pipeline));
    }

    /// `None` if `filter` is an allow list and `document.fields` is not set, so that any source field may be hidden.
    fn list_hidden_fields(&self, filter: &FieldFilter) -> Option<Vec<String>> {
        let selected = self.document.fields.as_ref();
        let known = self.features.field_types.keys().chain(selected.into_iter().flatten());
        (selected.is_some() || !filter.is_allow_list())
            .then(|| filter.list_hidden_paths(known.map(String::as_str)))
    }

    /// For fields that no read returns. A write preserves one only if the source or a pipeline supplies it.
    fn add_hidden_fields(&mut self, cause: IncompatibilityCause, fields: Vec<String>) {
        let DocumentConfig { ignore, volatile, .. } = self.document;
        let computed = self.features.pipelines.iter().flat_map(|pipeline| &pipeline.effects.written);
        let sent =
            Vec::from_iter(fields.iter().filter(|field| !covers_field(computed.clone(), field)).cloned());
        // With an opaque field, a repair only deletes.
        let are_written = sent.iter().all(|field| {
            covers_field(volatile, field) && !covers_field(ignore, field)
                || is_opaque(self.document, self.features, field)
        });
        self.compatibility.required_fields.extend(sent);
        self.add_altered_fields(cause, fields, if are_written { Nothing } else { Writes });
    }

    /// For fields that are not returned as they were written. `otherwise` is blocked if none of them is compared.
    fn add_altered_fields(
        &mut self,
        cause: IncompatibilityCause,
        fields: Vec<String>,
        otherwise: BlockedOperation,
    ) {
        let is_compared = |field: &&String| is_compared(self.document, self.features, field);
        match Vec::from_iter(fields.iter().filter(is_compared).cloned()) {
            compared if compared.is_empty() => self.add_incompatibility(cause, fields, otherwise),
            compared => self.add_incompatibility(cause, compared, Comparison),
        }
    }

    fn add_pipeline(&mut self, IngestPipeline { name, effects, is_named, is_trusted }: &IngestPipeline) {
        let (name, fields) = (name.clone(), effects.list_changed_fields());
        if effects.redirects {
            let blocks = if *is_trusted { Writes } else { Comparison };
            self.add_incompatibility(RedirectingPipeline(name), Vec::new(), blocks);
        } else if effects.is_opaque {
            let blocks = if *is_trusted || *is_named { Nothing } else { Comparison };
            self.add_incompatibility(OpaquePipeline(name), fields, blocks);
        } else if *is_trusted {
            self.add_incompatibility(Pipeline(name), fields, Nothing);
        } else if !fields.is_empty() {
            self.add_altered_fields(Pipeline(name), fields, Nothing);
        }
    }

    fn add_incompatibility(
        &mut self,
        cause: IncompatibilityCause,
        fields: Vec<String>,
        blocks: BlockedOperation,
    ) {
        let index = self.index.to_owned();
        self.compatibility.incompatibilities.push(Incompatibility { index, cause, fields, blocks });
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::index::elasticsearch::compatibility::pipeline::PipelineEffects;
    use crate::index::elasticsearch::family::Family;

    fn build_features(settings: Value, mappings: Value) -> IndexFeatures {
        let member = serde_json::from_value(json!({"settings": settings})).unwrap();
        IndexFeatures::from_mapping(Family::OpenSearch, &member, &mappings)
    }

    fn build_inspection(features: IndexFeatures) -> Inspection {
        Inspection { indices: [("i".to_owned(), features)].into(), ..Inspection::default() }
    }

    fn build_pipeline(processor: Value, is_trusted: bool) -> IngestPipeline {
        let effects = PipelineEffects::from_definition(&json!({"processors": [processor]}));
        IngestPipeline { name: "p".to_owned(), effects, is_named: false, is_trusted }
    }

    fn check_features(
        features: IndexFeatures,
        document: &str,
    ) -> Vec<(IncompatibilityCause, BlockedOperation)> {
        let compatibility =
            build_inspection(features).check_compatibility(&toml::from_str(document).unwrap());
        compatibility.incompatibilities.into_iter().map(|each| (each.cause, each.blocks)).collect()
    }

    #[test]
    fn every_kind_of_rebuilt_source_blocks_comparison() {
        for (settings, mappings) in [
            (json!({}), json!({"_source": {"mode": "synthetic"}})),
            (json!({"index.mapping.source.mode": "SYNTHETIC"}), json!({})),
            (json!({"index.mode": "logsdb"}), json!({})),
            (json!({"index.derived_source.enabled": "true"}), json!({})),
        ] {
            assert_eq!(check_features(build_features(settings, mappings), ""), [(SourceRebuilt, Comparison)]);
        }
        let stored = json!({"index.mode": "logsdb", "index.mapping.source.mode": "STORED"});
        assert_eq!(check_features(build_features(stored, json!({})), ""), []);
    }

    #[test]
    fn index_and_source_modes_are_allowed_by_list() {
        let check_setting =
            |key: &str, mode| check_features(build_features(json!({key: mode}), json!({})), "");
        for mode in ["columnar", "logsdb_columnar", "future"] {
            assert_eq!(check_setting("index.mode", mode)[..1], [(IndexMode(mode.to_owned()), Comparison)]);
        }
        assert_eq!(check_setting("index.mode", "lookup"), []);
        let incompatibilities = check_setting("index.mapping.source.mode", "COLUMNAR_STORED");
        assert_eq!(incompatibilities, [(SourceRebuilt, Comparison)]);
    }

    #[test]
    fn semantic_fields_and_their_embeddings_are_computed() {
        let properties = json!({
            "a": {"type": "semantic_text"},
            "b": {"type": "semantic"},
            "c": {"properties": {"d": {"type": "semantic", "semantic_info_field_name": "info"}}},
        });
        let inspection = build_inspection(build_features(json!({}), json!({"properties": properties})));
        let computed = inspection.build_field_catalog(&DocumentConfig::default()).computed;
        assert_eq!(Vec::from_iter(computed), ["a", "b", "b_semantic_info", "c.d", "c.info"]);
    }

    #[test]
    fn a_pipeline_is_altering_only_if_it_may_change_a_compared_field() {
        let is_altering = |processor: Value, document| {
            let mut features = build_features(json!({}), json!({}));
            features.pipelines.push(build_pipeline(processor, true));
            let catalog = build_inspection(features).build_field_catalog(&toml::from_str(document).unwrap());
            catalog.has_altering_pipeline
        };
        assert!(is_altering(json!({"trim": {"field": "a"}}), ""));
        assert!(is_altering(json!({"script": {}}), "ignore = ['a']"));
        assert!(!is_altering(json!({"trim": {"field": "a"}}), "opaque = ['a']"));
    }

    #[test]
    fn opensearch_stores_sparse_vectors() {
        let mappings = json!({"properties": {"v": {"type": "sparse_vector"}}});
        let features = build_features(json!({"index.version.created": "137267827"}), mappings);
        assert_eq!(check_features(features, ""), []);
    }

    #[test]
    fn rounded_vectors_must_be_excluded_from_comparison() {
        let mappings = json!({"properties": {"a": {"properties": {"v": {"type": "knn_vector"}}}}});
        let features =
            || build_features(json!({"index.knn.derived_source.enabled": "true"}), mappings.clone());
        assert_eq!(check_features(features(), ""), [(VectorsRebuilt, Comparison)]);
        assert_eq!(check_features(features(), "ignore = ['a']"), [(VectorsRebuilt, Nothing)]);
    }

    #[test]
    fn an_allow_list_hides_neither_copies_nor_field_aliases() {
        let properties = json!({"a": {"copy_to": "all"}, "all": {"type": "text"}, "b": {"type": "alias"}});
        let features =
            || build_features(json!({}), json!({"_source": {"includes": ["a"]}, "properties": properties}));
        assert_eq!(check_features(features(), "fields = ['a']"), [(SourceFiltered, Nothing)]);
        assert_eq!(check_features(features(), "fields = ['a', 'c']"), [(SourceFiltered, Comparison)]);
        assert_eq!(check_features(features(), ""), [(SourceFiltered, Comparison)]);
    }

    #[test]
    fn an_excluded_field_that_a_pipeline_computes_does_not_block_writes() {
        let mut features = build_features(json!({}), json!({"_source": {"excludes": ["v"]}}));
        let processor = json!({"text_embedding": {"field_map": {"text": "v"}}});
        features.pipelines.push(build_pipeline(processor, false));
        assert!(check_features(features, "ignore = ['v']").iter().all(|(_, blocks)| *blocks == Nothing));
    }
}
