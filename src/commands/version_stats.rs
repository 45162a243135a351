//! Infers from the copies' `_version` whether the live indexer uses external or internal versioning.
//!
//! Either wrong answer harms the index, so a versioning that is only likely is not reported as proved.

use super::votes::format_sample_fraction;
use crate::model::records::AliasTopology;
use crate::reconcile::compare::comparison::{Comparison, Versioning};
use crate::reconcile::compare::documents::HashedCopy;
use crate::reconcile::compare::lookup_result::LookupResult;
use crate::reconcile::guard::MIN_GUARDED_COUNT;
use crate::reconcile::sample_stats::SampleStats;

/// What to do if the sample does not determine the versioning.
pub const VERSIONING_ADVICE: &str = "Check the indexer's code. Set \"external\" if it sends version_type=external, and \"internal\" otherwise.";

pub struct VersioningEvidence {
    pub proved: Option<Versioning>,
    /// The observation, and the conclusion from it.
    pub reason: String,
}

#[derive(Default)]
pub struct VersionStats {
    pub sample_stats: SampleStats,
    counts: VersionCounts,
}

#[derive(Clone, Copy, Default)]
struct VersionCounts {
    copies: u64,
    /// The copy's `_version` is higher than the number of writes that its shard had received.
    above_write_count: u64,
    /// The source document has a version. The following counts are subsets of this one.
    versioned: u64,
    same: u64,
    /// Typical of a source that counts from 0, which both kinds of indexer may store as 1.
    one_higher: u64,
    /// More than one higher, or lower although the copy's stamp shows that the indexer wrote the current version.
    other: u64,
}

impl VersionStats {
    pub fn add(&mut self, lookup: &LookupResult, comparison: &Comparison) {
        self.sample_stats.add_lookup(lookup, comparison);
        let (Some(HashedCopy { copy, digest, .. }), Some(document)) =
            (lookup.copies().next(), &lookup.source)
        else {
            return;
        };
        let counts = &mut self.counts;
        counts.copies += 1;
        counts.above_write_count +=
            u64::from(u64::try_from(copy.revision.seq_no).is_ok_and(|seq_no| copy.version > seq_no + 1));
        let Some(version) = document.stamp.version else { return };
        let has_current_stamp = digest.stamp.version == Some(version)
            || digest.stamp.updated_at.is_some() && digest.stamp.updated_at == document.stamp.updated_at;
        counts.versioned += 1;
        match copy.version.checked_sub(version) {
            Some(0) => counts.same += 1,
            Some(1) => counts.one_higher += 1,
            above => counts.other += u64::from(above.is_some() || has_current_stamp),
        }
    }

    pub fn get_evidence(&self, topology: &AliasTopology, index_count: u64) -> VersioningEvidence {
        self.counts.get_evidence(self.sample_stats.versions_exceed_write_count(topology, index_count))
    }
}

impl VersionCounts {
    fn get_evidence(self, exceed_write_count: bool) -> VersioningEvidence {
        let Self { copies, above_write_count, versioned, same, one_higher, other } = self;
        let are_sent = exceed_write_count || above_write_count * 2 > copies;
        let describe = |count, text: &str| format!("{} {text}", format_sample_fraction(count, versioned));
        let (proved, reason) = match are_sent {
            _ if copies == 0 => (None, "no sampled document is in both the source and the index".to_owned()),
            true if same * 2 > versioned => {
                let text = "have the source's version as their _version, and these versions are too high to be \
                            counts of the index's writes";
                (Some(Versioning::External), describe(same, text))
            }
            true => {
                let text = "the index's versions are too high to be counts of its writes, so the indexer sent them \
                            or a reindex copied them, but they do not equal source.version";
                (None, text.to_owned())
            }
            false if other > MIN_GUARDED_COUNT && other * 2 > versioned => {
                let text =
                    "have a _version that differs from the source's version and looks like a count of writes";
                (Some(Versioning::Internal), describe(other, text))
            }
            false if versioned == 0 => {
                let text = "the index's versions look like counts of writes, as with \"internal\", but the source \
                            has no version to compare them with";
                (None, text.to_owned())
            }
            false if same * 2 > versioned => {
                let text = "have the source's version as their _version, but counting writes would \
                            give the same values";
                (None, describe(same, text))
            }
            false if one_higher * 2 > versioned => {
                let text = "have a _version one higher than the source's version, which either versioning can produce";
                (None, describe(one_higher, text))
            }
            false => {
                let text = "have the source's version as their _version. That suggests \"internal\", but an indexer \
                            that sends versions and skips updates gives the same result";
                (None, format!("only {}", describe(same, text)))
            }
        };
        VersioningEvidence { proved, reason }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: VersionCounts =
        VersionCounts { copies: 100, above_write_count: 0, versioned: 100, same: 0, one_higher: 0, other: 0 };

    fn get_proved(counts: VersionCounts, exceed_write_count: bool) -> Option<Versioning> {
        counts.get_evidence(exceed_write_count).proved
    }

    #[test]
    fn external_needs_both_equal_versions_and_too_few_writes() {
        let external = Some(Versioning::External);
        assert_eq!(get_proved(VersionCounts { same: 99, ..SAMPLE }, true), external);
        assert_eq!(get_proved(VersionCounts { same: 99, above_write_count: 90, ..SAMPLE }, false), external);
        assert_eq!(get_proved(VersionCounts { same: 100, ..SAMPLE }, false), None);
        assert_eq!(get_proved(VersionCounts { other: 100, ..SAMPLE }, true), None);
    }

    #[test]
    fn internal_needs_versions_that_the_source_cannot_have_sent() {
        let internal = Some(Versioning::Internal);
        assert_eq!(get_proved(VersionCounts { other: 80, same: 20, ..SAMPLE }, false), internal);
        for counts in [
            SAMPLE,
            VersionCounts { one_higher: 100, ..SAMPLE },
            VersionCounts { versioned: 0, ..SAMPLE },
            VersionCounts { copies: 3, versioned: 3, other: 3, ..SAMPLE },
            VersionCounts::default(),
        ] {
            assert_eq!(get_proved(counts, false), None);
        }
    }
}
