//! Depth `full` with a ledger: reads only the bodies that changed on either side since they were last
//! verified to be equal.

use std::collections::BTreeSet;
use std::fs::File;
use std::sync::Arc;

use futures::stream::{self, StreamExt, TryStreamExt};
use parking_lot::Mutex;

use super::by_id::find_candidates_with_observer;
use super::classifier::{JoinEvidence, JoinResult, JoinStats};
use super::join::{is_scan_cheaper, join_scans, scan_all_bodies, scan_both_sides};
use crate::engine::context::RunContext;
use crate::engine::stats::{Counts, ScanStats};
use crate::error::Result;
use crate::reconcile::compare::candidate::LookupRequest;
use crate::reconcile::compare::documents::ExpectedState;
use crate::reconcile::compare::lookup_result::{LookupResult, Verdict};
use crate::reconcile::ledger::file::{CHECKSUM_MISMATCH, LedgerReader, LedgerWriter, PageBuffer};
use crate::reconcile::ledger::{LedgerIdentity, LedgerRecord};
use crate::scan_sink::{ScanCollector, ScanOptions, ScanPage};
use crate::util::progress::{Gauge, Phase};
use crate::util::thread_pool::get_core_count;

/// The ledger that an earlier run stored, and the one that this run writes.
pub struct Ledger {
    identity: LedgerIdentity,
    /// The error says why no stored ledger can be used.
    previous: Result<Arc<LedgerReader>, &'static str>,
    updated: Mutex<Option<File>>,
}

impl Ledger {
    pub fn new(identity: LedgerIdentity, stored: Option<File>) -> Self {
        let previous =
            stored.ok_or("no ledger was stored yet").and_then(|file| LedgerReader::open(file, &identity));
        Self { identity, previous: previous.map(Arc::new), updated: Mutex::default() }
    }

    /// Makes the scan ignore the stored ledger, and report `reason`.
    pub fn discard_previous(self, reason: &'static str) -> Self {
        Self { previous: self.previous.and(Err(reason)), ..self }
    }

    /// `None` unless a scan at depth `full` completed.
    pub fn into_updated_file(self) -> Option<File> {
        self.updated.into_inner()
    }
}

pub(super) async fn scan_with_ledger(
    context: &RunContext<'_>,
    ledger: &Ledger,
    stats: &mut ScanStats,
) -> Result<JoinResult> {
    let mut writer = Arc::new(LedgerWriter::new(ledger.identity)?);
    let incremental_result = match &ledger.previous {
        Ok(previous) => scan_incrementally(context, previous, &writer, &mut stats.counts).await?,
        Err(reason) => Err(*reason),
    };
    let result = match incremental_result {
        Ok(result) => result,
        Err(reason) => {
            stats.ledger_unused = Some(reason);
            writer = Arc::new(LedgerWriter::new(ledger.identity)?);
            scan_all_bodies(context, Some(writer.clone()), &mut stats.counts).await?
        }
    };
    *ledger.updated.lock() = Some(writer.finish()?);
    Ok(result)
}

/// The inner error says why the caller must scan every body instead.
async fn scan_incrementally(
    context: &RunContext<'_>,
    previous: &Arc<LedgerReader>,
    writer: &Arc<LedgerWriter>,
    counts: &mut Counts,
) -> Result<Result<JoinResult, &'static str>> {
    context.start_phase(Phase::Scan, 0);
    let skipped_shards = find_unchanged_shards(context, previous).await?;
    let options = ScanOptions { include_revisions: true, skipped_shards, ..ScanOptions::default() };
    let collector = context.create_collector(options);
    let (is_intact, ()) =
        futures::try_join!(load_ledger_records(previous, &collector), scan_both_sides(context, &collector))?;
    if !is_intact {
        return Ok(Err(CHECKSUM_MISMATCH));
    }
    let mut result =
        join_scans(context, collector, JoinEvidence::Ledger, Some(writer.clone()), counts).await?;
    if is_scan_cheaper(context, result.changed.len(), result.stats.totals.source) {
        return Ok(Err("so many documents had changed that a full scan was faster"));
    }
    if !verify_ledger_sample(context, &mut result).await? {
        return Ok(Err("a sampled document contradicted the ledger"));
    }
    compare_changed(context, writer, &mut result).await?;
    Ok(Ok(result))
}

/// The shards that have had no write since the ledger was stored. Its records replace their scan.
async fn find_unchanged_shards(context: &RunContext<'_>, previous: &LedgerReader) -> Result<BTreeSet<u32>> {
    if context.settings.partition.is_some() {
        return Ok(BTreeSet::new());
    }
    let summaries = (0..).zip(context.reader.index.get_shard_summaries().await?);
    let unchanged = summaries.filter(|(shard, summary)| *summary == Some(previous.get_shard_summary(*shard)));
    Ok(unchanged.map(|(shard, _)| shard).collect())
}

/// Hashes a sample of the documents that the ledger records as equal. Returns false if any record is wrong,
/// which invalidates the whole ledger.
async fn verify_ledger_sample(context: &RunContext<'_>, result: &mut JoinResult) -> Result<bool> {
    let sample = result.sample.take().map(|sample| sample.into_requests()).transpose()?.unwrap_or_default();
    let mut is_contradicted = false;
    let observe = |request: &LookupRequest, lookup: &LookupResult, verdict| {
        is_contradicted |= matches!(verdict, Verdict::Drift(_))
            && request.revision_pair.is_some_and(|pair| pair.matches_lookup(lookup));
        Ok(())
    };
    let stats =
        find_candidates_with_observer(context, Phase::Sample, sample, &mut result.candidates, observe)
            .await?;
    let counts = &mut result.stats.counts;
    counts.hashed += stats.counts.hashed;
    counts.verified_by_ledger = counts.verified_by_ledger.saturating_sub(stats.counts.hashed);
    Ok(!is_contradicted)
}

/// Compares the content of `result.changed`, and records each id with the revisions that the scans saw.
async fn compare_changed(
    context: &RunContext<'_>,
    writer: &LedgerWriter,
    result: &mut JoinResult,
) -> Result<()> {
    let JoinResult { stats: JoinStats { totals, counts, .. }, changed, candidates, .. } = result;
    let mut page_buffer = PageBuffer::default();
    let record = |request: &LookupRequest, lookup: &LookupResult, verdict| {
        let Some(pair) = request.revision_pair else { return Ok(()) };
        let agrees = matches!(verdict, Verdict::Agrees | Verdict::OnlyStampsDiffer);
        if matches!(lookup.expected, ExpectedState::Dropped) {
            totals.source -= 1;
            counts.excluded += u64::from(agrees);
        }
        let verified_token = (agrees && pair.matches_lookup(lookup)).then_some(pair.token);
        if pair.copy.is_none() && verified_token.is_none() {
            return Ok(());
        }
        writer
            .add_record(&mut page_buffer, &LedgerRecord { id: &request.id, copy: pair.copy, verified_token })
    };
    let stats =
        find_candidates_with_observer(context, Phase::Lookup, std::mem::take(changed), candidates, record)
            .await?;
    counts.hashed += stats.counts.hashed;
    counts.unchanged += stats.counts.unchanged;
    writer.flush(page_buffer)
}

/// Adds the ledger's records to the join. Returns false if a page is corrupt.
async fn load_ledger_records(previous: &Arc<LedgerReader>, collector: &ScanCollector) -> Result<bool> {
    let gauge = Gauge::default();
    let scan_stream = collector.create_sink(&gauge).start_stream();
    let pages = stream::iter(previous.pages()).map(|&page| {
        let previous = previous.clone();
        scan_stream.process_page(page.length, move |scan_page: &mut ScanPage| {
            previous.read_records(page, |record| scan_page.add_ledger_record(record))
        })
    });
    let is_intact = pages.buffer_unordered(get_core_count()).try_all(async |is_intact| is_intact).await?;
    scan_stream.finish();
    Ok(is_intact)
}
