//! Tests of report directories, which are written from given findings through the same API that a run uses.
//!
//! The ignored tests need `chromium`, `promtool` or `prometheus-pushgateway` on `PATH`, or take a minute.
//! `scripts/test --all` runs them.

mod browser;
mod damage;
mod formats;
mod history;
mod merge;
mod metrics;
mod notify;
mod page;
mod retention;

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use trueup::job::JobFile;
use trueup::model::finding::{Finding, Outcome};
use trueup::report::config::ReportSettings;
use trueup::report::writer::ReportWriter;
use trueup::report::{Command, Report, run_id};
use trueup::storage::Location;
use trueup::util::time::{Clock, Timestamp};

use crate::common::{RunOutput, RunningProcess, create_command};

/// 2024-03-01, 10:00 UTC.
const NOW: i64 = 1_709_287_200_000;
const DAY: i64 = 86_400_000;

/// Ids that would be harmful if they were interpreted as markup or code.
const HOSTILE_IDS: [&str; 8] = [
    "</script><script>window.hacked=1</script>",
    "<!--<script>",
    "\"><img src=x onerror=window.hacked=1>",
    "' onmouseover='window.hacked=1",
    "`<b>`{{ 7 * 7 }}&amp;${x}",
    "line\nbreak\u{2028}\u{202e}\u{1b}[31m\0",
    "日本語 👩‍💻",
    "18446744073709551615",
];

/// Returns a job whose servers are never contacted, with `report` as its `[report]` section.
fn format_job_text(report: &str) -> String {
    format!(
        "name = 'products'
         source = {{kind = 'file', path = 'absent.ndjson', id = 'id'}}
         index = {{url = 'http://127.0.0.1:1', alias = 'products'}}
         [report]
         {report}"
    )
}

fn create_settings(directory: &Path, report: &str) -> ReportSettings {
    JobFile::parse(&directory.join("job.toml"), &format_job_text(report), &|_| None)
        .unwrap()
        .job
        .to_report_settings()
}

fn merge_json(mut base: Value, overrides: Value) -> Value {
    base.as_object_mut().unwrap().extend(overrides.as_object().unwrap().clone());
    base
}

/// Creates a stale finding, with the fields of `overrides` replaced.
fn create_finding(id: impl ToString, overrides: Value) -> Finding {
    let base = json!({"id": id.to_string(), "kind": "stale", "outcome": "found", "fields": ["price"]});
    serde_json::from_value(merge_json(base, overrides)).unwrap()
}

/// Publishes a one-minute full audit of `products` that started `day` days after [`NOW`], with the fields of
/// `overrides` replaced. It goes to `out`, or to the store in `settings`.
fn publish_report(
    settings: Option<&ReportSettings>,
    out: Option<&Path>,
    day: i64,
    overrides: Value,
    findings: impl IntoIterator<Item = Finding>,
) -> Report {
    trueup::net::tls::install_provider();
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let clock = Clock::starting_at(Timestamp(NOW + day * DAY));
        let mut report = Report::new("products", &run_id::generate(clock.started_at()), Command::Audit, "products", &clock);
        let out = out.map(|out| Location::Directory(out.to_owned()));
        let writer = ReportWriter::create(settings, &report.run_id, out.as_ref()).await.unwrap();
        let mut findings = findings.into_iter().peekable();
        while findings.peek().is_some() {
            let batch = Vec::from_iter(findings.by_ref().take(1_000));
            for finding in &batch {
                *report.drift.entry(finding.kind).or_default() += 1;
                *report.outcomes.entry(finding.outcome).or_default() += 1;
            }
            writer.write_findings(&batch).unwrap();
        }
        let status = match (report.count_findings(), report.get_outcome_count(Outcome::Repaired)) {
            (0, _) => "in_sync",
            (found, repaired) if found == repaired => "repaired",
            _ => "drift",
        };
        let defaults = json!({
            "status": status, "depth": "full", "source_count": 1_000, "index_count": 1_000, "hashed": 1_000,
            "indices": ["products-1"], "shards": 4, "finished_at": Timestamp(NOW + day * DAY + 60_000), "seconds": 60,
        });
        let mut report = serde_json::from_value(merge_json(merge_json(json!(report), defaults), overrides)).unwrap();
        writer.publish(&mut report).await.unwrap();
        report
    })
}

fn get_incomplete_fields() -> Value {
    json!({"status": "incomplete", "error": "the index is down"})
}

/// Runs `trueup LINE` in `directory`, and reads its report from `directory/out`.
fn run_trueup(directory: &Path, line: &str) -> RunOutput {
    let mut command = create_command(directory);
    command.args(line.split(' '));
    RunningProcess::start(command, directory.join("out"), b"").wait()
}

fn read_file(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(path).unwrap()
}

fn get_repository_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}
