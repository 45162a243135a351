use std::time::{Duration, Instant};

use couchbase::options::query_options::ScanConsistency;
use couchbase::results::query_results::QueryStatus;
use couchbase_standin::{Fault, Options};
use futures::future::try_join_all;
use tokio::time::timeout;

use crate::support::*;

/// A page of ten keys, queried with `fault` injected.
async fn query_page_with_fault(fault: Fault) -> QueryResponse {
    let fixture = Fixture::new().await;
    fixture.insert_documents(10);
    fixture.server.inject_fault(fault, 0..1);
    fixture.query(PAGE, build_page_options("", 10)).await
}

#[tokio::test]
async fn a_lagging_index_returns_stale_rows_without_request_plus() {
    let fixture = Fixture::new().await;
    fixture.stored.put("old", "{}");
    fixture.stored.set_index_lag(Duration::from_secs(2));
    fixture.stored.delete("old");
    fixture.stored.put("new", "{}");
    let keys = format!("{KEYS} WHERE META(d).id > $after");
    assert_eq!(fixture.query_rows(&keys).await, ["old"]);
    let consistent = build_page_options("", 10).scan_consistency(ScanConsistency::RequestPlus);
    assert_eq!(fixture.query(&keys, consistent).await.rows, ["new"]);
}

#[tokio::test]
async fn an_error_can_follow_rows() {
    let response = query_page_with_fault(Fault::QueryErrorAfterRows(3)).await;
    assert_eq!(response.rows.len(), 3);
    assert!(response.end.unwrap_err().to_string().contains("12015"));
}

#[tokio::test]
async fn a_stopped_query_is_a_short_page_with_no_error() {
    let response = query_page_with_fault(Fault::QueryStoppedAfterRows(3)).await;
    assert_eq!((response.rows.len(), response.end.unwrap()), (3, QueryStatus::Stopped));
}

#[tokio::test]
async fn a_disconnected_query_returns_some_rows_and_no_success() {
    let response = query_page_with_fault(Fault::QueryDropAfterRows(3)).await;
    assert!((1..=3).contains(&response.rows.len()), "{:?}", response.rows);
    assert!(response.end.is_err());
}

#[tokio::test]
async fn a_query_can_fail_temporarily() {
    assert!(
        query_page_with_fault(Fault::QueryTemporaryFailure)
            .await
            .end
            .unwrap_err()
            .to_string()
            .contains("1180")
    );
}

#[tokio::test]
async fn a_fault_affects_only_the_selected_requests() {
    let fixture = Fixture::new().await;
    fixture.query_rows(COUNT).await;
    fixture.server.inject_fault(Fault::QueryStoppedAfterRows(0), 1..2);
    for expected in [QueryStatus::Success, QueryStatus::Stopped, QueryStatus::Success] {
        assert_eq!(fixture.query(COUNT, build_page_options("", 1)).await.end.unwrap(), expected);
    }
}

#[tokio::test]
async fn a_moved_vbucket_is_followed() {
    let fixture = Fixture::new().await;
    let cas = fixture.stored.put("a", "{}");
    fixture.client.get("a", None).await.unwrap();
    fixture.server.move_vbucket_of("a");
    assert_eq!(fixture.client.get("a", None).await.unwrap().cas(), cas);
    assert!(fixture.server.counters().not_my_vbucket > 0);
}

#[tokio::test]
async fn a_get_is_retried_after_a_temporary_failure_a_dropped_connection_or_a_move() {
    for fault in [Fault::KvTemporaryFailure, Fault::KvDropConnection, Fault::KvMovedVbucket] {
        let fixture = Fixture::new().await;
        let cas = fixture.stored.put("a", "{}");
        fixture.server.inject_fault(fault, 0..1);
        let found = timeout(MINUTE, fixture.client.get("a", None)).await.unwrap();
        assert_eq!((found.unwrap().cas(), fixture.server.counters().gets), (cas, 2), "{fault:?}");
    }
}

#[tokio::test]
async fn a_request_with_no_reply_does_not_block_others() {
    let fixture = Fixture::new().await;
    fixture.stored.put("a", "{}");
    fixture.server.inject_fault(Fault::KvNoReply, 0..1);
    fixture.server.inject_fault(Fault::QueryNoReply, 0..1);
    let later_requests = async {
        wait_until(|| fixture.server.counters().gets == 1 && fixture.server.counters().selects == 1).await;
        fixture.client.get("a", None).await.unwrap();
        fixture.query_rows(COUNT).await
    };
    tokio::select! {
        _ = fixture.client.get("a", None) => panic!("the get was answered"),
        _ = fixture.query(COUNT, build_page_options("", 1)) => panic!("the query was answered"),
        rows = later_requests => assert_eq!(rows, [1]),
    }
}

#[tokio::test]
async fn every_reply_is_delayed_and_the_delays_overlap() {
    let delay = Duration::from_millis(40);
    let fixture = Fixture::with_options(Options { delay, ..Options::default() }).await;
    let keys = fixture.insert_documents(400);
    fixture.client.get(&keys[0], None).await.unwrap();

    let started = Instant::now();
    fixture.client.get(&keys[0], None).await.unwrap();
    fixture.query_rows(COUNT).await;
    assert!(started.elapsed() >= 2 * delay);

    let started = Instant::now();
    try_join_all(keys.iter().map(|key| fixture.client.get(key, None))).await.unwrap();
    assert!(started.elapsed() < 100 * delay, "{:?}", started.elapsed());
}
