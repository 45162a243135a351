//! Copies the `document.ignore` fields, which the source does not have, from the old index to the new one.

use std::collections::HashSet;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;

use super::index_diff::{find_copies, find_copies_by_id, list_differing_ids};
use super::session::Rebuild;
use crate::document::MAX_NESTING;
use crate::document::edit::merge_ignored_fields;
use crate::document::json::Parser;
use crate::document::paths::Rule;
use crate::engine::repair::bulk::{BulkStats, write_unverified};
use crate::engine::state::journal::AliasSwap;
use crate::error::{Error, Result};
use crate::index::admin::Checkpoint;
use crate::index::{IndexReader, IndexWriter};
use crate::model::records::{IndexCopy, Write, WriteCondition, WriteResult};
use crate::model::refusal::{Guard, GuardOverride, Refusal};
use crate::reconcile::compare::comparison::{Comparison, Versioning};
use crate::util::progress::Phase;

/// Adds the ignored fields of each document's old copy, and then writes through `writer`.
pub(super) struct IgnoredFieldWriter<'a> {
    pub writer: &'a dyn IndexWriter,
    pub old: Option<&'a dyn IndexReader>,
    /// Set after the swap. A copy in this index is then newer than the old copy, and keeps its own fields.
    pub new: Option<&'a dyn IndexReader>,
    pub comparison: &'a Comparison,
}

impl IgnoredFieldWriter<'_> {
    /// `None` if there is nothing to copy.
    fn get_old_index(&self) -> Option<&dyn IndexReader> {
        self.old.filter(|_| self.comparison.paths.has_rule_below(Rule::Ignored))
    }

    /// Also returns the ids whose ignored fields have no position in the new document.
    async fn copy_ignored_fields(
        &self,
        old: &dyn IndexReader,
        writes: &[Write],
    ) -> Result<(Vec<Write>, Vec<String>)> {
        let puts = writes.iter().filter(|write| write.body.is_some());
        let mut ids =
            Vec::from_iter(puts.map(|write| (write.id.as_str(), write.location.routing.as_deref())));
        if let Some(new) = self.new {
            let live_copies = find_copies(new, &ids).await?;
            ids.retain(|(id, _)| !live_copies.contains_key(*id));
        }
        let old_copies = find_copies(old, &ids).await?;
        let (mut new_parser, mut old_parser, mut lost_ids) = <(Parser, Parser, Vec<_>)>::default();
        let mut merge_body = |write: &Write| {
            let new = new_parser.parse(write.body.as_ref()?).ok()?;
            let old = old_parser.parse(&old_copies.get(&write.id)?.body).ok()?;
            if old.nesting() > MAX_NESTING {
                return None;
            }
            let body = merge_ignored_fields(new, Some(old), &self.comparison.paths).ok();
            lost_ids.extend(body.is_none().then(|| write.id.clone()));
            body.map(Bytes::from)
        };
        let mut writes = writes.to_vec();
        for write in &mut writes {
            write.body = merge_body(write).or(write.body.take());
        }
        Ok((writes, lost_ids))
    }

    /// Returns the writes that give the copies of `ids` in `new` the ignored fields of `old`, and the ids for
    /// which that is impossible.
    async fn plan_updates(
        &self,
        ids: Vec<String>,
        old: &dyn IndexReader,
        new: &dyn IndexReader,
        versioning: Versioning,
    ) -> Result<(Vec<Write>, Vec<String>)> {
        let copies = find_copies_by_id(new, &ids).await?;
        let plan_rewrite = |id: String| {
            let IndexCopy { location, revision, version, body, .. } = copies.get(&id)?;
            let condition = match versioning {
                Versioning::Internal => WriteCondition::Unchanged(*revision),
                Versioning::External => WriteCondition::ExternalGte(*version),
            };
            let (location, body) = (location.clone(), Some(body.clone()));
            Some(Write { id, location, through_alias: false, condition, body })
        };
        // Each of these would write a copy with its current content and version.
        let current = Vec::from_iter(ids.into_iter().filter_map(plan_rewrite));
        let (merged, lost_ids) =
            IgnoredFieldWriter { new: None, ..*self }.copy_ignored_fields(old, &current).await?;
        let changed = merged.into_iter().zip(current).filter(|(merged, current)| merged != current);
        Ok((changed.map(|(merged, _)| merged).collect(), lost_ids))
    }

    async fn write_updates(&self, writes: Vec<Write>, seed: u64) -> Result<()> {
        let mut stats = BulkStats::default();
        write_unverified(self.writer, writes, seed, &mut stats).await?;
        let Some(reason) = stats.first_rejection else { return Ok(()) };
        let cause = format!("cannot copy a field listed in document.ignore to the new index: {reason}");
        Err(Error::failed(cause)
            .with_advice("If the alias points to the new index, change its mapping to accept the field, and run \
             `trueup rebuild --finish`. Otherwise change the mapping that the rebuild uses, and run it again."))
    }
}

#[async_trait]
impl IndexWriter for IgnoredFieldWriter<'_> {
    async fn write_batch(&self, writes: &[Write]) -> Vec<WriteResult> {
        let Some(old) = self.get_old_index() else { return self.writer.write_batch(writes).await };
        match self.copy_ignored_fields(old, writes).await {
            Ok((writes, _)) => self.writer.write_batch(&writes).await,
            Err(error) => vec![WriteResult::Retryable(error.to_string()); writes.len()],
        }
    }
}

/// Copies the ignored fields that were written to the old index since the load. No change in the source
/// reveals those writes.
pub(super) async fn sync_ignored_fields(
    rebuild: &Rebuild<'_>,
    new: &dyn IndexReader,
    writer: &IgnoredFieldWriter<'_>,
) -> Result<()> {
    let Rebuild { context, write_context, .. } = *rebuild;
    let Some(old) = writer.get_old_index() else { return Ok(()) };
    let update_batch = async |ids: Vec<String>| {
        let (writes, lost_ids) = writer.plan_updates(ids, old, new, write_context.versioning).await?;
        writer.write_updates(writes, write_context.seed).await.map(|()| lost_ids)
    };
    let (mut lost_count, mut first_lost_id) = (0, None);
    let count_lost = |lost_ids: Vec<String>| {
        lost_count += lost_ids.len();
        first_lost_id = first_lost_id.take().or(lost_ids.into_iter().next());
        Ok(())
    };
    let update_all = async {
        // The default comparison has no path rules, so it compares every field.
        let ids = list_differing_ids(rebuild, Some(old), new, Arc::default()).await?;
        context.process_queue(Phase::Carry, ids, update_batch, count_lost).await
    };
    context.shutdown.run_until_shutdown(update_all).await?;
    if let Some(id) = first_lost_id.filter(|_| !rebuild.policy.limits.trust_job) {
        let cause = format!(
            "{lost_count} documents, such as `{id}`, would lose their document.ignore fields, because such a field is \
             inside an array element or a value that has changed in the source"
        );
        let advice = "Let the indexer rewrite these documents first.";
        rebuild.refuse(Refusal::new(Guard::Projection, cause, advice).with_override(GuardOverride::TrustJob));
    }
    Ok(())
}

/// After the swap, copies the ignored fields of the old index's documents that were written after `since`.
/// Returns the checkpoint from which a later call continues.
pub(super) async fn sync_late_ignored_fields(
    rebuild: &Rebuild<'_>,
    swap: &AliasSwap,
    since: &Checkpoint,
    new: &dyn IndexReader,
    writer: &IgnoredFieldWriter<'_>,
) -> Result<Checkpoint> {
    let Rebuild { context, write_context, admin, .. } = *rebuild;
    let Some(old) = writer.get_old_index() else { return Ok(Checkpoint::default()) };
    let update_batch = async |ids: Vec<String>| {
        let (mut writes, _) = writer.plan_updates(ids, old, new, write_context.versioning).await?;
        if writes.is_empty() {
            return Ok(());
        }
        // A write to the new index since the swap takes precedence. This check follows the read of the copies,
        // so a write that comes even later makes the conditional update fail.
        let ids = Vec::from_iter(writes.iter().map(|write| write.id.clone()));
        let conflicts = admin.list_written_ids(&swap.to, &swap.new_checkpoint, Some(&ids)).await?;
        let conflicts: HashSet<String> = conflicts.into_values().collect::<Result<_>>()?;
        rebuild.update_stats(|stats| stats.ignore_conflicts += conflicts.len() as u64);
        writes.retain(|write| !conflicts.contains(&write.id));
        rebuild.lease.journal.lease.ensure_held().await?;
        writer.write_updates(writes, write_context.seed).await
    };
    let update_all = async {
        let checkpoint = admin.get_checkpoint(&swap.from).await?;
        let ids = admin.list_written_ids(&swap.from, since, None).await?;
        context.process_queue(Phase::Carry, ids, update_batch, Ok).await.map(|()| checkpoint)
    };
    context.shutdown.run_until_shutdown(update_all).await
}
