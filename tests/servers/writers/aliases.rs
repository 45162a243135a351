//! The aliases and the settings of a rebuilt index.

use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::{Value, json};

use crate::rebuild::{assert_alias_unchanged, get_alias_document, is_swap};
use crate::support::{Proxy, TestEnvironment, search};

fn get_aliases(index: &str) -> Value {
    search::get_json(&format!("{index}/_alias"))[index]["aliases"].take()
}

fn put_alias(index: &str, alias: &str, entry: Value) {
    search::send_json("PUT", &format!("{index}/_alias/{alias}"), &entry);
}

#[test]
fn all_aliases_move_together_and_roll_back_together() {
    let env = TestEnvironment::with_products(5);
    let (old_index, write_alias) = (env.get_index_name(1), format!("write-{}", env.name));
    put_alias(&old_index, &env.name, json!({"is_write_index": false}));
    put_alias(&old_index, &write_alias, json!({"is_write_index": true}));
    env.run("rebuild").assert_usage_error(&["index.write_alias"]);
    assert_alias_unchanged(&env);

    let _proxy = Proxy::intercept_all(&env, |env, request| {
        if request.is_bulk() && request.body_contains(&format!("{}-2", env.name)) {
            let entry = json!({"filter": {"range": {"price": {"lt": 2}}}, "search_routing": "a,b"});
            put_alias(&env.get_index_name(1), &format!("late-{}", env.name), entry);
        } else if is_swap(request) {
            env.put_row("gap", 1, "{}");
        }
        request.forward()
    });
    env.set_job_keys("index.write_alias = 'write-{name}'");
    let output = env
        .run("rebuild")
        .assert_status("repaired")
        .assert_findings(&["gap missing repaired"])
        .assert_output_contains(&write_alias);
    let aliases = get_aliases(output.get_field("rebuild.new_index").as_str().unwrap());
    assert_eq!((aliases.as_object().unwrap().len(), get_aliases(&old_index)), (3, json!({})));
    assert_eq!(aliases[&write_alias], json!({"is_write_index": true}));
    assert_eq!(aliases[format!("late-{}", env.name)]["search_routing"], "a,b");
    assert_eq!(get_alias_document(&env, "gap"), json!({}));

    let (_, actions) = output.get_field("rebuild.back_command").as_str().unwrap().split_once(" -d ").unwrap();
    search::send_json("POST", "_aliases", &serde_json::from_str(&shlex::split(actions).unwrap()[0]).unwrap());
    assert_eq!(get_aliases(&old_index), aliases);
}

#[test]
fn template_aliases_return_no_document_twice_and_reject_no_write() {
    for endpoint in ["_index_template", "_template"] {
        let env = TestEnvironment::with_products(5);
        let (site_alias, template_path) = (format!("site-{}", env.name), format!("{endpoint}/{}", env.name));
        put_alias(&env.get_index_name(1), &site_alias, json!({}));
        let aliases = json!({"aliases": {&site_alias: {}, &env.name: {}, "named-{index}": {}}});
        let mut template = if endpoint == "_template" { aliases } else { json!({"template": aliases}) };
        template["index_patterns"] = json!([format!("{}-*", env.name)]);
        search::send_json("PUT", &template_path, &template);

        let (before, bulk_count) = (get_aliases(&env.get_index_name(1)), AtomicU32::new(0));
        let _proxy = Proxy::intercept_all(&env, move |env, request| {
            if is_swap(request) {
                assert!(bulk_count.load(Ordering::SeqCst) > 0);
                assert_eq!(search::get_json(&format!("{site_alias}/_count"))["count"], 5);
                assert_eq!(search::get_json(&format!("_alias/{site_alias}")).as_object().unwrap().len(), 1);
            }
            bulk_count.fetch_add(request.is_bulk().into(), Ordering::SeqCst);
            let reply = request.forward();
            if request.method == "PUT"
                && request.body_contains("mappings")
                && request.path.contains(&env.name)
            {
                let path = format!("{}/_doc/p1?version=1&version_type=external_gte", env.name);
                search::send_json("PUT", &path, &env.get_copy("p1"));
            }
            reply
        });
        let output = env.run("rebuild");
        search::send_json("DELETE", &template_path, &Value::Null);
        assert_eq!(
            get_aliases(output.assert_status("in_sync").get_field("rebuild.new_index").as_str().unwrap()),
            before
        );
    }
}

#[test]
fn a_mapping_file_keeps_the_settings_that_it_does_not_name() {
    let mut settings = json!({"index.mapping.total_fields.limit": "77"});
    let vectors_key = "index.mapping.exclude_source_vectors";
    let other = TestEnvironment::new();
    let description = search::get_json(&format!(
        "{}/_settings?flat_settings=true&include_defaults=true",
        other.get_index_name(1)
    ));
    if description[other.get_index_name(1)]["defaults"].get(vectors_key).is_some() {
        settings[vectors_key] = "false".into();
    }
    let env = TestEnvironment::with_index(json!({"settings": settings}));
    env.load_documents([("p".to_owned(), json!({}))]);
    env.write_file("new.json", r#"{"settings": {"number_of_shards": 1}, "mappings": {"dynamic": false}}"#);
    let output = env.run("rebuild --mapping new.json").assert_status("in_sync");
    let new_index = output.get_field("rebuild.new_index").as_str().unwrap();
    let actual =
        search::get_json(&format!("{new_index}/_settings?flat_settings=true"))[new_index]["settings"].take();
    for (key, expected) in settings.as_object().unwrap() {
        assert_eq!(&actual[key], expected, "{key}");
    }
}
