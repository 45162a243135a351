//! Runs `audit`, `repair`, `sync` or `rebuild` for one job: connects, executes, and publishes the report.

pub mod connections;
mod ledger_store;
mod next_step;
pub mod options;
mod prepare;
mod scope;
mod sync_input;

use std::collections::BTreeSet;
use std::convert::Infallible;

use futures::FutureExt;

use super::audit::audit;
use super::blocking::run_blocking;
use super::next_command::NextCommand;
use super::published_report::PublishedReport;
use super::rebuild::rebuild;
use super::repair::repair;
use super::report_builder::ReportBuilder;
use super::sync::{SyncOptions, sync};
use crate::engine::context::{RunContext, RunSettings};
use crate::engine::guard::WritePolicy;
use crate::engine::lookup::DocumentReader;
use crate::engine::scan::{ScanRequest, Scope};
use crate::engine::shutdown::Shutdown;
use crate::engine::state::lease::LeaseHolder;
use crate::engine::write_context::WriteContext;
use crate::error::Result;
use crate::index::IndexReader;
use crate::index::definition::IndexDefinition;
use crate::job::{Job, JobFile, RepairConfig};
use crate::model::refusal::GuardOverride;
use crate::reconcile::guard::WriteLimits;
use crate::reconcile::plan::OrphanPolicy;
use crate::report::refusal::format_flag;
use crate::report::writer::ReportWriter;
use crate::report::{Report, Status, notify, run_id};
use crate::util::progress::Progress;
use crate::util::spill::SpillQueue;
use crate::util::time::Clock;
use connections::Connections;
use ledger_store::NO_CHANGE_TOKENS_REASON;
use next_step::FinishedRun;
use options::{Operation, RunOptions};
use prepare::{PreparedRun, create_writer, prepare_run};

struct Runner<'a> {
    file: &'a JobFile,
    job: &'a Job,
    options: &'a RunOptions,
    shutdown: &'a Shutdown,
    progress: &'a Progress,
    clock: Clock,
    run_id: String,
}

/// Returns an error only if no report was created. Any later failure gives a report with status `incomplete`.
///
/// `observe_progress` is polled from connecting until the report is ready to publish. Concurrent runs each need
/// their own `shutdown`, because a run that fails requests it.
pub async fn run_job(
    file: &JobFile,
    options: &RunOptions,
    shutdown: &Shutdown,
    observe_progress: impl AsyncFnOnce(&Progress) -> Infallible,
) -> Result<PublishedReport> {
    let (job, clock, progress) = (&file.job, Clock::system(), Progress::default());
    options.validate()?;
    if !matches!(options.operation, Operation::Audit) {
        job.require_versioning().map_err(|error| file.add_position(error))?;
    }
    let run_id = run_id::generate(clock.started_at());
    let runner = Runner { file, job, options, shutdown, progress: &progress, clock, run_id };
    let scope = match options.id_input.clone() {
        // `sync` reads its ids while it runs.
        Some(input) if !matches!(options.operation, Operation::Sync) => {
            let (partition, job_name) = (options.partition, job.name.clone());
            run_blocking(shutdown, async move || scope::read_scope(&input, partition, &job_name).await).await
        }
        _ => Ok(Scope::Everything),
    };
    let (report, writer) = tokio::select! {
        result = runner.run(scope) => result.map_err(|error| file.add_position(error))?,
        never = observe_progress(&progress) => match never {},
    };
    Ok(PublishedReport::publish(report, &writer).await)
}

impl Runner<'_> {
    /// If `scope` is an error other than a usage error, the report records it.
    async fn run(&self, scope: Result<Scope>) -> Result<(Report, ReportWriter)> {
        let (job, options, shutdown) = (self.job, self.options, self.shutdown);
        let prepared = match &scope {
            Ok(scope) => shutdown.run_until_shutdown(prepare_run(job, options, scope, shutdown)).await,
            Err(error) => Err(error.clone()),
        };
        if let Some(error) = prepared.as_ref().err().filter(|error| error.is_job()) {
            return Err(error.clone());
        }
        let scope = scope.unwrap_or_else(|_| Scope::Listed(SpillQueue::default()));
        let (settings, location) = match &options.group_report_location {
            Some(location) => (None, Some(location)),
            None => (Some(job.to_report_settings()), options.output_location.as_ref()),
        };
        let writer = ReportWriter::create(settings.as_ref(), &self.run_id, location).await?;
        let initial_report = self.create_initial_report(&scope, prepared.as_ref().ok());
        let report = match prepared {
            Ok(prepared) => self.execute(prepared, scope, initial_report, &writer).await?,
            Err(error) => initial_report.finish(Err(error), &self.clock),
        };
        Ok((report, writer))
    }

    /// Sets everything that is known before the run, so that an incomplete report also states its scope.
    fn create_initial_report(&self, scope: &Scope, prepared: Option<&PreparedRun>) -> Report {
        let (job, options, document) = (self.job, self.options, &self.job.document);
        let computed_fields =
            prepared.into_iter().flat_map(|run| &run.connections.index.topology().fields.computed);
        let excluded_fields =
            document.ignore.iter().chain(&document.volatile).chain(&document.opaque).chain(computed_fields);
        let lacks_ledger =
            options.ledger_location.is_some() && prepared.is_some_and(|run| run.ledger_store.is_none());
        let open_findings_error = prepared.and_then(|run| run.open_findings.error.as_ref());
        let command = options.operation.to_command();
        Report {
            depth: options.depth.unwrap_or_default(),
            excluded_fields: Vec::from_iter(BTreeSet::from_iter(excluded_fields.cloned())),
            overrides: options.overrides.iter().map(format_flag).collect(),
            job_hash: Some(self.file.hash.clone()),
            deletes_orphans: job.repair.orphans == OrphanPolicy::Delete,
            partition: options.partition,
            listed: match scope {
                Scope::Listed(requests) => Some(requests.len()),
                Scope::Everything => None,
            },
            ledger_unused: lacks_ledger.then(|| NO_CHANGE_TOKENS_REASON.to_owned()),
            open_findings_error: open_findings_error.map(ToString::to_string),
            ..Report::new(&job.name, &self.run_id, command, &job.index.alias, &self.clock)
        }
    }

    async fn execute(
        &self,
        PreparedRun { connections, depth, write_access, ledger_store, open_findings }: PreparedRun,
        scope: Scope,
        initial_report: Report,
        report_writer: &ReportWriter,
    ) -> Result<Report> {
        let (job, options) = (self.job, self.options);
        let Connections { source, index, comparison } = &connections;
        let reader = DocumentReader::new(&**source, index, comparison.clone());
        let settings = RunSettings {
            depth,
            sample_ratio: job.compare.sample,
            sample_slot: options.sample_slot.unwrap_or(job.compare.get_sample_slot(self.clock.started_at())),
            settle: job.compare.settle,
            escalate: job.compare.escalate,
            orphans: job.repair.orphans,
            memory_bytes: options.memory_bytes,
            partition: options.partition,
        };
        let context = RunContext::new(reader, settings, self.clock, self.shutdown.clone(), self.progress);
        let builder = ReportBuilder::new(initial_report, &context, report_writer);
        let ledger = ledger_store.as_ref().map(|store| &store.ledger);
        let request = ScanRequest { scope, ledger, open_findings: open_findings.ids };
        let mut report = match write_access {
            None => audit(&context, request, &builder).await,
            Some((writer, invalidation_targets)) => {
                let policy = self.build_write_policy();
                let write_context = WriteContext {
                    writer: &writer,
                    state: &index.create_state_store(),
                    state_key: self.format_state_key(),
                    holder: self.create_lease_holder(),
                    versioning: job.require_versioning()?,
                    invalidation_targets,
                    seed: fastrand::u64(..),
                };
                match &options.operation {
                    Operation::Sync => {
                        let (changes, input_error) = sync_input::spawn_input_reader();
                        let opener = &index.create_admin(IndexDefinition::default());
                        let options = SyncOptions { changes, opener, delete_period: job.compare.every };
                        let get_report = || builder.build_report(Ok(()));
                        let (mut report, unfinished_ids) = tokio::select! {
                            result = sync(&context, options, &write_context, &policy, &builder) => result,
                            never = notify::push_periodically(&job.report, get_report) => match never {},
                        };
                        // The journal also has these ids, unless the index was unavailable.
                        report_writer.set_unfinished_ids(&unfinished_ids).await;
                        // A skipped input line may have been a changed id, so the run has no verdict.
                        if let (Some(error), None) = (input_error.get(), &report.error) {
                            (report.status, report.error) = (Status::Incomplete, Some(error.to_string()));
                        }
                        report
                    }
                    Operation::Rebuild(options) => {
                        let admin = index.create_admin(options.definition.clone());
                        let index_name = format!("{}-{}", index.topology().name, self.run_id).to_lowercase();
                        let new_index = (!options.is_finish_only).then_some(index_name.as_str());
                        rebuild(&context, &admin, new_index, &write_context, &policy, &builder).await
                    }
                    // An audit has no write access, so only a repair reaches this arm.
                    Operation::Audit | Operation::Repair => {
                        repair(&context, request, &write_context, &policy, &builder).await
                    }
                }
            }
        };
        if let Some(ledger_store) = ledger_store {
            // After a shutdown request, there is no time for the upload.
            let _ = self.shutdown.run_until_shutdown(ledger_store.upload().map(Ok)).await;
        }
        let (report_location, can_repair) =
            (&report_writer.location, create_writer(job, &connections).is_ok());
        let action =
            FinishedRun { options, report: &report, report_location, can_repair }.select_next_action();
        report.next_command = action.map(|action| NextCommand::new(self.file.path(), action).to_string());
        Ok(report)
    }

    fn build_write_policy(&self) -> WritePolicy {
        let RepairConfig { max_share, max_deletes, .. } = self.job.repair;
        let mut limits =
            WriteLimits { max_share, max_deletes, allow_writes: None, allow_deletes: None, trust_job: false };
        let mut trusted_fields = Vec::new();
        for guard_override in &self.options.overrides {
            match guard_override {
                GuardOverride::AllowWrites(count) => limits.allow_writes = Some(*count),
                GuardOverride::AllowDeletes(count) => limits.allow_deletes = Some(*count),
                GuardOverride::TrustJob => limits.trust_job = true,
                GuardOverride::TrustField(path) => trusted_fields.push(path.clone()),
            }
        }
        WritePolicy { limits, trusted_fields }
    }

    /// The key omits the partition count, so that a partition still finds its journal after the count changes.
    fn format_state_key(&self) -> String {
        let suffix = self.options.partition.map(|partition| format!(":part-{}", partition.index));
        format!("{}:{}{}", self.job.name, self.job.index.alias, suffix.unwrap_or_default())
    }

    fn create_lease_holder(&self) -> LeaseHolder {
        let host = gethostname::gethostname();
        let name = format!("run {} on {} (pid {})", self.run_id, host.to_string_lossy(), std::process::id());
        LeaseHolder { name, since: self.clock.now(), term_ms: self.job.repair.lease.as_millis() as u64 }
    }
}
