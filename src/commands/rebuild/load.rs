//! Streams the source into the new index. The load need not be exact, because a comparison follows.

use std::future::ready;
use std::sync::Arc;

use futures::stream::{self, StreamExt};
use parking_lot::Mutex;

use super::session::Rebuild;
use crate::engine::lookup::{MAX_CONCURRENT_BATCHES, count_body_bytes};
use crate::engine::repair::bulk::{BulkStats, write_unverified};
use crate::error::{Error, Result};
use crate::index::{IndexReader, IndexWriter};
use crate::model::records::{AliasTopology, SourceDocument, Write};
use crate::model::refusal::{Guard, Refusal};
use crate::reconcile::compare::comparison::Buffers;
use crate::reconcile::compare::lookup_result::LookupResult;
use crate::reconcile::guard::{WriteLimits, exceeds_max_share};
use crate::reconcile::plan::{Planner, RepairStep};
use crate::scan_sink::ScanCollector;
use crate::util::progress::Phase;
use crate::util::thread_pool::offload;

/// Rejections do not stop the load before this many documents have been sent.
const MIN_LOAD_SAMPLE_COUNT: u64 = 10_000;

pub(super) async fn load_index(
    rebuild: &Rebuild<'_>,
    index: &dyn IndexReader,
    writer: &dyn IndexWriter,
) -> Result<()> {
    let (context, limits) = (rebuild.context, rebuild.policy.limits);
    let (reader, shutdown) = (&context.reader, &context.shutdown);
    context.start_phase(Phase::Load, 0);
    let (sender, mut pages) = tokio::sync::mpsc::channel(MAX_CONCURRENT_BATCHES);
    // Only a fetch by id returns the metadata that an envelope needs.
    let envelope = reader.comparison.projection.envelope.as_ref();
    let fetches_by_id = envelope.is_some_and(|envelope| envelope.metadata_field.is_some());
    let scan = async {
        let collector = ScanCollector::forwarding_to(reader.comparison.clone(), !fetches_by_id, sender);
        reader.source.scan(collector.create_sink(&context.progress.source)).await
    };
    let topology = Arc::new(index.topology().clone());
    let (total_stats, first_error) = (Mutex::new(BulkStats::default()), Mutex::new(None::<Error>));
    let should_continue = |_: &Vec<SourceDocument>| {
        ready(first_error.lock().is_none() && !exceeds_rejection_limit(&total_stats.lock(), limits))
    };
    // No request is dropped in flight: one that arrived after the index was deleted would create it again.
    let write_page = async |documents: Vec<SourceDocument>| {
        let mut stats = BulkStats::default();
        let mut write_documents = async |documents| {
            let writes = plan_writes(rebuild, documents, topology.clone()).await?;
            write_unverified(writer, writes, rebuild.write_context.seed, &mut stats).await
        };
        let write_all = async {
            if !fetches_by_id {
                return write_documents(documents).await;
            }
            for ids in reader.split_into_batches(documents.iter().map(|document| Ok(document.id.as_str()))) {
                shutdown.check()?;
                write_documents(reader.source.fetch_documents(&ids?).await?).await?;
            }
            Ok(())
        };
        if let Err(error) = shutdown.run_with_grace_period(write_all).await {
            first_error.lock().get_or_insert(error);
        }
        total_stats.lock().merge(stats);
    };
    let pages = stream::poll_fn(move |task_context| pages.poll_recv(task_context));
    let write_pages =
        pages.take_while(should_continue).for_each_concurrent(MAX_CONCURRENT_BATCHES, &write_page);
    let (scan_result, ()) = futures::join!(shutdown.run_until_shutdown(scan), write_pages);

    let total_stats = total_stats.into_inner();
    rebuild.update_stats(|stats| stats.loaded = total_stats.accepted_count);
    if exceeds_rejection_limit(&total_stats, limits) {
        let BulkStats { accepted_count, rejected_count, first_rejection } = total_stats;
        let (sent_count, reason) = (accepted_count + rejected_count, first_rejection.unwrap_or_default());
        let cause = format!(
            "the new index rejected {rejected_count} of the first {sent_count} documents, the first with {reason}"
        );
        let advice = "Correct the mapping, then run the rebuild again.";
        rebuild.refuse(Refusal::new(Guard::Projection, cause, advice));
        return Ok(());
    }
    first_error.into_inner().map_or(scan_result, Err)
}

fn exceeds_rejection_limit(stats: &BulkStats, limits: WriteLimits) -> bool {
    let sent_count = stats.accepted_count + stats.rejected_count;
    sent_count >= MIN_LOAD_SAMPLE_COUNT
        && exceeds_max_share(stats.rejected_count, limits.max_share, sent_count)
        && limits.allow_deletes < Some(stats.rejected_count)
}

/// Returns the writes that a repair would make if each document were missing.
async fn plan_writes(
    rebuild: &Rebuild<'_>,
    documents: Vec<SourceDocument>,
    topology: Arc<AliasTopology>,
) -> Result<Vec<Write>> {
    let (comparison, versioning) =
        (rebuild.context.reader.comparison.clone(), rebuild.write_context.versioning);
    offload(count_body_bytes(&documents), move || {
        let planner = Planner { comparison: &comparison, topology: &topology, versioning };
        let mut buffers = Buffers::default();
        let plan_write = |document: SourceDocument| {
            let lookup = LookupResult {
                id: document.id.clone(),
                expected: comparison.build_expected_state(std::slice::from_ref(&document), &mut buffers),
                source: Some(document),
                all_copies: Vec::new(),
                open_transactions: Default::default(),
            };
            let RepairStep::Write(write) = planner.plan_next_step(&lookup, None) else { return None };
            Some(write)
        };
        Ok(documents.into_iter().filter_map(plan_write).collect())
    })
    .await
}
