//! The data types that the other layers exchange. This module does no I/O and makes no decisions about a run.

pub mod depth;
pub mod diagnosis;
pub mod finding;
pub mod invalidation;
pub mod partition;
pub mod records;
pub mod refusal;
pub mod stamp;
