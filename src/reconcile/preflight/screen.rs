//! Tests a proposed write against the restrictions.

use super::derived::{changes_text, list_ignored_values};
use super::fields::list_names_with_values;
use super::predicate::Columns;
use super::restriction::{Restriction, RestrictionScope};
use super::signature::ForeignSignature;
use crate::document::effects::{Change, FieldEffect, has_content, list_effects};
use crate::document::json::{Node, Parser};
use crate::document::paths::{get_last_segment, is_within};
use crate::model::records::{AliasTopology, IndexLocation, Write};
use crate::reconcile::compare::comparison::Comparison;
use crate::reconcile::compare::documents::HashedCopy;
use crate::reconcile::compare::lookup_result::LookupResult;

struct DocumentWrite<'a> {
    lookup: &'a LookupResult,
    replaced: Option<&'a HashedCopy>,
    written: Node<'a>,
    stored: Option<Node<'a>>,
    effects: Vec<FieldEffect<'a>>,
    record: Option<&'a [u8]>,
}

/// A write or a delete that has not been tested against the restrictions yet.
#[derive(Clone, Copy)]
pub struct ProposedWrite<'a> {
    pub lookup: &'a LookupResult,
    /// The copy to delete, or `None` to write the source's document.
    pub deleted: Option<&'a IndexLocation>,
}

impl<'a> ProposedWrite<'a> {
    pub fn new(lookup: &'a LookupResult, write: &'a Write) -> Self {
        Self { lookup, deleted: write.body.is_none().then_some(&write.location) }
    }

    /// Lists every write that a drifted id needs, whether or not a repair could perform it.
    pub fn list_all(lookup: &'a LookupResult, topology: &AliasTopology) -> Vec<Self> {
        let kept_copy = lookup.select_copy_to_keep(topology);
        let needs_write = lookup.get_expected_document().is_some_and(|expected| {
            lookup.copies().count() < 2
                || !kept_copy.is_some_and(|hashed_copy| hashed_copy.is_correct(expected))
        });
        let deletes = lookup.list_extra_copies(topology).map(|extra| Some(&extra.copy.location));
        let writes = needs_write.then_some(None).into_iter().chain(deletes);
        writes.map(|deleted| Self { lookup, deleted }).collect()
    }
}

/// Returns the first restriction that applies to the write. `record` is the complete source record, if the
/// lookup does not include it.
pub fn find_restriction<'r>(
    restrictions: &'r [Restriction],
    ProposedWrite { lookup, deleted }: ProposedWrite<'_>,
    record: Option<&[u8]>,
    comparison: &Comparison,
    topology: &AliasTopology,
) -> Option<&'r Restriction> {
    if let Some(location) = deleted {
        let hashed_copy =
            lookup.all_copies.iter().find(|hashed_copy| hashed_copy.copy.location == *location)?;
        return restrictions.iter().find(|restriction| restriction.applies_to_delete(lookup, hashed_copy));
    }
    let applies_only_to_deletes = |restriction: &Restriction| {
        lookup.copies().count() < 2
            && matches!(restriction.scope, RestrictionScope::ForeignCopies(ForeignSignature::Literal { .. }))
    };
    if restrictions.iter().all(applies_only_to_deletes) {
        return None;
    }
    let (mut left, mut right, replaced) =
        (Parser::default(), Parser::default(), lookup.select_copy_to_keep(topology));
    let written = left.parse(&lookup.get_expected_document()?.body).ok()?;
    let stored = replaced.and_then(|hashed_copy| hashed_copy.parse(&mut right));
    let effects = list_effects(written, stored, &comparison.paths);
    let record = record.or(lookup.get_source_body());
    let write = DocumentWrite { lookup, replaced, written, stored, effects, record };
    restrictions.iter().find(|restriction| restriction.applies_to_document(&write, comparison))
}

impl Restriction {
    fn applies_to_delete(&self, lookup: &LookupResult, hashed_copy: &HashedCopy) -> bool {
        match &self.scope {
            RestrictionScope::Everything => true,
            RestrictionScope::Moves { .. } => lookup
                .get_expected_document()
                .is_some_and(|expected| !hashed_copy.is_at_expected_location(&lookup.id, expected)),
            RestrictionScope::ForeignCopies(signature) => signature.matches_copy(lookup, hashed_copy),
            _ => false,
        }
    }

    fn applies_to_document(&self, write: &DocumentWrite<'_>, comparison: &Comparison) -> bool {
        let &DocumentWrite { lookup, replaced, written, stored, ref effects, record } = write;
        let changes_path = |path: &str| {
            let is_related =
                |effect: &&FieldEffect<'_>| is_within(&effect.path, path) || is_within(path, &effect.path);
            effects.iter().filter(is_related).any(|effect| effect.change != Change::Unchanged)
        };
        let list_ignored = |document| list_ignored_values(document, &comparison.paths).into_iter();
        match &self.scope {
            RestrictionScope::Everything | RestrictionScope::Documents | RestrictionScope::Opaque(_) => true,
            RestrictionScope::Changes(path) | RestrictionScope::LocalTimes(path) => changes_path(path),
            RestrictionScope::Drops { path, is_in_record } => {
                if let Some(effect) = effects.iter().find(|effect| effect.path == *path) {
                    return effect.change != Change::Unchanged && !has_content(&effect.written);
                }
                let names =
                    lookup.get_source_body().filter(|_| *is_in_record).and_then(list_names_with_values);
                names.map_or(replaced.is_none(), |names| names.contains(get_last_segment(path)))
            }
            RestrictionScope::Inputs { inputs, .. } => {
                replaced.is_some() && inputs.iter().any(|input| changes_path(input))
            }
            RestrictionScope::VectorInputs(path) => stored.is_some_and(|stored| {
                list_ignored(stored)
                    .any(|(ignored_path, value)| is_within(path, &ignored_path) && has_content(&[value]))
                    && changes_text(effects, comparison)
            }),
            RestrictionScope::CreatesWithout(path) => {
                replaced.is_none() && list_ignored(written).all(|(ignored_path, _)| ignored_path != *path)
            }
            RestrictionScope::Moves { has_creates } => match replaced.zip(lookup.get_expected_document()) {
                Some((hashed_copy, expected)) => !hashed_copy.is_at_expected_location(&lookup.id, expected),
                None => *has_creates,
            },
            RestrictionScope::ExcludedRows(predicate) => {
                record.is_some_and(|record| Columns::read(&lookup.id, record).matches(predicate))
            }
            RestrictionScope::ForeignCopies(signature) => replaced.is_some_and(|hashed_copy| {
                (lookup.copies().count() > 1 || matches!(signature, ForeignSignature::Index(_)))
                    && signature.matches_copy(lookup, hashed_copy)
            }),
        }
    }
}
