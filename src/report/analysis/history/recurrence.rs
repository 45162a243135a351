//! Finds the ids that drift again after a repair, and the ids that are never repaired.

use std::cmp::Reverse;
use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::stored_run::StoredRun;
use crate::error::Result;
use crate::model::depth::Depth;
use crate::model::finding::{DriftKind, Outcome};
use crate::model::records::hash_id;
use crate::report::model::{Report, Status};
use crate::report::reader::read_verified_findings;
use crate::storage::Store;
use crate::util::spill::SpillQueue;
use crate::util::text::truncate_chars;
use crate::util::time::Timestamp;

/// Findings are spilled to this many hash partitions. The ids of one partition are in memory at a time.
const PARTITION_COUNT: u64 = 64;
const MAX_LISTED: usize = 50;

#[derive(Debug, Default, Serialize)]
pub struct Recurrence {
    /// The number of ids that drifted again at least once.
    #[serde(rename = "came_back")]
    pub recurred_count: u64,
    /// The number of other ids that several runs found and that are still open.
    #[serde(rename = "never_mended")]
    pub never_repaired_count: u64,
    /// The most frequent ids of both groups.
    pub recurring: Vec<RecurringId>,
}

#[derive(Debug, Serialize)]
pub struct RecurringId {
    pub id: String,
    /// How often the id drifted again after a repair, or after a run that showed it in sync.
    pub returns: u32,
    /// The number of runs that found it.
    pub runs: u32,
    /// This and the following fields describe its last finding.
    pub kind: DriftKind,
    pub outcome: Outcome,
    pub fields: String,
    pub last_seen: Option<Timestamp>,
}

#[derive(Serialize, Deserialize)]
struct Occurrence {
    run: usize,
    kind: DriftKind,
    outcome: Outcome,
    fields: String,
}

struct IdHistory {
    last: Occurrence,
    runs: u32,
    returns: u32,
}

impl Recurrence {
    /// Marks a run as incomplete if its findings do not match its report.
    pub(super) async fn find(store: &Store, runs: &mut [StoredRun]) -> Result<Self> {
        let mut partitions =
            Vec::from_iter((0..PARTITION_COUNT).map(|_| SpillQueue::<(String, Occurrence)>::default()));
        for (run, StoredRun { output_directory, report, .. }) in runs.iter_mut().enumerate() {
            let read = read_verified_findings(&store.join(output_directory), report).await.and_then(
                |mut findings| {
                    findings.try_for_each(|finding| {
                        let finding = finding?;
                        let fields = truncate_chars(&finding.fields.join(", "), 80).into_owned();
                        let occurrence =
                            Occurrence { run, kind: finding.kind, outcome: finding.outcome, fields };
                        partitions[(hash_id(&finding.id) % PARTITION_COUNT) as usize]
                            .push(&(finding.id, occurrence))
                    })
                },
            );
            match read {
                Err(error) if error.is_job() => {
                    tracing::warn!("a run is treated as incomplete: {error}");
                    (report.status, report.error) = (Status::Incomplete, Some(error.to_string()));
                }
                other => other?,
            }
        }
        let mut recurrence = Self::default();
        partitions.into_iter().try_for_each(|partition| recurrence.add_partition(partition, runs))?;
        Ok(recurrence)
    }

    /// `partition` must be in run order.
    fn add_partition(
        &mut self,
        partition: SpillQueue<(String, Occurrence)>,
        runs: &[StoredRun],
    ) -> Result<()> {
        let was_in_sync_before = |occurrence: &Occurrence, run: usize| {
            occurrence.outcome == Outcome::Repaired
                || runs[occurrence.run + 1..run].iter().any(|run| would_detect(&run.report, occurrence.kind))
        };
        let mut histories = HashMap::<String, IdHistory>::new();
        for entry in partition.into_values() {
            let (id, occurrence) = entry?;
            match histories.get_mut(&id) {
                None => drop(histories.insert(id, IdHistory { last: occurrence, runs: 1, returns: 0 })),
                Some(history) if history.last.run == occurrence.run => history.last = occurrence,
                Some(history) => {
                    history.returns += u32::from(was_in_sync_before(&history.last, occurrence.run));
                    (history.runs, history.last) = (history.runs + 1, occurrence);
                }
            }
        }
        for (id, IdHistory { last, runs: run_count, returns }) in histories {
            match returns {
                1.. => self.recurred_count += 1,
                0 if run_count > 1 && !was_in_sync_before(&last, runs.len()) => {
                    self.never_repaired_count += 1
                }
                0 => continue,
            }
            let Occurrence { run, kind, outcome, fields } = last;
            let last_seen = runs[run].report.started_at;
            self.recurring.push(RecurringId {
                id,
                returns,
                runs: run_count,
                kind,
                outcome,
                fields,
                last_seen,
            });
        }
        self.recurring.sort_unstable_by(|a, b| a.get_sort_key().cmp(&b.get_sort_key()));
        self.recurring.truncate(MAX_LISTED);
        Ok(())
    }
}

impl RecurringId {
    fn get_sort_key(&self) -> impl Ord {
        (Reverse((self.returns, self.runs)), &self.id)
    }
}

/// Whether an id's absence from the findings of `report` proves that it had no drift of this `kind`.
fn would_detect(report: &Report, kind: DriftKind) -> bool {
    let shows_in_stamps =
        matches!(kind, DriftKind::Missing | DriftKind::Orphaned | DriftKind::Stale | DriftKind::Ahead);
    report.has_full_verdict()
        && match report.depth {
            Depth::Counts => false,
            Depth::Stamps | Depth::Sample => {
                shows_in_stamps || report.rechecked > 0 && report.open_findings_error.is_none()
            }
            Depth::Full => true,
        }
}
