use std::path::Path;

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};
use trueup::report::file_names::{REPORT_FILES, UNFINISHED_FILE};
use trueup::util::time::Timestamp;

use super::{
    DAY, NOW, create_finding, format_job_text, get_incomplete_fields, merge_json, publish_report, read_file,
    run_trueup,
};

/// Publishes partition `index` of three to `parts/INDEX`, with `index` findings.
fn publish_partition(directory: &Path, index: i64, overrides: Value) {
    let defaults = json!({"partition": {"index": index, "count": 3}, "next_command": format!("trueup repair 'a job' --from parts/{index}")});
    let findings = (0..index).map(|n| {
        create_finding(format!("{index}.{n}"), json!({"changed_at": Timestamp(NOW - (index + n) * 60_000)}))
    });
    publish_report(
        None,
        Some(&directory.join(format!("parts/{index}"))),
        0,
        merge_json(defaults, overrides),
        findings,
    );
}

fn publish_three_partitions(overrides: Value) -> TempDir {
    let directory = tempdir().unwrap();
    (0..3).for_each(|index| publish_partition(directory.path(), index, overrides.clone()));
    directory
}

fn get_sample_fields(slot: u64) -> Value {
    json!({"depth": "sample", "sample": {"share": 0.1, "slot": slot, "population": 1_000, "sampled": 100, "drifted": 1}})
}

#[test]
fn the_merged_report_has_every_finding_and_the_sum_of_the_counts() {
    let directory = publish_three_partitions(json!({"trusted": 5, "settled": 1}));
    for line in ["merge parts/2 parts/0 parts/1 --out out", "merge parts --out out"] {
        let output = run_trueup(directory.path(), line).assert_status("drift").assert_findings(&[
            "1.0 stale found",
            "2.0 stale found",
            "2.1 stale found",
        ]);
        let output = output
            .assert_field("source_count", 3_000)
            .assert_field("hashed", 3_000)
            .assert_field("trusted", 15)
            .assert_field("settled", 3);
        let output = output
            .assert_field("drift.stale", 3)
            .assert_field("partition", Value::Null)
            .assert_field("parts", 3)
            .assert_field("seconds", 60.0);
        let output = output
            .assert_field("lag.max_seconds", 240.0)
            .assert_field("next_command", "trueup repair 'a job' --from out");
        assert_eq!(read_file(output.output_directory.join("drift.csv")).lines().count(), 4);
        assert!(read_file(output.output_directory.join("report.html")).contains("Drift in 3 documents"));
        assert!(
            read_file(output.output_directory.join("metrics.prom"))
                .contains("trueup_drift_documents{name=\"products\"} 3\n")
        );
    }
}

#[test]
fn the_merged_report_has_the_caveats_of_every_partition() {
    let directory =
        publish_three_partitions(json!({"excluded_fields": ["views"], "inconclusive": 1, "job_hash": "a"}));
    run_trueup(directory.path(), "merge parts --out out")
        .assert_field("job_hash", "a")
        .assert_field("inconclusive", 3);
    let overrides = json!({
        "excluded_fields": ["views", "rank"], "overrides": ["--trust-job"], "diverged_shards": ["products-1[2]"],
        "source_limitations": ["it is a materialized view"], "job_hash": "b", "deleted": 2, "rechecked": 5,
    });
    publish_partition(directory.path(), 2, overrides);
    let output = run_trueup(directory.path(), "merge parts --out out")
        .assert_field("job_hash", Value::Null)
        .assert_field("deleted", 2)
        .assert_field("rechecked", 5);
    let page = read_file(output.output_directory.join("report.html"));
    for text in [
        "2 ids inconclusive",
        "not compared: views, rank",
        "--trust-job",
        "products-1[2]",
        "materialized view",
    ] {
        assert!(output.stdout.contains(text) && page.contains(text), "{text} in {}", output.format_output());
    }
}

#[test]
fn the_estimate_comes_from_all_the_samples_that_did_not_escalate() {
    let directory = publish_three_partitions(get_sample_fields(7));
    run_trueup(directory.path(), "merge parts --out out")
        .assert_status("drift")
        .assert_field("sample.sampled", 300)
        .assert_field("estimated_remaining", 27);
    publish_partition(directory.path(), 0, json!({"escalated": true}));
    run_trueup(directory.path(), "merge parts --out out")
        .assert_field("depth", "sample")
        .assert_field("estimated_remaining", 18);
}

#[test]
fn missing_and_duplicated_partitions_are_named() {
    let directory = publish_three_partitions(json!({}));
    let fragments = ["partition 0/3 is duplicated in parts/0 and ./parts/0", "partition 1/3 is missing"];
    run_trueup(directory.path(), "merge parts/0 ./parts/0 parts/2 --out out").assert_usage_error(&fragments);
    std::fs::remove_file(directory.path().join("parts/1/report.json")).unwrap();
    run_trueup(directory.path(), "merge parts --out out").assert_usage_error(&["partition 1/3 is missing"]);
    run_trueup(directory.path(), "merge parts/0 parts/1 parts/2 --out out")
        .assert_usage_error(&["parts/1", "killed"]);
}

#[test]
fn partitions_of_different_runs_are_rejected() {
    for (overrides, fragments) in [
        (json!({"name": "orders"}), "their job"),
        (json!({"command": "repair"}), "their command"),
        (json!({"depth": "stamps"}), "their depth"),
        (json!({"indices": ["products-2"]}), "their indices"),
        (json!({"partition": {"index": 1, "count": 4}}), "partition count"),
        (get_sample_fields(8), "--sample-slot"),
        (json!({"partition": null}), "a whole run"),
    ] {
        let directory = publish_three_partitions(get_sample_fields(7));
        publish_partition(directory.path(), 1, merge_json(get_sample_fields(7), overrides));
        run_trueup(directory.path(), "merge parts/0 parts/1 parts/2 --out out")
            .assert_usage_error(&[fragments, "parts/1"]);
    }
}

#[test]
fn a_partition_from_an_earlier_run_is_rejected() {
    let directory = publish_three_partitions(json!({}));
    publish_partition(directory.path(), 1, json!({"started_at": Timestamp(NOW - 7 * DAY)}));
    run_trueup(directory.path(), "merge parts --out out")
        .assert_usage_error(&["different runs", "parts/1 started at"]);
    publish_partition(directory.path(), 1, json!({"started_at": Timestamp(NOW - DAY / 12)}));
    std::fs::write(directory.path().join("job.toml"), format_job_text("[compare]\nevery = '1h'")).unwrap();
    run_trueup(directory.path(), "merge parts --job job.toml --out out")
        .assert_usage_error(&["parts/1", "over 1h"]);
    run_trueup(directory.path(), "merge parts --out out").assert_status("drift");
}

#[test]
fn an_incomplete_or_truncated_partition_leaves_no_verdict() {
    let directory = publish_three_partitions(json!({}));
    publish_partition(
        directory.path(),
        1,
        merge_json(get_incomplete_fields(), json!({"depth": "sample", "indices": []})),
    );
    let output = run_trueup(directory.path(), "merge parts --out out").assert_status("incomplete");
    output
        .assert_field("error", "partition 1/3: the index is down")
        .assert_field("drift.stale", 3)
        .assert_field("next_command", Value::Null);
    publish_partition(directory.path(), 1, json!({}));
    std::fs::write(directory.path().join("parts/2/drift.ndjson"), "").unwrap();
    run_trueup(directory.path(), "merge parts --out out")
        .assert_status("incomplete")
        .assert_output_contains("counts 2 findings, but the file has 0");
}

#[test]
fn a_partition_report_is_never_overwritten() {
    let directory = publish_three_partitions(json!({}));
    run_trueup(directory.path(), "merge parts --out parts/../parts/2")
        .assert_usage_error(&["contains the report of one of the partitions"]);
    run_trueup(directory.path(), "merge parts --out out").assert_status("drift");
}

#[test]
fn with_a_job_the_merged_report_is_copied_to_the_store() {
    let directory = publish_three_partitions(json!({}));
    std::fs::write(directory.path().join("job.toml"), format_job_text("store = 'store'")).unwrap();
    let output = run_trueup(directory.path(), "merge parts --job job.toml --out out").assert_status("drift");
    let stored = directory.path().join("store/products").join(output.get_field("run_id").as_str().unwrap());
    for file in REPORT_FILES.into_iter().filter(|file| *file != UNFINISHED_FILE) {
        assert_eq!(read_file(stored.join(file)), read_file(output.output_directory.join(file)));
    }
}
