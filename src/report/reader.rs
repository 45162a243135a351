//! Reads the report of an earlier run from a directory or a bucket.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{BufRead, Read};

use super::file_names::{FINDINGS_FILE, REPORT_FILE};
use super::model::{FORMAT_VERSION, Report, Status};
use crate::error::{Error, Result};
use crate::model::finding::{Finding, Outcome};
use crate::storage::Store;
use crate::util::text;

const MAX_REPORT_BYTES: u64 = 4 << 20;
const MAX_LINE_BYTES: u64 = 16 << 20;
const RERUN_ADVICE: &str = "Run the job again.";

/// Returns `None` if there is no `report.json`, as after a run that was killed.
pub async fn read_report(store: &Store) -> Result<Option<Report>> {
    let build_error =
        |cause: String| Error::usage(format!("cannot read {}: {cause}", store.location.join(REPORT_FILE)));
    let Some(file) = store.download(REPORT_FILE).await? else { return Ok(None) };
    let json: serde_json::Value = serde_json::from_reader(text::decode_to_utf8(file).take(MAX_REPORT_BYTES))
        .map_err(|error| build_error(error.to_string()))?;
    if json["format"] != FORMAT_VERSION {
        let cause =
            format!("its format is {}, and this version reads format {FORMAT_VERSION}", json["format"]);
        return Err(build_error(cause).with_advice("Upgrade trueup."));
    }
    let has_counts = json["drift"].as_object().is_some_and(|counts| !counts.is_empty());
    let report: Report = serde_json::from_value(json).map_err(|error| build_error(error.to_string()))?;
    let inconsistency = match (report.status, report.count_findings()) {
        (Status::Incomplete, _) => return Ok(Some(report)),
        (status, _) if !has_counts => format!("its status is {status}, but it has no counts in `drift`"),
        (Status::InSync, count @ 1..) => format!("its status is in_sync, but it counts {count} findings"),
        _ => return Ok(Some(report)),
    };
    Err(build_error(inconsistency).with_advice(RERUN_ADVICE))
}

/// Like [`read_findings`], but the last item is an error if the findings do not match the counts in `report`.
pub async fn read_verified_findings(
    store: &Store,
    report: &Report,
) -> Result<impl Iterator<Item = Result<Finding>> + use<>> {
    let (mut findings, location) = (read_findings(store).await?, store.location.join(FINDINGS_FILE));
    let mut expected = Some((report.count_findings(), report.drift.clone(), report.outcomes.clone()));
    let (mut kinds, mut outcomes) = (BTreeMap::new(), BTreeMap::new());
    Ok(std::iter::from_fn(move || {
        if let Some(finding) = findings.next() {
            return Some(finding.inspect(|finding| {
                *kinds.entry(finding.kind).or_default() += 1;
                *outcomes.entry(finding.outcome).or_default() += 1;
            }));
        }
        let ((expected_total, expected_kinds, expected_outcomes), total) =
            (expected.take()?, kinds.values().sum::<u64>());
        let mismatch = (total != expected_total)
            .then(|| format!("{expected_total} findings, but the file has {total}"))
            .or_else(|| find_count_mismatch(&expected_kinds, &kinds))
            .or_else(|| find_count_mismatch(&expected_outcomes, &outcomes))?;
        let cause =
            format!("{location} is truncated, edited or from another run: its report counts {mismatch}");
        Some(Err(Error::usage(cause).with_advice(RERUN_ADVICE)))
    }))
}

fn find_count_mismatch<K: Ord + Display>(
    expected: &BTreeMap<K, u64>,
    actual: &BTreeMap<K, u64>,
) -> Option<String> {
    expected.iter().find_map(|(key, &expected)| {
        let actual = actual.get(key).copied().unwrap_or(0);
        (actual != expected).then(|| format!("{expected} {key} findings, but the file has {actual}"))
    })
}

/// Keeps one finding in memory at a time. If there is a report, use [`read_verified_findings`].
pub async fn read_findings(store: &Store) -> Result<impl Iterator<Item = Result<Finding>> + use<>> {
    let location = store.location.join(FINDINGS_FILE);
    let build_missing_error = || {
        Error::usage(format!("cannot read {location}: the file does not exist"))
            .with_advice("Pass the report directory of one run.")
    };
    let mut text =
        text::decode_to_utf8(store.download(FINDINGS_FILE).await?.ok_or_else(build_missing_error)?);
    let (mut line, mut line_number) = (String::new(), 0_u64);
    Ok(std::iter::from_fn(move || {
        let finding = loop {
            line.clear();
            line_number += 1;
            match text.by_ref().take(MAX_LINE_BYTES).read_line(&mut line) {
                Ok(0) => return None,
                Ok(_) if line.trim().is_empty() => {}
                read => break read.and_then(|_| Ok(serde_json::from_str(&line)?)),
            }
        };
        Some(finding.map_err(|error| {
            Error::usage(format!("{location} is damaged at line {line_number}: {error}"))
                .with_advice(RERUN_ADVICE)
        }))
    }))
}

/// Returns the ids of the unrepaired findings, verified against `report`, which is `None` for a killed run.
pub async fn read_open_ids(
    store: &Store,
    report: Option<&Report>,
) -> Result<impl Iterator<Item = Result<String>> + use<>> {
    let findings: Box<dyn Iterator<Item = Result<Finding>>> = match report {
        Some(report) => Box::new(read_verified_findings(store, report).await?),
        None => Box::new(read_findings(store).await?),
    };
    let is_open = |finding: &Result<Finding>| {
        !finding.as_ref().is_ok_and(|finding| finding.outcome == Outcome::Repaired)
    };
    Ok(findings.filter(is_open).map(|finding| Ok(finding?.id)))
}
