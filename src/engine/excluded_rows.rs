//! Reads the rows that show whether the indexer deliberately excludes some rows, or indexes some differently.

use std::collections::BTreeSet;
use std::pin::pin;

use super::lookup::{DocumentReader, MAX_CONCURRENT_BATCHES, count_body_bytes};
use crate::error::Result;
use crate::model::records::{SourceDocument, hash_id};
use crate::reconcile::compare::candidate::LookupRequest;
use crate::reconcile::compare::lookup_result::LookupResult;
use crate::reconcile::preflight::conditional::UnexplainedField;
use crate::reconcile::preflight::excluded::{
    PredicateCandidate, RowEvidence, RowSet, are_excluded, get_update_time,
};
use crate::reconcile::preflight::predicate::Columns;
use crate::reconcile::preflight::restriction::Restriction;
use crate::scan_sink::ScanCollector;
use crate::source::Source;
use crate::util::progress::Gauge;
use crate::util::thread_pool::offload;
use crate::util::time::Timestamp;

const MAX_MISSING_IDS: usize = 5_000;
/// How many rows that match a candidate predicate are looked up in the index.
const MAX_PROBED_ROWS: usize = 200;

/// The ids whose rows are the evidence.
#[derive(Clone, Default)]
pub(super) struct RowIds {
    indexed: BTreeSet<String>,
    /// The ids in `indexed` whose copy has the expected content.
    agreeing: BTreeSet<String>,
    missing: BTreeSet<String>,
    missing_count: u64,
    newest_copy: Option<Timestamp>,
}

fn is_missing(lookup: &LookupResult) -> bool {
    lookup.get_expected_document().is_some() && lookup.all_copies.is_empty()
}

impl RowIds {
    pub fn add_indexed(&mut self, lookup: &LookupResult, is_sampled: bool) {
        let Some((source, expected)) = lookup.source.as_ref().zip(lookup.get_expected_document()) else {
            return;
        };
        for hashed_copy in lookup.copies() {
            let agrees = hashed_copy.matches_content(expected);
            let row_time = get_update_time(source).filter(|_| agrees);
            self.newest_copy = self.newest_copy.max(row_time.or(hashed_copy.digest.stamp.updated_at));
            self.indexed.extend(is_sampled.then(|| lookup.id.clone()));
            self.agreeing.extend((is_sampled && agrees).then(|| lookup.id.clone()));
        }
    }

    pub fn add_missing(&mut self, lookup: &LookupResult) {
        if is_missing(lookup) && !self.missing.contains(&lookup.id) {
            self.missing_count += 1;
            self.missing.extend((self.missing.len() < MAX_MISSING_IDS).then(|| lookup.id.clone()));
        }
    }

    pub fn has_missing(&self) -> bool {
        !self.missing.is_empty()
    }

    pub async fn find_conditional_fields(
        &self,
        reader: &DocumentReader<'_>,
        records: &dyn Source,
        fields: &[UnexplainedField<'_>],
    ) -> Result<Vec<Restriction>> {
        let (agreeing, mut restrictions) =
            (read_rows(reader, records, &self.agreeing, 1.0).await?, Vec::new());
        let paths = Vec::from_iter(fields.iter().map(|field| field.path));
        for field in fields {
            let differing = read_rows(reader, records, field.ids, 1.0).await?;
            restrictions.extend(field.find_restriction(&differing, &agreeing, &paths));
        }
        Ok(restrictions)
    }

    /// `is_complete` says that every missing row was added. `records` must return whole records.
    pub async fn find_restrictions(
        &self,
        reader: &DocumentReader<'_>,
        records: &dyn Source,
        sample_weight: f64,
        is_complete: bool,
    ) -> Result<Vec<Restriction>> {
        let missing_weight = self.missing_count as f64 / self.missing.len() as f64;
        let evidence = RowEvidence {
            indexed: read_rows(reader, records, &self.indexed, sample_weight).await?,
            missing: read_rows(reader, records, &self.missing, missing_weight).await?,
            is_complete,
            newest_copy: self.newest_copy,
        };
        let (mut proved, unproved): (Vec<_>, Vec<_>) =
            evidence.list_candidates().into_iter().partition(|candidate| candidate.is_proved);
        let examples = scan_for_examples(reader, records, &unproved).await?;
        for (candidate, ids) in unproved.into_iter().zip(examples) {
            let mut rows = Vec::new();
            let add_row = |lookup: &LookupResult| {
                if lookup.get_expected_document().is_some() {
                    let changed_at = lookup.source.as_ref().and_then(get_update_time);
                    rows.push((is_missing(lookup), evidence.predates_newest_copy(changed_at)));
                }
            };
            reader.for_each_lookup(ids.into_iter().map(LookupRequest::new), add_row).await?;
            proved.extend(are_excluded(&rows).then_some(candidate));
        }
        let shows_values = reader.comparison.reports_values;
        Ok(proved
            .into_iter()
            .map(|candidate| candidate.predicate.into_restriction(candidate.example, shows_values))
            .collect())
    }
}

async fn read_rows(
    reader: &DocumentReader<'_>,
    records: &dyn Source,
    ids: &BTreeSet<String>,
    weight: f64,
) -> Result<RowSet> {
    // In hash order, any prefix of the ids is an unbiased sample.
    let mut ids = Vec::from_iter(ids.iter().map(String::as_str));
    ids.sort_by_cached_key(|id| hash_id(id));
    let (mut rows, mut read_count) = (RowSet::default(), 0);
    for batch in reader.split_into_batches(ids.iter().copied().map(Ok)) {
        let batch = batch?;
        records.fetch_documents(&batch).await?.iter().for_each(|record| rows.add(record));
        read_count += batch.len();
        if rows.is_full() {
            break;
        }
    }
    rows.weight = weight * (ids.len() as f64 / read_count.max(1) as f64);
    Ok(rows)
}

/// Returns the ids of rows that match each candidate predicate. The scan ends once each has enough.
async fn scan_for_examples(
    reader: &DocumentReader<'_>,
    records: &dyn Source,
    candidates: &[PredicateCandidate],
) -> Result<Vec<BTreeSet<String>>> {
    let mut examples = vec![BTreeSet::new(); candidates.len()];
    if candidates.is_empty() {
        return Ok(examples);
    }
    let (sender, mut pages) = tokio::sync::mpsc::channel::<Vec<SourceDocument>>(MAX_CONCURRENT_BATCHES);
    let scan = async {
        let (collector, gauge) =
            (ScanCollector::forwarding_to(reader.comparison.clone(), true, sender), Gauge::default());
        records.scan(collector.create_sink(&gauge)).await?;
        drop(collector);
        std::future::pending::<Result<()>>().await
    };
    let collect = async {
        while examples.iter().any(|ids| ids.len() < MAX_PROBED_ROWS)
            && let Some(page) = pages.recv().await
        {
            let byte_count = count_body_bytes(&page);
            let read_columns =
                |record: SourceDocument| Some((Columns::read(&record.id, &record.body.ok()?), record.id));
            let rows: Vec<_> =
                offload(byte_count, move || Ok(page.into_iter().filter_map(read_columns).collect())).await?;
            for (candidate, ids) in candidates.iter().zip(&mut examples) {
                let matching = rows.iter().filter(|(columns, _)| columns.matches(&candidate.predicate));
                let remaining_count = MAX_PROBED_ROWS.saturating_sub(ids.len());
                ids.extend(matching.take(remaining_count).map(|(_, id)| id.clone()));
            }
        }
        Ok(())
    };
    futures::future::select(pin!(scan), pin!(collect)).await.factor_first().0?;
    Ok(examples)
}
