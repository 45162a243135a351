//! The adapter for Elasticsearch 7.17 to 9, and OpenSearch 2.4 and later.

mod admin;
mod alias;
mod bisect;
mod compatibility;
pub mod config;
mod connection;
mod family;
mod http;
mod inspector;
mod read;
mod write;

pub use connection::Elasticsearch;
pub use write::bulk::BulkWriter;
pub use write::state::StateIndex;
