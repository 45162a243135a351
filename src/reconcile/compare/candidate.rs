//! Classifies an id from the scans, and rechecks the ids that differ.
//!
//! A difference in the scan is only a drift candidate. It becomes a finding when two reads, `compare.settle`
//! apart, show that the live indexer did not apply the state that the source had at the first read.

use std::cmp::Ordering;

use serde::{Deserialize, Serialize};

use super::comparison::Comparison;
use super::digest::{Content, DocumentDigest};
use super::lookup_result::{LookupResult, Verdict};
use crate::model::finding::DriftKind;
use crate::model::invalidation::PendingInvalidation;
use crate::model::records::{IndexLocation, Membership, Revision};
use crate::model::stamp::{SharedStamps, Stamp};
use crate::reconcile::ledger::RevisionPair;

/// The maximum number of rechecks, each after `compare.settle`. An id that is still undecided is
/// `inconclusive`.
pub const MAX_RECHECKS: usize = 3;

/// The classification of one id from the scans alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScanVerdict {
    /// The stamps agree, and the content was not compared.
    StampsAgree,
    ContentAgrees,
    OnlyStampsDiffer,
    Newer,
    /// The transform drops it, and the index does not have it.
    Excluded,
    Candidate,
}

/// With `by_stamps`, equal stamps are sufficient even if the scans read the bodies. `has_whole_seconds` means
/// that the index stores update times without fractions of a second.
pub fn classify_scan_entries(
    comparison: &Comparison,
    by_stamps: bool,
    has_whole_seconds: bool,
    sources: &[DocumentDigest],
    copies: &[DocumentDigest],
) -> ScanVerdict {
    match (sources, copies) {
        ([DocumentDigest { content: Content::Unreadable, .. }] | [_, _, ..], _) => ScanVerdict::Candidate,
        (_, [copy]) if comparison.is_newer_than_source(copy.stamp) => ScanVerdict::Newer,
        ([DocumentDigest { content: Content::Dropped, .. }], []) => ScanVerdict::Excluded,
        ([source], [copy]) if !comparison.is_ahead(source.stamp, copy.stamp) => {
            let same_content = matches!(source.content, Content::Hashed(_)) && source.content == copy.content;
            let agree = if has_whole_seconds { SharedStamps::nearly_agree } else { SharedStamps::agree };
            match agree(comparison.shared_stamps, source.stamp, copy.stamp) {
                Some(true) if by_stamps => ScanVerdict::StampsAgree,
                Some(false) if !comparison.opaque_fields.is_empty() => ScanVerdict::Candidate,
                Some(false) if same_content => ScanVerdict::OnlyStampsDiffer,
                _ if same_content => ScanVerdict::ContentAgrees,
                _ => ScanVerdict::Candidate,
            }
        }
        _ => ScanVerdict::Candidate,
    }
}

/// An id to look up, with what is already known about it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LookupRequest {
    pub id: String,
    /// The locations where a copy was seen, or may have been written.
    pub locations: Vec<IndexLocation>,
    /// The scan found at most one copy, and no copy with a routing.
    pub is_single_unrouted_copy: bool,
    /// A repair wrote this id, so its copy may be deleted regardless of `repair.orphans`.
    pub is_journaled: bool,
    /// The previous run left a finding for this id open, so its content is compared at any depth.
    pub is_open_finding: bool,
    pub pending_invalidation: PendingInvalidation,
    /// The revision of a copy that a repair created, and that may be outside the alias's filter.
    pub created: Option<Revision>,
    /// The revisions from the scans, if the lookup is to check or write a ledger record.
    pub revision_pair: Option<RevisionPair>,
}

impl LookupRequest {
    pub fn new(id: impl Into<String>) -> Self {
        Self { id: id.into(), ..Self::default() }
    }

    pub fn add_locations(&mut self, locations: impl IntoIterator<Item = IndexLocation>) {
        self.locations.extend(locations);
        self.locations.sort();
        self.locations.dedup();
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DriftCandidate {
    pub request: LookupRequest,
    pub source: Option<DocumentDigest>,
    pub copy: Option<DocumentDigest>,
    /// The sample found this candidate, so it counts towards the estimate of the remaining drift.
    pub is_sampled: bool,
    /// The revisions of the copies, if the digests come from a real-time lookup. `None` after a scan, whose two
    /// snapshots were taken at different times.
    pub revisions: Option<Vec<Revision>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecheckResult {
    /// No drift, for the reason given.
    Cleared(Verdict),
    /// The copy has reached the source's state at the previous read, and the source has changed again since.
    CaughtUp,
    /// The evidence is insufficient. The next recheck compares against this read.
    Undecided,
    Confirmed(DriftKind),
}

impl DriftCandidate {
    pub fn from_lookup(lookup: &LookupResult, mut request: LookupRequest, is_sampled: bool) -> Self {
        request.add_locations(lookup.list_locations());
        Self {
            request,
            source: lookup.get_source_digest(),
            copy: get_first_copy_digest(lookup),
            is_sampled,
            revisions: Some(lookup.list_revisions()),
        }
    }

    pub fn was_hashed(&self) -> bool {
        [self.source, self.copy]
            .iter()
            .all(|side| matches!(side, Some(DocumentDigest { content: Content::Hashed(_), .. })))
    }

    /// `lookup` must be at least `compare.settle` later than this candidate's reads. `is_last` means that no
    /// further recheck follows.
    pub fn recheck(&self, lookup: &LookupResult, comparison: &Comparison, is_last: bool) -> RecheckResult {
        let kind = match lookup.get_verdict(comparison) {
            Verdict::Drift(kind) => kind,
            verdict => return RecheckResult::Cleared(verdict),
        };
        let may_have_left_alias = kind == DriftKind::Orphaned
            && lookup.copies().all(|hashed_copy| hashed_copy.copy.membership == Membership::Unknown);
        let has_same_source_digest = is_same_digest(self.source, lookup.get_source_digest());
        let has_same_copy_digest = is_same_digest(self.copy, get_first_copy_digest(lookup));
        let is_confirmed = match &self.revisions {
            _ if may_have_left_alias => false,
            _ if kind == DriftKind::Unreadable && self.source.is_some() => true,
            _ if has_same_source_digest && self.shows_unchanged_source(lookup, kind) => true,
            None => false,
            // Absence has no revision: the indexer may have created the copy and deleted it again.
            Some(revisions) if revisions.is_empty() && lookup.get_first_copy().is_none() => is_last,
            Some(revisions) if *revisions == lookup.list_revisions() && has_same_copy_digest => true,
            Some(_) if self.has_caught_up(lookup, comparison) => return RecheckResult::CaughtUp,
            Some(_) => self.is_still_older(lookup, comparison),
        };
        if is_confirmed { RecheckResult::Confirmed(kind) } else { RecheckResult::Undecided }
    }

    /// Whether the stamps of the two sides differ, and neither has changed since the previous read.
    pub fn is_unchanged_in(&self, lookup: &LookupResult) -> bool {
        let stamps =
            |source: Option<DocumentDigest>, copy: Option<DocumentDigest>| Some((source?.stamp, copy?.stamp));
        let before = stamps(self.source, self.copy).filter(|(source, copy)| source != copy);
        before.is_some() && before == stamps(lookup.get_source_digest(), get_first_copy_digest(lookup))
    }

    /// Whether two equal source digests prove that the source did not change, and that this drift is not new.
    fn shows_unchanged_source(&self, lookup: &LookupResult, kind: DriftKind) -> bool {
        let is_stamped = self.source.is_some_and(|source| source.stamp != Stamp::default());
        let content_is_new = kind == DriftKind::Mismatched && self.revisions.is_none() && !self.was_hashed();
        // Without a stamp, the source may have changed and then changed back. A changed copy is a sign of that.
        let was_id_only = self.copy == Some(DocumentDigest::ID_ONLY);
        let has_copy_changed = was_id_only
            || !lookup.copies().any(|hashed_copy| is_same_digest(self.copy, Some(hashed_copy.digest)));
        let may_have_changed_back =
            !is_stamped && has_copy_changed && (self.copy.is_some() || kind != DriftKind::Missing);
        !content_is_new && !may_have_changed_back
    }

    fn has_caught_up(&self, lookup: &LookupResult, comparison: &Comparison) -> bool {
        let Some(source) = self.source.filter(|source| source.content != Content::Dropped) else {
            return lookup.get_first_copy().is_none();
        };
        let is_as_new = |copy: DocumentDigest| {
            copy.content == source.content
                || comparison.shared_stamps.compare(copy.stamp, source.stamp).is_some_and(Ordering::is_ge)
        };
        lookup.get_only_copy().is_some_and(|hashed_copy| is_as_new(hashed_copy.digest))
    }

    fn is_still_older(&self, lookup: &LookupResult, comparison: &Comparison) -> bool {
        let (Some(first), Some(now)) = (self.source, &lookup.source) else { return false };
        let is_older = |stamp| comparison.shared_stamps.compare(stamp, first.stamp) == Some(Ordering::Less);
        // The version of a row may restart if the row was deleted and inserted again.
        !is_older(now.stamp)
            && lookup.get_first_copy().is_some()
            && lookup.copies().all(|hashed_copy| is_older(hashed_copy.digest.stamp))
    }
}

fn get_first_copy_digest(lookup: &LookupResult) -> Option<DocumentDigest> {
    Some(lookup.get_first_copy()?.digest)
}

fn is_same_digest(before: Option<DocumentDigest>, now: Option<DocumentDigest>) -> bool {
    match (before, now) {
        (Some(before), Some(now)) => {
            before.stamp == now.stamp && (before.content == Content::Unread || before.content == now.content)
        }
        _ => before == now,
    }
}
