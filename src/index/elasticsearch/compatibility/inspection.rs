//! Reads the mappings, ingest pipelines and security grants of an alias, once for each connection.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::try_join_all;
use serde_json::Value;

use super::features::{IndexFeatures, IngestPipeline};
use super::pipeline::PipelineEffects;
use super::security::fetch_grants;
use crate::error::Result;
use crate::index::elasticsearch::alias::{Alias, MemberIndex};
use crate::index::elasticsearch::config::IndexConfig;
use crate::index::elasticsearch::family::Family;
use crate::index::elasticsearch::http::{Client, encode_segment};
use crate::index::mapping::Mapping;

#[derive(Default)]
pub struct Inspection {
    pub(super) indices: BTreeMap<String, IndexFeatures>,
    pub mappings: BTreeMap<String, Mapping>,
    /// The unmodified reply to `GET _mapping`, which is part of the ledger's identity.
    pub mapping_reply: Value,
}

impl Inspection {
    pub async fn fetch(client: &Client, family: Family, alias: &Alias, config: &IndexConfig) -> Result<Self> {
        let list_names = |member| list_pipeline_names(member, config);
        let pipelines = BTreeSet::from_iter(alias.members.values().flat_map(list_names));
        let path = format!("{}/_mapping", encode_segment(&alias.name));
        let (mapping_reply, grants, effects) = futures::try_join!(
            client.get_json::<Value>(&path),
            fetch_grants(client, family),
            try_join_all(pipelines.iter().map(|name| fetch_pipeline_effects(client, name))),
        )?;
        let effects = BTreeMap::from_iter(pipelines.into_iter().zip(effects));
        let (mut indices, mut mappings) = (BTreeMap::new(), BTreeMap::new());
        for (index, member) in &alias.members {
            let mapping = &mapping_reply[index]["mappings"];
            let mut features = IndexFeatures::from_mapping(family, member, mapping);
            // With several indices, `index.target` names a concrete index for each missing document.
            features.has_read_only_alias = alias.members.len() == 1
                && alias.find_write_index().is_none()
                && config.write_alias.is_none();
            features.apply_grants(&grants, [index, &alias.name]);
            features.pipelines.extend(list_names(member).map(|name| IngestPipeline {
                name: name.to_owned(),
                effects: effects.get(name).cloned().unwrap_or_else(PipelineEffects::unknown),
                is_named: config.pipeline.as_deref() == Some(name),
                is_trusted: config.trust_pipelines,
            }));
            indices.insert(index.clone(), features);
            let ignores_malformed = member.get_setting("index.mapping.ignore_malformed") == Some("true");
            mappings.insert(index.clone(), Mapping::new(mapping.clone(), ignores_malformed));
        }
        Ok(Self { indices, mappings, mapping_reply })
    }

    /// The pipelines that a write to `index` passes through, in order.
    pub fn list_pipelines(&self, index: &str) -> Vec<&str> {
        let pipelines = self.indices.get(index).into_iter().flat_map(|features| &features.pipelines);
        pipelines.map(|pipeline| pipeline.name.as_str()).collect()
    }

    pub fn has_sequence_numbers(&self) -> bool {
        !self.indices.values().any(|features| features.has_no_sequence_numbers)
    }
}

fn list_pipeline_names<'a>(
    member: &'a MemberIndex,
    config: &'a IndexConfig,
) -> impl Iterator<Item = &'a str> {
    let first = config.pipeline.as_deref().or(member.get_setting("index.default_pipeline"));
    first.into_iter().chain(member.get_setting("index.final_pipeline")).filter(|name| *name != "_none")
}

/// The effects are unknown if the user lacks the cluster privilege to read the pipeline.
async fn fetch_pipeline_effects(client: &Client, name: &str) -> Result<PipelineEffects> {
    let definitions = client.get_json_or_null(&format!("_ingest/pipeline/{}", encode_segment(name))).await?;
    Ok(definitions.get(name).map_or_else(PipelineEffects::unknown, PipelineEffects::from_definition))
}
