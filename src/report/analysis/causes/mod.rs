//! Finds patterns in the findings, and names their usual causes. `docs/runbook.md` has the next steps.

use std::cmp::Reverse;

use indicatif::HumanCount;
use itertools::Itertools;
use strum::VariantArray;

use super::aggregate::{FindingAggregate, KindCounts, Window};
use crate::model::finding::{DriftKind, Outcome};
use crate::report::model::{Cause, Command, Pattern, Report};
use crate::report::units::{format_document_count, format_duration};
use crate::util::time::Timestamp;

/// The kinds in which the source changed and the index did not receive the change.
pub const LAGGING_KINDS: [DriftKind; 2] = [DriftKind::Missing, DriftKind::Stale];
/// Fewer findings than this can match a pattern by chance.
const MIN_PATTERN_COUNT: u64 = 10;
/// Changes that were lost over a longer time are not attributed to one outage.
const MAX_OUTAGE_MILLIS: i64 = 3 * 86_400_000;
const MAX_REASONS: usize = 3;
/// The server's error types for a document that does not fit the mapping.
const MAPPING_ERROR_TYPES: [&str; 4] = [
    "mapper_parsing_exception",
    "document_parsing_exception",
    "strict_dynamic_mapping_exception",
    "mapper_exception",
];

/// Returns the causes that block a repair first, and the others by descending number of findings.
pub fn find_causes(report: &Report, aggregate: &FindingAggregate) -> Vec<Cause> {
    let evidence = Evidence { report, aggregate };
    let mut causes = evidence.find_rejection_causes();
    // In a `sync`, a difference is the expected effect of the change that was signaled.
    if report.command == Command::Sync {
        return causes;
    }
    let outage = evidence.find_outage();
    causes.extend(evidence.find_field_cause(DriftKind::Mismatched));
    // After an outage the most frequently updated field differs most often, but it is not the cause.
    causes.extend(outage.or_else(|| evidence.find_field_cause(DriftKind::Stale)));
    // One routing maps to one shard, so it would match the shard pattern too.
    causes.extend(evidence.find_routing_cause().or_else(|| evidence.find_shard_cause()));
    let is_explained = |kind: &DriftKind| {
        causes
            .iter()
            .any(|cause| cause.kinds.contains(kind) && cause.findings * 2 >= report.get_kind_count(*kind))
    };
    let unexplained = DriftKind::VARIANTS.iter().filter(|kind| !is_explained(kind)).collect_vec();
    causes.extend(unexplained.into_iter().filter_map(|&kind| evidence.describe_kind(kind)));
    causes.sort_by_key(|cause| {
        Reverse((matches!(cause.pattern, Pattern::Mapping | Pattern::Reason), cause.findings))
    });
    causes
}

fn build_cause(
    pattern: Pattern,
    subject: Option<&str>,
    counts: KindCounts,
    kinds: &[DriftKind],
    [title, evidence, advice]: [&str; 3],
) -> Cause {
    Cause {
        pattern,
        findings: counts.sum_kinds(kinds),
        kinds: kinds.iter().copied().filter(|&kind| counts.sum_kinds(&[kind]) > 0).collect(),
        subject: subject.map(str::to_owned),
        title: title.to_owned(),
        evidence: evidence.to_owned(),
        advice: advice.to_owned(),
    }
}

/// Calls `find` with all kinds together, and then with each kind alone.
fn find_in_any_kind(find: impl Fn(&[DriftKind]) -> Option<Cause>) -> Option<Cause> {
    find(DriftKind::VARIANTS)
        .or_else(|| DriftKind::VARIANTS.chunks(1).filter_map(find).max_by_key(|cause| cause.findings))
}

struct Evidence<'a> {
    report: &'a Report,
    aggregate: &'a FindingAggregate,
}

impl Evidence<'_> {
    /// Returns a text such as "812 of 840 missing or stale documents", or `None` if `counts` has fewer than
    /// [`MIN_PATTERN_COUNT`] findings of `kinds`, or less than `min_percent` of them.
    fn describe_majority(&self, counts: KindCounts, kinds: &[DriftKind], min_percent: u64) -> Option<String> {
        let count = counts.sum_kinds(kinds);
        let total: u64 = kinds.iter().map(|&kind| self.report.get_kind_count(kind)).sum();
        let present = kinds.iter().filter(|&&kind| self.report.get_kind_count(kind) > 0).collect_vec();
        let adjective = if present.len() > 2 { "drifted".to_owned() } else { present.iter().join(" or ") };
        let quantity = if count == total { "All".to_owned() } else { format!("{} of", HumanCount(count)) };
        (count >= MIN_PATTERN_COUNT && count * 100 >= total * min_percent)
            .then(|| format!("{quantity} {} {adjective} documents", HumanCount(total)))
    }

    fn find_outage(&self) -> Option<Cause> {
        let burst @ Window { first, last, counts } = self.aggregate.timeline.find_burst(&LAGGING_KINDS)?;
        let majority = self.describe_majority(counts, &LAGGING_KINDS, 50)?;
        if burst.get_duration_millis() > MAX_OUTAGE_MILLIS {
            return None;
        }
        let window = format!("{first}..{last}");
        let format_minute = |time: Timestamp| time.format("%b %-d, %H:%M").unwrap_or_default();
        let start = format_minute(first);
        if !burst.has_ended_by(self.report.started_at?) {
            let title = format!("Changes have been lost or delayed since {start} UTC");
            let evidence = format!("{majority} changed between that time and this run.");
            let advice = "Check whether the indexer has stopped or is lagging. If the last repair ran at that time, the \
                          indexer may instead be dropping a few changes continuously. If this lag is normal, increase \
                          `compare.settle`.";
            return Some(build_cause(
                Pattern::Backlog,
                Some(&window),
                counts,
                &LAGGING_KINDS,
                [&title, &evidence, advice],
            ));
        }
        let title = if start == format_minute(last) {
            format!("Changes may have been lost at {start} UTC")
        } else if first.format("%F") == last.format("%F") {
            format!(
                "Changes may have been lost from {start} to {} UTC",
                last.format("%H:%M").unwrap_or_default()
            )
        } else {
            format!("Changes may have been lost from {start} to {} UTC", format_minute(last))
        };
        let duration = format_duration(last.duration_since(first).as_secs_f64().ceil().max(1.0));
        let evidence = format!("{majority} changed within {duration}.");
        let advice = self.append_repair_effect(
            "Check for an outage, a deployment or a bulk update at that time.",
            Some("A repair writes the lost changes."),
        );
        Some(build_cause(
            Pattern::Outage,
            Some(&window),
            counts,
            &LAGGING_KINDS,
            [&title, &evidence, &advice],
        ))
    }

    fn find_field_cause(&self, kind: DriftKind) -> Option<Cause> {
        let mut ranked = self.aggregate.fields.rank_keys(&[kind]);
        ranked.retain(|(field, _)| {
            kind != DriftKind::Stale || !self.report.stamp_fields.iter().any(|stamp| stamp == field)
        });
        let (field, counts) = *ranked.first()?;
        let (min_percent, title, advice) = match kind {
            DriftKind::Stale => (
                90,
                format!("Changes to `{field}` do not reach the index"),
                "Check that the indexer writes the document when only this field changes.",
            ),
            _ => (
                60,
                format!("`{field}` differs without a stamp change"),
                "Check for a script or a migration that changed the field on one side. If the index owns the field, add \
                 it to `document.ignore`. If the indexer computes it, compute it in `document.transform` too.",
            ),
        };
        // If more than two fields differ about equally often, no single field is the cause.
        let peer_count = ranked
            .iter()
            .filter(|(_, other)| other.sum_kinds(&[kind]) * 10 >= counts.sum_kinds(&[kind]) * 9)
            .count();
        let majority = self.describe_majority(counts, &[kind], min_percent).filter(|_| peer_count <= 2)?;
        let evidence = format!("{majority} differ in this field.");
        Some(build_cause(Pattern::Field, Some(field), counts, &[kind], [&title, &evidence, advice]))
    }

    fn find_routing_cause(&self) -> Option<Cause> {
        find_in_any_kind(|kinds| {
            let (routing, counts) = *self.aggregate.routings.rank_keys(kinds).first()?;
            let majority =
                self.describe_majority(counts, kinds, 60).filter(|_| self.report.alias_routing.is_none())?;
            let title = format!("Drift is concentrated in the routing `{routing}`");
            let evidence = format!("{majority} have this routing.");
            let advice = "Check that tenant or key for a stuck queue partition, an import or a migration.";
            Some(build_cause(Pattern::Routing, Some(routing), counts, kinds, [&title, &evidence, advice]))
        })
    }

    fn find_shard_cause(&self) -> Option<Cause> {
        let locations = self.aggregate.rank_locations(&self.report.indices);
        find_in_any_kind(|kinds| {
            let ((index, shard), counts) =
                *locations.iter().max_by_key(|(_, counts)| counts.sum_kinds(kinds))?;
            let shard = shard.filter(|_| self.report.shards > self.report.indices.len() as u64)?;
            // With two shards, ten findings fall on the same one by chance too often.
            let is_significant = counts.sum_kinds(kinds) >= 2 * MIN_PATTERN_COUNT;
            let majority = self.describe_majority(counts, kinds, 90).filter(|_| is_significant)?;
            let subject = format!("shard {shard}");
            let title = format!("Drift is concentrated on {subject} of `{index}`");
            let evidence = format!("{majority} belong to this shard.");
            let advice = "Check the cluster's log for a lost primary, a restore, or rejected writes on that shard's node.";
            Some(build_cause(Pattern::Shard, Some(&subject), counts, kinds, [&title, &evidence, advice]))
        })
    }

    /// Returns the most frequent reasons why writes failed or were refused. It omits a guard's refusal and the kinds
    /// `ahead` and `unreadable`, which the report explains separately.
    fn find_rejection_causes(&self) -> Vec<Cause> {
        const RETRY_ADVICE: &str = "Fix this cause, then run the repair again.";
        let mut kinds = DriftKind::VARIANTS.to_vec();
        kinds.retain(|kind| !matches!(kind, DriftKind::Ahead | DriftKind::Unreadable));
        // A guard stores its cause as the detail of each finding that it refuses. The aggregate may truncate that.
        let is_guard_cause = |detail: &str| {
            self.report.refusals.iter().any(|refusal| refusal.cause.contains(detail.trim_end_matches('…')))
        };
        let mut causes = Vec::new();
        for outcome in [Outcome::Failed, Outcome::Refused, Outcome::Found] {
            let details = self.aggregate.rejections.get(&outcome).into_iter();
            let ranked = details.flat_map(|details| details.rank_keys(&kinds));
            for (detail, counts) in ranked.filter(|(detail, _)| !is_guard_cause(detail)).take(MAX_REASONS) {
                let documents = format_document_count(counts.sum_kinds(&kinds));
                let (pattern, title, advice) = match outcome {
                    Outcome::Found => (
                        Pattern::Mapping,
                        format!("The index rejected the connector's write of {documents}"),
                        "Read the entry with the document's id in the rejection log, and fix the data or the mapping. \
                         The index would reject a repair too.",
                    ),
                    Outcome::Failed
                        if MAPPING_ERROR_TYPES.iter().any(|error_type| detail.contains(error_type)) =>
                    {
                        (
                            Pattern::Mapping,
                            format!("The mapping rejects {documents}"),
                            "It rejects the indexer's writes too. Fix the data, the transform or the mapping, then run the \
                         repair again.",
                        )
                    }
                    Outcome::Failed => {
                        (Pattern::Reason, format!("The repair of {documents} failed"), RETRY_ADVICE)
                    }
                    _ => (Pattern::Reason, format!("The repair of {documents} was refused"), RETRY_ADVICE),
                };
                let evidence = format!("`{}`", detail.replace('`', ""));
                causes.push(build_cause(pattern, Some(detail), counts, &kinds, [&title, &evidence, advice]));
            }
        }
        causes
    }

    /// `repair_effect` says what a repair would do, so it is omitted if this run repaired documents.
    fn append_repair_effect(&self, advice: &str, repair_effect: Option<&str>) -> String {
        match repair_effect.filter(|_| self.report.get_outcome_count(Outcome::Repaired) == 0) {
            Some(effect) => format!("{advice} {effect}"),
            None => advice.to_owned(),
        }
    }

    /// Returns the usual cause of `kind`, if there is a finding of that kind.
    fn describe_kind(&self, kind: DriftKind) -> Option<Cause> {
        let (title, advice, repair_effect) = match kind {
            DriftKind::Unreadable => (
                "Some source documents cannot be read",
                "Each finding gives the reason. Fix the documents or `document.transform`. A repair does not write them.",
                None,
            ),
            DriftKind::Orphaned if self.report.deletes_orphans || self.report.command == Command::Rebuild => {
                (
                    "Deletes did not reach the index",
                    "Check that the indexer receives deletes, including bulk and cascading deletes.",
                    Some("A repair deletes these orphans."),
                )
            }
            DriftKind::Orphaned => (
                "Deletes did not reach the index",
                "A repair deletes orphans only with `repair.orphans = \"delete\"`. If they are intended, set it to \
                 `\"ignore\"`.",
                None,
            ),
            DriftKind::Missing => (
                "Some documents never reached the index",
                "Search for these ids in the indexer's log and its dead-letter queue.",
                Some("A repair indexes them."),
            ),
            DriftKind::Misplaced => (
                "Documents moved, and their old copies were not deleted",
                "The indexer must delete the old copy when the routing or the target index changes.",
                Some("A repair moves them."),
            ),
            DriftKind::Ahead => (
                "Indexed versions are higher than the source versions",
                "The source was restored from a backup, or a client wrote to the index without a version. The index now \
                 rejects the indexer's writes to these documents. Only `trueup rebuild` fixes that.",
                None,
            ),
            DriftKind::Stale => (
                "Some updates did not reach the index",
                "Check for dropped or reordered events, and for bulk item errors that the indexer ignores.",
                Some("A repair rewrites these documents."),
            ),
            DriftKind::Mismatched => (
                "Content differs without a stamp change",
                "Either one side was modified directly, or the job builds documents differently from the indexer. Run \
                 `trueup explain` on one id to see the difference.",
                None,
            ),
        };
        let count = Some(self.report.get_kind_count(kind)).filter(|&count| count > 0)?;
        let evidence =
            format!("{} {} {kind}.", format_document_count(count), if count == 1 { "is" } else { "are" });
        let advice = self.append_repair_effect(advice, repair_effect);
        Some(build_cause(
            Pattern::Kind,
            None,
            KindCounts::new(kind, count),
            &[kind],
            [title, &evidence, &advice],
        ))
    }
}

#[cfg(test)]
mod tests;
