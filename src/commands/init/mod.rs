//! Drafts a job from a sample of the source and the index.
//!
//! A key is set only if the sample determines it. Otherwise it becomes a `TODO` in the draft.

mod copies;
mod draft_job;
mod fields;
pub mod job_files;
mod opaque;
mod pairs;
mod placement;
mod stamps;
mod transform;

use std::collections::BTreeSet;

use super::check::diagnose_incompatibilities;
use super::runner::connections::Connections;
use super::version_stats::{VERSIONING_ADVICE, VersionStats, VersioningEvidence};
use super::votes::format_sample_fraction;
use crate::config::draft::{Draft, format_sentence};
use crate::document::config::DocumentConfig;
use crate::engine::lookup::DocumentReader;
use crate::engine::preflight::{Coverage, Preflight};
use crate::error::Result;
use crate::index::IndexReader;
use crate::index::inspector::{IndexConnector, IndexInspector};
use crate::model::diagnosis::Level;
use crate::reconcile::compare::comparison::Versioning;
use crate::reconcile::compare::lookup_result::{LookupResult, Verdict};
use crate::reconcile::plan::OrphanPolicy;
use crate::source::registry;
use crate::util::cancellation::Cancellation;
use copies::IndexSample;
use draft_job::build_job;
use transform::AddedFields;

/// Completes a draft that names the source and the index. Returns a summary of its test on a second sample.
async fn draft_from_sample(draft: &mut Draft, cancellation: &Cancellation) -> Result<String> {
    infer_job(draft).await?;
    let summary = verify_draft(draft, cancellation).await?;
    add_common_examples(draft);
    draft.header_comment = format!(
        "Drafted by `trueup init` from a sample of the source and the index; {summary}. Resolve each TODO, then test \
         the job with `trueup check`."
    );
    build_job(draft).map(|_| summary)
}

/// Infers the keys that the user did not set.
async fn infer_job(draft: &mut Draft) -> Result<()> {
    let model = registry::find_kind(draft.get_text("source.kind"))?.record_model;
    // These keys are still to be inferred, but connecting needs a value for them.
    let mut provisional = draft.clone();
    provisional.set_inferred("index.routing", "unknown", "");
    if model.has_id_field {
        provisional.set_inferred("source.id", "unknown", "");
    }
    let job = build_job(&provisional)?;
    let index = job.index.connect(&DocumentConfig::default()).await?;
    let index_sample = IndexSample::read(&*index, model).await?;
    let ids = Vec::from_iter(index_sample.copies.iter().map(|copy| copy.id.as_str()));
    let records = job.source.sample_records(&ids, draft.is_explicit("source.id")).await?;
    let sample = pairs::pair_copies(draft, &index_sample, records)?;
    index_sample.infer_envelope(draft);
    stamps::infer_stamps(draft, &sample);
    job.source.infer_from_ids(draft, &ids);
    let mut added_fields = AddedFields::find(&sample);
    placement::infer_routing(draft, &sample, index.topology(), &mut added_fields);
    placement::infer_target(draft, &sample, index.topology(), &mut added_fields);
    let projected = transform::infer_transform(draft, &sample, added_fields)?;
    fields::infer_fields(draft, &sample, &projected, &*index);
    if let Some(alias) = index.find_write_alias() {
        draft.set_inferred("index.write_alias", alias, "The indexer writes through this alias.");
    }
    Ok(())
}

/// Runs the preflight with the draft, and adds what it finds and the versioning. Returns a summary.
async fn verify_draft(draft: &mut Draft, cancellation: &Cancellation) -> Result<String> {
    let job = build_job(draft)?;
    let Connections { source, index, comparison, .. } = Connections::connect(&job, cancellation).await?;
    for diagnosis in diagnose_incompatibilities(index.incompatibilities()) {
        if diagnosis.level != Level::Ok {
            draft.append_todo("index.alias", &format_sentence(&diagnosis.message));
        }
    }
    job.source.annotate_draft(draft, source.capabilities());

    let reader = DocumentReader::new(&*source, &index, comparison.clone());
    let (mut sampled_count, mut matching_count) = (0, 0);
    let (mut versions, mut reformatted) = (VersionStats::default(), BTreeSet::new());
    let add_lookup = |lookup: &LookupResult, is_from_index: bool| {
        if is_from_index {
            sampled_count += 1;
            matching_count += u64::from(!matches!(lookup.get_verdict(&comparison), Verdict::Drift(_)));
            versions.add(lookup, &comparison);
            reformatted.extend(opaque::find_reformatted_fields(lookup, &comparison).unwrap_or_default());
        }
    };
    let index_count = index.count_documents().await?;
    let coverage = Coverage { index_count, is_complete: false };
    let result = Preflight::new(&reader, OrphanPolicy::Report).analyze_samples(coverage, add_lookup).await?;
    opaque::infer_opaque_fields(draft, &result.restrictions, reformatted)?;
    if draft.get_text("index.versioning").is_none() {
        infer_versioning(draft, versions.get_evidence(index.topology(), index_count));
    }
    Ok(match sampled_count {
        0 => "the index is empty, so nothing could be inferred from it".to_owned(),
        _ => format!("{} agree with this job", format_sample_fraction(matching_count, sampled_count)),
    })
}

fn infer_versioning(draft: &mut Draft, VersioningEvidence { proved, reason }: VersioningEvidence) {
    let Some(versioning) = proved else {
        let todo = format!(
            "The sample does not show how the indexer writes: {reason}. {VERSIONING_ADVICE} A repair needs this key; \
             an audit does not."
        );
        return draft.add_todo("index.versioning", "external or internal", todo);
    };
    draft.set_inferred("index.versioning", versioning.to_string(), format_sentence(&reason));
    if versioning == Versioning::External {
        draft.remove_inferred("index.version");
    }
}

/// Adds, commented out, the keys that most jobs set and that no sample can determine.
fn add_common_examples(draft: &mut Draft) {
    let comment = "The live indexer's normal lag. A difference is drift only if it lasts this long.";
    draft.add_example("compare.settle", "15s", comment);
    let comment = "How often the job runs. A different sample of documents is compared in each interval.";
    draft.add_example("compare.every", "1d", comment);
    let comment = "Deletes the documents that only the index has. By default they are only reported.";
    draft.add_example("repair.orphans", "delete", comment);
}
