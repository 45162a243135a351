//! The sampled copies of the index, and the envelope that wraps their content.

use crate::commands::flat_document::FlatDocument;
use crate::commands::votes::{Votes, is_supermajority};
use crate::config::draft::Draft;
use crate::engine::sample::for_each_sampled_copy;
use crate::error::Result;
use crate::index::IndexReader;
use crate::model::records::get_custom_routing;
use crate::reconcile::compare::comparison::Versioning;
use crate::source::infer::RecordModel;

/// The only value of `document.envelope`. It describes the copies, so it can apply to any source.
const CONNECTOR_ENVELOPE: &str = "couchbase-connector";

pub struct SampledCopy {
    pub id: String,
    pub index: String,
    /// `None` if the copy is routed by its id.
    pub routing: Option<String>,
    pub version: u64,
    /// All of `_source`.
    pub body: FlatDocument,
    /// `body` without the envelope.
    pub content: FlatDocument,
}

pub struct IndexSample {
    pub copies: Vec<SampledCopy>,
    pub model: RecordModel,
    /// The field that has the connector's metadata.
    metadata_field: Option<String>,
    /// The content is under `doc`.
    is_wrapped: bool,
}

impl IndexSample {
    pub async fn read(index: &dyn IndexReader, model: RecordModel) -> Result<Self> {
        let mut copies = Vec::new();
        for_each_sampled_copy(index, |id, copy| {
            copies.push(SampledCopy {
                id: id.to_owned(),
                routing: get_custom_routing(id, copy.location.routing.as_deref()).map(String::from),
                index: copy.location.index,
                version: copy.version,
                body: FlatDocument::from_json(&copy.body),
                content: FlatDocument::default(),
            });
        })
        .await?;
        let metadata = Votes::from_iter(copies.iter().flat_map(find_metadata_field));
        let metadata_field =
            metadata.list_supermajorities(copies.len()).next().map(|(&name, _)| name.to_owned());
        let has_wrapper = |copy: &&SampledCopy| {
            let is_bare_envelope = model.has_bare_envelope && copy.body.top_level_names().count() == 1;
            copy.body.get("doc").is_some_and(|doc| doc.has_children)
                && (metadata_field.is_some() || is_bare_envelope)
        };
        let is_wrapped = is_supermajority(copies.iter().filter(has_wrapper).count(), copies.len());
        for copy in &mut copies {
            copy.content = match (&metadata_field, is_wrapped) {
                (_, true) => copy.body.strip_prefix("doc"),
                (Some(name), _) => copy.body.without_field(name),
                _ => copy.body.clone(),
            };
        }
        Ok(Self { copies, model, metadata_field, is_wrapped })
    }

    /// Converts a path of the content to a path of the whole copy.
    pub fn to_indexed_path(&self, field: &str) -> String {
        if self.is_wrapped { format!("doc.{field}") } else { field.to_owned() }
    }

    /// Returns the top-level fields that are not part of the envelope, such as those that a pipeline adds.
    pub fn list_fields_outside_envelope(&self) -> Vec<String> {
        let names =
            self.copies.iter().filter(|_| self.is_wrapped).flat_map(|copy| copy.body.top_level_names());
        let others = names.filter(|&name| name != "doc" && Some(name) != self.metadata_field.as_deref());
        Votes::from_iter(others).rank_by_count().map(|(&name, _)| name.to_owned()).collect()
    }

    pub fn infer_envelope(&self, draft: &mut Draft) {
        let comment = match (&self.metadata_field, self.is_wrapped) {
            (Some(name), _) => format!("Each copy has the connector's metadata in `{name}`."),
            (None, true) => "Each copy has the document under `doc`, and no metadata.".to_owned(),
            (None, false) => return,
        };
        draft.set_inferred("document.envelope", CONNECTOR_ENVELOPE, comment);
        let metadata_field = self.metadata_field.as_deref().unwrap_or_default();
        if metadata_field != "meta" {
            draft.set_inferred("document.metadata_field", metadata_field, "");
        }
        if !self.is_wrapped {
            draft.set_inferred("document.content_at_top_level", true, "");
        }
        if self.metadata_field.is_some() {
            let comment = "The connector wrote these copies, and it sends no versions.";
            draft.set_inferred("index.versioning", Versioning::Internal.to_string(), comment);
        }
    }
}

fn find_metadata_field(copy: &SampledCopy) -> Option<&str> {
    let mut names = copy.body.find_paths_with_value(&copy.id).filter_map(|path| path.strip_suffix(".id"));
    let has_key = |name: &str, key| copy.body.get(&format!("{name}.{key}")).is_some();
    names.find(|name| !name.contains('.') && ["cas", "rev", "vbucket"].iter().all(|key| has_key(name, key)))
}
