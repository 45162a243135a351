//! `--rate`: a limit on the documents per second that are read from or written to one server.
//!
//! A request consumes its quota after it completes, since only then is its size known. The caller then waits
//! until the rate is met.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

/// One request may use at most this fraction of a second's quota, so that eight concurrent requests stay within it.
const BATCHES_PER_SECOND: u32 = 8;

/// Clones share one quota. The default has no limit.
#[derive(Clone, Debug, Default)]
pub struct RateLimiter(Option<Arc<Quota>>);

#[derive(Debug)]
struct Quota {
    per_second: u32,
    consumed_until: Mutex<Instant>,
}

impl RateLimiter {
    pub fn new(per_second: NonZeroU32) -> Self {
        Self(Some(Arc::new(Quota { per_second: per_second.get(), consumed_until: Instant::now().into() })))
    }

    /// The maximum number of documents in one request.
    pub fn max_batch_size(&self) -> usize {
        self.0.as_ref().map_or(usize::MAX, |quota| quota.per_second.div_ceil(BATCHES_PER_SECOND) as usize)
    }

    /// Waits until `document_count` more documents are within the rate.
    pub async fn consume_quota(&self, document_count: usize) {
        let Some(quota) = &self.0 else { return };
        let until = {
            // The request's own duration counts towards the wait. Longer idle time does not accumulate quota.
            let (now, mut consumed_until) = (Instant::now(), quota.consumed_until.lock());
            let started_at = now.checked_sub(Duration::from_secs(1) / BATCHES_PER_SECOND).unwrap_or(now);
            *consumed_until = started_at.max(*consumed_until)
                + Duration::from_secs(document_count as u64) / quota.per_second;
            *consumed_until
        };
        sleep_until(until).await;
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;
    use tokio::time::sleep;

    use super::*;

    /// The seconds that `worker_count` workers take for ten requests each, of 100 documents and 50 ms.
    async fn measure_seconds(limiter: &RateLimiter, worker_count: usize) -> f64 {
        let started = Instant::now();
        let work = async |_| {
            for _ in 0..10 {
                sleep(Duration::from_millis(50)).await;
                limiter.consume_quota(100).await;
            }
        };
        join_all((0..worker_count).map(work)).await;
        started.elapsed().as_secs_f64()
    }

    #[tokio::test(start_paused = true)]
    async fn workers_share_the_rate_and_reach_it() {
        for worker_count in [1, 8] {
            let limiter = RateLimiter::new(NonZeroU32::new(1_000).unwrap());
            assert_eq!(measure_seconds(&limiter, worker_count).await, worker_count as f64);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn idle_time_does_not_accumulate_quota() {
        let limiter = RateLimiter::new(NonZeroU32::new(100).unwrap());
        sleep(Duration::from_secs(600)).await;
        assert!(measure_seconds(&limiter, 1).await > 9.8);
    }

    #[tokio::test(start_paused = true)]
    async fn no_rate_means_no_wait() {
        assert_eq!(
            (measure_seconds(&RateLimiter::default(), 8).await, RateLimiter::default().max_batch_size()),
            (0.5, usize::MAX)
        );
    }
}
