//! The names of the files in a report directory.

pub const FINDINGS_FILE: &str = "drift.ndjson";
pub const CSV_FILE: &str = "drift.csv";
/// Written only by a `sync` that ended with unprocessed ids.
pub const UNFINISHED_FILE: &str = "unfinished.txt";
pub const HTML_FILE: &str = "report.html";
pub const METRICS_FILE: &str = "metrics.prom";
pub const REPORT_FILE: &str = "report.json";
/// Written to a bucket before the run, to test the credentials. It is a separate object because a role that
/// may only create objects cannot replace one.
pub const STARTED_FILE: &str = "started.txt";
/// A directory that has the last of these files is complete.
pub const REPORT_FILES: [&str; 6] =
    [FINDINGS_FILE, UNFINISHED_FILE, CSV_FILE, HTML_FILE, METRICS_FILE, REPORT_FILE];
