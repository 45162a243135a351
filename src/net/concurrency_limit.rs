//! An adaptive limit on concurrent requests.
//!
//! There is no limit until a server reports overload, or its latency stays far above the mean. Each such signal
//! halves the number of requests in flight, and timely replies raise the limit again by one at a time.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

/// A reply is slow if its latency exceeds both the mean times this factor and the mean plus the slow margin.
const SLOW_FACTOR: u32 = 3;
const MAX_CONSECUTIVE_SLOW_REPLIES: u32 = 3;
/// The limit rises by one after `limit * RECOVERY_ROUNDS` timely replies.
const RECOVERY_ROUNDS: usize = 8;

/// Requests that should have similar latencies: an endpoint, and the base-4 logarithm of the byte count.
type RequestClass = (&'static str, u32);

pub struct ConcurrencyLimiter {
    slow_margin: Duration,
    /// The first waiter holds this lock, so permits are granted in order.
    queue: tokio::sync::Mutex<()>,
    released: Notify,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    server_name: &'static str,
    limit: Option<usize>,
    in_flight: usize,
    /// The maximum of `in_flight` since the limit was last reduced.
    peak_in_flight: usize,
    reduced_at: Option<Instant>,
    paused_until: Option<Instant>,
    timely_count: usize,
    slow_count: u32,
    mean_latencies: HashMap<RequestClass, Duration>,
}

/// Allows one request to be in flight.
pub struct Permit<'a> {
    limiter: &'a ConcurrencyLimiter,
    acquired_at: Instant,
}

impl Default for ConcurrencyLimiter {
    fn default() -> Self {
        // The margin prevents a garbage collection pause, or the run's own CPU load, from counting as slowness.
        Self::new("the index", Duration::from_millis(500))
    }
}

impl ConcurrencyLimiter {
    /// `server_name` starts each warning. A reply is slow only if its latency is `slow_margin` above the mean.
    pub fn new(server_name: &'static str, slow_margin: Duration) -> Self {
        let state = Mutex::new(State { server_name, ..State::default() });
        Self { slow_margin, queue: tokio::sync::Mutex::default(), released: Notify::new(), state }
    }

    pub async fn acquire_permit(&self) -> Permit<'_> {
        let _first = self.queue.lock().await;
        loop {
            let pause = {
                let (now, mut state) = (Instant::now(), self.state.lock());
                let pause = state.paused_until.filter(|until| *until > now);
                if pause.is_none() && state.limit.is_none_or(|limit| state.in_flight < limit) {
                    state.in_flight += 1;
                    state.peak_in_flight = state.peak_in_flight.max(state.in_flight);
                    return Permit { limiter: self, acquired_at: now };
                }
                pause
            };
            match pause {
                Some(until) => sleep_until(until).await,
                None => self.released.notified().await,
            }
        }
    }

    /// Reduces the limit, because the server reported overload to a request that was sent at `sent_at`.
    pub fn back_off(&self, sent_at: Instant) {
        self.state.lock().reduce_limit(sent_at, "is overloaded");
    }

    /// Grants no permit for the duration `delay`.
    pub fn pause_requests(&self, delay: Duration) {
        let mut state = self.state.lock();
        state.paused_until = state.paused_until.max(Some(Instant::now() + delay));
    }
}

impl Permit<'_> {
    /// Records the latency of a reply. `byte_count` is the size of the request plus the reply.
    pub fn record_reply(self, endpoint: &'static str, byte_count: usize) {
        let (latency, mut state) = (self.acquired_at.elapsed(), self.limiter.state.lock());
        let mean = state.mean_latencies.entry((endpoint, byte_count.max(1).ilog(4))).or_insert(latency);
        let is_slow = latency > (*mean * SLOW_FACTOR).max(*mean + self.limiter.slow_margin);
        // Sustained slowness raises the mean, but only after several dozen replies.
        let weight = if is_slow { 64 } else { 8 };
        *mean = (*mean * (weight - 1) + latency) / weight;
        if is_slow { state.record_slow_reply(self.acquired_at) } else { state.record_timely_reply() }
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.limiter.state.lock().in_flight -= 1;
        self.limiter.released.notify_one();
    }
}

impl State {
    fn record_timely_reply(&mut self) {
        (self.slow_count, self.timely_count) = (0, self.timely_count + 1);
        if let Some(limit) = self.limit.filter(|limit| self.timely_count >= limit * RECOVERY_ROUNDS) {
            (self.limit, self.timely_count) = (Some(limit + 1), 0);
        }
    }

    fn record_slow_reply(&mut self, sent_at: Instant) {
        self.slow_count += 1;
        if self.slow_count >= MAX_CONSECUTIVE_SLOW_REPLIES {
            self.reduce_limit(sent_at, "is slowing down");
        }
    }

    /// Ignores a request that was sent before the last reduction, which already responded to that load.
    fn reduce_limit(&mut self, sent_at: Instant, symptom: &str) {
        if self.reduced_at.is_some_and(|reduced_at| sent_at < reduced_at) {
            return;
        }
        let limit = self.peak_in_flight.min(self.limit.unwrap_or(usize::MAX)).div_ceil(2).max(1);
        if self.limit.replace(limit) != Some(limit) {
            tracing::warn!("{} {symptom}; limiting concurrent requests to {limit}", self.server_name);
        }
        (self.reduced_at, self.peak_in_flight, self.timely_count, self.slow_count) =
            (Some(Instant::now()), 0, 0, 0);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::{Cell, RefCell};

    use futures::future::join_all;
    use tokio::time::sleep;

    use super::*;

    /// Sends 800 requests from eight workers, and returns the number in flight at each. `server` takes a
    /// request's number and that count, and returns the latency in milliseconds, or `None` to reject the request.
    async fn record_concurrency(server: impl Fn(usize, usize) -> Option<u64>) -> Vec<usize> {
        let (limiter, in_flight, counts) =
            (ConcurrencyLimiter::default(), Cell::new(0), RefCell::new(Vec::new()));
        let work = async |_| {
            for _ in 0..100 {
                let permit = limiter.acquire_permit().await;
                in_flight.set(in_flight.get() + 1);
                counts.borrow_mut().push(in_flight.get());
                let millis = server(counts.borrow().len(), in_flight.get());
                sleep(Duration::from_millis(millis.unwrap_or(1))).await;
                in_flight.set(in_flight.get() - 1);
                match millis {
                    Some(_) => permit.record_reply("_search", 1_000),
                    None => limiter.back_off(permit.acquired_at),
                }
            }
        };
        join_all((0..8).map(work)).await;
        counts.into_inner()
    }

    #[tokio::test(start_paused = true)]
    async fn jitter_and_single_slow_replies_do_not_reduce_the_limit() {
        let counts =
            record_concurrency(|n, _| Some(if n % 100 == 0 { 2_000 } else { 10 + n as u64 % 7 * 60 })).await;
        assert!(counts[8..600].iter().all(|in_flight| *in_flight == 8), "{counts:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_server_that_accepts_two_concurrent_requests_rejects_few() {
        let counts = record_concurrency(|_, in_flight| (in_flight <= 2).then_some(50)).await;
        assert!(counts.iter().filter(|in_flight| **in_flight > 2).count() < 80, "{counts:?}");
        assert!(counts.iter().filter(|in_flight| **in_flight == 2).count() > 300, "{counts:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn high_latency_reduces_the_limit_and_timely_replies_restore_it() {
        let counts = record_concurrency(|n, _| Some(if (50..80).contains(&n) { 2_000 } else { 20 })).await;
        assert_eq!((counts[79], counts[400..].iter().max()), (1, Some(&8)), "{counts:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_pause_delays_every_request() {
        let (limiter, started) = (ConcurrencyLimiter::default(), Instant::now());
        limiter.pause_requests(Duration::from_secs(5));
        limiter.pause_requests(Duration::from_secs(1));
        assert_eq!(limiter.acquire_permit().await.acquired_at - started, Duration::from_secs(5));
    }
}
