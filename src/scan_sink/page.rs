//! Converts the documents of one scan page into join entries.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;

use crate::document::json::Node;
use crate::error::Result;
use crate::model::partition::Partition;
use crate::model::records::SourceDocument;
use crate::model::stamp::Stamp;
use crate::reconcile::compare::comparison::{Buffers, Comparison};
use crate::reconcile::compare::digest::{Content, DocumentDigest};
use crate::reconcile::join::{EncodedEntries, EntryOrigin, JoinEntry};
use crate::reconcile::ledger::{CopyMetadata, CopyRevision, LedgerRecord};

/// What a scan delivers in addition to ids and stamps.
#[derive(Clone, Debug, Default)]
pub struct ScanOptions {
    pub include_bodies: bool,
    /// Deliver the source's change tokens and the copies' revisions.
    pub include_revisions: bool,
    /// Scan only this partition. A source splits its ids by any rule that depends on the id alone, and the
    /// index splits its shards.
    pub partition: Option<Partition>,
    /// The positions of the shards whose entries come from the ledger instead of the scan.
    pub skipped_shards: BTreeSet<u32>,
}

/// Counts the update times that have a fraction of a second.
#[derive(Clone, Copy, Default, derive_more::AddAssign)]
pub(super) struct SubsecondCounts {
    pub source_documents: u64,
    pub in_source: u64,
    pub in_index: u64,
}

/// A source document's body, as far as the scan read it.
#[derive(Clone, Copy)]
pub enum ScannedBody<'a> {
    Unread,
    Json(&'a [u8]),
    /// The recheck reports the reason.
    Unreadable,
}

impl<'a> ScannedBody<'a> {
    /// For a source whose documents may have no body at all.
    pub fn new(include_body: bool, json: Option<&'a [u8]>) -> Self {
        if include_body { json.map_or(Self::Unreadable, Self::Json) } else { Self::Unread }
    }
}

/// What a page produces in addition to its join entries.
#[derive(Default)]
pub(super) struct PageOutput {
    pub document_count: u64,
    pub source_ids: Vec<String>,
    /// If set, source documents are collected here instead of being hashed.
    pub forwarded: Option<Vec<SourceDocument>>,
    pub subsecond_counts: SubsecondCounts,
}

pub struct ScanPage {
    pub(super) comparison: Arc<Comparison>,
    pub(super) options: Arc<ScanOptions>,
    pub(super) stream_id: u32,
    pub(super) entries: EncodedEntries,
    pub(super) buffers: Buffers,
    pub(super) output: PageOutput,
}

impl ScanPage {
    /// `token` is described at [`SourceDocument::token`].
    pub fn add_source_document(
        &mut self,
        id: &str,
        stamp: Stamp,
        token: Option<u64>,
        body: ScannedBody<'_>,
    ) -> Result<()> {
        if let Some(forwarded) = &mut self.output.forwarded {
            self.output.document_count += 1;
            let body = match body {
                ScannedBody::Json(body) => Ok(Bytes::copy_from_slice(body)),
                _ => Err(String::new()),
            };
            let id = id.to_owned();
            forwarded.push(SourceDocument { id, stamp, token, changed_at: None, body, metadata: None });
            return Ok(());
        }
        let content = match body {
            ScannedBody::Unread => Content::Unread,
            ScannedBody::Json(body) => self.comparison.hash_source_body(id, body, &mut self.buffers),
            ScannedBody::Unreadable => Content::Unreadable,
        };
        self.output.source_ids.extend(self.options.partition.map(|_| id.to_owned()));
        let token = token.filter(|_| self.options.include_revisions);
        self.push(id, EntryOrigin::Source { token }, DocumentDigest { stamp, content })
    }

    /// A copy that `index.target` would put in another index is not hashed, so it becomes a drift candidate.
    pub fn add_copy(
        &mut self,
        (index, id, routing): (&str, &str, Option<&str>),
        stamp: Stamp,
        revision: Option<CopyRevision>,
        body: Option<Node<'_>>,
    ) -> Result<()> {
        let body = body.filter(|body| !self.comparison.is_off_target(index, id, *body));
        let content = body.map_or(Content::Unread, |body| {
            self.comparison.hash_copy(id, routing, body, &mut self.buffers.canonical)
        });
        let revision = revision.filter(|_| self.options.include_revisions);
        let origin = EntryOrigin::Index { is_routed: routing.is_some(), revision, verified_token: None };
        self.push(id, origin, DocumentDigest { stamp, content })
    }

    /// `get_field` returns a field of the copy, from its body or from a doc value.
    pub fn read_index_stamp<'n>(
        &self,
        version: Option<u64>,
        get_field: impl Fn(&str) -> Option<Node<'n>>,
    ) -> Stamp {
        self.comparison.read_index_stamp(version, get_field)
    }

    pub fn add_open_finding(&mut self, id: &str) -> Result<()> {
        self.push(id, EntryOrigin::OpenFinding, DocumentDigest::ID_ONLY)
    }

    pub fn add_ledger_record(
        &mut self,
        LedgerRecord { id, copy, verified_token }: LedgerRecord<'_>,
    ) -> Result<()> {
        let replaces_scan = |copy: &CopyMetadata| {
            copy.copy_revision.shard.is_some_and(|shard| self.options.skipped_shards.contains(&shard))
        };
        let (origin, stamp) = match (copy.filter(replaces_scan), verified_token) {
            (Some(CopyMetadata { copy_revision: revision, is_routed, stamp }), _) => {
                (EntryOrigin::Index { is_routed, revision: Some(revision), verified_token }, stamp)
            }
            (None, Some(token)) => (
                EntryOrigin::Ledger { token, revision: copy.map(|copy| copy.copy_revision) },
                Stamp::default(),
            ),
            (None, None) => return Ok(()),
        };
        self.push(id, origin, DocumentDigest { stamp, content: Content::Unread })
    }

    fn push(&mut self, id: &str, origin: EntryOrigin, digest: DocumentDigest) -> Result<()> {
        self.output.document_count += 1;
        let has_fraction =
            u64::from(digest.stamp.get_update_millis().is_some_and(|millis| millis % 1_000 != 0));
        if let EntryOrigin::Source { .. } = origin {
            self.output.subsecond_counts.source_documents += 1;
            self.output.subsecond_counts.in_source += has_fraction;
        } else {
            self.output.subsecond_counts.in_index += has_fraction;
        }
        self.entries.push(&JoinEntry { id, stream_id: self.stream_id, origin, digest })
    }
}
