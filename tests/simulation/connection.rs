//! One run's connection to the simulated servers. Every request takes time, and may fail, stall or crash the run.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};
use trueup::error::{Error, Result};

use crate::state::SharedSimulation;

/// Longer than the lease's term, so that another run can take over.
const STALL_MILLIS: u64 = 12_000;

/// A fault of a run's process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessFault {
    Crash,
    Stall,
}

/// When the fault occurs.
#[derive(Clone, Copy, Debug)]
pub enum FaultTrigger {
    /// After this many hops, which can reach every step of a run.
    Hop(u32),
    /// While the run sends the write with this index.
    Write(u32),
}

pub struct SimulatedConnection {
    pub simulation: SharedSimulation,
    /// The run's number, in start order.
    pub number: usize,
    scheduled_fault: Mutex<Option<(ProcessFault, FaultTrigger)>>,
    stalled_until: Mutex<Instant>,
    pub crashed: Notify,
}

impl SimulatedConnection {
    pub fn new(
        simulation: SharedSimulation,
        number: usize,
        scheduled_fault: Option<(ProcessFault, FaultTrigger)>,
    ) -> Self {
        Self {
            simulation,
            number,
            scheduled_fault: scheduled_fault.into(),
            stalled_until: Instant::now().into(),
            crashed: Notify::new(),
        }
    }

    pub fn get_holder_name(&self) -> String {
        format!("run {}", self.number)
    }

    /// Half a round trip.
    pub async fn simulate_hop(&self) {
        let (fault, delay) = {
            let mut scheduled_fault = self.scheduled_fault.lock();
            let fault = match &mut *scheduled_fault {
                Some((fault, FaultTrigger::Hop(0))) => Some(*fault),
                Some((_, FaultTrigger::Hop(left))) => {
                    *left -= 1;
                    None
                }
                _ => None,
            };
            let simulation = &mut *self.simulation.lock();
            if let Some(fault) = fault {
                *scheduled_fault = None;
                simulation.checker.record_note(format!("{}: {fault:?}", self.get_holder_name()));
                simulation.checker.counters.crashes += u64::from(fault == ProcessFault::Crash);
                simulation.checker.counters.stalls += u64::from(fault == ProcessFault::Stall);
            }
            if fault == Some(ProcessFault::Stall) {
                *self.stalled_until.lock() = Instant::now() + simulation.draw_duration(STALL_MILLIS);
            }
            let max_millis = if simulation.draw_bool(0.1) { 400 } else { 20 };
            (fault, simulation.draw_duration(max_millis))
        };
        if fault == Some(ProcessFault::Crash) {
            self.crashed.notify_one();
            return std::future::pending().await;
        }
        sleep(delay.max(Duration::from_millis(1))).await;
        let until = *self.stalled_until.lock();
        sleep_until(until).await;
    }

    /// Sends a request that takes effect at one instant between its two hops.
    pub async fn send_request<T>(&self, serve: impl FnOnce(&mut crate::state::Simulation) -> T) -> Result<T> {
        self.simulate_hop().await;
        let answer = {
            let simulation = &mut *self.simulation.lock();
            let answer = serve(simulation);
            // The adapters retry, so few failures reach a run.
            if simulation.draw_bool(simulation.parameters.fault_rate / 50.0) {
                Err(Error::failed("a request failed"))
            } else {
                Ok(answer)
            }
        };
        self.simulate_hop().await;
        answer
    }

    /// If a fault is scheduled for this write, moves it to the write's first or second hop.
    pub fn count_write(&self) {
        if let Some((_, trigger)) = &mut *self.scheduled_fault.lock() {
            *trigger = match *trigger {
                FaultTrigger::Write(0) => FaultTrigger::Hop(self.simulation.lock().rng.u32(..2)),
                FaultTrigger::Write(left) => FaultTrigger::Write(left - 1),
                hop => hop,
            };
        }
    }
}
