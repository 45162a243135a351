//! Receives the pages of the source scan and the index scan, hashes their documents and adds them to the join.

mod page;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use parking_lot::Mutex;
use tokio::sync::mpsc::Sender;

use crate::error::{Error, Result};
use crate::model::partition::Partition;
use crate::model::records::{SourceDocument, hash_id};
use crate::net::rate_limit::RateLimiter;
use crate::reconcile::compare::comparison::Comparison;
use crate::reconcile::guard::MIN_GUARDED_COUNT;
use crate::reconcile::join::Join;
use crate::util::progress::Gauge;
use crate::util::spill::SpillQueue;
use crate::util::thread_pool::offload;
use page::{PageOutput, SubsecondCounts};
pub use page::{ScanOptions, ScanPage, ScannedBody};

pub type IdIterator = Box<dyn Iterator<Item = Result<String>> + Send>;

/// The state that the two scans of a run share.
pub struct ScanCollector {
    comparison: Arc<Comparison>,
    options: Arc<ScanOptions>,
    join: Arc<Mutex<Join>>,
    next_stream_id: AtomicU32,
    finished_streams: Mutex<BTreeSet<u32>>,
    /// In a partitioned run, the source ids that each stream has delivered, with the stream's id.
    source_ids: Mutex<SpillQueue<(u32, String)>>,
    document_sender: Option<Sender<Vec<SourceDocument>>>,
    subsecond_counts: Mutex<SubsecondCounts>,
}

impl ScanCollector {
    pub fn new(comparison: Arc<Comparison>, memory_bytes: usize, options: ScanOptions) -> Self {
        let (join, options) = (Arc::new(Mutex::new(Join::new(memory_bytes))), Arc::new(options));
        Self {
            comparison,
            options,
            join,
            next_stream_id: 0.into(),
            finished_streams: Mutex::default(),
            source_ids: Mutex::default(),
            document_sender: None,
            subsecond_counts: Mutex::default(),
        }
    }

    /// Sends the source documents of each page to `sender`, and joins nothing. A page may be sent twice.
    pub fn forwarding_to(
        comparison: Arc<Comparison>,
        include_bodies: bool,
        sender: Sender<Vec<SourceDocument>>,
    ) -> Self {
        let options = ScanOptions { include_bodies, ..ScanOptions::default() };
        Self { document_sender: Some(sender), ..Self::new(comparison, 0, options) }
    }

    pub fn create_sink<'a>(&'a self, gauge: &'a Gauge) -> ScanSink<'a> {
        gauge.reset(0);
        let ScanOptions { include_bodies, include_revisions, partition, .. } = *self.options;
        ScanSink { collector: self, include_bodies, include_revisions, partition, gauge, rate_limiter: None }
    }

    /// Takes the ids that the finished source streams of a partitioned run delivered.
    pub fn take_source_ids(&self) -> IdIterator {
        let (ids, finished) =
            (std::mem::take(&mut *self.source_ids.lock()), self.finished_streams.lock().clone());
        let ids = ids
            .into_values()
            .filter(move |id| id.as_ref().map_or(true, |(stream_id, _)| finished.contains(stream_id)));
        Box::new(ids.map(|id| Ok(id?.1)))
    }

    /// Whether no copy's update time has a fraction of a second, though most of the source's do.
    pub fn has_whole_seconds(&self) -> bool {
        let SubsecondCounts { source_documents, in_source, in_index } = *self.subsecond_counts.lock();
        in_index == 0 && in_source > MIN_GUARDED_COUNT && in_source * 2 > source_documents
    }

    /// Returns the join, and the ids of the finished streams.
    pub fn into_join(self) -> (Join, BTreeSet<u32>) {
        (std::mem::replace(&mut self.join.lock(), Join::new(0)), self.finished_streams.into_inner())
    }
}

/// The handle through which one side's scan delivers its documents.
#[derive(Clone, Copy)]
pub struct ScanSink<'a> {
    collector: &'a ScanCollector,
    /// See [`ScanOptions`].
    pub include_bodies: bool,
    pub include_revisions: bool,
    pub partition: Option<Partition>,
    gauge: &'a Gauge,
    rate_limiter: Option<&'a RateLimiter>,
}

impl<'a> ScanSink<'a> {
    /// Starts one stream of a scan. Its pages count only if it is finished, so a stream that fails midway can
    /// be read again from its start.
    pub fn start_stream(self) -> ScanStream<'a> {
        let id = self.collector.next_stream_id.fetch_add(1, Ordering::Relaxed);
        ScanStream { sink: self, id, document_count: 0.into() }
    }

    /// Whether `id` is in the partition, for a source that cannot partition its scan on the server.
    pub fn includes_id(self, id: &str) -> bool {
        self.partition.is_none_or(|partition| partition.contains_id(id))
    }

    /// `position` is the shard's position among the alias's shards. Partitioning uses the index name and the
    /// shard number instead, so that adding an index to the alias between the runs of two partitions reassigns
    /// no shard.
    pub fn includes_shard(self, position: u32, index: &str, number: u32) -> bool {
        !self.collector.options.skipped_shards.contains(&position)
            && self
                .partition
                .is_none_or(|partition| partition.contains_number((hash_id(index) >> 1) + u64::from(number)))
    }

    /// Limits the scan's rate: [`ScanStream::process_page`] waits for the quota of each page.
    pub fn with_rate_limiter(self, rate_limiter: &'a RateLimiter) -> Self {
        Self { rate_limiter: Some(rate_limiter), ..self }
    }

    /// The maximum number of documents in a page.
    pub fn get_max_page_size(self) -> usize {
        self.rate_limiter.map_or(usize::MAX, RateLimiter::max_batch_size)
    }

    /// Adds to the total that the progress bar shows. An estimate is sufficient.
    pub fn add_to_total(self, document_count: u64) {
        self.gauge.add_to_total(
            self.partition.map_or(document_count, |partition| partition.split_limit(document_count)),
        );
    }
}

pub struct ScanStream<'a> {
    sink: ScanSink<'a>,
    id: u32,
    document_count: AtomicU64,
}

impl ScanStream<'_> {
    /// Runs `read` on a page of `byte_count` bytes, off the async threads.
    pub async fn process_page<T: Send + 'static>(
        &self,
        byte_count: usize,
        read: impl FnOnce(&mut ScanPage) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let collector = self.sink.collector;
        let (comparison, options) = (collector.comparison.clone(), collector.options.clone());
        let (entries, buffers, join) = (Default::default(), Default::default(), collector.join.clone());
        let forwarded = collector.document_sender.as_ref().map(|_| Vec::new());
        let output = PageOutput { forwarded, ..PageOutput::default() };
        let mut page = ScanPage { comparison, options, stream_id: self.id, entries, buffers, output };
        let process = move || {
            let value = read(&mut page)?;
            join.lock().add(&page.entries)?;
            Ok((value, page.output))
        };
        let (value, PageOutput { document_count, source_ids, forwarded, subsecond_counts }) =
            offload(byte_count, process).await?;
        *collector.subsecond_counts.lock() += subsecond_counts;
        source_ids.into_iter().try_for_each(|id| collector.source_ids.lock().push(&(self.id, id)))?;
        if let Some((sender, forwarded)) = collector.document_sender.as_ref().zip(forwarded) {
            let cause = "the source scan stopped, because the receiver of its documents has ended";
            sender.send(forwarded).await.map_err(|_| Error::failed(cause))?;
        }
        self.document_count.fetch_add(document_count, Ordering::Relaxed);
        self.sink.gauge.advance(document_count);
        if let Some(rate_limiter) = self.sink.rate_limiter {
            rate_limiter.consume_quota(document_count as usize).await;
        }
        Ok(value)
    }

    pub fn get_document_count(&self) -> u64 {
        self.document_count.load(Ordering::Relaxed)
    }

    /// Call this only after the stream is known to be complete.
    pub fn finish(self) {
        self.sink.collector.finished_streams.lock().insert(self.id);
        self.document_count.store(0, Ordering::Relaxed);
    }
}

impl Drop for ScanStream<'_> {
    fn drop(&mut self) {
        self.sink.gauge.subtract(self.get_document_count());
    }
}
