//! Counts the properties of the sampled documents that `check` reports on.

use std::collections::BTreeMap;

use crate::commands::flat_document::FlatDocument;
use crate::commands::version_stats::VersionStats;
use crate::commands::votes::Votes;
use crate::document::json::Parser;
use crate::document::times::{TimeStyles, reformat_times};
use crate::index::inspector::IndexInspector;
use crate::index::mapping::Rejection;
use crate::model::finding::DriftKind;
use crate::model::records::get_custom_routing;
use crate::reconcile::compare::comparison::{Buffers, Comparison};
use crate::reconcile::compare::documents::{ExpectedDocument, ExpectedState, HashedCopy};
use crate::reconcile::compare::lookup_result::{LookupResult, Verdict};
use crate::reconcile::plan::OrphanPolicy;

#[derive(Default)]
pub struct SampleCounts {
    pub ids: u64,
    /// The ids that were sampled from the index, rather than listed by the source.
    pub index_sampled: u64,
    /// Only of the ids that were sampled from the index, as in the guards, so that it predicts a repair's result.
    pub versions: VersionStats,
    pub in_source: u64,
    /// The documents for which the transform has no output.
    pub dropped: u64,
    /// For each kind of drift, its count and an example id.
    pub drift: BTreeMap<DriftKind, (u64, String)>,
    pub unreadable: Votes<String>,
    /// The ids that are unreadable because several source documents have them.
    pub duplicated: u64,
    pub rejections: Votes<Rejection>,
    /// The documents that both sides have. The following counts are subsets of this one.
    pub pairs: u64,
    pub differing: u64,
    pub differing_fields: Votes<String>,
    pub unchanged: u64,
    /// The pairs that have a version in the source, and in the index.
    pub with_version: [u64; 2],
    /// The pairs that have an update time in the source, and in the index.
    pub with_updated_at: [u64; 2],
    pub misrouted: u64,
    /// The source fields that contain the routing of a misrouted copy.
    pub routing_fields: Votes<String>,
    /// The copies that are not in the index that `index.target` names.
    pub off_target: u64,
}

impl SampleCounts {
    pub fn add(
        &mut self,
        lookup: &LookupResult,
        is_from_index: bool,
        comparison: &Comparison,
        index: &dyn IndexInspector,
        orphans: OrphanPolicy,
    ) {
        if is_from_index {
            self.index_sampled += 1;
            self.versions.add(lookup, comparison);
        }
        self.ids += 1;
        self.in_source += u64::from(lookup.source.is_some());
        match lookup.get_verdict(comparison) {
            Verdict::Drift(DriftKind::Orphaned) if orphans == OrphanPolicy::Ignore => {}
            Verdict::Drift(kind) => self.drift.entry(kind).or_insert_with(|| (0, lookup.id.clone())).0 += 1,
            Verdict::OnlyStampsDiffer => self.unchanged += 1,
            Verdict::Agrees => {}
            Verdict::Newer => return,
        }
        match &lookup.expected {
            ExpectedState::Absent => {}
            ExpectedState::Dropped => self.dropped += 1,
            ExpectedState::Unreadable(reason) => {
                // `lookup.source` is only one of the documents with this id, so it is readable if they are duplicates.
                let single =
                    comparison.build_expected_state(lookup.source.as_slice(), &mut Buffers::default());
                self.duplicated += u64::from(!matches!(single, ExpectedState::Unreadable(_)));
                self.unreadable.add([reason.clone()]);
            }
            ExpectedState::Present(expected) => {
                let hashed_copy = lookup.select_copy_to_keep(index.topology());
                self.rejections.add(find_rejection(expected, hashed_copy, comparison, index));
                hashed_copy.inspect(|hashed_copy| self.add_pair(lookup, expected, hashed_copy, comparison));
            }
        }
    }

    fn add_pair(
        &mut self,
        lookup: &LookupResult,
        expected: &ExpectedDocument,
        hashed_copy: &HashedCopy,
        comparison: &Comparison,
    ) {
        let Some(document) = &lookup.source else { return };
        let location = &hashed_copy.copy.location;
        self.pairs += 1;
        let fields = lookup.list_differing_fields(hashed_copy, comparison).unwrap_or_default();
        self.differing += u64::from(!fields.is_empty());
        self.differing_fields.add(fields);
        for (side, stamp) in [document.stamp, hashed_copy.digest.stamp].into_iter().enumerate() {
            self.with_version[side] += u64::from(stamp.version.is_some());
            self.with_updated_at[side] += u64::from(stamp.updated_at.is_some());
        }
        self.off_target +=
            u64::from(expected.target.as_ref().is_some_and(|target| target.as_ref() != Ok(&location.index)));
        if !hashed_copy.has_routing(&lookup.id, expected.routing.as_deref()) {
            self.misrouted += 1;
            let routing = get_custom_routing(&lookup.id, location.routing.as_deref());
            if let (Some(routing), Ok(body)) = (routing, &document.body) {
                self.routing_fields
                    .add(FlatDocument::from_json(body).find_paths_with_value(routing).map(String::from));
            }
        }
    }
}

/// Returns the reason why the mapping would reject a write of `expected`.
fn find_rejection(
    expected: &ExpectedDocument,
    hashed_copy: Option<&HashedCopy>,
    comparison: &Comparison,
    index: &dyn IndexInspector,
) -> Option<Rejection> {
    // The index has accepted a copy with the same content, and a write formats its times as that copy does.
    if hashed_copy.is_some_and(|hashed_copy| hashed_copy.matches_content(expected)) {
        return None;
    }
    let names = [
        hashed_copy.map(|hashed_copy| &hashed_copy.copy.location.index),
        expected.target.as_ref().and_then(|target| target.as_ref().ok()),
        index.topology().write_index.as_ref(),
        index.topology().indices.last(),
    ];
    let mapping = names.into_iter().flatten().find_map(|name| index.mappings().get(name))?;
    let mut parser = Parser::default();
    let reformatted =
        reformat_times(parser.parse(&expected.body).ok()?, &comparison.paths, &TimeStyles::new());
    mapping.find_rejection(parser.parse(reformatted.as_deref().unwrap_or(&expected.body)).ok()?)
}
