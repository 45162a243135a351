//! The arguments of `audit`, `repair`, `sync` and `rebuild`. Doc comments on fields are the text of `--help`.

use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use strum::VariantArray;

use super::memory;
use crate::commands::partition_group::GroupName;
use crate::commands::runner::options::{IdInput, Operation, RebuildOptions, RunOptions};
use crate::config::duration;
use crate::error::Result;
use crate::index::definition::IndexDefinition;
use crate::model::depth::Depth;
use crate::model::partition::Partition;
use crate::model::refusal::GuardOverride;
use crate::storage::Location;

const OVERRIDES_HEADING: &str = "Guard overrides, for this run only";

pub struct RunRequest {
    pub job_path: PathBuf,
    pub timeout: Option<Duration>,
    pub group: Option<GroupName>,
    pub options: RunOptions,
}

#[derive(Args)]
struct CommonArgs {
    /// The job file
    job: PathBuf,
    /// The report directory of this run, or an s3://, gs:// or az:// URL [default: reports/NAME/RUN_ID]
    #[arg(long, value_name = "DIR")]
    out: Option<Location>,
    /// Read and write at most N documents per second on each server
    #[arg(long, value_name = "N", value_parser = parse_rate)]
    rate: Option<NonZeroU32>,
    /// Stop the run with status incomplete after this duration, such as 2h
    #[arg(long, value_name = "TIME", value_parser = duration::parse)]
    timeout: Option<Duration>,
}

#[derive(Args)]
struct MemoryArgs {
    /// The memory limit of the join, above which it spills to temporary files in TMPDIR [default: half of the
    /// container's limit, or 256MiB without one]
    #[arg(long, value_name = "SIZE", value_parser = memory::parse_size)]
    memory: Option<usize>,
}

#[derive(Args)]
struct TrustArgs {
    /// Write even if the indexed documents contradict the job's projection, routing or versioning
    #[arg(long, help_heading = OVERRIDES_HEADING)]
    trust_job: bool,
    /// Skip the write preflight for this field; can be repeated
    #[arg(long, value_name = "PATH", help_heading = OVERRIDES_HEADING)]
    trust_field: Vec<String>,
}

#[derive(Args)]
pub struct AuditArgs {
    /// How much to compare [default: sample; full with --state, or if the job has no stamp]
    #[arg(long, value_parser = build_depth_parser())]
    depth: Option<Depth>,
    /// Compare only the ids in this file, one per line; - reads standard input
    #[arg(long, value_name = "FILE", conflicts_with = "from")]
    ids: Option<PathBuf>,
    /// Compare only the ids that an earlier report left unrepaired
    #[arg(long, value_name = "DIR")]
    from: Option<Location>,
    /// Compare the content of sample number K [default: selected by the current time]
    #[arg(long, value_name = "K")]
    sample_slot: Option<u64>,
    /// Process only partition I of N, where I starts at 0; `trueup merge` merges the reports
    #[arg(long, value_name = "I/N")]
    partition: Option<Partition>,
    /// Partitions with the same NAME use the same sample, and the last to finish merges the reports; use a new
    /// NAME for each run
    #[arg(long, value_name = "NAME", requires = "partition")]
    group: Option<GroupName>,
    /// Store a ledger in this directory or bucket, so that depth full reads only changed documents
    #[arg(long, value_name = "DIR")]
    state: Option<Location>,
    #[command(flatten)]
    memory: MemoryArgs,
    #[command(flatten)]
    common: CommonArgs,
}

#[derive(Args)]
pub struct RepairArgs {
    #[command(flatten)]
    audit: AuditArgs,
    /// Write or delete up to N documents, even if that exceeds repair.max_share
    #[arg(long, value_name = "N", help_heading = OVERRIDES_HEADING)]
    allow_writes: Option<u64>,
    /// Delete up to N documents; replaces repair.max_deletes
    #[arg(long, value_name = "N", help_heading = OVERRIDES_HEADING)]
    allow_deletes: Option<u64>,
    #[command(flatten)]
    trust: TrustArgs,
}

#[derive(Args)]
pub struct SyncArgs {
    #[command(flatten)]
    common: CommonArgs,
    /// Delete up to N documents per compare.every interval; replaces repair.max_deletes
    #[arg(long, value_name = "N", help_heading = OVERRIDES_HEADING)]
    allow_deletes: Option<u64>,
    #[command(flatten)]
    trust: TrustArgs,
}

#[derive(Args)]
pub struct RebuildArgs {
    /// A JSON file with the new index's mapping, or its settings and mappings [default: those of the current index]
    #[arg(long, value_name = "FILE")]
    mapping: Option<PathBuf>,
    /// Build no index; finish a rebuild that was interrupted after it moved the alias
    #[arg(long, conflicts_with = "mapping")]
    finish: bool,
    #[command(flatten)]
    memory: MemoryArgs,
    #[command(flatten)]
    common: CommonArgs,
    /// Move the alias even if it then has up to N fewer documents
    #[arg(long, value_name = "N", help_heading = OVERRIDES_HEADING)]
    allow_deletes: Option<u64>,
    #[command(flatten)]
    trust: TrustArgs,
}

impl CommonArgs {
    fn into_request(self, options: RunOptions, overrides: Vec<GuardOverride>) -> RunRequest {
        let options = RunOptions { output_location: self.out, rate: self.rate, overrides, ..options };
        RunRequest { job_path: self.job, timeout: self.timeout, group: None, options }
    }
}

impl MemoryArgs {
    fn get_limit(&self) -> usize {
        self.memory.unwrap_or_else(memory::get_default_limit)
    }
}

impl TrustArgs {
    fn into_overrides(self, allow_writes: Option<u64>, allow_deletes: Option<u64>) -> Vec<GuardOverride> {
        Vec::from_iter(itertools::chain!(
            allow_writes.map(GuardOverride::AllowWrites),
            allow_deletes.map(GuardOverride::AllowDeletes),
            self.trust_job.then_some(GuardOverride::TrustJob),
            self.trust_field.into_iter().map(GuardOverride::TrustField),
        ))
    }
}

impl AuditArgs {
    pub fn into_request(self, operation: Operation, overrides: Vec<GuardOverride>) -> RunRequest {
        let to_input = |path| if path == Path::new("-") { IdInput::Stdin } else { IdInput::File(path) };
        let options = RunOptions {
            depth: self.depth,
            id_input: self.ids.map(to_input).or(self.from.map(IdInput::Report)),
            sample_slot: self.sample_slot,
            partition: self.partition,
            ledger_location: self.state,
            ..RunOptions::new(operation, self.memory.get_limit())
        };
        RunRequest { group: self.group, ..self.common.into_request(options, overrides) }
    }
}

impl RepairArgs {
    pub fn into_request(self) -> RunRequest {
        let overrides = self.trust.into_overrides(self.allow_writes, self.allow_deletes);
        self.audit.into_request(Operation::Repair, overrides)
    }
}

impl SyncArgs {
    pub fn into_request(self) -> RunRequest {
        let options = RunOptions::new(Operation::Sync, memory::get_default_limit());
        self.common.into_request(options, self.trust.into_overrides(None, self.allow_deletes))
    }
}

impl RebuildArgs {
    pub fn into_request(self) -> Result<RunRequest> {
        let definition = self.mapping.as_deref().map(IndexDefinition::read).transpose()?.unwrap_or_default();
        let rebuild = RebuildOptions { mapping_path: self.mapping, definition, is_finish_only: self.finish };
        let options = RunOptions::new(Operation::Rebuild(rebuild), self.memory.get_limit());
        Ok(self.common.into_request(options, self.trust.into_overrides(None, self.allow_deletes)))
    }
}

fn build_depth_parser() -> impl TypedValueParser<Value = Depth> {
    let values = Depth::VARIANTS.iter().map(|&depth| {
        PossibleValue::new(<&str>::from(depth)).help(match depth {
            Depth::Counts => "Only the document counts",
            Depth::Stamps => "Every id and its stamp (version or update time)",
            Depth::Sample => "Stamps, and the content of a rotating sample of the documents",
            Depth::Full => "Stamps, and the content of every document",
        })
    });
    PossibleValuesParser::new(values).try_map(|name| name.parse::<Depth>())
}

fn parse_rate(text: &str) -> Result<NonZeroU32, &'static str> {
    text.parse().map_err(|_| "must be a whole number of documents per second, at least 1, such as 5000")
}
