//! Keeps parsing and hashing off the threads that serve sockets.

use std::cell::Cell;

use crate::error::{Error, Result};

thread_local! {
    /// Replaces the result of the work that [`offload`] is running on this thread.
    static TASK_FAILURE: Cell<Option<Error>> = const { Cell::new(None) };
}

/// Smaller inputs are processed on the calling thread, since a thread switch would cost more.
const MIN_OFFLOAD_BYTES: usize = 32 << 10;

/// Runs `work` on rayon's pool. `input_bytes` is the size of its input.
pub async fn offload<T: Send + 'static>(
    input_bytes: usize,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let work = || {
        TASK_FAILURE.set(None);
        let result = work();
        TASK_FAILURE.take().map_or(result, Err)
    };
    if input_bytes < MIN_OFFLOAD_BYTES {
        return work();
    }
    let (sender, receiver) = tokio::sync::oneshot::channel();
    // The receiver is dropped only if the run was stopped.
    rayon::spawn(move || drop(sender.send(work())));
    receiver.await.map_err(|_| {
        Error::failed("a worker thread ended without a result")
            .with_advice("This is a bug in trueup. Report it.")
    })?
}

/// Makes the enclosing [`offload`] return `error`. For code whose own errors affect only one document.
pub fn fail_current_task(error: Error) {
    TASK_FAILURE.set(Some(error));
}

pub fn get_core_count() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}
