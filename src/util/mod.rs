//! Helpers with no knowledge of sources, indices or jobs.

pub mod allocator;
pub mod batch;
pub mod cancellation;
pub mod progress;
pub mod spill;
pub mod text;
pub mod thread_pool;
pub mod time;
