//! Reports that users have stored must stay readable.

use serde_json::{Value, json};
use trueup::report::reader;
use trueup::storage::Location;

use super::{get_repository_path, read_file};

/// Whether every value in `stored` is also in `reserialized`, which may have additional keys.
fn is_json_subset(stored: &Value, reserialized: &Value) -> bool {
    match (stored, reserialized) {
        (Value::Object(stored), _) => {
            stored.iter().all(|(key, value)| is_json_subset(value, &reserialized[key]))
        }
        (Value::Array(stored), Value::Array(reserialized)) => {
            stored.len() == reserialized.len()
                && stored
                    .iter()
                    .zip(reserialized)
                    .all(|(stored, reserialized)| is_json_subset(stored, reserialized))
        }
        _ => stored == reserialized,
    }
}

#[tokio::test]
async fn a_format_1_report_and_the_sample_are_read_without_loss() {
    for path in ["tests/formats/1/report", "reports/sample"].map(get_repository_path) {
        let directory = Location::Directory(path.clone()).open().unwrap();
        let report = reader::read_report(&directory).await.unwrap().unwrap();
        assert!(is_json_subset(&read_file(path.join("report.json")).parse().unwrap(), &json!(report)));
        let findings = Vec::from_iter(reader::read_findings(&directory).await.unwrap().map(Result::unwrap));
        let lines = Value::from_iter(
            read_file(path.join("drift.ndjson")).lines().map(|line| line.parse::<Value>().unwrap()),
        );
        assert!(
            is_json_subset(&lines, &json!(findings))
                && findings.len() as u64 == report.count_findings()
                && !findings.is_empty()
        );
    }
}

#[tokio::test]
async fn a_bom_crlf_and_blank_lines_change_nothing_and_a_later_format_is_refused() {
    let (original, copy) = (get_repository_path("tests/formats/1/report"), tempfile::tempdir().unwrap());
    for name in ["report.json", "drift.ndjson"] {
        let text = format!("\u{feff}{}", read_file(original.join(name)).replace('\n', "\r\n\r\n"));
        std::fs::write(copy.path().join(name), text).unwrap();
    }
    let open = async |path: &std::path::Path| {
        let directory = Location::Directory(path.to_owned()).open().unwrap();
        let findings = Vec::from_iter(reader::read_findings(&directory).await.unwrap().map(Result::unwrap));
        (reader::read_report(&directory).await.map_err(|error| error.to_string()), findings)
    };
    assert_eq!(open(copy.path()).await, open(&original).await);
    std::fs::write(copy.path().join("report.json"), r#"{"format": 2}"#).unwrap();
    assert!(open(copy.path()).await.0.unwrap_err().contains("Upgrade trueup"));
}
