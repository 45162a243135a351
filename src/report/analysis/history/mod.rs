//! Reads the stored runs of a job.

mod recurrence;
mod stored_run;

use std::collections::BTreeMap;

use futures::stream::{self, StreamExt};
use serde::Serialize;

use crate::error::{Error, Result};
use crate::report::model::Report;
use crate::report::reader::read_report;
use crate::report::run_id;
use crate::storage::Store;
pub use recurrence::{Recurrence, RecurringId};
pub use stored_run::StoredRun;

const CONCURRENT_READS: usize = 16;

#[derive(Debug, Serialize)]
pub struct History {
    pub name: String,
    /// Oldest first.
    pub runs: Vec<StoredRun>,
    /// The number of partition reports. They are omitted from `runs` until they are merged.
    pub parts: u64,
    /// One error for each run that is omitted because its `report.json` cannot be read.
    pub errors: Vec<String>,
    /// The job's subdirectory, if several jobs were read from their subdirectories.
    #[serde(skip)]
    pub directory: Option<String>,
    #[serde(flatten)]
    pub recurrence: Recurrence,
}

/// The reports in the immediate subdirectories of one directory.
#[derive(Default)]
struct Listing {
    /// By job name, oldest first.
    runs: BTreeMap<String, Vec<StoredRun>>,
    part_counts: BTreeMap<String, u64>,
    errors: Vec<String>,
}

impl History {
    /// Reads the newest `limit` runs of each job in `store`, or in its subdirectories if `store` has no run.
    /// Also returns the directory that contains all of them.
    pub async fn read(mut store: Store, limit: usize) -> Result<(Vec<Self>, Store)> {
        let mut listings = vec![(None, Listing::read(&store, limit).await?)];
        if listings[0].1.runs.is_empty() && listings[0].1.part_counts.is_empty() {
            for name in store.list_directories().await?.into_iter().filter(|name| !name.starts_with('.')) {
                let listing = Listing::read(&store.join(&name), limit).await?;
                listings.push((Some(name), listing));
            }
        }
        let has_partitions = listings.iter().any(|(_, listing)| !listing.part_counts.is_empty());
        listings.retain(|(_, listing)| !listing.runs.is_empty());
        if listings.is_empty() {
            let (cause, advice) = match has_partitions {
                true => (
                    "contains only reports of partitions",
                    "Merge the partitions of each run with `trueup merge`.",
                ),
                false => {
                    ("contains no runs", "Pass the directory of a job's runs, such as reports/products.")
                }
            };
            return Err(Error::usage(format!("{} {cause}", store.location)).with_advice(advice));
        }
        if let [(directory, _)] = &mut listings[..]
            && let Some(name) = directory.take()
        {
            store = store.join(&name);
        }
        let mut histories = Vec::new();
        for (directory, Listing { runs, part_counts, errors }) in listings {
            let store = directory.as_ref().map_or_else(|| store.clone(), |name| store.join(name));
            for (name, mut runs) in runs {
                let recurrence = Recurrence::find(&store, &mut runs).await?;
                let parts = part_counts.get(&name).copied().unwrap_or(0);
                histories.push(Self {
                    name,
                    runs,
                    parts,
                    errors: errors.clone(),
                    directory: directory.clone(),
                    recurrence,
                });
            }
        }
        Ok((histories, store))
    }

    /// Returns the runs that were not partial, whose counts are comparable.
    pub fn list_full_scope_runs(&self) -> Vec<&Report> {
        self.runs.iter().filter(|run| !run.partial).map(|run| &run.report).collect()
    }

    /// Returns the run that shows the current state of the alias.
    pub fn get_last_whole_run(&self) -> Option<&StoredRun> {
        self.runs.iter().rfind(|run| !run.partial)
    }
}

impl Listing {
    async fn read(store: &Store, limit: usize) -> Result<Self> {
        let directories = store.list_directories().await?;
        let are_in_order = directories.iter().all(|name| run_id::parse_start_time(name).is_some());
        let read = async |output_directory: String| {
            (read_report(&store.join(&output_directory)).await, output_directory)
        };
        let mut reports = stream::iter(directories.into_iter().rev()).map(read).buffered(CONCURRENT_READS);
        let mut listing = Self::default();
        while let Some((report, output_directory)) = reports.next().await {
            match report {
                Ok(Some(report)) if report.partition.is_some() => {
                    *listing.part_counts.entry(report.name).or_default() += 1
                }
                Ok(Some(report)) => {
                    let (name, partial) = (report.name.clone(), !report.is_full_scope());
                    listing.runs.entry(name).or_default().push(StoredRun {
                        output_directory,
                        partial,
                        report,
                    });
                }
                Ok(None) => {}
                Err(error) if error.is_job() => {
                    tracing::warn!("a run is omitted from the history: {error}");
                    listing.errors.push(error.to_string());
                }
                Err(error) => return Err(error),
            }
            if are_in_order && listing.runs.values().map(Vec::len).min() == Some(limit) {
                break;
            }
        }
        for runs in listing.runs.values_mut() {
            runs.sort_by_key(|run| (run.report.started_at, run.output_directory.clone()));
            runs.drain(..runs.len().saturating_sub(limit));
        }
        Ok(listing)
    }
}
