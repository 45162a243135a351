//! A test server that speaks Couchbase's key-value protocol and query API to unmodified clients.
//!
//! [`StandIn::start`] serves two nodes on loopback. The returned handle changes documents without
//! a client, injects [`Fault`]s and reads [`Counters`].

mod clock;
mod cluster;
mod collection;
mod counters;
mod faults;
mod http;
mod kv;
mod latency;
mod load;
mod query;
mod server;
mod store;
mod tls;
mod topology;

pub use cluster::{Options, PASSWORD, USERNAME};
pub use collection::Collection;
pub use counters::Counters;
pub use faults::Fault;
pub use server::StandIn;
pub use store::LOCKED_CAS;
pub use tls::Certificates;

/// Locks a mutex even if it is poisoned, so that one failed assertion does not cause further failures.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
