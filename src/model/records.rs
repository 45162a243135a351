//! The documents that a run reads from the source and the index, and the writes that it sends to the index.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::stamp::Stamp;
use crate::document::envelope::Metadata;
use crate::util::time::Timestamp;

/// The index accepts ids of 1 to 512 bytes. A single invalid id would fail a whole request.
pub fn is_indexable(id: &str) -> bool {
    (1..=512).contains(&id.len())
}

/// Samples and partitions depend on this hash, so changing it would restart every job's sample rotation.
pub fn hash_id(id: &str) -> u64 {
    xxh3_64(id.as_bytes())
}

/// Returns `routing` unless it equals `id`, which is the index's default routing.
pub fn get_custom_routing<'a>(id: &str, routing: Option<&'a str>) -> Option<&'a str> {
    routing.filter(|routing| *routing != id)
}

/// A source document from a real-time read.
#[derive(Clone, Debug)]
pub struct SourceDocument {
    pub id: String,
    pub stamp: Stamp,
    /// The change token, if the source has one. It changes with every write to the document.
    pub token: Option<u64>,
    /// When the document last changed, if the source records that.
    pub changed_at: Option<Timestamp>,
    /// The JSON text, or the reason why the document is unreadable.
    pub body: Result<Bytes, String>,
    /// The source's metadata, if the job's envelope includes it.
    pub metadata: Option<Box<Metadata>>,
}

/// A concrete index and a routing. One id can have a copy at each location.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct IndexLocation {
    pub index: String,
    pub routing: Option<String>,
}

/// Identifies one write to one shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Revision {
    pub seq_no: i64,
    pub primary_term: i64,
}

impl Revision {
    /// The revision that an index without sequence numbers reports.
    pub const NONE: Self = Self { seq_no: -2, primary_term: 0 };
}

/// Whether a copy matches the alias's filter, which a real-time read does not apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Membership {
    Inside,
    Outside,
    /// The copy was written after the last refresh, so no search can test the filter yet.
    Unknown,
}

/// An indexed document from a real-time read.
#[derive(Clone, Debug)]
pub struct IndexCopy {
    /// Has the routing that the copy was written with, which may differ from the routing of the lookup.
    pub location: IndexLocation,
    pub version: u64,
    pub revision: Revision,
    pub membership: Membership,
    pub body: Bytes,
}

/// The indices behind an alias, and how writes reach them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AliasTopology {
    /// The name in the job: an alias, or else the one concrete index.
    pub name: String,
    /// Sorted by name.
    pub indices: Vec<String>,
    pub write_index: Option<String>,
    /// The alias through which a missing document is created, if it is not `name`.
    pub write_alias: Option<String>,
    /// The routing that the alias applies to every write.
    pub routing: Option<String>,
    pub shard_count: u64,
    pub fields: FieldCatalog,
}

/// Field properties from the mappings and the ingest pipelines of an alias, by dotted path.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FieldCatalog {
    /// The `format` of each date field, or `None` if it has the default format.
    pub date_formats: BTreeMap<String, Option<String>>,
    pub vectors: BTreeSet<String>,
    /// The fields that an ingest pipeline writes.
    pub pipeline_outputs: BTreeSet<String>,
    /// An ingest pipeline may change a compared field.
    pub has_altering_pipeline: bool,
    /// An ingest pipeline may write other fields than `pipeline_outputs`.
    pub has_opaque_pipeline: bool,
    /// The fields that the server computes from others, such as semantic fields. They count as `document.opaque`.
    pub computed: BTreeSet<String>,
}

impl AliasTopology {
    pub fn is_alias(&self) -> bool {
        !self.indices.contains(&self.name)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Write {
    pub id: String,
    pub location: IndexLocation,
    /// `location.index` is an alias, and the write must fail if it is no longer one.
    pub through_alias: bool,
    pub condition: WriteCondition,
    /// JSON on one line, or `None` to delete.
    pub body: Option<Bytes>,
}

/// The optimistic concurrency check of a write. Every write has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteCondition {
    /// `create`
    Absent,
    /// `if_seq_no` and `if_primary_term`
    Unchanged(Revision),
    /// `version_type=external`
    External(u64),
    /// `version_type=external_gte`
    ExternalGte(u64),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WriteResult {
    Applied(Revision),
    /// The write's condition was not met.
    Conflict,
    /// Not applied, and a retry would fail too.
    Rejected(String),
    /// Not applied. All writes fail until a write block is removed or a privilege is granted.
    Blocked(String),
    /// Not applied, but a retry may succeed.
    Retryable(String),
    /// The write may have been applied, or may still be applied later.
    Unknown(String),
}
