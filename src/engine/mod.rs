//! The stages of a run. Each stage takes the result of the previous one, and uses only the traits of the
//! source and the index.
//!
//! | Stage | Entry point | Result |
//! |---|---|---|
//! | Scan | `scan::find_candidates` | The drift candidates |
//! | Confirm | `confirm::confirm_candidates` | The findings |
//! | Guard | `guard_stage::guard_backlog` | The findings that go on to the write stage |
//! | Write and verify | `repair::driver::WriteDriver` | The outcome of each finding |

pub(crate) mod confirm;
pub mod context;
mod excluded_rows;
pub mod guard;
pub(crate) mod guard_stage;
pub mod invalidation;
pub mod lookup;
pub(crate) mod preflight;
pub(crate) mod repair;
pub(crate) mod sample;
pub mod scan;
pub mod shutdown;
pub mod state;
pub(crate) mod stats;
mod transactions;
pub mod write_context;
