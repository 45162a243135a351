//! Request counters.

use serde::Serialize;

/// Requests by kind, over both nodes. A request counts on arrival, regardless of its result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Counters {
    /// Key-value requests for a body: get, get-and-lock and get-and-touch.
    pub gets: u64,
    /// Key-value requests for metadata alone: from `exists` and `lookup_in`.
    pub get_metas: u64,
    /// Key-value requests that write, delete, touch or unlock.
    pub mutations: u64,
    /// Key-value requests sent to a node that does not hold their vBucket.
    pub not_my_vbucket: u64,
    /// Failed authentications, key-value and HTTP.
    pub auth_failures: u64,
    /// Statements of any kind.
    pub queries: u64,
    /// `SELECT`s that were planned and run.
    pub selects: u64,
    /// The `SELECT`s among them that asked for `request_plus`.
    pub request_plus: u64,
    /// Rows that `SELECT`s returned.
    pub rows: u64,
    /// Bodies that `SELECT`s read because no index covered them.
    pub query_fetches: u64,
}
