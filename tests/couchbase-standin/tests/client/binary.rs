use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::support::*;

fn create_command() -> Command {
    Command::new(env!("CARGO_BIN_EXE_couchbase-standin"))
}

fn write_ndjson(name: &str, lines: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    std::fs::write(&path, lines).unwrap();
    path
}

fn send_http_request(ready: &Value, request: &str, body: &str) -> Value {
    let mut stream =
        TcpStream::connect(ready["http_url"].as_str().unwrap().trim_start_matches("http://")).unwrap();
    write!(stream, "{request} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap()
}

#[tokio::test]
async fn the_binary_loads_and_serves_documents_and_exits_when_its_input_closes() {
    let file = write_ndjson("good.ndjson", r#"{"key": "a", "cas": 9007199254740993, "value": {"n": 1.10}}"#);
    let mut child = create_command()
        .args(["--bucket", "shop", "--load"])
        .arg(file)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let line = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let ready: Value = serde_json::from_str(&line).unwrap();

    let cluster = connect(ready["connection_string"].as_str().unwrap(), build_password_options()).await;
    let client = cluster.bucket("shop").default_collection();
    let found = client.get("a", None).await.unwrap();
    assert_eq!((found.content_as_raw().0, found.cas()), (&br#"{"n": 1.10}"#[..], 9007199254740993));
    assert_eq!(send_http_request(&ready, "GET /standin/counters", "")["gets"], 1);
    assert_eq!(
        send_http_request(&ready, "POST /standin/documents", r#"{"key": "a", "deleted": true}"#)["applied"],
        1
    );
    assert!(!client.exists("a", None).await.unwrap().exists());

    drop(child.stdin.take());
    assert!(child.wait().unwrap().success());
}

#[test]
fn an_invalid_line_is_reported_by_number() {
    let file = write_ndjson("bad.ndjson", "{\"key\": \"a\", \"value\": 1}\n{\"key\": \"b\"}\n");
    let output = create_command().arg("--load").arg(file).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("bad.ndjson: line 2"));
}

#[test]
fn a_wrong_flag_exits_2() {
    assert_eq!(create_command().args(["--index", "other"]).output().unwrap().status.code(), Some(2));
}
