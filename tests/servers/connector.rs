//! Indices that Couchbase's connector or go-dcp-elasticsearch writes, and exports from `cbexport`.

use serde_json::{Value, json};

use crate::support::couchbase::{build_connector_copy, create_connector_environment};
use crate::support::{CouchbaseFixture, TestEnvironment, create_product, search};

fn create_fixture(env: &TestEnvironment) -> CouchbaseFixture {
    CouchbaseFixture::new(env, &[])
}

#[test]
fn a_repair_writes_the_document_and_a_new_meta_that_the_connector_can_overwrite() {
    let (env, couchbase) = create_connector_environment(30, create_fixture);
    env.run("audit --depth full").assert_status("in_sync").assert_field("hashed", 30);
    let stamps = [
        ("p1", couchbase.put_document("p1", r#"{"price": 7}"#)),
        ("new", couchbase.put_document("new", r#"{"price": 7}"#)),
    ];
    couchbase.delete_document("p2");
    let output = env.run("repair").assert_status("repaired").assert_findings(&[
        "p1 stale repaired",
        "new missing repaired",
        "p2 orphaned repaired",
    ]);
    assert!(output.findings.iter().all(|finding| !finding["fields"].to_string().contains("meta")));

    let list_meta_fields = |copy: &Value| {
        let mut fields = Vec::from_iter(copy["meta"].as_object().unwrap().keys().cloned());
        fields.sort();
        fields
    };
    for (key, cas) in stamps {
        let (copy, revision) = (env.get_copy(key), if key == "new" { 1 } else { 2 });
        assert_eq!(
            (&copy["doc"], &copy["meta"]["id"], &copy["meta"]["cas"]),
            (&json!({"price": 7}), &json!(key), &json!(cas))
        );
        assert_eq!(copy["meta"]["rev"], format!("{revision}-{cas:016x}0000000002000000"));
        assert_eq!(list_meta_fields(&copy), list_meta_fields(&env.get_copy("p0")));
    }
    couchbase.load_documents(&env, [create_product(1)]);
    env.list_copies();
    env.run("audit --depth stamps").assert_status("in_sync").assert_field("settled", 0);
}

#[test]
fn a_change_of_only_the_metadata_is_not_drift() {
    let (env, couchbase) = create_connector_environment(5, create_fixture);
    couchbase.put_document("p1", create_product(1).1.to_string());
    env.run("repair --depth full").assert_status("in_sync").assert_field("unchanged", 1);
    assert_eq!(env.get_write_count(), 5);
}

#[test]
fn each_document_structure_of_the_connector_is_audited_and_repaired() {
    // The connector turns the source's 0.10000000000000001 into a double, unless it copies the bytes.
    for (options, number, shape) in [
        ("metadata_field = ''", "0.1", r#"{"doc": {CONTENT}}"#),
        ("content_at_top_level = true, metadata_field = 'cb'", "0.1", r#"{CONTENT, "cb": {"id": "any"}}"#),
        ("content_at_top_level = true, metadata_field = ''", "0.10000000000000001", "{CONTENT}"),
    ] {
        let (env, couchbase) = create_connector_environment(0, create_fixture);
        env.remove_job_key("index.version")
            .set_job_keys(&format!("document = {{{options}, wrap_counters = true}}"));
        let format_copy = |content: &str| shape.replace("CONTENT", content);
        couchbase.put_documents([("a", r#"{"n": 0.10000000000000001}"#), ("hits", "41")]);
        env.index_documents(
            1,
            [
                ("a".into(), format_copy(&format!(r#""n": {number}"#))),
                ("hits".into(), format_copy(r#""value": 41"#)),
            ],
        );
        env.run("audit").assert_status("in_sync").assert_field("depth", "full").assert_field("hashed", 2);

        couchbase.put_document("hits", "42");
        env.run("repair").assert_status("repaired").assert_findings(&["hits mismatched repaired"]);
        let mut written = env.get_copy("hits");
        if let Some(meta) = written.get_mut("cb") {
            assert_eq!(std::mem::replace(meta, json!({"id": "any"}))["id"], "hits");
        }
        assert_eq!(written, format_copy(r#""value": 42"#).parse::<Value>().unwrap());
    }
}

#[test]
fn a_documents_own_field_with_the_name_of_the_metadata_is_compared() {
    let (env, couchbase) = create_connector_environment(0, create_fixture);
    env.set_job_keys("document.content_at_top_level = true");
    let with_own_meta = |tag| json!({"meta": {"id": "x", "tag": tag}});
    let with_connector_meta = |key| json!({"meta": build_connector_copy(key, &json!({}), 1)["meta"]});
    let cases = [
        ("same", with_own_meta(1), with_own_meta(1)),
        ("plain", json!({}), with_connector_meta("plain")),
        ("changed", with_own_meta(2), with_own_meta(1)),
        ("added", with_own_meta(1), with_connector_meta("added")),
        ("removed", json!({}), with_own_meta(1)),
    ];
    couchbase.put_documents(cases.iter().map(|(key, source, _)| (key, source.to_string())));
    env.index_documents(1, cases.iter().map(|(key, _, copy)| ((*key).into(), copy.to_string())));
    env.run_without_report("explain", "changed").assert_exit_code(1).assert_output_contains("meta.tag");
    env.run_without_report("explain", "plain").assert_exit_code(0).assert_output_contains("volatile");
    env.run("repair --depth full --trust-job").assert_status("repaired").assert_findings(&[
        "added stale repaired",
        "changed stale repaired",
        "removed stale repaired",
    ]);
    assert_eq!([env.get_copy("added"), env.get_copy("changed")], [with_own_meta(1), with_own_meta(2)]);
    assert_eq!(env.get_copy("removed")["meta"]["id"], "removed");
    env.run("audit --depth full").assert_status("in_sync");
}

#[test]
fn fields_and_routing_refer_to_the_document_and_ignore_refers_to_the_copy() {
    let (env, couchbase) = create_connector_environment(0, create_fixture);
    env.set_job_keys("index.routing = 'seller'\ndocument = {fields = ['price'], ignore = ['doc.rank']}");
    let cas = couchbase.put_document("a", r#"{"price": 2, "seller": "s1", "cost": 1}"#);
    env.put_copy_at(
        1,
        Some("s1"),
        "a",
        1,
        build_connector_copy("a", &json!({"price": 1, "rank": 9}), cas - 1),
    );
    let output = env.run("repair").assert_status("repaired").assert_findings(&["a stale repaired"]);
    assert_eq!(
        (&output.findings[0]["fields"], env.list_copies()),
        (&json!(["doc.price"]), vec!["1 s1 a".to_owned()])
    );
    let copy = search::get_json(&format!("{}/_doc/a?routing=s1", env.get_index_name(1)));
    assert_eq!(copy["_source"]["doc"], json!({"price": 2, "rank": 9}));
}

#[test]
fn a_job_that_omits_the_envelope_or_a_field_is_refused() {
    let (env, couchbase) = create_connector_environment(30, create_fixture);
    couchbase.put_document("p1", "{}");
    env.set_job_keys("document.fields = ['name', 'price']")
        .run("repair")
        .assert_status("drift")
        .assert_output_contains("`doc.seller`");
    env.remove_job_key("document")
        .run("repair")
        .assert_status("drift")
        .assert_field("refusals.0.guard", "projection");
    assert_eq!(env.get_write_count(), 30);
}

#[test]
fn sync_and_rebuild_write_the_envelope_too() {
    let (env, couchbase) = create_connector_environment(5, create_fixture);
    let cas = couchbase.put_documents([("p1", "{}"), ("p2", "{}"), ("hits", "7")]);
    let assert_up_to_date = |key: &str, cas: u64| {
        let copy = search::get_json(&format!("{}/_doc/{key}", env.name))["_source"].take();
        assert_eq!(
            [&copy["doc"], &copy["meta"]["cas"], &copy["meta"]["revSeqno"]],
            [&json!({}), &json!(cas), &json!(2)]
        );
    };
    env.start_with_input("sync", b"p1\np3\nhits\n")
        .wait()
        .assert_status("repaired")
        .assert_field("outcomes.repaired", 1);
    assert_up_to_date("p1", cas[0]);
    env.run("rebuild").assert_status("in_sync").assert_field("rebuild.loaded", 5);
    assert_up_to_date("p2", cas[1]);
}

#[test]
fn a_go_dcp_index_has_raw_bodies_and_no_stamp() {
    let env = TestEnvironment::new();
    let couchbase = create_fixture(&env);
    env.set_job_keys("index.versioning = 'internal'\nrepair.orphans = 'delete'");
    let documents = Vec::from_iter((0..30).map(create_product).map(|(key, body)| (key, body.to_string())));
    couchbase.put_documents(documents.clone());
    env.index_documents(1, documents);
    env.run("audit").assert_status("in_sync").assert_field("depth", "full").assert_field("hashed", 30);

    couchbase.put_documents([("p1", r#"{"price": 9007199254740993}"#), ("new", "{}"), ("hits", "7")]);
    couchbase.delete_document("p2");
    env.run("repair").assert_status("repaired").assert_findings(&[
        "p1 mismatched repaired",
        "new missing repaired",
        "p2 orphaned repaired",
    ]);
    assert_eq!(env.get_copy("p1"), json!({"price": 9_007_199_254_740_993_u64}));
}

#[test]
fn both_formats_of_cbexport_are_compared_without_the_fields_that_it_adds() {
    let env = TestEnvironment::new();
    env.remove_job_key("source").set_job_keys(
        "source = {kind = 'file', path = 'export', id = 'cb_key', cbexport = {scope_field = 'cb_scope', scope = 'sales', collection_field = 'cb_col', collection = 'products'}}
         index.versioning = 'internal'
         document.envelope = 'couchbase-connector'",
    );
    let copies = (0..4)
        .map(create_product)
        .map(|(key, body)| (key.clone(), build_connector_copy(&key, &body, 1).to_string()));
    env.index_documents(1, copies);
    let format_record = |(key, mut body): (String, Value), collection: &str| {
        (body["cb_key"], body["cb_scope"], body["cb_col"]) = (key.into(), "sales".into(), collection.into());
        body.to_string()
    };
    let records = [
        format_record(create_product(0), "products"),
        format_record(create_product(0), "orders"),
        format_record(create_product(1), "products"),
        format_record(("p2".into(), json!({})), "products"),
        format_record(create_product(3), "orders"),
        format_record(("_connector:cbes:1".into(), json!({})), "products"),
    ];
    for export in [records.join("\n") + "\n", format!("[\n{}\n]\n", records.join(",\n"))] {
        env.write_file("export", export);
        env.run("audit")
            .assert_status("drift")
            .assert_field("source_count", 3)
            .assert_findings(&["p2 mismatched found", "p3 orphaned found"]);
    }
    env.set_job_keys("repair.orphans = 'ignore'").run("audit").assert_findings(&["p2 mismatched found"]);
    env.set_job_keys("source.cbexport = {scope_field = 'scope'}")
        .run("audit")
        .assert_status("incomplete")
        .assert_output_contains("no string at `scope`");
}
