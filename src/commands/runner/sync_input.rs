//! Passes the ids on standard input to `sync`.

use std::io::{self, BufRead, BufReader, Read};
use std::sync::{Arc, OnceLock};

use tokio::sync::mpsc::{Sender, channel};
use tokio_util::sync::CancellationToken;

use super::scope::{STANDARD_INPUT_NAME, read_id_lines};
use crate::commands::sync::ChangeInput;
use crate::error::Error;
use crate::util::text::decode_to_utf8;

const CHANNEL_CAPACITY: usize = 8_192;

/// Reads standard input until the token is cancelled.
struct CancellableStdin(CancellationToken);

impl Read for CancellableStdin {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // Returning end of file would turn a partial line into an id.
        if self.0.is_cancelled() {
            Err(io::ErrorKind::ConnectionAborted.into())
        } else {
            io::stdin().read(buffer)
        }
    }
}

/// Starts a thread that reads standard input. Also returns a cell for the error of the first invalid line.
pub fn spawn_input_reader() -> (ChangeInput, Arc<OnceLock<Error>>) {
    let ((sender, ids), close_request) = (channel(CHANNEL_CAPACITY), CancellationToken::new());
    let first_error = Arc::new(OnceLock::new());
    let (stdin_token, thread_error) = (close_request.clone(), first_error.clone());
    std::thread::spawn(move || forward_ids(&stdin_token, &sender, &thread_error));
    (ChangeInput { ids, close_request }, first_error)
}

/// Logs and skips an invalid line, which must not end a long-running `sync`.
fn forward_ids(close_request: &CancellationToken, sender: &Sender<String>, first_error: &OnceLock<Error>) {
    let mut input = BufReader::new(CancellableStdin(close_request.clone()));
    // The decoder reads ahead to detect a byte order mark, which would delay a short first id until the second.
    let text: Box<dyn BufRead> = match input.fill_buf() {
        Ok([0xef | 0xfe | 0xff, ..]) => Box::new(decode_to_utf8(input)),
        _ => Box::new(input),
    };
    for id in read_id_lines(text, STANDARD_INPUT_NAME.to_owned()) {
        match id.map(|id| sender.blocking_send(id)) {
            Ok(Ok(())) => {}
            Err(error) if !close_request.is_cancelled() => {
                tracing::warn!("skipping a line, so the run will have no verdict: {error}");
                first_error.get_or_init(|| error);
            }
            _ => return,
        }
    }
}
