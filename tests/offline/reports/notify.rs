//! The requests that a webhook and a Pushgateway receive.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::mpsc::{Receiver, channel};

use serde_json::{Value, json};
use tempfile::tempdir;

use super::{
    create_finding, create_settings, format_job_text, get_incomplete_fields, publish_report, run_trueup,
};

/// Responds to one request with each of `statuses`. Returns the URL, and the head and body of each request.
fn start_server(statuses: &'static [u16]) -> (String, Receiver<(String, String)>) {
    let (listener, (sender, receiver)) = (TcpListener::bind("127.0.0.1:0").unwrap(), channel());
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for (status, stream) in statuses.iter().zip(listener.incoming()) {
            let mut stream = BufReader::new(stream.unwrap());
            let head = Vec::from_iter(
                stream.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()),
            );
            let length =
                head.iter().find_map(|line| line.strip_prefix("content-length: ")).unwrap().parse().unwrap();
            let body = std::io::read_to_string(stream.by_ref().take(length)).unwrap();
            let _ = sender.send((head.join("\n"), body));
            write!(stream.get_mut(), "HTTP/1.1 {status} \r\nconnection: close\r\n\r\n{}", head[0]).unwrap();
        }
    });
    (url, receiver)
}

fn get_message_text((_, body): (String, String)) -> String {
    body.parse::<Value>().unwrap()["text"].as_str().unwrap().to_owned()
}

#[test]
fn the_webhook_gets_the_summary_and_a_link_with_mentions_escaped() {
    let (directory, (url, requests)) = (tempdir().unwrap(), start_server(&[503, 200]));
    let settings = create_settings(
        directory.path(),
        &format!("store = 'store'\nwebhook_url = '{url}/hook'\nlink = 'https://reports.example/'"),
    );
    let findings =
        (0..20).map(|n| create_finding(n, json!({"kind": "mismatched", "fields": ["```<!channel>"]})));
    let report =
        publish_report(Some(&settings), None, 0, json!({"next_command": "trueup repair job.toml"}), findings);
    let text = get_message_text(requests.try_iter().nth(1).unwrap());
    assert!(
        text.starts_with(":warning: *products: drift in 20 documents* (audit at depth full, 60 s)"),
        "{text}"
    );
    assert!(
        text.contains("&lt;!channel&gt;")
            && text.contains("trueup repair job.toml")
            && text.matches('`').count() == 6
    );
    assert!(text.ends_with(&format!("https://reports.example/products/{}/report.html", report.run_id)));
}

#[test]
fn notify_problems_sends_nothing_for_a_run_in_sync() {
    let (directory, (url, requests)) = (tempdir().unwrap(), start_server(&[200, 200]));
    let settings = create_settings(
        directory.path(),
        &format!("store = 'store'\nwebhook_url = '{url}'\nnotify = 'problems'"),
    );
    publish_report(Some(&settings), None, 0, json!({}), []);
    publish_report(Some(&settings), None, 1, get_incomplete_fields(), []);
    let texts = Vec::from_iter(requests.try_iter().map(get_message_text));
    assert!(texts.len() == 1 && texts[0].contains("the index is down"), "{texts:?}");
}

#[test]
fn a_rejected_notification_keeps_the_exit_code_and_hides_the_url() {
    let (directory, (hook, _), (gateway, pushes)) =
        (tempdir().unwrap(), start_server(&[404]), start_server(&[400]));
    std::fs::write(directory.path().join("hook"), format!("{hook}/services/hunter2\n")).unwrap();
    let gateway = gateway.replace("//", "//user:hunter2@");
    std::fs::write(
        directory.path().join("job.toml"),
        format_job_text(&format!("webhook_url_file = 'hook'\npushgateway_url = '{gateway}/'")),
    )
    .unwrap();
    publish_report(
        None,
        Some(&directory.path().join("part")),
        0,
        json!({"partition": {"index": 0, "count": 1}}),
        [],
    );
    let output = run_trueup(directory.path(), "merge part --job job.toml --out out").assert_status("in_sync");
    let output = output
        .assert_output_contains("report.webhook_url: the server returned HTTP 404")
        .assert_output_contains("report.pushgateway_url: the server returned HTTP 400");
    assert!(!output.format_output().contains("hunter2") && !output.format_output().contains("127.0.0.1"));
    let (head, _) = pushes.try_recv().unwrap();
    assert!(
        head.starts_with("POST /metrics/job/trueup/name/products ")
            && head.contains("Basic dXNlcjpodW50ZXIy"),
        "{head}"
    );
}
