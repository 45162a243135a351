//! Sends one request to the cluster, with failover between nodes and a concurrency limit.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use bytes::Bytes;
use elasticsearch::http::Method;
use elasticsearch::http::headers::{ACCEPT_ENCODING, CONTENT_TYPE, HeaderMap, HeaderValue};
use tokio::time::Instant;
use url::Url;

use super::address::Address;
use super::reply::{Reply, build_internal_error};
use crate::error::{Error, get_root_cause, iterate_causes};
use crate::net::concurrency_limit::ConcurrencyLimiter;
use crate::net::{retry, tls};

/// The endpoints that carry documents. The others are cheap, and a lease renewal must not wait for a permit.
const LIMITED_ENDPOINTS: [&str; 3] = ["_search", "_mget", "_bulk"];

pub struct Cluster {
    pub address: Address,
    /// The position in `address.nodes` of the node in use. It advances when that node fails.
    current_node: AtomicUsize,
    pub limiter: ConcurrencyLimiter,
    pub needs_index_in_path: AtomicBool,
}

pub struct Request {
    pub method: Method,
    /// Includes the query string, and has no leading slash.
    pub path: String,
    pub body: Option<Bytes>,
}

/// A request that got no reply.
pub struct TransportError {
    pub error: Error,
    /// False only if no connection was made, so that no server can have executed the request.
    pub may_have_arrived: bool,
}

impl Request {
    fn endpoint(&self) -> &str {
        self.path.split('?').next().and_then(|path| path.rsplit('/').next()).unwrap_or_default()
    }
}

impl Cluster {
    pub fn new(address: Address) -> Self {
        let limiter = ConcurrencyLimiter::default();
        Self { address, current_node: 0.into(), limiter, needs_index_in_path: false.into() }
    }

    pub async fn send_request(&self, request: Request) -> Result<Reply, TransportError> {
        let Some(endpoint) = LIMITED_ENDPOINTS.into_iter().find(|endpoint| *endpoint == request.endpoint())
        else {
            return self.send_with_failover(&request).await;
        };
        let (permit, sent_at) = (self.limiter.acquire_permit().await, Instant::now());
        let result = self.send_with_failover(&request).await;
        match &result {
            Ok(reply) if !matches!(reply.status, 429 | 503 | 504) => {
                permit.record_reply(endpoint, reply.body.len() + request.body.map_or(0, |body| body.len()));
            }
            Ok(reply) => {
                self.limiter.pause_requests(reply.retry_after.unwrap_or_default());
                self.limiter.back_off(sent_at);
            }
            Err(failure) if failure.may_have_arrived => self.limiter.back_off(sent_at),
            Err(_) => {}
        }
        result
    }

    /// Skips nodes that cannot be connected to. A request that may have arrived is not resent here, since only
    /// the caller knows whether it is idempotent. The caller's retry goes to the next node.
    async fn send_with_failover(&self, request: &Request) -> Result<Reply, TransportError> {
        let (nodes, first) = (&self.address.nodes, self.current_node.load(Relaxed));
        let mut current = first;
        loop {
            let (result, next) =
                (self.send_to_node(&nodes[current], request).await, (current + 1) % nodes.len());
            let has_failed = !matches!(&result, Ok(reply) if !matches!(reply.status, 502..=504));
            let advance = || self.current_node.compare_exchange(current, next, Relaxed, Relaxed).is_ok();
            if has_failed && next != current && advance() {
                let (failed_node, next_node) = (format_origin(&nodes[current]), format_origin(&nodes[next]));
                tracing::warn!("index node {failed_node} failed; switching to {next_node}");
            }
            match result {
                Err(TransportError { may_have_arrived: false, .. }) if next != first => current = next,
                result => return result,
            }
        }
    }

    async fn send_to_node(&self, node: &Url, request: &Request) -> Result<Reply, TransportError> {
        let mark_unsent = |error| TransportError { error, may_have_arrived: false };
        // The leading dot keeps a colon in the first segment from being read as a scheme.
        let url = node.join(&format!("./{}", request.path));
        let url = url.map_err(|error| mark_unsent(build_internal_error("build a request's URL", error)))?;
        let mut headers = match &self.address.signer {
            Some(signer) => {
                let body = request.body.clone().unwrap_or_default();
                signer.sign_request(format_method(request.method), &url, body).await.map_err(mark_unsent)?
            }
            None => HeaderMap::new(),
        };
        // Compressing a page takes the server five times as long as producing it.
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        if request.endpoint() == "_bulk" {
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/x-ndjson"));
        }
        let (transport, body, sent_at) = (&self.address.transport, request.body.clone(), Instant::now());
        let response = transport.send(request.method, url.as_str(), headers, None::<&()>, body, None).await;
        let response = response.map_err(|error| build_transport_error(node, &error))?;
        let get_header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
        Ok(Reply {
            status: response.status_code().as_u16(),
            is_elasticsearch: get_header("x-elastic-product").is_some(),
            retry_after: get_header("retry-after").and_then(retry::parse_retry_after),
            may_quote_documents: LIMITED_ENDPOINTS.contains(&request.endpoint())
                || request.endpoint() == "_simulate",
            sent_at,
            body: response.bytes().await.map_err(|error| build_transport_error(node, &error))?,
        })
    }
}

fn build_transport_error(node: &Url, error: &elasticsearch::Error) -> TransportError {
    let http_error = iterate_causes(error).find_map(|cause| cause.downcast_ref::<reqwest::Error>());
    let (cause, advice) = match error.is_timeout() {
        true => (
            "the request exceeded `index.timeout`".to_owned(),
            "Check the cluster's load, or increase the timeout.",
        ),
        false => (get_root_cause(error), "Check that the server is running at the address in `index.url`."),
    };
    let server = format!("the index at {}", format_origin(node));
    TransportError {
        error: tls::convert_handshake_error("index", &server, error).unwrap_or_else(|| {
            Error::transient(format!("no reply from {server}: {cause}")).with_advice(advice)
        }),
        may_have_arrived: !http_error.is_some_and(reqwest::Error::is_connect),
    }
}

fn format_origin(node: &Url) -> String {
    node.origin().ascii_serialization()
}

fn format_method(method: Method) -> &'static str {
    match method {
        Method::Get => "GET",
        Method::Put => "PUT",
        Method::Post => "POST",
        Method::Delete => "DELETE",
        Method::Head => "HEAD",
    }
}
