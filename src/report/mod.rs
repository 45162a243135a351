//! The result of a run: its data model, and the code that writes, reads, analyzes and formats it.

pub mod analysis;
pub mod config;
pub mod file_names;
mod files;
pub mod format;
pub mod merge;
mod model;
pub mod notify;
pub mod open_findings;
pub mod reader;
pub mod refusal;
pub mod retention;
pub mod run_id;
pub mod stats;
pub mod totals;
pub mod units;
pub mod writer;

pub use model::{Bounds, Cause, Command, Lag, Pattern, Report, SampleCoverage, Status};
pub use refusal::RefusalRecord;
