use couchbase::error::ErrorKind;
use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn a_page_has_exact_stamps_and_nested_fields() {
    let fixture = Fixture::new().await;
    fixture.stored.put_with_cas(
        "a",
        r#"{"x": {"utc": 0}, "at": {"z": [], "utc": "noon"}, "y": 1}"#,
        (1 << 63) + 1,
    );
    fixture.stored.put_with_cas("b\"", r#"{"at": 7}"#, 2);
    let expected = [json!(["a", "-9223372036854775807", 0, "noon"]), json!(["b\"", "2", 0, null])];
    assert_eq!(fixture.query_rows(PAGE).await, expected);
}

#[tokio::test]
async fn keyset_paging_lists_every_key_once_across_chunks() {
    let fixture = Fixture::new().await;
    let keys = fixture.insert_documents(2500);
    let mut listed: Vec<String> = Vec::new();
    for length in [1000, 1000, 500, 0] {
        let rows = fixture
            .query(PAGE, build_page_options(listed.last().map_or("", String::as_str), 1000))
            .await
            .rows;
        assert_eq!(rows.len(), length);
        listed.extend(rows.iter().map(|row| row[0].as_str().unwrap().to_owned()));
    }
    assert_eq!(listed, keys);
}

#[tokio::test]
async fn clauses_filter_order_and_limit_the_keys_bytewise() {
    let fixture = Fixture::new().await;
    for key in ["é", "b", "a", "Z"] {
        fixture.stored.put(key, "{}");
    }
    for (clauses, expected) in [
        ("META(d).id > $after ORDER BY META(d).id ASC", json!(["Z", "a", "b", "é"])),
        ("META(d).id > 'Z' AND META(d).id <= 'b' ORDER BY META(d).id", json!(["a", "b"])),
        ("META(d).id >= 'Z' AND META(d).id < 'b' ORDER BY META(d).id", json!(["Z", "a"])),
        ("META(d).id >= 'a' AND META(d).id > 'a' ORDER BY META(d).id", json!(["b", "é"])),
        ("META(d).id >= 'a' AND META(d).id <= 'a'", json!(["a"])),
        ("META(d).id > 'a' AND META(d).id < 'a'", json!([])),
        ("META(d).id > 'b' AND META(d).id < 'a'", json!([])),
        ("META(d).id > '' ORDER BY META(d).id DESC LIMIT 2 OFFSET 1", json!(["b", "a"])),
        ("META(d).id > '' ORDER BY META(d).id LIMIT 1 OFFSET 2", json!(["b"])),
    ] {
        assert_eq!(
            Value::from(fixture.query_rows(&format!("{KEYS} WHERE {clauses}")).await),
            expected,
            "{clauses}"
        );
    }
}

#[tokio::test]
async fn counts_follow_the_condition() {
    let fixture = Fixture::new().await;
    fixture.insert_documents(10);
    assert_eq!(fixture.query_rows(COUNT).await, [10]);
    assert_eq!(fixture.query_rows(&format!("{COUNT} WHERE META(d).id >= 'k00007'")).await, [3]);
}

#[tokio::test]
async fn backticks_quote_any_name() {
    let fixture = Fixture::new().await;
    fixture.stored.put("a", r#"{"a`b": 1, "c.d": 2, "e\\f": 3, "order": 4}"#);
    let statement = r"SELECT RAW [d.`a``b`, d.`c.d`, d.`e\\f`, d.`order`] FROM shop.sales.orders d";
    assert_eq!(fixture.query_rows(statement).await, [json!([1, 2, 3, 4])]);
}

#[tokio::test]
async fn anything_else_is_a_syntax_error() {
    let fixture = Fixture::new().await;
    for statement in [
        "SELECT * FROM shop",
        "DELETE FROM shop",
        "SELECT RAW META(e).id FROM shop AS d",
        "SELECT RAW [d.order] FROM shop AS d",
        "SELECT RAW META(d).id FROM `shop AS d",
        "SELECT RAW META(d).id FROM shop AS d WHERE d.price > 1",
        "SELECT RAW META(d).id FROM shop AS d LIMIT 1 LIMIT 2",
    ] {
        assert_eq!(fixture.get_query_error(statement).await, ErrorKind::ParsingFailure, "{statement}");
    }
}

#[tokio::test]
async fn a_parameter_with_no_value_is_an_error() {
    let fixture = Fixture::new().await;
    let response =
        fixture.query(&format!("{KEYS} WHERE META(d).id > $absent"), build_page_options("", 1)).await;
    assert!(response.end.unwrap_err().to_string().contains("$absent"));
}
