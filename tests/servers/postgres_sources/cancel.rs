//! Cancel requests, as a pooler receives them. PgBouncer 1.18 can exit if the client closes the connection first.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixListener;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::support::TestEnvironment;

/// `AuthenticationOk`, `BackendKeyData` and `ReadyForQuery`.
const STARTUP_RESPONSE: &[u8] = b"R\0\0\0\x08\0\0\0\0K\0\0\0\x0cPID_KEY_Z\0\0\0\x05I";
const CANCEL_REQUEST: &[u8] = b"\x04\xd2\x16\x2ePID_KEY_";
const SSL_REQUEST: &[u8] = b"\x04\xd2\x16\x2f";

/// Reads a connection's first packet, without its length.
fn read_startup_packet(stream: &mut impl Read) -> Vec<u8> {
    let mut length = [0; 4];
    stream.read_exact(&mut length).unwrap();
    let mut packet = vec![0; u32::from_be_bytes(length) as usize - 4];
    stream.read_exact(&mut packet).unwrap();
    packet
}

fn accept_ssl_request(listener: &TcpListener, response: &[u8]) -> TcpStream {
    let mut stream = listener.accept().unwrap().0;
    assert_eq!(read_startup_packet(&mut stream), SSL_REQUEST);
    stream.write_all(response).unwrap();
    stream
}

/// Runs an audit of a server that never responds to a statement, and never closes a connection.
fn assert_cancel_connection_stays_open<S: Read + Write>(
    env: &TestEnvironment,
    url: &str,
    accept_connection: impl Fn() -> S + Send + 'static,
) {
    let (sender, receiver) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        let mut session = accept_connection();
        read_startup_packet(&mut session);
        session.write_all(STARTUP_RESPONSE).unwrap();
        let mut cancel = accept_connection();
        let (request, received_at) = (read_startup_packet(&mut cancel), Instant::now());
        let extra_byte_count = cancel.read(&mut [0]).unwrap_or(0);
        sender.send((request, extra_byte_count, received_at.elapsed())).unwrap();
    });
    env.set_job_keys(&format!("source = {{url = '{url}', timeout = '3s'}}"));
    env.run("audit").assert_exit_code(3).assert_output_contains("source.timeout");
    let (request, extra_byte_count, open_duration) = receiver.recv_timeout(Duration::from_secs(30)).unwrap();
    assert_eq!((&request[..], extra_byte_count), (CANCEL_REQUEST, 0));
    assert!(
        open_duration > Duration::from_millis(500),
        "the client closed the connection after {open_duration:?}"
    );
}

#[test]
fn a_cancel_connection_stays_open_over_tcp() {
    let (env, listener) = (TestEnvironment::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let url = format!("postgres://user@localhost:{}/shop", listener.local_addr().unwrap().port());
    assert_cancel_connection_stays_open(&env, &url, move || accept_ssl_request(&listener, b"N"));
}

#[test]
fn a_cancel_connection_stays_open_over_a_unix_socket() {
    let (env, directory) = (TestEnvironment::new(), tempfile::tempdir().unwrap());
    let listener = UnixListener::bind(directory.path().join(".s.PGSQL.6432")).unwrap();
    let url = format!("host={} port=6432 user=user", directory.path().display());
    assert_cancel_connection_stays_open(&env, &url, move || listener.accept().unwrap().0);
}

/// The certificate is valid for `host`, and not for `hostaddr`.
#[test]
fn a_cancel_connection_stays_open_over_verified_tls() {
    let (env, listener) = (TestEnvironment::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let arguments = "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout key.pem -out cert.pem \
                     -addext subjectAltName=DNS:localhost -addext basicConstraints=critical,CA:FALSE";
    let directory = env.directory.path();
    let output = Command::new("openssl").args(arguments.split(' ')).current_dir(directory).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let certificate_path = directory.join("cert.pem");
    let chain = vec![CertificateDer::from_pem_file(&certificate_path).unwrap()];
    let key = PrivateKeyDer::from_pem_file(directory.join("key.pem")).unwrap();
    let builder = ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let config = Arc::new(builder.with_single_cert(chain, key).unwrap());
    let url = format!(
        "host=localhost hostaddr=127.0.0.1 port={} user=user sslmode=verify-full sslrootcert={}",
        listener.local_addr().unwrap().port(),
        certificate_path.display()
    );
    assert_cancel_connection_stays_open(&env, &url, move || {
        StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), accept_ssl_request(&listener, b"S"))
    });
}
