//! Ends a run early, after a signal, a timeout, a lost lease or a failed batch.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use crate::error::{Error, Result};
use crate::util::cancellation::Cancellation;

/// How long the batches in flight may take to finish. A run must end within ten seconds of a shutdown request.
const GRACE_PERIOD: Duration = Duration::from_secs(6);
/// How long it may then take to close points in time and to release the lease.
pub const CLEANUP_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Default)]
pub struct Shutdown {
    token: CancellationToken,
    reason: Arc<OnceLock<Error>>,
    cancellation: Cancellation,
}

impl Shutdown {
    /// Only the first `reason` is kept. Running transforms continue, so that the batches in flight can finish.
    pub fn request(&self, reason: Error) {
        self.reason.get_or_init(|| reason);
        self.token.cancel();
    }

    /// Requests a shutdown and also interrupts running transforms.
    pub fn cancel(&self, reason: Error) {
        self.cancellation.cancel(reason.clone());
        self.request(reason);
    }

    pub fn cancellation(&self) -> Cancellation {
        self.cancellation.clone()
    }

    /// Returns the reason as an error if a shutdown has been requested.
    pub fn check(&self) -> Result<()> {
        self.reason.get().cloned().map_or(Ok(()), Err)
    }

    /// Drops `work` as soon as a shutdown is requested.
    pub async fn run_until_shutdown<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.run_with_timeout_after_shutdown(Duration::ZERO, work).await
    }

    /// Does not start `work` after a shutdown request, but lets started work continue for the grace period.
    pub async fn run_with_grace_period<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.run_with_timeout_after_shutdown(GRACE_PERIOD, work).await
    }

    async fn run_with_timeout_after_shutdown<T>(
        &self,
        timeout: Duration,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        self.check()?;
        let deadline = async {
            self.token.cancelled().await;
            tokio::time::sleep(timeout).await;
            self.check().err()
        };
        tokio::select! {
            biased;
            Some(reason) = deadline => Err(reason),
            result = work => result,
        }
    }
}
