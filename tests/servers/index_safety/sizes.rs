//! Replies are bounded in bytes, in any order of document sizes.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use serde_json::json;

use crate::support::{Proxy, TestEnvironment, create_product, search};

const SMALL_COUNT: u32 = 2_400;
const LARGE_COUNT: u32 = 400;
/// The large documents total 40 MB.
const MAX_REPLY_BYTES: usize = 20 << 20;

/// Small documents, then large ones.
fn create_mixed_environment() -> Arc<TestEnvironment> {
    let env = TestEnvironment::with_index(
        json!({"settings": {"number_of_shards": 1}, "mappings": {"dynamic": false}}),
    );
    env.load_documents((0..SMALL_COUNT).map(create_product));
    env.load_documents((0..LARGE_COUNT).map(|n| (format!("q{n}"), json!({"text": "x".repeat(100_000)}))));
    env
}

fn measure_largest_reply(env: &Arc<TestEnvironment>, run: impl FnOnce()) -> usize {
    let largest_bytes = Arc::new(AtomicUsize::new(0));
    let recorded_bytes = largest_bytes.clone();
    let _proxy = Proxy::intercept_all(env, move |_, request| {
        request.forward().inspect(|reply| _ = recorded_bytes.fetch_max(reply.body.len(), SeqCst))
    });
    run();
    largest_bytes.load(SeqCst)
}

#[test]
fn large_documents_after_small_ones_overflow_no_scan_page_id_scan_or_lookup() {
    let env = create_mixed_environment();
    let ids = (0..SMALL_COUNT).map(|n| format!("p{n}\n")).chain((0..LARGE_COUNT).map(|n| format!("q{n}\n")));
    env.write_file("ids", String::from_iter(ids));
    let reply_bytes = ["--depth full", "--depth full --partition 0/1", "--ids ids"].map(|flags| {
        let run = || {
            _ = env
                .run(&format!("audit {flags}"))
                .assert_status("in_sync")
                .assert_field("hashed", SMALL_COUNT + LARGE_COUNT)
        };
        measure_largest_reply(&env, run)
    });
    assert!(reply_bytes.iter().all(|bytes| *bytes <= MAX_REPLY_BYTES), "{reply_bytes:?}");
}

#[test]
fn large_documents_after_deleted_ones_overflow_no_scan_page() {
    let env = create_mixed_environment();
    let deletes =
        String::from_iter((2_000..SMALL_COUNT).map(|n| format!("{{\"delete\":{{\"_id\":\"p{n}\"}}}}\n")));
    assert_eq!(
        search::send_request("POST", &format!("{}/_bulk?refresh=true", env.get_index_name(1)), deletes).0,
        200
    );
    env.execute_sql("delete from {name} where (doc->>'price')::int >= 2000");
    let run = || {
        _ = env.run("audit --depth full").assert_status("in_sync").assert_field("hashed", 2_000 + LARGE_COUNT)
    };
    let reply_bytes = measure_largest_reply(&env, run);
    assert!(reply_bytes <= MAX_REPLY_BYTES, "{reply_bytes}");
}

#[test]
fn more_ids_than_the_result_window_are_located_in_batches() {
    let env = TestEnvironment::with_index(json!({"settings": {"max_result_window": 10}}));
    env.add_index(2, json!({"settings": {"max_result_window": 10}}));
    env.load_documents((0..50).map(create_product));
    // Only some releases reject such a query.
    let _proxy = Proxy::intercept_all(&env, |_, request| {
        let body = serde_json::from_slice::<serde_json::Value>(&request.body).unwrap_or_default();
        assert!(body["query"]["bool"]["filter"]["ids"]["values"].as_array().map_or(0, Vec::len) <= 10);
        request.forward()
    });
    let ids = String::from_iter((0..50).map(|n| format!("p{n}\n")));
    env.start_with_input("audit --ids -", ids.as_bytes())
        .wait()
        .assert_status("in_sync")
        .assert_field("index_count", 50);
}
