//! Converts SIGTERM, SIGINT and `--timeout` to a shutdown request.

use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};

use crate::engine::shutdown::Shutdown;
use crate::error::{Error, Result};

pub fn install_shutdown_handlers(timeout: Option<Duration>) -> Result<Shutdown> {
    let shutdown = Shutdown::default();
    for (kind, name) in [(SignalKind::terminate(), "SIGTERM"), (SignalKind::interrupt(), "SIGINT")] {
        let mut signals = signal(kind).map_err(|error| {
            Error::failed(format!("cannot install the {name} handler: {error}"))
                .with_advice("Check that the container or sandbox allows signal handlers.")
        })?;
        cancel_on_event(shutdown.clone(), async move { signals.recv().await }, format!("stopped by {name}"));
    }
    if let Some(timeout) = timeout {
        let reason = format!("stopped by --timeout {}", humantime::format_duration(timeout));
        cancel_on_event(shutdown.clone(), tokio::time::sleep(timeout), reason);
    }
    Ok(shutdown)
}

fn cancel_on_event(shutdown: Shutdown, event: impl Future + Send + 'static, reason: String) {
    tokio::spawn(async move {
        event.await;
        tracing::warn!("{reason}. Finishing the batches in flight.");
        shutdown.cancel(Error::failed(reason));
    });
}
