//! The drift that each depth and each scope finds.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};

use crate::support::{Proxy, TestEnvironment, create_product, search};

fn create_env_with_each_drift_kind() -> Arc<TestEnvironment> {
    let env = TestEnvironment::with_products(50);
    env.put_row("missing", 1, "{}");
    env.put_copy("orphaned", 1, "{}");
    env.put_row("p1", 2, "{}");
    env.put_row("p2", 1, "{}");
    env
}

#[test]
fn each_depth_finds_its_kinds_of_drift() {
    let env = create_env_with_each_drift_kind();
    let by_stamp = ["missing missing found", "orphaned orphaned found", "p1 stale found"];
    let all = [&by_stamp[..], &["p2 mismatched found"]].concat();
    env.run("audit --depth counts")
        .assert_status("in_sync")
        .assert_field("source_count", 51)
        .assert_field("index_count", 51)
        .assert_output_contains("cancel out");
    env.run("audit --depth stamps")
        .assert_status("drift")
        .assert_findings(&by_stamp)
        .assert_field("hashed", 1);
    env.run("audit")
        .assert_status("drift")
        .assert_findings(&all)
        .assert_field("depth", "sample")
        .assert_field("hashed", 50)
        .assert_field("estimated_remaining", 0);
    env.run("audit --depth full").assert_status("drift").assert_findings(&all).assert_field("hashed", 50);
    assert_eq!(env.get_write_count(), 51);
}

#[test]
fn different_counts_are_drift_unless_the_transform_drops_the_rows() {
    let env = TestEnvironment::with_products(5);
    env.put_row("draft", 1, r#"{"draft": true}"#);
    env.run("audit --depth counts")
        .assert_status("drift")
        .assert_field("source_count", 6)
        .assert_field("index_count", 5)
        .assert_findings(&[]);
    env.set_job_keys("document.transform = 'select(.draft | not)'");
    for depth in ["counts", "stamps", "full"] {
        env.run(&format!("audit --depth {depth}"))
            .assert_status("in_sync")
            .assert_field("source_count", 5)
            .assert_field("settled", 0);
    }
}

#[test]
fn a_job_with_no_stamp_is_compared_in_full() {
    let env = TestEnvironment::with_products(5);
    env.set_job_keys("index.versioning = 'internal'").put_row("p1", 2, "{}");
    env.run("audit")
        .assert_status("drift")
        .assert_field("depth", "full")
        .assert_findings(&["p1 mismatched found"]);
    env.run("audit --depth stamps").assert_usage_error(&["needs a stamp", "--depth full"]);
}

#[test]
fn a_row_with_a_null_stamp_is_compared_by_content() {
    let env = TestEnvironment::with_products(2);
    env.set_job_keys("index = {versioning = 'internal', version = 'v'}");
    env.execute_sql("update {name} set version = null; update {name} set doc = '{}' where id = 'p1'");
    env.run("audit --depth stamps").assert_status("drift").assert_findings(&["p1 mismatched found"]);
}

#[test]
fn a_version_field_is_exact_with_and_without_doc_values() {
    for mapping in
        [json!({"type": "long"}), json!({"type": "long", "doc_values": false}), json!({"type": "double"})]
    {
        let env = TestEnvironment::with_index(
            json!({"mappings": {"properties": {"meta": {"properties": {"v": mapping}}}}}),
        );
        env.set_job_keys("index = {versioning = 'internal', version = 'meta.v'}");
        let body = |version: i64| json!({"meta": {"v": version}});
        for (id, in_source) in [("same", 1 << 60), ("next", (1 << 60) + 1)] {
            env.put_row(id, in_source, body(in_source));
            env.put_copy(id, 1, body(1 << 60));
        }
        env.run("audit --depth stamps")
            .assert_status("drift")
            .assert_findings(&["next stale found"])
            .assert_field("hashed", 1);
    }
}

#[test]
fn a_long_version_is_read_for_each_copy_across_readers_and_pages_and_inside_a_nested_field() {
    for (parent, count) in [("object", 10_050), ("nested", 10)] {
        let meta = json!({"type": parent, "properties": {"v": {"type": "long"}}});
        let settings = json!({"number_of_shards": 1, "max_result_window": 2_000});
        let env = TestEnvironment::with_index(
            json!({"settings": settings, "mappings": {"properties": {"meta": meta}}}),
        );
        env.set_job_keys("index = {versioning = 'internal', version = 'meta.v'}");
        let body = |version: Option<i64>| json!({"meta": {"v": version}});
        env.load_documents((0..count).map(|n| (format!("p{n}"), body(Some(1)))));
        for (id, in_source, in_index) in
            [("top", i64::MAX, Some(i64::MAX)), ("none", i64::MAX, None), ("zero", 0, None)]
        {
            env.put_row(id, in_source, body(Some(in_source)));
            env.put_copy(id, 1, body(in_index));
        }
        let output =
            env.run("audit --depth stamps").assert_status("drift").assert_field("index_count", count + 3);
        let output = output.assert_findings(&["none stale found", "zero stale found"]);
        // A nested field has no doc values at the root, so each copy is compared by its content.
        output.assert_field("hashed", if parent == "object" { 2 } else { count + 3 });
    }
}

#[test]
fn the_sample_rotates_over_every_id_and_estimates_the_remaining_drift() {
    let env = TestEnvironment::with_products(5_000);
    env.set_job_keys("compare.sample = 0.25");
    env.run("audit").assert_status("in_sync").assert_output_contains("could differ undetected");
    env.execute_sql("update {name} set doc = '{}' where id like '%00'");
    let mut found_ids = BTreeSet::new();
    for slot in 0..4 {
        let output = env.run(&format!("audit --sample-slot {slot}")).assert_status("drift");
        let get_number = |path| output.get_field(path).as_u64().unwrap();
        assert!((1_100..1_400).contains(&get_number("hashed")));
        assert!(
            (get_number("estimated_remaining_bounds.low")..get_number("estimated_remaining_bounds.high"))
                .contains(&get_number("estimated_remaining"))
        );
        assert!(output.findings.iter().all(|finding| found_ids.insert(finding["id"].to_string())));
    }
    assert_eq!(found_ids.len(), 49);

    let partial_repair = env
        .run("repair --sample-slot 0")
        .assert_status("drift")
        .assert_field("outcomes.found", 0)
        .assert_output_contains("more outside the sample");
    env.run_next_command(&partial_repair).assert_status("repaired").assert_field("depth", "full");
}

#[test]
fn a_small_sample_ratio_still_hashes_1000_documents_and_can_escalate() {
    let env = TestEnvironment::with_products(3_000);
    env.set_job_keys("compare.escalate = true")
        .run("audit")
        .assert_status("in_sync")
        .assert_field("hashed", 1_000)
        .assert_field("depth", "sample");
    env.execute_sql("update {name} set doc = '{}' where id like '%00'");
    env.run("repair --sample-slot 3")
        .assert_status("repaired")
        .assert_field("depth", "full")
        .assert_field("drift.mismatched", 29)
        .assert_field("hashed", 3_000);
}

#[test]
fn many_skipped_updates_are_cleared_by_a_scan_rather_than_by_gets() {
    let env = TestEnvironment::with_products(6_000);
    env.execute_sql("update {name} set version = 2 where id < 'p5'; update {name} set doc = '{}' where id in ('p1', 'p7')");
    let get_count = Arc::new(AtomicUsize::new(0));
    let counter = get_count.clone();
    let _proxy = Proxy::intercept_all(&env, move |_, request| {
        counter
            .fetch_add(String::from_utf8_lossy(&request.body).matches("\"_id\"").count(), Ordering::Relaxed);
        request.forward()
    });
    env.run("audit --depth stamps")
        .assert_status("drift")
        .assert_findings(&["p1 stale found"])
        .assert_field("unchanged", 4_444);
    assert!(get_count.load(Ordering::Relaxed) < 500);
}

#[test]
fn a_join_that_spills_to_disk_finds_the_same_drift() {
    let env = TestEnvironment::with_index(json!({"settings": {"number_of_shards": 1}}));
    env.load_documents((0..25_000).map(create_product));
    search::send_json("DELETE", &format!("{}/_doc/p7?refresh=true", env.get_index_name(1)), &Value::Null);
    env.put_row("p24999", 2, "{}");
    env.run("audit --depth full --memory 1MiB")
        .assert_findings(&["p7 missing found", "p24999 stale found"])
        .assert_field("hashed", 24_999);
}

#[test]
fn an_id_list_limits_a_run_in_any_encoding_and_line_ending() {
    let env = create_env_with_each_drift_kind();
    let utf16: Vec<u8> =
        "\u{feff}p2\r\nmissing\r\np3\r\nabsent\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for list in [
        &b"p2\nmissing\np3\nabsent"[..],
        b"\xef\xbb\xbfp2\r\n\r\nmissing\r\n \r\np2\r\np3\r\nabsent\r\n",
        &utf16,
    ] {
        env.write_file("ids.txt", list);
        env.run("audit --ids ids.txt")
            .assert_status("drift")
            .assert_findings(&["p2 mismatched found", "missing missing found"])
            .assert_field("listed", 4);
    }
    env.start_with_input("audit --ids -", b"p2 \n\tp3\n")
        .wait()
        .assert_status("drift")
        .assert_findings(&["p2 mismatched found"]);
    env.start_with_input("repair --ids -", b"p1\n")
        .wait()
        .assert_status("repaired")
        .assert_findings(&["p1 stale repaired"]);
    env.start_with_input("repair --ids -", b"").wait().assert_status("in_sync").assert_field("listed", 0);
    assert_eq!(env.get_write_count(), 52);
}

#[test]
fn from_reads_the_unrepaired_findings_and_confirms_each_again() {
    let env = create_env_with_each_drift_kind();
    let audit = env.run("audit").assert_status("drift");
    env.put_copy("p1", 2, "{}");
    env.put_row("p9", 2, "{}");
    let repair = env.run_next_command(&audit).assert_status("drift").assert_findings(&[
        "missing missing repaired",
        "p2 mismatched repaired",
        "orphaned orphaned found",
    ]);
    env.set_job_keys("repair.orphans = 'delete'");
    env.run(&format!("repair --from {}", repair.output_directory.display()))
        .assert_status("repaired")
        .assert_findings(&["orphaned orphaned repaired"])
        .assert_field("listed", 1);
    env.set_job_keys("name = 'other'")
        .run(&format!("audit --from {}", repair.output_directory.display()))
        .assert_usage_error(&["not of `other`"]);
}

#[test]
fn orphans_are_reported_deleted_or_ignored() {
    let env = TestEnvironment::with_products(3);
    env.put_copy("old", 7, "{}");
    env.run("repair")
        .assert_status("drift")
        .assert_findings(&["old orphaned found"])
        .assert_output_contains("only with repair.orphans = \"delete\"");
    env.set_job_keys("repair.orphans = 'ignore'")
        .run("repair")
        .assert_status("in_sync")
        .assert_field("ignored_orphans", 1);
    env.run("audit --depth counts").assert_status("in_sync");
    env.set_job_keys("repair.orphans = 'delete'")
        .run("repair")
        .assert_status("repaired")
        .assert_findings(&["old orphaned repaired"]);
    assert_eq!(env.get_copy("old"), Value::Null);
}

#[test]
fn a_volatile_field_is_written_and_not_compared() {
    let env = TestEnvironment::new();
    env.set_job_keys("document = {transform = '{id: $id, price, seen}', volatile = ['seen']}");
    for (id, price) in [("same", 1), ("other", 2)] {
        env.put_row(id, 2, json!({"price": price, "seen": 2, "cost": 0}));
        env.put_copy(id, 1, json!({"id": id, "price": 1, "seen": 1}));
    }
    env.run("repair")
        .assert_status("repaired")
        .assert_findings(&["other stale repaired"])
        .assert_field("unchanged", 1);
    assert_eq!(env.get_copy("other"), json!({"id": "other", "price": 2, "seen": 2}));
}

#[test]
fn an_unreadable_document_is_never_treated_as_absent() {
    let env = TestEnvironment::with_products(6);
    env.set_job_keys("repair.orphans = 'delete'\ndocument.transform = '.price += 0'");
    env.execute_sql("update {name} set doc = null where id = 'p0'");
    env.put_row("p1", 1, "[1]");
    env.put_row("p2", 1, r#"{"price": "hunter2"}"#);
    env.put_row("p3", 1, format!(r#"{{"a": {}{}}}"#, "[".repeat(300), "]".repeat(300)));
    env.put_row("", 1, "{}");
    env.put_row(&"x".repeat(513), 1, "{}");
    let output = env
        .run("repair --depth full")
        .assert_status("drift")
        .assert_field("drift.unreadable", 6)
        .assert_field("outcomes.refused", 6)
        .assert_output_contains("200 levels");
    assert!(!output.format_output().contains("hunter2"));
    assert_eq!(env.get_write_count(), 6);
}
