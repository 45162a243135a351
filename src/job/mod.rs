//! The job file: its sections, the loader, validation and the JSON Schema.

mod config;
mod ledger_identity;
mod load;
mod resolve;
pub mod schema;
mod validate;

pub use config::{CompareConfig, Job, RepairConfig};
pub use load::{JobFile, is_path};
