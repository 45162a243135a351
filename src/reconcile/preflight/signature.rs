//! The properties that distinguish another job's copies from this job's.

use std::collections::BTreeSet;

use crate::document::json::{Node, Parser};
use crate::reconcile::compare::documents::HashedCopy;
use crate::reconcile::compare::lookup_result::LookupResult;

pub type FieldNames = BTreeSet<String>;

#[derive(Clone, Debug, PartialEq)]
pub enum ForeignSignature {
    /// This job's copies have `value` at `path`. `is_seen` means that the evidence has a copy with another
    /// value.
    Literal {
        path: String,
        value: String,
        is_seen: bool,
    },
    IdPrefix(OwnPrefix),
    /// The other job's copies have one of these sets of top-level fields.
    Fields(BTreeSet<FieldNames>),
    /// The other job's copies are in this index.
    Index(String),
}

impl ForeignSignature {
    pub(super) fn matches_copy(&self, lookup: &LookupResult, hashed_copy: &HashedCopy) -> bool {
        let mut parser = Parser::default();
        let copy = hashed_copy.parse(&mut parser);
        match self {
            Self::Literal { path, value, .. } => {
                copy.and_then(|copy| copy.get_path(path)?.to_scalar()).is_some_and(|other| other != *value)
            }
            Self::IdPrefix(own) => {
                lookup.get_expected_document().is_none() && own.differs_from(get_id_prefix(&lookup.id))
            }
            Self::Fields(sets) => copy.is_some_and(|copy| sets.contains(&list_field_names(copy))),
            Self::Index(index) => hashed_copy.copy.location.index == *index,
        }
    }
}

/// Returns the longest prefix of `id` that has no digit and ends at a separator.
pub(super) fn get_id_prefix(id: &str) -> &str {
    let head = &id[..id.find(|character: char| character.is_ascii_digit()).unwrap_or(id.len())];
    let prefix = head.trim_end_matches(|character: char| !character.is_ascii_punctuation());
    // One in 2,500 UUIDs begins with eight letters.
    let is_uuid = id.len() == 36 && id.bytes().all(|byte| byte == b'-' || byte.is_ascii_hexdigit());
    if is_uuid || !prefix.contains(char::is_alphabetic) { "" } else { prefix }
}

/// The prefix of this job's ids. It is empty if they have none.
#[derive(Clone, Debug, PartialEq)]
pub struct OwnPrefix {
    pub(super) text: String,
    /// No id of the job has a longer prefix, so `order_item_` does not match `order_`.
    pub(super) is_exact: bool,
}

impl OwnPrefix {
    pub(super) fn differs_from(&self, prefix: &str) -> bool {
        if self.is_exact { prefix != self.text } else { !prefix.starts_with(&self.text) }
    }
}

pub(super) fn list_field_names(copy: Node<'_>) -> FieldNames {
    copy.members().filter_map(|(key, _)| Some(key.to_scalar()?.into_owned())).collect()
}
