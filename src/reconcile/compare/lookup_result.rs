//! The result of real-time reads of one id from the index and the source, and the verdict on it.

use std::sync::Arc;

use itertools::Itertools;

use super::comparison::Comparison;
use super::digest::{Content, DocumentDigest};
use super::documents::{ExpectedDocument, ExpectedState, HashedCopy};
use crate::document::diff::{Difference, list_differences};
use crate::document::json::{Node, Parser};
use crate::model::finding::{DriftKind, FieldValues, Finding, Outcome};
use crate::model::records::{AliasTopology, IndexLocation, Membership, Revision, SourceDocument};
use crate::model::stamp::Stamp;
use crate::util::text::truncate_chars;

/// Bounds the size of a finding for a document with many keys.
const MAX_FIELDS: usize = 100;
const MAX_VALUE_CHARS: usize = 200;

pub const AHEAD_DETAIL: &str = "the index's version is above the source's, so the index rejects the indexer's \
                                writes. No write can lower a version, so rebuild the index (`trueup rebuild`)";

/// The index is always read before the source.
#[derive(Clone, Debug)]
pub struct LookupResult {
    pub id: String,
    pub source: Option<SourceDocument>,
    pub expected: ExpectedState,
    /// Every copy that was found, including those outside the alias's filter.
    pub all_copies: Vec<HashedCopy>,
    /// The source transactions that were open between the index read and the source read. Any of them may have
    /// written or deleted a copy for uncommitted data.
    pub open_transactions: Arc<[String]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Agrees,
    /// The stamps differ, but the compared fields are equal.
    OnlyStampsDiffer,
    /// The copy was updated after the source's `as_of`.
    Newer,
    Drift(DriftKind),
}

impl LookupResult {
    /// The copies that are, or may be, inside the alias's filter.
    pub fn copies(&self) -> impl Iterator<Item = &HashedCopy> {
        self.all_copies.iter().filter(|hashed_copy| hashed_copy.copy.membership != Membership::Outside)
    }

    pub fn get_first_copy(&self) -> Option<&HashedCopy> {
        self.copies().next()
    }

    /// Returns `None` unless the alias has exactly one copy.
    pub fn get_only_copy(&self) -> Option<&HashedCopy> {
        self.copies().exactly_one().ok()
    }

    pub fn get_source_stamp(&self) -> Option<Stamp> {
        Some(self.source.as_ref()?.stamp)
    }

    pub fn get_source_body(&self) -> Option<&[u8]> {
        self.source.as_ref()?.body.as_deref().ok()
    }

    /// The result changes with every write to any copy.
    pub fn list_revisions(&self) -> Vec<Revision> {
        self.copies().map(|hashed_copy| hashed_copy.copy.revision).sorted_unstable().collect()
    }

    pub fn list_locations(&self) -> Vec<IndexLocation> {
        self.all_copies.iter().map(|hashed_copy| hashed_copy.copy.location.clone()).collect()
    }

    pub fn get_expected_document(&self) -> Option<&ExpectedDocument> {
        match &self.expected {
            ExpectedState::Present(expected) => Some(expected),
            _ => None,
        }
    }

    /// Returns the expected document if the alias has exactly one copy, and that copy is correct.
    pub fn get_document_if_indexed(&self) -> Option<&ExpectedDocument> {
        let expected = self.get_expected_document()?;
        self.get_only_copy()?.is_correct(expected).then_some(expected)
    }

    pub fn has_both_bodies(&self) -> bool {
        self.get_expected_document().is_some() && self.get_first_copy().is_some()
    }

    pub fn get_source_digest(&self) -> Option<DocumentDigest> {
        let content = match &self.expected {
            ExpectedState::Absent => return None,
            ExpectedState::Dropped => Content::Dropped,
            ExpectedState::Unreadable(_) => Content::Unreadable,
            ExpectedState::Present(expected) => Content::Hashed(expected.fingerprint),
        };
        Some(DocumentDigest { stamp: self.get_source_stamp()?, content })
    }

    /// Returns `None` unless each side has the id exactly once, and the id has a stamp.
    pub fn stamps_agree(&self, comparison: &Comparison) -> Option<bool> {
        comparison.shared_stamps.nearly_agree(self.get_source_stamp()?, self.get_only_copy()?.digest.stamp)
    }

    pub fn is_ahead(&self, comparison: &Comparison) -> bool {
        let source = self.get_source_stamp().unwrap_or_default();
        self.copies().any(|hashed_copy| comparison.is_ahead(source, hashed_copy.digest.stamp))
    }

    pub fn get_verdict(&self, comparison: &Comparison) -> Verdict {
        let copies: Vec<&HashedCopy> = self.copies().collect();
        let is_newer = |hashed_copy: &HashedCopy| comparison.is_newer_than_source(hashed_copy.digest.stamp);
        let kind = match (&self.expected, &copies[..]) {
            (ExpectedState::Unreadable(_), _) => DriftKind::Unreadable,
            _ if self.copies().any(is_newer) => return Verdict::Newer,
            (ExpectedState::Absent | ExpectedState::Dropped, []) => return Verdict::Agrees,
            (ExpectedState::Absent | ExpectedState::Dropped, _) => DriftKind::Orphaned,
            (ExpectedState::Present(_), []) => DriftKind::Missing,
            (ExpectedState::Present(_), [hashed_copy]) if hashed_copy.is_not_json() => DriftKind::Unreadable,
            (ExpectedState::Present(expected), [hashed_copy])
                if hashed_copy.is_at_expected_location(&self.id, expected) =>
            {
                let source = self.get_source_stamp().unwrap_or_default();
                let has_same_stamp =
                    comparison.shared_stamps.agree(source, hashed_copy.digest.stamp) != Some(false);
                match (self.stamps_agree(comparison), hashed_copy.matches_content(expected)) {
                    _ if self.is_ahead(comparison) => DriftKind::Ahead,
                    // The change may be in a field that is not compared.
                    (Some(false), true) if !comparison.opaque_fields.is_empty() => DriftKind::Stale,
                    (Some(false), true) => return Verdict::OnlyStampsDiffer,
                    (_, true) => return Verdict::Agrees,
                    (_, false) if has_same_stamp => DriftKind::Mismatched,
                    (_, false) => DriftKind::Stale,
                }
            }
            (ExpectedState::Present(_), _) => DriftKind::Misplaced,
        };
        Verdict::Drift(kind)
    }

    /// Prefers the copy in the target index, then the one with the expected routing, then the one with the
    /// expected content, then the one in the alias's write index.
    pub fn select_copy_to_keep(&self, topology: &AliasTopology) -> Option<&HashedCopy> {
        let expected = self.get_expected_document()?;
        self.copies().max_by_key(|hashed_copy| {
            let index = &hashed_copy.copy.location.index;
            let is_target = matches!(&expected.target, Some(Ok(target)) if target == index);
            let is_routed = hashed_copy.has_routing(&self.id, expected.routing.as_deref());
            let is_write_index = topology.write_index.as_ref() == Some(index);
            (is_target, is_routed, hashed_copy.matches_content(expected), is_write_index, index)
        })
    }

    /// The copies that a repair would delete: all but the one to keep.
    pub fn list_extra_copies(&self, topology: &AliasTopology) -> impl Iterator<Item = &HashedCopy> + use<'_> {
        let kept_location = self.select_copy_to_keep(topology).map(|kept| &kept.copy.location);
        self.copies().filter(move |hashed_copy| Some(&hashed_copy.copy.location) != kept_location)
    }

    pub fn build_finding(
        &self,
        kind: DriftKind,
        comparison: &Comparison,
        topology: &AliasTopology,
    ) -> Finding {
        let drifted_copy = self.list_extra_copies(topology).next().or(self.get_first_copy());
        let format_value = |value: Node<'_>| truncate_chars(&value.to_json(), MAX_VALUE_CHARS).into_owned();
        let list_values = |hashed_copy| {
            self.map_differences(hashed_copy, comparison, |Difference { path, source, index }| {
                (path, FieldValues { source: source.map(format_value), index: index.map(format_value) })
            })
        };
        let fields = drifted_copy.and_then(|hashed_copy| self.list_differing_fields(hashed_copy, comparison));
        Finding {
            id: self.id.clone(),
            kind,
            outcome: Outcome::Found,
            index: drifted_copy.map(|hashed_copy| hashed_copy.copy.location.index.clone()),
            routing: match drifted_copy {
                Some(hashed_copy) => hashed_copy.copy.location.routing.clone(),
                None => self.get_expected_document().and_then(|expected| expected.routing.clone()),
            },
            shard: None,
            source_stamp: self.get_source_stamp(),
            index_stamp: drifted_copy.map(|hashed_copy| hashed_copy.digest.stamp),
            changed_at: self.source.as_ref().and_then(|document| document.changed_at),
            fields: fields.unwrap_or_default(),
            detail: self.describe_drift(kind, comparison),
            values: drifted_copy.filter(|_| comparison.reports_values).and_then(list_values),
        }
    }

    fn describe_drift(&self, kind: DriftKind, comparison: &Comparison) -> Option<String> {
        let detail = match (kind, &self.expected) {
            (_, ExpectedState::Unreadable(reason)) => reason.as_str(),
            (_, ExpectedState::Dropped) if comparison.projection.skips_non_objects => {
                "the source document is not a JSON object, or the transform drops it"
            }
            (_, ExpectedState::Dropped) => "the transform drops this document",
            (DriftKind::Unreadable, _) => {
                "the copy's _source is not JSON in UTF-8. Index the document again as UTF-8"
            }
            (DriftKind::Ahead, _) => AHEAD_DETAIL,
            (DriftKind::Missing, _) if !self.all_copies.is_empty() => {
                "a copy exists outside the alias's filter"
            }
            (DriftKind::Misplaced, ExpectedState::Present(expected)) => match self.get_only_copy() {
                Some(hashed_copy) if hashed_copy.is_on_target(expected) => "the copy has the wrong routing",
                Some(_) => "the copy is not in the index that index.target names",
                None => &format!("the alias has {} copies of this document", self.copies().count()),
            },
            _ => return None,
        };
        Some(detail.to_owned())
    }

    pub fn list_differing_fields(
        &self,
        hashed_copy: &HashedCopy,
        comparison: &Comparison,
    ) -> Option<Vec<String>> {
        self.map_differences(hashed_copy, comparison, |difference| difference.path)
    }

    fn map_differences<T, C: FromIterator<T>>(
        &self,
        hashed_copy: &HashedCopy,
        comparison: &Comparison,
        map: impl Fn(Difference<'_>) -> T,
    ) -> Option<C> {
        let mut parsers = <[Parser; 2]>::default();
        let (source, index) = hashed_copy.parse_with_expected(self.get_expected_document()?, &mut parsers)?;
        Some(
            list_differences(source, index, &comparison.paths)
                .into_iter()
                .take(MAX_FIELDS)
                .map(map)
                .collect(),
        )
    }
}
