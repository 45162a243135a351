//! Limits on the number of writes and deletes. A misconfigured job looks like massive drift, and repairing
//! that drift would destroy a healthy index.

use crate::model::refusal::{Guard, GuardOverride, Refusal};

/// A count up to this value never exceeds a ratio limit.
pub const MIN_GUARDED_COUNT: u64 = 10;

const INCOMPLETE_SOURCE_ADVICE: &str = "Check that the source is complete.";

pub fn exceeds_max_share(count: u64, max_share: f64, total: u64) -> bool {
    count > MIN_GUARDED_COUNT && count as f64 > max_share * total as f64
}

#[derive(Clone, Copy, Debug)]
pub struct WriteLimits {
    pub max_share: f64,
    pub max_deletes: u64,
    pub allow_writes: Option<u64>,
    pub allow_deletes: Option<u64>,
    pub trust_job: bool,
}

impl WriteLimits {
    /// `write_count` includes deletes. `document_count` is that of the larger side.
    pub fn check_write_count(&self, write_count: u64, document_count: u64) -> Option<Refusal> {
        let max_share = self.max_share;
        if !exceeds_max_share(write_count, max_share, document_count)
            || self.allow_writes >= Some(write_count)
        {
            return None;
        }
        let cause = format!(
            "{write_count} of {document_count} documents would be written or deleted, which exceeds \
             repair.max_share ({max_share})"
        );
        let refusal =
            Refusal::new(Guard::Writes, cause, "Check that the source and the alias belong together.");
        Some(refusal.with_override(GuardOverride::AllowWrites(write_count)))
    }

    /// Checks a rebuild that would replace an index of `old_count` documents with one of `new_count`.
    /// `failed_count` documents could not be written to the new index.
    pub fn check_rebuild_loss(&self, old_count: u64, new_count: u64, failed_count: u64) -> Option<Refusal> {
        let (max_share, decrease) = (self.max_share, old_count.saturating_sub(new_count));
        let (cause, advice) = if failed_count > 0 {
            let cause = format!(
                "{failed_count} documents could not be written to the new index as the source has them"
            );
            (cause, "See the `detail` of each finding in drift.ndjson for the reason.")
        } else if exceeds_max_share(decrease, max_share, old_count) || decrease > new_count {
            let cause = format!(
                "the alias shows {old_count} documents and would show {new_count}, a loss that exceeds \
                 repair.max_share ({max_share}) or half of the documents"
            );
            (
                cause,
                "Check that the source is complete, and that the alias's filter works with the new mapping.",
            )
        } else {
            return None;
        };
        let lost_count = decrease.max(failed_count);
        (self.allow_deletes < Some(lost_count)).then(|| refuse_deletes(lost_count, cause, advice))
    }

    /// `delete_count` documents were to be written, but would now be deleted because the source lost them.
    pub fn check_unplanned_deletes(&self, delete_count: u64, document_count: u64) -> Option<Refusal> {
        let max_share = self.max_share;
        (exceeds_max_share(delete_count, max_share, document_count) && self.allow_deletes < Some(delete_count)).then(|| {
            let cause = format!(
                "{delete_count} of {document_count} documents disappeared from the source while they were being \
                 written, which exceeds repair.max_share ({max_share})"
            );
            refuse_deletes(delete_count, cause, INCOMPLETE_SOURCE_ADVICE)
        })
    }

    pub fn check_delete_count(&self, delete_count: u64) -> Option<Refusal> {
        let limit = self.allow_deletes.unwrap_or(self.max_deletes);
        (delete_count > limit).then(|| {
            let origin = if self.allow_deletes.is_some() { "set for this run" } else { "repair.max_deletes" };
            let cause = format!(
                "{delete_count} documents would be deleted, which exceeds the limit of {limit} ({origin})"
            );
            refuse_deletes(delete_count, cause, INCOMPLETE_SOURCE_ADVICE)
        })
    }
}

fn refuse_deletes(delete_count: u64, cause: String, advice: &str) -> Refusal {
    Refusal::new(Guard::Deletes, cause, advice).with_override(GuardOverride::AllowDeletes(delete_count))
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: WriteLimits = WriteLimits {
        max_share: 0.1,
        max_deletes: 5,
        allow_writes: None,
        allow_deletes: None,
        trust_job: false,
    };

    #[test]
    fn writes_are_refused_only_above_both_the_minimum_count_and_max_share() {
        let refuses = |count, total| LIMITS.check_write_count(count, total).is_some();
        assert_eq!(
            [refuses(10, 10), refuses(11, 11), refuses(100, 1_000), refuses(101, 1_000)],
            [false, true, false, true]
        );
    }

    #[test]
    fn an_override_allows_up_to_its_count() {
        let limits = WriteLimits { allow_writes: Some(50), allow_deletes: Some(7), ..LIMITS };
        assert_eq!((limits.check_write_count(50, 60), limits.check_delete_count(7)), (None, None));
        let get_override = |refusal: Option<Refusal>| refusal.unwrap().guard_override.unwrap();
        assert_eq!(get_override(limits.check_write_count(51, 60)), GuardOverride::AllowWrites(51));
        assert_eq!(get_override(limits.check_delete_count(8)), GuardOverride::AllowDeletes(8));
    }
}
