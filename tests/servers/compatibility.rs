//! Indices that alter `_source`, hide data or prevent conditional writes.
//!
//! If the test server lacks a feature, a proxy adds the metadata that a server with the feature would report.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::common::run_in_directory;
use crate::support::{Proxy, Reply, TestEnvironment, create_product, search};

/// Whether the server can create an index with `body`. The index is deleted again.
pub fn can_create_index(body: &Value) -> bool {
    let index = format!("probe{}", fastrand::u64(..));
    search::send_request("PUT", &index, body.to_string());
    search::send_request("DELETE", &index, String::new()).0 == 200
}

/// Applies `edit` to the settings and aliases that the server reports for the environment's index.
pub fn edit_index_metadata(
    env: &Arc<TestEnvironment>,
    edit: impl Fn(&mut Value) + Send + Sync + 'static,
) -> Proxy {
    Proxy::intercept_all(env, move |env, request| match request.path.contains("flat_settings") {
        true => request.forward_and_edit(|reply| edit(&mut reply[env.get_index_name(1)])),
        false => request.forward(),
    })
}

fn create_environment_with_source(source: Value) -> Arc<TestEnvironment> {
    let env = TestEnvironment::with_index(json!({"mappings": {"_source": source}}));
    env.load_documents((0..3).map(create_product));
    env
}

fn assert_only_counts_allowed(env: &TestEnvironment, reason: &str) {
    for line in ["audit --depth stamps", "audit --depth full", "repair"] {
        env.run(line).assert_usage_error(&[reason, "--depth counts"]);
    }
    env.run("audit --depth counts").assert_status("in_sync").assert_field("index_count", 3);
    for (command, id) in [("check", ""), ("explain", "p0")] {
        run_in_directory(env.directory.path(), &format!("{command} {} {id}", env.write_job_file()))
            .assert_exit_code(2)
            .assert_output_contains(reason);
    }
}

#[test]
fn an_index_with_no_source_can_only_be_counted() {
    assert_only_counts_allowed(
        &create_environment_with_source(json!({"enabled": false})),
        "disables `_source`",
    );
}

#[test]
fn an_index_with_a_synthetic_or_derived_source_can_only_be_counted() {
    let settings =
        [json!({"index.mapping.source.mode": "synthetic"}), json!({"index.derived_source.enabled": true})];
    let real = settings.map(|settings| json!({"settings": settings})).into_iter().find(can_create_index);
    let env = TestEnvironment::with_index(real.clone().unwrap_or(json!({})));
    env.load_documents((0..3).map(|n| (format!("p{n}"), json!({"sizes": [3, 1, 1]}))));
    let _proxy = real
        .is_none()
        .then(|| edit_index_metadata(&env, |index| index["settings"]["index.mode"] = "logsdb".into()));
    assert_only_counts_allowed(&env, "synthetic or derived");
}

#[test]
fn an_excluded_field_is_not_compared_and_is_written_only_from_the_source() {
    let env = create_environment_with_source(json!({"excludes": ["pri*"]}));
    env.run("audit").assert_usage_error(&["excludes `price` from `_source`", "document.volatile"]);
    env.set_job_keys("document.ignore = ['price']").run("audit --depth full").assert_status("in_sync");
    env.run("repair").assert_usage_error(&["`price`", "erase"]);

    env.remove_job_key("document.ignore").set_job_keys("document.volatile = ['price']");
    run_in_directory(env.directory.path(), &format!("check --repair {}", env.write_job_file()))
        .assert_exit_code(0)
        .assert_output_contains("✓ hazard");
    env.put_row("p0", 2, json!({"name": "new", "price": 70}));
    env.put_row("p1", 2, json!({"name": "has no price"}));
    env.run("repair")
        .assert_status("drift")
        .assert_findings(&["p0 stale repaired", "p1 stale failed"])
        .assert_output_contains("`price` is excluded from `_source` and missing from the source document");
    search::send_json("POST", &format!("{}/_refresh", env.name), &Value::Null);
    let count_priced =
        |price| search::get_json(&format!("{}/_count?q=price:{price}", env.name))["count"].take();
    assert_eq!([count_priced(70), count_priced(1)], [1, 1]);
}

#[test]
fn a_source_allow_list_requires_document_fields() {
    let env = create_environment_with_source(json!({"includes": ["name", "price"]}));
    env.run("audit").assert_usage_error(&["document.fields"]);
    env.set_job_keys("document.fields = ['name', 'price']").run("audit").assert_usage_error(&["`seller`"]);
    env.set_job_keys("document.ignore = ['seller']").run("audit --depth full").assert_status("in_sync");
    env.run("repair").assert_usage_error(&["`seller`", "erase"]);
}

#[test]
fn vectors_are_incompatible_only_if_the_server_excludes_them() {
    let vector = json!({"mappings": {"properties": {"v": {"type": "dense_vector", "dims": 2}}}});
    let mut kept = vector.clone();
    kept["settings"] = json!({"index.mapping.exclude_source_vectors": false});
    let plain = json!({"mappings": {"properties": {"v": {"type": "float"}}}});
    for body in [vector, kept, plain].into_iter().filter(can_create_index) {
        let env = TestEnvironment::with_index(body);
        env.load_documents([("a".to_owned(), json!({"n": 1, "v": [0.5, 0.25]}))]);
        if env.get_copy("a")["v"].is_null() {
            env.run("audit").assert_usage_error(&["vectors `v`"]);
            env.set_job_keys("document.volatile = ['v']");
        }
        env.run("audit --depth full").assert_status("in_sync");
        env.put_row("a", 2, json!({"n": 2, "v": [0.25, 0.5]}));
        env.run("repair").assert_status("repaired");
    }
}

fn assert_audit_only(env: &TestEnvironment, reason: &str) {
    env.put_row("new", 1, "{}");
    env.run("audit")
        .assert_status("drift")
        .assert_findings(&["new missing found"])
        .assert_field("next_command", Value::Null);
    env.run("repair").assert_usage_error(&[reason]);
}

#[test]
fn a_data_stream_is_audited_and_not_repaired() {
    let (env, event) = (TestEnvironment::new(), json!({"@timestamp": "2024-05-01T00:00:00Z"}));
    env.set_job_keys("index.versioning = 'internal'").load_documents([("a".to_owned(), event.clone())]);
    let stream = format!("stream-{}", env.name);
    let paths = ["_index_template", "_data_stream"].map(|api| format!("{api}/{stream}"));
    search::send_request(
        "PUT",
        &paths[0],
        json!({"index_patterns": [stream], "data_stream": {}}).to_string(),
    );
    let _proxy = if search::send_request("PUT", &paths[1], String::new()).0 == 200 {
        search::send_json("PUT", &format!("{stream}/_create/a?refresh=true"), &event);
        env.set_job_keys(&format!("index.alias = '{stream}'"));
        None
    } else {
        Some(edit_index_metadata(&env, |index| index["data_stream"] = "logs".into()))
    };
    assert_audit_only(&env, "data stream");
    paths.iter().rev().for_each(|path| drop(search::send_request("DELETE", path, String::new())));
}

#[test]
fn an_index_with_no_sequence_numbers_is_audited_and_not_repaired() {
    let env = TestEnvironment::with_products(3);
    let _proxy = edit_index_metadata(&env, |index| {
        index["settings"]["index.disable_sequence_numbers"] = "true".into()
    });
    assert_audit_only(&env, "sequence numbers");
}

#[test]
fn a_copy_without_a_sequence_number_is_never_written_unconditionally() {
    let env = TestEnvironment::with_products(3);
    env.set_job_keys("index.versioning = 'internal'").put_row("p0", 2, "{}");
    let _proxy = Proxy::intercept_all(&env, |_, request| match request.path.starts_with("/_mget") {
        true => request.forward_and_edit(|reply| {
            reply["docs"].as_array_mut().unwrap().iter_mut().for_each(|doc| doc["_seq_no"] = (-2).into())
        }),
        false => request.forward(),
    });
    env.run("repair")
        .assert_status("drift")
        .assert_findings(&["p0 mismatched failed"])
        .assert_output_contains("returns no `_seq_no`");
    assert_eq!(env.get_write_count(), 3);
}

/// An index of three products whose `setting` names a pipeline.
struct PipelineFixture {
    env: Arc<TestEnvironment>,
    /// Set if the server has no processors. It then runs an empty pipeline, and the proxy reports the definition.
    proxy: Option<Proxy>,
}

impl PipelineFixture {
    fn new(setting: &str, processors: Value) -> Self {
        let (env, definition) = (TestEnvironment::new(), json!({"processors": processors}));
        let path = format!("_ingest/pipeline/{}", env.name);
        let proxy = (search::send_request("PUT", &path, definition.to_string()).0 != 200).then(|| {
            search::send_json("PUT", &path, &json!({"processors": []}));
            Proxy::intercept_all(&env, move |env, request| match request.path.starts_with("/_ingest") {
                true => request.forward_and_edit(|reply| reply[&env.name] = definition.clone()),
                false => request.forward(),
            })
        });
        search::send_json(
            "PUT",
            &format!("{}/_settings", env.get_index_name(1)),
            &json!({setting: env.name}),
        );
        env.load_documents((0..3).map(create_product));
        Self { env, proxy }
    }
}

impl Drop for PipelineFixture {
    fn drop(&mut self) {
        search::send_request("DELETE", &self.env.get_index_name(1), String::new());
        search::send_request("DELETE", &format!("_ingest/pipeline/{}", self.env.name), String::new());
    }
}

#[test]
fn a_field_that_a_pipeline_sets_must_be_excluded_from_comparison() {
    for setting in ["default_pipeline", "final_pipeline"] {
        let fixture = PipelineFixture::new(
            setting,
            json!([{"set": {"field": "seen", "value": "{{_ingest.timestamp}}"}}]),
        );
        let env = &fixture.env;
        env.run("audit").assert_usage_error(&["ingest pipeline", "changes `seen`", "document.ignore"]);
        env.set_job_keys("document.ignore = ['seen']").put_row("p0", 2, "{}");
        env.run("repair --depth full").assert_status("repaired").assert_findings(&["p0 stale repaired"]);
        assert_eq!(env.get_copy("p0")["seen"].is_string(), fixture.proxy.is_none());
    }
}

#[test]
fn a_script_processor_requires_trust_and_a_changed_id_blocks_repair_even_with_it() {
    let script =
        PipelineFixture::new("default_pipeline", json!([{"script": {"source": "ctx.price = ctx.price"}}]));
    script.env.run("audit").assert_usage_error(&["may change any field", "index.trust_pipelines"]);
    script
        .env
        .set_job_keys("index.trust_pipelines = true")
        .run("repair --depth full")
        .assert_status("in_sync");
    script
        .env
        .remove_job_key("index.trust_pipelines")
        .set_job_keys("index.pipeline = '{name}'")
        .run("audit")
        .assert_status("in_sync");

    let renaming =
        PipelineFixture::new("default_pipeline", json!([{"set": {"field": "_id", "value": "p{{price}}"}}]));
    renaming
        .env
        .set_job_keys("index.trust_pipelines = true")
        .run("audit --depth full")
        .assert_status("in_sync");
    renaming.env.run("repair").assert_usage_error(&["index, id, routing or version"]);
}

#[test]
fn an_unreadable_pipeline_is_assumed_to_change_any_field() {
    let fixture = PipelineFixture::new("default_pipeline", json!([]));
    fixture.env.run("audit").assert_status("in_sync");
    let _proxy =
        Proxy::intercept_all(&fixture.env, |_, request| match request.path.starts_with("/_ingest") {
            true => Reply::error(403, "security_exception"),
            false => request.forward(),
        });
    fixture.env.run("audit").assert_usage_error(&["may change any field"]);
}

#[test]
fn a_document_that_a_processor_rejects_fails_alone_and_is_not_quoted() {
    let mut fixture = PipelineFixture::new(
        "default_pipeline",
        json!([{"fail": {"if": "ctx.card != null", "message": "{{card}}"}}]),
    );
    if fixture.proxy.is_some() {
        let error = json!({"type": "fail_processor_exception", "reason": "4111", "header": {"processor_type": "fail"}});
        fixture.proxy = Some(Proxy::intercept_all(&fixture.env, move |_, request| match request.is_bulk() {
            true => request.forward_and_edit(|reply| {
                let items = reply["items"].as_array_mut().unwrap().iter_mut();
                for item in items.filter(|item| item["index"]["_id"] == "bad") {
                    item["index"] = json!({"status": 500, "error": error});
                }
            }),
            false => request.forward(),
        }));
    }
    fixture.env.put_row("bad", 1, r#"{"card": "4111"}"#);
    fixture.env.put_row("good", 1, "{}");
    let output = fixture
        .env
        .run("repair")
        .assert_status("drift")
        .assert_findings(&["bad missing failed", "good missing repaired"]);
    assert!(output.findings.iter().all(|finding| !finding["detail"].to_string().contains("4111")));
}
