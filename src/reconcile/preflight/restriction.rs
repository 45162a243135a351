//! A reason to refuse writes, and the writes that it applies to.

use std::collections::BTreeSet;
use std::fmt;

use super::predicate::RowPredicate;
use super::signature::ForeignSignature;
use crate::document::paths::is_within;
use crate::model::refusal::{Guard, GuardOverride, Refusal};
use crate::util::text::format_name_list;

#[derive(Clone, Debug)]
pub struct Restriction {
    pub guard: Guard,
    /// The job key to change.
    pub key: &'static str,
    /// `cause` and `advice` are as in [`Refusal`].
    pub cause: String,
    pub advice: String,
    /// The id of a document that shows the problem.
    pub example: Option<String>,
    pub scope: RestrictionScope,
}

/// The writes that a restriction refuses.
#[derive(Clone, Debug, PartialEq)]
pub enum RestrictionScope {
    /// Every write and every delete, because the source is behind the index.
    Everything,
    /// Every document write.
    Documents,
    /// Every document write, because the job cannot build this field.
    Opaque(String),
    /// Writes that add or change the field, including creates.
    Changes(String),
    /// Like `Changes`, for a field whose times are in a zone that the job does not configure.
    LocalTimes(String),
    /// Writes that remove or empty the field, and writes that would lack it.
    Drops {
        path: String,
        /// The indexer writes the field if the source record has a value of that name.
        is_in_record: bool,
    },
    /// Writes that change an input of the ignored field `path`.
    Inputs {
        path: String,
        inputs: Vec<String>,
    },
    /// Writes that change text while the copy has this ignored vector.
    VectorInputs(String),
    /// Creates of a document that lacks the ignored field.
    CreatesWithout(String),
    /// Writes that move a copy to another routing or index, and also creates if `has_creates`.
    Moves {
        has_creates: bool,
    },
    ExcludedRows(RowPredicate),
    ForeignCopies(ForeignSignature),
}

impl Restriction {
    pub(super) fn new(key: &'static str, scope: RestrictionScope, cause: String, advice: &str) -> Self {
        let guard = match scope {
            RestrictionScope::Everything => Guard::SourceBehind,
            RestrictionScope::ExcludedRows(_) => Guard::ExcludedRows,
            RestrictionScope::ForeignCopies(_) => Guard::ForeignDocuments,
            _ => Guard::Projection,
        };
        Self { guard, key, cause, advice: advice.to_owned(), example: None, scope }
    }

    pub(super) fn with_example(self, id: Option<&String>) -> Self {
        Self { example: id.cloned(), ..self }
    }

    /// `changed_paths` are the compared fields in which a simulated write of a document without drift differs
    /// from its copy.
    pub fn for_pipeline(changed_paths: &BTreeSet<String>) -> Option<Self> {
        let cause = format!(
            "the ingest pipelines change {} in a simulated write, so the index would not store what the job expects",
            format_name_list(changed_paths)
        );
        let advice =
            "List those fields in document.volatile, and give them the values that the indexer sends.";
        (!changed_paths.is_empty())
            .then(|| Self::new("index.trust_pipelines", RestrictionScope::Documents, cause, advice))
    }

    pub fn get_field(&self) -> Option<&str> {
        match &self.scope {
            RestrictionScope::Opaque(path)
            | RestrictionScope::Changes(path)
            | RestrictionScope::LocalTimes(path)
            | RestrictionScope::Drops { path, .. }
            | RestrictionScope::Inputs { path, .. }
            | RestrictionScope::VectorInputs(path)
            | RestrictionScope::CreatesWithout(path)
            | RestrictionScope::ForeignCopies(ForeignSignature::Literal { path, .. }) => Some(path),
            RestrictionScope::ExcludedRows(predicate) => Some(&predicate.path),
            RestrictionScope::Everything
            | RestrictionScope::Documents
            | RestrictionScope::Moves { .. }
            | RestrictionScope::ForeignCopies(_) => None,
        }
    }

    pub fn is_trusted(&self, trusted_fields: &[String]) -> bool {
        self.get_field().is_some_and(|path| trusted_fields.iter().any(|trusted| is_within(path, trusted)))
    }

    /// A rebuild is the way to add and change fields, and it has to create every document in the new index.
    pub fn applies_to_rebuild(&self) -> bool {
        !matches!(
            self.scope,
            RestrictionScope::Changes(_) | RestrictionScope::CreatesWithout(_) | RestrictionScope::Documents
        )
    }

    /// Whether the restriction shows that the job is wrong, even if no write matches it.
    pub fn applies_to_whole_job(&self) -> bool {
        !matches!(
            self.scope,
            RestrictionScope::Inputs { .. }
                | RestrictionScope::VectorInputs(_)
                | RestrictionScope::CreatesWithout(_)
                | RestrictionScope::ForeignCopies(ForeignSignature::Literal { is_seen: false, .. })
        )
    }

    pub fn to_refusal(&self) -> Refusal {
        let guard_override = self
            .get_field()
            .map_or(GuardOverride::TrustJob, |path| GuardOverride::TrustField(path.to_owned()));
        Refusal::new(self.guard, &self.cause, &self.advice).with_override(guard_override)
    }
}

impl fmt::Display for Restriction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_refusal().fmt(f)
    }
}
