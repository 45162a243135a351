//! Waits for the source's open transactions. Many indexers write a copy before they commit its row.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::error::Result;
use crate::source::Source;

/// Most transactions end within this time, and waiting for them avoids a second lookup.
pub const SHORT_WAIT: Duration = Duration::from_millis(50);
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(5);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// When each open transaction was first seen, so that a long transaction delays the run by its timeout only once.
#[derive(Default)]
pub struct OpenTransactions(Mutex<HashMap<String, Instant>>);

impl OpenTransactions {
    /// Waits until the transactions in `names` end, or one of them has been open for `timeout`. `None` means
    /// all that are open now. Returns those that are still open.
    pub async fn wait_for_completion(
        &self,
        source: &dyn Source,
        names: Option<&[String]>,
        timeout: Duration,
    ) -> Result<Vec<String>> {
        let (mut awaited, mut poll_interval) = (names.map(<[String]>::to_vec), MIN_POLL_INTERVAL);
        loop {
            let open = source.list_open_transactions().await?;
            let awaited = awaited.get_or_insert_with(|| open.clone());
            awaited.retain(|name| open.contains(name));
            let max_age = self.update_first_seen(&open, awaited);
            if max_age.is_none_or(|max_age| max_age >= timeout) {
                return Ok(std::mem::take(awaited));
            }
            if poll_interval < MAX_POLL_INTERVAL && poll_interval * 2 >= MAX_POLL_INTERVAL {
                tracing::info!("waiting for {} open transactions in the source to end", awaited.len());
            }
            sleep(poll_interval).await;
            poll_interval = MAX_POLL_INTERVAL.min(poll_interval * 2);
        }
    }

    /// Returns how long ago the oldest of `awaited` was first seen.
    fn update_first_seen(&self, open: &[String], awaited: &[String]) -> Option<Duration> {
        let first_seen = &mut *self.0.lock();
        let get_first_seen =
            |name: &String| (name.clone(), first_seen.get(name).copied().unwrap_or_else(Instant::now));
        *first_seen = open.iter().map(get_first_seen).collect();
        awaited.iter().filter_map(|name| Some(first_seen.get(name)?.elapsed())).max()
    }
}
