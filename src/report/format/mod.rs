//! The output formats of a report.

pub(super) mod csv;
pub mod html;
pub(super) mod metrics;
pub mod summary;
