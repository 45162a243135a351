//! Derives aggregates and likely causes from one run's findings, and trends from a job's stored runs.

pub(super) mod aggregate;
pub(super) mod causes;
pub mod history;
