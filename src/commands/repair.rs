//! `repair`: replays the journal, finds drift, and repairs what the guards allow.

use std::collections::HashSet;

use super::audit::find_drift;
use super::lifecycle::run_under_lease;
use super::report_builder::ReportBuilder;
use crate::engine::confirm::{ConfirmedDrift, confirm_candidates};
use crate::engine::context::RunContext;
use crate::engine::guard::{GuardOptions, Guards, PreflightSchedule, WritePolicy};
use crate::engine::guard_stage::{Backlog, guard_backlog};
use crate::engine::repair::direct::DirectRepairer;
use crate::engine::repair::driver::WriteDriver;
use crate::engine::scan::ScanRequest;
use crate::engine::scan::by_id::find_candidates_with_observer;
use crate::engine::state::journal::Journal;
use crate::engine::state::recovery::JournalRecovery;
use crate::engine::stats::Counts;
use crate::engine::write_context::{LeaseSession, WriteContext};
use crate::error::Result;
use crate::model::finding::{DriftKind, Finding, Outcome};
use crate::model::records::Membership;
use crate::reconcile::compare::candidate::{DriftCandidate, LookupRequest};
use crate::reconcile::compare::lookup_result::LookupResult;
use crate::reconcile::plan::OrphanPolicy;
use crate::report::Report;
use crate::util::progress::Phase;
use crate::util::spill::SpillQueue;

pub async fn repair(
    context: &RunContext<'_>,
    request: ScanRequest<'_>,
    write_context: &WriteContext<'_>,
    policy: &WritePolicy,
    report: &ReportBuilder<'_>,
) -> Report {
    let WriteContext { writer, state, ref state_key, ref holder, versioning, .. } = *write_context;
    let work = async |session: LeaseSession<'_>| {
        if let Some(swap) = session.journal.get_swap() {
            tracing::warn!("the rebuild into `{}` did not finish. Run `trueup rebuild --finish`.", swap.to);
        }
        let recovery = JournalRecovery::new(state, state_key, context.settings.partition);
        context.shutdown.run_until_shutdown(recovery.ensure_exclusive()).await?;
        context.shutdown.run_until_shutdown(recovery.recover_all_journals(session.journal)).await?;

        let options = GuardOptions {
            schedule: PreflightSchedule::BeforeFirstWrite,
            versioning,
            is_gated: session.outbox.gate.is_some(),
            earlier_refusals: Vec::new(),
        };
        let repairer = DirectRepairer::new(context, writer, write_context, Some(session));
        let driver =
            WriteDriver::new(context, Guards::new(context, policy.clone(), options), repairer, Some(session));
        let mut repair = Repair { context, driver: &driver, report, unrepaired_ids: HashSet::new() };
        let result = match repair.replay_journal(session).await {
            Ok(()) => repair.find_and_repair(request).await,
            error => error,
        };
        report.set_refusals(&driver.guards.list_refusals());
        result
    };
    run_under_lease(context, write_context, report, Journal::open(state, state_key, holder.clone()), work)
        .await
}

struct Repair<'a> {
    context: &'a RunContext<'a>,
    driver: &'a WriteDriver<'a>,
    report: &'a ReportBuilder<'a>,
    /// Journaled ids that the replay reported and did not repair. The scan must not report them again.
    unrepaired_ids: HashSet<String>,
}

impl Repair<'_> {
    async fn replay_journal(&mut self, session: LeaseSession<'_>) -> Result<()> {
        let Self { context, report, .. } = *self;
        let shutdown = &context.shutdown;
        let requests = shutdown.run_until_shutdown(session.journal.load_replay_requests()).await?;
        if requests.is_empty() {
            return Ok(());
        }
        report.add_counts(Counts { replayed: requests.len(), ..Counts::default() });
        let mut backlog = Backlog::default();
        let confirm = async {
            let candidates =
                shutdown.run_until_shutdown(find_journal_candidates(context, session, requests)).await?;
            let accept = |confirmed| self.add_to_backlog(confirmed, &mut backlog);
            report.record_confirm(confirm_candidates(context, candidates, accept).await)
        };
        if let Err(error) = confirm.await {
            shutdown.request(error);
        }
        self.guard_and_write(backlog).await?;
        shutdown.run_until_shutdown(session.journal.end_replay()).await
    }

    async fn find_and_repair(&mut self, request: ScanRequest<'_>) -> Result<()> {
        let (context, report, mut backlog) = (self.context, self.report, Backlog::default());
        let accept = |confirmed| self.add_to_backlog(confirmed, &mut backlog);
        match find_drift(context, request, report, accept).await {
            Ok(totals) => self.driver.guards.set_scanned_totals(totals),
            Err(error) => context.shutdown.request(error),
        }
        self.guard_and_write(backlog).await
    }

    /// Reports the findings that need no write, and adds the others to `backlog`.
    fn add_to_backlog(&mut self, confirmed: Vec<ConfirmedDrift>, backlog: &mut Backlog) -> Result<()> {
        let mut unwritten = Vec::new();
        for ConfirmedDrift { mut finding, request, lookup } in confirmed {
            self.driver.guards.add_evidence(&lookup);
            match finding.kind {
                _ if self.unrepaired_ids.contains(&request.id) => continue,
                DriftKind::Unreadable | DriftKind::Ahead => finding.outcome = Outcome::Refused,
                DriftKind::Orphaned
                    if self.context.settings.get_orphan_policy(&request) != OrphanPolicy::Delete => {}
                _ => {
                    backlog.push(finding, request)?;
                    continue;
                }
            }
            unwritten.push((finding, request));
        }
        self.report_outcomes(unwritten);
        Ok(())
    }

    /// Reports every finding in `backlog`. After a shutdown request, it does so without writing.
    async fn guard_and_write(&mut self, backlog: Backlog) -> Result<()> {
        let Self { context, driver, report, .. } = *self;
        let backlog =
            guard_backlog(context, &driver.guards, backlog, |refused| self.report_findings(&refused)).await;
        report.record_writes(driver.repair_backlog(backlog, |outcomes| self.report_outcomes(outcomes)).await)
    }

    fn report_outcomes(&mut self, outcomes: Vec<(Finding, LookupRequest)>) {
        let mut findings = Vec::new();
        for (finding, request) in outcomes {
            if request.is_journaled && finding.outcome != Outcome::Repaired {
                self.unrepaired_ids.insert(request.id);
            }
            findings.push(finding);
        }
        self.report_findings(&findings);
    }

    /// An error requests a shutdown, so that the batches in flight finish instead of being dropped.
    fn report_findings(&self, findings: &[Finding]) {
        self.report.add_findings(findings).unwrap_or_else(|error| self.context.shutdown.request(error));
    }
}

/// Delivers the pending invalidations of the journaled ids, and returns the ids on which the two sides differ.
async fn find_journal_candidates(
    context: &RunContext<'_>,
    LeaseSession { journal, outbox }: LeaseSession<'_>,
    requests: SpillQueue<LookupRequest>,
) -> Result<SpillQueue<DriftCandidate>> {
    // Deliver before the lookup, which then sees any change that a stale fingerprint hid.
    let mut delivered = SpillQueue::default();
    let deliver = async |mut batch: Vec<LookupRequest>| {
        outbox.deliver_pending(&mut batch, journal).await;
        Ok(batch)
    };
    let collect = |batch: Vec<LookupRequest>| batch.iter().try_for_each(|request| delivered.push(request));
    context.process_queue(Phase::Lookup, requests, deliver, collect).await?;

    let defer_if_undecided = |request: &LookupRequest, lookup: &LookupResult, _| {
        let has_unknown_membership =
            lookup.copies().any(|hashed_copy| hashed_copy.copy.membership == Membership::Unknown);
        if request.created.is_some() && has_unknown_membership {
            journal.defer_to_next_run(request);
        }
        Ok(())
    };
    let (mut differing, mut candidates) = (SpillQueue::default(), SpillQueue::default());
    find_candidates_with_observer(context, Phase::Lookup, delivered, &mut differing, defer_if_undecided)
        .await?;
    // An id leaves the journal only when a replay finds that both sides agree.
    for candidate in differing.into_values() {
        let candidate = candidate?;
        if candidate.request.is_journaled {
            journal.defer_to_next_run(&candidate.request);
        }
        candidates.push(&candidate)?;
    }
    Ok(candidates)
}
