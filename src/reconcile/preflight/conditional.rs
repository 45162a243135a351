//! Detects fields that the indexer writes differently only in some rows, such as an address that a flag hides.

use std::collections::BTreeSet;

use super::context::is_nearly_all;
use super::excluded::RowSet;
use super::predicate::{RowPredicate, ValueCondition};
use super::restriction::{Restriction, RestrictionScope};
use crate::document::paths::get_last_segment;

/// Fewer rows may have the same flag by chance.
pub const MIN_DIFFERING_ROWS: usize = 5;
/// The condition may be true in one of this many agreeing rows, because both branches can give the same value.
const AGREEING_ROWS_PER_EXCEPTION: u64 = 50;

/// The documents in which `path` differs, although no stamp shows a change in the source.
pub struct UnexplainedField<'a> {
    pub path: &'a str,
    pub ids: &'a BTreeSet<String>,
}

impl UnexplainedField<'_> {
    /// Refuses changes to the field if a boolean column, or whether a column is null, predicts the difference.
    /// A column that is itself among `differing_paths` is not used as a predictor.
    pub fn find_restriction(
        &self,
        differing: &RowSet,
        agreeing: &RowSet,
        differing_paths: &[&str],
    ) -> Option<Restriction> {
        let is_condition = |predicate: &RowPredicate| {
            is_nearly_all(differing.count_rows_with(predicate), differing.count())
                && agreeing.count_rows_with(predicate) * AGREEING_ROWS_PER_EXCEPTION < agreeing.count()
        };
        let mut columns = BTreeSet::from_iter(differing.list_columns().chain(agreeing.list_columns()));
        columns.retain(|column| {
            differing_paths.iter().all(|path| get_last_segment(path) != get_last_segment(column))
        });
        let [is_true, is_false] = ["true", "false"].map(|json| ValueCondition::Equal(json.to_owned()));
        let values = [is_true, is_false, ValueCondition::NotNull, ValueCondition::Null];
        let mut predicates = columns
            .into_iter()
            .flat_map(|path| values.clone().map(|value| RowPredicate { path: path.to_owned(), value }));
        let (rows, _) = predicates.find(is_condition)?.describe(false);
        let cause = format!(
            "a write would change `{}` in rows {rows} and in almost no other rows, although no stamp shows a change \
             in the source",
            self.path
        );
        let advice = "The indexer seems to treat those rows differently. Do the same in document.transform, or list \
                      the field in document.opaque.";
        let scope = RestrictionScope::Changes(self.path.to_owned());
        Some(Restriction::new("document", scope, cause, advice).with_example(self.ids.first()))
    }
}
