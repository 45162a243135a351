//! The main loop of `sync`. It alternates between processing the input and replaying the journal.

use std::pin::pin;
use std::time::Duration;

use futures::FutureExt;
use futures::stream::{FuturesUnordered, StreamExt};
use tokio::time::{Instant, sleep};

use super::inbox::Inbox;
use crate::commands::report_builder::ReportBuilder;
use crate::document::json::Parser;
use crate::engine::invalidation::gate::{Claim, Gate};
use crate::engine::lookup::MAX_CONCURRENT_BATCHES;
use crate::engine::repair::driver::{LATE_WRITE_WINDOW, WriteDriver};
use crate::engine::state::recovery::JournalRecovery;
use crate::engine::write_context::LeaseSession;
use crate::error::{Error, Result};
use crate::index::MAX_SEARCH_LAG;
use crate::reconcile::compare::candidate::LookupRequest;
use crate::reconcile::compare::documents::ExpectedState;
use crate::util::progress::Phase;

/// Several times the batch size of a repair, because the gate is expected to skip most ids.
const MAX_BATCH_IDS: usize = 4_000;
/// How often the journals of other runs are read, and how often Redis is probed while invalidations are pending.
const POLL_INTERVAL: Duration = Duration::from_secs(5);
/// The input waits during a replay, so the time between replays is at least this multiple of the last one's duration.
const REPLAY_SPACING_FACTOR: u32 = 10;
/// How long a refresh is assumed to take.
const REFRESH_DURATION: Duration = Duration::from_millis(500);

/// An id that the gate does not skip, and its gate key.
type GateMiss<'a> = (&'a str, Option<String>);

/// Lasts until the input ends or the alias moves.
pub(super) struct SyncSession<'a> {
    pub driver: &'a WriteDriver<'a>,
    pub lease: LeaseSession<'a>,
    pub recovery: &'a JournalRecovery<'a>,
    pub report: &'a ReportBuilder<'a>,
    pub delete_period: Duration,
}

/// The journal entries that are due for a replay.
#[derive(Clone, Copy, PartialEq, Eq)]
enum DueEntries {
    /// Only those that were recovered from other runs.
    Recovered,
    All,
}

impl SyncSession<'_> {
    pub async fn run(&self, inbox: &mut Inbox) -> Result<()> {
        let (context, journal) = (self.driver.context, self.lease.journal);
        let (shutdown, mut period_started_at) = (&context.shutdown, Instant::now());
        shutdown.run_until_shutdown(self.recovery.recover_journals(journal)).await?;
        loop {
            let replay_started_at = Instant::now();
            self.replay_journal().await?;
            context.start_phase(Phase::Sync, 0);
            context.progress.ids.advance(inbox.stats.read);
            self.process_input(inbox, replay_started_at.elapsed() * REPLAY_SPACING_FACTOR).await?;
            if inbox.is_done() {
                break;
            }
            if period_started_at.elapsed() >= self.delete_period {
                period_started_at = Instant::now();
                self.driver.guards.reset_delete_counts();
            }
        }
        shutdown.run_until_shutdown(self.recovery.recover_all_journals(journal)).await?;
        if shutdown.run_until_shutdown(async { Ok(self.can_deliver_pending().await) }).await? {
            self.start_replay_cycle();
        }
        self.replay_journal().await
    }

    async fn replay_journal(&self) -> Result<()> {
        // The journal may have ids that another run read just before it ended.
        if self.lease.journal.has_replay() {
            self.wait_for_refresh(Instant::now()).await?;
        }
        let result = self.driver.replay_journal(|findings| self.report.add_findings(&findings)).await;
        self.publish_stats();
        self.report.record_writes(result)
    }

    /// Processes ids until the input ends or a replay is due, and then finishes the batches in flight.
    async fn process_input(&self, inbox: &mut Inbox, min_replay_delay: Duration) -> Result<()> {
        let WriteDriver { context, guards, .. } = self.driver;
        let mut replay_timer =
            pin!(context.shutdown.run_until_shutdown(self.wait_for_replay(min_replay_delay)));
        let (mut batches, mut due_entries, mut first_error) = (FuturesUnordered::new(), None, None::<Error>);
        loop {
            let is_ending = due_entries.is_some() || first_error.is_some();
            while !is_ending
                && batches.len() < MAX_CONCURRENT_BATCHES
                && let Some(ids) = inbox.take_batch(MAX_BATCH_IDS)
            {
                batches.push(async move { (self.sync_batch(&ids).await, ids) });
            }
            if batches.is_empty() && (is_ending || inbox.is_done()) {
                break;
            }
            tokio::select! {
                biased;
                Some((result, ids)) = batches.next() => {
                    let processed_count = if result.is_ok() { ids.len() as u64 } else { 0 };
                    context.progress.ids.advance(processed_count);
                    inbox.stats.skipped += result.as_ref().unwrap_or(&0);
                    inbox.finish_batch(ids, result.is_ok());
                    self.report.update(|report| {
                        *report.listed.get_or_insert(0) += processed_count;
                        report.signals = Some(inbox.stats);
                    });
                    self.publish_stats();
                    first_error = first_error.or(result.err());
                    // Every later write would be refused too, and nobody would notice until the input ended.
                    if guards.get_blocking_refusal().is_some() {
                        inbox.close_input();
                    }
                }
                result = &mut replay_timer, if due_entries.is_none() => {
                    due_entries = Some(*result.as_ref().unwrap_or(&DueEntries::Recovered));
                    first_error = first_error.or(result.err());
                }
                () = inbox.receive_ids(), if inbox.has_capacity() => {}
            }
        }
        if due_entries == Some(DueEntries::All) {
            self.start_replay_cycle();
        }
        first_error.map_or(Ok(()), Err)
    }

    /// `min_delay` applies only to the entries of this run.
    async fn wait_for_replay(&self, min_delay: Duration) -> Result<DueEntries> {
        let (journal, started_at) = (self.lease.journal, Instant::now());
        loop {
            sleep(POLL_INTERVAL).await;
            self.publish_stats();
            self.recovery.recover_journals(journal).await?;
            if journal.has_replay() {
                return Ok(DueEntries::Recovered);
            }
            let elapsed = started_at.elapsed();
            if elapsed >= min_delay && (elapsed >= LATE_WRITE_WINDOW || self.can_deliver_pending().await) {
                return Ok(DueEntries::All);
            }
        }
    }

    /// Keeps the report current for the metrics that are pushed during the run.
    fn publish_stats(&self) {
        self.report.update(|report| report.invalidation = self.lease.outbox.get_stats());
        self.report.set_refusals(&self.driver.guards.list_refusals());
    }

    async fn can_deliver_pending(&self) -> bool {
        let outbox = self.lease.outbox;
        outbox.get_stats().is_some_and(|stats| stats.pending > 0) && outbox.is_reachable().await
    }

    /// Makes the entries that were deferred to the next run due now, because `sync` may never restart.
    fn start_replay_cycle(&self) {
        self.lease.outbox.clear_pending();
        self.lease.journal.begin_next_run();
    }

    /// Returns the number of ids that the gate skipped. The write driver gets the others.
    async fn sync_batch(&self, ids: &[String]) -> Result<u64> {
        let (context, started_at) = (self.driver.context, Instant::now());
        let misses = match &self.lease.outbox.gate {
            Some(gate) => context.shutdown.run_until_shutdown(self.find_gate_misses(gate, ids)).await?,
            None => ids.iter().map(|id| (id.as_str(), None)).collect(),
        };
        if !misses.is_empty() {
            self.wait_for_refresh(started_at).await?;
        }
        let skipped_count = ids.len() - misses.len();
        for misses in context.reader.split_into_batches(misses.into_iter().map(Ok)) {
            self.write_misses(&misses?).await?;
        }
        Ok(skipped_count as u64)
    }

    /// Whether a copy can be in a location that the source document no longer names, where only a search finds it.
    fn needs_search(&self) -> bool {
        let reader = &self.driver.context.reader;
        reader.comparison.routing_field.is_some() || reader.index.topology().indices.len() > 1
    }

    /// If lookups need a search, waits until a search shows everything that was written before `written_at`.
    async fn wait_for_refresh(&self, written_at: Instant) -> Result<()> {
        if !self.needs_search() {
            return Ok(());
        }
        let context = self.driver.context;
        let interval = context.reader.index.refresh_interval().unwrap_or(MAX_SEARCH_LAG).min(MAX_SEARCH_LAG);
        let delay = (interval + REFRESH_DURATION).saturating_sub(written_at.elapsed());
        context.shutdown.run_until_shutdown(sleep(delay).map(Ok)).await
    }

    async fn find_gate_misses<'i>(&self, gate: &Gate, ids: &'i [String]) -> Result<Vec<GateMiss<'i>>> {
        let (reader, outbox) = (&self.driver.context.reader, self.lease.outbox);
        let (mut misses, mut parser) = (Vec::new(), Parser::default());
        for ids in reader.split_into_batches(ids.iter().map(|id| Ok(id.as_str()))) {
            let (ids, mut entries) = (ids?, Vec::new());
            for (&id, expected) in ids.iter().zip(reader.get_expected_documents(&ids).await?) {
                let document = match &expected {
                    ExpectedState::Present(document) => Some(document),
                    _ => None,
                };
                let fingerprint = document.map(|document| document.fingerprint);
                entries.push((id, gate.render_key(id, document, &mut parser), fingerprint));
            }
            let keys = Vec::from_iter(entries.iter().filter_map(|(_, key, _)| key.as_deref()));
            let mut values = outbox.record_result(gate.store.get(&keys).await).into_iter().flatten();
            for (id, key, fingerprint) in entries {
                let stored = key.as_ref().and_then(|_| values.next()?);
                if stored.is_none() || stored != fingerprint.map(|hash| hash.to_hex().into_bytes()) {
                    misses.push((id, key));
                }
            }
        }
        Ok(misses)
    }

    async fn write_misses(&self, misses: &[GateMiss<'_>]) -> Result<()> {
        let (outbox, topology) = (self.lease.outbox, self.driver.context.reader.index.topology());
        let claim = Claim::new(&outbox.create_unique_token());
        if let Some(gate) = &outbox.gate {
            let keys = Vec::from_iter(misses.iter().filter_map(|(_, key)| key.as_deref()));
            outbox.record_result(gate.clear_fingerprints(&keys, Some(&claim)).await);
        }
        let is_single_unrouted_copy = !self.needs_search() && topology.routing.is_none();
        let requests =
            misses.iter().map(|(id, _)| LookupRequest { is_single_unrouted_copy, ..LookupRequest::new(*id) });
        let (converged, status) = self.driver.converge_batch(requests.collect(), Some(&claim)).await;
        self.report.add_counts(converged.counts);
        self.report.add_findings(&converged.findings).and(status)?;
        if let Some(gate) = &outbox.gate {
            outbox.record_result(gate.store_fingerprints(claim, &converged.verified_documents).await);
        }
        Ok(())
    }
}
