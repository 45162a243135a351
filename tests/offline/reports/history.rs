use std::path::Path;

use serde_json::{Value, json};
use tempfile::tempdir;

use super::{create_finding, create_settings, get_incomplete_fields, publish_report, read_file, run_trueup};

fn run_history(directory: &Path, flags: &str) -> Value {
    let output = run_trueup(directory, &format!("history --json {flags}"));
    assert_eq!(output.exit_code, Some(0), "{}", output.format_output());
    output.stdout.parse().unwrap()
}

#[test]
fn an_id_recurs_only_after_a_run_showed_it_in_sync() {
    let directory = tempdir().unwrap();
    let settings = create_settings(directory.path(), "store = 'store'");
    let found = |id| create_finding(id, json!({}));
    let repaired = |id| create_finding(id, json!({"outcome": "repaired"}));
    let hidden = || create_finding("only in samples", json!({"kind": "mismatched"}));
    let runs = [
        (
            json!({}),
            vec![repaired("flapping"), found("stuck"), found("fixed"), found("fixed and recurred"), hidden()],
        ),
        (get_incomplete_fields(), vec![]),
        (json!({"listed": 1}), vec![repaired("fixed")]),
        (json!({"depth": "sample"}), vec![repaired("flapping"), found("stuck")]),
        (
            json!({}),
            vec![found("flapping"), found("stuck"), found("fixed and recurred"), found("new"), hidden()],
        ),
    ];
    for (day, (overrides, findings)) in (0..).zip(runs) {
        publish_report(Some(&settings), None, day, overrides, findings);
    }
    let history = run_history(directory.path(), "store/products");
    let summarize = |id: &Value| json!([id["id"], id["returns"], id["runs"]]);
    assert_eq!(
        json!(Vec::from_iter(history["recurring"].as_array().unwrap().iter().map(summarize))),
        json!([["flapping", 2, 3], ["fixed and recurred", 1, 2], ["stuck", 0, 3], ["only in samples", 0, 2]])
    );
    let output = run_trueup(directory.path(), "history store")
        .assert_output_contains("products: 5 runs")
        .assert_output_contains("█×▄█  last 5, peak 5");
    output
        .assert_output_contains("flapping: recurred 2 times")
        .assert_output_contains("2 recurred after a repair, 2 never repaired");
    let page = read_file(directory.path().join("store/products/history.html"));
    assert!(page.matches("<div title=").count() == 12 && page.matches("/report.html").count() == 5);
}

#[test]
fn the_newest_runs_are_read_in_time_order_regardless_of_their_names() {
    let directory = tempdir().unwrap();
    for (name, day) in [("b", 0), ("c", 1), ("a", 2), ("damaged", 3)] {
        publish_report(None, Some(&directory.path().join("runs").join(name)), day, json!({}), []);
    }
    publish_report(
        None,
        Some(&directory.path().join("runs/part")),
        4,
        json!({"partition": {"index": 0, "count": 2}}),
        [],
    );
    std::fs::write(directory.path().join("runs/damaged/report.json"), "{").unwrap();
    std::fs::create_dir(directory.path().join("runs/killed")).unwrap();
    let history = run_history(directory.path(), "runs --runs 2 --out elsewhere");
    assert_eq!(
        json!([history["runs"][0]["folder"], history["runs"][1]["folder"], history["parts"]]),
        json!(["c", "a", 1])
    );
    assert!(!read_file(directory.path().join("elsewhere/history.html")).contains("/report.html"));
    run_trueup(directory.path(), "history runs")
        .assert_output_contains("damaged/report.json")
        .assert_output_contains("3 runs");
}

#[test]
fn a_directory_without_runs_is_a_usage_error() {
    run_trueup(tempdir().unwrap().path(), "history absent").assert_usage_error(&["absent contains no runs"]);
}

#[test]
fn each_job_has_its_own_history() {
    let root = tempdir().unwrap();
    for (day, (name, count)) in (0..).zip([("orders", 2), ("products", 0)]) {
        for directory in [format!("flat/{day}"), format!("nested/{name}/{day}")] {
            let findings = (0..count).map(|n| create_finding(n, json!({})));
            publish_report(None, Some(&root.path().join(directory)), day, json!({"name": name}), findings);
        }
    }
    for (directory, link) in [("flat", "\"1/report.html"), ("nested", "\"products/1/report.html")] {
        let jobs = run_history(root.path(), directory)["jobs"].take();
        let describe = |job: &Value| json!([job["name"], job["runs"][0]["status"], job["runs"][1]]);
        assert_eq!(
            [&jobs[0], &jobs[1]].map(describe),
            [json!(["orders", "drift", null]), json!(["products", "in_sync", null])]
        );
        let page = read_file(root.path().join(directory).join("history.html"));
        assert!(page.matches("<h1>").count() == 2 && page.contains(link));
    }
}

#[test]
fn a_partial_run_is_marked_and_is_not_the_state_of_the_job() {
    let directory = tempdir().unwrap();
    publish_report(
        None,
        Some(&directory.path().join("runs/a")),
        0,
        json!({}),
        (0..3).map(|n| create_finding(n, json!({}))),
    );
    publish_report(None, Some(&directory.path().join("runs/b")), 1, json!({"listed": 1}), []);
    run_trueup(directory.path(), "history runs")
        .assert_output_contains("last run   a: drift in 3")
        .assert_output_contains("b: partial (1 listed id): in sync");
    assert!(
        read_file(directory.path().join("runs/history.html"))
            .contains("<h1>Last whole run: drift in 3 documents")
    );
    let runs = run_history(directory.path(), "runs")["runs"].take();
    assert_eq!([&runs[0]["partial"], &runs[1]["partial"]], [false, true]);
}

#[test]
fn the_trend_shows_the_difference_between_totals() {
    let directory = tempdir().unwrap();
    for (day, index_count) in [(0, 101_000), (1, 960)] {
        let overrides =
            json!({"depth": "counts", "status": "drift", "counts_differ": true, "index_count": index_count});
        publish_report(None, Some(&directory.path().join(format!("runs/{day}"))), day, overrides, []);
    }
    run_trueup(directory.path(), "history runs").assert_output_contains("last 40, peak 100,000");
    assert!(read_file(directory.path().join("runs/history.html")).contains("count_difference: 100,000"));
}
