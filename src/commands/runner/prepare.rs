//! Connects to a job's servers, and checks that they support the requested run.

use super::connections::{Connections, connect_invalidation_targets};
use super::ledger_store::LedgerStore;
use super::options::{Operation, RunOptions};
use crate::commands::blocking::run_blocking;
use crate::engine::invalidation::outbox::InvalidationTargets;
use crate::engine::scan::Scope;
use crate::engine::shutdown::Shutdown;
use crate::error::{Error, Result};
use crate::index::IndexReader;
use crate::index::elasticsearch::BulkWriter;
use crate::index::incompatibility::BlockedOperation;
use crate::index::inspector::IndexInspector;
use crate::job::Job;
use crate::model::depth::Depth;
use crate::model::records::AliasTopology;
use crate::report::open_findings::OpenFindings;

pub struct PreparedRun {
    pub connections: Connections,
    pub depth: Depth,
    /// `None` for an audit.
    pub write_access: Option<(BulkWriter, InvalidationTargets)>,
    pub ledger_store: Option<LedgerStore>,
    pub open_findings: OpenFindings,
}

pub async fn prepare_run(
    job: &Job,
    options: &RunOptions,
    scope: &Scope,
    shutdown: &Shutdown,
) -> Result<PreparedRun> {
    let connections =
        Connections::connect(job, &shutdown.cancellation()).await?.with_rate_limit(job, options.rate);
    let depth = resolve_depth(options, connections.comparison.shared_stamps.has_any())?;
    let index = &connections.index;
    match options.operation {
        Operation::Audit if depth == Depth::Counts => {
            index.check_operation_allowed(BlockedOperation::Counts)?
        }
        Operation::Audit => index.check_operation_allowed(BlockedOperation::Comparison)?,
        Operation::Rebuild(_) => ensure_can_rebuild(job, index.topology())?,
        Operation::Repair | Operation::Sync => {}
    }
    let write_access = match options.operation {
        Operation::Audit => None,
        _ => Some((create_writer(job, &connections)?, connect_invalidation_targets(job).await?)),
    };
    let ledger_store = match &options.ledger_location {
        Some(location) => LedgerStore::download(location, job, options.partition, &connections).await?,
        None => None,
    };
    // Other runs already compare the content of every id in their scope.
    let open_findings = if matches!(scope, Scope::Everything) && depth != Depth::Full {
        let (settings, partition) = (job.to_report_settings(), options.partition);
        let output_location = options.output_location.clone();
        let read = async move || Ok(OpenFindings::read(&settings, partition, output_location.as_ref()).await);
        run_blocking(shutdown, read).await?
    } else {
        OpenFindings::default()
    };
    Ok(PreparedRun { connections, depth, write_access, ledger_store, open_findings })
}

pub fn create_writer(job: &Job, connections: &Connections) -> Result<BulkWriter> {
    job.ensure_can_repair(connections.source.capabilities())?;
    connections.index.create_writer()
}

fn resolve_depth(options: &RunOptions, has_shared_stamp: bool) -> Result<Depth> {
    match (options.depth, has_shared_stamp) {
        (Some(Depth::Stamps), false) => {
            Err(Error::job("source", "--depth stamps needs a stamp on both sides, and the job has none").with_advice(
                "Set `source.version` with external versioning or with `index.version`, or set `source.updated_at` \
                 with `index.updated_at`. Otherwise use --depth full.",
            ))
        }
        (None | Some(Depth::Sample), false) => Ok(Depth::Full),
        (None, _) if options.ledger_location.is_some() => Ok(Depth::Full),
        (depth, _) => Ok(depth.unwrap_or_default()),
    }
}

fn ensure_can_rebuild(job: &Job, topology: &AliasTopology) -> Result<()> {
    let (name, index_count) = (&topology.name, topology.indices.len());
    if !topology.is_alias() {
        let cause = format!("`{name}` is an index, but a rebuild needs an alias to move");
        let advice = "Create an alias for the index, and set `index.alias` to it.";
        return Err(Error::job("index.alias", cause).with_advice(advice));
    }
    if index_count > 1 {
        let cause = format!("`{name}` has {index_count} indices, and a rebuild would merge them into one");
        return Err(Error::job("index.alias", cause).with_advice("Use `trueup repair` instead."));
    }
    if job.index.target.is_some() {
        return Err(Error::job("index.target", "a rebuild writes every document to one new index")
            .with_advice("Remove this key."));
    }
    Ok(())
}
