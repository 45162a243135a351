//! The retry policy: jittered exponential backoff for about fifteen seconds.

use std::time::{Duration, SystemTime};

use backon::{BackoffBuilder, ExponentialBuilder, Retryable};

use crate::error::{Error, ErrorKind, Result};

/// A longer `Retry-After` is capped at this.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);

fn build_policy() -> ExponentialBuilder {
    let policy = ExponentialBuilder::new().with_min_delay(Duration::from_millis(100));
    policy.with_max_delay(Duration::from_secs(4)).with_max_times(7).with_jitter()
}

/// The policy's delays, for a retry loop that does more than repeat one call.
pub fn generate_delays(seed: u64) -> impl Iterator<Item = Duration> + Send {
    build_policy().with_jitter_seed(seed).build()
}

/// Parses a `Retry-After` header, which contains seconds or a date.
pub fn parse_retry_after(header: &str) -> Option<Duration> {
    let until_date = || httpdate::parse_http_date(header).ok()?.duration_since(SystemTime::now()).ok();
    let delay = header.parse().ok().map(Duration::from_secs).or_else(until_date);
    delay.map(|delay| delay.min(MAX_RETRY_AFTER))
}

/// Retries `call` while it fails with a transient error. `call` must be idempotent.
pub async fn retry_transient<T, F: Future<Output = Result<T>>>(call: impl FnMut() -> F) -> Result<T> {
    call.retry(build_policy())
        .when(Error::is_transient)
        .adjust(|error, delay| Some(delay?.max(error.retry_after().unwrap_or_default())))
        .notify(|error, delay| tracing::warn!("retrying in {delay:.1?}: {error}"))
        .await
        // The retries are exhausted, so an outer retry loop must not repeat them.
        .map_err(|error| if error.is_transient() { error.with_kind(ErrorKind::Failed) } else { error })
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use tokio::time::Instant;

    use super::*;

    /// The number of attempts, and their total seconds, for a call that always fails with `error`.
    async fn measure_retries(error: Error) -> (u32, u64) {
        let (calls, started) = (Cell::new(0), Instant::now());
        let call = async || {
            calls.set(calls.get() + 1);
            Err::<(), _>(error.clone())
        };
        assert!(retry_transient(|| retry_transient(&call)).await.is_err());
        (calls.get(), started.elapsed().as_secs())
    }

    #[tokio::test(start_paused = true)]
    async fn only_transient_errors_are_retried_and_nested_retries_do_not_multiply() {
        assert!(matches!(measure_retries(Error::transient("busy")).await, (8, 10..=20)));
        assert_eq!(measure_retries(Error::failed("wrong")).await, (1, 0));
        let with_delay = Error::transient("busy").with_retry_after(parse_retry_after("30"));
        assert_eq!(measure_retries(with_delay).await, (8, 7 * 30));
    }

    #[test]
    fn different_seeds_give_different_delays() {
        assert!(generate_delays(1).zip(generate_delays(2)).all(|(one, other)| one != other));
    }

    #[test]
    fn retry_after_is_seconds_or_a_date_and_has_a_limit() {
        let seconds = |header: &str| parse_retry_after(header).map(|delay| delay.as_secs());
        let soon = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(40));
        assert!(matches!(seconds(&soon), Some(20..=40)));
        assert_eq!(["2", "18446744073709551615"].map(seconds), [Some(2), Some(60)]);
        assert_eq!(["-1", "soon", "Sun, 06 Nov 1994 08:49:37 GMT"].map(seconds), [None; 3]);
    }
}
