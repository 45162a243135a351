//! Scripted failures.

use std::ops::Range;
use std::time::Duration;

/// A failure of one request. `Kv` faults hit document requests and never the handshake; `Query`
/// faults hit `SELECT`s and never `EXPLAIN` or `CREATE`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Answers `TMPFAIL` and applies nothing.
    KvTemporaryFailure,
    /// Closes the connection, which also drops its other pending requests.
    KvDropConnection,
    /// Moves the vBucket to the other node just before the request is served.
    KvMovedVbucket,
    /// Never answers. Other requests on the connection continue.
    KvNoReply,
    /// Answers this much later, as a node does that reads from disk.
    KvSlowReply(Duration),
    /// Answers 404, with error 4000, as a server before 7.6 does while the index is offline.
    QueryNoIndex,
    /// Answers 401, with error 13014, as 7.6.3 does then for a user who may not scan sequentially.
    QuerySequentialScanDenied,
    /// Answers 503, with error 1180, and no rows.
    QueryTemporaryFailure,
    /// Answers 200, sends at most this many rows, then error 12015.
    QueryErrorAfterRows(usize),
    /// Answers 200, sends at most this many rows, then status `stopped` and no error.
    QueryStoppedAfterRows(usize),
    /// Answers 200, sends at most this many rows, then closes the connection.
    QueryDropAfterRows(usize),
    /// Never answers.
    QueryNoReply,
}

impl Fault {
    pub(crate) fn is_kv(self) -> bool {
        matches!(
            self,
            Self::KvTemporaryFailure
                | Self::KvDropConnection
                | Self::KvMovedVbucket
                | Self::KvNoReply
                | Self::KvSlowReply(_)
        )
    }
}

/// The faults that are scheduled for one service's requests.
#[derive(Default)]
pub struct FaultSchedule {
    request_count: u64,
    faults: Vec<(Fault, Range<u64>)>,
}

impl FaultSchedule {
    /// `requests` counts from the next request, which is 0.
    pub fn add(&mut self, fault: Fault, requests: Range<u64>) {
        let [start, end] = [requests.start, requests.end].map(|n| n.saturating_add(self.request_count));
        self.faults.push((fault, start..end));
    }

    /// Counts a request, and returns the earliest added fault whose range contains it.
    pub fn next_request(&mut self) -> Option<Fault> {
        let request = self.request_count;
        self.request_count += 1;
        self.faults.iter().find(|(_, range)| range.contains(&request)).map(|(fault, _)| *fault)
    }
}
