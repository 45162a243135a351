//! What every stage needs: the readers, the settings, the shutdown signal and progress reporting.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, StreamExt, TryStreamExt};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::lookup::{DocumentReader, MAX_CONCURRENT_BATCHES};
use super::shutdown::{CLEANUP_TIMEOUT, Shutdown};
use crate::error::{Error, Result};
use crate::index::IndexReader;
use crate::model::depth::Depth;
use crate::model::partition::Partition;
use crate::reconcile::compare::candidate::LookupRequest;
use crate::reconcile::plan::OrphanPolicy;
use crate::scan_sink::{ScanCollector, ScanOptions};
use crate::util::progress::{Phase, Progress};
use crate::util::spill::SpillQueue;
use crate::util::time::Clock;

#[derive(Clone, Debug)]
pub struct RunSettings {
    pub depth: Depth,
    pub sample_ratio: f64,
    pub sample_slot: u64,
    pub settle: Duration,
    pub escalate: bool,
    pub orphans: OrphanPolicy,
    pub memory_bytes: usize,
    pub partition: Option<Partition>,
}

impl RunSettings {
    /// The policy for one id. A journaled id is deleted regardless of `repair.orphans`, because its copy
    /// may come from a repair write that raced with a delete in the source.
    pub fn get_orphan_policy(&self, request: &LookupRequest) -> OrphanPolicy {
        if request.is_journaled { OrphanPolicy::Delete } else { self.orphans }
    }
}

/// Measures the time that a run spends in each phase.
pub struct PhaseTimer {
    pub clock: Clock,
    /// When the current phase started, and the seconds spent in earlier phases.
    state: Mutex<(Duration, BTreeMap<Phase, f64>)>,
}

impl PhaseTimer {
    pub fn get_timings(&self) -> BTreeMap<Phase, f64> {
        self.state.lock().1.clone()
    }

    fn end_phase(&self, phase: Phase) {
        let (now, (started_at, timings)) = (self.clock.elapsed(), &mut *self.state.lock());
        let duration = now.saturating_sub(std::mem::replace(started_at, now));
        let seconds = timings.entry(phase).or_default();
        *seconds = ((*seconds + duration.as_secs_f64()) * 1e3).round() / 1e3;
    }
}

pub struct RunContext<'a> {
    pub reader: DocumentReader<'a>,
    pub settings: RunSettings,
    pub shutdown: Shutdown,
    pub progress: &'a Progress,
    pub timer: Arc<PhaseTimer>,
}

impl<'a> RunContext<'a> {
    pub fn new(
        reader: DocumentReader<'a>,
        settings: RunSettings,
        clock: Clock,
        shutdown: Shutdown,
        progress: &'a Progress,
    ) -> Self {
        let timer = Arc::new(PhaseTimer { clock, state: Mutex::default() });
        Self { reader, settings, shutdown, progress, timer }
    }

    /// A context of the same run that reads `index`. Call [`Self::close_index`] on it after use.
    pub fn with_index(&self, index: &'a dyn IndexReader) -> Self {
        Self {
            reader: self.reader.with_index(index),
            settings: self.settings.clone(),
            shutdown: self.shutdown.clone(),
            progress: self.progress,
            timer: self.timer.clone(),
        }
    }

    pub async fn close_index(&self) {
        // The server expires any point in time that stays open, so a timeout is not an error.
        let _ = tokio::time::timeout(CLEANUP_TIMEOUT / 2, self.reader.index.close()).await;
    }

    /// `id_count` is the total for the progress bar, or 0 if it is unknown.
    pub fn start_phase(&self, phase: Phase, id_count: u64) {
        let previous_phase = std::mem::replace(&mut *self.progress.phase.lock(), phase);
        self.timer.end_phase(previous_phase);
        self.progress.ids.reset(id_count);
    }

    /// A collector for scans of the run's partition.
    pub fn create_collector(&self, options: ScanOptions) -> ScanCollector {
        let options = ScanOptions { partition: self.settings.partition, ..options };
        ScanCollector::new(self.reader.comparison.clone(), self.settings.memory_bytes, options)
    }

    pub async fn wait_to_settle(&self) {
        self.start_phase(Phase::Settle, 0);
        tokio::time::sleep(self.settings.settle).await;
    }

    /// Starts `phase`, and passes `queue` to [`Self::process_batches`] in batches that suit a lookup.
    pub async fn process_queue<T: Serialize + DeserializeOwned, R>(
        &self,
        phase: Phase,
        queue: SpillQueue<T>,
        process: impl AsyncFn(Vec<T>) -> Result<R>,
        consume: impl FnMut(R) -> Result<()>,
    ) -> Result<()> {
        self.start_phase(phase, queue.len());
        self.process_batches(self.reader.split_into_batches(queue.into_values()), process, consume).await
    }

    /// Runs `process` on several batches concurrently, and passes each result to `consume` as it completes.
    /// The first error drops the batches that are in flight.
    pub async fn process_batches<T, R>(
        &self,
        batches: impl Iterator<Item = Result<Vec<T>>>,
        process: impl AsyncFn(Vec<T>) -> Result<R>,
        mut consume: impl FnMut(R) -> Result<()>,
    ) -> Result<()> {
        let process = &process;
        let process_batch = |batch: Result<Vec<T>>| async move {
            let batch = batch?;
            Ok::<_, Error>((batch.len() as u64, process(batch).await?))
        };
        let mut results = stream::iter(batches).map(process_batch).buffer_unordered(MAX_CONCURRENT_BATCHES);
        while let Some((id_count, result)) = results.try_next().await? {
            consume(result)?;
            self.progress.ids.advance(id_count);
        }
        Ok(())
    }
}
