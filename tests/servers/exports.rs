//! Export files in various encodings and formats, and damaged ones.

use std::sync::Arc;

use crate::support::TestEnvironment;

const A: &str = r#"{"id": 1, "name": "çay", "at": "2024-03-01T10:00:00Z"}"#;
const B: &str = r#"{"id": "b", "name": "b", "at": "2024-03-01T10:00:00Z"}"#;

fn create_environment() -> Arc<TestEnvironment> {
    let env = TestEnvironment::with_index(serde_json::json!({"mappings": {"dynamic": false}}));
    env.remove_job_key("source")
        .set_job_keys("source = {kind = 'file', path = 'export', id = 'id', authoritative = true}");
    env.set_job_keys("index.versioning = 'internal'\nrepair.orphans = 'delete'");
    env.put_copy("1", 1, A);
    env.put_copy("b", 1, B);
    env
}

#[test]
fn every_encoding_and_format_of_an_export_gives_the_same_result() {
    let env = create_environment();
    let indent = |text: &str| text.replace(", ", ",\r\n  ");
    for content in [
        format!("{A}\n{B}").into_bytes(),
        format!("\u{feff}\r\n{A}\r\n\r\n  \r\n{B}\r\n\r\n").into_bytes(),
        format!("[{A},{B}]").into_bytes(),
        format!("\u{feff}\r\n[\r\n{},\r\n{}\r\n]\r\n", indent(A), indent(B)).into_bytes(),
        format!("\u{feff}{A}\r\n{B}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ] {
        env.write_file("export", content);
        env.run("audit").assert_status("in_sync").assert_field("hashed", 2);
    }
}

#[test]
fn a_damaged_export_reports_the_line_and_deletes_nothing() {
    let env = create_environment();
    for (content, expected) in [
        (format!("{A}\n{}", &B[..20]), "line 2: not valid JSON"),
        (format!("{A}\n\n{{\"key\": \"b\"}}"), "line 3: the record has no string or number at `id`"),
        (format!("[{A},\n{{}}]"), "element that ends at line 2 column 3: the record has no string"),
        (format!("[{A},\n{B}"), "line 2"),
        (format!("[{A}]\n[{B}]"), "line 2"),
    ] {
        env.write_file("export", content);
        env.run("repair").assert_status("incomplete").assert_output_contains(expected).assert_findings(&[]);
    }
    assert_eq!(env.get_write_count(), 2);
    env.set_job_keys("source.path = 'absent'").run("audit").assert_usage_error(&["source.path", "absent"]);
}

#[test]
fn a_copy_updated_after_the_export_is_not_drift() {
    let env = create_environment();
    env.write_file("export", format!("{A}\n{B}"));
    env.set_job_keys("source = {updated_at = 'at', as_of = 2024-03-02T00:00:00Z}\nindex.updated_at = 'at'");
    env.put_copy("1", 1, r#"{"id": 1, "at": "2024-03-03T00:00:00Z"}"#);
    env.put_copy("created", 1, r#"{"at": "2024-03-03T00:00:00Z"}"#);
    env.put_copy("b", 1, r#"{"id": "b", "at": "2024-02-01T00:00:00Z"}"#);
    for depth in ["stamps", "full"] {
        env.run(&format!("audit --depth {depth}"))
            .assert_status("drift")
            .assert_findings(&["b stale found"])
            .assert_field("newer", 2);
    }
}

#[test]
fn the_document_may_be_nested_in_each_record() {
    let env = create_environment();
    env.write_file(
        "export",
        format!("{{\"m\": {{\"key\": 1}}, \"body\": {A}}}\n{{\"m\": {{\"key\": \"b\"}}}}"),
    );
    env.set_job_keys("source = {id = 'm.key', document = 'body'}")
        .run("audit")
        .assert_status("drift")
        .assert_findings(&["b unreadable found"])
        .assert_field("hashed", 1);
}
