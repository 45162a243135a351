//! A run's current phase and counters. The run updates them, and a progress display reads them.

use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use strum::Display;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Display, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Phase {
    #[default]
    Connect,
    Lease,
    Count,
    Scan,
    Join,
    Sample,
    Lookup,
    Settle,
    Confirm,
    Guards,
    Repair,
    Sync,
    Load,
    Restore,
    Carry,
    Swap,
}

#[derive(Debug, Default)]
pub struct Gauge {
    done: AtomicU64,
    /// Zero while the total is unknown.
    total: AtomicU64,
}

impl Gauge {
    pub fn advance(&self, count: u64) {
        self.done.fetch_add(count, Ordering::Relaxed);
    }

    pub fn subtract(&self, count: u64) {
        self.done.fetch_sub(count, Ordering::Relaxed);
    }

    pub fn reset(&self, total: u64) {
        self.done.store(0, Ordering::Relaxed);
        self.total.store(total, Ordering::Relaxed);
    }

    pub fn add_to_total(&self, count: u64) {
        self.total.fetch_add(count, Ordering::Relaxed);
    }

    /// Returns `(done, total)`.
    pub fn read(&self) -> (u64, u64) {
        (self.done.load(Ordering::Relaxed), self.total.load(Ordering::Relaxed))
    }
}

#[derive(Debug, Default)]
pub struct Progress {
    pub phase: Mutex<Phase>,
    /// Documents scanned on each side.
    pub source: Gauge,
    pub index: Gauge,
    /// Ids processed in any phase other than the scan.
    pub ids: Gauge,
}
