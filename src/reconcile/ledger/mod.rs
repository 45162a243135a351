//! Records which documents a run verified, so that the next run can skip their bodies.
//!
//! A verified record has the source's change token and the copy's revision, both from the read that found the
//! contents equal. While neither changes, the contents are still equal.
//!
//! The types here are stored with postcard, so the order of their fields is a stored format (`docs/ledger.md`).

pub mod file;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::compare::documents::HashedCopy;
use super::compare::lookup_result::LookupResult;
use crate::document::canonical;
use crate::model::records::{Membership, Revision};
use crate::model::stamp::Stamp;

/// The conditions under which a ledger's records are valid. The last three fields are hashes of descriptions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LedgerIdentity {
    canonical_form: u32,
    projection: u64,
    source: u64,
    index: u64,
}

impl LedgerIdentity {
    pub fn new(projection: &str, source: &str, index: &str) -> Self {
        let [projection, source, index] = [projection, source, index].map(|text| xxh3_64(text.as_bytes()));
        Self { canonical_form: canonical::CANONICAL_FORM_VERSION, projection, source, index }
    }

    /// Returns the reason why a ledger with the `earlier` identity is no longer valid.
    fn find_change_since(&self, earlier: &Self) -> Option<&'static str> {
        let changes = [
            (
                self.canonical_form != earlier.canonical_form,
                "this release of trueup uses another canonical form",
            ),
            (self.projection != earlier.projection, "the job's projection has changed"),
            (self.source != earlier.source, "the source's identity, history or columns have changed"),
            (self.index != earlier.index, "the index's identity, history, mapping or alias has changed"),
        ];
        changes.into_iter().find_map(|(has_changed, reason)| has_changed.then_some(reason))
    }
}

/// Identifies one state of one copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CopyRevision {
    /// See [`hash_location`]. The location determines the shard, in which `revision` identifies one write.
    pub location_hash: u32,
    pub revision: Revision,
    /// The shard's position among the alias's shards, if the copy came from a scan of the whole shard.
    pub shard: Option<u32>,
}

/// 32 bits are enough, because the hash only distinguishes the few copies of one id.
pub fn hash_location(index: &str, routing: Option<&str>) -> u32 {
    let index_hash = xxh3_64(index.as_bytes());
    routing.map_or(index_hash, |routing| xxh3_64_with_seed(routing.as_bytes(), index_hash)) as u32
}

/// Everything that a scan without bodies reads about a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CopyMetadata {
    pub copy_revision: CopyRevision,
    pub is_routed: bool,
    pub stamp: Stamp,
}

/// Every copy has a record, verified or not, so that the ledger can replace the scan of a shard.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LedgerRecord<'a> {
    pub id: &'a str,
    /// `None` for a document that the transform drops.
    pub copy: Option<CopyMetadata>,
    /// The source's change token when the two sides were verified as equal.
    pub verified_token: Option<u64>,
}

/// The source token and the copy revision that the scans read, for an id with at most one copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RevisionPair {
    pub token: u64,
    pub copy: Option<CopyMetadata>,
}

impl RevisionPair {
    /// Whether `lookup` read exactly these revisions, so that its verdict applies to them.
    pub fn matches_lookup(&self, lookup: &LookupResult) -> bool {
        let copies = lookup.copies().map(|HashedCopy { copy, .. }| {
            let location_hash = hash_location(&copy.location.index, copy.location.routing.as_deref());
            (copy.membership == Membership::Inside).then_some((location_hash, copy.revision))
        });
        let scanned = self.copy.map(|copy| copy.copy_revision);
        lookup.source.as_ref().is_some_and(|document| document.token == Some(self.token))
            && copies.eq(scanned.map(|scanned| Some((scanned.location_hash, scanned.revision))))
    }
}

/// Detects changes to a shard. A delete lowers the count, a write raises the sum, and a new primary that reuses
/// the sequence number of a lost write has a higher term.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShardSummary {
    pub document_count: u64,
    pub seq_no_sum: u64,
    pub max_revision: Option<Revision>,
}

impl ShardSummary {
    pub fn from_revision(revision: Revision) -> Self {
        Self { document_count: 1, seq_no_sum: revision.seq_no.unsigned_abs(), max_revision: Some(revision) }
    }

    pub fn merge(&mut self, other: Self) {
        self.document_count += other.document_count;
        self.seq_no_sum = self.seq_no_sum.saturating_add(other.seq_no_sum);
        self.max_revision = self.max_revision.max(other.max_revision);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_canonical_form_invalidates_a_ledger() {
        let identity = LedgerIdentity::new("projection", "source", "index");
        assert_eq!(identity.find_change_since(&identity), None);
        let earlier = LedgerIdentity { canonical_form: 0, ..identity };
        assert!(identity.find_change_since(&earlier).unwrap().contains("another canonical form"));
    }
}
