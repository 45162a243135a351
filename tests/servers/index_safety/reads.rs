//! Settings and documents that could make a read miss documents of the index.

use serde_json::{Value, json};

use crate::common::run_in_directory;
use crate::compatibility::{can_create_index, edit_index_metadata};
use crate::support::{Proxy, Reply, TestEnvironment, create_product, search};

#[test]
fn a_zero_index_timeout_is_a_job_error() {
    TestEnvironment::new()
        .set_job_keys("index.timeout = '0s'")
        .run("audit")
        .assert_usage_error(&["timeout", "positive"]);
}

#[test]
fn writes_since_the_last_refresh_are_scanned_and_counted() {
    for interval in ["-1", "30s"] {
        let env = TestEnvironment::with_index(json!({"settings": {"refresh_interval": interval}}));
        env.set_job_keys("index.versioning = 'internal'").load_documents((0..3).map(create_product));
        let put_unrefreshed =
            |id: &str| search::send_json("PUT", &format!("{}/_doc/{id}", env.get_index_name(1)), &json!({}));
        put_unrefreshed("new");
        env.put_row("new", 1, "{}");
        env.run("audit --depth counts").assert_status("in_sync").assert_field("index_count", 4);
        ["p0", "orphan"].into_iter().for_each(|id| _ = put_unrefreshed(id));
        env.run("audit --depth full")
            .assert_status("drift")
            .assert_findings(&["p0 mismatched found", "orphan orphaned found"]);
    }
}

#[test]
fn sync_deletes_a_routed_copy_that_is_not_searchable_yet() {
    for interval in ["-1", "10m"] {
        let env = TestEnvironment::with_index(json!({"settings": {"refresh_interval": interval}}));
        env.set_job_keys("index.routing = 'seller'\nrepair.orphans = 'delete'").put_row("kept", 1, "{}");
        let path = format!("{}/_doc/gone?routing=a", env.get_index_name(1));
        search::send_json("PUT", &path, &json!({"seller": "a"}));
        env.start_with_input("sync --timeout 1m", b"gone\n")
            .wait()
            .assert_status("repaired")
            .assert_findings(&["gone orphaned repaired"]);
        assert_eq!(search::get_json(&path)["found"], false);
    }
}

#[test]
fn a_write_outside_the_alias_filter_is_retracted_under_a_slow_refresh() {
    let env = TestEnvironment::with_index(
        json!({"alias": {"filter": {"term": {"shop": 1}}}, "settings": {"refresh_interval": -1}}),
    );
    env.load_documents([("mine".to_owned(), json!({"shop": 1}))]);
    env.put_row("theirs", 1, r#"{"shop": 2}"#);
    env.run("repair").assert_status("drift").assert_findings(&["theirs missing failed"]);
    assert_eq!(env.get_copy("theirs"), Value::Null);
}

#[test]
fn an_index_with_the_default_refresh_interval_is_not_refreshed() {
    let env = TestEnvironment::with_products(3);
    let _proxy = Proxy::intercept_all(&env, |_, request| {
        assert!(
            !request.path.contains("refresh=") && !request.path.contains("/_refresh"),
            "{}",
            request.path
        );
        request.forward()
    });
    env.run("audit --depth full").assert_status("in_sync");
}

#[test]
fn a_default_search_pipeline_hides_no_document() {
    let env = TestEnvironment::with_products(5);
    env.execute_sql("delete from {name} where id = 'p4'");
    let path = format!("_search/pipeline/{}", env.name);
    let pipeline =
        json!({"request_processors": [{"filter_query": {"query": {"range": {"price": {"lt": 2}}}}}]});
    // Elasticsearch has no search pipelines, and rejects the parameter that turns them off.
    if search::send_request("PUT", &path, pipeline.to_string()).0 == 200 {
        search::send_json(
            "PUT",
            &format!("{}/_settings", env.get_index_name(1)),
            &json!({"index.search.default_pipeline": env.name}),
        );
    }
    let (counts, full) = (env.run("audit --depth counts"), env.run("audit --depth full"));
    search::send_request("DELETE", &path, String::new());
    counts.assert_field("index_count", 5);
    full.assert_status("drift").assert_findings(&["p4 orphaned found"]).assert_field("settled", 0);
}

#[test]
fn a_copy_that_is_not_valid_json_is_a_finding_and_the_rest_get_a_verdict() {
    let env = TestEnvironment::with_index(json!({"settings": {"number_of_shards": 1}}));
    env.set_job_keys("index.versioning = 'internal'").load_documents((0..150).map(create_product));
    let utf_16 = Vec::from_iter(create_product(7).1.to_string().encode_utf16().flat_map(u16::to_le_bytes));
    for (id, body) in [("p7", utf_16), ("p8", br#"{"name": "x" /* comment */}"#.to_vec())] {
        let request = search::HTTP.put(format!("{}/{}/_doc/{id}", search::get_url(), env.get_index_name(1)));
        assert!(
            request
                .header("content-type", "application/json")
                .body(body)
                .send()
                .unwrap()
                .status()
                .is_success()
        );
    }
    env.put_copy("p9", 1, "{}");
    env.write_file("ids", String::from_iter((0..150).map(|n| format!("p{n}\n"))));
    for flags in ["--depth full", "--depth full --partition 0/1", "--ids ids"] {
        let output =
            env.run(&format!("audit {flags}")).assert_status("drift").assert_field("index_count", 150);
        let mut ids = Vec::from_iter(output.findings.iter().map(|finding| finding["id"].as_str().unwrap()));
        ids.sort_unstable();
        assert_eq!(ids, ["p7", "p8", "p9"], "{}", output.format_output());
    }
}

#[test]
fn a_columnar_index_can_only_be_counted() {
    let columnar = json!({"settings": {"index.mode": "columnar"}});
    let is_supported = can_create_index(&columnar);
    let env = TestEnvironment::with_index(if is_supported { columnar } else { json!({}) });
    env.set_job_keys("index.versioning = 'internal'").load_documents((0..3).map(create_product));
    let _proxy = (!is_supported)
        .then(|| edit_index_metadata(&env, |index| index["settings"]["index.mode"] = "columnar".into()));
    env.run("audit").assert_usage_error(&["`index.mode` is `columnar`", "--depth counts"]);
    env.run("audit --depth counts").assert_status("in_sync");
}

#[test]
fn a_semantic_field_is_recognised_and_a_sparse_vector_on_opensearch_is_stored() {
    let env = TestEnvironment::with_products(3);
    // The test servers have no machine learning plugins, and so none of these types.
    let _proxy = Proxy::intercept_all(&env, |env, request| match &request.path {
        path if path.ends_with("/_mapping") => request.forward_and_edit(|reply| {
            let properties = &mut reply[env.get_index_name(1)]["mappings"]["properties"];
            (properties["name"], properties["tokens"]) =
                (json!({"type": "semantic"}), json!({"type": "sparse_vector"}));
        }),
        _ => request.forward(),
    });
    let output = env.run_without_report("check", "").assert_output_contains("semantic fields `name`");
    let is_opensearch = search::get_json("")["version"]["distribution"] == "opensearch";
    assert!(!is_opensearch || !output.stdout.contains("`tokens`"), "{}", output.format_output());
}

#[test]
fn check_and_init_work_on_an_index_with_no_sequence_numbers() {
    let body = json!({"settings": {"index.disable_sequence_numbers": true}});
    let is_supported = can_create_index(&body);
    let env = TestEnvironment::with_index(if is_supported { body } else { json!({}) });
    env.set_job_keys("index.versioning = 'internal'").load_documents((0..40).map(create_product));
    env.execute_sql("update {name} set version = 100");
    let proxy = Proxy::intercept_all(&env, move |env, request| match () {
        () if is_supported => request.forward(),
        () if request.body_contains(r#""_seq_no""#) => Reply::error(400, "illegal_argument_exception"),
        () if request.path.contains("flat_settings") => request.forward_and_edit(|reply| {
            reply[env.get_index_name(1)]["settings"]["index.disable_sequence_numbers"] = "true".into();
        }),
        () => request.forward(),
    });
    env.run_without_report("check", "").assert_exit_code(0).assert_output_contains("no sequence numbers");
    env.run("audit --depth full").assert_status("in_sync");
    let (name, postgres) = (&env.name, crate::support::get_server_url("TRUEUP_TEST_POSTGRES"));
    let command_line =
        format!("init --source {postgres} --table {name} --index {} --alias {name}", proxy.url);
    run_in_directory(env.directory.path(), &command_line).assert_exit_code(0);
}

#[test]
fn field_level_security_on_opensearch_is_detected_where_the_role_can_be_read() {
    let env = TestEnvironment::with_products(3);
    // The test servers have no security plugin, so the proxy emulates OpenSearch's.
    let _proxy = Proxy::intercept_all(&env, |env, request| {
        let permission =
            json!({"index_patterns": [format!("{}*", env.name)], "fls": ["~cost"], "masked_fields": []});
        let body = match request.path.as_str() {
            "/" => json!({"version": {"distribution": "opensearch"}}),
            "/_plugins/_security/authinfo" => json!({"roles": ["reader"]}),
            "/_plugins/_security/api/roles/reader" => json!({"reader": {"index_permissions": [permission]}}),
            _ => {
                let mut reply = request.forward()?;
                reply.headers.remove("x-elastic-product");
                return Some(reply);
            }
        };
        Some(Reply { status: 200, headers: Default::default(), body: body.to_string().into() })
    });
    env.set_job_keys("document.ignore = ['cost']")
        .run("repair")
        .assert_usage_error(&["field-level security hides `cost`"]);
}

#[test]
fn listed_ids_are_audited_when_the_size_sample_fails() {
    let env = TestEnvironment::with_products(40);
    let _proxy = Proxy::intercept_all(&env, |_, request| match request.body_contains("random_score") {
        true => Reply::error(400, "search_phase_execution_exception"),
        false => request.forward(),
    });
    let ids = String::from_iter((0..40).map(|n| format!("p{n}\n")));
    env.start_with_input("audit --ids -", ids.as_bytes())
        .wait()
        .assert_status("in_sync")
        .assert_output_contains("without a sample");
}
