//! Invalidates the gate and the cache after a write, and sends the stream's event.
//!
//! A write's invalidation is stored in the journal before the write, and removed only after it is delivered.
//! So a Redis failure never fails a run: what was not delivered stays pending for the next run.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use itertools::Itertools;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::delay_queue::DelayQueue;
use super::gate::{Claim, Gate};
use crate::document::json::Parser;
use crate::document::template::Template;
use crate::engine::shutdown::Shutdown;
use crate::engine::state::journal::Journal;
use crate::error::Result;
use crate::kv::{KeyValueStore, StreamEvent};
use crate::model::invalidation::{InvalidationStats, PendingInvalidation};
use crate::model::records::hash_id;
use crate::net::rate_limit::RateLimiter;
use crate::reconcile::compare::candidate::LookupRequest;
use crate::reconcile::compare::lookup_result::LookupResult;

/// A Redis failure within this time of the previous one belongs to the same outage, and is not logged.
const OUTAGE_GAP: Duration = Duration::from_secs(300);
/// How far the deletions may fall behind `cache.delay`, at `cache.rate`, before index writes wait.
const MAX_BACKLOG: Duration = Duration::from_secs(8);
/// The seconds of quota that `RateLimiter::max_batch_size` corresponds to.
const RATE_LIMITER_BATCH_SECONDS: f64 = 0.125;
/// Bounds the delay queue's memory for any `cache.rate` and `cache.delay`.
const MAX_QUEUED_IDS: usize = 200_000;

/// The stores whose data is derived from indexed documents.
#[derive(Clone, Default)]
pub struct InvalidationTargets {
    pub gate: Option<Gate>,
    pub cache: Option<Cache>,
}

#[derive(Clone)]
pub struct Cache {
    pub store: Arc<dyn KeyValueStore>,
    pub keys: Vec<Template>,
    pub rate_limiter: RateLimiter,
    /// The time from a write to its deletions. Until the index refreshes, a search would cache the old content again.
    pub delay: Duration,
    /// The stream's name and its approximate maximum length.
    pub stream: Option<(String, u64)>,
}

impl Cache {
    fn get_queue_capacity(&self) -> usize {
        let keys_per_second = self.rate_limiter.max_batch_size() as f64 / RATE_LIMITER_BATCH_SECONDS;
        let seconds = self.delay.saturating_add(MAX_BACKLOG).as_secs_f64();
        ((keys_per_second * seconds) as usize).min(MAX_QUEUED_IDS)
    }
}

#[derive(Default)]
pub(crate) struct Outbox {
    pub gate: Option<Gate>,
    cache: Option<Cache>,
    alias: String,
    seed: u64,
    token_count: AtomicU64,
    stats: Mutex<InvalidationStats>,
    /// The hashes of the ids whose invalidation failed.
    pending_ids: Mutex<HashSet<u64>>,
    last_failure_at: Mutex<Option<Instant>>,
    delay_queue: DelayQueue,
}

impl Outbox {
    /// `seed` must be unique to this run.
    pub fn new(InvalidationTargets { gate, cache }: InvalidationTargets, alias: &str, seed: u64) -> Self {
        Self { gate, cache, alias: alias.to_owned(), seed, ..Self::default() }
    }

    pub fn is_enabled(&self) -> bool {
        self.gate.is_some() || self.cache.is_some()
    }

    pub fn get_stats(&self) -> Option<InvalidationStats> {
        let pending = self.pending_ids.lock().len() as u64;
        self.is_enabled().then(|| InvalidationStats { pending, ..self.stats.lock().clone() })
    }

    /// Resets the pending count before the pending invalidations are retried.
    pub fn clear_pending(&self) {
        self.pending_ids.lock().clear();
    }

    pub fn mark_pending(&self, id: &str) {
        self.pending_ids.lock().insert(hash_id(id));
    }

    /// Returns true if the gate's and the cache's servers answer a ping.
    pub async fn is_reachable(&self) -> bool {
        let stores =
            self.gate.iter().map(|gate| &gate.store).chain(self.cache.iter().map(|cache| &cache.store));
        futures::future::try_join_all(stores.map(|store| store.ping())).await.is_ok()
    }

    /// Returns a token that is unique across all runs.
    pub fn create_unique_token(&self) -> String {
        format!("{:016x}-{}", self.seed, self.token_count.fetch_add(1, Ordering::Relaxed))
    }

    /// Gives the event a new key, so that no consumer drops it as a duplicate.
    pub fn renew_event(&self, pending: &mut PendingInvalidation) {
        pending.event = pending.event.take().map(|_| self.create_unique_token());
    }

    /// Adds to `pending` the invalidations that a write after `lookup` requires.
    pub fn add_invalidations(&self, pending: &mut PendingInvalidation, lookup: &LookupResult) {
        let copies = lookup.copies().map(|hashed_copy| &*hashed_copy.copy.body);
        let expected = lookup.get_expected_document().map(|expected| &*expected.body);
        self.add_invalidations_for_bodies(pending, &lookup.id, copies.chain(expected));
    }

    /// Renders the keys from each of `bodies`, because the cached lists of both the old and the new content
    /// become stale.
    pub fn add_invalidations_for_bodies<'a>(
        &self,
        pending: &mut PendingInvalidation,
        id: &str,
        bodies: impl Iterator<Item = &'a [u8]>,
    ) {
        if !self.is_enabled() {
            return;
        }
        let (gate, mut parser) = (self.gate.as_ref().map(|gate| &gate.key), Parser::default());
        let cache = self.cache.as_ref().map_or(&[][..], |cache| &cache.keys);
        let needs_fields = gate.into_iter().chain(cache).any(|key| key.fields().next().is_some());
        for body in bodies.filter(|_| needs_fields).chain([&b"{}"[..]]) {
            let Ok(document) = parser.parse(body) else { continue };
            pending.gate.extend(gate.and_then(|key| key.render(id, document).ok()));
            pending.cache.extend(cache.iter().filter_map(|key| key.render(id, document).ok()));
        }
        if self.cache.as_ref().is_some_and(|cache| cache.stream.is_some()) {
            pending.event.get_or_insert_with(|| self.create_unique_token());
        }
    }

    /// Returns true if the fingerprints of `requests` were cleared. Each id then needs another lookup.
    pub async fn clear_gate(&self, requests: &[&LookupRequest], claim: Option<&Claim>) -> bool {
        let keys = requests.iter().flat_map(|request| &request.pending_invalidation.gate);
        let keys = Vec::from_iter(keys.map(String::as_str));
        let Some(gate) = self.gate.as_ref().filter(|_| !keys.is_empty()) else { return true };
        let is_cleared = self.record_result(gate.clear_fingerprints(&keys, claim).await).is_some();
        self.stats.lock().gate_keys += if is_cleared { keys.len() as u64 } else { 0 };
        is_cleared
    }

    /// Delivers the invalidations that earlier writes left pending. Those that fail stay in the journal.
    pub async fn deliver_pending(&self, requests: &mut [LookupRequest], journal: &Journal<'_>) {
        let pending_requests =
            Vec::from_iter(requests.iter().filter(|request| !request.pending_invalidation.is_empty()));
        let is_gate_clear = self.clear_gate(&pending_requests, None).await;
        self.schedule_cache_invalidations(&pending_requests, journal).await;
        for request in requests {
            request.pending_invalidation.mark_delivered(is_gate_clear, true);
            if !request.pending_invalidation.is_empty() {
                self.mark_pending(&request.id);
                journal.defer_to_next_run(request);
                request.pending_invalidation = PendingInvalidation::default();
            }
        }
    }

    /// Records a Redis error for the report, and logs the first error of each outage.
    pub fn record_result<T>(&self, result: Result<T>) -> Option<T> {
        if let Err(error) = &result {
            let previous_failure_at = self.last_failure_at.lock().replace(Instant::now());
            if previous_failure_at.is_none_or(|time| time.elapsed() > OUTAGE_GAP) {
                tracing::warn!(
                    "continuing without Redis. Invalidations stay pending until this error is resolved: {error}"
                );
            }
            self.stats.lock().error = Some(error.to_string());
        }
        result.ok()
    }

    /// Queues the cache keys and events of `requests`, and waits while the queue is full. `journal` then keeps
    /// them until they are delivered, so the caller can drop them. Call it only within [`Self::deliver_during`].
    pub async fn schedule_cache_invalidations(&self, requests: &[&LookupRequest], journal: &Journal<'_>) {
        let requests = Vec::from_iter(requests.iter().copied().filter_map(extract_cache_invalidation));
        let Some(cache) = self.cache.as_ref().filter(|_| !requests.is_empty()) else { return };
        self.delay_queue.push(journal.add_delayed(&requests), cache.delay, requests);
        self.delay_queue.wait_for_capacity(cache.get_queue_capacity()).await;
    }

    /// Runs `work` and delivers the queue concurrently, and returns when both are done. The invalidations that a
    /// shutdown leaves in the queue are counted as pending.
    pub async fn deliver_during(
        &self,
        work: impl Future<Output = Result<()>>,
        journal: &Journal<'_>,
        shutdown: &Shutdown,
    ) -> Result<()> {
        let Some(cache) = &self.cache else { return work.await };
        let work_ended = CancellationToken::new();
        let work = async {
            let _cancel_on_drop = work_ended.drop_guard_ref();
            work.await
        };
        let drain = shutdown.run_with_grace_period(self.drain_queue(cache, journal, &work_ended));
        let (work_result, drain_result) = futures::join!(work, drain);
        self.delay_queue.take_all().for_each(|request| self.mark_pending(&request.id));
        work_result.and(drain_result)
    }

    async fn drain_queue(
        &self,
        cache: &Cache,
        journal: &Journal<'_>,
        work_ended: &CancellationToken,
    ) -> Result<()> {
        while let Some((last_number, requests)) = self.delay_queue.wait_until_due(work_ended).await {
            let is_delivered = self.record_result(self.send_invalidations(cache, &requests).await).is_some();
            let undelivered = if is_delivered { &[] } else { &requests[..] };
            undelivered.iter().for_each(|request| self.mark_pending(&request.id));
            journal.finish_delayed(last_number, undelivered);
            self.delay_queue.remove_through(last_number);
        }
        journal.delete_finished_pages().await
    }

    /// Sends the events last, so that a consumer that reloads on an event reads no stale cache key.
    async fn send_invalidations(&self, cache: &Cache, requests: &[LookupRequest]) -> Result<()> {
        let keys = requests.iter().flat_map(|request| &request.pending_invalidation.cache);
        let keys = keys.map(String::as_str).sorted_unstable().dedup().collect_vec();
        let events = Vec::from_iter(requests.iter().filter_map(|request| {
            let key = request.pending_invalidation.event.as_deref()?;
            Some(StreamEvent { id: &request.id, alias: &self.alias, key })
        }));
        for keys in keys.chunks(cache.rate_limiter.max_batch_size()) {
            cache.rate_limiter.consume_quota(keys.len()).await;
            cache.store.delete(keys).await?;
            self.stats.lock().cache_keys += keys.len() as u64;
        }
        if let Some((stream, length)) = cache.stream.as_ref().filter(|_| !events.is_empty()) {
            cache.store.append_events(stream, *length, &events).await?;
            self.stats.lock().events += events.len() as u64;
        }
        Ok(())
    }
}

/// Returns a request with only the id, the cache keys and the event, or `None` if it has neither of the last two.
fn extract_cache_invalidation(request: &LookupRequest) -> Option<LookupRequest> {
    let PendingInvalidation { cache, event, .. } = &request.pending_invalidation;
    let pending_invalidation =
        PendingInvalidation { cache: cache.clone(), event: event.clone(), ..PendingInvalidation::default() };
    (!pending_invalidation.is_empty())
        .then(|| LookupRequest { pending_invalidation, ..LookupRequest::new(&request.id) })
}
