//! An HTTP proxy in front of the real index, to inject faults and to act between two requests.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::header::HeaderMap;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::runtime::Runtime;

use super::{TestEnvironment, search};

#[derive(Clone, Default)]
pub struct Request {
    pub method: String,
    /// Includes the query string.
    pub path: String,
    pub headers: HeaderMap,
    pub body: Bytes,
}

pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Request {
    pub fn is_bulk(&self) -> bool {
        self.path.starts_with("/_bulk")
    }

    pub fn is_get(&self) -> bool {
        self.path.starts_with("/_mget")
    }

    /// A scan's request for any page but its first.
    pub fn is_subsequent_page(&self) -> bool {
        self.body_contains("search_after")
    }

    pub fn body_contains(&self, text: &str) -> bool {
        String::from_utf8_lossy(&self.body).contains(text)
    }

    /// `None` if the server does not answer.
    pub fn forward(&self) -> Option<Reply> {
        let request = search::HTTP.request(self.method.parse().unwrap(), search::get_url() + &self.path);
        let reply = request.headers(self.headers.clone()).body(self.body.clone()).send().ok()?;
        let (status, mut headers) = (reply.status().as_u16(), reply.headers().clone());
        headers.remove("content-length");
        headers.remove("transfer-encoding");
        Some(Reply { status, headers, body: reply.bytes().ok()? })
    }

    /// Forwards the request, and applies `edit` to the JSON of the reply.
    pub fn forward_and_edit(&self, edit: impl FnOnce(&mut Value)) -> Option<Reply> {
        let reply = self.forward()?;
        let mut json = serde_json::from_slice(&reply.body).unwrap();
        edit(&mut json);
        Some(Reply { body: json.to_string().into(), ..reply })
    }
}

impl Reply {
    pub fn error(status: u16, kind: &str) -> Option<Self> {
        let body = serde_json::json!({"error": {"type": kind, "reason": "injected"}, "status": status});
        Some(Self { status, headers: HeaderMap::new(), body: body.to_string().into() })
    }
}

/// Returns the reply to a request, or `None` to close the connection. It may block. A panic in it
/// fails the test when the proxy is dropped.
type Hook = dyn Fn(&Request) -> Option<Reply> + Send + Sync;

pub struct Proxy {
    pub url: String,
    runtime: Option<Runtime>,
    has_panicked: Arc<AtomicBool>,
}

impl Proxy {
    pub fn start(hook: impl Fn(&Request) -> Option<Reply> + Send + Sync + 'static) -> Self {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let has_panicked = Arc::new(AtomicBool::new(false));
        let panic_flag = has_panicked.clone();
        let hook = move |request: &Request| {
            let reply = catch_unwind(AssertUnwindSafe(|| hook(request)));
            panic_flag.fetch_or(reply.is_err(), Ordering::Relaxed);
            reply.unwrap_or_default()
        };
        let (url, hook) = (format!("http://{}", listener.local_addr().unwrap()), Arc::new(hook) as Arc<Hook>);
        runtime.spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let (hook, _) = (hook.clone(), socket.set_nodelay(true));
                let service = service_fn(move |request| handle_request(request, hook.clone()));
                tokio::spawn(
                    hyper::server::conn::http1::Builder::new()
                        .serve_connection(TokioIo::new(socket), service),
                );
            }
        });
        Self { url, runtime: Some(runtime), has_panicked }
    }

    /// Starts a proxy, and sets the job's `index.url` to it.
    pub fn intercept_all(
        env: &Arc<TestEnvironment>,
        hook: impl Fn(&TestEnvironment, &Request) -> Option<Reply> + Send + Sync + 'static,
    ) -> Self {
        let weak = Arc::downgrade(env);
        let proxy = Self::start(move |request| hook(&*weak.upgrade()?, request));
        env.set_job_keys(&format!("index.url = '{}'", proxy.url));
        proxy
    }

    /// Forwards everything except refresh requests, so that searches stay stale if the index has no refresh interval.
    pub fn without_refresh(env: &Arc<TestEnvironment>) -> Self {
        Self::intercept_all(env, |_, request| match request.path.contains("refresh=true") {
            true => Some(Reply { status: 200, headers: HeaderMap::new(), body: "{}".into() }),
            false => request.forward(),
        })
    }

    /// Passes the first request that `matches` to `hook`, and forwards all others.
    pub fn intercept_once(
        env: &Arc<TestEnvironment>,
        matches: fn(&Request) -> bool,
        hook: impl Fn(&TestEnvironment, &Request) -> Option<Reply> + Send + Sync + 'static,
    ) -> Self {
        let has_matched = AtomicBool::new(false);
        Self::intercept_all(env, move |env, request| {
            if matches(request) && !has_matched.swap(true, Ordering::Relaxed) {
                hook(env, request)
            } else {
                request.forward()
            }
        })
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.runtime.take().unwrap().shutdown_background();
        let has_panicked = self.has_panicked.load(Ordering::Relaxed);
        assert!(!has_panicked || std::thread::panicking(), "a proxy hook panicked; its message is above");
    }
}

async fn handle_request(
    request: hyper::Request<Incoming>,
    hook: Arc<Hook>,
) -> Result<hyper::Response<Full<Bytes>>, &'static str> {
    let (head, body) = request.into_parts();
    let body = body.collect().await.map_err(|_| "the client disconnected")?.to_bytes();
    let request =
        Request { method: head.method.to_string(), path: head.uri.to_string(), headers: head.headers, body };
    // On a plain thread, since the hooks use blocking clients that start runtimes of their own.
    let (sender, receiver) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || drop(sender.send(hook(&request))));
    let reply = receiver.await.ok().flatten().ok_or("the hook closed the connection")?;
    let mut response = hyper::Response::new(Full::new(reply.body));
    (*response.status_mut(), *response.headers_mut()) = (reply.status.try_into().unwrap(), reply.headers);
    Ok(response)
}
