//! The text of `report.html`.

use std::time::Duration;

use serde_json::{Value, json};
use strum::VariantArray;
use tempfile::tempdir;
use trueup::model::finding::{DriftKind, Finding, Outcome};
use trueup::util::time::Timestamp;

use super::{HOSTILE_IDS, NOW, create_finding, get_incomplete_fields, publish_report, read_file};
use crate::common::create_command;

const MAX_PAGE_BYTES: usize = 5_000_000;

fn render_page(overrides: Value, findings: impl IntoIterator<Item = Finding>) -> String {
    let out = tempdir().unwrap();
    publish_report(None, Some(out.path()), 0, overrides, findings);
    read_file(out.path().join("report.html"))
}

fn parse_rows(page: &str) -> Vec<Value> {
    let json = page.split_once(r#"type="application/json">"#).unwrap().1.split_once("</script>").unwrap().0;
    serde_json::from_str(json).unwrap()
}

#[test]
fn the_verdict_its_coverage_and_the_next_command_come_first() {
    let overrides = json!({"next_command": "trueup repair job.toml", "hashed": 10, "trusted": 990});
    let page = render_page(overrides, [create_finding("a", json!({"changed_at": Timestamp(NOW - 1)}))]);
    let body = page.split_once("<body>").unwrap().1;
    let in_order = [
        "Drift in 1 document",
        "Skipped 990 more",
        "trueup repair job.toml",
        "Likely causes",
        "By the time",
        "By kind",
        "By field",
        "By index and shard",
        "<table",
    ];
    assert!(in_order.map(|fragments| body.find(fragments).expect(fragments)).is_sorted());
}

#[test]
fn an_incomplete_run_shows_its_error_and_no_verdict() {
    let page = render_page(get_incomplete_fields(), []);
    assert!(page.contains("<h1>Incomplete, so there is no verdict") && page.contains("the index is down"));
    assert!(!page.contains("Nothing to do") && !page.contains("<table"));
}

#[test]
fn the_headline_has_the_estimate_and_percentages_are_of_the_whole_index() {
    let create_findings = || (0..100).map(|n| create_finding(n, json!({})));
    let sampled = render_page(json!({"estimated_remaining": 300}), create_findings());
    assert!(
        sampled.contains("<h1>Drift in about 400 documents: 100 found")
            && sampled.contains("40.0% of the whole index")
    );
    let overrides =
        json!({"listed": 100, "source_count": 100, "index_count": 100, "hashed": 100, "index_total": 5_000});
    let listed = render_page(overrides, create_findings());
    assert!(listed.contains("2.0% of the whole index") && !listed.contains("100% of"));
}

#[test]
fn a_version_is_never_shown_beside_a_time() {
    let (earlier, later) = (Timestamp(NOW - 1_000), Timestamp(NOW));
    let stamps =
        json!({"source_stamp": {"version": 7, "updated_at": later}, "index_stamp": {"updated_at": earlier}});
    let row = &parse_rows(&render_page(json!({}), [create_finding("a", stamps)]))[0];
    assert_eq!([&row[7], &row[8]], [&json!(later), &json!(earlier)]);
}

#[test]
fn text_from_documents_is_never_markup() {
    let hostile = |id| {
        create_finding(
            id,
            json!({"fields": [id], "routing": id, "index": id, "detail": id, "outcome": "failed"}),
        )
    };
    let page = render_page(
        json!({"alias": HOSTILE_IDS[0], "next_command": HOSTILE_IDS[2]}),
        HOSTILE_IDS.map(hostile),
    );
    assert_eq!(Vec::from_iter(parse_rows(&page).iter().map(|row| row[0].clone())), HOSTILE_IDS);
    assert_eq!(["<script", "<img", "<!--"].map(|tag| page.matches(tag).count()), [2, 0, 0]);
}

#[test]
fn extreme_timestamps_keep_the_column_count_bounded() {
    for times in
        [[i64::MIN, 0, i64::MAX], [1, 2, 3], [1, NOW, 253_402_300_799_999], [NOW + 9_000_000; 3], [NOW; 3]]
    {
        let dated = (0..30).map(|n| create_finding(n, json!({"changed_at": Timestamp(times[n % 3])})));
        let columns = render_page(json!({}), dated).matches("<div title=").count();
        assert!(columns <= 125 && (columns > 0) == (times[0] > 0), "{times:?}: {columns}");
    }
}

#[test]
fn the_largest_findings_keep_the_page_under_5_mb_and_every_kind_in_it() {
    let long = |n| format!("{n}{}", "<".repeat(2_000));
    let large = (0..560).map(|n: usize| {
        let (kind, outcome) = (DriftKind::VARIANTS[n / 80], Outcome::VARIANTS[n % 4]);
        create_finding(
            long(n),
            json!({"kind": kind, "outcome": outcome, "fields": [long(n), long(n + 1)], "detail": long(n)}),
        )
    });
    let page = render_page(json!({}), large);
    assert!(page.len() < MAX_PAGE_BYTES && page.contains("of the 560 findings"), "{}", page.len());
    assert!(DriftKind::VARIANTS.iter().all(|kind| parse_rows(&page).iter().any(|row| row[1] == json!(kind))));
}

#[test]
#[ignore = "takes a minute"]
fn a_million_findings_are_merged_and_rendered_in_bounded_memory() {
    let (directory, pattern) = (tempdir().unwrap(), create_finding("", json!({"index": "products-1"})));
    let findings = (0..1_000_000_u32).map(|n| Finding {
        id: format!("product::{n}"),
        kind: if n == 999_999 { DriftKind::Ahead } else { DriftKind::VARIANTS[n as usize % 4] },
        shard: Some(n % 4),
        routing: Some(n.to_string()),
        changed_at: Some(Timestamp(NOW - i64::from(n) * 90_000)),
        fields: vec!["price".to_owned(), format!("by_user.{n}")],
        ..pattern.clone()
    });
    publish_report(
        None,
        Some(&directory.path().join("part")),
        0,
        json!({"partition": {"index": 0, "count": 1}}),
        findings,
    );
    let mut merge = create_command(directory.path()).args(["merge", "part", "--out", "out"]).spawn().unwrap();
    let mut peak_kib = 0;
    while merge.try_wait().unwrap().is_none() {
        let status = std::fs::read_to_string(format!("/proc/{}/status", merge.id())).unwrap_or_default();
        let peak = status.split_whitespace().skip_while(|word| *word != "VmHWM:").nth(1);
        peak_kib = peak.map_or(peak_kib, |kib| kib.parse().unwrap());
        std::thread::sleep(Duration::from_millis(20));
    }
    let page = read_file(directory.path().join("out/report.html"));
    println!("the page has {} bytes, and the peak was {peak_kib} KiB", page.len());
    assert!((1..80 << 10).contains(&peak_kib) && page.len() < MAX_PAGE_BYTES);
    assert!(page.contains("Drift in 1,000,000 documents") && page.contains("product::999999"));
}
