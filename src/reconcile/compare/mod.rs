//! Compares one document between the source and the index: first in the scan, then in real-time lookups.

pub mod candidate;
pub mod comparison;
pub mod digest;
pub mod documents;
pub mod lookup_result;
