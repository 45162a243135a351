//! Writes that reach the old index around a swap.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::json;

use crate::common::wait_until;
use crate::rebuild::{assert_alias_unchanged, get_alias_definitions, get_alias_document, is_swap};
use crate::support::{Proxy, TestEnvironment, create_product, get_server_url, search};

#[test]
fn an_ignored_field_that_is_updated_just_before_the_swap_is_kept_unless_a_later_write_replaces_it() {
    for versioning in ["external", "internal"] {
        let env = TestEnvironment::new();
        env.set_job_keys(&format!("index.versioning = '{versioning}'\ndocument.ignore = ['views']"));
        env.load_documents((0..5).map(create_product));
        let build_copy = |number, views: u32| {
            let mut copy = create_product(number).1;
            copy["views"] = views.into();
            copy
        };
        (1..4).for_each(|number| env.put_copy(&create_product(number).0, 1, build_copy(number, 1)));
        let _proxy = Proxy::intercept_once(&env, is_swap, move |env, request| {
            (1..4).for_each(|number| env.put_copy(&create_product(number).0, 1, build_copy(number, 2)));
            env.put_row("p2", 2, json!({"price": 50}));
            let reply = request.forward();
            let query = if env.is_external() { "?version=1&version_type=external_gte" } else { "" };
            search::send_json("PUT", &format!("{}/_doc/p3{query}", env.name), &build_copy(3, 3));
            reply
        });
        let output = env.run("rebuild").assert_status("repaired");
        assert_eq!(["p1", "p2", "p3"].map(|id| get_alias_document(&env, id)["views"].take()), [2, 2, 3]);
        output.assert_field("rebuild.ignore_conflicts", 1);
    }
}

#[test]
fn an_ignored_field_whose_array_element_has_changed_stops_the_swap() {
    let env = TestEnvironment::with_products(3);
    env.set_job_keys("document.ignore = ['lines.rank', 'views']").put_row(
        "order",
        2,
        json!({"lines": [{"sku": "b"}]}),
    );
    env.put_copy("order", 1, json!({"lines": [{"sku": "a", "rank": 1}], "views": 9}));
    env.run("rebuild").assert_status("drift").assert_output_contains("`order`");
    assert_alias_unchanged(&env);
}

#[test]
fn an_indexer_that_writes_to_the_old_index_by_name_is_reported() {
    let (env, has_ended) = (TestEnvironment::with_products(5), AtomicBool::new(false));
    let output = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !has_ended.load(Ordering::SeqCst) {
                env.put_copy("p1", 1, create_product(1).1);
                std::thread::sleep(Duration::from_millis(100));
            }
        });
        let output = env.run("rebuild");
        has_ended.store(true, Ordering::SeqCst);
        output
    });
    let output = output
        .assert_status("incomplete")
        .assert_output_contains(&format!("the old index {} received", env.get_index_name(1)));
    env.put_row("p1", 2, "{}");
    env.run_next_command(&output).assert_status("repaired").assert_field("rebuild.old_index_writes", 0);
}

#[test]
fn a_transaction_that_indexed_before_the_swap_and_commits_after_it_is_not_lost() {
    let env = TestEnvironment::with_products(5);
    let connection =
        postgres::Client::connect(&get_server_url("TRUEUP_TEST_POSTGRES"), postgres::NoTls).unwrap();
    let connection = Arc::new(Mutex::new(connection));
    // The proxy's runtime must not be the one to drop the connection.
    let hook_connection = Arc::downgrade(&connection);
    let _proxy = Proxy::intercept_once(&env, is_swap, move |env, request| {
        let insert = format!("begin; insert into {} values ('late', 1, '{{}}')", env.name);
        hook_connection.upgrade()?.lock().unwrap().batch_execute(&insert).unwrap();
        env.put_copy("late", 1, "{}");
        request.forward()
    });
    let process = env.start("rebuild");
    wait_until("the alias has moved", || !get_alias_definitions(&env).contains_key(&env.get_index_name(1)));
    std::thread::sleep(Duration::from_secs(3));
    connection.lock().unwrap().batch_execute("commit").unwrap();
    process.wait().assert_status("repaired").assert_findings(&["late missing repaired"]);
}
