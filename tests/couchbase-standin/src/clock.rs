//! Wall time, and the hybrid clock that a CAS is read from.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// The low bits of a CAS order the changes that share one physical tick.
const LOGICAL_BITS: u64 = 0xffff;

/// An expiry of up to 30 days counts from now; a greater one is a Unix time.
const MAX_RELATIVE_EXPIRY_SECS: u32 = 30 * 24 * 60 * 60;

/// Nanoseconds since the Unix epoch, strictly increasing.
#[derive(Default)]
pub struct HybridClock {
    last: u64,
}

impl HybridClock {
    pub fn next_cas(&mut self) -> u64 {
        let physical = get_time_since_epoch().as_nanos() as u64 & !LOGICAL_BITS;
        self.last = physical.max(self.last + 1);
        self.last
    }
}

pub fn get_unix_secs() -> u32 {
    get_time_since_epoch().as_secs() as u32
}

/// Resolves an expiry as clients send it to a Unix time. Zero means never.
pub fn to_absolute_expiry(expiry: u32) -> u32 {
    match expiry {
        1..=MAX_RELATIVE_EXPIRY_SECS => get_unix_secs() + expiry,
        _ => expiry,
    }
}

fn get_time_since_epoch() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}
