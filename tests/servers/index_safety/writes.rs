//! Aliases that reject writes, and writes that the server rejects.

use std::sync::Arc;

use serde_json::{Value, json};
use trueup::index::IndexReader;
use trueup::index::inspector::IndexInspector;
use trueup::model::records::{IndexLocation, Write, WriteCondition};

use super::adapter::connect_index;
use crate::support::proxy::Request;
use crate::support::{Proxy, TestEnvironment, create_product, search};

/// The environment's alias rejects writes, and `{name}-write` accepts them.
fn create_alias_pair() -> Arc<TestEnvironment> {
    let env = TestEnvironment::with_index(json!({"alias": {"is_write_index": false}}));
    env.load_documents((0..3).map(create_product));
    put_write_alias(&env, 1, json!({"is_write_index": true}));
    env
}

fn put_write_alias(env: &TestEnvironment, index_number: u32, entry: Value) {
    search::send_json(
        "PUT",
        &format!("{}/_alias/{}-write", env.get_index_name(index_number), env.name),
        &entry,
    );
}

#[test]
fn an_alias_that_rejects_writes_needs_a_write_alias() {
    let env = create_alias_pair();
    env.put_row("p3", 1, create_product(3).1);
    env.run_without_report("check", "--repair")
        .assert_exit_code(2)
        .assert_output_contains("`is_write_index: false`");
    env.run("repair").assert_usage_error(&["index.write_alias"]);
    env.run("audit").assert_status("drift");
    assert_eq!(connect_index(&env).1.find_write_alias(), Some(format!("{}-write", env.name)));
    env.set_job_keys("index.write_alias = '{name}-write'")
        .run_without_report("check", "--repair")
        .assert_exit_code(0);
    env.run("repair").assert_status("repaired").assert_findings(&["p3 missing repaired"]);
}

#[test]
fn a_write_alias_must_write_to_an_index_of_the_alias() {
    let (env, other) = (create_alias_pair(), TestEnvironment::new());
    env.set_job_keys("index.write_alias = '{name}-absent'")
        .run("repair")
        .assert_usage_error(&["no alias or index"]);
    env.set_job_keys("index.write_alias = '{name}-1'")
        .run("repair")
        .assert_usage_error(&["is an index, not an alias"]);
    env.set_job_keys(&format!("index.write_alias = '{}'", other.name))
        .run("repair")
        .assert_usage_error(&["not an index of"]);
    env.set_job_keys("index.write_alias = '{name}-write'");
    put_write_alias(&env, 1, json!({"is_write_index": false}));
    env.run("repair").assert_usage_error(&["has no write index"]);
    put_write_alias(&env, 1, json!({"index_routing": "r"}));
    env.run("repair").assert_usage_error(&["index_routing"]);
}

#[test]
fn a_write_alias_that_moves_stops_the_repair() {
    let env = create_alias_pair();
    env.set_job_keys("index.write_alias = '{name}-write'").put_row("p3", 1, create_product(3).1);
    let _proxy = Proxy::intercept_once(&env, Request::is_get, |env, request| {
        search::send_json("PUT", &env.get_index_name(2), &json!({}));
        put_write_alias(env, 1, json!({"is_write_index": false}));
        put_write_alias(env, 2, json!({"is_write_index": true}));
        request.forward()
    });
    env.run("repair").assert_status("incomplete").assert_output_contains("-write` moved");
    assert_eq!(env.get_write_count(), 3);
}

#[test]
fn a_write_does_not_create_an_index_that_was_just_deleted() {
    // An update, and an externally versioned delete.
    for statement in ["update {name} set version = 2, doc = doc || '{\"price\": 9}'", "delete from {name}"] {
        let env = TestEnvironment::with_products(3);
        env.set_job_keys("repair.orphans = 'delete'").execute_sql(&format!("{statement} where id = 'p0'"));
        let _proxy = Proxy::intercept_once(&env, Request::is_bulk, |env, request| {
            search::send_json("DELETE", &env.get_index_name(1), &Value::Null);
            request.forward()
        });
        let output = env.run("repair");
        assert_eq!(
            search::get_json(&format!("{}*/_alias", env.name)),
            json!({}),
            "{}",
            output.format_output()
        );
        assert!(matches!(output.exit_code, Some(1 | 3)), "{}", output.format_output());
    }
}

#[test]
fn a_rejected_value_is_never_quoted() {
    let properties = json!({"suggest": {"type": "completion"}, "point": {"type": "geo_point"}, "range": {"type": "long_range"}});
    let env = TestEnvironment::with_index(json!({"mappings": {"properties": properties}}));
    env.put_row("weight", 1, json!({"suggest": {"input": "a", "weight": "secret"}}));
    env.put_row("input", 1, json!({"suggest": "secret\u{1f}"}));
    env.put_row("point", 1, json!({"point": "secret,1"}));
    env.put_row("range", 1, json!({"range": {"gte": 73_737_373, "lte": 1}}));
    let output = env
        .run("repair")
        .assert_status("drift")
        .assert_field("outcomes.failed", 4)
        .assert_output_contains("rejected the field `range`");
    let files = std::fs::read_dir(&output.output_directory)
        .unwrap()
        .filter_map(|entry| std::fs::read_to_string(entry.unwrap().path()).ok());
    for text in files.chain([output.format_output()]) {
        assert!(!text.contains("secret") && !text.contains("73737373"), "{}", output.format_output());
    }
}

#[test]
fn a_simulation_chains_the_default_and_the_final_pipeline_and_stores_nothing() {
    let env = TestEnvironment::new();
    let processors = [
        (
            "default",
            json!([{"drop": {"if": "ctx.n == 2"}}, {"append": {"field": "steps", "value": "default"}}]),
        ),
        (
            "final",
            json!([{"fail": {"if": "ctx.n == 3", "message": "x"}}, {"append": {"field": "steps", "value": "final"}}]),
        ),
    ];
    let mut has_processors = true;
    for (stage, processors) in &processors {
        let name = format!("{}-{stage}", env.name);
        let path = format!("_ingest/pipeline/{name}");
        // The minimal Elasticsearch has no processors, and runs an empty pipeline.
        if search::send_request("PUT", &path, json!({"processors": processors}).to_string()).0 != 200 {
            search::send_json("PUT", &path, &json!({"processors": []}));
            has_processors = false;
        }
        search::send_json(
            "PUT",
            &format!("{}/_settings", env.get_index_name(1)),
            &json!({format!("{stage}_pipeline"): name}),
        );
    }
    let writes = [1, 2, 3].map(|n| Write {
        id: n.to_string(),
        location: IndexLocation { index: env.name.clone(), routing: None },
        through_alias: true,
        condition: WriteCondition::Absent,
        body: Some(json!({"n": n}).to_string().into()),
    });
    let (runtime, index) = connect_index(&env);
    let bodies = runtime.block_on(index.simulate_ingest(&writes)).unwrap().unwrap();
    let outputs = Value::from_iter(
        bodies.iter().map(|body| body.as_ref().map(|body| serde_json::from_slice::<Value>(body).unwrap())),
    );
    let expected = match has_processors {
        true => json!([{"n": 1, "steps": ["default", "final"]}, null, null]),
        false => json!([{"n": 1}, {"n": 2}, {"n": 3}]),
    };
    assert_eq!((outputs, env.get_write_count()), (expected, 0));
    search::send_json("DELETE", &env.get_index_name(1), &Value::Null);
    search::send_json("DELETE", &format!("_ingest/pipeline/{}-*", env.name), &Value::Null);
}
