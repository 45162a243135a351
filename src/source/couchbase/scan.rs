//! Converts the listed keys to the pages of a scan.

use std::sync::atomic::{AtomicUsize, Ordering};

use futures::stream::{self, Stream, StreamExt, TryStreamExt};

use super::lister::{KeyLister, Row};
use super::reader::{DocumentDecoder, DocumentReader, ReadMode};
use super::statement::Columns;
use crate::document::json::Parser;
use crate::error::Result;
use crate::model::stamp::Stamp;
use crate::scan_sink::{ScanPage, ScanSink, ScanStream, ScannedBody};
use crate::source::key_filter::is_lossy;
use crate::util::batch::split_by_count;
use crate::util::time::Clock;

const MAX_BATCH_KEYS: usize = 256;
const MAX_BATCH_BYTES: usize = 2 << 20;
/// The approximate size of one key's record in the join.
const ROW_BYTES: usize = 64;
/// The assumed body size until the first batch has been read. It is large, so that the first batches are small.
const INITIAL_BODY_BYTES: usize = 256 << 10;

pub struct Scan<'a> {
    lister: &'a KeyLister,
    reader: DocumentReader<'a>,
    decoder: &'a DocumentDecoder,
    sink: ScanSink<'a>,
    /// All key ranges share one stream, because a failed page is retried alone, before it is delivered.
    stream: ScanStream<'a>,
    /// The mean body size in the most recent batch.
    mean_body_bytes: AtomicUsize,
}

impl<'a> Scan<'a> {
    pub async fn run(
        lister: &'a KeyLister,
        reader: DocumentReader<'a>,
        decoder: &'a DocumentDecoder,
        sink: ScanSink<'a>,
    ) -> Result<()> {
        let mean_body_bytes = INITIAL_BODY_BYTES.into();
        let scan = Self { lister, reader, decoder, sink, stream: sink.start_stream(), mean_body_bytes };
        if scan.reader.covering_index.is_some() && !sink.include_bodies {
            let pages = scan.list_pages(Columns::Stamps);
            pages.try_for_each_concurrent(lister.stream_count, |rows| scan.deliver_listed_rows(rows)).await?;
        } else {
            let batches =
                scan.list_pages(Columns::Keys).map_ok(|rows| stream::iter(scan.split_key_batches(rows)));
            let batches = batches.try_flatten().boxed();
            batches
                .try_for_each_concurrent(2 * lister.stream_count, |keys| scan.read_and_deliver(keys))
                .await?;
        }
        scan.stream.finish();
        Ok(())
    }

    /// Range boundaries differ between runs, so each partition lists all keys and keeps only its own.
    fn list_pages(&self, columns: Columns) -> impl Stream<Item = Result<Vec<Row>>> + Send {
        self.lister.list_pages(columns, self.sink.get_max_page_size()).map_ok(|mut rows| {
            rows.retain(|row| self.sink.includes_id(&row.key));
            rows
        })
    }

    /// Delivers stamps from the covering index. Two kinds of row need a key-value read instead: keys that may not
    /// be UTF-8, and expired documents, which stay listed for minutes and whose expiry the server's clock decides.
    async fn deliver_listed_rows(&self, mut rows: Vec<Row>) -> Result<()> {
        let now_seconds = Clock::system().now().0 / 1_000;
        let needs_read = |row: &mut Row| {
            row.expiry.is_some_and(|expiry| expiry != 0 && i64::from(expiry) <= now_seconds)
                || is_lossy(&row.key)
        };
        for keys in self.split_key_batches(rows.extract_if(.., needs_read).collect()) {
            self.read_and_deliver(keys?).await?;
        }
        let byte_count = rows.len() * ROW_BYTES;
        let fill_page = move |page: &mut ScanPage| {
            rows.iter().try_for_each(|row| {
                let stamp = Stamp { version: row.cas, updated_at: row.updated_at };
                page.add_source_document(&row.key, stamp, row.cas, ScannedBody::Unread)
            })
        };
        self.stream.process_page(byte_count, fill_page).await
    }

    async fn read_and_deliver(&self, keys: Vec<String>) -> Result<()> {
        let (decoder, include_bodies) = (self.decoder.clone(), self.sink.include_bodies);
        let mode =
            if include_bodies || decoder.updated_at.is_some() { ReadMode::Body } else { ReadMode::Cas };
        let mut invalid_keys = Vec::from_iter(keys.iter().filter(|key| is_lossy(key)).cloned());
        let mut documents = self.reader.read_documents(keys, mode).await?;
        invalid_keys.retain(|key| documents.iter().all(|document| document.key != *key));
        let byte_count: usize = documents.iter().map(|document| ROW_BYTES + document.body.len()).sum();
        if let Some(mean) = byte_count.checked_div(documents.len()) {
            self.mean_body_bytes.store(mean, Ordering::Relaxed);
        }
        let fill_page = move |page: &mut ScanPage| {
            for key in &invalid_keys {
                page.add_source_document(key, Stamp::default(), None, ScannedBody::Unreadable)?;
            }
            let mut parser = Parser::default();
            documents.iter_mut().try_for_each(|document| {
                let stamp = decoder.decode_document(document, &mut parser);
                let body = match document.cas {
                    Some(_) => ScannedBody::new(include_bodies, Some(&document.body)),
                    None => ScannedBody::Unreadable,
                };
                page.add_source_document(&document.key, stamp, document.cas, body)
            })
        };
        self.stream.process_page(byte_count, fill_page).await
    }

    /// Each batch is limited by its key count and by the estimated size of its bodies.
    fn split_key_batches(&self, rows: Vec<Row>) -> impl Iterator<Item = Result<Vec<String>>> + Send {
        let max_count = MAX_BATCH_KEYS.min(self.sink.get_max_page_size());
        split_by_count(rows.into_iter().map(|row| Ok(row.key)), move || {
            (MAX_BATCH_BYTES / self.mean_body_bytes.load(Ordering::Relaxed)).clamp(1, max_count)
        })
    }
}
