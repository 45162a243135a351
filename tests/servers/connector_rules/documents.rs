//! Which documents the connector indexes, and how.

use serde_json::{Value, json};

use crate::support::couchbase::{build_connector_copy, create_connector_environment};
use crate::support::{CouchbaseFixture, search};

#[test]
fn the_connector_indexes_system_keys_except_its_checkpoints() {
    let (env, couchbase) = create_connector_environment(30, CouchbaseFixture::with_stand_in);
    couchbase.load_documents(
        &env,
        ["_sync:user:a", "_txn:a", "_connector:other"].map(|key| (key.to_owned(), json!({}))),
    );
    couchbase.put_document("_connector:cbes:group:checkpoint:0", "{}");
    env.run("repair --depth full").assert_status("in_sync").assert_field("source_count", 33);
    couchbase.put_document("_sync:user:b", "{}");
    env.run("audit").assert_findings(&["_sync:user:b missing found"]);

    couchbase.put_documents((0..200).map(|number| (format!("_sync:rev:{number}"), "{}")));
    couchbase.server().reset_counters();
    env.set_job_keys("source.exclude_key_regex = '_sync:.*'")
        .run("audit")
        .assert_findings(&["_sync:user:a orphaned found"]);
    assert!(couchbase.server().counters().rows < 200, "an excluded system prefix is not listed");
}

#[test]
fn bytes_after_the_object_are_ignored_as_in_the_connector() {
    let (env, couchbase) = create_connector_environment(30, CouchbaseFixture::with_stand_in);
    for (key, body) in [("nul", &b"{\"a\": 1}\0\xff"[..]), ("two", br#"{"a": 1} {"a": 2}"#)] {
        env.put_copy(key, 1, build_connector_copy(key, &json!({"a": 1}), couchbase.put_document(key, body)));
    }
    env.run("repair --depth full")
        .assert_status("in_sync")
        .assert_field("source_count", 32)
        .assert_field("settled", 0);
    couchbase.put_document("two", r#"{"a": 3}}"#);
    env.run("repair").assert_findings(&["two stale repaired"]);
    assert_eq!(env.get_copy("two")["doc"], json!({"a": 3}));
}

#[test]
fn the_metadata_replaces_a_null_field_with_the_same_name() {
    let (env, couchbase) = create_connector_environment(0, CouchbaseFixture::with_stand_in);
    env.set_job_keys("document.content_at_top_level = true");
    let cas = couchbase.put_document("a", r#"{"meta": null, "price": 1}"#);
    env.put_copy("a", 1, json!({"price": 1, "meta": build_connector_copy("a", &json!({}), cas)["meta"]}));
    env.run("audit --depth full").assert_status("in_sync");
    let cas = couchbase.put_document("a", r#"{"price": 2, "meta": null}"#);
    env.run("repair").assert_findings(&["a stale repaired"]);
    assert_eq!(env.get_copy("a")["meta"]["cas"], cas);
}

#[test]
fn a_key_that_is_not_utf_8_is_unreadable_and_its_copy_is_kept() {
    let (env, couchbase) = create_connector_environment(30, CouchbaseFixture::with_stand_in);
    couchbase.stored_collection().put(b"a\x80", "{}");
    let cas = couchbase.stored_collection().put(b"b\xffc", "{}");
    for id in ["b\u{fffd}c", "deleted\u{fffd}"] {
        env.put_copy(id, 1, build_connector_copy(id, &json!({}), cas));
    }
    for depth in ["stamps", "full"] {
        env.run(&format!("audit --depth {depth}")).assert_output_contains("not UTF-8").assert_findings(&[
            "a\u{fffd} unreadable found",
            "b\u{fffd}c unreadable found",
            "deleted\u{fffd} orphaned found",
        ]);
    }
    env.run("repair").assert_status("drift");
    assert_eq!(
        [env.get_copy("b\u{fffd}c").is_null(), env.get_copy("deleted\u{fffd}").is_null()],
        [false, true]
    );
}

#[test]
fn a_cas_above_the_signed_range_is_read_as_unsigned() {
    let (env, couchbase) = create_connector_environment(30, CouchbaseFixture::with_stand_in);
    let cas = (1_u64 << 63) + 5;
    couchbase.stored_collection().put_with_cas("p1", "{}", cas);
    env.run("repair --depth stamps").assert_status("repaired").assert_field("outcomes.repaired", 1);
    assert_eq!(env.get_copy("p1")["meta"]["cas"], cas.cast_signed());
    env.list_copies();
    env.run("audit --depth stamps").assert_status("in_sync");
}

#[test]
fn a_rejection_that_the_connector_logged_is_reported_without_its_values() {
    let (env, couchbase) = create_connector_environment(30, CouchbaseFixture::with_stand_in);
    couchbase.put_documents(["rejected", "elsewhere", "lost"].map(|key| (key, r#"{"price": "s3cret"}"#)));
    env.set_job_keys("source.rejection_index = '{name}-rejects'");
    env.run("audit")
        .assert_field("drift.missing", 3)
        .assert_output_contains("cannot read source.rejection_index");

    let error = r#"{"type":"document_parsing_exception","reason":"[1:9] failed to parse field [doc.price] of type [long] in document with id 'rejected'. Preview of field's value: 's3cret'"}"#;
    let build_entry = |(key, index): (&str, &str)| {
        (json!({"_id": key}), json!({"index": index, "action": "INDEX", "error": error}).to_string())
    };
    let entries = [("rejected", env.name.as_str()), ("elsewhere", "other")].map(build_entry);
    search::send_bulk(&format!("{}-rejects", env.name), entries);
    let audit = env.run("audit").assert_field("drift.missing", 3);
    let details = audit.findings.iter().filter(|finding| finding["detail"] != Value::Null);
    let expected = format!(
        "the connector logged a rejection of this document in `{}-rejects`: document_parsing_exception for the field `doc.price`",
        env.name
    );
    assert_eq!(
        Vec::from_iter(details.map(|finding| json!([finding["id"], finding["detail"]]))),
        [json!(["rejected", expected])]
    );
    assert!(!audit.format_output().contains("s3cret"));
}
