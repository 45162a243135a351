//! Projects a source document to the indexed document, and defines when two documents are equal.

pub mod canonical;
pub mod config;
pub mod diff;
pub mod edit;
pub mod effects;
pub mod envelope;
pub mod json;
pub mod paths;
mod projection;
pub mod template;
#[cfg(test)]
pub mod test_values;
pub mod times;
pub mod transform;

pub use json::{MAX_BYTES, MAX_NESTING};
pub use projection::{Projected, Projection, ProjectionBuffers};
