//! Detects rows that the indexer excludes on purpose, such as soft-deleted or unpublished rows.

use std::collections::{BTreeMap, BTreeSet};

use super::context::get_bounded_entry;
use super::predicate::{Columns, RowPredicate, ValueCondition};
use super::restriction::{Restriction, RestrictionScope};
use crate::model::records::SourceDocument;
use crate::reconcile::guard::MIN_GUARDED_COUNT;
use crate::util::time::Timestamp;

/// Fewer rows with the same value may all be missing by chance.
const MIN_ROW_COUNT: u64 = 3;
const MAX_COLUMNS: usize = 1_000;
/// The maximum total number of columns in one row set, which bounds the memory for wide rows.
const MAX_CELLS: usize = 200_000;
const MAX_CANDIDATES: usize = 50;
/// The significance level: the probability, per column, that random drift produces a candidate.
const SIGNIFICANCE: f64 = 0.01;

impl RowPredicate {
    /// `shows_values` is the job's `report.values`.
    pub fn into_restriction(self, example: Option<String>, shows_values: bool) -> Restriction {
        let (rows, filter) = self.describe(shows_values);
        let cause = format!(
            "the indexer seems to exclude rows {rows}: most of them are missing from the index, and most other rows \
             are indexed"
        );
        let advice = format!(
            "Check the indexer first, because an outage can have the same effect. If it has that filter, exclude \
             the rows from the job too, with {filter}. Their remaining copies then become orphans."
        );
        Restriction {
            example,
            ..Restriction::new("source", RestrictionScope::ExcludedRows(self), cause, &advice)
        }
    }
}

/// A sample of source rows.
#[derive(Default)]
pub struct RowSet {
    rows: Vec<Row>,
    cell_count: usize,
    /// The number of source rows that each row in the set represents.
    pub weight: f64,
}

struct Row {
    id: String,
    columns: Columns,
    changed_at: Option<Timestamp>,
}

impl RowSet {
    pub fn add(&mut self, record: &SourceDocument) {
        let Ok(body) = &record.body else { return };
        let mut columns = Columns::read(&record.id, body);
        // Rows that the indexer missed usually have the same version, so the version is not a filter value.
        let version = record.stamp.version.map(|version| version.to_string());
        for (_, value) in columns.0.iter_mut().filter(|(path, _)| path.to_lowercase().contains("version")) {
            value.take_if(|value| Some(&*value) == version.as_ref());
        }
        self.cell_count += columns.0.len();
        self.rows.push(Row { id: record.id.clone(), columns, changed_at: get_update_time(record) });
    }

    pub fn is_full(&self) -> bool {
        self.cell_count >= MAX_CELLS
    }

    pub fn count(&self) -> u64 {
        self.rows.len() as u64
    }

    pub(super) fn count_rows_with(&self, predicate: &RowPredicate) -> u64 {
        self.rows.iter().filter(|row| row.columns.matches(predicate)).count() as u64
    }

    pub(super) fn list_columns(&self) -> impl Iterator<Item = &str> {
        self.count_values().into_keys()
    }

    fn count_values(&self) -> BTreeMap<&str, BTreeMap<ValueCondition, u64>> {
        let mut counts = BTreeMap::<&str, BTreeMap<ValueCondition, u64>>::new();
        for (path, value) in self.rows.iter().flat_map(|row| &row.columns.0) {
            let Some(values) = get_bounded_entry(&mut counts, path.as_str(), MAX_COLUMNS) else { continue };
            for value in value.clone().map(ValueCondition::Equal).into_iter().chain([ValueCondition::NotNull])
            {
                *values.entry(value).or_default() += 1;
            }
        }
        counts
    }
}

pub fn get_update_time(record: &SourceDocument) -> Option<Timestamp> {
    record.stamp.updated_at.or(record.changed_at).map(Timestamp::normalize_update_time)
}

/// A predicate for which most of the matching rows in the evidence are missing from the index.
pub struct PredicateCandidate {
    pub predicate: RowPredicate,
    pub example: Option<String>,
    /// The evidence covers enough of the source to decide. Otherwise more matching rows must be looked up.
    pub is_proved: bool,
}

pub struct RowEvidence {
    pub indexed: RowSet,
    pub missing: RowSet,
    /// `missing` represents all missing rows, not only a subset.
    pub is_complete: bool,
    /// The latest update time that is known to be in the index.
    pub newest_copy: Option<Timestamp>,
}

impl RowEvidence {
    /// The candidates that explain the most missing rows come first.
    pub fn list_candidates(&self) -> Vec<PredicateCandidate> {
        let (indexed, missing) = (self.indexed.count_values(), self.missing.count_values());
        let mut candidates = Vec::new();
        for path in BTreeSet::from_iter(indexed.keys().chain(missing.keys())) {
            let empty = BTreeMap::new();
            let [in_indexed, in_missing] =
                [&indexed, &missing].map(|counts| counts.get(path).unwrap_or(&empty));
            let count =
                |values: &BTreeMap<ValueCondition, u64>, rows: &RowSet, value: &ValueCondition| match value {
                    ValueCondition::Null => rows.count() - values.get(&ValueCondition::NotNull).unwrap_or(&0),
                    _ => values.get(value).copied().unwrap_or(0),
                };
            for value in [&ValueCondition::Null].into_iter().chain(in_missing.keys()) {
                let counts =
                    [count(in_missing, &self.missing, value), count(in_indexed, &self.indexed, value)];
                let is_equality = matches!(value, ValueCondition::Equal(_));
                let value_count = if is_equality { in_indexed.len() + in_missing.len() } else { 2 };
                if let Some(is_proved) = self.test_significance(counts, value_count) {
                    let predicate = RowPredicate { path: (*path).to_owned(), value: value.clone() };
                    candidates.push((counts[0], predicate, is_proved));
                }
            }
        }
        candidates.sort_by_key(|(count, ..)| std::cmp::Reverse(*count));
        let add_example = |(_, predicate, is_proved): (u64, RowPredicate, bool)| {
            let mut rows = self.missing.rows.iter().filter(|row| row.columns.matches(&predicate));
            let old_row = rows.clone().find(|row| self.predates_newest_copy(row.changed_at));
            // If all matching rows are newer than the index, they were written during an outage.
            let row = if self.is_complete { old_row? } else { old_row.or(rows.next())? };
            let example = Some(row.id.clone());
            Some(PredicateCandidate { predicate: predicate.clone(), example, is_proved })
        };
        candidates.into_iter().filter_map(add_example).take(MAX_CANDIDATES).collect()
    }

    pub fn predates_newest_copy(&self, changed_at: Option<Timestamp>) -> bool {
        changed_at.zip(self.newest_copy).is_none_or(|(row, newest)| row <= newest)
    }

    /// Returns `None` if the value is not a candidate, and otherwise whether it is proved to identify excluded
    /// rows.
    fn test_significance(&self, [missing, indexed]: [u64; 2], value_count: usize) -> Option<bool> {
        let (missing_weight, indexed_weight) = (self.missing.weight, self.indexed.weight);
        let other_missing = (self.missing.count() - missing) as f64 * missing_weight;
        let other_indexed = (self.indexed.count() - indexed) as f64 * indexed_weight;
        let min_weight = if self.is_complete { indexed_weight } else { 1.0 };
        let is_exact = indexed_weight <= 1.0;
        // One or two sampled rows give no estimate of how many indexed rows have the value.
        let is_rare = !is_exact && indexed < MIN_ROW_COUNT && missing >= MIN_ROW_COUNT;
        if missing as f64 * missing_weight <= indexed as f64 * min_weight && !is_rare
            || other_missing >= other_indexed
            || other_indexed < MIN_ROW_COUNT as f64
        {
            return None;
        }
        // Among many rare values, some are mostly missing by chance.
        let is_significant = self.compute_probability(missing, indexed) * (value_count as f64) < SIGNIFICANCE
            || is_exact && missing + indexed >= MIN_ROW_COUNT && value_count <= MIN_GUARDED_COUNT as usize;
        if self.is_complete && is_exact {
            return (is_significant && missing + indexed >= MIN_ROW_COUNT).then_some(true);
        }
        // A value that the sample lacks may still be in up to three times its weight of indexed rows.
        let max_indexed = (indexed + 3) as f64 * indexed_weight;
        let is_proved =
            self.is_complete && missing >= MIN_ROW_COUNT && missing as f64 * missing_weight > max_indexed;
        is_significant.then_some(is_proved)
    }

    /// The binomial probability of this split of the matching rows, if being missing is independent of the
    /// value.
    fn compute_probability(&self, missing: u64, indexed: u64) -> f64 {
        let missing_ratio =
            self.missing.count() as f64 / (self.missing.count() + self.indexed.count()) as f64;
        let log_combinations: f64 = (1..=indexed).map(|n| ((missing + n) as f64 / n as f64).ln()).sum();
        (log_combinations + missing as f64 * missing_ratio.ln() + indexed as f64 * (1.0 - missing_ratio).ln())
            .exp()
    }
}

/// Tests a candidate on matching rows. Each entry says whether the row is missing, and whether it predates the
/// newest copy.
pub fn are_excluded(rows: &[(bool, bool)]) -> bool {
    let missing = Vec::from_iter(rows.iter().filter(|(is_missing, _)| *is_missing));
    rows.len() as u64 >= MIN_ROW_COUNT
        && missing.len() * 2 > rows.len()
        && missing.iter().any(|(_, is_old)| *is_old)
}
