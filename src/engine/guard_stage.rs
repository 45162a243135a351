//! The guard stage of `repair`: checks all confirmed findings together, before the first write.

use std::collections::HashMap;

use super::context::RunContext;
use super::guard::{Guards, WriteVolume};
use crate::error::Result;
use crate::model::finding::{DriftKind, Finding, Outcome};
use crate::model::refusal::Refusal;
use crate::reconcile::compare::candidate::LookupRequest;
use crate::reconcile::preflight::screen::ProposedWrite;
use crate::util::spill::SpillQueue;

/// The confirmed findings that a write could repair.
#[derive(Default)]
pub struct Backlog {
    pub findings: SpillQueue<(Finding, LookupRequest)>,
    delete_count: u64,
}

impl Backlog {
    pub fn push(&mut self, finding: Finding, request: LookupRequest) -> Result<()> {
        self.delete_count += u64::from(matches!(finding.kind, DriftKind::Orphaned | DriftKind::Misplaced));
        self.findings.push(&(finding, request))
    }

    fn get_volume(&self) -> WriteVolume {
        WriteVolume { id_count: self.findings.len(), delete_count: self.delete_count }
    }
}

/// Runs the preflight and checks the volume limits. Each finding is either passed to `report_refused` or
/// returned. An error requests a shutdown, so the write stage then reports the rest without writing.
pub async fn guard_backlog(
    context: &RunContext<'_>,
    guards: &Guards<'_>,
    mut backlog: Backlog,
    report_refused: impl FnMut(Vec<Finding>),
) -> Backlog {
    if backlog.findings.is_empty() {
        return backlog;
    }
    let shutdown = &context.shutdown;
    let check = async {
        let volume = backlog.get_volume();
        let needs_filter =
            async { Ok(guards.run_preflight().await? && guards.exceeds_volume(volume).await?) };
        if shutdown.run_until_shutdown(needs_filter).await? {
            Box::pin(remove_refused(context, guards, &mut backlog, report_refused)).await?;
        }
        shutdown.run_until_shutdown(guards.check_volume(backlog.get_volume())).await
    };
    if let Err(error) = check.await {
        shutdown.request(error);
    }
    backlog
}

/// Removes the findings that the preflight refuses, so that they do not count against the volume limits.
async fn remove_refused(
    context: &RunContext<'_>,
    guards: &Guards<'_>,
    backlog: &mut Backlog,
    mut report_refused: impl FnMut(Vec<Finding>),
) -> Result<()> {
    for batch in context.reader.split_into_batches(std::mem::take(backlog).findings.into_values()) {
        let batch = batch?;
        let result = context.shutdown.run_until_shutdown(find_refusals(context, guards, &batch)).await;
        // After an error, the findings return to the backlog, so that they are still reported.
        let mut refusals = result.map_err(|error| context.shutdown.request(error)).unwrap_or_default();
        let mut refused = Vec::new();
        for (mut finding, request) in batch {
            match refusals.remove(&request.id).filter(|_| !request.is_journaled) {
                Some(refusal) => {
                    finding.set_outcome(Outcome::Refused, &refusal);
                    refused.push(finding);
                }
                None => backlog.push(finding, request)?,
            }
        }
        report_refused(refused);
    }
    Ok(())
}

/// Returns the refusal of the first write of each id, by id.
async fn find_refusals(
    context: &RunContext<'_>,
    guards: &Guards<'_>,
    batch: &[(Finding, LookupRequest)],
) -> Result<HashMap<String, Refusal>> {
    let (reader, topology) = (&context.reader, context.reader.index.topology());
    let lookups = reader.lookup_documents(&Vec::from_iter(batch.iter().map(|(_, request)| request))).await?;
    let writes = Vec::from_iter(
        lookups.iter().filter_map(|lookup| ProposedWrite::list_all(lookup, topology).first().copied()),
    );
    let refusals = writes.iter().zip(guards.check_writes(&writes).await?);
    Ok(refusals.filter_map(|(write, refusal)| Some((write.lookup.id.clone(), refusal?))).collect())
}
