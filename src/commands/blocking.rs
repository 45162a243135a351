//! Makes blocking work interruptible.

use tokio::runtime::Handle;
use tokio::sync::oneshot;

use crate::engine::shutdown::Shutdown;
use crate::error::{Error, Result};

/// Runs `task` on its own thread, so that a shutdown ends the wait even if `task` blocks in a read or a long loop.
pub async fn run_blocking<T: Send + 'static>(
    shutdown: &Shutdown,
    task: impl AsyncFnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (runtime, (sender, receiver)) = (Handle::current(), oneshot::channel());
    std::thread::Builder::new().spawn(move || drop(sender.send(runtime.block_on(task())))).map_err(
        |error| {
            Error::failed(format!("cannot start a thread: {error}"))
                .with_advice("Check the process's limits on threads, open files and memory.")
        },
    )?;
    let result = async {
        receiver.await.map_err(|_| {
            Error::failed("a worker thread panicked")
                .with_advice("This is a bug in trueup. Report it with the log.")
        })?
    };
    shutdown.run_until_shutdown(result).await
}
