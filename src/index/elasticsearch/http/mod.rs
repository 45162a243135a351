//! The HTTP layer: node addresses, failover, retries and the server's errors.

mod address;
mod client;
mod cluster;
mod reply;
mod server_error;

pub use client::{Client, DocumentKey, MAX_CONCURRENT_REQUESTS, encode_docs, encode_json, encode_segment};
pub use cluster::TransportError;
pub use elasticsearch::http::Method;
pub use reply::{Reply, build_internal_error, build_protocol_error};
pub use server_error::{ALREADY_EXISTS, ServerError};
