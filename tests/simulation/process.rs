//! Starts a real `audit` or `repair` on a simulated connection, and checks its report.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;
use trueup::commands::audit::audit;
use trueup::commands::repair::repair;
use trueup::commands::report_builder::{FindingSink, ReportBuilder};
use trueup::engine::context::{RunContext, RunSettings};
use trueup::engine::guard::WritePolicy;
use trueup::engine::lookup::DocumentReader;
use trueup::engine::scan::ledger::Ledger;
use trueup::engine::scan::{ScanRequest, Scope};
use trueup::engine::shutdown::Shutdown;
use trueup::engine::state::lease::LeaseHolder;
use trueup::engine::write_context::WriteContext;
use trueup::error::Result;
use trueup::model::depth::Depth;
use trueup::model::finding::{Finding, Outcome};
use trueup::model::partition::Partition;
use trueup::model::stamp::SharedStamps;
use trueup::reconcile::compare::candidate::LookupRequest;
use trueup::reconcile::compare::comparison::{Comparison, IndexStamps, Versioning};
use trueup::reconcile::guard::WriteLimits;
use trueup::reconcile::ledger::LedgerIdentity;
use trueup::reconcile::plan::OrphanPolicy;
use trueup::report::{Command, Report, Status};
use trueup::util::progress::Progress;
use trueup::util::spill::SpillQueue;
use trueup::util::time::{Clock, Timestamp};

use crate::adapters::{INDEX, ModelIndex, ModelSource, STATE_KEY};
use crate::checker::Author;
use crate::connection::{FaultTrigger, ProcessFault, SimulatedConnection};
use crate::state::{Mode, Parameters, REFRESH_INTERVAL, SETTLE, SharedSimulation};

pub const LEASE_MILLIS: u64 = 3_000;
pub const LIMITS: WriteLimits = WriteLimits {
    max_share: 0.1,
    max_deletes: 1_000,
    allow_writes: Some(100),
    allow_deletes: None,
    trust_job: false,
};

#[derive(Clone, Debug)]
pub struct RunPlan {
    pub command: Command,
    pub depth: Depth,
    /// `None` for all ids.
    pub ids: Option<Vec<&'static str>>,
    pub scheduled_fault: Option<(ProcessFault, FaultTrigger)>,
    pub partition: Option<Partition>,
    /// Whether the run reads and replaces the stored ledger.
    pub uses_ledger: bool,
}

impl RunPlan {
    pub fn at_full_depth(command: Command) -> Self {
        Self {
            command,
            depth: Depth::Full,
            ids: None,
            scheduled_fault: None,
            partition: None,
            uses_ledger: false,
        }
    }
}

/// Checks each finding as it is reported.
struct CheckingSink<'a> {
    simulation: &'a SharedSimulation,
    since: Instant,
    all: Mutex<Vec<Finding>>,
}

impl FindingSink for CheckingSink<'_> {
    fn write_findings(&self, findings: &[Finding]) -> Result<()> {
        let checker = &mut self.simulation.lock().checker;
        for Finding { id, kind, outcome, detail, .. } in findings {
            checker.record_note(format!("finding: {id} {kind} {outcome} {detail:?}"));
            checker.check_finding(id, self.since);
        }
        self.all.lock().extend_from_slice(findings);
        Ok(())
    }
}

pub fn create_comparison(parameters: Parameters) -> Comparison {
    Comparison {
        index_stamps: IndexStamps {
            external: parameters.mode == Mode::External,
            version_field: (parameters.mode == Mode::Internal).then(|| "version".to_owned()),
            updated_at_field: None,
        },
        shared_stamps: SharedStamps {
            version: parameters.mode != Mode::InternalWithNoStamp,
            updated_at: false,
        },
        routing_field: parameters.is_routed.then(|| "seller".to_owned()),
        ..Comparison::default()
    }
}

/// Returns `None` if the run crashed.
pub async fn execute_run(shared: &SharedSimulation, plan: RunPlan) -> Option<(Report, Vec<Finding>)> {
    let (parameters, number) = {
        let simulation = &mut *shared.lock();
        simulation.run_count += usize::from(plan.command == Command::Repair);
        simulation.checker.record_note(format!("run {} begins: {plan:?}", simulation.run_count));
        (simulation.parameters, simulation.run_count)
    };
    let connection = SimulatedConnection::new(shared.clone(), number, plan.scheduled_fault);
    let findings = CheckingSink { simulation: shared, since: Instant::now(), all: Mutex::default() };
    let stored = || shared.lock().ledgers.get(&plan.partition).map(|file| file.try_clone().unwrap());
    let ledger = plan.uses_ledger.then(|| Ledger::new(LedgerIdentity::default(), stored()));
    let report = tokio::select! {
            biased;
            () = connection.crashed.notified() => return None,
            report = Box::pin(start_command(&connection, parameters, &plan, &findings, ledger.as_ref())) => report,
    };
    shared
        .lock()
        .ledgers
        .extend(ledger.and_then(Ledger::into_updated_file).map(|file| (plan.partition, file)));
    let (since, findings) = (findings.since, findings.all.into_inner());
    check_report(&connection, &plan, since, &report, &findings);
    Some((report, findings))
}

async fn start_command(
    connection: &SimulatedConnection,
    parameters: Parameters,
    plan: &RunPlan,
    sink: &dyn FindingSink,
    ledger: Option<&Ledger>,
) -> Report {
    let (source, index) = (ModelSource::new(connection), ModelIndex::new(connection, "products", INDEX));
    let progress = Progress::default();
    let (context, builder) = create_run(&source, &index, plan, &progress, sink);
    let scope = plan.ids.as_ref().map_or(Scope::Everything, |ids| {
        let mut requests = SpillQueue::default();
        ids.iter().for_each(|id| requests.push(&LookupRequest::new(*id)).unwrap());
        Scope::Listed(requests)
    });
    let request = ScanRequest { scope, ledger, ..ScanRequest::default() };
    if plan.command == Command::Audit {
        return audit(&context, request, &builder).await;
    }
    let policy = WritePolicy { limits: LIMITS, trusted_fields: Vec::new() };
    repair(&context, request, &create_write_context(connection, parameters), &policy, &builder).await
}

pub fn create_run<'a>(
    source: &'a ModelSource<'a>,
    index: &'a ModelIndex<'a>,
    plan: &RunPlan,
    progress: &'a Progress,
    sink: &'a dyn FindingSink,
) -> (RunContext<'a>, ReportBuilder<'a>) {
    let parameters = source.connection.simulation.lock().parameters;
    let has_version = parameters.mode != Mode::InternalWithNoStamp;
    let settings = RunSettings {
        depth: if has_version { plan.depth } else { Depth::Full },
        sample_ratio: 0.01,
        sample_slot: 0,
        settle: SETTLE,
        escalate: false,
        orphans: if parameters.deletes_orphans { OrphanPolicy::Delete } else { OrphanPolicy::Report },
        memory_bytes: 1 << 20,
        partition: plan.partition,
    };
    let clock = Clock::starting_at(Timestamp(0));
    let reader = DocumentReader::new(source, index, Arc::new(create_comparison(parameters)));
    let context = RunContext::new(reader, settings, clock, Shutdown::default(), progress);
    let blank = Report::new("job", &source.connection.get_holder_name(), plan.command, "products", &clock);
    let builder = ReportBuilder::new(blank, &context, sink);
    (context, builder)
}

pub fn create_write_context(connection: &SimulatedConnection, parameters: Parameters) -> WriteContext<'_> {
    WriteContext {
        invalidation_targets: Default::default(),
        writer: connection,
        state: connection,
        state_key: STATE_KEY.to_owned(),
        holder: LeaseHolder {
            name: connection.get_holder_name(),
            since: Timestamp(0),
            term_ms: LEASE_MILLIS,
        },
        versioning: if parameters.mode == Mode::External {
            Versioning::External
        } else {
            Versioning::Internal
        },
        seed: connection.number as u64,
    }
}

fn check_report(
    connection: &SimulatedConnection,
    plan: &RunPlan,
    since: Instant,
    report: &Report,
    findings: &[Finding],
) {
    let simulation = &mut *connection.simulation.lock();
    simulation.checker.record_note(format!(
        "{} ends: {} {:?}",
        connection.get_holder_name(),
        report.status,
        report.error
    ));
    simulation.checker.counters.lost_leases +=
        u64::from(report.error.as_ref().is_some_and(|error| error.contains("was lost")));
    if report.status == Status::Incomplete {
        return;
    }
    let is_own_write = |author| matches!(author, Author::Run { number, is_answered: true, .. } if number == connection.number);
    for id in
        simulation.checker.list_raced_ids(|author| plan.command == Command::Repair && is_own_write(author))
    {
        let is_reported =
            findings.iter().any(|finding| finding.id == id && finding.outcome == Outcome::Failed);
        simulation.checker.require(is_reported, || {
            format!("{} left the copy of {id} that it recreated", connection.get_holder_name())
        });
    }
    if plan.ids.is_some() || plan.partition.is_some() {
        return;
    }
    if simulation.stalled_replica.is_some() {
        // The replica may have served the scan, so the only requirement is that the run reports the replica.
        let is_reported = !report.diverged_shards.is_empty();
        return simulation
            .checker
            .require(is_reported, || format!("{} did not report the replica", connection.get_holder_name()));
    }
    for id in Vec::from_iter(
        simulation.history.keys().filter(|id| !simulation.visible_rows.contains_key(*id)).cloned(),
    ) {
        if simulation.has_lasting_drift(&id, since - REFRESH_INTERVAL, report.depth == Depth::Stamps) {
            simulation.checker.counters.changing_row_drift +=
                u64::from(simulation.checker.count_changes_if_copy_is_unchanged(&id, since) > Some(0));
            let is_found = findings.iter().any(|finding| finding.id == id);
            simulation
                .checker
                .require(is_found, || format!("{} missed the drift of {id}", connection.get_holder_name()));
        }
    }
}
