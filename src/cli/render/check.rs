//! The output of `check`: one line per diagnosis.

use std::path::Path;

use console::style;
use serde::Serialize;

use super::layout::{escape_line, format_next_command, wrap_text};
use crate::commands::next_command::{Action, NextCommand};
use crate::job::JobFile;
use crate::model::diagnosis::{Diagnosis, Level};
use crate::report::Command;
use crate::report::units::format_count;

/// The column at which a diagnosis's message starts.
const MESSAGE_COLUMN: usize = 15;

#[derive(Serialize)]
pub struct CheckOutput<'a> {
    name: &'a str,
    can_audit: bool,
    can_repair: bool,
    checks: Vec<LocatedDiagnosis>,
    next_command: Option<NextCommand>,
    #[serde(skip)]
    worst_level: Level,
    #[serde(skip)]
    job_path: &'a Path,
}

#[derive(Serialize)]
struct LocatedDiagnosis {
    #[serde(flatten)]
    diagnosis: Diagnosis,
    /// The line of the diagnosis's key in the job file, or of its section if the key is absent.
    line: Option<usize>,
}

impl<'a> CheckOutput<'a> {
    pub fn new(file: &'a JobFile, diagnoses: Vec<Diagnosis>) -> Self {
        let worst_level = diagnoses.iter().map(|diagnosis| diagnosis.level).max().unwrap_or(Level::Ok);
        let add_line = |diagnosis: Diagnosis| LocatedDiagnosis {
            line: diagnosis.key.as_ref().and_then(|key| file.get_line_number(key)),
            diagnosis,
        };
        let can_audit = worst_level <= Level::AuditOnly;
        let audit = NextCommand::new(file.path(), Action::Run(Command::Audit, Vec::new()));
        Self {
            name: &file.job.name,
            can_audit,
            can_repair: worst_level <= Level::Warning,
            checks: diagnoses.into_iter().map(add_line).collect(),
            next_command: can_audit.then_some(audit),
            worst_level,
            job_path: file.path(),
        }
    }

    pub fn get_exit_code(&self, requires_repair: bool) -> u8 {
        match self.worst_level {
            Level::Ok | Level::Warning => 0,
            Level::AuditOnly if !requires_repair => 0,
            Level::AuditOnly | Level::Problem => 2,
            Level::Failed => 3,
        }
    }

    pub fn render_text(&self) -> String {
        let count = self.checks.iter().filter(|check| check.diagnosis.level == self.worst_level).count();
        let [warnings, problems] = ["warning", "problem"].map(|noun| format_count(count as u64, noun));
        let verdict = match self.worst_level {
            Level::Ok => style("ready to audit and to repair".to_owned()).green(),
            Level::Warning => style(format!("ready to audit and to repair, with {warnings}")).green(),
            Level::AuditOnly => style("ready to audit, but not to repair".to_owned()).yellow(),
            Level::Failed => style("the check is incomplete, because a system failed".to_owned()).red(),
            Level::Problem => style(format!("{problems} to fix before a run")).red(),
        };
        let mut text = format!("{}: {}\n", self.name, verdict.bold());
        text.extend(self.checks.iter().map(|check| self.render_diagnosis(check)));
        text.extend(self.next_command.iter().map(|next| format!("  {}", format_next_command(next))));
        text
    }

    fn render_diagnosis(&self, LocatedDiagnosis { diagnosis, line }: &LocatedDiagnosis) -> String {
        let Diagnosis { topic, level, message, key, statement, example } = diagnosis;
        let symbol = match level {
            Level::Ok => style('✓').green(),
            Level::Warning => style('!').yellow(),
            Level::AuditOnly => style('✗').yellow(),
            Level::Failed | Level::Problem => style('✗').red(),
        };
        let position = key.as_ref().filter(|_| *level != Level::Ok).map(|key| {
            let line = line.map(|line| format!(", line {line}")).unwrap_or_default();
            style(escape_line(&format!("{}{line}: {key}", self.job_path.display()))).dim()
        });
        let explain = example.clone().map(|id| NextCommand::new(self.job_path, Action::Explain(id)));
        let commands = statement.iter().cloned().chain(explain.as_ref().map(ToString::to_string));
        let details = position.into_iter().chain(commands.map(|text| style(escape_line(&text)).cyan()));
        let details = String::from_iter(details.map(|detail| format!("{:MESSAGE_COLUMN$}{detail}\n", "")));
        let message = wrap_text(message, MESSAGE_COLUMN);
        format!("  {} {:10} {message}\n{details}", symbol.bold(), style(topic).dim())
    }
}
