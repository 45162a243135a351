//! The data from which `init` infers a job's `[source]` keys.

use std::collections::HashMap;

use bytes::Bytes;

use crate::model::records::SourceDocument;

/// The source's records for a sample of the index's ids.
pub enum RecordSample {
    /// Each id is a record's key. `stamp.version` is the source's native version.
    Keyed(Vec<SourceDocument>),
    /// The id is one of the record's fields. `document_field` is the job's `source.document`.
    Candidates { candidates: Vec<IdCandidate>, document_field: Option<String> },
}

/// A column or field that may contain the index's ids.
#[derive(Debug, Default)]
pub struct IdCandidate {
    pub name: String,
    /// Whether its values are unique, according to an index or to the sample.
    pub is_unique: bool,
    /// The whole record as a JSON object, for each sampled id that the field contains.
    pub records: HashMap<String, Bytes>,
}

/// The structure of a source's records, which determines the keys that `init` infers.
#[derive(Clone, Copy, Debug)]
pub struct RecordModel {
    /// Whether the job has the key `source.id`. Otherwise the id is the record's key.
    pub has_id_field: bool,
    /// The name of a version that the database maintains. If it is set, the job has no key `source.version`.
    pub native_version: Option<&'static str>,
    /// Whether `source.version` and `source.updated_at` may be dotted paths.
    pub has_nested_stamps: bool,
    /// Whether `source.document` may name a string that contains JSON.
    pub has_json_text: bool,
    /// Whether an indexed copy whose only field is `doc` is in a connector's envelope.
    pub has_bare_envelope: bool,
    /// Additional advice for the case that no field contains the index's ids. It may be empty.
    pub missing_id_advice: &'static str,
}

impl RecordModel {
    /// JSON objects that contain their own id and stamps.
    pub const DEFAULT: Self = Self {
        has_id_field: true,
        native_version: None,
        has_nested_stamps: true,
        has_json_text: false,
        has_bare_envelope: false,
        missing_id_advice: "",
    };
}
