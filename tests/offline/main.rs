//! Tests that need no server.

#[path = "../common/mod.rs"]
mod common;
mod connector;
mod jobs;
mod output;
mod reports;
mod schema;
