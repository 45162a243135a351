//! Networking code that the adapters share.

pub mod aws_sigv4;
pub mod concurrency_limit;
pub mod rate_limit;
pub mod retry;
pub mod tls;
