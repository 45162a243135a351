//! Reports in S3. `scripts/test --all` starts a server and runs the ignored tests.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::Value;

use crate::common::{RunOutput, RunningProcess, create_command};
use crate::support::{Proxy, Reply, TestEnvironment, get_server_url};

const SECRET: &str = "trueup-secret";

/// With static keys, the client queries no other credential provider.
fn run_with_endpoint(endpoint: &str, secret: &str, env: &TestEnvironment, line: &str) -> RunOutput {
    let mut command = create_command(env.directory.path());
    command
        .args(line.replace("JOB", &env.write_job_file()).replace("{name}", &env.name).split(' '))
        .arg("--json");
    command.env_clear().env("TMPDIR", env.directory.path()).envs([
        ("AWS_ENDPOINT", endpoint),
        ("AWS_ALLOW_HTTP", "true"),
        ("AWS_REGION", "us-east-1"),
        ("AWS_ACCESS_KEY_ID", "trueup"),
        ("AWS_SECRET_ACCESS_KEY", secret),
    ]);
    let output = RunningProcess::start(command, env.directory.path().join("none"), b"").wait();
    assert!(!output.format_output().contains(secret), "{}", output.format_output());
    RunOutput { report: output.stdout.lines().last().unwrap().parse().unwrap(), ..output }
}

fn run(env: &TestEnvironment, line: &str) -> RunOutput {
    run_with_endpoint(&get_server_url("TRUEUP_TEST_S3"), SECRET, env, line)
}

/// Accesses the bucket without trueup. Returns the response's headers and body.
fn send_s3_request(method: &str, path: &str, body: &str) -> String {
    let output = Command::new("curl")
        .args([
            "--silent",
            "--include",
            "--noproxy",
            "*",
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
            "--request",
            method,
        ])
        .args(["--user", &format!("trueup:{SECRET}"), "--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"])
        .args(if body.is_empty() { vec![] } else { vec!["--data-binary", body] })
        .arg(format!("{}/reports/{path}", get_server_url("TRUEUP_TEST_S3")))
        .output();
    String::from_utf8(output.unwrap().stdout).unwrap()
}

#[test]
#[ignore = "needs an S3 server"]
fn a_stored_audit_is_repaired_from_and_shows_in_the_history() {
    let env = TestEnvironment::with_products(3);
    env.set_job_keys("report = {store = 's3://reports/team', keep = '30d'}").put_row("new", 1, "{}");
    let old = format!("team/{}/20200101T000000Z-0000", env.name);
    let report = format!(
        r#"{{"format": 1, "name": "{}", "run_id": "20200101T000000Z-0000", "finished_at": "2020-01-01"}}"#,
        env.name
    );
    send_s3_request("PUT", &format!("{old}/report.json"), &report);
    send_s3_request("PUT", &format!("{old}/notes.txt"), "mine");

    let audit = run(&env, "audit JOB").assert_status("drift");
    let prefix = format!("team/{}/{}", env.name, audit.get_field("run_id").as_str().unwrap());
    let page = send_s3_request("GET", &format!("{prefix}/report.html"), "");
    assert!(page.contains("text/html; charset=utf-8") && page.contains("Drift in 1 document"), "{page:.500}");
    assert!(send_s3_request("GET", &format!("{old}/report.json"), "").contains("NoSuchKey"));
    assert!(send_s3_request("GET", &format!("{old}/notes.txt"), "").ends_with("mine"));

    let next = audit.get_field("next_command").as_str().unwrap();
    assert!(next.contains(&format!("s3://reports/{prefix}")), "{next}");
    run(&env, &shlex::split(next).unwrap()[1..].join(" "))
        .assert_status("repaired")
        .assert_field("listed", 1);
    env.put_row("new", 2, r#"{"a": 1}"#);
    run(&env, "audit JOB").assert_status("drift");
    run(&env, "history s3://reports/team/{name}")
        .assert_field("came_back", 1)
        .assert_field("runs.1.status", "repaired");
    assert!(send_s3_request("GET", &format!("team/{}/history.html", env.name), "").contains("Recurring ids"));
    let remaining = std::fs::read_dir(env.directory.path())
        .unwrap()
        .filter(|entry| entry.as_ref().unwrap().path().is_dir());
    assert_eq!(remaining.count(), 0);
}

#[test]
#[ignore = "needs an S3 server"]
fn findings_too_large_for_one_request_are_uploaded_and_downloaded_intact() {
    let env = TestEnvironment::new();
    let line = |n| {
        format!(
            r#"{{"id": "{n}", "kind": "missing", "outcome": "found", "fields": [], "detail": "{}"}}"#,
            "x".repeat(12_000)
        )
    };
    let report = r#"{"format": 1, "status": "drift", "drift": {"missing": 1000}, "partition": {"index": 0, "count": 1}}"#;
    std::fs::create_dir(env.directory.path().join("part")).unwrap();
    env.write_file("part/drift.ndjson", Vec::from_iter((0..1_000).map(line)).join("\n"));
    env.write_file("part/report.json", report);
    // The second report replaces the first.
    for _ in 0..2 {
        run(&env, "merge part --out s3://reports/{name}/0").assert_status("drift");
    }
    send_s3_request("PUT", &format!("{}/0/report.json", env.name), report);
    run(&env, "merge s3://reports/{name} --out whole")
        .assert_status("drift")
        .assert_field("drift.missing", 1_000);
}

#[test]
#[ignore = "needs an S3 server"]
fn the_partitions_of_a_group_coordinate_through_the_bucket() {
    let env = TestEnvironment::with_products(9);
    env.set_job_keys("report.store = 's3://reports'").put_row("new", 1, "{}");
    run(&env, "audit JOB --group g --partition 0/2 --sample-slot 7").assert_field("partition.index", 0);
    run(&env, "audit JOB --group g --partition 1/2")
        .assert_status("drift")
        .assert_field("parts", 2)
        .assert_field("sample.slot", 7);
    assert!(
        send_s3_request("GET", &format!(".groups/{}/g/part-0/report.json", env.name), "")
            .contains("NoSuchKey")
    );
}

#[test]
#[ignore = "needs an S3 server"]
fn wrong_keys_stop_a_repair_before_it_writes() {
    let env = TestEnvironment::with_products(1);
    env.set_job_keys("report.store = 's3://reports'").put_row("new", 1, "{}");
    run_with_endpoint(&get_server_url("TRUEUP_TEST_S3"), "hunter2", &env, "repair JOB")
        .assert_usage_error(&["HTTP 403", "credentials"]);
    assert_eq!(env.get_write_count(), 1);
}

#[test]
fn a_report_that_cannot_be_stored_is_incomplete_and_is_kept_on_disk() {
    let env = TestEnvironment::with_products(1);
    let bucket = Proxy::start(|_| Reply::error(507, "full"));
    let output = run_with_endpoint(&bucket.url, SECRET, &env, "audit JOB --out s3://reports/run")
        .assert_status("incomplete")
        .assert_output_contains("HTTP 507");
    let kept = output.get_field("error").as_str().unwrap().split_once("is only in ").unwrap().1;
    let report: Value = std::fs::read_to_string(format!("{kept}/report.json")).unwrap().parse().unwrap();
    assert_eq!(report, output.report);
}

fn create_s3_reply(status: u16, code: &str) -> Option<Reply> {
    let headers = [("etag".parse().unwrap(), "1".parse().unwrap())].into_iter().collect();
    let body = if status == 200 { String::new() } else { format!("<Error><Code>{code}</Code></Error>") };
    Some(Reply { status, headers, body: body.into() })
}

#[test]
fn a_role_that_may_only_create_objects_passes_check_and_stores_its_report() {
    let (env, objects) = (TestEnvironment::with_products(1), Arc::new(Mutex::new(BTreeSet::new())));
    let created = objects.clone();
    let bucket = Proxy::start(move |request| {
        let is_allowed = request.method == "PUT" && created.lock().unwrap().insert(request.path.clone());
        create_s3_reply(if is_allowed { 200 } else { 403 }, "AccessDenied")
    });
    let run = |line| run_with_endpoint(&bucket.url, SECRET, &env, line);
    run("audit JOB --out s3://reports/one").assert_status("in_sync");
    run("audit JOB --out s3://reports/one").assert_usage_error(&["HTTP 403"]);
    env.set_job_keys("report.store = 's3://reports'");
    run("check JOB").assert_exit_code(0).assert_output_contains("cannot recheck the open findings");
    let output = run("audit JOB").assert_status("in_sync");
    assert!(output.get_field("open_findings_error").as_str().unwrap().contains("HTTP 403"));
    assert_eq!(objects.lock().unwrap().iter().filter(|path| path.ends_with("/report.json")).count(), 2);
}

#[test]
fn check_fails_a_role_that_can_list_and_cannot_write() {
    let env = TestEnvironment::with_products(1);
    let bucket = Proxy::start(|request| match request.method.as_str() {
        "GET" => {
            Some(Reply { body: "<ListBucketResult></ListBucketResult>".into(), ..create_s3_reply(200, "")? })
        }
        _ => create_s3_reply(403, "AccessDenied"),
    });
    run_with_endpoint(&bucket.url, SECRET, env.set_job_keys("report.store = 's3://reports'"), "check JOB")
        .assert_exit_code(2)
        .assert_output_contains("cannot write");
}

#[test]
fn a_wrong_region_or_an_expired_token_stops_a_repair_before_it_writes() {
    let env = TestEnvironment::with_products(1);
    env.set_job_keys("report.store = 's3://reports'").put_row("new", 1, "{}");
    for (status, code, advice) in [
        (301, "PermanentRedirect", "AWS_REGION"),
        (400, "AuthorizationHeaderMalformed", "AWS_REGION"),
        (400, "ExpiredToken", "Renew the credentials"),
    ] {
        let bucket = Proxy::start(move |_| create_s3_reply(status, code));
        run_with_endpoint(&bucket.url, SECRET, &env, "repair JOB").assert_usage_error(&[advice]);
    }
    assert_eq!(env.get_write_count(), 1);
}

#[test]
#[ignore = "takes 35 seconds"]
fn a_ledger_download_that_is_slow_and_interrupted_completes() {
    const SLOW_BYTES: usize = 34;
    let env = TestEnvironment::with_products(3);
    env.run("audit --state state").assert_status("in_sync");
    let ledger = std::fs::read(env.directory.path().join(format!("state/{}.ledger", env.name))).unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for stream in listener.incoming() {
            let mut reader = BufReader::new(stream.unwrap());
            let head = Vec::from_iter(
                reader.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()),
            );
            let get_header = |prefix| head.iter().find_map(|line| line.strip_prefix(prefix));
            let body_bytes = get_header("content-length: ").map_or(0, |length| length.parse().unwrap());
            reader.by_ref().take(body_bytes).read_to_end(&mut Vec::new()).unwrap();
            let (mut stream, size) = (reader.into_inner(), ledger.len());
            let now = httpdate::fmt_http_date(std::time::SystemTime::now());
            let common = format!("etag: 1\r\nlast-modified: {now}\r\nconnection: close\r\n\r\n");
            if head[0].starts_with("PUT") {
                write!(stream, "HTTP/1.1 200 OK\r\ncontent-length: 0\r\n{common}").unwrap();
            } else if get_header("range: ").is_some() {
                let range = format!("content-range: bytes {SLOW_BYTES}-{}/{size}", size - 1);
                write!(
                    stream,
                    "HTTP/1.1 206 OK\r\n{range}\r\ncontent-length: {}\r\n{common}",
                    size - SLOW_BYTES
                )
                .unwrap();
                stream.write_all(&ledger[SLOW_BYTES..]).unwrap();
            } else {
                write!(stream, "HTTP/1.1 200 OK\r\ncontent-length: {size}\r\n{common}").unwrap();
                for byte in ledger[..SLOW_BYTES].chunks(1) {
                    stream.write_all(byte).unwrap();
                    std::thread::sleep(Duration::from_secs(1));
                }
            }
        }
    });
    run_with_endpoint(&endpoint, SECRET, &env, "audit JOB --state s3://reports/state")
        .assert_status("in_sync")
        .assert_field("ledger_unused", Value::Null);
}
