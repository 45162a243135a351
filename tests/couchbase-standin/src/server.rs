//! Starts the nodes, and provides the API that controls them.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::runtime::{self, Runtime};
use tokio_rustls::TlsAcceptor;

use crate::cluster::{Cluster, DEFAULT_NAME};
use crate::faults::FaultSchedule;
use crate::topology::{HOST, NODE_COUNT, Ports, get_vbucket};
use crate::{Certificates, Collection, Counters, Fault, Options, http, kv, lock, tls};

/// A running cluster of two nodes, which stops when dropped.
///
/// It has its own threads, so it works in synchronous tests and with any async runtime.
pub struct StandIn {
    cluster: Arc<Cluster>,
    certificates: Certificates,
    runtime: Option<Runtime>,
}

impl StandIn {
    /// Listens on free loopback ports, plain and TLS. Clients may connect as soon as it returns.
    pub fn start(options: Options) -> io::Result<Self> {
        let (certificates, acceptor) = tls::generate_certificates().map_err(io::Error::other)?;
        let mut sockets = Vec::new();
        let mut nodes = Vec::new();
        for node in 0..NODE_COUNT {
            let mut bind = |service, acceptor: Option<&TlsAcceptor>| {
                let socket = TcpSocket::new_v4()?;
                socket.bind((std::net::Ipv4Addr::LOCALHOST, 0).into())?;
                let port = socket.local_addr()?.port();
                sockets.push((socket, node, service, acceptor.cloned()));
                io::Result::Ok(port)
            };
            nodes.push(Ports {
                kv: bind(Service::Kv, None)?,
                kv_tls: bind(Service::Kv, Some(&acceptor))?,
                http: bind(Service::Http, None)?,
                http_tls: bind(Service::Http, Some(&acceptor))?,
            });
        }

        let cluster = Arc::new(Cluster::new(options, nodes)?);
        let runtime = runtime::Builder::new_multi_thread().worker_threads(NODE_COUNT).enable_all().build()?;
        let handle = runtime.handle().clone();
        let server = Self { cluster: cluster.clone(), certificates, runtime: Some(runtime) };
        let _context = handle.enter();
        for (socket, node, service, acceptor) in sockets {
            let endpoint = Endpoint { cluster: cluster.clone(), node, service, acceptor };
            handle.spawn(endpoint.accept_connections(socket.listen(1024)?));
        }
        Ok(server)
    }

    /// `couchbase://`, with both nodes.
    pub fn connection_string(&self) -> String {
        format!("couchbase://{}", self.list_addresses(|ports| ports.kv).join(","))
    }

    /// `couchbases://`, with both nodes.
    pub fn tls_connection_string(&self) -> String {
        format!("couchbases://{}", self.list_addresses(|ports| ports.kv_tls).join(","))
    }

    /// The first node's plain HTTP service, with no trailing slash.
    pub fn http_url(&self) -> String {
        format!("http://{}", self.list_addresses(|ports| ports.http)[0])
    }

    pub fn certificates(&self) -> &Certificates {
        &self.certificates
    }

    /// The default collection of the bucket in [`Options`].
    pub fn default_collection(&self) -> Collection {
        self.collection(&self.cluster.options.bucket, DEFAULT_NAME, DEFAULT_NAME)
    }

    /// Returns the collection, after creating it, its scope and its bucket if they do not exist.
    pub fn collection(&self, bucket: &str, scope: &str, collection: &str) -> Collection {
        self.cluster.ensure_collection([bucket, scope, collection])
    }

    /// Fails some of the coming requests to the fault's service, counted from 0: `0..1` is the
    /// next one, `2..3` the third, and `0..u64::MAX` all. A client's retry is a new request.
    pub fn inject_fault(&self, fault: Fault, requests: Range<u64>) {
        let schedule = if fault.is_kv() { &self.cluster.kv_faults } else { &self.cluster.query_faults };
        lock(schedule).add(fault, requests);
    }

    pub fn clear_faults(&self) {
        *lock(&self.cluster.kv_faults) = FaultSchedule::default();
        *lock(&self.cluster.query_faults) = FaultSchedule::default();
    }

    /// Moves this key's vBucket to the other node. A client learns of the move only from its next request.
    pub fn move_vbucket_of(&self, key: &str) {
        lock(&self.cluster.topology).move_vbucket(get_vbucket(key.as_bytes()));
    }

    pub fn counters(&self) -> Counters {
        *lock(&self.cluster.counters)
    }

    /// Zeroes the counters, and every key's [`Collection::get_body_fetch_count`].
    pub fn reset_counters(&self) {
        self.cluster.reset_counters();
    }

    /// Every distinct statement received, sorted.
    pub fn statements(&self) -> Vec<String> {
        lock(&self.cluster.statements).iter().cloned().collect()
    }

    fn list_addresses(&self, port: fn(&Ports) -> u16) -> Vec<String> {
        let topology = lock(&self.cluster.topology);
        topology.nodes.iter().map(|ports| format!("{HOST}:{}", port(ports))).collect()
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        // A plain drop blocks, which tokio forbids inside an async test.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

#[derive(Clone, Copy)]
enum Service {
    Kv,
    Http,
}

/// One listening port.
#[derive(Clone)]
struct Endpoint {
    cluster: Arc<Cluster>,
    node: usize,
    service: Service,
    acceptor: Option<TlsAcceptor>,
}

impl Endpoint {
    async fn accept_connections(self, listener: TcpListener) {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => _ = tokio::spawn(self.clone().handle_connection(stream)),
                Err(_) => tokio::task::yield_now().await,
            }
        }
    }

    async fn handle_connection(self, stream: TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let Some(acceptor) = &self.acceptor else { return self.serve(stream, false).await };
        let stream = acceptor.accept(stream).await?;
        let has_certificate = stream.get_ref().1.peer_certificates().is_some();
        self.serve(stream, has_certificate).await
    }

    async fn serve(
        self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        has_certificate: bool,
    ) -> io::Result<()> {
        match self.service {
            Service::Kv => kv::serve(&self.cluster, self.node, stream, has_certificate).await,
            Service::Http => http::serve(self.cluster, stream, has_certificate).await,
        }
    }
}
