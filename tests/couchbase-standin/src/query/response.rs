//! The query service's response: a head, the rows, and only then errors and status.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use bytes::Bytes;
use hyper::{Response, StatusCode};
use serde_json::{Value, json};

use super::error::QueryError;
use crate::http::{Chunks, build_chunked_response, build_json_response};

/// Chunks have this size regardless of row boundaries, so clients receive rows that span chunks.
const CHUNK_BYTES: usize = 16 * 1024;

/// The text of the `results` array, without its brackets.
#[derive(Default)]
pub struct Rows {
    text: Vec<u8>,
    pub count: u64,
}

impl Rows {
    /// The buffer to append exactly one JSON value to.
    pub fn start_row(&mut self) -> &mut Vec<u8> {
        self.text.extend_from_slice(if self.count == 0 { b"\n" } else { b",\n" });
        self.count += 1;
        &mut self.text
    }
}

pub enum Completion {
    Success,
    Stopped,
    Error(QueryError),
    Disconnected,
}

pub struct Envelope {
    request_id: String,
    pub client_context_id: String,
    started: Instant,
}

impl Envelope {
    pub fn new() -> Self {
        static REQUESTS: AtomicU64 = AtomicU64::new(0);
        let serial = REQUESTS.fetch_add(1, Ordering::Relaxed);
        let request_id = format!("00000000-0000-4000-8000-{serial:012x}");
        Self { request_id, client_context_id: String::new(), started: Instant::now() }
    }

    /// The response to a statement that was not executed.
    pub fn build_error_response(&self, error: &QueryError) -> Response<Chunks> {
        let body = json!({
            "requestID": self.request_id,
            "clientContextID": self.client_context_id,
            "errors": build_errors(error),
            "status": "fatal",
            "metrics": self.build_metrics(&Rows::default(), 1),
        });
        build_json_response(error.http_status, body)
    }

    pub fn build_results_response(&self, rows: Rows, completion: Completion) -> Response<Chunks> {
        let (request, context) = (json!(self.request_id), json!(self.client_context_id));
        let head = format!(
            r#"{{"requestID": {request}, "clientContextID": {context}, "signature": "json", "results": ["#
        );
        let tail = |status_fields: &str, error_count| {
            format!("\n],\n{status_fields},\n\"metrics\": {}\n}}\n", self.build_metrics(&rows, error_count))
        };
        let tail = match &completion {
            Completion::Success => Some(tail(r#""status": "success""#, 0)),
            Completion::Stopped => Some(tail(r#""status": "stopped""#, 0)),
            Completion::Error(error) => {
                Some(tail(&format!(r#""errors": {}, "status": "errors""#, build_errors(error)), 1))
            }
            Completion::Disconnected => None,
        };

        let mut chunks = vec![Bytes::from(head)];
        let mut text = Bytes::from(rows.text);
        while !text.is_empty() {
            chunks.push(text.split_to(CHUNK_BYTES.min(text.len())));
        }
        let breaks_off = tail.is_none();
        chunks.extend(tail.map(Bytes::from));
        build_chunked_response(StatusCode::OK, chunks, breaks_off)
    }

    fn build_metrics(&self, rows: &Rows, error_count: u32) -> Value {
        let elapsed = format!("{:.3}ms", self.started.elapsed().as_secs_f64() * 1e3);
        let mut metrics = json!({
            "elapsedTime": elapsed,
            "executionTime": elapsed,
            "resultCount": rows.count,
            "resultSize": rows.text.len(),
        });
        if error_count > 0 {
            metrics["errorCount"] = json!(error_count);
        }
        metrics
    }
}

fn build_errors(error: &QueryError) -> Value {
    json!([{"code": error.code, "msg": error.message}])
}
