//! Exports that change during the run, are out of date, or are ambiguous.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use serde_json::{Value, json};

use crate::support::couchbase::build_connector_copy;
use crate::support::{Proxy, TestEnvironment, search};

/// An authoritative export of the records `0` to `29`, all of which are indexed.
fn create_environment(build_text: impl Fn(u32) -> String) -> (Arc<TestEnvironment>, Vec<Value>) {
    let env = TestEnvironment::with_index(json!({"mappings": {"dynamic": false}}));
    env.remove_job_key("source").set_job_keys(
        "source = {kind = 'file', path = 'export', id = 'id', authoritative = true}
         index.versioning = 'internal'
         repair = {orphans = 'delete', max_share = 1.0}",
    );
    let records = Vec::from_iter((0..30).map(|number| json!({"id": number, "text": build_text(number)})));
    env.index_documents(1, records.iter().map(|record| (record["id"].to_string(), record.to_string())));
    (env, records)
}

fn format_lines(records: &[Value]) -> String {
    records.iter().map(|record| format!("{record}\n")).collect()
}

/// Formats `records` as `\copy (select row_to_json(t) from t) to 'export'` writes them.
fn format_copy_text(records: &[Value]) -> String {
    format_lines(records).replace('\\', r"\\")
}

#[test]
fn an_export_that_shrinks_before_it_is_read_deletes_nothing() {
    let (env, records) = create_environment(|number| format!("text {number}"));
    let path = env.write_file("export", format_lines(&records));
    let shortened = format_lines(&records[..28]);
    let _proxy = Proxy::intercept_once(
        &env,
        |_| true,
        move |_, request| {
            std::fs::write(&path, &shortened).unwrap();
            request.forward()
        },
    );
    env.run("repair")
        .assert_status("incomplete")
        .assert_output_contains("changed during the run (its size changed from");
    assert_eq!(env.get_write_count(), 30);
}

#[test]
fn an_export_that_changes_after_it_was_read_writes_nothing() {
    let touch: fn(&Path) = |path| File::open(path).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    let replace: fn(&Path) = |path| {
        let copy_path = path.with_extension("new");
        std::fs::copy(path, &copy_path).unwrap();
        File::open(&copy_path).unwrap().set_modified(path.metadata().unwrap().modified().unwrap()).unwrap();
        std::fs::rename(copy_path, path).unwrap();
    };
    let remove: fn(&Path) = |path| std::fs::remove_file(path).unwrap();
    for (change, message) in
        [(touch, "modification time"), (replace, "replaced"), (remove, "no longer be read")]
    {
        let (env, records) = create_environment(|number| format!("text {number}"));
        let path = env.write_file("export", format_lines(&records[..29]));
        let _proxy = Proxy::intercept_once(
            &env,
            |request| request.is_get(),
            move |_, request| {
                change(&path);
                request.forward()
            },
        );
        env.run("repair").assert_status("incomplete").assert_output_contains(message);
        assert_eq!(env.get_write_count(), 30);
    }
}

#[test]
fn an_export_with_as_of_is_audited_and_never_written_from() {
    let (env, mut records) = create_environment(|_| "2024-03-01T00:00:00Z".to_owned());
    records.push(json!({"id": "deleted-since", "text": "2024-03-01T00:00:00Z"}));
    env.write_file("export", format_lines(&records));
    env.set_job_keys(
        "source = {updated_at = 'text', as_of = 2024-03-02T00:00:00Z}\nindex.updated_at = 'text'",
    );
    for command in ["repair", "sync", "rebuild"] {
        env.run(command).assert_usage_error(&["source.as_of"]);
    }
    assert_eq!(env.get_write_count(), 30);
    let audit = env
        .run("audit")
        .assert_findings(&["deleted-since missing found"])
        .assert_field("source_database", "export");
    assert!(audit.get_field("source_limitations.0").as_str().unwrap().contains("as of 2024-03-02"));
}

#[test]
fn backslashes_that_psql_doubled_are_reported_and_never_written() {
    for text in ["line\nbreak", r"C:\Users", "a \"quote\""] {
        let (env, records) =
            create_environment(|number| if number < 2 { text.to_owned() } else { "plain".to_owned() });
        let array = Value::from(records.clone()).to_string().replace('\\', r"\\");
        for content in [format_copy_text(&records), array] {
            env.write_file("export", content);
            env.run("repair")
                .assert_status("incomplete")
                .assert_output_contains("backslashes are doubled")
                .assert_output_contains(r"\copy");
            assert_eq!(env.get_write_count(), 30);
        }
    }
}

#[test]
fn a_doubled_backslash_that_no_copy_confirms_is_refused_and_other_drift_is_repaired() {
    let (env, mut records) = create_environment(|_| "plain".to_owned());
    records.extend([json!({"id": "a", "text": "line\nbreak"}), json!({"id": "b", "text": "plain"})]);
    env.write_file("export", format_copy_text(&records));
    env.run("repair")
        .assert_findings(&["a unreadable refused", "b missing repaired"])
        .assert_output_contains("source.trust_backslashes");
    env.set_job_keys("source.trust_backslashes = true")
        .run("repair")
        .assert_findings(&["a missing repaired"]);
}

#[test]
fn backslashes_that_the_index_also_contains_are_repaired() {
    let (env, mut records) = create_environment(|number| format!(r"C:\temp\new{number}"));
    records.push(json!({"id": "a", "text": r"C:\temp\bin"}));
    env.write_file("export", format_lines(&records));
    env.run("repair").assert_status("repaired").assert_findings(&["a missing repaired"]);
    assert_eq!(env.get_copy("a"), records[30]);
}

fn create_cbexport_environment() -> Arc<TestEnvironment> {
    let env = TestEnvironment::with_index(json!({"mappings": {"dynamic": false}}));
    env.remove_job_key("source").set_job_keys(
        "source = {kind = 'file', path = 'export', id = 'cb_key', authoritative = true, cbexport = {}}
         index.versioning = 'internal'
         document.envelope = 'couchbase-connector'
         repair = {orphans = 'delete', max_share = 1.0}",
    );
    env
}

#[test]
fn a_value_that_cbexport_wrapped_is_not_missing_and_an_identical_document_is_not_an_orphan() {
    let env = create_cbexport_environment();
    let records = [("counter", json!(7)), ("list", json!([1])), ("text", json!("a")), ("document", json!(1))];
    env.write_file(
        "export",
        format_lines(&records.map(|(key, value)| json!({"cb_key": key, "value": value}))),
    );
    env.put_copy("document", 1, build_connector_copy("document", &json!({"value": 1}), 1));
    for command in ["audit --depth counts", "repair"] {
        env.run(command).assert_status("in_sync").assert_field("source_count", 1);
    }
    env.start_with_input("repair --ids -", b"counter\ndocument\n").wait().assert_status("in_sync");
    assert_eq!(env.get_write_count(), 1);

    env.put_copy("document", 1, build_connector_copy("document", &json!({"value": 2}), 1));
    search::send_json("POST", &format!("{}/_refresh", env.name), &Value::Null);
    env.set_job_keys("document.wrap_counters = true");
    env.run("audit").assert_findings(&["counter missing found", "document mismatched found"]);
}

#[test]
fn a_cbexport_without_keys_reports_the_missing_flag() {
    let env = create_cbexport_environment();
    env.write_file("export", r#"{"name": "lamp"}"#);
    env.run("audit").assert_status("incomplete").assert_output_contains("--include-key cb_key");
}
