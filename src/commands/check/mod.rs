//! Tests a job against the live systems, and says what to change. It changes no document.

mod documents;
mod sample_counts;
mod services;

use std::sync::Arc;
use std::time::Duration;

use humantime::format_duration;
use indexmap::IndexMap;
use indicatif::HumanCount;

use super::runner::connections::connect_source;
use crate::engine::lookup::DocumentReader;
use crate::engine::preflight::{Coverage, Preflight};
use crate::error::{Error, Result};
use crate::index::incompatibility::{BlockedOperation, Incompatibility};
use crate::index::inspector::{IndexConnector, IndexInspector};
use crate::job::Job;
use crate::model::diagnosis::{Diagnosis, Level};
use crate::reconcile::compare::lookup_result::LookupResult;
use crate::report::units::format_count;
use crate::source::Source;
use crate::util::cancellation::Cancellation;
use crate::util::text::format_name_list;
use documents::DocumentChecker;
use sample_counts::SampleCounts;

/// The servers' default for `index.refresh_interval`.
const DEFAULT_REFRESH_INTERVAL: Duration = Duration::from_secs(1);

/// Continues after each failure where it can, so that one check reports all of them.
pub async fn check_job(job: &Job, cancellation: &Cancellation) -> Vec<Diagnosis> {
    let (systems, services) =
        futures::join!(check_source_and_index(job, cancellation), services::check_services(job));
    [systems, services].concat()
}

async fn check_source_and_index(job: &Job, cancellation: &Cancellation) -> Vec<Diagnosis> {
    let diagnose_error = |topic, error| Diagnosis::from_error(Level::Problem, topic, error);
    let open_source = async {
        let source = connect_source(job, cancellation).await?;
        source.run_checks().await.map(|diagnoses| (Some(source), diagnoses))
    };
    let open_index = async {
        let index = job.index.connect(&job.document).await?;
        let (index_count, ()) = futures::try_join!(index.count_documents(), index.check_scan_access())?;
        Ok((index, index_count))
    };
    let (source, index) = futures::join!(open_source, open_index);
    let (source, mut diagnoses) =
        source.unwrap_or_else(|error| (None, vec![diagnose_error("source", error)]));
    let (index, index_count) = match index {
        Ok(opened) => opened,
        Err(error) => return [diagnoses, vec![diagnose_error("index", error)]].concat(),
    };
    diagnoses.extend([describe_index(&*index, index_count), diagnose_refresh(index.refresh_interval())]);
    diagnoses.extend(diagnose_incompatibilities(index.incompatibilities()));
    // If the index does not return whole documents, comparing them would only report that again, as drift.
    let (Some(source), Ok(())) = (source, index.check_operation_allowed(BlockedOperation::Comparison)) else {
        return diagnoses;
    };
    match check_documents(job, &*source, &*index, index_count, cancellation).await {
        Ok(document_diagnoses) => diagnoses.extend(document_diagnoses),
        Err(error) => diagnoses.push(diagnose_error("projection", error)),
    }
    diagnoses.extend(check_repair(job, &*source, &*index).await);
    diagnoses
}

fn describe_index(index: &dyn IndexInspector, index_count: u64) -> Diagnosis {
    let topology = index.topology();
    let subject = match topology.is_alias() {
        true => format!("the alias `{}` of {}", topology.name, format_name_list(&topology.indices)),
        false => format!("the index `{}`", topology.name),
    };
    let (documents, shards) =
        (format_count(index_count, "document"), format_count(topology.shard_count, "shard"));
    let product = index.product_name();
    Diagnosis::ok(
        "index",
        format!("{product}: {subject} has {documents} in {shards}, and the user can scan them"),
    )
}

fn diagnose_refresh(interval: Option<Duration>) -> Diagnosis {
    let mut message = interval.map_or("automatic refresh is disabled".to_owned(), |interval| {
        format!("the index refreshes every {}", format_duration(interval))
    });
    if interval.is_none_or(|interval| interval > DEFAULT_REFRESH_INTERVAL) {
        message += ", so a run refreshes its primary shards before it searches";
    }
    Diagnosis::ok("refresh", message)
}

/// Reports each incompatibility once, with all the indices that have it.
pub(super) fn diagnose_incompatibilities(incompatibilities: &[Incompatibility]) -> Vec<Diagnosis> {
    // The topic is a value of `--json`, so it keeps this name.
    const TOPIC: &str = "hazards";
    if incompatibilities.is_empty() {
        return vec![Diagnosis::ok(TOPIC, "no index setting changes the stored documents")];
    }
    let mut indices_by_line = IndexMap::<_, Vec<&str>>::new();
    for incompatibility in incompatibilities {
        let level = match incompatibility.blocks {
            BlockedOperation::Nothing => Level::Ok,
            BlockedOperation::Writes => Level::AuditOnly,
            BlockedOperation::Comparison | BlockedOperation::Counts => Level::Problem,
        };
        let advice =
            incompatibility.get_advice().unwrap_or("The job accounts for that, so no change is needed.");
        let line = (level, incompatibility.format_reason(), advice);
        indices_by_line.entry(line).or_default().push(&incompatibility.index);
    }
    let lines = indices_by_line.into_iter().map(|((level, reason, advice), indices)| {
        let cause = format!("in {}, {reason}", format_name_list(indices));
        Diagnosis::new(level, TOPIC, cause).with_advice(advice).with_key("index.alias")
    });
    lines.collect()
}

async fn check_documents(
    job: &Job,
    source: &dyn Source,
    index: &dyn IndexInspector,
    index_count: u64,
    cancellation: &Cancellation,
) -> Result<Vec<Diagnosis>> {
    if index_count > 0 && source.is_empty().await? {
        let cause = format!("the source is empty, but the index has {} documents", HumanCount(index_count));
        let advice = "Check the source's table, filter and privileges.";
        return Err(Error::job("source", cause).with_advice(advice));
    }
    let comparison = Arc::new(job.build_comparison(source.capabilities(), index.topology(), cancellation)?);
    let reader = DocumentReader::new(source, index, comparison.clone());
    let (orphans, mut counts) = (job.repair.orphans, SampleCounts::default());
    let add_lookup =
        |lookup: &LookupResult, is_from_index| counts.add(lookup, is_from_index, &comparison, index, orphans);
    let coverage = Coverage { index_count, is_complete: false };
    let result = Preflight::new(&reader, orphans).analyze_samples(coverage, add_lookup).await?;
    let checker = DocumentChecker { job, shared_stamps: comparison.shared_stamps, index, counts };
    Ok(checker.diagnose(&result.restrictions, index_count))
}

async fn check_repair(job: &Job, source: &dyn Source, index: &dyn IndexInspector) -> Option<Diagnosis> {
    let to_diagnosis = |error| Diagnosis::from_error(Level::AuditOnly, "repair", error);
    // An unset `index.versioning` has its own line, with the evidence.
    let job_error = match job.require_versioning() {
        Ok(_) => job.ensure_can_repair(source.capabilities()).err(),
        Err(_) => source.capabilities().staleness_error.clone(),
    };
    if let Some(error) = job_error {
        return Some(to_diagnosis(error));
    }
    // An incompatibility that blocks writes also has its own line.
    index.check_operation_allowed(BlockedOperation::Writes).ok()?;
    Some(index.check_write_access().await.unwrap_or_else(to_diagnosis))
}
