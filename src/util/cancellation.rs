//! Cancels CPU-bound work, which has no await point at which a future could be dropped.

use std::sync::{Arc, OnceLock};

use crate::error::Error;

/// Clones share one state. Each run has its own.
#[derive(Clone, Debug, Default)]
pub struct Cancellation(Arc<OnceLock<Error>>);

impl Cancellation {
    /// Only the first `reason` is kept.
    pub fn cancel(&self, reason: Error) {
        self.0.get_or_init(|| reason);
    }

    pub fn get_reason(&self) -> Option<&Error> {
        self.0.get()
    }
}
