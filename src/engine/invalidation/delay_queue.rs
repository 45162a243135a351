//! The queue in which cache invalidations wait for `cache.delay`, so that index writes do not wait.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::reconcile::compare::candidate::LookupRequest;

/// Batches that are due at the same time are sent together, up to about this many ids.
const MAX_SENT_IDS: usize = 1_000;

struct Batch {
    /// The batch's number in the journal.
    number: u64,
    due_at: Instant,
    requests: Vec<LookupRequest>,
}

#[derive(Default)]
pub struct DelayQueue {
    /// A batch stays here until its delivery has ended.
    batches: Mutex<VecDeque<Batch>>,
    added: Notify,
    removed: Notify,
}

impl DelayQueue {
    pub fn push(&self, number: u64, delay: Duration, requests: Vec<LookupRequest>) {
        self.batches.lock().push_back(Batch { number, due_at: Instant::now() + delay, requests });
        self.added.notify_one();
    }

    /// Waits until at most `max_id_count` ids are queued.
    pub async fn wait_for_capacity(&self, max_id_count: usize) {
        loop {
            let removed = self.removed.notified();
            if self.batches.lock().iter().map(|batch| batch.requests.len()).sum::<usize>() <= max_id_count {
                return;
            }
            removed.await;
        }
    }

    /// Waits for the first batch to be due, and returns [`Self::peek_due`]. Returns `None` once the queue is
    /// empty and `input_ended` is cancelled.
    pub async fn wait_until_due(&self, input_ended: &CancellationToken) -> Option<(u64, Vec<LookupRequest>)> {
        loop {
            let next_due_at = self.batches.lock().front().map(|batch| batch.due_at);
            if let Some(due_at) = next_due_at {
                sleep_until(due_at).await;
                return Some(self.peek_due());
            }
            if input_ended.is_cancelled() {
                return None;
            }
            input_ended.run_until_cancelled(self.added.notified()).await;
        }
    }

    /// Removes the batches up to and including `last_number`.
    pub fn remove_through(&self, last_number: u64) {
        self.batches.lock().retain(|batch| batch.number > last_number);
        self.removed.notify_waiters();
    }

    pub fn take_all(&self) -> impl Iterator<Item = LookupRequest> {
        std::mem::take(&mut *self.batches.lock()).into_iter().flat_map(|batch| batch.requests)
    }

    /// Returns the number of the last batch included, and the requests of the first batches that are due.
    fn peek_due(&self) -> (u64, Vec<LookupRequest>) {
        let (mut last_number, mut requests) = (0, Vec::new());
        for batch in self.batches.lock().iter().take_while(|batch| batch.due_at <= Instant::now()) {
            last_number = batch.number;
            requests.extend_from_slice(&batch.requests);
            if requests.len() >= MAX_SENT_IDS {
                break;
            }
        }
        (last_number, requests)
    }
}
