//! Keeps a repair from overwriting a change that the indexer made before its transaction committed.

use std::collections::BTreeSet;

use super::attempt::Attempt;
use crate::engine::guard::Guards;
use crate::engine::lookup::DocumentReader;
use crate::error::Result;
use crate::model::finding::Outcome;
use crate::model::records::IndexCopy;
use crate::model::refusal::Refusal;
use crate::reconcile::compare::lookup_result::LookupResult;

/// A copy that an open transaction wrote or deleted is newer than its row. This cancels the write to each such
/// copy and waits for the transactions. The next round reads both sides again, and may replace the copy if
/// it has not changed since.
pub(super) async fn wait_for_commits(
    reader: &DocumentReader<'_>,
    guards: &Guards<'_>,
    attempts: &mut [&mut Attempt],
    lookups: &[&LookupResult],
) -> Result<()> {
    let (mut waiting, mut transactions) = (Vec::new(), BTreeSet::new());
    for (attempt, lookup) in attempts.iter_mut().zip(lookups) {
        if attempt.next_write.is_none() || lookup.open_transactions.is_empty() {
            continue;
        }
        let list_copies = || lookup.copies().map(|hashed_copy| &hashed_copy.copy);
        let to_key = |copy: &IndexCopy| (copy.location.clone(), copy.revision);
        let are_copies_committed = list_copies()
            .all(|copy| attempt.committed_copies.contains(&to_key(copy)) || attempt.is_own_copy(copy));
        // An absent copy has no revision. Its absence is committed if the row was the same before the last wait.
        let absence = (lookup.get_expected_document().filter(|_| lookup.all_copies.is_empty()))
            .map(|expected| expected.fingerprint);
        let is_absence_committed =
            absence.is_none() || absence == attempt.committed_absence || attempt.effects.has_deleted;
        if are_copies_committed && is_absence_committed {
            continue;
        }
        transactions.extend(lookup.open_transactions.iter());
        attempt.next_write = None;
        (attempt.committed_copies, attempt.committed_absence) =
            (list_copies().map(to_key).collect(), absence);
        waiting.push(attempt);
    }
    let transactions = Vec::from_iter(transactions.into_iter().cloned());
    if !waiting.is_empty() && !reader.wait_for_transactions(Some(&transactions)).await? {
        let refusal = Refusal::for_open_transaction(reader.source.capabilities().transaction_timeout);
        for attempt in waiting {
            attempt.has_open_transaction = true;
            let outcome = if attempt.has_written() { Outcome::Failed } else { Outcome::Refused };
            attempt.close(outcome, &refusal);
        }
        guards.add_refusal(&refusal);
    }
    Ok(())
}
