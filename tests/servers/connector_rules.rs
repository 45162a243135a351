//! Edge cases of Couchbase Server and its connector, unreliable exports, and unbounded transforms.

mod documents;
mod exports;
mod import;
mod queries;
mod transform;
