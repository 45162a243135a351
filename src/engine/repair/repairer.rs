//! The interface between the write driver and a way of repairing documents.

use async_trait::async_trait;

use crate::engine::guard::Guards;
use crate::engine::invalidation::gate::Claim;
use crate::error::Result;
use crate::model::finding::Finding;
use crate::reconcile::compare::candidate::LookupRequest;
use crate::reconcile::compare::documents::ExpectedDocument;
use crate::reconcile::compare::lookup_result::LookupResult;

#[async_trait(?Send)]
pub trait Repairer {
    /// Makes the index agree with the source for each id, as far as `guards` allow, and verifies the result.
    /// Returns an entry for every finding, even if it also returns an error.
    async fn repair_batch(
        &self,
        batch: RepairBatch<'_>,
        guards: &Guards<'_>,
    ) -> (Vec<RepairResult>, Result<()>);
}

pub struct RepairBatch<'a> {
    pub findings: Vec<(Finding, LookupRequest)>,
    /// A current lookup for each finding, in the same order, if the caller has them.
    pub lookups: Option<Vec<LookupResult>>,
    /// The caller's claim on the gate keys of these ids.
    pub claim: Option<&'a Claim>,
}

pub struct RepairResult {
    /// With its outcome set.
    pub finding: Finding,
    pub request: LookupRequest,
    /// The document that the index had when both sides agreed.
    pub verified_document: Option<ExpectedDocument>,
    /// A write or a delete was applied, or may have been.
    pub has_written: bool,
    pub has_deleted: bool,
    /// A write got no reply, and may still be applied.
    pub has_unknown_outcome: bool,
    /// The document changed again after every write.
    pub is_unstable: bool,
    /// A version conflict or an open transaction prevented the write, so a later attempt may succeed.
    pub is_retryable: bool,
    /// Set if the index rejects all writes.
    pub block_reason: Option<String>,
}
