//! Gathers the evidence for the write preflight. `repair`, `sync`, `rebuild`, `check` and `init` all use it.

use std::collections::{BTreeSet, HashMap};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::excluded_rows::RowIds;
use super::lookup::DocumentReader;
use super::sample::{sample_index, sample_newest, sample_source};
use crate::document::diff::list_differences;
use crate::document::json::Parser;
use crate::document::paths::Rule;
use crate::error::Result;
use crate::model::records::{Write, WriteCondition};
use crate::reconcile::compare::candidate::LookupRequest;
use crate::reconcile::compare::comparison::Versioning;
use crate::reconcile::compare::lookup_result::LookupResult;
use crate::reconcile::plan::{OrphanPolicy, Planner};
use crate::reconcile::preflight::restriction::{Restriction, RestrictionScope};
use crate::reconcile::preflight::screen::{ProposedWrite, find_restriction};
use crate::reconcile::preflight::{
    EvidenceOrigin, NewestCopy, PreflightContext, PreflightEvidence, is_later_than_source,
};
use crate::reconcile::sample_stats::SampleStats;
use crate::source::Source;

/// A pipeline simulation really runs each processor, and an inference processor is billed per call.
const SIMULATED_DOCUMENT_COUNT: usize = 20;

pub struct Preflight<'a> {
    reader: &'a DocumentReader<'a>,
    orphans: OrphanPolicy,
    is_rebuild: bool,
    findings: Mutex<(PreflightEvidence, RowIds)>,
    /// A source that returns whole records, if the job reads only part of each record.
    records: OnceCell<Option<Box<dyn Source>>>,
}

/// How much of the index the added findings represent.
#[derive(Clone, Copy)]
pub struct Coverage {
    /// The number of indexed documents in the scope of the run.
    pub index_count: u64,
    /// The findings include every missing document.
    pub is_complete: bool,
}

pub struct PreflightResult {
    pub restrictions: Vec<Restriction>,
    pub sample_stats: SampleStats,
}

impl<'a> Preflight<'a> {
    pub fn new(reader: &'a DocumentReader<'a>, orphans: OrphanPolicy) -> Self {
        Self { reader, orphans, is_rebuild: false, findings: Mutex::default(), records: OnceCell::new() }
    }

    pub fn for_rebuild(self) -> Self {
        Self { is_rebuild: true, ..self }
    }

    pub fn add_drifted_lookup(&self, lookup: &LookupResult) {
        let (reader, (evidence, rows)) = (self.reader, &mut *self.findings.lock());
        evidence.add_lookup(lookup, EvidenceOrigin::Finding, &reader.comparison, reader.index.topology());
        rows.add_missing(lookup);
    }

    /// For findings that predate a schema change, or that have since been repaired.
    pub fn clear_findings(&self) {
        *self.findings.lock() = Default::default();
    }

    /// Samples both sides, derives the restrictions, and updates the comparison's time styles. `visit` receives
    /// each sampled lookup, and whether its id was sampled from the index rather than from the source.
    pub async fn analyze_samples(
        &self,
        coverage: Coverage,
        mut visit: impl FnMut(&LookupResult, bool),
    ) -> Result<PreflightResult> {
        let (reader, (mut evidence, mut rows)) = (self.reader, self.findings.lock().clone());
        let (comparison, topology) = (&*reader.comparison, reader.index.topology());
        let (mut sample_stats, mut in_sync) = (SampleStats::default(), Vec::new());
        let add_index_sample = |lookup: &LookupResult| {
            evidence.add_lookup(lookup, EvidenceOrigin::Sample, comparison, topology);
            sample_stats.add_lookup(lookup, comparison);
            rows.add_indexed(lookup, true);
            let needs_more =
                topology.fields.has_altering_pipeline && in_sync.len() < SIMULATED_DOCUMENT_COUNT;
            if needs_more && lookup.get_document_if_indexed().is_some() {
                in_sync.push(lookup.clone());
            }
            visit(lookup, true);
        };
        let sampled_ids = sample_index(reader, add_index_sample).await?;
        if !coverage.is_complete {
            let add_source_sample = |lookup: &LookupResult| {
                rows.add_missing(lookup);
                visit(lookup, false);
            };
            sample_source(reader, &sampled_ids, add_source_sample).await?;
        }
        *comparison.time_styles.write() = evidence.learn_time_styles();
        let mut newest = Vec::new();
        if evidence.has_added_fields() || rows.has_missing() {
            let add_newest = |lookup: &LookupResult, shard| {
                rows.add_indexed(lookup, false);
                newest.extend(NewestCopy::new(lookup, shard, comparison, topology));
            };
            sample_newest(reader, add_newest).await?;
        }
        let sample_weight = (coverage.index_count as f64 / sampled_ids.len().max(1) as f64).max(1.0);
        let context = PreflightContext {
            comparison,
            topology,
            orphans: self.orphans,
            is_rebuild: self.is_rebuild,
            sample_weight,
            newest: &newest,
        };
        let mut restrictions = evidence.list_restrictions(&context);
        restrictions.extend(self.simulate_pipelines(&in_sync).await?);
        let mut unexplained = evidence.list_unexplained();
        unexplained.retain(|field| restrictions.iter().all(|other| other.get_field() != Some(field.path)));
        if !unexplained.is_empty() {
            let records = self.open_records().await?.unwrap_or(reader.source);
            restrictions.extend(rows.find_conditional_fields(reader, records, &unexplained).await?);
        }
        if rows.has_missing() {
            let records = self.open_records().await?.unwrap_or(reader.source);
            restrictions
                .extend(rows.find_restrictions(reader, records, sample_weight, coverage.is_complete).await?);
        }
        restrictions.extend(self.confirm_source_is_behind(&evidence.list_ids_ahead_of_source()).await?);
        Ok(PreflightResult { restrictions, sample_stats })
    }

    /// The only part of [`Self::analyze_samples`] that a trusted job also needs.
    pub async fn learn_time_styles(&self) -> Result<()> {
        let (reader, mut evidence) = (self.reader, PreflightEvidence::default());
        let (comparison, topology) = (&*reader.comparison, reader.index.topology());
        if comparison.paths.has_rule_below(Rule::Instant) {
            sample_index(reader, |lookup| {
                evidence.add_lookup(lookup, EvidenceOrigin::Sample, comparison, topology)
            })
            .await?;
            *comparison.time_styles.write() = evidence.learn_time_styles();
        }
        Ok(())
    }

    /// Returns the restriction that refuses each write, in the order of `writes`.
    pub async fn find_restrictions<'r>(
        &self,
        restrictions: &'r [Restriction],
        writes: &[ProposedWrite<'_>],
    ) -> Result<Vec<Option<&'r Restriction>>> {
        let mut records = HashMap::<String, Bytes>::new();
        let needs_records = restrictions
            .iter()
            .any(|restriction| matches!(restriction.scope, RestrictionScope::ExcludedRows(_)));
        if needs_records
            && !writes.is_empty()
            && let Some(source) = self.open_records().await?
        {
            let ids = Vec::from_iter(writes.iter().map(|write| write.lookup.id.as_str()));
            let fetched = source.fetch_documents(&ids).await?;
            records.extend(fetched.into_iter().filter_map(|record| Some((record.id, record.body.ok()?))));
        }
        let (comparison, topology) = (&*self.reader.comparison, self.reader.index.topology());
        let find = |write: &ProposedWrite<'_>| {
            let record = records.get(&write.lookup.id).map(|record| &**record);
            find_restriction(restrictions, *write, record, comparison, topology)
        };
        Ok(writes.iter().map(find).collect())
    }

    async fn open_records(&self) -> Result<Option<&dyn Source>> {
        Ok(self.records.get_or_try_init(|| self.reader.source.open_records()).await?.as_deref())
    }

    /// For a document that is in sync, the output of the ingest pipelines must equal its current copy.
    async fn simulate_pipelines(&self, in_sync: &[LookupResult]) -> Result<Option<Restriction>> {
        let (comparison, topology) = (&*self.reader.comparison, self.reader.index.topology());
        let planner = Planner { comparison, topology, versioning: Versioning::Internal };
        let to_write = |lookup: &LookupResult| {
            let hashed_copy = lookup.select_copy_to_keep(topology)?;
            let body = planner.build_body(lookup.get_expected_document()?, Some(hashed_copy)).ok()?;
            let write = Write {
                id: lookup.id.clone(),
                location: hashed_copy.copy.location.clone(),
                through_alias: false,
                condition: WriteCondition::Absent,
                body: Some(body.into()),
            };
            Some((write, hashed_copy.copy.body.clone()))
        };
        let (writes, copies): (Vec<_>, Vec<_>) = in_sync.iter().filter_map(to_write).unzip();
        if writes.is_empty() {
            return Ok(None);
        }
        let Some(outputs) = self.reader.index.simulate_ingest(&writes).await? else { return Ok(None) };
        let mut changed_paths = BTreeSet::new();
        let (mut output_parser, mut copy_parser) = (Parser::default(), Parser::default());
        for (output, copy) in outputs.iter().zip(&copies) {
            let Some(output) = output else { continue };
            if let (Ok(output), Ok(copy)) = (output_parser.parse(output), copy_parser.parse(copy)) {
                let differences = list_differences(output, copy, &comparison.paths);
                changed_paths.extend(differences.into_iter().map(|difference| difference.path));
            }
        }
        Ok(Restriction::for_pipeline(&changed_paths))
    }

    /// A copy that an open transaction wrote is newer than its row only until that transaction commits.
    async fn confirm_source_is_behind(&self, ids: &[&str]) -> Result<Option<Restriction>> {
        // If a transaction stays open, the write stage refuses each write that it may affect.
        if ids.is_empty() || !self.reader.wait_for_transactions(None).await? {
            return Ok(None);
        }
        let mut newer_ids = Vec::new();
        let add_if_newer = |lookup: &LookupResult| {
            newer_ids.extend(is_later_than_source(lookup, &self.reader.comparison).then(|| lookup.id.clone()))
        };
        self.reader.for_each_lookup(ids.iter().copied().map(LookupRequest::new), add_if_newer).await?;
        Ok(Restriction::for_source_behind(&newer_ids))
    }
}
