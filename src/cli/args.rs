//! The command line. Doc comments on these types are the text of `--help`.

use std::path::PathBuf;

use clap::{Parser, Subcommand};

use super::init_args::InitArgs;
use super::output::OutputArgs;
use super::run_args::{AuditArgs, RebuildArgs, RepairArgs, SyncArgs};
use crate::storage::Location;

const EXIT_CODES: &str = "\
Exit codes:
  0  There is no drift at this depth, or all drift was repaired and verified
  1  Drift remains
  2  The command line or the job file is invalid; nothing was changed
  3  No verdict: a system failed, the run was stopped, or another run holds the lease";

const CHECK_EXIT_CODES: &str = "\
Exit codes:
  0  The job can audit (with --repair: and repair); there may be warnings
  2  A problem must be fixed first
  3  A system failed, so the check is incomplete";

const EXPLAIN_EXIT_CODES: &str = "\
Exit codes:
  0  The document has not drifted
  1  The document has drifted
  2  The command line or the job file is invalid
  3  A system failed";

/// Finds and repairs drift between an Elasticsearch or OpenSearch alias and its source of truth
#[derive(Parser)]
#[command(name = "trueup", version, after_help = EXIT_CODES, max_term_width = 100)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Subcommands,
    #[command(flatten)]
    pub output: OutputArgs,
}

#[derive(Subcommand)]
pub enum Subcommands {
    /// Generate a job file from the live systems, or from an indexer's configuration
    Init(Box<InitArgs>),
    /// Test a job against the source and the index, and list what to fix; changes nothing
    #[command(after_help = CHECK_EXIT_CODES)]
    Check {
        /// The job file
        job: PathBuf,
        /// Fail unless the job can also repair
        #[arg(long)]
        repair: bool,
    },
    /// Find drift; needs only read privileges
    #[command(after_help = EXIT_CODES)]
    Audit(AuditArgs),
    /// Find drift, reindex the drifted documents, and verify each write; use audit for a dry run
    #[command(after_help = EXIT_CODES)]
    Repair(RepairArgs),
    /// Compare one document field by field, and show what a repair would do
    #[command(after_help = EXPLAIN_EXIT_CODES)]
    Explain {
        /// The job file
        job: PathBuf,
        /// The document's id; put -- before an id that starts with a dash
        #[arg(allow_negative_numbers = true)]
        id: String,
        /// Show all fields, and do not truncate values
        #[arg(long)]
        all: bool,
    },
    /// Merge the reports of a partitioned run
    #[command(after_help = EXIT_CODES)]
    Merge {
        /// The report directory of each partition, or their parent directory; s3://, gs:// and az:// URLs also work
        #[arg(value_name = "DIR", required = true)]
        partitions: Vec<Location>,
        /// The directory for the merged report
        #[arg(long, value_name = "DIR", required_unless_present = "job")]
        out: Option<Location>,
        /// Also store the merged report and send notifications, as this job's [report] section specifies
        #[arg(long)]
        job: Option<PathBuf>,
    },
    /// Show drift, lag and duration over the stored runs, and list the ids that drift repeatedly
    History {
        /// The directory of one job's runs, or the parent directory of several jobs; s3://, gs:// and az:// URLs also work
        #[arg(value_name = "DIR")]
        directory: Location,
        /// Read the newest N runs of each job
        #[arg(long, value_name = "N", default_value_t = 90, value_parser = clap::value_parser!(u16).range(1..=1_000))]
        runs: u16,
        /// The directory for history.html [default: the directory of the runs]
        #[arg(long, value_name = "DIR")]
        out: Option<Location>,
    },
    /// Read changed ids from standard input, and write the documents whose indexed fields changed
    #[command(after_help = EXIT_CODES)]
    Sync(SyncArgs),
    /// Load a new index from the source, audit it, and move the alias to it
    #[command(after_help = EXIT_CODES)]
    Rebuild(RebuildArgs),
    /// Print the JSON Schema of job files, for an editor or a linter
    Schema,
    /// Print the completion script for a shell, as in: source <(trueup completions bash)
    Completions { shell: clap_complete::Shell },
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn flag_definitions_are_consistent() {
        Cli::command().debug_assert();
    }
}
