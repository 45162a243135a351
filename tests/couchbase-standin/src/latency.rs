//! The delay added to every reply.

use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{io, thread};

use tokio::sync::oneshot;

/// Models a network: each reply is sent a fixed time after its own request arrived, so the delays of
/// pipelined requests overlap.
///
/// A dedicated thread runs the timers, because tokio's timer rounds up to whole milliseconds, which would
/// double a delay of 1 ms. The thread exits when this value is dropped.
pub struct Latency {
    delay: Duration,
    timers: mpsc::Sender<(Instant, oneshot::Sender<()>)>,
}

impl Latency {
    pub fn new(delay: Duration) -> io::Result<Self> {
        let (alarms, queue) = mpsc::channel::<(Instant, oneshot::Sender<()>)>();
        thread::Builder::new().name("standin-latency".into()).spawn(move || {
            let mut waiting: Vec<(Instant, oneshot::Sender<()>)> = Vec::new();
            loop {
                let now = Instant::now();
                for (_, alarm) in waiting.extract_if(.., |(due, _)| *due <= now) {
                    _ = alarm.send(());
                }
                let next = waiting.iter().map(|(due, _)| *due - now).min();
                match queue.recv_timeout(next.unwrap_or(Duration::MAX)) {
                    Ok(alarm) => waiting.push(alarm),
                    Err(mpsc::RecvTimeoutError::Timeout) => {}
                    Err(mpsc::RecvTimeoutError::Disconnected) => return,
                }
            }
        })?;
        Ok(Self { delay, timers: alarms })
    }

    /// Returns once a reply that was ready at `ready` may be sent.
    pub async fn wait_for_delay(&self, ready: Instant) {
        if ready.elapsed() < self.delay {
            let (alarm, rung) = oneshot::channel();
            _ = self.timers.send((ready + self.delay, alarm));
            _ = rung.await;
        }
    }
}
