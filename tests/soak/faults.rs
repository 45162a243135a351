//! The proxies between trueup and both servers. The writer does not go through them.

use std::sync::Arc;
use std::thread::{self, sleep};
use std::time::Duration;

use parking_lot::RwLock;

use crate::Counters;
use crate::support::proxy::Request;
use crate::support::{Proxy, Reply, TestEnvironment, relay};
use crate::writer::Writer;

pub const WRITES: &str = "proxy: requests to write";

pub struct Faults {
    injector: Arc<FaultInjector>,
    _proxy: Proxy,
}

struct FaultInjector {
    /// Every request holds the read lock until the server has answered.
    is_enabled: RwLock<bool>,
    writer: Arc<Writer>,
    counters: Arc<Counters>,
}

impl Faults {
    pub fn start(env: &Arc<TestEnvironment>, writer: Arc<Writer>, counters: Arc<Counters>) -> Self {
        let injector = Arc::new(FaultInjector { is_enabled: true.into(), writer, counters });
        let (source_injector, index_injector) = (injector.clone(), injector.clone());
        relay::start_postgres_relay(env, move |_| {
            !*source_injector.is_enabled.read() || inject_postgres_fault(&source_injector.counters)
        });
        let _proxy = Proxy::intercept_all(env, move |_, request| match *index_injector.is_enabled.read() {
            true => index_injector.handle_request(request),
            false => index_injector.forward(request),
        });
        Self { injector, _proxy }
    }

    /// Returns once no request is in flight.
    pub fn stop(&self) {
        *self.injector.is_enabled.write() = false;
    }
}

fn sleep_randomly() {
    sleep(Duration::from_millis(fastrand::u64(20..400)));
}

fn inject_postgres_fault(counters: &Counters) -> bool {
    match fastrand::u16(..1_000) {
        0..2 => {
            counters.add("proxy: PostgreSQL disconnected", 1);
            return false;
        }
        2..6 => {
            counters.add("proxy: PostgreSQL delayed", 1);
            sleep_randomly();
        }
        _ => {}
    }
    true
}

impl FaultInjector {
    /// Injects a fault into one request in twelve, and into one in four of the writes, which are rare.
    fn handle_request(self: &Arc<Self>, request: &Request) -> Option<Reply> {
        self.counters.add("proxy: requests", 1);
        self.counters.add(WRITES, request.is_bulk().into());
        let unavailable = || Reply::error(503, "unavailable_shards_exception");
        let (fault, reply) = match fastrand::u8(..if request.is_bulk() { 28 } else { 84 }) {
            0 => ("disconnected", None),
            1 => ("applied, then disconnected", self.forward(request).and(None)),
            2 => {
                let (request, this) = (request.clone(), self.clone());
                thread::spawn(move || {
                    let is_on = this.is_enabled.read();
                    sleep_randomly();
                    is_on.then(|| this.forward(&request))
                });
                ("disconnected, then applied late", None)
            }
            3 => {
                sleep_randomly();
                ("delayed", self.forward(request))
            }
            4 => ("answered 429", Reply::error(429, "es_rejected_execution_exception")),
            5 => ("answered 503", unavailable()),
            6 => ("applied, then answered 503", self.forward(request).and(unavailable())),
            _ => return self.forward(request),
        };
        self.counters.add(&format!("proxy: {fault}"), 1);
        reply
    }

    fn forward(&self, request: &Request) -> Option<Reply> {
        let reply = request.forward()?;
        if request.is_bulk() {
            self.writer.check_repair(&request.body);
        }
        Some(reply)
    }
}
