//! Detects fields that writes would frequently remove, add, or change without a change in the source.

use std::collections::{BTreeMap, BTreeSet};

use super::conditional::{MIN_DIFFERING_ROWS, UnexplainedField};
use super::context::{
    DocumentPair, EvidenceOrigin, PreflightContext, get_bounded_entry, is_frequent, is_in_newest_copies,
};
use super::restriction::{Restriction, RestrictionScope};
use crate::document::effects::{Change, has_content, list_leaves};
use crate::document::json::{JsonKind, Parser};
use crate::document::paths::{get_last_segment, is_within};
use crate::reconcile::compare::comparison::Comparison;
use crate::util::text::format_name_list;

/// Documents with more distinct paths use data as keys, and none of those keys is frequent.
const MAX_PATHS: usize = 20_000;
const MAX_UNEXPLAINED_IDS: usize = 50;
const MAX_UNEXPLAINED_PATHS: usize = 50;

#[derive(Clone, Default)]
pub struct FieldEvidence {
    fields: BTreeMap<String, FieldStats>,
    /// The number of sampled source records that have a value for each field name, at any depth.
    record_names: BTreeMap<String, u64>,
}

#[derive(Clone, Default)]
struct FieldStats {
    is_volatile: bool,
    sampled: EffectCounts,
    /// The sampled documents without drift, which are therefore not in `found`.
    healthy: EffectCounts,
    found: EffectCounts,
    /// The sampled documents that would lose the field, although their source record has a value of that name.
    dropped_from_record: u64,
    example: Option<String>,
    unexplained_ids: BTreeSet<String>,
}

#[derive(Clone, Copy, Default, derive_more::AddAssign)]
struct EffectCounts {
    stored: u64,
    written: u64,
    /// The documents in `stored` for which a changed value counts as evidence.
    comparable: u64,
    stored_with_content: u64,
    written_with_content: u64,
    dropped: u64,
    /// A write would replace content with null or an empty value.
    emptied: u64,
    added: u64,
    /// The documents in `added` that no change in the source explains.
    added_unexplained: u64,
    retyped: u64,
    changed: u64,
}

/// Lists the last segment of each path in `record` that has a value. `None` if `record` cannot be traversed.
pub(super) fn list_names_with_values(record: &[u8]) -> Option<BTreeSet<String>> {
    let mut parser = Parser::default();
    let leaves = list_leaves(parser.parse_traversable(record)?).into_iter();
    let leaves = leaves.filter(|(_, values)| values.iter().any(|value| value.kind() != JsonKind::Null));
    Some(leaves.map(|(path, _)| get_last_segment(&path).to_owned()).collect())
}

impl FieldEvidence {
    pub fn add(&mut self, pair: &DocumentPair<'_>, comparison: &Comparison) {
        let record = pair.lookup.get_source_body().filter(|_| pair.origin == EvidenceOrigin::Sample);
        let record_names = record.and_then(list_names_with_values).unwrap_or_default();
        let metadata =
            comparison.projection.envelope.as_ref().and_then(|envelope| envelope.metadata_field.as_deref());
        for effect in &pair.effects {
            if effect.is_volatile && metadata.is_some_and(|name| is_within(&effect.path, name)) {
                continue;
            }
            let Some(field) = get_bounded_entry(&mut self.fields, effect.path.clone(), MAX_PATHS) else {
                continue;
            };
            let count_change = |change| u64::from(effect.change == change);
            let is_comparable = if effect.is_volatile { effect.has_text() } else { pair.has_matching_stamp };
            let [stored_with_content, written_with_content] =
                [&effect.stored, &effect.written].map(|values| u64::from(has_content(values)));
            let counts = EffectCounts {
                stored_with_content,
                written_with_content,
                emptied: count_change(Change::Changed) * stored_with_content * (1 - written_with_content),
                added_unexplained: count_change(Change::Added) * u64::from(pair.has_matching_stamp),
                stored: 1 - count_change(Change::Added),
                written: 1 - count_change(Change::Dropped),
                comparable: (1 - count_change(Change::Added)) * u64::from(is_comparable),
                dropped: count_change(Change::Dropped),
                added: count_change(Change::Added),
                retyped: count_change(Change::Retyped),
                changed: count_change(Change::Changed) * u64::from(is_comparable),
            };
            field.is_volatile |= effect.is_volatile;
            match pair.origin {
                EvidenceOrigin::Sample => field.sampled += counts,
                EvidenceOrigin::Finding => field.found += counts,
            }
            if !pair.is_drifted {
                field.healthy += counts;
            }
            field.dropped_from_record +=
                counts.dropped * u64::from(record_names.contains(get_last_segment(&effect.path)));
            if counts.dropped + counts.added + counts.retyped + counts.changed > 0 {
                field.example.get_or_insert_with(|| pair.lookup.id.clone());
                if pair.has_matching_stamp
                    && !effect.is_volatile
                    && field.unexplained_ids.len() < MAX_UNEXPLAINED_IDS
                {
                    field.unexplained_ids.insert(pair.lookup.id.clone());
                }
            }
        }
        for name in record_names {
            if let Some(count) = get_bounded_entry(&mut self.record_names, name, MAX_PATHS) {
                *count += 1;
            }
        }
    }

    pub fn list_unexplained(&self) -> Vec<UnexplainedField<'_>> {
        let fields =
            self.fields.iter().filter(|(_, field)| field.unexplained_ids.len() >= MIN_DIFFERING_ROWS);
        fields
            .map(|(path, field)| UnexplainedField { path, ids: &field.unexplained_ids })
            .take(MAX_UNEXPLAINED_PATHS)
            .collect()
    }

    pub fn has_additions(&self) -> bool {
        self.fields.values().any(|field| is_frequent(field.sampled.added.max(field.found.added), 0.0))
    }

    pub fn list_restrictions(&self, context: &PreflightContext<'_>) -> Vec<Restriction> {
        let opaque = &context.comparison.opaque_fields;
        let opaque = opaque.iter().map(|path| {
            let cause = format!(
                "the indexer computes {} in a way that the job does not describe, so trueup cannot build a document",
                format_name_list(opaque)
            );
            let advice = "Reindex these ids through the application, or build the fields in document.transform and \
                          remove them from document.opaque.";
            Restriction::new("document.opaque", RestrictionScope::Opaque(path.clone()), cause, advice)
        });
        let from_evidence = self.fields.iter().filter_map(|(path, field)| {
            Some(self.find_field_restriction(path, field, context)?.with_example(field.example.as_ref()))
        });
        from_evidence.chain(opaque).collect()
    }

    fn find_field_restriction(
        &self,
        path: &str,
        field: &FieldStats,
        context: &PreflightContext<'_>,
    ) -> Option<Restriction> {
        let (catalog, FieldStats { sampled, healthy, found, .. }) = (&context.topology.fields, field);
        let is_pipeline_output = catalog.pipeline_outputs.iter().any(|output| is_within(path, output));
        if field.is_volatile && (is_pipeline_output || catalog.has_opaque_pipeline) {
            return None;
        }
        // The findings cover all drifted documents, and the sampled documents without drift represent the rest.
        let describe_if_frequent = |count: fn(&EffectCounts) -> u64, total: fn(&EffectCounts) -> u64| {
            let estimate = total(found) as f64 + total(healthy) as f64 * context.sample_weight;
            let in_sample = is_frequent(count(sampled), total(sampled) as f64)
                .then(|| format!("{} of {} sampled documents", count(sampled), total(sampled)));
            in_sample.or(is_frequent(count(found), estimate).then(|| format!("{} documents", count(found))))
        };
        let refuse_change = |key, cause, advice: &str| {
            Some(Restriction::new(key, RestrictionScope::Changes(path.to_owned()), cause, advice))
        };
        let dropped = describe_if_frequent(|counts| counts.dropped, |counts| counts.stored);
        let emptied = describe_if_frequent(|counts| counts.emptied, |counts| counts.stored_with_content)
            .filter(|_| sampled.written_with_content + found.written_with_content == 0);
        if let Some(documents) =
            dropped.or(emptied).or_else(|| self.describe_if_never_written(path, field, context))
        {
            let cause = format!("a write would erase `{path}`, which the indexer writes, from {documents}");
            let advice = "Add it to document.fields or document.transform. Alternatively, list it in document.opaque \
                          if the indexer computes it, or in document.ignore if it does not depend on the source.";
            let is_in_record = field.dropped_from_record == sampled.dropped && sampled.dropped > 0;
            let scope = RestrictionScope::Drops { path: path.to_owned(), is_in_record };
            return Some(Restriction::new("document", scope, cause, advice));
        }
        if let Some(documents) = describe_if_frequent(|counts| counts.retyped, |counts| counts.stored) {
            let cause = format!("a write would change the JSON type of `{path}` in {documents}");
            let advice =
                "Convert it in document.transform as the indexer does, or list it in document.opaque.";
            return refuse_change("document", cause, advice);
        }
        if let Some(documents) = describe_if_frequent(|counts| counts.changed, |counts| counts.comparable) {
            if field.is_volatile {
                let cause = format!(
                    "a write would replace the text of `{path}` in {documents}, so the indexer computes it"
                );
                let advice =
                    "Move it from document.volatile to document.opaque, or compute it in document.transform.";
                return refuse_change("document.volatile", cause, advice);
            }
            let cause = format!(
                "a write would change `{path}` in {documents}, although no stamp shows a change in the source"
            );
            let advice =
                "Compute it in document.transform as the indexer does, or list it in document.opaque.";
            return refuse_change("document", cause, advice);
        }
        // If copies without drift have the field, the indexer writes it, so a changed row may gain it.
        let get_added: fn(&EffectCounts) -> u64 =
            if healthy.stored > 0 { |counts| counts.added_unexplained } else { |counts| counts.added };
        let documents = describe_if_frequent(get_added, |counts| counts.written)
            .filter(|_| !field.is_volatile && !is_in_newest_copies(path, context.newest))?;
        let cause = format!(
            "a write would add `{path}` to {documents}, and the most recently indexed copies lack it"
        );
        let advice = "Omit it with document.fields or document.transform. To add a field on purpose, use \
                      `trueup rebuild`.";
        refuse_change("document", cause, advice)
    }

    /// Detects a field that the job never writes although the job selects it or the source has it, however few
    /// copies have it.
    fn describe_if_never_written(
        &self,
        path: &str,
        field: &FieldStats,
        context: &PreflightContext<'_>,
    ) -> Option<String> {
        let FieldStats { sampled, found, dropped_from_record, .. } = field;
        let is_selected = context.comparison.selected_fields.iter().any(|selected| selected == path);
        let is_always_indexed = self.record_names.get(get_last_segment(path)) == Some(dropped_from_record);
        let is_in_source = *dropped_from_record > 0 && (is_always_indexed || context.is_rebuild);
        (sampled.written + found.written == 0 && (is_selected || is_in_source))
            .then(|| format!("every copy that has it ({} seen)", sampled.dropped.max(found.dropped)))
    }
}
