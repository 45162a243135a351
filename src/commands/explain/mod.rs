//! Compares one document field by field, and shows what a repair would do to it.

mod fields;

use itertools::Itertools;
use serde::Serialize;

use super::runner::connections::Connections;
use crate::engine::lookup::DocumentReader;
use crate::error::{Error, Result};
use crate::index::IndexReader;
use crate::index::incompatibility::BlockedOperation;
use crate::index::inspector::IndexInspector;
use crate::job::Job;
use crate::model::finding::DriftKind;
use crate::model::records::{AliasTopology, IndexCopy, Membership, Revision, Write, WriteCondition};
use crate::model::stamp::Stamp;
use crate::reconcile::compare::candidate::LookupRequest;
use crate::reconcile::compare::comparison::{Buffers, Comparison};
use crate::reconcile::compare::documents::{ExpectedState, HashedCopy};
use crate::reconcile::compare::lookup_result::{LookupResult, Verdict};
use crate::reconcile::plan::{OrphanPolicy, Planner, RepairStep};
use crate::util::cancellation::Cancellation;
use crate::util::time::Timestamp;
use fields::compare_fields;
pub use fields::{FieldComparison, FieldState};

#[derive(Debug, Serialize)]
pub struct Explanation {
    pub id: String,
    pub verdict: ExplainVerdict,
    pub kind: Option<DriftKind>,
    /// A short description of the verdict.
    pub meaning: String,
    pub source: Option<SourceSide>,
    pub copies: Vec<IndexSide>,
    /// The source document compared with the first copy.
    pub fields: Vec<FieldComparison>,
    /// The steps of a repair, in order.
    pub repair: Vec<RepairAction>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ExplainVerdict {
    InSync,
    Unchanged,
    Newer,
    /// An orphan, in a job with `repair.orphans = "ignore"`.
    Ignored,
    Drift,
}

#[derive(Debug, Serialize)]
pub struct SourceSide {
    pub stamp: Stamp,
    pub changed_at: Option<Timestamp>,
    /// The routing that its copy should have.
    pub routing: Option<String>,
    /// The fields that `document.fields` omits.
    pub not_indexed: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct IndexSide {
    pub index: String,
    pub routing: Option<String>,
    pub stamp: Stamp,
    /// Its `_version`, which is a stamp only under external versioning.
    pub version: u64,
    pub is_outside_filter: bool,
}

#[derive(Debug, Serialize)]
#[serde(tag = "action", rename_all = "snake_case")]
pub enum RepairAction {
    Write {
        index: String,
        routing: Option<String>,
        condition: String,
    },
    Delete {
        index: String,
        routing: Option<String>,
        condition: String,
    },
    /// The repair stops at this step, and the drift remains.
    Leave {
        reason: String,
    },
}

/// Looks `id` up once on both sides. It writes nothing.
pub async fn explain_id(job: &Job, id: &str, cancellation: &Cancellation) -> Result<Explanation> {
    let Connections { source, index, comparison, .. } = Connections::connect(job, cancellation).await?;
    index.check_operation_allowed(BlockedOperation::Comparison)?;
    let reader = DocumentReader::new(&*source, &index, comparison.clone());
    let lookup = reader.lookup_documents(&[&LookupRequest::new(id)]).await?.pop();
    let lookup = lookup.ok_or_else(|| {
        Error::failed(format!("the lookup of `{id}` returned no result"))
            .with_advice("This is a bug in trueup. Report it.")
    })?;
    let (comparison, topology, orphans) = (&*comparison, index.topology(), job.repair.orphans);
    let planner = job
        .ensure_can_repair(source.capabilities())
        .and_then(|()| index.check_operation_allowed(BlockedOperation::Writes))
        .and_then(|()| job.require_versioning())
        .map(|versioning| Planner { comparison, topology, versioning });
    let (verdict, kind) = match lookup.get_verdict(comparison) {
        Verdict::Agrees => (ExplainVerdict::InSync, None),
        Verdict::OnlyStampsDiffer => (ExplainVerdict::Unchanged, None),
        Verdict::Newer => (ExplainVerdict::Newer, None),
        Verdict::Drift(DriftKind::Orphaned) if orphans == OrphanPolicy::Ignore => {
            (ExplainVerdict::Ignored, None)
        }
        Verdict::Drift(kind) => (ExplainVerdict::Drift, Some(kind)),
    };
    let detail = kind.and_then(|kind| lookup.build_finding(kind, comparison, topology).detail);
    let primary_copy = lookup.select_copy_to_keep(topology).or_else(|| lookup.copies().next());
    let primary_location = primary_copy.map(|primary_copy| &primary_copy.copy.location);
    let copies = lookup.all_copies.iter().sorted_by_key(|each| Some(&each.copy.location) != primary_location);
    Ok(Explanation {
        id: lookup.id.clone(),
        verdict,
        kind,
        meaning: detail.unwrap_or_else(|| describe_verdict(&lookup, verdict, kind, comparison).to_owned()),
        source: build_source_side(&lookup, comparison),
        copies: copies.map(build_index_side).collect(),
        fields: compare_fields(&lookup, primary_copy, &comparison.paths),
        repair: match planner {
            _ if kind.is_none() => Vec::new(),
            Ok(planner) => simulate_repair(&planner, orphans, lookup),
            Err(error) => vec![RepairAction::Leave {
                reason: format!("this job cannot repair: {}", error.format_with_key()),
            }],
        },
    })
}

fn describe_verdict(
    lookup: &LookupResult,
    verdict: ExplainVerdict,
    kind: Option<DriftKind>,
    comparison: &Comparison,
) -> &'static str {
    match (verdict, kind, &lookup.expected) {
        (_, Some(DriftKind::Orphaned), _) => "the index has it, and the source does not",
        (_, Some(DriftKind::Missing), _) => "the source has it, and the index does not",
        (_, Some(DriftKind::Stale), _) if lookup.get_document_if_indexed().is_some() => {
            "the stamps differ, and an opaque field may differ too"
        }
        (_, Some(DriftKind::Stale), _) => "the stamps and the content differ",
        (_, Some(_), _) if lookup.stamps_agree(comparison).is_some() => {
            "the content differs, although the stamps agree"
        }
        (_, Some(_), _) => "the content differs",
        (ExplainVerdict::Unchanged, ..) => "the stamps differ, but no compared field does",
        (ExplainVerdict::Newer, ..) => "the copy is newer than source.as_of",
        (ExplainVerdict::Ignored, ..) => "only the index has it, and repair.orphans is \"ignore\"",
        (_, _, ExpectedState::Absent) => "neither side has this id",
        (_, _, ExpectedState::Dropped) => "the transform drops it, and the index does not have it",
        _ => "every compared field agrees",
    }
}

fn build_source_side(lookup: &LookupResult, comparison: &Comparison) -> Option<SourceSide> {
    let document = lookup.source.as_ref()?;
    let list_unselected = |body| comparison.list_unselected_fields(&lookup.id, body, &mut Buffers::default());
    Some(SourceSide {
        stamp: document.stamp,
        changed_at: document.changed_at,
        routing: lookup.get_expected_document().and_then(|expected| expected.routing.clone()),
        not_indexed: document.body.as_deref().map(list_unselected).unwrap_or_default(),
    })
}

/// The planner returns one step at a time, so each step is applied to `lookup` before the next is planned.
fn simulate_repair(
    planner: &Planner<'_>,
    orphans: OrphanPolicy,
    mut lookup: LookupResult,
) -> Vec<RepairAction> {
    let mut actions = Vec::new();
    // One write, and a delete for each other copy.
    for _ in 0..=lookup.all_copies.len() {
        let reason = match planner.plan_next_step(&lookup, None) {
            RepairStep::Done => break,
            RepairStep::Wait => {
                "the copy may be outside the alias's filter, so a repair first waits for a refresh".to_owned()
            }
            RepairStep::Refuse(reason) => reason,
            RepairStep::DeleteOrphan(_) if orphans != OrphanPolicy::Delete => {
                "orphans are only reported. To delete them, set repair.orphans = \"delete\".".to_owned()
            }
            RepairStep::Write(write) | RepairStep::DeleteOrphan(write) => {
                actions.push(describe_write(&write));
                apply_write(planner, write, &mut lookup);
                continue;
            }
        };
        actions.push(RepairAction::Leave { reason });
        break;
    }
    actions
}

fn apply_write(planner: &Planner<'_>, write: Write, lookup: &mut LookupResult) {
    let Write { mut location, condition, body, through_alias, .. } = write;
    let AliasTopology { write_index, indices, .. } = planner.topology;
    if through_alias && let Some(index) = write_index.as_ref().or(indices.first()) {
        location.index.clone_from(index);
    }
    // Two routings can map to the same shard. The write then replaces the copy that has the other routing.
    let is_replaced = |hashed_copy: &HashedCopy| {
        let is_on_same_shard = body.is_some() && hashed_copy.lookup_routings.contains(&location.routing);
        hashed_copy.copy.location == location
            || hashed_copy.copy.location.index == location.index && is_on_same_shard
    };
    lookup.all_copies.retain(|hashed_copy| !is_replaced(hashed_copy));
    let Some(body) = body else { return };
    let version = match condition {
        WriteCondition::External(version) | WriteCondition::ExternalGte(version) => version,
        WriteCondition::Absent | WriteCondition::Unchanged(_) => 1,
    };
    let copy =
        IndexCopy { location, version, revision: Revision::NONE, membership: Membership::Inside, body };
    lookup.all_copies.push(planner.comparison.hash_index_copy(&lookup.id, copy, &mut Buffers::default()));
}

fn describe_write(write: &Write) -> RepairAction {
    let condition = match (write.condition, write.body.is_some()) {
        (WriteCondition::Absent, _) => "if it is still absent".to_owned(),
        (WriteCondition::Unchanged(Revision { seq_no, .. }), _) => {
            format!("if the copy is still at _seq_no {seq_no}")
        }
        (WriteCondition::External(version), _) => {
            format!("as version {version}, if the indexed version is still lower")
        }
        (WriteCondition::ExternalGte(version), true) => {
            format!("as version {version}, unless the indexed version is higher")
        }
        (WriteCondition::ExternalGte(version), false) => {
            format!("unless the indexed version is higher than {version}")
        }
    };
    let (index, routing) = (write.location.index.clone(), write.location.routing.clone());
    match write.body {
        Some(_) => RepairAction::Write { index, routing, condition },
        None => RepairAction::Delete { index, routing, condition },
    }
}

fn build_index_side(HashedCopy { copy, digest, .. }: &HashedCopy) -> IndexSide {
    IndexSide {
        index: copy.location.index.clone(),
        routing: copy.location.routing.clone(),
        stamp: digest.stamp,
        version: copy.version,
        is_outside_filter: copy.membership == Membership::Outside,
    }
}
