//! The stand-in, as the unmodified `couchbase` crate sees it.

mod binary;
mod connecting;
mod documents;
mod faults;
mod plans;
mod queries;
mod support;
