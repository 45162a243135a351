//! Prints a command's result or error, as text or as JSON, and writes the log.

use std::cell::Cell;
use std::io::{self, IsTerminal, Write};

use clap::{Args, ValueEnum};
use console::style;
use indicatif::MultiProgress;
use serde::Serialize;
use serde_json::json;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::render::layout::escape_control_characters;
use crate::error::Error;
use crate::report::Status;

const USAGE_EXIT_CODE: u8 = 2;

#[derive(Clone, Copy, Args)]
#[command(next_help_heading = "Output")]
pub struct OutputArgs {
    /// Print the result, or the error, as one line of JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// The format of the log on standard error [default: text, or json with --json]
    #[arg(long, global = true, value_name = "FORMAT")]
    pub log: Option<LogFormat>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

pub struct Output {
    is_json: bool,
    log_format: LogFormat,
    progress_bars: MultiProgress,
    /// A run whose report cannot be stored has both a result and an error. Standard output gets only the result.
    has_printed_result: Cell<bool>,
}

impl Output {
    /// Also installs the process's logger.
    pub fn start(OutputArgs { json, log }: OutputArgs) -> Self {
        let log_format = log.unwrap_or(if json { LogFormat::Json } else { LogFormat::Text });
        let progress_bars = MultiProgress::new();
        let writer = LogWriter(progress_bars.clone());
        let layer = tracing_subscriber::fmt::layer().with_writer(move || writer.clone()).with_target(false);
        let layer = match log_format {
            LogFormat::Json => layer.json().flatten_event(true).boxed(),
            LogFormat::Text => layer.with_ansi(console::colors_enabled_stderr()).boxed(),
        };
        // The events of dependencies may contain credentials or documents.
        let own_events = Targets::new().with_target("trueup", tracing::Level::INFO);
        let _ = tracing_subscriber::registry().with(layer).with(own_events).try_init();
        Self { is_json: json, log_format, progress_bars, has_printed_result: Cell::new(false) }
    }

    /// Returns `None` if progress must be logged instead of drawn.
    pub fn progress_bars(&self) -> Option<&MultiProgress> {
        (self.log_format == LogFormat::Text && io::stderr().is_terminal()).then_some(&self.progress_bars)
    }

    /// Prints `result` as JSON with `--json`. Otherwise prints `render_text()`, which must end with a newline.
    pub fn print_result(&self, result: &impl Serialize, render_text: impl FnOnce() -> String) {
        let text = if self.is_json {
            let format_error = |error| format_json_error(&error, Status::Incomplete.exit_code());
            serde_json::to_string(result).unwrap_or_else(format_error) + "\n"
        } else {
            render_text()
        };
        self.has_printed_result.set(true);
        // A closed pipe must not change the exit code.
        let _ = io::stdout().write_all(text.as_bytes());
    }

    /// Returns the exit code for `error`.
    pub fn print_error(&self, error: &Error) -> u8 {
        let exit_code = if error.is_job() { USAGE_EXIT_CODE } else { Status::Incomplete.exit_code() };
        if self.is_json && !self.has_printed_result.get() {
            let _ = writeln!(io::stdout(), "{}", format_json_error(error, exit_code));
        }
        if self.log_format == LogFormat::Json {
            tracing::error!(exit_code, "{error}");
        } else {
            let prefix = style("error:").for_stderr().red().bold();
            let _ = writeln!(io::stderr(), "{prefix} {}", escape_control_characters(&error.to_string()));
        }
        exit_code
    }
}

fn format_json_error(error: &impl ToString, exit_code: u8) -> String {
    json!({"error": error.to_string(), "exit_code": exit_code}).to_string()
}

/// Writes each log line above the progress bars.
#[derive(Clone)]
struct LogWriter(MultiProgress);

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0.suspend(|| io::stderr().write_all(line)).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
