//! After a Couchbase fault, the run either recovers or is incomplete. A fault is never treated as an absent document.

use std::sync::Arc;
use std::time::Duration;

use couchbase_standin::Fault;

use crate::support::couchbase::create_connector_environment;
use crate::support::{CouchbaseFixture, TestEnvironment};

/// Forty products, listed in pages of ten.
fn create_paged_environment() -> (Arc<TestEnvironment>, CouchbaseFixture) {
    let (env, couchbase) = create_connector_environment(40, CouchbaseFixture::with_stand_in);
    env.set_job_keys("source = {key_prefix = 'p', page_size = 10, streams = 1}");
    (env, couchbase)
}

/// Injects `fault` into two requests during the scan, and expects exact findings with no false drift candidate.
fn assert_recovers_from(fault: Fault) {
    let (env, couchbase) = create_paged_environment();
    couchbase.put_document("p39", "{}");
    couchbase.server().reset_counters();
    env.run("audit --depth full");
    let baseline = couchbase.server().counters();
    couchbase.server().reset_counters();
    if matches!(fault, Fault::KvNoReply | Fault::QueryNoReply) {
        env.set_job_keys("source.timeout = '2s'");
    }
    couchbase.server().inject_fault(fault, 2..4);
    env.run("audit --depth full")
        .assert_findings(&["p39 stale found"])
        .assert_field("source_count", 40)
        .assert_field("settled", 0);
    let counters = couchbase.server().counters();
    assert!(counters.gets + counters.selects > baseline.gets + baseline.selects, "no request was retried");
}

#[test]
fn an_error_after_rows_is_retried() {
    assert_recovers_from(Fault::QueryErrorAfterRows(3));
}

#[test]
fn a_stopped_query_is_not_treated_as_the_last_page() {
    assert_recovers_from(Fault::QueryStoppedAfterRows(1));
}

#[test]
fn a_query_whose_connection_drops_is_retried() {
    assert_recovers_from(Fault::QueryDropAfterRows(3));
}

#[test]
fn a_temporary_failure_of_a_query_is_retried() {
    assert_recovers_from(Fault::QueryTemporaryFailure);
}

#[test]
fn a_query_with_no_reply_times_out_and_is_retried() {
    assert_recovers_from(Fault::QueryNoReply);
}

#[test]
fn a_temporary_failure_of_a_read_is_retried() {
    assert_recovers_from(Fault::KvTemporaryFailure);
}

#[test]
fn a_read_whose_connection_drops_is_retried() {
    assert_recovers_from(Fault::KvDropConnection);
}

#[test]
fn a_read_with_no_reply_times_out_and_is_retried() {
    assert_recovers_from(Fault::KvNoReply);
}

#[test]
fn a_vbucket_that_moves_during_the_run_is_followed() {
    let (env, couchbase) = create_paged_environment();
    couchbase.put_document("p1", "{}");
    couchbase.server().inject_fault(Fault::KvMovedVbucket, 2..4);
    env.run("audit --depth full")
        .assert_findings(&["p1 stale found"])
        .assert_field("source_count", 40)
        .assert_field("settled", 0);
    assert!(couchbase.server().counters().not_my_vbucket > 0);
}

#[test]
fn the_scan_waits_for_a_lagging_index() {
    let (env, couchbase) = create_paged_environment();
    couchbase.stored_collection().set_index_lag(Duration::from_secs(2));
    couchbase.put_documents([("p1", "{}"), ("pnew", "{}")]);
    couchbase.delete_document("p2");
    env.run("audit --depth stamps").assert_findings(&[
        "p1 stale found",
        "pnew missing found",
        "p2 orphaned found",
    ]);
}

#[test]
fn a_persistent_fault_makes_the_run_incomplete_and_deletes_nothing() {
    let assert_incomplete = |fault, cause| {
        let (env, couchbase) = create_paged_environment();
        couchbase.server().inject_fault(fault, 3..u64::MAX);
        env.run("repair --depth full")
            .assert_status("incomplete")
            .assert_findings(&[])
            .assert_output_contains(cause);
        couchbase.server().clear_faults();
        assert_eq!(env.get_write_count(), 40);
    };
    // Each case waits until the retries are exhausted, so they run in parallel.
    std::thread::scope(|scope| {
        scope.spawn(|| assert_incomplete(Fault::QueryErrorAfterRows(3), "Index scan timed out"));
        scope.spawn(|| assert_incomplete(Fault::QueryStoppedAfterRows(0), "ended with status Stopped"));
    });
}
