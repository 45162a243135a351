//! Detects copies that have another routing, or are in another index, than the job would give them.

use super::context::{DocumentPair, EvidenceOrigin, PreflightContext, is_frequent};
use super::restriction::{Restriction, RestrictionScope};
use crate::reconcile::compare::comparison::Comparison;
use crate::reconcile::compare::lookup_result::LookupResult;

#[derive(Clone, Default)]
pub struct PlacementEvidence {
    sampled_count: u64,
    /// Counts only sampled copies, as does `off_target_count`.
    misrouted_count: u64,
    off_target_count: u64,
    /// The id of a copy, from the sample or the findings, whose custom routing is not the job's.
    routed_id: Option<String>,
}

fn has_routing(comparison: &Comparison) -> bool {
    comparison.routing_field.is_some() || comparison.alias_routing.is_some()
}

/// Whether the source has the id, and a copy of it has a custom routing that is not the job's.
fn has_other_routing(lookup: &LookupResult) -> bool {
    let Some(expected) = lookup.get_expected_document() else { return false };
    lookup.copies().any(|hashed_copy| {
        !hashed_copy.has_routing(&lookup.id, expected.routing.as_deref())
            && !hashed_copy.has_routing(&lookup.id, None)
    })
}

/// Whether this single lookup is enough evidence to refuse moves.
pub fn has_unexplained_routing(lookup: &LookupResult, comparison: &Comparison) -> bool {
    !has_routing(comparison) && has_other_routing(lookup)
}

impl PlacementEvidence {
    pub fn add(&mut self, DocumentPair { lookup, expected, hashed_copy, origin, .. }: &DocumentPair<'_>) {
        let routing = expected.routing.as_deref();
        if has_other_routing(lookup) {
            self.routed_id.get_or_insert_with(|| lookup.id.clone());
        }
        if *origin == EvidenceOrigin::Sample {
            self.sampled_count += 1;
            self.misrouted_count += u64::from(!hashed_copy.has_routing(&lookup.id, routing));
            self.off_target_count += u64::from(!hashed_copy.is_on_target(expected));
        }
    }

    pub fn find_restriction(&self, context: &PreflightContext<'_>) -> Option<Restriction> {
        let Self { sampled_count, misrouted_count, off_target_count, .. } = *self;
        let is_often_misrouted = is_frequent(misrouted_count, sampled_count as f64);
        let routing_advice = "To match the indexer, set index.routing to the field that it routes by.";
        let needs_routing = !has_routing(context.comparison) && self.routed_id.is_some();
        let (key, has_creates, cause, advice) = if needs_routing {
            let cause = "a copy has a custom routing but the job has no index.routing, so a write would move the copy \
                         to where the indexer cannot find it";
            let has_creates = is_often_misrouted || misrouted_count * 2 > sampled_count;
            ("index.routing", has_creates, cause.to_owned(), routing_advice)
        } else if is_often_misrouted {
            let cause = format!(
                "{misrouted_count} of {sampled_count} sampled copies have a different routing than the job gives them"
            );
            ("index.routing", true, cause, routing_advice)
        } else if is_frequent(off_target_count, sampled_count as f64) {
            let cause = format!(
                "{off_target_count} of {sampled_count} sampled copies are not in the index that index.target names"
            );
            ("index.target", true, cause, "Make index.target match the indexer's rule.")
        } else {
            return None;
        };
        let restriction = Restriction::new(key, RestrictionScope::Moves { has_creates }, cause, advice);
        Some(restriction.with_example(self.routed_id.as_ref()))
    }
}
