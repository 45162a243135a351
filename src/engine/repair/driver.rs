//! The write driver of `repair`, `sync` and `rebuild`.
//!
//! `repair` passes findings that were confirmed after `compare.settle`, because the live indexer may have been
//! about to write them. `sync` is itself the indexer, and no indexer will write what a rebuild has missed, so
//! those two *converge* their ids: they look them up and repair the differences immediately.

use std::sync::OnceLock;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::time::Instant;

use super::bulk::create_blocked_error;
use super::repairer::{RepairBatch, RepairResult, Repairer};
use crate::engine::context::RunContext;
use crate::engine::guard::{Guards, WriteVolume};
use crate::engine::guard_stage::Backlog;
use crate::engine::invalidation::gate::Claim;
use crate::engine::stats::{Counts, StageResult};
use crate::engine::write_context::LeaseSession;
use crate::error::Result;
use crate::model::finding::{DriftKind, Finding, Outcome};
use crate::reconcile::compare::candidate::LookupRequest;
use crate::reconcile::compare::documents::ExpectedDocument;
use crate::reconcile::compare::lookup_result::{LookupResult, Verdict};
use crate::reconcile::plan::OrphanPolicy;
use crate::util::progress::Phase;
use crate::util::spill::SpillQueue;

/// How long the index keeps a delete tombstone, and how late a write without a reply is assumed to be applied.
pub const LATE_WRITE_WINDOW: Duration = Duration::from_secs(60);

pub struct WriteDriver<'a> {
    pub context: &'a RunContext<'a>,
    pub guards: Guards<'a>,
    repairer: Box<dyn Repairer + 'a>,
    /// `None` if the writes need no journal and no invalidation.
    session: Option<LeaseSession<'a>>,
    /// Set once the guards have run for converged ids.
    first_write_check: OnceCell<()>,
    /// The ids whose write got no reply, each with the time at which its batch ended.
    unacknowledged_writes: Mutex<Vec<(Instant, LookupRequest)>>,
}

#[derive(Default)]
pub struct ConvergedBatch {
    pub counts: Counts,
    /// The ids that differed, each with its outcome.
    pub findings: Vec<Finding>,
    /// The documents that the index had after all writes of this run were applied.
    pub verified_documents: Vec<(String, ExpectedDocument)>,
}

impl<'a> WriteDriver<'a> {
    pub fn new(
        context: &'a RunContext<'a>,
        guards: Guards<'a>,
        repairer: impl Repairer + 'a,
        session: Option<LeaseSession<'a>>,
    ) -> Self {
        let (first_write_check, unacknowledged_writes) = Default::default();
        Self {
            context,
            guards,
            repairer: Box::new(repairer),
            session,
            first_write_check,
            unacknowledged_writes,
        }
    }

    /// Repairs findings that have passed the guard stage. An error requests a shutdown, after which the
    /// remaining findings are passed to `report` without a write.
    pub async fn repair_backlog(
        &self,
        backlog: Backlog,
        mut report: impl FnMut(Vec<(Finding, LookupRequest)>),
    ) -> StageResult<Counts> {
        let (shutdown, mut stats) = (&self.context.shutdown, Counts::default());
        if backlog.findings.is_empty() {
            return StageResult { stats, output: shutdown.check() };
        }
        let repair = async |findings| {
            let batch = RepairBatch { findings, lookups: None, claim: None };
            let (results, status) = self.repairer.repair_batch(batch, &self.guards).await;
            status.unwrap_or_else(|error| shutdown.request(error));
            Ok(results)
        };
        let consume = |results: Vec<RepairResult>| {
            stats.deleted += results.iter().filter(|result| result.has_deleted).count() as u64;
            report(results.into_iter().map(|result| (result.finding, result.request)).collect());
            Ok(())
        };
        let output = self.context.process_queue(Phase::Repair, backlog.findings, repair, consume).await;
        StageResult { stats, output: output.and_then(|()| shutdown.check()) }
    }

    /// The ids must be distinct, and in no other batch that is in flight. After an error, the result has only
    /// the repaired findings, and the caller must retry every id.
    pub async fn converge_batch(
        &self,
        requests: Vec<LookupRequest>,
        claim: Option<&Claim>,
    ) -> (ConvergedBatch, Result<()>) {
        let mut converged = ConvergedBatch::default();
        let status = self.lookup_and_repair(requests, claim, &mut converged).await;
        if status.is_err() {
            converged.findings.retain(|finding| finding.outcome == Outcome::Repaired);
        }
        (converged, status)
    }

    /// After an error, the batches in flight finish and no more are started.
    pub async fn converge_all(
        &self,
        requests: SpillQueue<LookupRequest>,
        mut report: impl FnMut(Vec<Finding>) -> Result<()>,
    ) -> StageResult<Counts> {
        let (mut stats, first_error) = (Counts::default(), OnceLock::new());
        let converge = async |requests| match first_error.get() {
            Some(_) => Ok(None),
            None => Ok(Some(self.converge_batch(requests, None).await)),
        };
        let consume = |result: Option<(ConvergedBatch, Result<()>)>| {
            let Some((converged, status)) = result else { return Ok(()) };
            stats += converged.counts;
            if let Err(error) = status.and(report(converged.findings)) {
                first_error.get_or_init(|| error);
            }
            Ok(())
        };
        let output = self.context.process_queue(Phase::Repair, requests, converge, consume).await;
        StageResult { stats, output: output.and(first_error.into_inner().map_or(Ok(()), Err)) }
    }

    /// Converges the ids that earlier runs, or earlier cycles of this run, left in the journal.
    pub async fn replay_journal(
        &self,
        report: impl FnMut(Vec<Finding>) -> Result<()>,
    ) -> StageResult<Counts> {
        let (shutdown, mut stats) = (&self.context.shutdown, Counts::default());
        let replay = async {
            let Some(LeaseSession { journal, .. }) = self.session else { return Ok(()) };
            let requests = shutdown.run_until_shutdown(journal.load_replay_requests()).await?;
            if requests.is_empty() {
                return Ok(());
            }
            stats.replayed = requests.len();
            self.unacknowledged_writes.lock().retain(|(ended_at, _)| ended_at.elapsed() < LATE_WRITE_WINDOW);
            for (_, request) in self.unacknowledged_writes.lock().iter() {
                journal.defer_to_next_run(request);
            }
            let converged = self.converge_all(requests, report).await;
            stats += converged.stats;
            converged.output?;
            shutdown.run_until_shutdown(journal.end_replay()).await
        };
        let output = replay.await;
        StageResult { stats, output }
    }

    async fn lookup_and_repair(
        &self,
        mut requests: Vec<LookupRequest>,
        claim: Option<&Claim>,
        converged: &mut ConvergedBatch,
    ) -> Result<()> {
        let RunContext { reader, shutdown, .. } = self.context;
        let lookup_all = async {
            if let Some(LeaseSession { journal, outbox }) = self.session {
                outbox.deliver_pending(&mut requests, journal).await;
            }
            reader.lookup_before_write(&requests).await
        };
        let all_lookups = shutdown.run_until_shutdown(lookup_all).await?;
        let (mut findings, mut lookups) = (Vec::new(), Vec::new());
        for (request, lookup) in requests.into_iter().zip(all_lookups) {
            if let Some(finding) = self.classify_lookup(&request, &lookup, converged) {
                findings.push((finding, request));
                lookups.push(lookup);
            }
        }
        if !findings.is_empty() {
            shutdown.run_until_shutdown(self.check_first_write()).await?;
            let batch = RepairBatch { findings, lookups: Some(lookups), claim };
            let (results, status) = self.repairer.repair_batch(batch, &self.guards).await;
            // No later scan would find these ids again, so a write block must fail the batch.
            let block =
                results.iter().find_map(|result| result.block_reason.as_deref()).map(create_blocked_error);
            results.into_iter().for_each(|result| self.record_result(result, converged));
            status.and(block.map_or(Ok(()), Err))?;
        }
        // If the alias has moved, the lookups describe an index that it no longer points to.
        shutdown.run_until_shutdown(reader.index.check_alias_unchanged()).await
    }

    /// Returns the finding of an id that needs a repair. Any other id is added to `converged`.
    fn classify_lookup(
        &self,
        request: &LookupRequest,
        lookup: &LookupResult,
        converged: &mut ConvergedBatch,
    ) -> Option<Finding> {
        let reader = &self.context.reader;
        let Verdict::Drift(kind) = lookup.get_verdict(&reader.comparison) else {
            let verified =
                lookup.get_document_if_indexed().map(|document| (lookup.id.clone(), document.clone()));
            converged.verified_documents.extend(verified);
            return None;
        };
        let orphan_policy =
            (kind == DriftKind::Orphaned).then(|| self.context.settings.get_orphan_policy(request));
        if orphan_policy == Some(OrphanPolicy::Ignore) {
            converged.counts.ignored_orphans += 1;
            return None;
        }
        // Evidence that is added after the preflight would grow without bound in a `sync`.
        if !self.first_write_check.initialized() {
            self.guards.add_evidence(lookup);
        }
        let finding = lookup.build_finding(kind, &reader.comparison, reader.index.topology());
        if orphan_policy == Some(OrphanPolicy::Report) {
            converged.findings.push(finding);
            return None;
        }
        Some(finding)
    }

    /// Runs the guards once, and then returns to the current phase.
    async fn check_first_write(&self) -> Result<()> {
        let progress = self.context.progress;
        let check = async || {
            let (phase, (done_count, total_count)) = (*progress.phase.lock(), progress.ids.read());
            self.guards.run_preflight().await?;
            self.guards.check_volume(WriteVolume { id_count: 1, delete_count: 0 }).await?;
            self.context.start_phase(phase, total_count);
            progress.ids.advance(done_count);
            Ok(())
        };
        self.first_write_check.get_or_try_init(check).await.copied()
    }

    fn record_result(&self, result: RepairResult, converged: &mut ConvergedBatch) {
        let RepairResult { finding, request, is_unstable, .. } = result;
        let is_repaired = finding.outcome == Outcome::Repaired;
        converged.counts.deleted += u64::from(result.has_deleted);
        if let Some(LeaseSession { journal, .. }) = self.session {
            if request.is_journaled && !is_repaired {
                journal.defer_to_next_run(&request);
            } else if result.is_retryable || is_unstable {
                journal.defer_to_next_run(&LookupRequest::new(&request.id));
            }
        }
        // An id that keeps changing will arrive again, and one that another writer repaired was not drift.
        if is_unstable || is_repaired && !result.has_written {
            converged.counts.settled += 1;
        } else {
            converged.findings.push(finding);
        }
        if result.has_unknown_outcome {
            self.unacknowledged_writes.lock().push((Instant::now(), request));
        } else if let Some(document) = result.verified_document {
            converged.verified_documents.push((request.id, document));
        }
    }
}
