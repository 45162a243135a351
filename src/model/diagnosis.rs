//! One result of `trueup check`: what was observed, its severity, and what to change.

use serde::Serialize;

use crate::error::Error;

/// Ordered from the least to the most severe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Ok,
    /// Runs work, but are slower or detect less than they could.
    Warning,
    /// Audits work, but repairs do not.
    AuditOnly,
    /// The check could not run, because a server failed.
    Failed,
    /// The job or a privilege must change before any run can be trusted.
    Problem,
}

#[derive(Clone, Debug, Serialize)]
pub struct Diagnosis {
    pub topic: &'static str,
    pub level: Level,
    /// Unless the level is `Ok`, the message ends with advice.
    pub message: String,
    /// The dotted key in the job file that the diagnosis is about.
    pub key: Option<String>,
    /// A statement that fixes the problem, ready to be copied.
    pub statement: Option<String>,
    /// The id of a document that shows the problem.
    pub example: Option<String>,
}

impl Diagnosis {
    pub fn new(level: Level, topic: &'static str, message: impl Into<String>) -> Self {
        Self { topic, level, message: message.into(), key: None, statement: None, example: None }
    }

    pub fn ok(topic: &'static str, message: impl Into<String>) -> Self {
        Self::new(Level::Ok, topic, message)
    }

    pub fn warning(topic: &'static str, message: impl Into<String>) -> Self {
        Self::new(Level::Warning, topic, message)
    }

    /// `job_error_level` is the level if the job is wrong. Any other error has the level `Failed`.
    pub fn from_error(job_error_level: Level, topic: &'static str, error: Error) -> Self {
        let (level, default_advice) = match error.is_job() {
            true => (job_error_level, None),
            false => (Level::Failed, Some("Check that the server is running at the address in the job.")),
        };
        let Error { key, cause, advice, statement, .. } = error;
        let diagnosis = Self { key, statement, ..Self::new(level, topic, cause) };
        match advice.as_deref().or(default_advice) {
            Some(advice) => diagnosis.with_advice(advice),
            None => diagnosis,
        }
    }

    /// Appends `advice`, which is one or more whole sentences.
    pub fn with_advice(self, advice: impl AsRef<str>) -> Self {
        Self { message: format!("{}. {}", self.message.trim_end_matches('.'), advice.as_ref()), ..self }
    }

    pub fn with_key(self, key: &str) -> Self {
        Self { key: Some(key.to_owned()), ..self }
    }

    pub fn with_fix_statement(self, statement: Option<String>) -> Self {
        Self { statement, ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn from_error_keeps_the_key_advice_and_statement() {
        let error =
            Error::job("source.table", "access denied").with_advice("Grant it.").with_statement("grant x");
        let diagnosis = Diagnosis::from_error(Level::AuditOnly, "source", error);
        assert_eq!(diagnosis.level, Level::AuditOnly);
        assert_eq!(diagnosis.message, "access denied. Grant it.");
        assert_eq!(diagnosis.key.as_deref(), Some("source.table"));
        assert_eq!(diagnosis.statement.as_deref(), Some("grant x"));
    }

    #[test]
    fn a_server_failure_gets_default_advice_only_if_it_has_none() {
        let diagnose = |error| Diagnosis::from_error(Level::Problem, "index", error);
        let diagnosis = diagnose(Error::transient("reset; twice"));
        assert_eq!(diagnosis.level, Level::Failed);
        assert!(diagnosis.message.starts_with("reset; twice. Check that the server is running"));
        assert_eq!(diagnose(Error::failed("full").with_advice("Free space.")).message, "full. Free space.");
    }
}
