//! Statistics from a random sample of index copies, which check the job's scope and `index.versioning`.

use super::compare::comparison::{Comparison, Versioning};
use super::compare::lookup_result::LookupResult;
use super::guard::{MIN_GUARDED_COUNT, exceeds_max_share};
use crate::model::records::AliasTopology;
use crate::model::refusal::{Guard, GuardOverride, Refusal};

pub const SAMPLE_SIZE: usize = 1_000;
/// The highest ratio of sampled documents that drift alone can explain.
const MAX_DRIFT_RATIO: f64 = 0.1;

#[derive(Debug, Default)]
pub struct SampleStats {
    /// Documents that the job would index, regardless of their stamps.
    paired_count: u64,
    /// Documents that the source lacks, or that the job excludes.
    orphan_count: u64,
    /// Documents whose content agrees, and that have a version in the source.
    versioned_count: u64,
    same_version_count: u64,
    higher_version_count: u64,
    /// The version of every sampled copy, including orphans, because the index's document count includes them.
    index_versions: Vec<u64>,
    max_seq_no: i64,
}

impl SampleStats {
    pub fn add_lookup(&mut self, lookup: &LookupResult, comparison: &Comparison) {
        let Some(hashed_copy) = lookup.get_first_copy() else { return };
        self.index_versions.push(hashed_copy.copy.version);
        self.max_seq_no = self.max_seq_no.max(hashed_copy.copy.revision.seq_no);
        if comparison.is_newer_than_source(hashed_copy.digest.stamp) {
            return;
        }
        let Some(expected) = lookup.get_expected_document() else {
            self.orphan_count += 1;
            return;
        };
        self.paired_count += 1;
        let version = lookup.get_source_stamp().and_then(|stamp| stamp.version);
        if let Some(version) = version.filter(|_| hashed_copy.matches_content(expected)) {
            self.versioned_count += 1;
            self.same_version_count += u64::from(hashed_copy.copy.version == version);
            self.higher_version_count += u64::from(hashed_copy.copy.version > version);
        }
    }

    /// Refuses a job that seems to cover other documents than the index was built from.
    pub fn check_scope(&self) -> Option<Refusal> {
        let (orphan_count, sampled_count) = (self.orphan_count, self.orphan_count + self.paired_count);
        exceeds_max_share(orphan_count, MAX_DRIFT_RATIO, sampled_count).then(|| {
            let cause = format!("{orphan_count} of {sampled_count} sampled documents would be deleted from the index, because their ids are not in the source or document.transform excludes them");
            Refusal::new(Guard::Projection, cause, "Check that [source] and document.transform select the documents that the indexer writes.")
                .with_override(GuardOverride::TrustJob)
        })
    }

    /// Refuses a job whose `versioning` contradicts the versions in the index. An indexer that `is_gated` skips
    /// changes that affect no indexed field, so a version below the source's then proves nothing.
    pub fn check_versioning(
        &self,
        versioning: Versioning,
        is_gated: bool,
        topology: &AliasTopology,
        index_count: u64,
    ) -> Option<Refusal> {
        let Self { versioned_count, same_version_count, higher_version_count, .. } = *self;
        let exceeds_writes = self.versions_exceed_write_count(topology, index_count);
        let rarely_matches = versioned_count > MIN_GUARDED_COUNT && same_version_count * 10 < versioned_count;
        let mostly_matches = versioned_count == 0 || same_version_count * 2 > versioned_count;
        let is_often_higher = exceeds_max_share(higher_version_count, MAX_DRIFT_RATIO, versioned_count);
        let (cause, advice) = match versioning {
            Versioning::External if is_often_higher => (
                format!(
                    "{higher_version_count} of {versioned_count} up-to-date documents have a version above the source's"
                ),
                "If the indexer sends no versions, set index.versioning = \"internal\". If the source was restored \
                 from a backup, rebuild the index.",
            ),
            Versioning::External if rarely_matches && !exceeds_writes && !is_gated => (
                format!(
                    "only {same_version_count} of {versioned_count} up-to-date documents have the source's version"
                ),
                "If the indexer sends no versions, set index.versioning = \"internal\".",
            ),
            Versioning::Internal if exceeds_writes && mostly_matches => (
                "the index's versions are higher than its number of writes, so the indexer sends them"
                    .to_owned(),
                "Set index.versioning = \"external\".",
            ),
            _ => return None,
        };
        Some(Refusal::new(Guard::Versioning, cause, advice).with_override(GuardOverride::TrustJob))
    }

    /// An internal version counts the writes of a document, and a sequence number counts the writes of a shard.
    /// If the versions add up to more than all writes, they must be external. Versions that only equal the
    /// source's prove nothing: an indexer with internal versions that applies every change produces those too.
    pub fn versions_exceed_write_count(&self, topology: &AliasTopology, index_count: u64) -> bool {
        let mut versions = self.index_versions.clone();
        if versions.len() as u64 <= MIN_GUARDED_COUNT {
            return false;
        }
        versions.sort_unstable();
        // Capped at the 90th percentile, so that one frequently rewritten document does not skew the mean.
        let cap = versions[versions.len() * 9 / 10];
        let mean =
            versions.iter().map(|&version| version.min(cap) as f64).sum::<f64>() / versions.len() as f64;
        mean * index_count as f64 > 1.25 * topology.shard_count as f64 * (self.max_seq_no as f64 + 1.0)
    }
}
