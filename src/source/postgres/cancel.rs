//! Cancel requests that wait for the server to close the connection, as those of libpq do.
//!
//! The driver's `cancel_query` closes the connection immediately after the request. PgBouncer 1.18 can exit
//! if that happens before it has forwarded the request.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::TryFutureExt;
use futures::future::MapOk;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpStream, UnixStream};
use tokio_postgres::config::Host;
use tokio_postgres::tls::{ChannelBinding, MakeTlsConnect, TlsConnect, TlsStream};
use tokio_postgres::{CancelToken, Config};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::either::Either;

type Socket = WaitForClose<Either<TcpStream, UnixStream>>;

/// `config` is that of the token's connection, and must have a `hostaddr` unless it names a Unix socket.
/// Returns `None` if the request or the wait failed.
pub async fn send_cancel_request(
    token: CancelToken,
    config: &Config,
    mut tls: MakeRustlsConnect,
) -> Option<()> {
    let (host, port) = (config.get_hosts().first()?, *config.get_ports().first()?);
    let socket = match (config.get_hostaddrs().first(), host) {
        (None, Host::Unix(path)) => {
            Either::Right(UnixStream::connect(path.join(format!(".s.PGSQL.{port}"))).await.ok()?)
        }
        (ip_address, _) => Either::Left(TcpStream::connect((*ip_address?, port)).await.ok()?),
    };
    let host_name = if let Host::Tcp(name) = host { name.as_str() } else { "" };
    let Ok(tls) = MakeTlsConnect::<Socket>::make_tls_connect(&mut tls, host_name);
    token.cancel_query_raw(WaitForClose(socket), WaitForClose(tls)).await.ok()
}

/// A stream whose shutdown sends nothing and waits for the peer to close it, or a TLS connector that
/// returns such a stream. The shutdown of an ordinary TLS stream sends `close_notify`.
struct WaitForClose<T>(T);

impl<S: AsyncRead + Unpin> AsyncRead for WaitForClose<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for WaitForClose<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut bytes = [0; 64];
        loop {
            let mut discarded = ReadBuf::new(&mut bytes);
            ready!(self.as_mut().poll_read(context, &mut discarded))?;
            if discarded.filled().is_empty() {
                return Poll::Ready(Ok(()));
            }
        }
    }
}

impl<S: TlsStream + Unpin> TlsStream for WaitForClose<S> {
    fn channel_binding(&self) -> ChannelBinding {
        self.0.channel_binding()
    }
}

impl<T: TlsConnect<Socket>> TlsConnect<Socket> for WaitForClose<T> {
    type Stream = WaitForClose<T::Stream>;
    type Error = T::Error;
    type Future = MapOk<T::Future, fn(T::Stream) -> Self::Stream>;

    fn connect(self, socket: Socket) -> Self::Future {
        self.0.connect(socket).map_ok(WaitForClose)
    }
}
