//! Sends writes that need no journal and no verification, because a comparison of the whole index follows.

use crate::error::{Error, Result};
use crate::index::IndexWriter;
use crate::model::records::{Write, WriteResult};
use crate::net::retry;

#[derive(Default)]
pub struct BulkStats {
    /// Includes version conflicts.
    pub accepted_count: u64,
    pub rejected_count: u64,
    pub first_rejection: Option<String>,
}

impl BulkStats {
    pub fn merge(&mut self, other: Self) {
        self.accepted_count += other.accepted_count;
        self.rejected_count += other.rejected_count;
        self.first_rejection = self.first_rejection.take().or(other.first_rejection);
    }
}

/// Retries the writes that fail transiently or get no reply. Each write is conditional, so retrying one that
/// was applied only causes a conflict. `seed` seeds the retry jitter.
pub async fn write_unverified(
    writer: &dyn IndexWriter,
    mut writes: Vec<Write>,
    seed: u64,
    stats: &mut BulkStats,
) -> Result<()> {
    let mut delays = retry::generate_delays(seed);
    while !writes.is_empty() {
        let (results, mut server_error) = (writer.write_batch(&writes).await, None);
        for (write, result) in std::mem::take(&mut writes).into_iter().zip(results) {
            match result {
                WriteResult::Blocked(reason) => return Err(create_blocked_error(&reason)),
                WriteResult::Retryable(reason) | WriteResult::Unknown(reason) => {
                    server_error = Some(reason);
                    writes.push(write);
                }
                WriteResult::Rejected(reason) => {
                    stats.rejected_count += 1;
                    stats.first_rejection.get_or_insert(reason);
                }
                WriteResult::Applied(_) | WriteResult::Conflict => stats.accepted_count += 1,
            }
        }
        if let Some(reason) = server_error {
            tokio::time::sleep(delays.next().ok_or_else(|| create_retry_error(&reason))?).await;
        }
    }
    Ok(())
}

pub(super) fn create_blocked_error(reason: &str) -> Error {
    Error::failed(format!("the index rejects all writes: {reason}"))
        .with_advice("Remove the write block or grant the `write` privilege, then run again.")
}

pub(super) fn create_retry_error(reason: &str) -> Error {
    Error::failed(format!("writes to the index failed on every retry: {reason}"))
        .with_advice("Check the health of the cluster, then run again.")
}
