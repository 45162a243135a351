//! Sends a report to a Pushgateway and a webhook. A failure changes neither the verdict nor the exit code.

use std::convert::Infallible;
use std::time::Duration;

use reqwest::header::{CONTENT_TYPE, RETRY_AFTER};
use reqwest::redirect::Policy;
use serde_json::json;

use super::config::{Notify, ReportConfig};
use super::format::{metrics, summary};
use super::model::{Command, Report, Status};
use crate::error::{Error, Result, get_root_cause};
use crate::net::retry::{parse_retry_after, retry_transient};
use crate::util::text::truncate_chars;

/// Includes all retries. It is short, because a terminating pod has only its grace period left.
const TIMEOUT: Duration = Duration::from_secs(8);
const FIRST_PUSH_DELAY: Duration = Duration::from_secs(1);
const PUSH_INTERVAL: Duration = Duration::from_secs(10);
/// Slack splits a message of over 4,000 characters, which would break the code block.
const MAX_DETAIL_CHARS: usize = 3_000;
const MAX_LINE_CHARS: usize = 500;

/// `report_address` is the URL or the location of the stored report.
pub async fn send_notifications(config: &ReportConfig, report: &Report, metrics: &str, report_address: &str) {
    let call_webhook = async {
        let is_selected =
            config.notify == Notify::Always || matches!(report.status, Status::Drift | Status::Incomplete);
        let Some(url) = config.webhook_url.as_ref().filter(|_| is_selected) else { return };
        let body = json!({"text": format_webhook_message(report, report_address)}).to_string();
        warn_if_failed(
            send_post_request("report.webhook_url", url.expose(), "application/json", &body).await,
        );
    };
    futures::join!(async { warn_if_failed(push_metrics(config, report, metrics).await) }, call_webhook);
}

/// Pushes the metrics of a running `sync` until the future is dropped.
pub async fn push_periodically(config: &ReportConfig, get_report: impl Fn() -> Report) -> Infallible {
    if config.pushgateway_url.is_none() {
        return std::future::pending().await;
    }
    let (mut delay, mut has_failed) = (FIRST_PUSH_DELAY, false);
    loop {
        tokio::time::sleep(std::mem::replace(&mut delay, PUSH_INTERVAL)).await;
        let report = get_report();
        let result = push_metrics(config, &report, &metrics::render_in_progress(&report)).await;
        if let (Err(error), false) = (&result, has_failed) {
            tracing::warn!("cannot push the metrics, and will retry every {PUSH_INTERVAL:?}: {error}");
        }
        has_failed = result.is_err();
    }
}

/// A `sync` has its own group, so that it does not replace the metrics of the job's audits.
async fn push_metrics(config: &ReportConfig, report: &Report, metrics: &str) -> Result<()> {
    let Some(url) = &config.pushgateway_url else { return Ok(()) };
    let mut labels = metrics::list_identity_labels(report);
    labels.extend((report.command == Command::Sync).then(|| ("mode", "sync".to_owned())));
    let group = String::from_iter(labels.iter().map(|(name, value)| format!("/{name}/{value}")));
    // Unlike PUT, POST keeps the metrics that are not in the request.
    let url = format!("{}/metrics/job/trueup{group}", url.expose().trim_end_matches('/'));
    send_post_request("report.pushgateway_url", &url, "text/plain; version=0.0.4", metrics).await
}

fn warn_if_failed(result: Result<()>) {
    if let Err(error) = result {
        tracing::warn!("the result of this run was not delivered to {error}");
    }
}

/// Text from documents and servers goes in a code block, where it cannot trigger a Slack mention.
fn format_webhook_message(report: &Report, report_address: &str) -> String {
    let emoji = match report.status {
        Status::InSync | Status::Repaired => ":white_check_mark:",
        Status::Drift => ":warning:",
        Status::Incomplete => ":x:",
    };
    let lines = summary::list_lines(report)
        .into_iter()
        .map(|(label, line)| format!("{label:10} {}\n", truncate_chars(&line, MAX_LINE_CHARS)));
    let detail = String::from_iter(lines).replace('`', "'");
    let message = format!(
        "{emoji} *{}: {}* ({})\n```\n{}```\n{report_address}",
        report.name,
        summary::describe_verdict(report),
        summary::describe_run(report),
        truncate_chars(&detail, MAX_DETAIL_CHARS)
    );
    message.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

/// `url` is a secret, so an error starts with its job `key` instead, and never quotes the response body.
async fn send_post_request(key: &str, url: &str, content_type: &str, body: &str) -> Result<()> {
    let send = async || -> Result<()> {
        let convert_error = |error: reqwest::Error| {
            Error::transient(format!("{key}: {}", get_root_cause(&error.without_url())))
        };
        let client = reqwest::Client::builder().redirect(Policy::none()).build().map_err(convert_error)?;
        let request = client.post(url).header(CONTENT_TYPE, content_type).body(body.to_owned());
        let response = request.send().await.map_err(convert_error)?;
        let cause = format!("{key}: the server returned HTTP {}", response.status());
        let retry_after = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok());
        match response.status().as_u16() {
            200..300 => Ok(()),
            429 | 500.. => {
                Err(Error::transient(cause).with_retry_after(retry_after.and_then(parse_retry_after)))
            }
            _ => Err(Error::failed(cause)),
        }
    };
    let result = tokio::time::timeout(TIMEOUT, retry_transient(send)).await;
    result.unwrap_or_else(|_| {
        Err(Error::failed(format!("{key}: timed out after {TIMEOUT:?}, including retries")))
    })
}
