//! The tests' client for the index server. It shares no code with trueup's.

use std::sync::LazyLock;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::blocking::Client;
use serde_json::Value;

use super::get_server_url;

/// Trusts the CA of the secured servers, if they are running.
pub static HTTP: LazyLock<Client> = LazyLock::new(|| {
    let ca = std::env::var("TRUEUP_SERVERS_RUN").map(|run| std::fs::read(run + "/certificates/ca.pem"));
    let ca = ca.into_iter().flatten().map(|pem| reqwest::Certificate::from_pem(&pem).unwrap());
    ca.fold(Client::builder(), |builder, ca| builder.add_root_certificate(ca))
        .no_proxy()
        .timeout(None)
        .build()
        .unwrap()
});

pub fn get_url() -> String {
    get_server_url("TRUEUP_TEST_INDEX")
}

pub fn percent_encode(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

pub fn send_request(method: &str, path: &str, body: String) -> (u16, String) {
    let request = HTTP.request(method.parse().unwrap(), format!("{}/{path}", get_url()));
    let reply = request.header("content-type", "application/json").body(body).send().unwrap();
    (reply.status().as_u16(), reply.text().unwrap())
}

/// A request that must succeed. A null body sends none.
#[track_caller]
pub fn send_json(method: &str, path: &str, body: &Value) -> Value {
    let (status, text) =
        send_request(method, path, if body.is_null() { String::new() } else { body.to_string() });
    assert!(status < 300, "{method} {path}: {text}");
    serde_json::from_str(&text).unwrap()
}

pub fn get_json(path: &str) -> Value {
    serde_json::from_str(&send_request("GET", path, String::new()).1).unwrap()
}

/// Indexes documents, each with its action's metadata, and makes them searchable.
#[track_caller]
pub fn send_bulk(index: &str, documents: impl IntoIterator<Item = (Value, String)>) {
    let body: String =
        documents.into_iter().map(|(action, body)| format!("{{\"index\":{action}}}\n{body}\n")).collect();
    let (_, reply) = send_request(
        "POST",
        &format!("{index}/_bulk?refresh=true&filter_path=errors,error,items.*.error"),
        body,
    );
    assert_eq!(reply, r#"{"errors":false}"#);
}
