//! Diagnoses the job's keys from the counts of a sample of documents.

use std::iter::zip;

use indicatif::HumanCount;
use itertools::Itertools;

use super::sample_counts::SampleCounts;
use crate::commands::version_stats::{VERSIONING_ADVICE, VersioningEvidence};
use crate::commands::votes::{format_fraction, format_sample_fraction};
use crate::index::inspector::IndexInspector;
use crate::job::Job;
use crate::model::diagnosis::{Diagnosis, Level};
use crate::model::finding::DriftKind;
use crate::model::stamp::SharedStamps;
use crate::reconcile::guard::{MIN_GUARDED_COUNT, exceeds_max_share};
use crate::reconcile::plan::OrphanPolicy;
use crate::reconcile::preflight::restriction::Restriction;
use crate::reconcile::preflight::restriction::RestrictionScope::{Changes, Drops, ForeignCopies, LocalTimes};
use crate::util::text::format_name_list;

/// The maximum number of restrictions listed under `projection`, and under `preflight`.
const MAX_LINES: usize = 10;

pub struct DocumentChecker<'a> {
    pub job: &'a Job,
    pub index: &'a dyn IndexInspector,
    pub shared_stamps: SharedStamps,
    pub counts: SampleCounts,
}

impl DocumentChecker<'_> {
    pub fn diagnose(&self, restrictions: &[Restriction], index_count: u64) -> Vec<Diagnosis> {
        let (for_audits, for_writes): (Vec<_>, Vec<_>) =
            restrictions.iter().partition(|restriction| causes_false_drift(restriction));
        let mut diagnoses =
            vec![self.diagnose_mapping(), self.diagnose_projection(for_audits.first().copied())];
        for restriction in for_audits.iter().skip(1).take(MAX_LINES) {
            diagnoses.push(describe_restriction(Level::Problem, "projection", restriction));
        }
        // A wrong routing has its own line.
        let for_writes =
            for_writes.into_iter().filter(|each| !(each.key == "index.routing" && self.has_wrong_routing()));
        for restriction in for_writes.unique_by(ToString::to_string).take(MAX_LINES) {
            let level = match restriction.scope {
                ForeignCopies(_) if !restriction.applies_to_whole_job() => continue,
                ForeignCopies(_) if self.job.repair.orphans != OrphanPolicy::Delete => Level::Warning,
                _ => Level::AuditOnly,
            };
            diagnoses.push(describe_restriction(level, "preflight", restriction));
        }
        if self.counts.pairs > 0 {
            diagnoses.extend([self.diagnose_routing(), self.diagnose_stamps()]);
        }
        diagnoses.extend(self.diagnose_target());
        diagnoses.push(self.diagnose_versioning(index_count).with_key("index.versioning"));
        diagnoses
    }

    /// Returns true if `count` is a majority of `total`, or more than `repair.max_share` allows.
    fn is_significant(&self, count: u64, total: u64) -> bool {
        count * 2 > total || exceeds_max_share(count, self.job.repair.max_share, total)
    }

    fn has_wrong_routing(&self) -> bool {
        self.is_significant(self.counts.misrouted, self.counts.pairs)
    }

    fn diagnose_mapping(&self) -> Diagnosis {
        if let Some(((path, reason), count)) = self.counts.rejections.rank_by_count().next() {
            let fraction = format_sample_fraction(count, self.counts.in_source);
            // If the index accepted most documents, the others may be the indexer's own failures.
            let level = if count * 2 > self.counts.in_source { Level::AuditOnly } else { Level::Warning };
            let cause = format!("the index would reject {fraction}, because `{path}` {reason}");
            return Diagnosis::new(level, "mapping", cause)
                .with_advice("Change the index's mapping, or convert or omit the field in [document].");
        }
        let Some(&(field, mapping_type)) = self.index.list_slow_stamp_fields().first() else {
            let message = "no sampled document has a field that the mapping is known to reject";
            return Diagnosis::ok("mapping", message);
        };
        let cause = format!(
            "the stamp `{field}` has no exact doc values, so a scan must read it from _source, which is slower"
        );
        Diagnosis::warning("mapping", cause).with_advice(format!("Map it as `{mapping_type}` in the index."))
    }

    fn diagnose_projection(&self, restriction: Option<&Restriction>) -> Diagnosis {
        let SampleCounts { pairs, differing, .. } = self.counts;
        let diagnosis = match (self.diagnose_missing_documents(), restriction) {
            (Some(diagnosis), _) => diagnosis,
            (_, Some(restriction)) => return describe_restriction(Level::Problem, "projection", restriction),
            _ if pairs == 0 => {
                let cause =
                    "no sampled document is in both the source and the index, so no documents were compared";
                Diagnosis::warning("projection", cause)
                    .with_advice("Run the check again after the index is loaded.")
            }
            _ if differing * 2 > pairs => {
                let fields =
                    format_name_list(self.counts.differing_fields.rank_by_count().map(|(field, _)| field));
                let fraction = format_sample_fraction(differing, pairs);
                Diagnosis::warning("projection", format!("{fraction} differ, most often in {fields}"))
                    .with_advice("If the indexer is up to date, correct how [document] builds those fields.")
            }
            // Every misrouted copy is drift, which the `routing` line reports.
            _ if self.has_wrong_routing() => {
                let fraction = format_sample_fraction(pairs - differing, pairs);
                return Diagnosis::ok("projection", format!("{fraction} have the same content"));
            }
            _ => self.diagnose_drift(),
        };
        let example = self.counts.drift.values().max_by_key(|(count, _)| *count).map(|(_, id)| id.clone());
        Diagnosis { example, ..diagnosis }
    }

    /// Returns a problem if the job produces no document for most of the sample.
    fn diagnose_missing_documents(&self) -> Option<Diagnosis> {
        let SampleCounts { index_sampled, in_source, dropped, .. } = self.counts;
        if let Some((reason, count)) = self.counts.unreadable.find_majority(in_source) {
            let cause = format!("{} are unreadable: {reason}", format_sample_fraction(count, in_source));
            let (key, advice) = match self.counts.duplicated * 2 > in_source {
                true => ("source.id", "Set source.id to a column or field that is unique."),
                false => (
                    "document",
                    "Inspect one with `trueup explain`, then correct [source] or document.transform.",
                ),
            };
            return Some(build_problem("projection", key, cause, advice));
        }
        let orphan_count = self.counts.drift.get(&DriftKind::Orphaned).map_or(0, |(count, _)| *count);
        (orphan_count * 2 > index_sampled.max(MIN_GUARDED_COUNT)).then(|| {
            let (key, reason, advice) = match dropped * 2 > in_source {
                true => ("document.transform", "the transform drops them", "Check the conditions in document.transform."),
                false => (
                    "source.id",
                    "the source lacks them",
                    "Check that the source's ids are the index's `_id`, and that this index is built from this source.",
                ),
            };
            let fraction = format_fraction(orphan_count, index_sampled);
            let cause = format!("{fraction} sampled copies would be orphans, because {reason}");
            build_problem("projection", key, cause, advice)
        })
    }

    fn diagnose_drift(&self) -> Diagnosis {
        let SampleCounts { ids, drift, .. } = &self.counts;
        let drift_count: u64 = drift.values().map(|(count, _)| count).sum();
        let mut summary = format!("{} agree", format_sample_fraction(ids - drift_count, *ids));
        if !drift.is_empty() {
            let kinds =
                drift.iter().map(|(kind, (count, _))| format!("{} {kind}", HumanCount(*count))).join(", ");
            summary += &format!(" ({kinds})");
        }
        let max_share = self.job.repair.max_share;
        if !exceeds_max_share(drift_count, max_share, *ids) {
            return Diagnosis::ok("projection", summary);
        }
        let cause =
            format!("only {summary}, and a repair refuses to write more than repair.max_share ({max_share})");
        Diagnosis::warning("projection", cause)
            .with_advice("Use `trueup explain` to confirm that the differences are real drift.")
    }

    fn diagnose_routing(&self) -> Diagnosis {
        let SampleCounts { pairs, misrouted, .. } = self.counts;
        if !self.has_wrong_routing() {
            let routed_by = match (&self.job.index.routing, &self.index.topology().routing) {
                (Some(field), _) => format!("`{field}`"),
                (_, Some(_)) => "the alias".to_owned(),
                _ => "their id".to_owned(),
            };
            let fraction = format_fraction(pairs - misrouted, pairs);
            return Diagnosis::ok("routing", format!("{fraction} sampled copies are routed by {routed_by}"));
        }
        let advice = match self.counts.routing_fields.find_majority(misrouted) {
            Some((field, _)) => {
                &format!("Their routing is the value of `{field}`, so set routing = \"{field}\".")
            }
            None => "Set index.routing to the indexer's routing field, or remove the key if it routes by id.",
        };
        let fraction = format_fraction(misrouted, pairs);
        let cause = format!(
            "{fraction} sampled copies have a routing that differs from the one that the job computes"
        );
        build_problem("routing", "index.routing", cause, advice)
    }

    fn diagnose_stamps(&self) -> Diagnosis {
        let SampleCounts { pairs, unchanged, with_version, with_updated_at, .. } = self.counts;
        let (SharedStamps { version, updated_at }, mut names) = (self.shared_stamps, Vec::new());
        let stamps = [
            (version, "version", "an integer", with_version),
            (updated_at, "updated_at", "an ISO 8601 time or epoch milliseconds", with_updated_at),
        ];
        for (_, name, expected_type, counts) in stamps.into_iter().filter(|(is_shared, ..)| *is_shared) {
            if let Some((side, _)) = zip(["source", "index"], counts).find(|(_, count)| *count == 0) {
                let cause = format!("no sampled document has a value at {side}.{name}");
                let advice = format!("Set {side}.{name} to a field that contains {expected_type}.");
                return build_problem("stamps", &format!("{side}.{name}"), cause, &advice);
            }
            names.push(name);
        }
        if names.is_empty() {
            let message =
                "the source and the index share no stamp, so every run compares all content (depth full)";
            Diagnosis::ok("stamps", message)
        } else if unchanged * 2 > pairs {
            let fraction = format_sample_fraction(unchanged, pairs);
            let cause =
                format!("{fraction} have equal content but different stamps, so every run reads them again");
            Diagnosis::warning("stamps", cause).with_advice(
                "Check that `version` and `updated_at` name the same values in [source] and [index].",
            )
        } else {
            Diagnosis::ok("stamps", format!("the source and the index both have {}", format_name_list(names)))
        }
    }

    fn diagnose_target(&self) -> Option<Diagnosis> {
        let SampleCounts { pairs, off_target, .. } = self.counts;
        let diagnosis = if self.job.index.target.is_none() {
            if self.index.topology().indices.len() == 1 {
                return None;
            }
            let cause = "the alias has several indices, so a repair cannot choose one for a missing document";
            Diagnosis::warning("target", cause)
                .with_advice("Set index.target to a template, such as \"orders-{created_at:%Y.%m}\".")
        } else if self.is_significant(off_target, pairs) {
            let fraction = format_fraction(off_target, pairs);
            let cause = format!("{fraction} sampled copies are not in the index that index.target names");
            Diagnosis::warning("target", cause)
                .with_advice("Change index.target to the indexer's naming rule.")
        } else {
            let fraction = format_fraction(pairs - off_target, pairs);
            let message = format!("index.target names the index of {fraction} sampled copies");
            return Some(Diagnosis::ok("target", message));
        };
        Some(diagnosis.with_key("index.target"))
    }

    fn diagnose_versioning(&self, index_count: u64) -> Diagnosis {
        let (versions, topology) = (&self.counts.versions, self.index.topology());
        let VersioningEvidence { proved, reason } = versions.get_evidence(topology, index_count);
        let build = |level, cause: String| Diagnosis::new(level, "versioning", cause);
        let advice =
            proved.map_or(VERSIONING_ADVICE.to_owned(), |proved| format!("Set versioning = \"{proved}\"."));
        let Some(configured) = self.job.index.versioning else {
            let problem =
                if proved.is_some() { "a repair needs it;" } else { "the sample does not determine it:" };
            let cause = format!("index.versioning is not set, and {problem} {reason}");
            return build(Level::AuditOnly, cause).with_advice(advice);
        };
        if proved.is_some_and(|proved| proved != configured) {
            let cause = format!("index.versioning is \"{configured}\", but {reason}");
            return build(Level::Problem, cause).with_advice(advice);
        }
        match versions.sample_stats.check_versioning(
            configured,
            self.job.gate.is_some(),
            topology,
            index_count,
        ) {
            Some(refusal) => build(Level::Problem, refusal.to_string()),
            None if proved.is_some() => build(Level::Ok, format!("{configured}: {reason}")),
            None => {
                build(Level::Ok, format!("\"{configured}\" could not be verified from the sample: {reason}"))
                    .with_advice("Confirm the value in the indexer's code.")
            }
        }
    }
}

/// Returns true if the restriction's cause would also make an audit report drift that does not exist.
fn causes_false_drift(restriction: &Restriction) -> bool {
    matches!(restriction.scope, Changes(_) | Drops { .. } | LocalTimes(_))
        && restriction.key != "document.volatile"
}

fn build_problem(topic: &'static str, key: &str, cause: String, advice: &str) -> Diagnosis {
    Diagnosis::new(Level::Problem, topic, cause).with_advice(advice).with_key(key)
}

fn describe_restriction(level: Level, topic: &'static str, restriction: &Restriction) -> Diagnosis {
    let diagnosis = Diagnosis::new(level, topic, restriction.to_string()).with_key(restriction.key);
    Diagnosis { example: restriction.example.clone(), ..diagnosis }
}
