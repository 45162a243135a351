//! Mutual exclusion between the writers of a job, and recovery of the journals that they leave.
//!
//! | Lease and journal | Writer | Excludes |
//! |---|---|---|
//! | `JOB` | `repair`, `rebuild` | `JOB` and every partition |
//! | `JOB:part-I` | `repair --partition I/N` | `JOB` and partition I |
//! | `JOB:sync-I` | `sync` | Nothing. It may never end, so it relies on conditional writes alone. |
//!
//! A run acquires its own lease before it reads the leases that exclude it. So if two runs start together,
//! at least one detects the other. Every writer replays the journals of runs that have ended or crashed.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::journal::Journal;
use super::lease::{Lease, LeaseHolder, LeaseSnapshot};
use crate::error::Result;
use crate::index::StateStore;
use crate::model::partition::{MAX_PARTITIONS, Partition};
use crate::model::records::Revision;

const SYNC_PREFIX: &str = "sync-";
const PARTITION_PREFIX: &str = "part-";
/// `sync` journals with a number below this are found even if one with a lower number was deleted.
const PROBED_SYNC_JOURNALS: u32 = 64;

fn format_sync_key(job_key: &str, number: u32) -> String {
    format!("{job_key}:{SYNC_PREFIX}{number}")
}

/// Opens the first numbered `sync` journal that no run holds, so the numbers in use are consecutive.
pub(crate) async fn open_free_sync_journal<'a>(
    store: &'a dyn StateStore,
    job_key: &str,
    holder: &LeaseHolder,
) -> Result<Journal<'a>> {
    let mut number = 0;
    loop {
        match Lease::acquire_if_free(store, &format_sync_key(job_key, number), holder).await? {
            Some(lease) => return Ok(Journal::new(lease)),
            None => number += 1,
        }
    }
}

pub(crate) struct JournalRecovery<'a> {
    store: &'a dyn StateStore,
    job_key: &'a str,
    partition: Option<Partition>,
    /// The leases that other runs hold, by key.
    observations: Mutex<BTreeMap<String, Observation>>,
}

struct Observation {
    revision: Revision,
    /// When `revision` was first read.
    since: Instant,
    /// Another revision was read before this one.
    has_renewed: bool,
}

enum Liveness {
    Alive,
    /// Since it was first observed, the holder has not renewed its lease, and its term has not expired.
    Unknown,
    Dead,
}

impl<'a> JournalRecovery<'a> {
    /// `state_key` and `partition` are those of this run.
    pub fn new(store: &'a dyn StateStore, state_key: &'a str, partition: Option<Partition>) -> Self {
        let job_key = partition
            .and_then(|partition| state_key.strip_suffix(&format!(":{PARTITION_PREFIX}{}", partition.index)));
        Self {
            store,
            job_key: job_key.unwrap_or(state_key),
            partition: partition.filter(|_| job_key.is_some()),
            observations: Mutex::default(),
        }
    }

    /// Fails if a live run holds a lease that excludes this run, and revokes such leases of dead runs.
    /// The caller must hold its own lease.
    pub async fn ensure_exclusive(&self) -> Result<()> {
        loop {
            let keys = match self.partition {
                Some(_) => vec![self.job_key.to_owned()],
                None => self.store.filter_existing(self.build_partition_keys()).await?,
            };
            let mut poll_interval = None;
            for other in self.read_snapshots(keys).await? {
                let Some(holder) = &other.holder else { continue };
                let is_revoked = match self.check_liveness(&other, holder) {
                    Liveness::Alive => return Err(holder.build_conflict_error()),
                    Liveness::Unknown => false,
                    Liveness::Dead => {
                        tracing::warn!("{} stopped renewing its lease; revoking it", holder.name);
                        other.force_release(self.store).await?
                    }
                };
                poll_interval = poll_interval.or((!is_revoked).then(|| holder.poll_interval()));
            }
            match poll_interval {
                Some(interval) => sleep(interval).await,
                None => return Ok(()),
            }
        }
    }

    /// Imports the journals of ended and dead runs into `target`. Returns a holder whose liveness is still
    /// unknown, if there is one.
    pub async fn recover_journals(&self, target: &Journal<'_>) -> Result<Option<LeaseHolder>> {
        let mut keys = self.build_partition_keys();
        keys.push(self.job_key.to_owned());
        keys.extend((0..PROBED_SYNC_JOURNALS).map(|number| format_sync_key(self.job_key, number)));
        let mut keys = self.store.filter_existing(keys).await?;
        let has_more_syncs = keys.contains(&format_sync_key(self.job_key, PROBED_SYNC_JOURNALS - 1));
        keys.retain(|key| *key != target.lease.key);
        let mut others = self.read_snapshots(keys).await?;
        if has_more_syncs {
            for number in PROBED_SYNC_JOURNALS.. {
                let key = format_sync_key(self.job_key, number);
                let Some(other) = LeaseSnapshot::read(self.store, &key).await? else { break };
                others.push(other);
            }
        }
        // Empty repair journals are skipped, so that `sync` need not wait to learn whether their holders are alive.
        let sync_prefix = format!("{}:{SYNC_PREFIX}", self.job_key);
        others.retain(|other| !other.contents.is_empty() || other.key.starts_with(&sync_prefix));
        let mut undetermined_holder = None;
        for other in others.into_iter().filter(|other| other.key != target.lease.key) {
            undetermined_holder = self.recover_journal(other, target).await?.or(undetermined_holder);
        }
        Ok(undetermined_holder)
    }

    /// Repeats [`Self::recover_journals`] until every holder's liveness is known, which takes at most one term.
    pub async fn recover_all_journals(&self, target: &Journal<'_>) -> Result<()> {
        while let Some(holder) = self.recover_journals(target).await? {
            sleep(holder.poll_interval()).await;
        }
        Ok(())
    }

    /// Any partition may never have run, so every number is included. The partitions of one repair replay
    /// their own journals, so a partition omits the numbers below its `count`.
    fn build_partition_keys(&self) -> Vec<String> {
        let numbers = self.partition.map_or(0, |partition| partition.count)..MAX_PARTITIONS;
        numbers.map(|number| format!("{}:{PARTITION_PREFIX}{number}", self.job_key)).collect()
    }

    async fn read_snapshots(&self, keys: Vec<String>) -> Result<Vec<LeaseSnapshot>> {
        let mut snapshots = Vec::new();
        for key in keys {
            snapshots.extend(LeaseSnapshot::read(self.store, &key).await?);
        }
        Ok(snapshots)
    }

    fn check_liveness(&self, other: &LeaseSnapshot, holder: &LeaseHolder) -> Liveness {
        let current =
            |has_renewed| Observation { revision: other.revision, since: Instant::now(), has_renewed };
        let mut observations = self.observations.lock();
        let observation = observations.entry(other.key.clone()).or_insert_with(|| current(false));
        if observation.revision != other.revision {
            *observation = current(true);
        }
        let is_within_term = other.requested_at.saturating_duration_since(observation.since) < holder.term();
        match (is_within_term, observation.has_renewed) {
            (true, true) => Liveness::Alive,
            (true, false) => Liveness::Unknown,
            (false, _) => Liveness::Dead,
        }
    }

    async fn recover_journal(
        &self,
        other: LeaseSnapshot,
        target: &Journal<'_>,
    ) -> Result<Option<LeaseHolder>> {
        if let Some(holder) = &other.holder {
            match self.check_liveness(&other, holder) {
                Liveness::Alive => return Ok(None),
                Liveness::Unknown => return Ok(Some(holder.clone())),
                Liveness::Dead => {
                    tracing::warn!("{} stopped renewing its lease; taking over its journal", holder.name)
                }
            }
        } else if other.contents.is_empty() {
            return Ok(None);
        }
        self.observations.lock().remove(&other.key);
        target.import_journal(other).await.map(|()| None)
    }
}
