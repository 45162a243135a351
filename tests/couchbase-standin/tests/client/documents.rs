use std::time::{Duration, SystemTime, UNIX_EPOCH};

use couchbase::error::ErrorKind;
use couchbase::options::diagnostic_options::PingOptions;
use couchbase::options::kv_binary_options::IncrementOptions;
use couchbase::options::kv_options::{RemoveOptions, ReplaceOptions};
use couchbase::results::diagnostics::PingState;
use couchbase::service_type::ServiceType;
use couchbase_standin::LOCKED_CAS;
use futures::future::try_join_all;
use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn pipelined_gets_reach_the_correct_node_on_the_first_attempt() {
    let fixture = Fixture::new().await;
    let keys = fixture.insert_documents(500);
    let found = try_join_all(keys.iter().map(|key| fixture.client.get(key, None))).await.unwrap();
    for (key, found) in keys.iter().zip(found) {
        assert_eq!(found.cas(), fixture.stored.get(key).unwrap().1);
    }
    assert_eq!((fixture.server.counters().gets, fixture.server.counters().not_my_vbucket), (500, 0));
}

#[tokio::test]
async fn writes_honour_presence_and_cas() {
    let fixture = Fixture::new().await;
    assert_eq!(get_error_kind(fixture.client.replace("a", 0, None).await), ErrorKind::DocumentNotFound);
    let first = fixture.client.insert("a", 1, None).await.unwrap().cas();
    assert_eq!(get_error_kind(fixture.client.insert("a", 2, None).await), ErrorKind::DocumentExists);
    let second = fixture.client.replace("a", 3, ReplaceOptions::new().cas(first)).await.unwrap().cas();
    assert_eq!(
        get_error_kind(fixture.client.replace("a", 4, ReplaceOptions::new().cas(first)).await),
        ErrorKind::CasMismatch
    );
    assert_eq!(
        get_error_kind(fixture.client.remove("a", RemoveOptions::new().cas(first)).await),
        ErrorKind::CasMismatch
    );
    assert_eq!(fixture.stored.get("a"), Some((b"3".to_vec(), second)));
    fixture.client.remove("a", RemoveOptions::new().cas(second)).await.unwrap();
    assert_eq!(fixture.stored.get("a"), None);
}

#[tokio::test]
async fn a_cas_increases_and_encodes_the_time_of_the_change() {
    let fixture = Fixture::new().await;
    let stamps: Vec<u64> = (0..1000).map(|_| fixture.stored.put("a", "{}")).collect();
    assert!(stamps.is_sorted_by(|earlier, later| earlier < later));
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap();
    assert!(now.abs_diff(Duration::from_nanos(stamps[0])) < MINUTE);
}

#[tokio::test]
async fn a_cas_can_decrease() {
    let fixture = Fixture::new().await;
    let earlier = fixture.stored.put("a", "{}") - 1_000_000_001;
    fixture.stored.set_cas("a", earlier);
    assert_eq!(fixture.client.get("a", None).await.unwrap().cas(), earlier);
    assert_eq!(fixture.query_rows(PAGE).await[0][1], earlier.to_string());
}

#[tokio::test]
async fn a_tombstone_has_a_cas_and_an_unknown_key_is_an_error() {
    let fixture = Fixture::new().await;
    fixture.stored.put("a", "{}");
    let cas = fixture.stored.delete("a");
    let tombstone = fixture.client.exists("a", None).await.unwrap();
    assert_eq!((tombstone.exists(), tombstone.cas()), (false, cas));
    assert_eq!(get_error_kind(fixture.client.get("a", None).await), ErrorKind::DocumentNotFound);
    assert_eq!(get_error_kind(fixture.client.exists("never", None).await), ErrorKind::DocumentNotFound);
    assert!(fixture.query_rows(PAGE).await.is_empty());
}

#[tokio::test]
async fn only_a_get_counts_as_a_body_fetch() {
    let fixture = Fixture::new().await;
    let keys = fixture.insert_documents(2);
    fixture.query_rows(PAGE).await;
    assert!(fixture.client.exists(&keys[0], None).await.unwrap().exists());
    fixture.client.get(&keys[1], None).await.unwrap();
    assert_eq!(
        [fixture.stored.get_body_fetch_count(&keys[0]), fixture.stored.get_body_fetch_count(&keys[1])],
        [0, 1]
    );
    fixture.server.reset_counters();
    assert_eq!((fixture.stored.get_body_fetch_count(&keys[1]), fixture.server.counters().gets), (0, 0));
}

#[tokio::test]
async fn a_binary_document_keeps_its_bytes_and_is_listed_with_no_fields() {
    let fixture = Fixture::new().await;
    let body = b"{\"at\":{\"utc\":1}}\xff\x00";
    let cas = fixture.client.upsert_raw("a", body, 3 << 24, None).await.unwrap().cas();
    assert_eq!(fixture.client.get("a", None).await.unwrap().content_as_raw(), (&body[..], 3 << 24));
    assert_eq!(fixture.query_rows(PAGE).await, [json!(["a", cas.to_string(), 0, null])]);
}

#[tokio::test]
async fn a_counter_is_a_bare_number() {
    let fixture = Fixture::new().await;
    let binary = fixture.client.binary();
    assert_eq!(get_error_kind(binary.increment("n", None).await), ErrorKind::DocumentNotFound);
    for _ in 0..2 {
        binary.increment("n", IncrementOptions::new().initial(40).delta(2)).await.unwrap();
    }
    assert_eq!(fixture.client.get("n", None).await.unwrap().content_as_raw(), (&b"42"[..], 0));
    fixture.stored.put("object", "{}");
    assert!(binary.increment("object", None).await.is_err());
}

#[tokio::test]
async fn an_expired_document_is_absent_but_listed_until_purged() {
    let fixture = Fixture::new().await;
    fixture.stored.put("a", "{}");
    fixture.stored.expire("a");
    assert_eq!(get_error_kind(fixture.client.get("a", None).await), ErrorKind::DocumentNotFound);
    assert!(!fixture.client.exists("a", None).await.unwrap().exists());
    assert_ne!(fixture.query_rows(PAGE).await[0][2], 0);
    fixture.stored.purge_expired();
    assert!(fixture.query_rows(PAGE).await.is_empty());
}

#[tokio::test]
async fn a_touch_sets_an_expiry_that_then_passes() {
    let fixture = Fixture::new().await;
    let cas = fixture.stored.put("a", "{}");
    assert!(fixture.client.touch("a", MINUTE, None).await.unwrap().cas() > cas);
    let expiry = Duration::from_secs(fixture.query_rows(PAGE).await[0][2].as_u64().unwrap());
    assert!((UNIX_EPOCH + expiry).duration_since(SystemTime::now()).unwrap() <= MINUTE);
    fixture.client.touch("a", Duration::from_secs(1), None).await.unwrap();
    wait_until(|| fixture.stored.get("a").is_none()).await;
}

#[tokio::test]
async fn a_lock_hides_the_cas_from_reads_but_not_from_the_index() {
    let fixture = Fixture::new().await;
    let cas = fixture.stored.put("a", "{}");
    let lock_cas = fixture.client.get_and_lock("a", Duration::from_secs(30), None).await.unwrap().cas();
    let locked = fixture.client.get("a", None).await.unwrap();
    assert_eq!((locked.cas(), locked.content_as::<Value>().unwrap()), (LOCKED_CAS, json!({})));
    assert_eq!(fixture.client.exists("a", None).await.unwrap().cas(), LOCKED_CAS);
    assert_eq!(fixture.query_rows(PAGE).await[0][1], cas.to_string());
    fixture.client.unlock("a", lock_cas, None).await.unwrap();
    assert_eq!(fixture.client.get("a", None).await.unwrap().cas(), cas);
    assert_eq!(
        get_error_kind(fixture.client.unlock("a", lock_cas, None).await),
        ErrorKind::DocumentNotLocked
    );
}

#[tokio::test]
async fn a_ping_is_answered_by_both_nodes() {
    let fixture = Fixture::new().await;
    let options = PingOptions::new().service_types(vec![ServiceType::KV]);
    let report = fixture.cluster.bucket("shop").ping(options).await.unwrap();
    let states: Vec<_> = report.services[&ServiceType::KV].iter().map(|node| &node.state).collect();
    assert!(matches!(states[..], [PingState::Ok, PingState::Ok]), "{states:?}");
}

#[tokio::test]
async fn a_write_waits_for_a_lock_to_expire() {
    let fixture = Fixture::new().await;
    fixture.stored.put("a", "{}");
    fixture.stored.lock("a", MINUTE);
    let shorten_lock = async {
        wait_until(|| fixture.server.counters().mutations >= 2).await;
        assert_eq!(fixture.stored.get("a").unwrap().0, b"{}");
        fixture.stored.lock("a", Duration::from_millis(10));
    };
    let (written, ()) = tokio::join!(fixture.client.upsert("a", 1, None), shorten_lock);
    assert_eq!(fixture.stored.get("a"), Some((b"1".to_vec(), written.unwrap().cas())));
}
