//! The rules that decide what is drift and what may be written. They are synchronous, and use neither the
//! network nor a clock.

pub mod compare;
pub mod distinct;
pub mod guard;
pub mod join;
pub mod ledger;
pub mod plan;
pub mod preflight;
pub mod sample;
pub mod sample_stats;
