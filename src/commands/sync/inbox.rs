//! Buffers the ids that have been read and are not yet processed.

use std::collections::HashSet;
use std::time::Duration;

use indexmap::IndexSet;
use tokio::sync::mpsc::Receiver;
use tokio_util::sync::CancellationToken;

use crate::report::stats::SyncStats;

/// With this many ids waiting, the inbox stops receiving, which blocks the sender.
const CAPACITY: usize = 16_000;
/// After a close request, the input is treated as ended once the sender has been idle for this long.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(200);

/// The ids of changed documents.
pub struct ChangeInput {
    pub ids: Receiver<String>,
    /// Asks the sender to send the ids that it has already read, and to stop reading.
    pub close_request: CancellationToken,
}

pub(super) struct Inbox {
    changes: ChangeInput,
    is_open: bool,
    waiting: IndexSet<String>,
    /// A repeat of one of these ids must wait instead of being merged, because its row may have been read already.
    in_flight: HashSet<String>,
    pub stats: SyncStats,
}

impl Inbox {
    pub fn new(changes: ChangeInput) -> Self {
        let (waiting, in_flight, stats) = Default::default();
        Self { changes, is_open: true, waiting, in_flight, stats }
    }

    pub fn has_capacity(&self) -> bool {
        self.is_open && self.waiting.len() < CAPACITY
    }

    pub fn is_done(&self) -> bool {
        !self.is_open && self.waiting.is_empty()
    }

    /// Waits for more ids, or for the end of the input. It is cancellation-safe.
    pub async fn receive_ids(&mut self) {
        let (ChangeInput { ids, close_request }, mut arrived) = (&mut self.changes, Vec::new());
        let drain_timeout = async {
            close_request.cancelled().await;
            tokio::time::sleep(DRAIN_TIMEOUT).await;
        };
        tokio::select! {
            biased;
            _ = ids.recv_many(&mut arrived, CAPACITY) => {}
            () = drain_timeout => {}
        }
        self.is_open = !arrived.is_empty();
        for id in arrived {
            self.stats.read += 1;
            self.stats.merged += u64::from(!self.waiting.insert(id));
        }
    }

    /// Takes the oldest ids that are not in flight.
    pub fn take_batch(&mut self, max_count: usize) -> Option<Vec<String>> {
        let mut taken = Vec::new();
        self.waiting.retain(|id| {
            let is_taken = taken.len() < max_count && self.in_flight.insert(id.clone());
            taken.extend(is_taken.then(|| id.clone()));
            !is_taken
        });
        Some(taken).filter(|ids| !ids.is_empty())
    }

    /// Unless `is_done`, the ids wait for another attempt.
    pub fn finish_batch(&mut self, ids: Vec<String>, is_done: bool) {
        for id in ids {
            self.in_flight.remove(&id);
            if !is_done {
                self.waiting.insert(id);
            }
        }
    }

    pub fn close_input(&self) {
        self.changes.close_request.cancel();
    }

    /// Closes and drains the input. Returns every id that was read and not processed.
    pub async fn close(&mut self) -> Vec<String> {
        self.close_input();
        while self.is_open {
            self.receive_ids().await;
        }
        self.waiting.drain(..).collect()
    }
}
