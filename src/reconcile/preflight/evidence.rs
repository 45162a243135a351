//! Collects the evidence for every preflight rule.

use super::conditional::UnexplainedField;
use super::context::{DocumentPair, EvidenceOrigin, PreflightContext};
use super::derived::DerivedEvidence;
use super::fields::FieldEvidence;
use super::foreign::ForeignEvidence;
use super::placement::PlacementEvidence;
use super::restriction::Restriction;
use super::stamps::StampEvidence;
use super::times::TimeEvidence;
use crate::document::effects::list_effects;
use crate::document::json::Parser;
use crate::document::times::TimeStyles;
use crate::model::records::AliasTopology;
use crate::reconcile::compare::comparison::Comparison;
use crate::reconcile::compare::lookup_result::{LookupResult, Verdict};

#[derive(Clone, Default)]
pub struct PreflightEvidence {
    fields: FieldEvidence,
    derived: DerivedEvidence,
    foreign: ForeignEvidence,
    placement: PlacementEvidence,
    stamps: StampEvidence,
    times: TimeEvidence,
}

impl PreflightEvidence {
    pub fn add_lookup(
        &mut self,
        lookup: &LookupResult,
        origin: EvidenceOrigin,
        comparison: &Comparison,
        topology: &AliasTopology,
    ) {
        let verdict = lookup.get_verdict(comparison);
        if verdict == Verdict::Newer {
            return;
        }
        let is_drifted = matches!(verdict, Verdict::Drift(_));
        self.stamps.add(lookup, is_drifted, comparison);
        self.foreign.add_extra_copies(lookup, comparison, topology);
        let Some(expected) = lookup.get_expected_document() else { return };
        let Some(hashed_copy) = lookup.select_copy_to_keep(topology) else { return };
        let mut parsers = <[Parser; 2]>::default();
        let Some((written, stored)) = hashed_copy.parse_with_expected(expected, &mut parsers) else { return };
        let pair = DocumentPair {
            lookup,
            expected,
            hashed_copy,
            origin,
            is_drifted,
            has_matching_stamp: lookup.stamps_agree(comparison) != Some(false)
                && lookup.copies().count() == 1,
            written,
            stored,
            effects: list_effects(written, Some(stored), &comparison.paths),
        };
        self.fields.add(&pair, comparison);
        self.placement.add(&pair);
        self.derived.add(&pair, comparison);
        if origin == EvidenceOrigin::Sample {
            self.foreign.add_pair(&pair, comparison);
            self.times.add(&pair, comparison);
        }
    }

    /// Lists the drifted ids whose copy has a later stamp than the source, if there are enough of them to show
    /// that the source is behind.
    pub fn list_ids_ahead_of_source(&self) -> Vec<&str> {
        self.stamps.list_later_ids()
    }

    pub fn list_unexplained(&self) -> Vec<UnexplainedField<'_>> {
        self.fields.list_unexplained()
    }

    /// Whether [`Self::list_restrictions`] needs [`PreflightContext::newest`].
    pub fn has_added_fields(&self) -> bool {
        self.fields.has_additions()
    }

    pub fn learn_time_styles(&self) -> TimeStyles {
        self.times.learn_styles()
    }

    /// The restrictions that apply to the most writes come first.
    pub fn list_restrictions(&self, context: &PreflightContext<'_>) -> Vec<Restriction> {
        let mut restrictions = self.times.list_restrictions();
        restrictions.extend(self.fields.list_restrictions(context));
        restrictions.extend(self.placement.find_restriction(context));
        restrictions.extend(self.derived.list_restrictions(context));
        restrictions.extend(self.foreign.list_restrictions(context));
        restrictions
    }
}
