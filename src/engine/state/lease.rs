//! The lease that lets one run of a job write at a time.
//!
//! The lease is one state document, changed only by compare-and-set. Its contents are stored in the same
//! document, so a run that has lost the lease cannot change them.
//!
//! No decision depends on a wall clock. A holder stops writing one term after its last renewal. So another run
//! considers it dead after observing no change to the document for one term, on its own monotonic clock.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::journal_state::JournalState;
use crate::error::{Error, Result};
use crate::index::StateStore;
use crate::model::records::Revision;
use crate::util::time::Timestamp;

/// The format version of state documents.
pub(super) const FORMAT: u32 = 1;
const RENEWALS_PER_TERM: u32 = 10;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeaseHolder {
    /// Unique to one run.
    pub name: String,
    /// Only for messages.
    pub since: Timestamp,
    pub term_ms: u64,
}

#[derive(Default, Serialize, Deserialize)]
struct LeaseRecord<T> {
    format: u32,
    /// A fencing token, incremented each time the lease is acquired.
    token: u64,
    holder: Option<LeaseHolder>,
    contents: T,
}

pub struct Lease<'a> {
    pub(super) store: &'a dyn StateStore,
    pub(super) key: String,
    holder: LeaseHolder,
    pub(super) token: u64,
    /// The lock also serializes this run's saves.
    revision: tokio::sync::Mutex<Revision>,
    valid_until: parking_lot::Mutex<Instant>,
    /// Changes are durable after the next save.
    pub(super) contents: parking_lot::Mutex<JournalState>,
}

impl<'a> Lease<'a> {
    /// Acquires the lease if it is free or its holder is dead. Fails if its holder is alive.
    pub async fn acquire(store: &'a dyn StateStore, key: &str, holder: LeaseHolder) -> Result<Self> {
        let mut first_observation: Option<(Option<Revision>, Instant)> = None;
        loop {
            let requested_at = Instant::now();
            let (record, revision) = read_record(store, key).await?;
            if let Some(other) = record.holder.as_ref().filter(|other| **other != holder) {
                let (first_seen, since) = *first_observation.get_or_insert_with(|| {
                    tracing::info!("{} holds the lease; waiting to see whether it renews it", other.name);
                    (revision, Instant::now())
                });
                if first_seen != revision {
                    return Err(other.build_conflict_error());
                }
                if requested_at.saturating_duration_since(since) < other.term() {
                    sleep(other.poll_interval()).await;
                    continue;
                }
                tracing::warn!("{} stopped renewing the lease; taking it over", other.name);
            }
            if let Some(lease) = Self::try_acquire(store, key, &holder, record, revision).await? {
                return Ok(lease);
            }
        }
    }

    /// Returns `None` if the lease has another holder, even a dead one.
    pub async fn acquire_if_free(
        store: &'a dyn StateStore,
        key: &str,
        holder: &LeaseHolder,
    ) -> Result<Option<Self>> {
        loop {
            let (record, revision) = read_record(store, key).await?;
            if record.holder.as_ref().is_some_and(|other| other != holder) {
                return Ok(None);
            }
            if let Some(lease) = Self::try_acquire(store, key, holder, record, revision).await? {
                return Ok(Some(lease));
            }
        }
    }

    async fn try_acquire(
        store: &'a dyn StateStore,
        key: &str,
        holder: &LeaseHolder,
        record: LeaseRecord<JournalState>,
        revision: Option<Revision>,
    ) -> Result<Option<Self>> {
        let record =
            LeaseRecord { format: FORMAT, token: record.token + 1, holder: Some(holder.clone()), ..record };
        let valid_until = Instant::now() + holder.term();
        Ok(store.put(key, to_json(&record)?, revision).await?.map(|revision| Self {
            store,
            key: key.to_owned(),
            holder: holder.clone(),
            token: record.token,
            revision: revision.into(),
            valid_until: valid_until.into(),
            contents: record.contents.into(),
        }))
    }

    /// Stores the contents, which also renews the lease.
    pub async fn save(&self) -> Result<()> {
        self.save_with_holder(Some(self.holder.clone())).await
    }

    pub async fn release(&self) -> Result<()> {
        self.save_with_holder(None).await
    }

    /// Returns true if the term has not expired, so no other run can have taken over.
    pub fn is_held(&self) -> bool {
        Instant::now() < *self.valid_until.lock()
    }

    /// Renews the lease if its term has expired. Call it immediately before each write.
    pub async fn ensure_held(&self) -> Result<()> {
        while !self.is_held() {
            self.save().await?;
        }
        Ok(())
    }

    /// Renews the lease periodically, and returns the first error.
    pub async fn renew_until_error(&self) -> Error {
        loop {
            sleep(self.holder.term() / RENEWALS_PER_TERM).await;
            if let Err(error) = self.save().await {
                return error;
            }
        }
    }

    async fn save_with_holder(&self, holder: Option<LeaseHolder>) -> Result<()> {
        let mut revision = self.revision.lock().await;
        loop {
            let json = to_json(&LeaseRecord {
                format: FORMAT,
                token: self.token,
                holder: holder.clone(),
                contents: &*self.contents.lock(),
            })?;
            let valid_until = Instant::now() + self.holder.term();
            if let Some(saved) = self.store.put(&self.key, json, Some(*revision)).await? {
                (*revision, *self.valid_until.lock()) = (saved, valid_until);
                return Ok(());
            }
            // Either another run has the lease, or an earlier save succeeded and its reply was lost.
            match read_record::<serde::de::IgnoredAny>(self.store, &self.key).await? {
                (record, Some(current))
                    if record.token == self.token
                        && record.holder.as_ref().is_none_or(|holder| *holder == self.holder) =>
                {
                    *revision = current
                }
                (record, _) => {
                    *self.valid_until.lock() = Instant::now();
                    let other = record.holder.map_or("another run".to_owned(), |holder| holder.name);
                    let cause = format!("the lease was lost to {other}, so this run stopped writing");
                    let advice = "Wait for that run to end, and check its report. If this recurs, increase repair.lease.";
                    return Err(Error::failed(cause).with_advice(advice));
                }
            }
        }
    }
}

impl LeaseHolder {
    /// The error of a run that cannot start while this holder is alive.
    pub fn build_conflict_error(&self) -> Error {
        Error::failed(format!("another run holds the lease: {}, since {}", self.name, self.since))
            .with_advice("Wait for that run to end, then retry.")
    }

    pub fn term(&self) -> Duration {
        Duration::from_millis(self.term_ms)
    }

    /// Half the renewal interval, so that an observer sees each renewal.
    pub fn poll_interval(&self) -> Duration {
        self.term() / RENEWALS_PER_TERM / 2
    }
}

/// A lease as read by a run that does not hold it.
pub struct LeaseSnapshot {
    pub key: String,
    pub holder: Option<LeaseHolder>,
    pub contents: JournalState,
    pub revision: Revision,
    pub requested_at: Instant,
    token: u64,
}

impl LeaseSnapshot {
    /// Returns `None` if the state document `key` does not exist.
    pub async fn read(store: &dyn StateStore, key: &str) -> Result<Option<Self>> {
        let requested_at = Instant::now();
        let (LeaseRecord { token, holder, contents, .. }, revision) = read_record(store, key).await?;
        let key = key.to_owned();
        Ok(revision.map(|revision| Self { key, holder, contents, revision, requested_at, token }))
    }

    /// Releases the lease and stores `contents`. Returns false if the document has changed since it was read.
    pub async fn force_release(&self, store: &dyn StateStore) -> Result<bool> {
        let record =
            LeaseRecord { format: FORMAT, token: self.token + 1, holder: None, contents: &self.contents };
        store.put(&self.key, to_json(&record)?, Some(self.revision)).await.map(|saved| saved.is_some())
    }
}

async fn read_record<T: Default + DeserializeOwned>(
    store: &dyn StateStore,
    key: &str,
) -> Result<(LeaseRecord<T>, Option<Revision>)> {
    let Some((json, revision)) = store.get(key).await? else { return Ok((LeaseRecord::default(), None)) };
    Ok((from_json(key, &json)?, Some(revision)))
}

pub(super) fn to_json(value: &impl Serialize) -> Result<bytes::Bytes> {
    serde_json::to_vec(value).map(Into::into).map_err(|error| {
        Error::failed(format!("cannot serialize a state document as JSON: {error}"))
            .with_advice("This is a bug in trueup. Report it.")
    })
}

/// Parses a state document. Fails if it has another format version.
pub(super) fn from_json<T: DeserializeOwned>(key: &str, json: &[u8]) -> Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        format: u32,
    }
    let convert_error = |error| {
        Error::failed(format!("the state document `{key}` is corrupt ({error})"))
            .with_advice("Delete it from the state index, and run a full repair.")
    };
    match serde_json::from_slice::<Versioned>(json).map_err(convert_error)?.format {
        FORMAT => serde_json::from_slice(json).map_err(convert_error),
        format => Err(Error::failed(format!(
            "the state document `{key}` has format {format}, and this version reads only format {FORMAT}"
        ))
        .with_advice("Upgrade trueup.")),
    }
}
