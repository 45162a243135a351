use couchbase::error::ErrorKind;
use couchbase_standin::{LOCKED_CAS, Options};
use serde_json::{Value, json};

use crate::support::*;

/// The plan's operators, depth first.
async fn list_operators(fixture: &Fixture, statement: &str) -> Vec<Value> {
    fn collect_operators(operator: &Value, all: &mut Vec<Value>) {
        all.push(operator.clone());
        let children = operator["~children"].as_array().into_iter().flatten();
        children.chain(operator.get("~child")).for_each(|child| collect_operators(child, all));
    }
    let mut all = Vec::new();
    collect_operators(&fixture.query_rows(&format!("EXPLAIN {statement}")).await[0]["plan"], &mut all);
    all
}

fn find_operator<'a>(operators: &'a [Value], name: &str) -> Option<&'a Value> {
    operators.iter().find(|operator| operator["#operator"] == name)
}

#[tokio::test]
async fn a_created_index_covers_the_page() {
    let fixture = Fixture::new().await;
    fixture.stored.drop_indexes();
    let create =
        "CREATE INDEX ix ON shop.sales.orders (META().id, META().cas, META().expiration, `at`.`utc`)";
    fixture.query_rows(create).await;
    let plan = list_operators(&fixture, PAGE).await;
    let scan = find_operator(&plan, "IndexScan3").unwrap();
    assert_eq!((&scan["index"], &scan["covers"][3]), (&json!("ix"), &json!("cover (((`d`.`at`).`utc`))")));
    assert_eq!((find_operator(&plan, "Fetch"), find_operator(&plan, "Order")), (None, None));
    assert_eq!(fixture.get_query_error(create).await, ErrorKind::IndexExists);
}

#[tokio::test]
async fn a_primary_index_covers_only_the_keys() {
    let fixture = Fixture::new().await;
    fixture.stored.drop_indexes();
    fixture.query_rows("CREATE PRIMARY INDEX ON shop.sales.orders").await;
    let plan = list_operators(&fixture, PAGE).await;
    assert_eq!(find_operator(&plan, "IndexScan3").unwrap().get("covers"), None);
    assert!(find_operator(&plan, "Fetch").is_some());
    let plan = list_operators(&fixture, &format!("{KEYS} WHERE META(d).id > $after")).await;
    assert_eq!(find_operator(&plan, "IndexScan3").unwrap()["covers"], json!(["cover ((meta(`d`).`id`))"]));
    assert_eq!(
        find_operator(&list_operators(&fixture, KEYS).await, "PrimaryScan3").unwrap()["index"],
        "#primary"
    );
}

#[tokio::test]
async fn a_fetch_reads_bodies_omits_expired_documents_sees_locks_and_returns_no_expiry() {
    let fixture = Fixture::new().await;
    fixture.stored.drop_indexes();
    fixture.stored.create_primary_index();
    let keys = fixture.insert_documents(3);
    fixture.stored.expire(&keys[0]);
    fixture.client.touch(&keys[1], MINUTE, None).await.unwrap();
    fixture.stored.lock(&keys[1], MINUTE);
    assert_eq!(
        fixture.query(PAGE, build_page_options("", 2)).await.rows,
        [json!([keys[1], LOCKED_CAS.cast_signed().to_string(), 0, null])]
    );
    assert_eq!(
        (fixture.stored.get_body_fetch_count(&keys[1]), fixture.server.counters().query_fetches),
        (1, 1)
    );
}

#[tokio::test]
async fn an_index_that_does_not_lead_with_the_key_leaves_a_sequential_scan() {
    let fixture = Fixture::new().await;
    fixture.stored.drop_indexes();
    fixture.query_rows("CREATE INDEX ix ON shop.sales.orders (price, META().id)").await;
    let keys = fixture.insert_documents(20);
    assert_eq!(
        find_operator(&list_operators(&fixture, PAGE).await, "PrimaryScan3").unwrap()["using"],
        "sequentialscan"
    );
    assert_eq!(
        fixture.query_rows(&format!("{KEYS} WHERE META(d).id > 'k00009' ORDER BY META(d).id")).await,
        keys[10..]
    );
}

#[tokio::test]
async fn an_older_server_with_no_index_cannot_plan_but_can_count() {
    let fixture = Fixture::with_options(Options { sequential_scan: false, ..Options::default() }).await;
    fixture.stored.drop_indexes();
    assert_eq!(fixture.get_query_error(PAGE).await, ErrorKind::PlanningFailure);
    assert_eq!(fixture.get_query_error(&format!("EXPLAIN {PAGE}")).await, ErrorKind::PlanningFailure);
    assert_eq!(fixture.query_rows(COUNT).await, [0]);
}

#[tokio::test]
async fn a_descending_order_is_sorted_after_the_scan() {
    let fixture = Fixture::new().await;
    let plan =
        list_operators(&fixture, &format!("{KEYS} WHERE META(d).id > '' ORDER BY META(d).id DESC LIMIT 1"))
            .await;
    assert!(find_operator(&plan, "Order").is_some());
    assert_eq!(find_operator(&plan, "IndexScan3").unwrap().get("limit"), None);
}
