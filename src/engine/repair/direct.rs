//! Repairs a batch by writing to the index. Each round reads both sides, journals the ids, writes
//! conditionally and invalidates. The next round's read verifies the write.

use async_trait::async_trait;

use super::attempt::Attempt;
use super::bulk::create_retry_error;
use super::repairer::{RepairBatch, RepairResult, Repairer};
use super::uncommitted::wait_for_commits;
use crate::engine::context::RunContext;
use crate::engine::guard::Guards;
use crate::engine::invalidation::gate::Claim;
use crate::engine::write_context::{LeaseSession, WriteContext};
use crate::error::Result;
use crate::index::IndexWriter;
use crate::model::finding::{DriftKind, Outcome};
use crate::model::records::{IndexLocation, WriteResult};
use crate::net::retry;
use crate::reconcile::compare::comparison::Versioning;
use crate::reconcile::compare::lookup_result::LookupResult;
use crate::reconcile::plan::{OrphanPolicy, Planner, RepairStep};
use crate::reconcile::preflight::screen::ProposedWrite;

/// The most writes for one id. Moving a copy takes two, and each race with the indexer takes one more.
const MAX_ROUNDS: usize = 8;

const OUTSIDE_FILTER: &str = "the alias filter excludes the document, so its write was rolled back. Narrow the \
                              job's source or transform to the documents that the filter includes.";
const ORPHAN_KEPT: &str = "the row has since left the source, and its copy was kept. To delete such copies, set \
                           repair.orphans = \"delete\".";
const CONTENT_ALTERED: &str =
    "the index stores different content than was written. Check the ingest pipeline of the index.";
const TOMBSTONE_CONFLICT: &str = "version conflict: the index has a delete tombstone at this version or above. \
                                  Run again after index.gc_deletes (default 60s) has passed.";
const NOT_REFRESHED: &str = "the copy changed after the last refresh, so it is unknown whether the alias filter \
                             includes it. Refresh the index, then run again.";

pub struct DirectRepairer<'a> {
    context: &'a RunContext<'a>,
    planner: Planner<'a>,
    writer: &'a dyn IndexWriter,
    /// Without it, writes are neither journaled nor invalidated.
    session: Option<LeaseSession<'a>>,
    seed: u64,
}

#[async_trait(?Send)]
impl Repairer for DirectRepairer<'_> {
    async fn repair_batch(
        &self,
        RepairBatch { findings, lookups, claim }: RepairBatch<'_>,
        guards: &Guards<'_>,
    ) -> (Vec<RepairResult>, Result<()>) {
        let mut attempts = Vec::from_iter(findings.into_iter().map(Attempt::new));
        let mut status = Ok(());
        if let Some(refusal) = guards.get_blocking_refusal() {
            attempts.iter_mut().for_each(|attempt| attempt.close(Outcome::Refused, &refusal));
        } else {
            let repair = async {
                let status = self.run_rounds(&mut attempts, lookups, claim, guards).await;
                self.invalidate_cache(&mut attempts).await;
                status
            };
            status = self.context.shutdown.run_with_grace_period(repair).await;
        }
        for attempt in attempts.iter_mut().filter(|attempt| attempt.journal_entry_size.is_some()) {
            if let (Err(error), true) = (&status, attempt.is_open && attempt.last_write.is_some()) {
                attempt
                    .close(Outcome::Failed, format!("the run ended before the write was verified: {error}"));
            }
            self.update_journal(attempt);
        }
        (attempts.into_iter().map(Attempt::into_result).collect(), status)
    }
}

impl<'a> DirectRepairer<'a> {
    /// `writer` must write to the index that `context` reads.
    pub fn new(
        context: &'a RunContext<'a>,
        writer: &'a dyn IndexWriter,
        &WriteContext { versioning, seed, .. }: &WriteContext<'_>,
        session: Option<LeaseSession<'a>>,
    ) -> Self {
        let reader = &context.reader;
        let planner =
            Planner { comparison: &reader.comparison, topology: reader.index.topology(), versioning };
        Self { context, planner, writer, session, seed }
    }

    async fn run_rounds(
        &self,
        attempts: &mut [Attempt],
        mut first_lookups: Option<Vec<LookupResult>>,
        claim: Option<&Claim>,
        guards: &Guards<'_>,
    ) -> Result<()> {
        let (reader, mut delays) = (&self.context.reader, retry::generate_delays(self.seed));
        for round in 0..=MAX_ROUNDS {
            let mut open = Vec::from_iter(attempts.iter_mut().filter(|attempt| attempt.is_open));
            if open.is_empty() {
                break;
            }
            let lookups = match first_lookups.take() {
                Some(lookups) => lookups,
                None => reader.lookup_before_write(open.iter().map(|attempt| &attempt.request)).await?,
            };
            open.iter_mut().zip(&lookups).for_each(|(attempt, lookup)| self.plan_write(attempt, lookup));
            let (mut open, lookups): (Vec<_>, Vec<_>) =
                open.into_iter().zip(&lookups).filter(|(attempt, _)| attempt.is_open).unzip();
            if round == MAX_ROUNDS {
                return fail_remaining(open);
            }
            let awaits_refresh = open.iter().any(|attempt| attempt.next_write.is_none());
            wait_for_commits(reader, guards, &mut open, &lookups).await?;
            apply_preflight(guards, &mut open, &lookups).await?;
            apply_delete_limits(guards, &mut open).await?;
            self.send_writes(&mut open).await?;
            self.invalidate_gate(&mut open, claim).await;
            if awaits_refresh || open.iter().any(|attempt| attempt.get_server_error().is_some()) {
                tokio::time::sleep(delays.next().unwrap_or_default()).await;
            }
        }
        Ok(())
    }

    /// Sets `attempt.next_write`, closes the attempt, or leaves it to wait for a refresh.
    fn plan_write(&self, attempt: &mut Attempt, lookup: &LookupResult) {
        attempt.request.add_locations(lookup.list_locations());
        if attempt.finding.kind == DriftKind::Missing {
            let created =
                attempt.excluded_revision.or(attempt.get_own_revision()).or(attempt.request.created);
            if let Some(write) = created.and_then(|created| self.planner.plan_rollback(lookup, created)) {
                (attempt.excluded_revision, attempt.next_write) = (created, Some(write));
                return;
            }
            if attempt.excluded_revision.is_some() {
                return attempt.close(Outcome::Failed, OUTSIDE_FILTER);
            }
        }
        // A put of this run may have raced with the deletion of the row.
        let may_delete = self.context.settings.get_orphan_policy(&attempt.request) == OrphanPolicy::Delete
            || attempt.effects.has_put;
        let write = match self.planner.plan_next_step(lookup, attempt.get_own_revision()) {
            RepairStep::Done => return attempt.mark_verified(lookup),
            RepairStep::Wait => return,
            RepairStep::Refuse(reason) => return attempt.close(Outcome::Refused, reason),
            RepairStep::DeleteOrphan(_) if !may_delete => return attempt.close(Outcome::Found, ORPHAN_KEPT),
            RepairStep::Write(write) | RepairStep::DeleteOrphan(write) => write,
        };
        let repeated_put = attempt.last_write.as_ref().filter(|(last_write, _)| {
            write.body.is_some()
                && last_write.body == write.body
                && last_write.location.routing == write.location.routing
        });
        match repeated_put {
            Some(_) if lookup.copies().any(|hashed_copy| attempt.is_own_copy(&hashed_copy.copy)) => {
                attempt.close(Outcome::Failed, CONTENT_ALTERED)
            }
            Some((last_write, WriteResult::Conflict))
                if *last_write == write && self.planner.versioning == Versioning::External =>
            {
                attempt.close(Outcome::Failed, TOMBSTONE_CONFLICT)
            }
            _ => {
                if let Some(LeaseSession { outbox, .. }) = self.session {
                    outbox.add_invalidations(&mut attempt.request.pending_invalidation, lookup);
                }
                attempt.next_write = Some(write);
            }
        }
    }

    async fn send_writes(&self, open: &mut [&mut Attempt]) -> Result<()> {
        let (mut attempts, mut writes) = (Vec::new(), Vec::new());
        for attempt in open {
            let Some(write) = attempt.next_write.take() else { continue };
            let indices = self.planner.topology.indices.iter();
            let targets = indices.filter(|index| write.through_alias || **index == write.location.index);
            let locations =
                targets.map(|index| IndexLocation { index: index.clone(), ..write.location.clone() });
            attempt.request.add_locations(locations);
            attempts.push(attempt);
            writes.push(write);
        }
        if writes.is_empty() {
            return Ok(());
        }
        let journal = self.session.map(|session| session.journal);
        let mut unrecorded = Vec::new();
        for attempt in &mut attempts {
            let size =
                attempt.request.locations.len() + attempt.request.pending_invalidation.count_operations();
            if attempt.journal_entry_size.replace(size) != Some(size) {
                unrecorded.push(&attempt.request);
            }
        }
        if let Some(journal) = journal.filter(|_| !unrecorded.is_empty()) {
            journal.record_in_flight(&unrecorded).await?;
        }
        // A write to a concrete index that has been deleted would create it again.
        self.context.reader.index.check_alias_unchanged().await?;
        if let Some(journal) = journal {
            journal.lease.ensure_held().await?;
        }

        // A shutdown may drop this future before the reply arrives, so each outcome is unknown until then.
        let previous_effects = Vec::from_iter(attempts.iter().map(|attempt| attempt.effects));
        for (attempt, write) in attempts.iter_mut().zip(&writes) {
            attempt.record_write_result(write.clone(), WriteResult::Unknown(String::new()));
        }
        let results = self.writer.write_batch(&writes).await;
        for (attempt, effects, write, result) in itertools::izip!(attempts, previous_effects, writes, results)
        {
            attempt.effects = effects;
            attempt.record_write_result(write, result);
        }
        Ok(())
    }

    /// Must run before the next lookup, which then sees any change that the old fingerprint hid.
    async fn invalidate_gate(&self, open: &mut [&mut Attempt], claim: Option<&Claim>) {
        let Some(LeaseSession { outbox, .. }) = self.session else { return };
        let stale = open.iter().filter(|attempt| attempt.is_open && attempt.effects.has_stale_gate);
        let requests = Vec::from_iter(stale.map(|attempt| &attempt.request));
        if outbox.clear_gate(&requests, claim).await {
            open.iter_mut().for_each(|attempt| attempt.effects.has_stale_gate &= !attempt.is_open);
        }
    }

    /// Runs after the last write, so that an id has one event regardless of its number of writes.
    async fn invalidate_cache(&self, attempts: &mut [Attempt]) {
        let Some(LeaseSession { journal, outbox }) = self.session else { return };
        if !journal.lease.is_held() {
            // A run that took over the lease may have sent the journaled events before these writes were applied.
            attempts
                .iter_mut()
                .for_each(|attempt| outbox.renew_event(&mut attempt.request.pending_invalidation));
        }
        let stale = attempts.iter().filter(|attempt| attempt.effects.has_stale_cache);
        let requests = Vec::from_iter(stale.map(|attempt| &attempt.request));
        outbox.schedule_cache_invalidations(&requests, journal).await;
        attempts.iter_mut().for_each(|attempt| attempt.effects.has_stale_cache = false);
    }

    /// Removes the id from the journal, unless the next run must check it or deliver its invalidations.
    fn update_journal(&self, Attempt { finding, request, effects, .. }: &mut Attempt) {
        let Some(LeaseSession { journal, outbox }) = self.session else { return };
        let mut undelivered = request.pending_invalidation.clone();
        undelivered.mark_delivered(!effects.has_stale_gate, !effects.has_stale_cache);
        if !undelivered.is_empty() {
            outbox.mark_pending(&request.id);
        }
        if effects.has_unknown_outcome {
            // If the write is applied late, every invalidation is needed again.
            outbox.renew_event(&mut request.pending_invalidation);
        } else {
            request.pending_invalidation = undelivered;
        }
        let is_unverified = effects.has_put && finding.outcome != Outcome::Repaired;
        // A delete leaves a tombstone that may reject the indexer's next write, so it needs a later lookup too.
        if is_unverified
            || effects.may_be_deleted
            || effects.has_unknown_outcome
            || effects.has_deleted
            || !request.pending_invalidation.is_empty()
        {
            journal.defer_to_next_run(request);
        } else {
            journal.mark_verified(request);
        }
    }
}

/// Closes the attempts whose next write the preflight refuses. A delete that rolls back a repair is exempt.
async fn apply_preflight(
    guards: &Guards<'_>,
    open: &mut [&mut Attempt],
    lookups: &[&LookupResult],
) -> Result<()> {
    let (positions, writes): (Vec<_>, Vec<_>) = (open.iter().zip(lookups).enumerate())
        .filter_map(|(position, (attempt, lookup))| {
            let write = attempt.next_write.as_ref()?;
            let was_repaired = attempt.effects.has_put || attempt.request.is_journaled;
            let is_rollback = attempt.excluded_revision.is_some()
                || lookup.get_expected_document().is_none() && was_repaired;
            (write.body.is_some() || !is_rollback).then(|| (position, ProposedWrite::new(lookup, write)))
        })
        .unzip();
    let (refusals, blocking_refusal) = (guards.check_writes(&writes).await?, guards.get_blocking_refusal());
    for (position, refusal) in positions.into_iter().zip(refusals) {
        if let Some(refusal) = refusal.as_ref().or(blocking_refusal.as_ref()) {
            open[position].close(Outcome::Refused, refusal);
        }
    }
    Ok(())
}

async fn apply_delete_limits(guards: &Guards<'_>, open: &mut [&mut Attempt]) -> Result<()> {
    // Deleting a document that this run created only restores the earlier state. A retry was counted already.
    let is_guarded = |attempt: &Attempt| {
        attempt.next_write.as_ref().is_some_and(|write| write.body.is_none())
            && !(attempt.effects.has_put && attempt.finding.kind == DriftKind::Missing)
            && attempt.last_write.as_ref().is_none_or(|(last_write, _)| last_write.body.is_some())
    };
    let mut guarded = Vec::from_iter(open.iter_mut().filter(|attempt| is_guarded(attempt)));
    if guarded.is_empty() {
        return Ok(());
    }
    let is_rollback = guarded.iter().all(|attempt| attempt.effects.has_put);
    let is_planned =
        |attempt: &Attempt| matches!(attempt.finding.kind, DriftKind::Orphaned | DriftKind::Misplaced);
    let unplanned_count = guarded.iter().filter(|attempt| !is_planned(attempt)).count() as u64;
    if let Some(refusal) = guards.check_deletes(guarded.len() as u64, unplanned_count, is_rollback).await? {
        guarded.iter_mut().for_each(|attempt| attempt.close(Outcome::Refused, &refusal));
    }
    Ok(())
}

/// Closes the attempts that are open after the last round. Returns an error if the server caused that.
fn fail_remaining(open: Vec<&mut Attempt>) -> Result<()> {
    let mut result = Ok(());
    for attempt in open {
        let detail = match (attempt.get_server_error(), &attempt.next_write) {
            (Some(reason), _) => {
                result = Err(create_retry_error(reason));
                reason.to_owned()
            }
            (_, None) => NOT_REFRESHED.to_owned(),
            (_, Some(_)) => format!(
                "the document changed again during each of {MAX_ROUNDS} write attempts. Run again later."
            ),
        };
        attempt.is_unstable = attempt.next_write.is_some() && attempt.get_server_error().is_none();
        attempt.close(Outcome::Failed, detail);
    }
    result
}
