//! The query service's plans and errors, and the load on the data service.

use std::time::{Duration, Instant};

use couchbase_standin::Fault;
use serde_json::json;

use crate::common::wait_until;
use crate::support::CouchbaseFixture;
use crate::support::couchbase::create_connector_environment;

#[test]
fn a_denied_sequential_scan_reports_the_index_statement_and_the_option() {
    let (env, couchbase) = create_connector_environment(3, CouchbaseFixture::with_stand_in);
    couchbase.stored_collection().drop_indexes();
    couchbase.stored_collection().deny_sequential_scans();
    let audit = env.run("audit").assert_usage_error(&["CREATE INDEX", "source.sequential_scan"]);
    assert!(!audit.stderr.contains("source.username"), "{}", audit.format_output());
}

#[test]
fn a_sequential_scan_lists_the_keys_if_the_job_allows_it() {
    let (env, couchbase) = create_connector_environment(30, CouchbaseFixture::with_stand_in);
    couchbase.stored_collection().drop_indexes();
    couchbase.put_documents([("p1", "{}"), ("new", "{}")]);
    env.set_job_keys("source = {sequential_scan = true, page_size = 7}");
    let audit = env.run("audit --depth stamps").assert_findings(&["p1 stale found", "new missing found"]);
    assert!(audit.get_field("source_limitations.0").as_str().unwrap().contains("sequential scan"));
    assert!(audit.get_field("source_host").as_str().unwrap().starts_with("127.0.0.1:"));
    audit.assert_field("source_database", format!("shop._default.{}", env.name));
}

#[test]
fn an_index_that_is_offline_during_the_scan_is_retried() {
    let (env, couchbase) = create_connector_environment(30, CouchbaseFixture::with_stand_in);
    for fault in [Fault::QueryNoIndex, Fault::QuerySequentialScanDenied] {
        couchbase.server().inject_fault(fault, 2..4);
        env.run("audit --depth stamps")
            .assert_status("in_sync")
            .assert_field("source_count", 30)
            .assert_output_contains("offline");
    }
}

#[test]
fn an_index_that_is_offline_at_the_start_is_retried() {
    let (env, couchbase) = create_connector_environment(3, CouchbaseFixture::with_stand_in);
    couchbase.stored_collection().drop_indexes();
    couchbase.stored_collection().deny_sequential_scans();
    couchbase.server().reset_counters();
    let mut audit = env.start("audit");
    wait_until("both plans were rejected", || {
        couchbase.server().counters().queries > 2 || audit.child.try_wait().unwrap().is_some()
    });
    couchbase.stored_collection().create_covering_index(&[]);
    audit.wait().assert_status("in_sync");
}

#[test]
fn a_partial_index_that_covers_the_key_prefix_is_used_for_every_statement() {
    let (env, couchbase) = create_connector_environment(30, CouchbaseFixture::with_stand_in);
    couchbase.stored_collection().drop_indexes();
    couchbase.stored_collection().deny_sequential_scans();
    couchbase.stored_collection().create_partial_index("p");
    couchbase.put_document("p1", "{}");
    couchbase.stored_collection().lock("p1", Duration::from_secs(600));
    env.set_job_keys("source = {key_prefix = 'p', page_size = 5}");
    env.run("audit --depth counts").assert_status("in_sync");
    env.run("audit --depth stamps").assert_findings(&["p1 stale found"]);
}

#[test]
fn a_plan_that_sorts_is_rejected() {
    let (env, couchbase) = create_connector_environment(3, CouchbaseFixture::with_stand_in);
    couchbase.stored_collection().drop_indexes();
    couchbase.stored_collection().create_descending_index();
    env.run("audit").assert_usage_error(&["ix_descending", "sort", "CREATE INDEX"]);
}

#[test]
fn the_jobs_rate_limits_the_reads() {
    let (env, _couchbase) = create_connector_environment(60, CouchbaseFixture::with_stand_in);
    let started_at = Instant::now();
    env.set_job_keys("source.rate = 10").run("audit --depth full").assert_status("in_sync");
    assert!(started_at.elapsed() > Duration::from_secs(5));
}

#[test]
fn fewer_reads_are_in_flight_once_their_latency_rises() {
    let (env, couchbase) = create_connector_environment(0, CouchbaseFixture::with_stand_in);
    couchbase.load_documents(&env, (0..800).map(|number| (format!("k{number:03}"), json!({}))));
    couchbase.server().inject_fault(Fault::KvSlowReply(Duration::from_secs(2)), 600..u64::MAX);
    env.set_job_keys("source.page_size = 20")
        .run("audit --depth full")
        .assert_status("in_sync")
        .assert_output_contains("Couchbase is slowing down");
}
