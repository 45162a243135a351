//! Starts the real `sync`, `repair` and `rebuild`, each with a gate, a cache and a stream.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc::Receiver;
use tokio_util::sync::CancellationToken;
use trueup::commands::rebuild::rebuild;
use trueup::commands::repair::repair;
use trueup::commands::report_builder::FindingSink;
use trueup::commands::sync::{ChangeInput, SyncOptions, sync};
use trueup::document::template::Template;
use trueup::engine::guard::WritePolicy;
use trueup::engine::invalidation::gate::Gate;
use trueup::engine::invalidation::outbox::{Cache, InvalidationTargets};
use trueup::engine::scan::ScanRequest;
use trueup::engine::write_context::WriteContext;
use trueup::error::Result;
use trueup::model::finding::Finding;
use trueup::net::rate_limit::RateLimiter;
use trueup::reconcile::guard::WriteLimits;
use trueup::report::{Command, Report};
use trueup::util::progress::Progress;

use super::adapters::SimulatedClient;
use super::cluster::ALIAS;
use crate::adapters::{ModelIndex, ModelSource};
use crate::connection::{FaultTrigger, ProcessFault, SimulatedConnection};
use crate::process::{self, RunPlan};
use crate::state::{SharedSimulation, Simulation};

pub type ScheduledFault = Option<(ProcessFault, FaultTrigger)>;

pub enum Operation {
    Sync(Receiver<String>),
    Repair,
    Rebuild,
    Finish,
}

struct DiscardingSink;

impl FindingSink for DiscardingSink {
    fn write_findings(&self, _: &[Finding]) -> Result<()> {
        Ok(())
    }
}

pub fn generate_fault(simulation: &mut Simulation, hops: u32) -> ScheduledFault {
    let rng = &mut simulation.rng;
    let trigger =
        if rng.bool() { FaultTrigger::Hop(rng.u32(..hops)) } else { FaultTrigger::Write(rng.u32(..6)) };
    [None, None, Some((ProcessFault::Crash, trigger)), Some((ProcessFault::Stall, trigger))][rng.usize(..4)]
}

fn create_invalidation_targets(store: &Arc<SimulatedClient>) -> InvalidationTargets {
    let template = |text| Template::parse(text).unwrap();
    InvalidationTargets {
        gate: Some(Gate { store: store.clone(), key: template("fp:{id}"), ttl: Duration::from_secs(86_400) }),
        cache: Some(Cache {
            store: store.clone(),
            keys: vec![template("doc:{id}"), template("seller:{seller}")],
            rate_limiter: RateLimiter::new(NonZeroU32::new(100).unwrap()),
            delay: Duration::from_millis(100),
            stream: Some(("events".to_owned(), 1_000)),
        }),
    }
}

/// Returns `None` if the run crashed.
pub async fn run_operation(
    shared: &SharedSimulation,
    operation: Operation,
    scheduled_fault: ScheduledFault,
) -> Option<Report> {
    let command = match operation {
        Operation::Sync(_) => Command::Sync,
        Operation::Repair => Command::Repair,
        Operation::Rebuild | Operation::Finish => Command::Rebuild,
    };
    let (parameters, number, aliased_index) = {
        let simulation = &mut *shared.lock();
        simulation.run_count += 1;
        simulation
            .checker
            .record_note(format!("run {} begins: {command} {scheduled_fault:?}", simulation.run_count));
        (simulation.parameters, simulation.run_count, simulation.cluster.aliased_index.clone())
    };
    let connection = Arc::new(SimulatedConnection::new(shared.clone(), number, scheduled_fault));
    let (client, progress) = (Arc::new(SimulatedClient(connection.clone())), Progress::default());
    let (source, index) =
        (ModelSource::new(&connection), ModelIndex::new(&connection, ALIAS, &aliased_index));
    let plan = RunPlan::at_full_depth(command);
    let (context, builder) = process::create_run(&source, &index, &plan, &progress, &DiscardingSink);
    let policy = WritePolicy {
        // With so few documents, most may be deleted at once.
        limits: WriteLimits { allow_deletes: Some(1_000), ..process::LIMITS },
        // Three of four rows can share a value and be missing by chance, which the preflight would treat as an exclusion.
        trusted_fields: vec!["seller".to_owned(), "price".to_owned()],
    };
    let write_context = WriteContext {
        writer: &*client,
        invalidation_targets: create_invalidation_targets(&client),
        ..process::create_write_context(&connection, parameters)
    };
    let operation = async {
        match operation {
            Operation::Sync(ids) => {
                let changes = ChangeInput { ids, close_request: CancellationToken::new() };
                let options = SyncOptions { changes, opener: &*client, delete_period: Duration::MAX };
                sync(&context, options, &write_context, &policy, &builder).await.0
            }
            Operation::Repair => {
                repair(&context, ScanRequest::default(), &write_context, &policy, &builder).await
            }
            Operation::Rebuild | Operation::Finish => {
                let new_index = matches!(operation, Operation::Rebuild).then(|| format!("{ALIAS}-{number}"));
                rebuild(&context, &*client, new_index.as_deref(), &write_context, &policy, &builder).await
            }
        }
    };
    let report = tokio::select! {
        biased;
        () = connection.crashed.notified() => return None,
        report = operation => report,
    };
    let simulation = &mut *shared.lock();
    simulation.checker.record_note(format!(
        "run {number} ends: {} {:?} {:?}",
        report.status, report.error, report.invalidation
    ));
    *simulation.cluster.case_counts.entry("skipped signal").or_default() +=
        report.signals.map_or(0, |signals| signals.skipped);
    Some(report)
}
