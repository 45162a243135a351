//! The ids that a repair may have written and has not yet verified.
//!
//! An id is stored before its first write. If the run crashes, the next run looks the id up again, and may
//! delete its copy regardless of `repair.orphans`. That undoes a write that raced with a source delete.
//! Each id carries its pending invalidation, so the journal is also the outbox for Redis.

pub use super::journal_state::{AliasSwap, JournalState};
use super::journal_state::{Entries, Page, PagedEntries};
use super::lease::{FORMAT, Lease, LeaseHolder, LeaseSnapshot, from_json, to_json};
use crate::error::{Error, Result};
use crate::index::StateStore;
use crate::model::records::hash_id;
use crate::reconcile::compare::candidate::LookupRequest;
use crate::util::spill::SpillQueue;

const MAX_PAGES_IN_MEMORY: usize = 40;

pub struct Journal<'a> {
    pub lease: Lease<'a>,
    /// The number of page keys used so far. The lock also serializes page writes.
    page_count: tokio::sync::Mutex<u32>,
}

impl<'a> Journal<'a> {
    /// Acquires the lease `key`.
    pub async fn open(store: &'a dyn StateStore, key: &str, holder: LeaseHolder) -> Result<Self> {
        Lease::acquire(store, key, holder).await.map(Self::new)
    }

    pub(super) fn new(mut lease: Lease<'a>) -> Self {
        let state = lease.contents.get_mut();
        let mut previous = std::mem::take(state);
        previous.move_delayed_to_replay();
        state.take_entries_from(&mut previous);
        state.swap = previous.swap;
        Self { lease, page_count: 0.into() }
    }

    /// Takes over the ids of a run that has ended or crashed. They are stored in this journal before they are
    /// removed from `other`.
    pub async fn import_journal(&self, mut other: LeaseSnapshot) -> Result<()> {
        other.contents.move_delayed_to_replay();
        let JournalState { to_replay, for_next_run, .. } = &mut other.contents;
        let pages = [to_replay, for_next_run].map(|section| std::mem::take(&mut section.pages)).concat();
        // Another run may import the same journal, and delete its pages afterwards. So each run copies them.
        for key in &pages {
            if let Some(entries) = self.read_page(key).await? {
                let copy = self.write_page(&entries, &mut *self.page_count.lock().await).await?;
                self.lease.contents.lock().to_replay.pages.push(copy);
            }
        }
        self.lease.contents.lock().take_entries_from(&mut other.contents);
        self.save().await?;
        if other.force_release(self.lease.store).await? {
            self.delete_pages(pages).await?;
        }
        Ok(())
    }

    pub fn has_replay(&self) -> bool {
        !self.lease.contents.lock().to_replay.is_empty()
    }

    /// Moves the `for_next_run` entries to `to_replay`.
    pub fn begin_next_run(&self) {
        let state = &mut *self.lease.contents.lock();
        state.to_replay.add_all(std::mem::take(&mut state.for_next_run));
    }

    pub fn get_swap(&self) -> Option<AliasSwap> {
        self.lease.contents.lock().swap.clone()
    }

    pub fn set_swap(&self, swap: Option<AliasSwap>) {
        self.lease.contents.lock().swap = swap;
    }

    /// Returns one request for each id that earlier runs left.
    pub async fn load_replay_requests(&self) -> Result<SpillQueue<LookupRequest>> {
        let PagedEntries { entries, pages } = self.lease.contents.lock().to_replay.clone();
        // An id can occur in several pages. Its entries are merged in hash buckets, one in memory at a time.
        let bucket_count = pages.len() / MAX_PAGES_IN_MEMORY + 1;
        let mut buckets = Vec::from_iter((0..bucket_count).map(|_| SpillQueue::default()));
        let mut distribute = |entries: Entries| {
            let get_bucket = |id: &str| hash_id(id) as usize % bucket_count;
            entries.into_requests().try_for_each(|request| buckets[get_bucket(&request.id)].push(&request))
        };
        distribute(entries)?;
        for key in pages {
            let Some(entries) = self.read_page(&key).await? else {
                let cause = format!("the journal page `{key}` is missing from the state index");
                let advice =
                    format!("Delete the state document `{}`, and run a full repair.", self.lease.key);
                return Err(Error::failed(cause).with_advice(advice));
            };
            distribute(entries)?;
        }
        let mut requests = SpillQueue::default();
        for bucket in buckets {
            let mut entries = Entries::default();
            bucket.into_values().try_for_each(|request| request.map(|request| entries.add(&request)))?;
            entries.into_requests().try_for_each(|request| requests.push(&request))?;
        }
        Ok(requests)
    }

    /// Removes the replayed entries. Ids that were since deferred to the next run stay in the journal.
    pub async fn end_replay(&self) -> Result<()> {
        let replayed = std::mem::take(&mut self.lease.contents.lock().to_replay);
        self.save().await?;
        self.delete_pages(replayed.pages).await
    }

    async fn read_page(&self, key: &str) -> Result<Option<Entries>> {
        let Some((json, _)) = self.lease.store.get(key).await? else { return Ok(None) };
        Ok(Some(from_json::<Page<Entries>>(key, &json)?.entries))
    }

    async fn delete_pages(&self, pages: Vec<String>) -> Result<()> {
        for key in pages {
            self.lease.store.delete(&key).await?;
        }
        Ok(())
    }

    /// Returns after the ids are stored, which also confirms that this run still holds the lease.
    pub async fn record_in_flight(&self, requests: &[&LookupRequest]) -> Result<()> {
        for request in requests {
            self.lease.contents.lock().in_flight.add(request);
        }
        self.save().await
    }

    /// Removes the id from `in_flight`. The next save stores that.
    pub fn mark_verified(&self, request: &LookupRequest) {
        self.lease.contents.lock().in_flight.0.remove(&request.id);
    }

    /// Makes the next run look the id up again.
    pub fn defer_to_next_run(&self, request: &LookupRequest) {
        let mut state = self.lease.contents.lock();
        state.in_flight.0.remove(&request.id);
        state.for_next_run.entries.add(request);
    }

    /// Records a batch of cache invalidations, and returns its number. The next save stores it.
    pub fn add_delayed(&self, requests: &[LookupRequest]) -> u64 {
        let mut entries = Entries::default();
        requests.iter().for_each(|request| entries.add(request));
        let delayed = &mut self.lease.contents.lock().delayed;
        delayed.last_added += 1;
        delayed.batches.insert(delayed.last_added, entries);
        delayed.last_added
    }

    /// Removes the batches up to `number`. The next run must deliver those in `undelivered`.
    pub fn finish_delayed(&self, number: u64, undelivered: &[LookupRequest]) {
        let JournalState { delayed, for_next_run, .. } = &mut *self.lease.contents.lock();
        undelivered.iter().for_each(|request| for_next_run.entries.add(request));
        delayed.batches.retain(|batch_number, _| *batch_number > number);
        delayed.last_finished = number;
    }

    /// Deletes the pages of finished batches. Releasing the lease does not delete them.
    pub async fn delete_finished_pages(&self) -> Result<()> {
        let has_pages = !self.lease.contents.lock().delayed.pages.is_empty();
        if has_pages { self.save().await } else { Ok(()) }
    }

    async fn save(&self) -> Result<()> {
        let mut page_count = self.page_count.lock().await;
        let collect_overflow = || self.lease.contents.lock().for_next_run.entries.collect_overflow();
        while let Some(entries) = collect_overflow() {
            let key = self.write_page(&entries, &mut page_count).await?;
            let section = &mut self.lease.contents.lock().for_next_run;
            section.entries.0.retain(|id, entry| entries.0.get(id) != Some(entry));
            section.pages.push(key);
        }
        let overflow = self.lease.contents.lock().delayed.collect_overflow();
        if let Some((last_number, entries)) = overflow {
            let key = self.write_page(&entries, &mut page_count).await?;
            let delayed = &mut self.lease.contents.lock().delayed;
            delayed.batches.retain(|number, _| *number > last_number);
            delayed.pages.insert(last_number, key);
        }
        drop(page_count);
        let finished_pages = self.lease.contents.lock().delayed.take_finished_pages();
        self.lease.save().await?;
        self.delete_pages(finished_pages).await
    }

    async fn write_page(&self, entries: &Entries, page_count: &mut u32) -> Result<String> {
        let json = to_json(&Page { format: FORMAT, entries })?;
        loop {
            // The token in the key stops a run that has lost the lease from overwriting its successor's pages.
            let key = format!("{}:{}.{page_count}", self.lease.key, self.lease.token);
            *page_count += 1;
            // Tokens restart when the state document is deleted, so an old page may already have this key.
            if self.lease.store.put(&key, json.clone(), None).await?.is_some() {
                return Ok(key);
            }
        }
    }
}
