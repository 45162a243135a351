//! The key-value service: one connection's reads and writes.

mod documents;
mod frame;
mod sasl;
mod session;
mod status;

use std::io;
use std::time::Instant;

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;

use crate::cluster::Cluster;
use frame::Request;
use session::Session;

const READ_BYTES: usize = 64 * 1024;

/// The server stops reading from a client when this many reply batches are waiting to be sent.
const MAX_WAITING_BATCHES: usize = 1024;

/// Answers all the requests of one read in one write. Reading continues while earlier batches
/// are delayed.
pub async fn serve(
    cluster: &Cluster,
    node: usize,
    stream: impl AsyncRead + AsyncWrite,
    has_certificate: bool,
) -> io::Result<()> {
    let (mut reader, mut writer) = tokio::io::split(stream);
    let (batches, mut waiting) = mpsc::channel::<(Instant, Vec<u8>)>(MAX_WAITING_BATCHES);

    let read = async move {
        let mut session = Session::new(cluster, node, has_certificate);
        let mut input = BytesMut::with_capacity(READ_BYTES);
        while reader.read_buf(&mut input).await? > 0 {
            let mut replies = Vec::new();
            while let Some((request, length)) = Request::parse(&input)? {
                session.handle_request(&request, &mut replies)?;
                input.advance(length);
            }
            let ready = Instant::now() + std::mem::take(&mut session.injected_delay);
            if batches.send((ready, replies)).await.is_err() {
                break;
            }
            input.reserve(READ_BYTES);
        }
        io::Result::Ok(())
    };
    let write = async {
        while let Some((ready, replies)) = waiting.recv().await {
            if ready > Instant::now() {
                tokio::time::sleep_until(ready.into()).await;
            }
            cluster.latency.wait_for_delay(ready).await;
            writer.write_all(&replies).await?;
            writer.flush().await?;
        }
        Ok(())
    };
    tokio::try_join!(read, write).map(|_| ())
}
