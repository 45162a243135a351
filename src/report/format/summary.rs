//! The text summary of a report, which the terminal, the webhook and the HTML pages share.

use std::fmt::Display;

use indicatif::HumanCount;
use itertools::Itertools;

use crate::model::depth::Depth;
use crate::model::finding::{DriftKind, Outcome};
use crate::reconcile::compare::lookup_result::AHEAD_DETAIL;
use crate::report::analysis::history::StoredRun;
use crate::report::model::{Pattern, Report, Status};
use crate::report::refusal::{RefusalRecord, format_flag};
use crate::report::stats::{RebuildStats, SyncStats};
use crate::report::units::{format_count, format_document_count, format_duration};
use crate::util::text::format_name_list;

const MAX_CAUSES: usize = 3;
const KEPT_ORPHANS_ADVICE: &str = "A repair deletes orphans only with repair.orphans = \"delete\". \
                                   If they are intended, set it to \"ignore\".";

/// A label of at most 10 characters, and its text.
pub type Line = (&'static str, String);

/// Returns the headline, such as `drift in 3 documents`.
pub fn describe_verdict(report: &Report) -> String {
    let headline = describe_status(report);
    match report.inconclusive {
        count @ 1.. if report.status != Status::Incomplete => {
            format!("{headline}, with {} inconclusive", format_count(count, "id"))
        }
        _ => headline,
    }
}

/// Returns the headline of `run`, with a prefix if the run was partial.
pub fn describe_stored_run(run: &StoredRun) -> String {
    let verdict = describe_verdict(&run.report);
    match run.report.listed {
        _ if !run.partial => verdict,
        Some(listed) => format!("partial ({}): {verdict}", format_count(listed, "listed id")),
        None => format!("partial: {verdict}"),
    }
}

fn describe_status(report: &Report) -> String {
    let repaired = report.get_outcome_count(Outcome::Repaired);
    let open = report.count_findings().saturating_sub(repaired);
    let estimate = report.estimated_remaining.unwrap_or(0);
    let after_repair = match repaired {
        0 => String::new(),
        _ => format!(", after repairing {}", HumanCount(repaired)),
    };
    match report.status {
        Status::InSync => match report.listed {
            Some(0) if report.signals.is_none_or(|signals| signals.read == 0) => {
                "no id was given, so nothing was compared".to_owned()
            }
            Some(1) if report.absent == 1 => "neither side has the listed id".to_owned(),
            Some(listed @ 2..) if report.absent == listed => {
                format!("neither side has any of the {} listed ids", HumanCount(listed))
            }
            Some(listed) if report.absent > 0 => format!(
                "in sync, but neither side has {} of the {} listed ids",
                HumanCount(report.absent),
                HumanCount(listed)
            ),
            _ => "in sync".to_owned(),
        },
        Status::Repaired => format!("repaired {}", format_document_count(repaired)),
        Status::Incomplete => "incomplete, so there is no verdict".to_owned(),
        Status::Drift if report.is_refused_without_comparison() => {
            "refused by a guard, so there is no verdict on the alias".to_owned()
        }
        Status::Drift if report.counts_differ => {
            format!("drift: the document counts differ by {}", HumanCount(report.get_count_difference()))
        }
        Status::Drift if estimate > 0 && open == 0 => format!(
            "drift: repaired {}, with an estimated {} more outside the sample",
            format_document_count(repaired),
            HumanCount(estimate)
        ),
        Status::Drift if estimate > 0 => format!(
            "drift in about {}{after_repair}: {} found, and an estimated {} outside the sample",
            format_document_count(open.saturating_add(estimate)),
            HumanCount(open),
            HumanCount(estimate)
        ),
        Status::Drift if open == 0 && !report.refusals.is_empty() => {
            format!("refused by a guard{after_repair}")
        }
        Status::Drift => format!("drift in {}{after_repair}", format_document_count(open)),
    }
}

/// Returns the command, depth and duration, such as `audit at depth full, 3.1 s`.
pub fn describe_run(report: &Report) -> String {
    let partitions = report.parts.filter(|&count| count > 1).map(|count| format!(" in {count} partitions"));
    let (partitions, duration) = (partitions.unwrap_or_default(), format_duration(report.seconds));
    // A listed id is compared in full at any depth.
    let scope = report.listed.map_or(format!("at depth {}", report.depth), |_| "of listed ids".to_owned());
    format!("{} {scope}{partitions}, {duration}", report.command)
}

/// Says what the run compared, and what drift it could have missed.
pub fn describe_coverage(report: &Report) -> String {
    let compared = describe_compared(report);
    match report.partition {
        Some(partition) => format!("Only partition {partition} was read. {compared}"),
        None => compared,
    }
}

fn describe_compared(report: &Report) -> String {
    let hashed = format_document_count(report.hashed);
    match (report.listed, report.depth, report.sample.zip(report.estimated_remaining_bounds)) {
        _ if report.status == Status::Incomplete => {
            "The run ended early, so it may not have compared every document.".to_owned()
        }
        _ if report.is_refused_without_comparison() => {
            "The alias was not compared with the source.".to_owned()
        }
        (Some(listed), ..) => {
            let total =
                report.index_total.map(|total| format!(" The index holds {}.", format_document_count(total)));
            format!("Compared only the {}.{}", format_count(listed, "listed id"), total.unwrap_or_default())
        }
        (_, Depth::Counts, _) => {
            "Compared only the document counts, in which a missing document and an orphan cancel out."
                .to_owned()
        }
        _ if (report.source_count, report.index_count) == (Some(0), Some(0)) => {
            "The source and the index are both empty.".to_owned()
        }
        (_, Depth::Stamps, _) => {
            "Compared every id and stamp. Content that changed without a stamp change is not detected."
                .to_owned()
        }
        (_, _, Some((sample, bounds))) if sample.sampled < sample.population && report.trusted == 0 => {
            let [low, high] = [bounds.low, bounds.high].map(HumanCount);
            let estimate = match report.estimated_remaining {
                Some(likely @ 1..) => format!("about {} more differ ({low} to {high},", HumanCount(likely)),
                _ => format!("up to {high} could differ undetected (at"),
            };
            format!(
                "Compared every id and stamp, and the content of {hashed}. \
                 Outside that sample, {estimate} 95% confidence)."
            )
        }
        _ if report.trusted > 0 => format!(
            "Compared every id, and the content of {hashed}. \
             Skipped {} more that the ledger shows unchanged since they last matched.",
            HumanCount(report.trusted)
        ),
        _ => format!("Compared every id, and the content of all {hashed} that both sides have."),
    }
}

/// Returns the cause, followed by the flag that overrides the guard if there is one.
pub fn describe_refusal(refusal: &RefusalRecord) -> String {
    match &refusal.guard_override {
        Some(guard_override) => format!(
            "{}. If these writes are intended, `{}` overrides this guard.",
            refusal.cause.trim_end_matches('.'),
            format_flag(guard_override)
        ),
        None => refusal.cause.clone(),
    }
}

/// Returns every line that the terminal shows below the headline.
pub fn list_lines(report: &Report) -> Vec<Line> {
    let totals = report.source_count.zip(report.index_count).map(|(source, index)| {
        let scope = if report.listed.is_some() { " (listed ids only)" } else { "" };
        format!("{} in the source, {} in the index{scope}", HumanCount(source), HumanCount(index))
    });
    let lag = report.lag.map(|lag| {
        format!(
            "median {}, maximum {}",
            format_duration(lag.median_seconds),
            format_duration(lag.max_seconds)
        )
    });
    // There is no next command for these orphans, and the headline does not say why.
    let has_kept_orphans = report.status == Status::Drift
        && report.get_kind_count(DriftKind::Orphaned) > 0
        && report.get_outcome_count(Outcome::Found) > 0
        && !report.deletes_orphans
        && report.refusals.is_empty()
        && report.next_command.is_none();
    let causes = report.causes.iter().filter(|cause| cause.pattern != Pattern::Kind).take(MAX_CAUSES);
    let mut lines = collect_lines([
        ("error", report.error.clone()),
        ("source", describe_source(report)),
        ("documents", totals),
        ("covered", (report.status != Status::Incomplete).then(|| describe_coverage(report))),
    ]);
    lines.extend(list_caveats(report));
    lines.extend(list_count_lines(report));
    lines.extend(collect_lines([
        ("lag", lag),
        ("ahead", (report.get_kind_count(DriftKind::Ahead) > 0).then(|| AHEAD_DETAIL.to_owned())),
        ("orphans", has_kept_orphans.then(|| KEPT_ORPHANS_ADVICE.to_owned())),
    ]));
    lines.extend(list_stats_lines(report));
    lines
        .extend(causes.map(|cause| {
            ("cause", format!("{} ({})", cause.title, format_count(cause.findings, "finding")))
        }));
    lines.extend(report.refusals.iter().map(|refusal| ("refused", describe_refusal(refusal))));
    lines.extend(report.next_command.clone().map(|command| ("next", command)));
    lines
}

pub(super) fn describe_source(report: &Report) -> Option<String> {
    match (&report.source_database, &report.source_host) {
        (Some(database), Some(host)) => Some(format!("{database} on {host}")),
        (database, host) => database.clone().or(host.clone()),
    }
}

/// Returns the lines that qualify the verdict: what was not compared, and which guards were overridden.
pub(super) fn list_caveats(report: &Report) -> Vec<Line> {
    let join = |names: &[String], separator| (!names.is_empty()).then(|| names.join(separator));
    let excluded = join(&report.excluded_fields, ", ").map(|fields| {
        format!("{} not compared: {fields}", format_count(report.excluded_fields.len() as u64, "field"))
    });
    let diverged = join(&report.diverged_shards, ", ").map(|shards| {
        format!("A replica differs from its primary, and only the primary was compared: {shards}")
    });
    let inconclusive = describe_nonzero(
        report.inconclusive,
        "id",
        "inconclusive: the two sides differed, and both had changed again at every recheck. Not counted as drift.",
    );
    let previous = report.open_findings_error.as_ref();
    let previous = previous
        .map(|error| format!("The open findings of earlier runs may not have been rechecked: {error}"));
    let limitations = report.source_limitations.iter().map(|text| ("limitation", Some(text.clone())));
    collect_lines([("excluded", excluded)].into_iter().chain(limitations).chain([
        ("replicas", diverged),
        ("recheck", inconclusive),
        ("previous", previous),
        ("overrides", join(&report.overrides, " ")),
    ]))
}

/// Returns the lines that count findings, outcomes and differences that are not drift.
pub(super) fn list_count_lines(report: &Report) -> Vec<Line> {
    let outcomes = report.outcomes.iter().map(|(&outcome, &count)| (describe_outcome(outcome), count));
    let has_outcomes = report.get_outcome_count(Outcome::Found) < report.count_findings();
    let not_drift = [
        (report.settled, "document", "differed in the scan and matched at the recheck"),
        (report.unchanged, "document", "had different stamps and the same content"),
        (report.newer, "indexed document", "changed after the export was taken"),
        (
            report.excluded,
            "source document",
            "skipped (excluded by document.transform, or not a JSON object)",
        ),
        (report.ignored_orphans, "orphan", "ignored because repair.orphans = \"ignore\""),
        (report.absent, "listed id", "found in neither the source nor the index"),
    ];
    let mut lines = vec![
        ("rechecked", describe_nonzero(report.rechecked, "open finding", "of earlier runs")),
        ("drift", format_counts(report.drift.iter().map(|(kind, &count)| (kind, count)))),
        ("outcomes", format_counts(outcomes).filter(|_| has_outcomes)),
        (
            "deleted",
            describe_nonzero(report.deleted, "id", "of which this run deleted a copy from the index"),
        ),
    ];
    lines.extend(not_drift.map(|(count, noun, text)| ("not drift", describe_nonzero(count, noun, text))));
    lines.extend([
        ("journal", describe_nonzero(report.replayed, "id", "replayed from an earlier run")),
        ("ledger", report.ledger_unused.as_ref().map(|reason| format!("no reads were skipped: {reason}"))),
    ]);
    collect_lines(lines)
}

/// Returns the lines about `sync` input, Redis invalidation and `rebuild`.
pub(super) fn list_stats_lines(report: &Report) -> Vec<Line> {
    let signals = report.signals.map(|SyncStats { read, merged, skipped, unfinished }| {
        let suffix =
            if unfinished > 0 { format!(", {} unfinished", HumanCount(unfinished)) } else { String::new() };
        let [read, merged, skipped] = [read, merged, skipped].map(HumanCount);
        format!("{read} read, {merged} merged as duplicates, {skipped} skipped by the gate{suffix}")
    });
    let invalidation = report.invalidation.as_ref();
    let delivered = invalidation.map(|stats| {
        let [gate, cache, events] = [stats.gate_keys, stats.cache_keys, stats.events].map(HumanCount);
        let error = stats.error.as_ref().map(|error| format!(". Last error: {error}")).unwrap_or_default();
        format!("deleted {gate} gate keys and {cache} cache keys, published {events} events{error}")
    });
    let pending = invalidation.and_then(|stats| {
        describe_nonzero(stats.pending, "id", "not invalidated in Redis yet. The next run retries.")
    });
    let mut lines = collect_lines([("signals", signals), ("redis", delivered), ("pending", pending)]);
    lines.extend(report.rebuild.iter().flat_map(list_rebuild_lines));
    lines
}

fn list_rebuild_lines(stats: &RebuildStats) -> Vec<Line> {
    let RebuildStats { old_index, new_index, .. } = stats;
    let rollback = ("rollback", stats.back_command.clone());
    if !stats.swapped {
        return collect_lines([("alias", Some(format!("not moved from {old_index}"))), rollback]);
    }
    let loaded = format_document_count(stats.loaded);
    let conflict =
        format!("written in both indices around the swap. The `ignore` fields of {new_index} were kept.");
    collect_lines([
        (
            "alias",
            Some(format!("moved to {new_index} ({loaded} loaded). The old index {old_index} is kept.")),
        ),
        ("also moved", (!stats.other_aliases.is_empty()).then(|| format_name_list(&stats.other_aliases))),
        (
            "old index",
            describe_nonzero(stats.old_index_writes, "write", &format!("reached {old_index} after the swap")),
        ),
        ("conflicts", describe_nonzero(stats.ignore_conflicts, "document", &conflict)),
        rollback,
    ])
}

fn collect_lines(lines: impl IntoIterator<Item = (&'static str, Option<String>)>) -> Vec<Line> {
    lines.into_iter().filter_map(|(label, text)| Some((label, text?))).collect()
}

fn describe_nonzero(count: u64, noun: &str, text: &str) -> Option<String> {
    (count > 0).then(|| format!("{} {text}", format_count(count, noun)))
}

/// Returns `3 missing, 1 stale`, or `None` if every count is 0.
fn format_counts(counts: impl Iterator<Item = (impl Display, u64)>) -> Option<String> {
    let nonzero = counts.filter(|(_, count)| *count > 0);
    let text = nonzero.map(|(name, count)| format!("{} {name}", HumanCount(count))).join(", ");
    (!text.is_empty()).then_some(text)
}

fn describe_outcome(outcome: Outcome) -> String {
    if outcome == Outcome::Found { "left unrepaired".to_owned() } else { outcome.to_string() }
}
