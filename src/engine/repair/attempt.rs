//! The state of one id during a direct repair.

use std::fmt::Display;

use super::repairer::RepairResult;
use crate::document::canonical::Fingerprint;
use crate::model::finding::{DriftKind, Finding, Outcome};
use crate::model::records::{IndexCopy, IndexLocation, Membership, Revision, Write, WriteResult};
use crate::reconcile::compare::candidate::LookupRequest;
use crate::reconcile::compare::documents::ExpectedDocument;
use crate::reconcile::compare::lookup_result::LookupResult;

const MEMBERSHIP_UNKNOWN: &str = "the document was created, but no search shows yet whether the alias filter \
                                  includes it. If it does not, the next repair deletes the document.";

pub(super) struct Attempt {
    pub finding: Finding,
    pub request: LookupRequest,
    /// The outcome is not decided yet.
    pub is_open: bool,
    /// The write for the current round.
    pub next_write: Option<Write>,
    pub last_write: Option<(Write, WriteResult)>,
    /// The revision of a copy that a repair created, and that proved to be outside the alias filter.
    pub excluded_revision: Option<Revision>,
    /// The copies that existed before the last wait for open transactions. Sequence numbers are per shard,
    /// so each revision has its location.
    pub committed_copies: Vec<(IndexLocation, Revision)>,
    /// The fingerprint of the source document before that wait, if the id had no copy.
    pub committed_absence: Option<Fingerprint>,
    /// That wait timed out.
    pub has_open_transaction: bool,
    /// The number of locations and invalidations in the id's journal entry, once it has one.
    pub journal_entry_size: Option<usize>,
    pub is_unstable: bool,
    pub effects: Effects,
    verified_document: Option<ExpectedDocument>,
}

/// What this run's writes did to an id, or may have done.
#[derive(Clone, Copy, Default)]
pub(super) struct Effects {
    pub has_put: bool,
    pub has_deleted: bool,
    /// A write got no reply, and may still be applied.
    pub has_unknown_outcome: bool,
    /// The copy was created while a transaction was open, which may be deleting its row.
    pub may_be_deleted: bool,
    pub has_stale_gate: bool,
    pub has_stale_cache: bool,
}

impl Attempt {
    pub fn new((finding, request): (Finding, LookupRequest)) -> Self {
        Self {
            finding,
            request,
            is_open: true,
            next_write: None,
            last_write: None,
            excluded_revision: None,
            committed_copies: Vec::new(),
            committed_absence: None,
            has_open_transaction: false,
            journal_entry_size: None,
            is_unstable: false,
            effects: Effects::default(),
            verified_document: None,
        }
    }

    pub fn record_write_result(&mut self, write: Write, result: WriteResult) {
        if matches!(result, WriteResult::Applied(_) | WriteResult::Unknown(_)) {
            self.effects.has_put |= write.body.is_some();
            self.effects.has_deleted |= write.body.is_none();
            (self.effects.has_stale_gate, self.effects.has_stale_cache) = (true, true);
        }
        self.effects.has_unknown_outcome |= matches!(result, WriteResult::Unknown(_));
        if let WriteResult::Rejected(reason) | WriteResult::Blocked(reason) = &result {
            self.close(Outcome::Failed, reason);
        }
        self.last_write = Some((write, result));
    }

    /// The revision that the last write produced, if it was applied.
    pub fn get_own_revision(&self) -> Option<Revision> {
        match self.last_write {
            Some((_, WriteResult::Applied(revision))) => Some(revision),
            _ => None,
        }
    }

    /// Whether `copy` is the result of the last write.
    pub fn is_own_copy(&self, copy: &IndexCopy) -> bool {
        matches!(&self.last_write, Some((write, WriteResult::Applied(revision)))
            if *revision == copy.revision && write.location.routing == copy.location.routing)
    }

    /// The reason, if the last write failed on the server or got no reply.
    pub fn get_server_error(&self) -> Option<&str> {
        match &self.last_write {
            Some((_, WriteResult::Retryable(reason) | WriteResult::Unknown(reason))) => Some(reason),
            _ => None,
        }
    }

    pub fn has_written(&self) -> bool {
        self.effects.has_put || self.effects.has_deleted
    }

    /// Closes the attempt after `lookup` has shown that both sides agree.
    pub fn mark_verified(&mut self, lookup: &LookupResult) {
        let created = (lookup.copies().map(|hashed_copy| &hashed_copy.copy)).find(|copy| {
            self.finding.kind == DriftKind::Missing && Some(copy.revision) == self.get_own_revision()
        });
        self.effects.may_be_deleted = created.is_some() && !lookup.open_transactions.is_empty();
        self.request.created =
            created.filter(|copy| copy.membership == Membership::Unknown).map(|copy| copy.revision);
        if self.request.created.is_some() {
            return self.close(Outcome::Failed, MEMBERSHIP_UNKNOWN);
        }
        self.verified_document = lookup.get_document_if_indexed().cloned();
        (self.is_open, self.finding.outcome) = (false, Outcome::Repaired);
        let was_deleted = lookup.get_expected_document().is_none() && self.effects.has_deleted;
        if !self.has_written() {
            self.finding.detail = Some("both sides came to agree before trueup wrote anything".to_owned());
        } else if was_deleted && self.finding.kind != DriftKind::Orphaned {
            let kind = std::mem::replace(&mut self.finding.kind, DriftKind::Orphaned);
            self.finding.detail = Some(format!(
                "the document was {kind}, and was deleted because its row has since left the source"
            ));
        }
    }

    pub fn close(&mut self, outcome: Outcome, detail: impl Display) {
        (self.is_open, self.next_write) = (false, None);
        self.finding.set_outcome(outcome, detail);
    }

    pub fn into_result(self) -> RepairResult {
        let has_written = self.has_written();
        let last_result = self.last_write.map(|(_, result)| result);
        let has_conflict =
            self.finding.outcome == Outcome::Failed && matches!(last_result, Some(WriteResult::Conflict));
        RepairResult {
            finding: self.finding,
            request: self.request,
            verified_document: self.verified_document,
            has_written,
            has_deleted: self.effects.has_deleted,
            has_unknown_outcome: self.effects.has_unknown_outcome,
            is_unstable: self.is_unstable,
            is_retryable: self.has_open_transaction || has_conflict,
            block_reason: if let Some(WriteResult::Blocked(reason)) = last_result {
                Some(reason)
            } else {
                None
            },
        }
    }
}
