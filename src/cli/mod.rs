//! The `trueup` executable: arguments, logging, progress bars, signals and terminal output.

mod args;
mod init_args;
mod memory;
mod output;
mod progress_bar;
mod render;
mod run_args;
mod signals;

use std::collections::BTreeMap;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use serde_json::json;

use crate::commands::init::job_files::create_job_files;
use crate::commands::partition_group::GroupMember;
use crate::commands::published_report::PublishedReport;
use crate::commands::runner::{self, options::Operation};
use crate::commands::{check, explain, history, merge};
use crate::error::{Error, Result};
use crate::job::{JobFile, schema};
use crate::report::Status;
use crate::util::cancellation::Cancellation;
use crate::util::progress::Progress;
use args::{Cli, Subcommands};
use output::{Output, OutputArgs};
use render::check::CheckOutput;
use render::explain::ExplainOutput;
use run_args::RunRequest;
use signals::install_shutdown_handlers;

pub fn main() -> ExitCode {
    let has_json_flag = std::env::args_os().take_while(|word| word != "--").any(|word| word == "--json");
    let (command, output) = match Cli::try_parse() {
        Ok(cli) => (Ok(cli.command), Output::start(cli.output)),
        Err(error) if has_json_flag && error.use_stderr() => {
            let error = Error::usage(error.to_string().trim_start_matches("error: ").trim_end());
            (Err(error), Output::start(OutputArgs { json: true, log: None }))
        }
        Err(error) => error.exit(),
    };
    crate::net::tls::install_provider();
    let result = command.and_then(|command| {
        let runtime = tokio::runtime::Runtime::new().map_err(|error| {
            Error::failed(format!("cannot start the runtime: {error}"))
                .with_advice("Check the process's limits on threads, open files and memory.")
        })?;
        let result = runtime.block_on(run_command(command, &output));
        // After a shutdown, a thread may still be blocked on a read whose result is no longer needed.
        runtime.shutdown_background();
        result
    });
    ExitCode::from(result.unwrap_or_else(|error| output.print_error(&error)))
}

/// Returns the exit code.
async fn run_command(command: Subcommands, output: &Output) -> Result<u8> {
    memory::apply_temp_space_limit()?;
    let run = async |request| run_job(request, output).await.map(Status::exit_code);
    match command {
        Subcommands::Audit(args) => run(args.into_request(Operation::Audit, Vec::new())).await,
        Subcommands::Repair(args) => run(args.into_request()).await,
        Subcommands::Sync(args) => run(args.into_request()).await,
        Subcommands::Rebuild(args) => run(args.into_request()?).await,
        Subcommands::Check { job, repair } => {
            let (shutdown, file) = (install_shutdown_handlers(None)?, JobFile::load(&job)?);
            let check = async { Ok(check::check_job(&file.job, &shutdown.cancellation()).await) };
            let result = CheckOutput::new(&file, shutdown.run_until_shutdown(check).await?);
            output.print_result(&result, || result.render_text());
            Ok(result.get_exit_code(repair))
        }
        Subcommands::Explain { job, id, all } => {
            let (shutdown, file) = (install_shutdown_handlers(None)?, JobFile::load(&job)?);
            let explain = async { explain::explain_id(&file.job, &id, &shutdown.cancellation()).await };
            let explanation = shutdown.run_until_shutdown(explain).await;
            let result = ExplainOutput::new(&file, explanation.map_err(|error| file.add_position(error))?);
            output.print_result(&result, || result.render_text(all));
            Ok(result.get_exit_code())
        }
        Subcommands::Merge { partitions, out, job } => {
            let job = job.as_deref().map(JobFile::load).transpose()?.map(|file| file.job);
            let shutdown = install_shutdown_handlers(None)?;
            let published = merge::merge_reports(partitions, job.as_ref(), out.as_ref(), &shutdown).await?;
            print_report(published, output).map(Status::exit_code)
        }
        Subcommands::History { directory, runs, out } => {
            let shutdown = install_shutdown_handlers(None)?;
            let result = history::build_history(directory, runs.into(), out, &shutdown).await?;
            let render_text = || render::history::render_history(&result);
            match &result.histories[..] {
                [history] => output.print_result(history, render_text),
                histories => output.print_result(&BTreeMap::from([("jobs", histories)]), render_text),
            }
            Ok(0)
        }
        Subcommands::Init(args) => {
            let options = args.into_options();
            let result = create_job_files(&options, &Cancellation::default()).await?;
            output.print_result(&result, || render::init::render_drafts(&result, options.import.is_some()));
            Ok(0)
        }
        Subcommands::Schema => {
            let schema = schema::build_schema();
            output.print_result(&schema, || format!("{schema:#}\n"));
            Ok(0)
        }
        Subcommands::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "trueup", &mut script);
            let script = String::from_utf8_lossy(&script);
            let result = json!({"shell": shell.to_string(), "script": script});
            output.print_result(&result, || script.into());
            Ok(0)
        }
    }
}

async fn run_job(request: RunRequest, output: &Output) -> Result<Status> {
    let RunRequest { job_path, timeout, group, options } = request;
    let (shutdown, file) = (install_shutdown_handlers(timeout)?, JobFile::load(&job_path)?);
    let show_progress =
        async |progress: &Progress| progress_bar::show_progress(progress, output.progress_bars()).await;
    let Some(group) = group else {
        return print_report(runner::run_job(&file, &options, &shutdown, show_progress).await?, output);
    };
    let member = GroupMember::join(&group, &file, &options).await?;
    let status = print_report(member.run_partition(&shutdown, show_progress).await?, output)?;
    member.merge_if_last(status, &shutdown).await?.map_or(Ok(status), |merged| print_report(merged, output))
}

/// Prints the report even if it could not be stored, and then returns that error.
fn print_report(published: PublishedReport, output: &Output) -> Result<Status> {
    let PublishedReport { report, location, publish_error } = published;
    output.print_result(&report, || render::summary::render_summary(&report, &location));
    publish_error.map_or(Ok(report.status), Err)
}
