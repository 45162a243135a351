//! The pages in headless Chromium.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use tempfile::tempdir;
use trueup::util::time::Timestamp;

use super::{DAY, HOSTILE_IDS, NOW, create_finding, publish_report, run_trueup};

/// The width, color scheme and expected background of a light desktop screen and a dark phone screen.
const SCREENS: [(u32, u8, &str); 2] = [(1_280, 1, "rgb(244, 245, 247)"), (340, 0, "rgb(15, 18, 23)")];

/// Returns what `browser.js` observes in `page` on each screen, after checking the invariants of every page.
fn inspect_page(directory: &Path, page: &str) -> [Value; 2] {
    SCREENS.map(|(width, scheme, background)| {
        let (frame, profile) = (directory.join("frame.html"), tempdir().unwrap());
        let script = include_str!("browser.js");
        std::fs::write(
            &frame,
            format!("<script>{script}</script><iframe width={width} height=800 src={page}></iframe>"),
        )
        .unwrap();
        let is_root = frame.metadata().unwrap().uid() == 0;
        let output = Command::new("chromium")
            .args([
                "--headless",
                "--disable-gpu",
                "--disable-quic",
                "--no-first-run",
                "--disable-background-networking",
            ])
            .args([
                "--disable-component-update",
                "--disable-sync",
                "--allow-file-access-from-files",
                "--dump-dom",
            ])
            .arg(format!("--blink-settings=preferredColorScheme={scheme}"))
            .arg(format!("--user-data-dir={}", profile.path().display()))
            .args(is_root.then_some("--no-sandbox"))
            .arg(&frame)
            .output()
            .expect("chromium must be on PATH");
        let dom = String::from_utf8(output.stdout).unwrap();
        let title = dom
            .split_once("<title>")
            .unwrap_or_else(|| panic!("{}", String::from_utf8_lossy(&output.stderr)))
            .1;
        let observed: Value =
            percent_decode_str(title.split('<').next().unwrap()).decode_utf8().unwrap().parse().unwrap();
        let always = ["background", "overflows", "hacked", "requests"].map(|key| observed[key].clone());
        assert_eq!(json!(always), json!([background, false, false, 0]), "{observed}");
        observed
    })
}

#[test]
#[ignore = "needs chromium"]
fn the_table_searches_sorts_and_filters_and_hostile_ids_stay_text() {
    let directory = tempdir().unwrap();
    let late = (0..100).map(|n| {
        let changed_at = Timestamp(if n < 90 { NOW - DAY + n * 1_000 } else { NOW - n * DAY });
        create_finding(format!("sku-{n}"), json!({"kind": if n % 4 == 0 { "missing" } else { "stale" }, "shard": n % 20, "changed_at": changed_at}))
    });
    let hostile = HOSTILE_IDS.map(|id| {
        let long = id.repeat(30);
        let stamps = json!({
            "kind": "mismatched", "outcome": "failed", "fields": [id, long], "routing": long, "detail": long,
            "source_stamp": {"version": i64::MAX}, "index_stamp": {"version": 1}, "values": {id: {"source": long}},
        });
        create_finding(id, stamps)
    });
    publish_report(
        None,
        Some(directory.path()),
        0,
        json!({"next_command": HOSTILE_IDS.concat().repeat(3)}),
        late.chain(hostile),
    );
    let mut shown = HOSTILE_IDS;
    shown[5] = r"line\u000abreak\u2028\u202e\u001b[31m\u0000";
    shown.sort_unstable();
    let expected = json!({
        "first": "1 to 25 of 108", "second": "26 to 50 of 108",
        "ascending": ["sku-0", "sku-1", "sku-2"], "descending": ["sku-99", "sku-98", "sku-97"],
        "searched": ["sku-12"], "shard": "1 to 5 of 5", "nothing": "No finding in this table matches.",
        "failed": shown, "missing": "1 to 25 of 25", "cause": "1 to 25 of 90", "bar": "1 to 8 of 8", "version": true,
    });
    for observed in inspect_page(directory.path(), "report.html") {
        expected
            .as_object()
            .unwrap()
            .iter()
            .for_each(|(key, value)| assert_eq!(&observed[key], value, "{key}"));
    }
}

#[test]
#[ignore = "needs chromium"]
fn hostile_ids_stay_text_in_the_history() {
    let directory = tempdir().unwrap();
    for day in 0..3 {
        let findings =
            HOSTILE_IDS.map(|id| create_finding(id, json!({"outcome": "repaired", "fields": [id]})));
        publish_report(
            None,
            Some(&directory.path().join(format!("runs/\"><img src={day}>"))),
            day,
            json!({}),
            findings,
        );
    }
    assert_eq!(run_trueup(directory.path(), "history runs").exit_code, Some(0));
    for observed in inspect_page(directory.path(), "runs/history.html") {
        assert!(
            HOSTILE_IDS[..5].iter().all(|id| observed["ids"].as_array().unwrap().contains(&json!(id))),
            "{observed}"
        );
    }
}
