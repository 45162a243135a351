//! Reads the features of the alias's indices on connecting, and derives the job's incompatibilities from them.

mod features;
pub mod filter;
pub mod inspection;
mod pipeline;
pub mod rules;
mod security;
