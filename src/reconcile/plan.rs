//! Plans the next conditional write that brings one document closer to its source.

use schemars::JsonSchema;
use serde::Deserialize;

use super::compare::comparison::{Comparison, Versioning};
use super::compare::digest::Content;
use super::compare::documents::{ExpectedDocument, ExpectedState, HashedCopy};
use super::compare::lookup_result::{AHEAD_DETAIL, LookupResult, Verdict};
use crate::document::edit::merge_ignored_fields;
use crate::document::json::Parser;
use crate::document::times::reformat_times;
use crate::model::finding::DriftKind;
use crate::model::records::{
    AliasTopology, IndexLocation, Membership, Revision, Write, WriteCondition, get_custom_routing,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OrphanPolicy {
    /// Report orphans, and leave them in the index.
    #[default]
    Report,
    /// Report orphans, and delete them in a repair.
    Delete,
    /// Orphans are intentional, and are not drift.
    Ignore,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RepairStep {
    /// The two sides agree.
    Done,
    Write(Write),
    /// Delete a copy of a document that the source does not have.
    DeleteOrphan(Write),
    /// The copy may be outside the alias's filter. That is known only after the next refresh.
    Wait,
    Refuse(String),
}

pub struct Planner<'a> {
    pub comparison: &'a Comparison,
    pub topology: &'a AliasTopology,
    pub versioning: Versioning,
}

impl Planner<'_> {
    /// `own_write` is this run's last write to the id, which is known to belong to the alias.
    pub fn plan_next_step(&self, lookup: &LookupResult, own_write: Option<Revision>) -> RepairStep {
        let Verdict::Drift(kind) = lookup.get_verdict(self.comparison) else { return RepairStep::Done };
        if let ExpectedState::Unreadable(reason) = &lookup.expected {
            return RepairStep::Refuse(reason.clone());
        }
        let has_unknown_membership = |HashedCopy { copy, .. }: &HashedCopy| {
            copy.membership == Membership::Unknown && Some(copy.revision) != own_write
        };
        if lookup.copies().any(has_unknown_membership) {
            return RepairStep::Wait;
        }
        if kind != DriftKind::Orphaned && lookup.is_ahead(self.comparison) {
            return RepairStep::Refuse(AHEAD_DETAIL.to_owned());
        }
        // An extra copy is deleted only after the kept copy is correct, so the document is never absent. A
        // stale copy can have the expected content only in a job with opaque fields.
        let kept_copy = lookup.select_copy_to_keep(self.topology);
        let is_kept_copy_correct = |expected| {
            kind != DriftKind::Stale && kept_copy.is_some_and(|hashed_copy| hashed_copy.is_correct(expected))
        };
        match (lookup.get_expected_document(), lookup.list_extra_copies(self.topology).next()) {
            (Some(expected), _) if !is_kept_copy_correct(expected) => {
                self.plan_document_write(lookup, expected).map_or_else(RepairStep::Refuse, RepairStep::Write)
            }
            (Some(_), Some(extra_copy)) => RepairStep::Write(self.plan_delete(lookup, extra_copy)),
            (None, Some(orphan)) => RepairStep::DeleteOrphan(self.plan_delete(lookup, orphan)),
            (_, None) => RepairStep::Done,
        }
    }

    /// Deletes a copy that this run created, once the alias's filter is known to exclude it.
    pub fn plan_rollback(&self, lookup: &LookupResult, created: Revision) -> Option<Write> {
        let is_excluded = |hashed_copy: &&HashedCopy| {
            hashed_copy.copy.revision == created && hashed_copy.copy.membership == Membership::Outside
        };
        Some(self.plan_delete(lookup, lookup.all_copies.iter().find(is_excluded)?))
    }

    fn plan_delete(&self, lookup: &LookupResult, hashed_copy: &HashedCopy) -> Write {
        let condition = match self.versioning {
            Versioning::Internal => WriteCondition::Unchanged(hashed_copy.copy.revision),
            Versioning::External => WriteCondition::ExternalGte(hashed_copy.copy.version),
        };
        let location = hashed_copy.copy.location.clone();
        Write { id: lookup.id.clone(), location, through_alias: false, condition, body: None }
    }

    fn plan_document_write(
        &self,
        lookup: &LookupResult,
        expected: &ExpectedDocument,
    ) -> Result<Write, String> {
        let kept_copy = lookup.select_copy_to_keep(self.topology);
        let index = match kept_copy.filter(|hashed_copy| hashed_copy.is_on_target(expected)) {
            Some(hashed_copy) => hashed_copy.copy.location.index.clone(),
            None => self.select_target_index(expected)?,
        };
        let through_alias = !self.topology.indices.contains(&index);
        // The copy that the write will overwrite. It may have been written with another routing.
        let routing = get_custom_routing(&lookup.id, expected.routing.as_deref());
        let has_routing =
            |other: &Option<String>| get_custom_routing(&lookup.id, other.as_deref()) == routing;
        let overwritten = lookup.all_copies.iter().find(|HashedCopy { copy, lookup_routings, .. }| {
            (through_alias || copy.location.index == index) && lookup_routings.iter().any(has_routing)
        });
        if overwritten.is_some_and(|hashed_copy| hashed_copy.copy.membership == Membership::Outside) {
            let reason = "a document outside the alias's filter has this id, and a repair must not overwrite it. \
                          Check the alias's filter, and delete that document if it is obsolete";
            return Err(reason.to_owned());
        }
        let indexed_version = overwritten.map(|hashed_copy| hashed_copy.copy.version);
        let condition = match self.versioning {
            Versioning::Internal => overwritten.map_or(WriteCondition::Absent, |hashed_copy| {
                WriteCondition::Unchanged(hashed_copy.copy.revision)
            }),
            Versioning::External => match lookup.get_source_stamp().and_then(|stamp| stamp.version) {
                Some(version) if indexed_version == Some(version) => WriteCondition::ExternalGte(version),
                Some(version) if i64::try_from(version).is_ok() => WriteCondition::External(version),
                _ => {
                    let reason = "an external write needs a source version between 0 and 2^63 - 1. Correct this \
                                  document's version in the source";
                    return Err(reason.to_owned());
                }
            },
        };
        let body = self.build_body(expected, kept_copy)?;
        let location = IndexLocation { index, routing: expected.routing.clone() };
        Ok(Write { id: lookup.id.clone(), location, through_alias, condition, body: Some(body.into()) })
    }

    /// Selects the index or alias in which to create a missing document.
    fn select_target_index(&self, expected: &ExpectedDocument) -> Result<String, String> {
        let AliasTopology { name, indices, write_alias, .. } = self.topology;
        match &expected.target {
            Some(Ok(target)) if indices.contains(target) => Ok(target.clone()),
            Some(Ok(target)) => Err(format!(
                "index.target gives `{target}`, which is not an index of the alias. Create that index and add it to the alias"
            )),
            Some(Err(field)) => Err(format!(
                "index.target needs the field `{field}`, which the document lacks. Add the field in the source or in document.transform"
            )),
            // If `index.target` is set and `expected.target` is `None`, the target is the alias itself.
            None if indices.len() == 1 || self.comparison.target.is_some() => {
                Ok(write_alias.as_ref().unwrap_or(name).clone())
            }
            None => Err(
                "the alias has several indices. Set index.target to select the index for a missing document"
                    .to_owned(),
            ),
        }
    }

    /// Builds the exact body of a write, with times in the indexer's format and the ignored fields of
    /// `replaced`.
    pub fn build_body(
        &self,
        expected: &ExpectedDocument,
        replaced: Option<&HashedCopy>,
    ) -> Result<Vec<u8>, String> {
        let (mut left, mut right, paths) = (Parser::default(), Parser::default(), &self.comparison.paths);
        let mut source = left.parse(&expected.body).map_err(|error| error.to_string())?;
        if replaced.is_some_and(|hashed_copy| hashed_copy.digest.content == Content::Unreadable) {
            return Err(
                "the index copy exceeds the nesting limit or is not JSON, so a write could erase unknown content. \
                 Delete the copy, then repair again"
                    .to_owned(),
            );
        }
        let reformatted = reformat_times(source, paths, &self.comparison.time_styles.read());
        if let Some(reformatted) = &reformatted {
            source = left.parse(reformatted).map_err(|error| error.to_string())?;
        }
        let copy = replaced.and_then(|hashed_copy| right.parse(&hashed_copy.copy.body).ok());
        merge_ignored_fields(source, copy, paths).map_err(|_| {
            "a field under document.ignore is inside an array element or a value that changed, and would be lost. \
             Reindex this id through the application".to_owned()
        })
    }
}
