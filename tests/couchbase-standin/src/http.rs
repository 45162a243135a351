//! The HTTP routes: Couchbase's, and under `/standin/` those for scripts.

use std::convert::Infallible;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming};
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::cluster::{Cluster, DEFAULT_NAME};
use crate::{PASSWORD, USERNAME, lock, query};

pub async fn serve(
    cluster: Arc<Cluster>,
    stream: impl AsyncRead + AsyncWrite + Unpin,
    has_certificate: bool,
) -> io::Result<()> {
    let service = service_fn(move |request| {
        let cluster = cluster.clone();
        async move { Ok::<_, Infallible>(route_request(&cluster, request, has_certificate).await) }
    });
    http1::Builder::new().serve_connection(TokioIo::new(stream), service).await.map_err(io::Error::other)
}

async fn route_request(
    cluster: &Cluster,
    request: Request<Incoming>,
    has_certificate: bool,
) -> Response<Chunks> {
    let (head, body) = request.into_parts();
    let Ok(body) = body.collect().await.map(|body| body.to_bytes()) else {
        return build_json_response(
            StatusCode::BAD_REQUEST,
            json!({"error": "the request body is incomplete"}),
        );
    };
    match (head.method.as_str(), head.uri.path()) {
        ("POST", "/query/service") => {
            let authorization = format!("Basic {}", BASE64_STANDARD.encode(format!("{USERNAME}:{PASSWORD}")));
            let has_password = head.headers.get(AUTHORIZATION).is_some_and(|header| header == &authorization);
            let response = query::handle_request(cluster, &body, has_certificate || has_password).await;
            cluster.latency.wait_for_delay(Instant::now()).await;
            response
        }
        ("GET", "/admin/ping") => build_json_response(StatusCode::OK, json!({"status": "OK"})),
        ("GET", "/standin/counters") => build_json_response(StatusCode::OK, json!(*lock(&cluster.counters))),
        ("DELETE", "/standin/counters") => {
            cluster.reset_counters();
            build_json_response(StatusCode::OK, json!({}))
        }
        ("GET", "/standin/statements") => {
            build_json_response(StatusCode::OK, json!(*lock(&cluster.statements)))
        }
        ("POST", "/standin/documents") => {
            match cluster
                .ensure_collection([&cluster.options.bucket, DEFAULT_NAME, DEFAULT_NAME])
                .load(&body[..])
            {
                Ok(applied) => build_json_response(StatusCode::OK, json!({"applied": applied})),
                Err(error) => {
                    build_json_response(StatusCode::BAD_REQUEST, json!({"error": error.to_string()}))
                }
            }
        }
        _ => build_json_response(StatusCode::NOT_FOUND, json!({"error": "no such route"})),
    }
}

pub fn build_json_response(status: StatusCode, body: serde_json::Value) -> Response<Chunks> {
    build_chunked_response(status, vec![body.to_string().into()], false)
}

/// With `disconnects`, the connection is closed instead of sending the final chunk.
pub fn build_chunked_response(status: StatusCode, chunks: Vec<Bytes>, disconnects: bool) -> Response<Chunks> {
    let mut response = Response::new(Chunks { chunks: chunks.into_iter(), disconnects, flushed: false });
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

/// A body without a content length, which is therefore sent with chunked encoding.
pub struct Chunks {
    chunks: std::vec::IntoIter<Bytes>,
    disconnects: bool,
    flushed: bool,
}

impl Body for Chunks {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        match self.chunks.next() {
            Some(chunk) => Poll::Ready(Some(Ok(Frame::data(chunk)))),
            None if !self.disconnects => Poll::Ready(None),
            None if self.flushed => Poll::Ready(Some(Err(io::ErrorKind::ConnectionAborted.into()))),
            None => {
                // hyper discards what it has buffered on an error, and flushes on `Pending`.
                self.flushed = true;
                context.waker().wake_by_ref();
                Poll::Pending
            }
        }
    }
}
