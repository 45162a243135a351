//! Invalidation of the gate and the cache after an index write, and the stream's events.

mod delay_queue;
pub mod gate;
pub mod outbox;
