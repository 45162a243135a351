//! The inputs and the thresholds that the preflight rules share.

use std::collections::{BTreeMap, BTreeSet};

use crate::document::effects::{Change, FieldEffect, list_effects};
use crate::document::json::{Node, Parser};
use crate::model::records::AliasTopology;
use crate::reconcile::compare::comparison::Comparison;
use crate::reconcile::compare::documents::{ExpectedDocument, HashedCopy};
use crate::reconcile::compare::lookup_result::LookupResult;
use crate::reconcile::guard::MIN_GUARDED_COUNT;
use crate::reconcile::plan::OrphanPolicy;

/// How a document was selected as evidence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EvidenceOrigin {
    /// Sampled from the index at random.
    Sample,
    /// A confirmed finding. Findings are all drifted, so they do not show how frequent drift is.
    Finding,
}

/// A document that exists in both the source and the index.
pub struct DocumentPair<'a> {
    pub lookup: &'a LookupResult,
    pub expected: &'a ExpectedDocument,
    pub hashed_copy: &'a HashedCopy,
    pub origin: EvidenceOrigin,
    pub is_drifted: bool,
    /// The stamps agree or the job has none, so no change in the source explains a difference.
    pub has_matching_stamp: bool,
    /// The body that a repair would write.
    pub written: Node<'a>,
    /// The body of the index copy.
    pub stored: Node<'a>,
    pub effects: Vec<FieldEffect<'a>>,
}

pub struct PreflightContext<'a> {
    pub comparison: &'a Comparison,
    pub topology: &'a AliasTopology,
    pub orphans: OrphanPolicy,
    /// A rebuild replaces all copies at once, and leaves no finding that shows what a copy lost.
    pub is_rebuild: bool,
    /// The number of the run's documents that each sampled document represents.
    pub sample_weight: f64,
    /// The most recently indexed copies, the newest first.
    pub newest: &'a [NewestCopy],
}

/// Which of the expected fields a recently indexed copy has.
pub struct NewestCopy {
    shard: Option<u32>,
    /// Every path in the copy or in the expected document.
    paths: BTreeSet<String>,
    missing_paths: BTreeSet<String>,
}

impl NewestCopy {
    pub fn new(
        lookup: &LookupResult,
        shard: Option<u32>,
        comparison: &Comparison,
        topology: &AliasTopology,
    ) -> Option<Self> {
        let (mut parsers, expected) = (<[Parser; 2]>::default(), lookup.get_expected_document()?);
        let (written, stored) =
            lookup.select_copy_to_keep(topology)?.parse_with_expected(expected, &mut parsers)?;
        let effects = list_effects(written, Some(stored), &comparison.paths);
        let added = effects.iter().filter(|effect| effect.change == Change::Added);
        let missing_paths = added.map(|effect| effect.path.clone()).collect();
        Some(Self { shard, missing_paths, paths: effects.into_iter().map(|effect| effect.path).collect() })
    }
}

/// Whether the indexer has started to write the field: in some shard the newest copies have it, and few copies
/// that have it are older than one that lacks it. Sequence numbers order writes only within a shard.
pub(super) fn is_in_newest_copies(path: &str, newest: &[NewestCopy]) -> bool {
    let (mut shards_with_gap, mut newer_count, mut older_count) = (BTreeSet::new(), 0, 0);
    for copy in newest {
        if copy.missing_paths.contains(path) {
            shards_with_gap.insert(copy.shard);
        } else if copy.paths.contains(path) {
            match shards_with_gap.contains(&copy.shard) {
                true => older_count += 1,
                false => newer_count += 1,
            }
        }
    }
    newer_count > 0 && older_count * 4 <= newer_count
}

/// Whether `count` is above both [`MIN_GUARDED_COUNT`] and 10% of `total`.
pub fn is_frequent(count: u64, total: f64) -> bool {
    count > MIN_GUARDED_COUNT && count as f64 * 10.0 > total
}

/// Whether `count` is positive and at least 90% of `total`.
pub fn is_nearly_all(count: u64, total: u64) -> bool {
    count > 0 && count * 10 >= total * 9
}

/// Returns the value for `key`, which is inserted only while `map` has fewer than `max_keys` keys.
pub fn get_bounded_entry<K: Ord, V: Default>(
    map: &mut BTreeMap<K, V>,
    key: K,
    max_keys: usize,
) -> Option<&mut V> {
    (map.len() < max_keys || map.contains_key(&key)).then(move || map.entry(key).or_default())
}
