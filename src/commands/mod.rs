//! The commands, as functions that take options and return results. They parse no arguments, print nothing
//! and have no global state, so one process can run several of them concurrently.

pub mod audit;
mod blocking;
pub mod check;
pub mod explain;
mod flat_document;
pub mod history;
pub mod init;
mod lifecycle;
pub mod merge;
pub mod next_command;
pub mod partition_group;
pub mod published_report;
pub mod rebuild;
pub mod repair;
pub mod report_builder;
pub mod runner;
pub mod sync;
mod version_stats;
mod votes;
