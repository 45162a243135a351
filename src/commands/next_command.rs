//! The command that trueup suggests to the user as the next step.

use std::fmt::{self, Display};
use std::num::NonZeroU32;
use std::path::PathBuf;

use serde::{Serialize, Serializer};

use crate::model::depth::Depth;
use crate::model::partition::Partition;
use crate::model::refusal::GuardOverride;
use crate::report::Command;
use crate::report::refusal::format_flag;
use crate::storage::Location;
use crate::util::text::quote_shell_word;

/// Displays and serializes as a shell command line.
#[derive(Clone, Debug)]
pub struct NextCommand {
    job_path: PathBuf,
    action: Action,
}

#[derive(Clone, Debug)]
pub enum Action {
    Check,
    /// Check that the job can also repair.
    CheckRepair,
    /// Takes a document id.
    Explain(String),
    /// Takes a document id.
    RepairDocument(String),
    Run(Command, Vec<Flag>),
}

#[derive(Clone, Debug)]
pub enum Flag {
    Depth(Depth),
    SampleSlot(u64),
    Ids(PathBuf),
    From(Location),
    Partition(Partition),
    State(Location),
    Mapping(PathBuf),
    Finish,
    Override(GuardOverride),
    Rate(NonZeroU32),
}

impl NextCommand {
    pub fn new(job_path: impl Into<PathBuf>, action: Action) -> Self {
        Self { job_path: job_path.into(), action }
    }

    /// Parses the `next_command` of a stored report, if it only continues from that report's findings.
    /// Returns the same command for the findings in `location`.
    pub fn redirect_stored(command_line: &str, location: &Location) -> Option<Self> {
        let words = shlex::split(command_line)?;
        let words = Vec::from_iter(words.iter().map(String::as_str));
        let (name, job_path, rate) = match words[..] {
            [_, name, job_path, "--from", _] => (name, job_path, None),
            [_, name, job_path, "--from", _, "--rate", rate] => (name, job_path, Some(rate.parse().ok()?)),
            _ => return None,
        };
        let command =
            [Command::Audit, Command::Repair].into_iter().find(|command| command.to_string() == name)?;
        let flags = [Flag::From(location.clone())].into_iter().chain(rate.map(Flag::Rate));
        Some(Self::new(job_path, Action::Run(command, flags.collect())))
    }
}

impl Display for NextCommand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let job = quote_shell_word(self.job_path.display());
        match &self.action {
            Action::Check => write!(f, "trueup check {job}"),
            Action::CheckRepair => write!(f, "trueup check {job} --repair"),
            Action::Explain(id) => {
                let separator = if id.starts_with('-') { "-- " } else { "" };
                write!(f, "trueup explain {job} {separator}{}", quote_shell_word(id))
            }
            Action::RepairDocument(id) => {
                write!(f, "printf '%s\\n' {} | trueup repair {job} --ids -", quote_shell_word(id))
            }
            Action::Run(command, flags) => {
                write!(f, "trueup {command} {job}")?;
                flags.iter().try_for_each(|flag| write!(f, " {flag}"))
            }
        }
    }
}

impl Display for Flag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Depth(depth) => write!(f, "--depth {depth}"),
            Self::SampleSlot(slot) => write!(f, "--sample-slot {slot}"),
            Self::Ids(path) => write!(f, "--ids {}", quote_shell_word(path.display())),
            Self::From(location) => write!(f, "--from {}", quote_shell_word(location)),
            Self::Partition(partition) => write!(f, "--partition {partition}"),
            Self::State(location) => write!(f, "--state {}", quote_shell_word(location)),
            Self::Mapping(path) => write!(f, "--mapping {}", quote_shell_word(path.display())),
            Self::Finish => f.write_str("--finish"),
            Self::Override(guard_override) => f.write_str(&format_flag(guard_override)),
            Self::Rate(rate) => write!(f, "--rate {rate}"),
        }
    }
}

impl Serialize for NextCommand {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redirects_only_a_command_that_continues_from_findings() {
        let redirect = |flags| {
            let stored = NextCommand::new("my job.toml", Action::Run(Command::Repair, flags)).to_string();
            NextCommand::redirect_stored(&stored, &Location::Directory("merged".into()))
                .map(|next| next.to_string())
        };
        let (from, rate) = (Flag::From(Location::Directory("part 0".into())), Flag::Rate(NonZeroU32::MIN));
        assert_eq!(redirect(vec![from.clone()]).unwrap(), "trueup repair 'my job.toml' --from merged");
        assert_eq!(redirect(vec![from, rate]).unwrap(), "trueup repair 'my job.toml' --from merged --rate 1");
        assert_eq!(redirect(vec![Flag::Depth(Depth::Full)]), None);
    }
}
