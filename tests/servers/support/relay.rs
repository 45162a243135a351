//! A TCP relay in front of a real server, to stall and close its connections.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::thread;

use url::Url;

use super::{TestEnvironment, get_server_url};

/// Runs until the test process exits, also after it is dropped.
pub struct Relay {
    pub url: String,
    is_available: Arc<AtomicBool>,
    clients: Arc<Mutex<Vec<Weak<TcpStream>>>>,
}

impl Relay {
    /// Starts a relay in front of Redis.
    pub fn start() -> Self {
        Self::start_for_servers(&[get_server_url("TRUEUP_TEST_REDIS")], 6379, |_| true)
    }

    /// Each connection goes to the next of `server_urls`. `hook` sees the bytes that are about to pass in
    /// either direction. It may block, and closes the connection by returning `false`.
    fn start_for_servers(
        server_urls: &[String],
        default_port: u16,
        hook: impl Fn(&[u8]) -> bool + Send + Sync + 'static,
    ) -> Self {
        let urls = Vec::from_iter(server_urls.iter().map(|url| Url::parse(url).unwrap()));
        let addresses =
            Vec::from_iter(urls.iter().map(|url| url.socket_addrs(|| Some(default_port)).unwrap()));
        let (mut url, hook) = (urls[0].clone(), Arc::new(hook));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        url.set_host(Some("127.0.0.1")).unwrap();
        url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
        let relay = Self { url: url.into(), is_available: Arc::new(true.into()), clients: Arc::default() };
        let (is_available, clients) = (relay.is_available.clone(), relay.clients.clone());
        thread::spawn(move || {
            let accepted = listener.incoming().flatten().filter(|_| is_available.load(Ordering::SeqCst));
            for (client, address) in accepted.zip(addresses.iter().cycle()) {
                let Ok(server) = TcpStream::connect(&address[..]) else { continue };
                let (client, server) = (Arc::new(client), Arc::new(server));
                clients.lock().unwrap().push(Arc::downgrade(&client));
                for (from, to) in [(client.clone(), server.clone()), (server, client)] {
                    let hook = hook.clone();
                    thread::spawn(move || copy_stream(&from, &to, &*hook));
                }
            }
        });
        relay
    }

    /// Closes every open connection. While the relay is unavailable, it also closes new ones.
    pub fn set_available(&self, is_available: bool) {
        self.is_available.store(is_available, Ordering::SeqCst);
        for client in self.clients.lock().unwrap().drain(..).filter_map(|client| client.upgrade()) {
            let _ = client.shutdown(Shutdown::Both);
        }
    }
}

/// Starts a relay in front of PostgreSQL, and sets the job's `source.url` to it.
pub fn start_postgres_relay(
    env: &TestEnvironment,
    hook: impl Fn(&[u8]) -> bool + Send + Sync + 'static,
) -> Url {
    start_postgres_balancer(env, &[get_server_url("TRUEUP_TEST_POSTGRES")], hook)
}

/// Like [`start_postgres_relay`], but distributes the connections over `server_urls`.
pub fn start_postgres_balancer(
    env: &TestEnvironment,
    server_urls: &[String],
    hook: impl Fn(&[u8]) -> bool + Send + Sync + 'static,
) -> Url {
    let url = Relay::start_for_servers(server_urls, 5432, hook).url;
    env.set_job_keys(&format!("source.url = '{url}'"));
    Url::parse(&url).unwrap()
}

fn copy_stream(mut from: &TcpStream, mut to: &TcpStream, hook: &dyn Fn(&[u8]) -> bool) {
    let (mut buffer, _) = (vec![0; 64 << 10], to.set_nodelay(true));
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        if !hook(&buffer[..length]) || to.write_all(&buffer[..length]).is_err() {
            break;
        }
    }
    let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
}
