//! Redis delays no index write, and `check` tests the commands that a run needs.

use serde_json::json;

use crate::common::wait_until;
use crate::support::keys::run_redis_command;
use crate::support::relay::Relay;
use crate::support::{TestEnvironment, create_product, get_server_url, search};

#[test]
fn cache_delay_delays_only_the_deletions_and_a_crash_loses_none_of_them() {
    let env = TestEnvironment::with_products(6_000);
    env.with_cache(&get_server_url("TRUEUP_TEST_REDIS"))
        .set_job_keys("cache = {delay = '1h', rate = 100000}\nrepair.lease = '5s'");
    let keys = ["doc:p0", "doc:p3000", "doc:p5999"];
    env.execute_sql("update {name} set version = 2, doc = doc || '{\"price\": -1}'").put_keys(&keys);
    let (write_count, mut sync) = (env.get_write_count(), env.start_sync());
    sync.send_id(&Vec::from_iter((0..6_000).map(|number| create_product(number).0)).join("\n"));
    let wait_result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        wait_until("every id is written", || env.get_write_count() == write_count + 6_000)
    }));
    sync.running.send_signal("KILL");
    sync.wait();
    assert_eq!((wait_result.is_ok(), env.list_existing_keys(&keys)), (true, keys.to_vec()));

    env.set_job_keys("cache.delay = '1s'\nrepair.lease = '60s'")
        .run_sync("")
        .assert_status("in_sync")
        .assert_field("replayed", 6_000);
    assert_eq!((env.list_existing_keys(&keys).len(), env.list_events().len()), (0, 6_000));
    let journal = search::get_json(&format!("trueup-state/_doc/{0}:{0}:sync-1", env.name));
    assert_eq!((&journal["found"], journal["_source"]["contents"].get("delayed")), (&json!(true), None));
}

#[test]
fn an_outage_gives_one_warning_and_counts_each_pending_id_once() {
    let (env, relay) = (TestEnvironment::with_products(3), Relay::start());
    env.with_gate(&relay.url).with_cache(&relay.url);
    relay.set_available(false);
    let mut sync = env.start_sync();
    for version in 2..6 {
        env.put_row("p1", version, json!({"name": "item 1", "price": version, "seller": "s1"}));
        sync.send_id("p1");
        wait_until("the change is indexed", || env.get_copy("p1")["price"] == version);
    }
    let output = sync.close_input().assert_status("repaired").assert_field("invalidation.pending", 1);
    assert_eq!(output.stderr.matches("continuing without Redis").count(), 1, "{}", output.format_output());
}

#[test]
fn check_tests_each_redis_command_and_changes_no_key() {
    let env = TestEnvironment::with_products(3);
    let url = get_server_url("TRUEUP_TEST_REDIS").replace("://", &format!("://{}:password@", env.name));
    env.with_gate(&url)
        .with_cache(&url)
        .set_job_keys("cache.keys = ['{name}:home', '{name}:doc:{id}']")
        .put_keys(&["home"]);
    let pattern = format!("~{}:*", env.name);
    let privileges = [&pattern, "+ping", "+get", "+mget", "+set", "+eval", "+unlink", "+xadd"];
    let check_without = |missing: &str| {
        let granted = Vec::from_iter(privileges.into_iter().filter(|privilege| *privilege != missing));
        run_redis_command::<()>("ACL", ("SETUSER", &env.name, "reset", "on", ">password", granted));
        env.run_without_report("check", "--repair")
    };
    check_without("").assert_exit_code(0);
    assert_eq!(
        run_redis_command::<Vec<String>>("KEYS", format!("{}:*", env.name)),
        [format!("{}:home", env.name)]
    );
    for missing in privileges {
        check_without(missing).assert_exit_code(2).assert_output_contains("+select");
    }
    run_redis_command::<()>("ACL", ("DELUSER", &env.name));
}
