//! `rebuild`.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};

use crate::common::wait_until;
use crate::support::couchbase::CouchbaseFixture;
use crate::support::proxy::Request;
use crate::support::{Proxy, Reply, TestEnvironment, create_product, get_server_url, search};

/// The definition of the alias on each of its indices.
pub fn get_alias_definitions(env: &TestEnvironment) -> BTreeMap<String, Value> {
    let indices = search::get_json(&format!("_alias/{}", env.name)).as_object().unwrap().clone();
    indices.into_iter().map(|(index, mut entry)| (index, entry["aliases"][&env.name].take())).collect()
}

pub fn get_alias_document(env: &TestEnvironment, id: &str) -> Value {
    search::get_json(&format!("{}/_doc/{id}", env.name))["_source"].take()
}

#[track_caller]
pub fn assert_alias_unchanged(env: &TestEnvironment) {
    let indices = search::get_json(&format!("{}-*/_alias", env.name));
    assert_eq!(Vec::from_iter(indices.as_object().unwrap().keys().cloned()), [env.get_index_name(1)]);
    assert!(get_alias_definitions(env).contains_key(&env.get_index_name(1)));
}

pub fn is_swap(request: &Request) -> bool {
    request.path.starts_with("/_aliases")
}

#[test]
fn the_new_index_has_the_old_definition_and_the_printed_command_reverts_the_swap() {
    let alias = json!({"filter": {"range": {"price": {"gte": 0}}}, "routing": "r", "is_write_index": true});
    let settings = json!({"number_of_shards": 3, "refresh_interval": "700ms", "max_result_window": 20_000});
    let mappings = json!({"dynamic": false, "properties": {"price": {"type": "integer"}}});
    let env =
        TestEnvironment::with_index(json!({"alias": alias, "settings": settings, "mappings": mappings}));
    for (id, body) in (0..5).map(create_product) {
        env.put_row(&id, 1, &body);
        env.put_copy_at(1, Some("r"), &id, 9, &body);
    }
    env.run("audit").assert_status("drift").assert_field("drift.ahead", 5);
    let (before, load_settings) = (get_alias_definitions(&env), Arc::new(Mutex::new(Value::Null)));
    let recorded_settings = load_settings.clone();
    let _proxy = Proxy::intercept_once(&env, Request::is_bulk, move |env, request| {
        *recorded_settings.lock().unwrap() = search::get_json(&format!("{}-2*/_settings", env.name));
        request.forward()
    });

    let output = env
        .run("rebuild")
        .assert_status("in_sync")
        .assert_field("rebuild.loaded", 5)
        .assert_field("rebuild.old_index", env.get_index_name(1));
    let new = output.get_field("rebuild.new_index").as_str().unwrap();
    assert_eq!(
        get_alias_definitions(&env),
        [(new.to_owned(), before[&env.get_index_name(1)].clone())].into()
    );
    assert_eq!(load_settings.lock().unwrap()[new]["settings"]["index"]["refresh_interval"], "-1");
    let [old, new] = [&env.get_index_name(1), new].map(|index| {
        let mut definition = search::get_json(index)[index].take();
        let settings = definition["settings"]["index"].as_object_mut().unwrap();
        settings.retain(|key, _| !["uuid", "creation_date", "provided_name"].contains(&key.as_str()));
        [definition["settings"].take(), definition["mappings"].take()]
    });
    assert_eq!(new, old);
    env.run("audit --depth full").assert_status("in_sync");

    let back_command = output.get_field("rebuild.back_command").as_str().unwrap();
    assert!(output.stdout.contains(back_command));
    std::process::Command::new("sh").args(["-c", back_command]).env("no_proxy", "*").output().unwrap();
    assert_eq!(get_alias_definitions(&env), before);
}

#[test]
fn a_mapping_file_defines_the_new_index_and_a_rejected_document_prevents_the_swap() {
    let env = TestEnvironment::with_products(20);
    env.write_file("invalid.json", r#"{"properties": {"price": {"type": "no_such_type"}}}"#);
    env.run("rebuild --mapping invalid.json")
        .assert_status("incomplete")
        .assert_output_contains("no_such_type");
    env.write_file("truncated.json", "{");
    env.run("rebuild --mapping truncated.json").assert_usage_error(&["truncated.json", "not a JSON object"]);

    env.put_row("big", 1, json!({"price": 1_000}));
    env.write_file(
        "new.json",
        r#"{"settings": {"number_of_shards": 1}, "mappings": {"properties": {"price": {"type": "byte"}}}}"#,
    );
    let output = env
        .run("rebuild --mapping new.json")
        .assert_status("drift")
        .assert_findings(&["big missing failed"])
        .assert_field("rebuild.swapped", false);
    assert_alias_unchanged(&env);
    env.run_next_command(&output)
        .assert_status("drift")
        .assert_findings(&["big missing failed"])
        .assert_field("rebuild.swapped", true);
    let definition = search::get_json(&env.name).as_object().unwrap().values().next().unwrap().clone();
    assert_eq!(definition["mappings"]["properties"]["price"]["type"], "byte");
    assert_eq!(definition["settings"]["index"]["number_of_shards"], "1");
}

#[test]
fn an_empty_or_much_smaller_source_prevents_the_swap() {
    let env = TestEnvironment::with_products(100);
    env.execute_sql("create temp table kept as select * from {name} limit 60; truncate {name}");
    env.run("rebuild --allow-deletes 100")
        .assert_status("drift")
        .assert_output_contains("the source is empty")
        .assert_field("next_command", json!(null));
    env.execute_sql("insert into {name} select * from kept");
    let output =
        env.run("rebuild").assert_status("drift").assert_field("refusals.0.lifted_by", "--allow-deletes 40");
    assert_alias_unchanged(&env);
    env.run_next_command(&output).assert_status("in_sync").assert_field("index_count", 60);
}

#[test]
fn only_an_alias_with_one_index_can_be_rebuilt() {
    let env = TestEnvironment::with_products(1);
    env.add_index(2, json!({}));
    env.run("rebuild").assert_usage_error(&["has 2 indices"]);
    env.set_job_keys("index.alias = '{name}-1'").run("rebuild").assert_usage_error(&["is an index"]);
}

#[test]
fn an_export_with_as_of_is_refused() {
    let env = TestEnvironment::with_products(1);
    env.write_file("export", r#"{"id": "p0", "v": 1, "at": "2024-03-01T00:00:00Z"}"#);
    env.remove_job_key("source").set_job_keys(
        "source = {kind = 'file', path = 'export', id = 'id', version = 'v', updated_at = 'at', as_of = 2024-03-02T00:00:00Z, authoritative = true}
         index.updated_at = 'at'",
    );
    env.run("rebuild").assert_usage_error(&["source.as_of"]);
    assert_alias_unchanged(&env);
}

#[test]
fn a_job_that_would_lose_a_routing_or_a_field_is_refused_and_one_that_changes_content_is_not() {
    let env = TestEnvironment::with_products(30);
    env.put_row("routed", 2, json!({"seller": "s1", "rare": 1}));
    env.put_copy_at(1, Some("s1"), "routed", 1, json!({"seller": "s1", "rare": 1}));
    env.run("rebuild").assert_status("drift").assert_output_contains("a copy has a custom routing");
    env.set_job_keys("index.routing = 'seller'")
        .run("rebuild")
        .assert_status("drift")
        .assert_output_contains("30 of 31");
    search::send_json(
        "DELETE",
        &format!("{}/_doc/routed?routing=s1&refresh=true", env.get_index_name(1)),
        &Value::Null,
    );
    env.put_row("routed", 9, json!({"rare": 1}));
    env.put_copy("routed", 9, json!({"rare": 1}));
    env.put_row("unsent", 1, json!({"rare": 1}));
    env.put_copy("unsent", 1, json!({}));

    env.remove_job_key("index.routing").set_job_keys("document.fields = ['name', 'price', 'seller']");
    env.run("rebuild").assert_status("drift").assert_output_contains("`rare`");
    assert_alias_unchanged(&env);
    env.run("rebuild --trust-job").assert_status("in_sync").assert_field("rebuild.swapped", true);
    env.remove_job_key("document").set_job_keys("document.transform = '. + {price: 0, added: true}'");
    env.run("rebuild").assert_status("in_sync");
    assert_eq!(
        get_alias_document(&env, "p1"),
        json!({"name": "item 1", "price": 0, "seller": "s1", "added": true})
    );
}

#[test]
fn a_rebuild_is_not_finished_under_a_job_that_has_changed() {
    let (env, is_swapped) = (TestEnvironment::with_products(30), AtomicBool::new(false));
    let _proxy = Proxy::intercept_all(&env, move |_, request| {
        if is_swap(request) {
            is_swapped.store(true, Ordering::SeqCst);
        } else if request.path.ends_with("/_refresh") && is_swapped.swap(false, Ordering::SeqCst) {
            return Reply::error(400, "illegal_state_exception");
        }
        request.forward()
    });
    env.run("rebuild").assert_status("incomplete").assert_field("rebuild.swapped", true);
    let writes = env.get_write_count();
    for (transform, command, flag) in [
        (".price = -1", "rebuild", "--trust-field price"),
        ("select(.price < 9)", "rebuild --finish", "--trust-job"),
    ] {
        let output = env.set_job_keys(&format!("document.transform = '{transform}'")).run(command);
        output
            .assert_status("drift")
            .assert_output_contains("the job that started it")
            .assert_field("refusals.0.lifted_by", flag);
    }
    assert_eq!(env.get_write_count(), writes);
    env.remove_job_key("document").run("rebuild --finish").assert_status("in_sync");
}

#[test]
fn a_failure_or_a_signal_before_the_swap_deletes_the_new_index() {
    let env = TestEnvironment::with_products(5);
    let is_restore = |request: &Request| request.method == "PUT" && request.path.ends_with("/_settings");
    let proxy =
        Proxy::intercept_once(&env, is_restore, |_, _| Reply::error(400, "illegal_argument_exception"));
    env.run("rebuild").assert_status("incomplete").assert_field("rebuild.swapped", false);
    assert_alias_unchanged(&env);
    drop(proxy);

    let (sender, receiver) = std::sync::mpsc::channel();
    let _proxy = Proxy::intercept_once(&env, is_restore, move |_, _| {
        sender.send(()).ok()?;
        std::thread::sleep(Duration::from_secs(60));
        None
    });
    let running = env.start("rebuild");
    receiver.recv_timeout(Duration::from_secs(90)).unwrap();
    env.run("repair").assert_status("incomplete").assert_output_contains("another run holds the lease");
    running.send_signal("TERM");
    running.wait().assert_status("incomplete").assert_output_contains("SIGTERM");
    wait_until("the new index is deleted", || search::get_json(&format!("{}-2*", env.name)) == json!({}));
    assert_alias_unchanged(&env);
}

#[test]
fn writes_just_before_the_swap_are_kept_even_if_the_swap_reply_is_lost() {
    let env = TestEnvironment::with_products(5);
    env.set_job_keys("document.ignore = ['rank']").put_copy("p0", 1, json!({"rank": 3}));
    env.put_copy("p3", 1, json!({"rank": 1}));
    let _proxy = Proxy::intercept_all(&env, {
        let is_first_swap = AtomicBool::new(true);
        move |env, request| {
            if request.method == "PUT" && request.path.ends_with("/_settings") {
                env.put_copy("p3", 1, json!({"rank": 2}));
            }
            if !(is_swap(request) && is_first_swap.swap(false, Ordering::SeqCst)) {
                return request.forward();
            }
            env.put_row("p1", 2, json!({"price": 7}));
            env.put_copy("p1", 2, json!({"price": 7}));
            env.put_row("new", 1, json!({}));
            env.put_copy("new", 1, json!({"rank": 4}));
            env.execute_sql("delete from {name} where id = 'p2'");
            request.forward().and(None)
        }
    });
    let expected_findings = ["p1 stale repaired", "new missing repaired", "p2 orphaned repaired"];
    env.set_job_keys("compare.settle = '1s'")
        .run("rebuild")
        .assert_status("repaired")
        .assert_findings(&expected_findings);
    let ranks = ["p0", "p3", "new", "p4"].map(|id| get_alias_document(&env, id)["rank"].as_u64());
    assert_eq!(
        (ranks, &get_alias_document(&env, "p0")["name"]),
        ([Some(3), Some(2), Some(4), None], &json!("item 0"))
    );
    env.run("audit --depth full").assert_status("in_sync");
}

#[test]
fn a_rebuild_that_fails_after_its_swap_is_finished_by_its_next_command() {
    let (env, redis) = (TestEnvironment::with_products(5), get_server_url("TRUEUP_TEST_REDIS"));
    env.with_gate(&redis).with_cache(&redis).run_sync("p1 p2").assert_status("in_sync");
    env.put_keys(&["doc:p1", "doc:p2", "seller:s1", "seller:moved"]);
    // No `sync` receives this change, so it is the swap that changes `p1`.
    env.put_row("p1", 2, json!({"seller": "moved"}));
    let is_swapped = AtomicBool::new(false);
    let _proxy = Proxy::intercept_all(&env, move |env, request| {
        if is_swap(request) {
            env.put_row("late", 1, "{}");
            is_swapped.store(true, Ordering::SeqCst);
        } else if request.path.ends_with("/_refresh") && is_swapped.swap(false, Ordering::SeqCst) {
            return Reply::error(400, "illegal_state_exception");
        }
        request.forward()
    });
    let output = env.run("rebuild").assert_status("incomplete").assert_field("rebuild.swapped", true);
    let finished =
        env.run_next_command(&output).assert_status("repaired").assert_findings(&["late missing repaired"]);
    finished.assert_field("rebuild.new_index", output.get_field("rebuild.new_index").clone());
    assert_eq!(
        env.list_existing_keys(&["fp:p1", "fp:p2", "doc:p1", "doc:p2", "seller:s1", "seller:moved"]),
        ["fp:p2", "doc:p2"]
    );
    env.run("rebuild --finish")
        .assert_status("incomplete")
        .assert_output_contains("has no unfinished rebuild");
}

#[test]
fn a_running_sync_follows_the_alias() {
    let env = TestEnvironment::with_products(3);
    let mut process = env.with_gate(&get_server_url("TRUEUP_TEST_REDIS")).start_sync();
    process.send_id("p1");
    wait_until("the sync has stored a fingerprint", || {
        env.get_key("fp:p1").is_some_and(|value| value.len() == 32)
    });
    env.put_row("p1", 2, "{}");
    env.run("rebuild").assert_status("in_sync");
    // The old index already has this content, and the gate had its fingerprint.
    env.put_row("p1", 3, create_product(1).1);
    process.send_id("p1");
    process.close_input().assert_status("repaired").assert_output_contains("following the alias");
    assert_eq!(get_alias_document(&env, "p1"), create_product(1).1);
}

#[test]
fn a_connector_index_is_rebuilt_and_synced_with_its_metadata() {
    let (env, redis) = (TestEnvironment::new(), get_server_url("TRUEUP_TEST_REDIS"));
    let couchbase = CouchbaseFixture::new(&env, &[]);
    env.set_job_keys("index = {versioning = 'internal', version = 'meta.cas'}");
    env.set_job_keys("document = {envelope = 'couchbase-connector', fields = ['seller']}");
    env.with_gate(&redis).with_cache(&redis).set_job_keys("cache.keys = ['{name}:seller:{doc.seller}']");
    let cas = couchbase.put_document("k", r#"{"seller": "a", "views": 1}"#);
    env.run("rebuild").assert_status("in_sync").assert_field("rebuild.loaded", 1);
    let copy = get_alias_document(&env, "k");
    assert_eq!((&copy["doc"], &copy["meta"]["cas"]), (&json!({"seller": "a"}), &json!(cas)));
    assert!(copy["meta"]["flags"].is_number(), "{copy}");

    env.run_sync("k").assert_status("in_sync");
    couchbase.put_document("k", r#"{"seller": "a", "views": 2}"#);
    env.run_sync("k").assert_status("in_sync").assert_field("signals.skipped", 1);
    env.put_keys(&["seller:a", "seller:b", "seller:c"]);
    couchbase.put_document("k", r#"{"seller": "b"}"#);
    env.run_sync("k").assert_status("repaired");
    assert_eq!(env.list_existing_keys(&["seller:a", "seller:b", "seller:c"]), ["seller:c"]);
}

#[test]
fn the_load_obeys_the_rate_limit() {
    let output = TestEnvironment::with_products(20).run("rebuild --rate 50").assert_status("in_sync");
    assert!(output.get_field("timings.load").as_f64().unwrap() >= 0.25, "{}", output.format_output());
}

/// Writes to the source and then to the alias, like an indexer that is unaware of the rebuild.
fn write_until_stopped(is_stopped: &AtomicBool, env: &TestEnvironment) -> i64 {
    let (mut rng, mut version) = (fastrand::Rng::with_seed(1), 1);
    while !is_stopped.load(Ordering::SeqCst) {
        version += 1;
        let (id, body) = (format!("p{}", rng.u32(1_900..2_100)), json!({"price": version}));
        let query = if env.is_external() {
            format!("?version={version}&version_type=external")
        } else {
            String::new()
        };
        let path = format!("{}/_doc/{id}{query}", env.name);
        let (status, text) = if rng.u8(..4) == 0 {
            env.execute_sql(&format!("delete from {{name}} where id = '{id}'"));
            search::send_request("DELETE", &path, String::new())
        } else {
            env.put_row(&id, version, &body);
            search::send_request("PUT", &path, body.to_string())
        };
        // A conflict means that the rebuild has already written this version.
        assert!([200, 201, 404, 409].contains(&status) && !text.contains("index_not_found"), "{text}");
    }
    version
}

fn search_until_stopped(is_stopped: &AtomicBool, env: &TestEnvironment) -> u32 {
    let (query, mut searches) =
        (json!({"size": 1, "track_total_hits": true, "query": {"match": {"name": "item"}}}), 0);
    while !is_stopped.load(Ordering::SeqCst) {
        let reply = search::send_json("POST", &format!("{}/_search", env.name), &query);
        let total = reply["hits"]["total"]["value"].as_u64().unwrap();
        assert!(reply["_shards"]["failed"] == 0 && (1_900..=2_000).contains(&total), "{reply}");
        searches += 1;
        std::thread::sleep(Duration::from_millis(5));
    }
    searches
}

#[test]
fn with_a_concurrent_writer_and_reader_no_write_is_lost_and_no_search_fails() {
    for versioning in ["external", "internal"] {
        let (env, is_stopped) = (TestEnvironment::new(), AtomicBool::new(false));
        env.set_job_keys(&format!("index.versioning = '{versioning}'"))
            .load_documents((0..2_000).map(create_product));
        let (output, writes, searches) = std::thread::scope(|scope| {
            let writer = scope.spawn(|| write_until_stopped(&is_stopped, &env));
            let reader = scope.spawn(|| search_until_stopped(&is_stopped, &env));
            let output = env.run("rebuild");
            is_stopped.store(true, Ordering::SeqCst);
            (output, writer.join().unwrap(), reader.join().unwrap())
        });
        assert!(
            output.exit_code == Some(0) && writes > 10 && searches > 10,
            "{writes}, {searches}, {}",
            output.format_output()
        );
        assert!(
            output.get_field("rebuild.caught_up").as_u64() > Some(0)
                && !get_alias_definitions(&env).contains_key(&env.get_index_name(1))
        );

        search::send_json("POST", &format!("{}/_refresh", env.name), &Value::Null);
        let hits = search::get_json(&format!("{}/_search?size=3000", env.name))["hits"]["hits"].take();
        let parse_hit = |hit: &Value| (hit["_id"].as_str().unwrap().to_owned(), hit["_source"].clone());
        let row = |row: &postgres::Row| (row.get(0), serde_json::from_str(row.get(1)).unwrap());
        let indexed = BTreeMap::<String, Value>::from_iter(hits.as_array().unwrap().iter().map(parse_hit));
        let source = BTreeMap::<String, Value>::from_iter(
            env.query("select id, doc::text from {name}").iter().map(row),
        );
        let differing_ids = Vec::from_iter(
            source.keys().chain(indexed.keys()).filter(|id| source.get(*id) != indexed.get(*id)),
        );
        assert!(differing_ids.is_empty(), "{differing_ids:?} differ after {}", output.format_output());
    }
}
