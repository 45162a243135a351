//! Index features that alter `_source`, hide data or prevent conditional writes.
//!
//! On such an index an audit would report false drift, and a repair would erase fields that it cannot read
//! or would never converge.

use crate::error::Error;
use crate::util::text::format_name_list;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Incompatibility {
    /// The concrete index.
    pub index: String,
    pub cause: IncompatibilityCause,
    /// The dotted paths of the affected fields, if they are known.
    pub fields: Vec<String>,
    pub blocks: BlockedOperation,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum IncompatibilityCause {
    SourceDisabled,
    /// The mapping has `_source.includes` or `_source.excludes`.
    SourceFiltered,
    /// Synthetic or derived `_source`.
    SourceRebuilt,
    /// An `index.mode` that is not known to return `_source` unchanged.
    IndexMode(String),
    /// The server computes embeddings for `fields`.
    SemanticFields,
    VectorsExcluded,
    /// Vectors are returned as the 32-bit floats that were indexed.
    VectorsRebuilt,
    /// An ingest pipeline that changes only `fields`.
    Pipeline(String),
    /// An ingest pipeline with unknown effects: it has a processor such as `script`, or the user cannot read it.
    OpaquePipeline(String),
    /// An ingest pipeline that changes a document's index, id, routing or version.
    RedirectingPipeline(String),
    FieldSecurity,
    DocumentSecurity,
    DataStream,
    NoSequenceNumbers,
    /// The job's alias has `is_write_index: false`, and `index.write_alias` is not set.
    ReadOnlyAlias,
}

/// What an incompatibility blocks for this job. Each variant also blocks those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BlockedOperation {
    /// The job accounts for the incompatibility.
    Nothing,
    Writes,
    /// Every depth except `counts`, since each confirms its drift candidates by their content.
    Comparison,
    Counts,
}

impl Incompatibility {
    /// A lower-case clause about the index.
    pub fn format_reason(&self) -> String {
        use IncompatibilityCause::*;
        let fields = match &self.fields[..] {
            [] => "fields".to_owned(),
            fields => format_name_list(fields),
        };
        match &self.cause {
            SourceDisabled => "the mapping disables `_source`".to_owned(),
            SourceFiltered => format!("the mapping excludes {fields} from `_source`"),
            SourceRebuilt => {
                "`_source` is synthetic or derived, which sorts arrays and rewrites values".to_owned()
            }
            IndexMode(mode) => format!(
                "the setting `index.mode` is `{mode}`, which is not known to return `_source` unchanged"
            ),
            SemanticFields => format!(
                "the server computes the semantic fields {fields}, so they are treated as `document.opaque`"
            ),
            ReadOnlyAlias => "the alias has `is_write_index: false`, so it rejects writes".to_owned(),
            VectorsExcluded => format!("the vectors {fields} are excluded from `_source`"),
            VectorsRebuilt => format!("the vectors {fields} are returned rounded to 32-bit floats"),
            Pipeline(name) => format!("the ingest pipeline `{name}` changes {fields}"),
            OpaquePipeline(name) => format!("the ingest pipeline `{name}` may change any field"),
            RedirectingPipeline(name) => {
                format!("the ingest pipeline `{name}` changes a document's index, id, routing or version")
            }
            FieldSecurity => format!("field-level security hides {fields} from this user"),
            DocumentSecurity => "document-level security hides documents from this user".to_owned(),
            DataStream => "the index belongs to a data stream, which rejects updates".to_owned(),
            NoSequenceNumbers => {
                "the index has no sequence numbers, so conditional writes are impossible".to_owned()
            }
        }
    }

    /// Whole sentences. `None` if the job already accounts for the incompatibility.
    pub fn get_advice(&self) -> Option<&'static str> {
        use BlockedOperation::*;
        use IncompatibilityCause::*;
        Some(match (&self.cause, self.blocks) {
            (_, Nothing) => return None,
            (FieldSecurity | DocumentSecurity, _) => "Connect as a user who can read the whole index.",
            (ReadOnlyAlias, _) => "Set `index.write_alias` to the alias that the indexer writes through.",
            (SourceDisabled | SourceRebuilt | IndexMode(_), _) => {
                "Only `audit --depth counts` works until the index stores its `_source`."
            }
            (SourceFiltered, Comparison) if self.fields.is_empty() => {
                "List the indexed fields in `document.fields`."
            }
            (SourceFiltered | VectorsExcluded, Writes) => {
                "A write would erase these fields without being detected. If the source has them, list them in \
                 `document.volatile` and not in `document.ignore`."
            }
            (SourceFiltered | VectorsExcluded | VectorsRebuilt, _) => {
                "List these fields in `document.volatile` if the source has them, and otherwise in `document.ignore`."
            }
            (Pipeline(_), _) => {
                "List these fields in `document.ignore` or `document.volatile`. Alternatively, make the same \
                 changes in `document.transform` and set `index.trust_pipelines = true`."
            }
            (OpaquePipeline(_) | RedirectingPipeline(_), Comparison) => {
                "Account for its changes in `document.transform`, `document.ignore` and `document.volatile`, \
                 then set `index.trust_pipelines = true`."
            }
            (_, _) => "Only `audit` works on this index.",
        })
    }

    pub(super) fn to_error(&self, operation: BlockedOperation) -> Error {
        let participle = if operation == BlockedOperation::Writes { "repaired" } else { "audited" };
        let cause = format!("`{}` cannot be {participle}: {}", self.index, self.format_reason());
        Error { advice: self.get_advice().map(String::from), ..Error::job("index.alias", cause) }
    }
}
