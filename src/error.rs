//! Errors that end a run early. Drift is not an error; it is reported as findings.

use std::fmt;
use std::time::Duration;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The job file or the command line is invalid, so a retry cannot succeed.
    Job,
    /// A server failed in a way that a retry may resolve.
    Transient { retry_after: Option<Duration> },
    /// The snapshot that a scan reads has expired, so the scan must restart.
    Expired,
    /// A server failed permanently, or the run was asked to stop.
    Failed,
}

#[derive(Clone, Debug)]
pub struct Error {
    pub kind: ErrorKind,
    /// The dotted job key to change, such as `index.alias`.
    pub key: Option<String>,
    /// What happened. It starts in lower case and has no final period, so that context can be prefixed.
    pub cause: String,
    /// What to do, in whole sentences.
    pub advice: Option<String>,
    /// A statement that fixes the cause, for the user to copy.
    pub statement: Option<String>,
}

impl Error {
    fn new(kind: ErrorKind, cause: impl Into<String>) -> Self {
        Self { kind, key: None, cause: cause.into(), advice: None, statement: None }
    }

    pub fn job(key: &str, cause: impl Into<String>) -> Self {
        Self::usage(cause).with_key(key)
    }

    pub fn usage(cause: impl Into<String>) -> Self {
        Self::new(ErrorKind::Job, cause)
    }

    pub fn transient(cause: impl Into<String>) -> Self {
        Self::new(ErrorKind::Transient { retry_after: None }, cause)
    }

    pub fn expired(cause: impl Into<String>) -> Self {
        Self::new(ErrorKind::Expired, cause)
    }

    pub fn failed(cause: impl Into<String>) -> Self {
        Self::new(ErrorKind::Failed, cause)
    }

    pub fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    pub fn with_key(self, key: &str) -> Self {
        Self { key: Some(key.to_owned()), ..self }
    }

    pub fn with_advice(self, advice: impl Into<String>) -> Self {
        Self { advice: Some(advice.into()), ..self }
    }

    pub fn with_statement(self, statement: impl Into<String>) -> Self {
        Self { statement: Some(statement.into()), ..self }
    }

    /// Makes the error transient. `retry_after` is the delay that the server requested.
    pub fn with_retry_after(self, retry_after: Option<Duration>) -> Self {
        self.with_kind(ErrorKind::Transient { retry_after })
    }

    /// Changes the cause to `{context}: {cause}`.
    pub fn with_context(self, context: impl fmt::Display) -> Self {
        Self { cause: format!("{context}: {}", self.cause), ..self }
    }

    pub fn is_job(&self) -> bool {
        self.kind == ErrorKind::Job
    }

    pub fn is_transient(&self) -> bool {
        matches!(self.kind, ErrorKind::Transient { .. })
    }

    pub fn is_expired(&self) -> bool {
        self.kind == ErrorKind::Expired
    }

    pub fn retry_after(&self) -> Option<Duration> {
        match self.kind {
            ErrorKind::Transient { retry_after } => retry_after,
            _ => None,
        }
    }

    /// The message, prefixed with the job key if the error has one.
    pub fn format_with_key(&self) -> String {
        self.key.as_ref().map_or_else(|| self.to_string(), |key| format!("{key}: {self}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.advice {
            // A cause that quotes a server may end with a period.
            Some(advice) => write!(formatter, "{}. {advice}", self.cause.trim_end_matches('.'))?,
            None => formatter.write_str(&self.cause)?,
        }
        self.statement.as_ref().map_or(Ok(()), |statement| write!(formatter, "\n\n    {statement}"))
    }
}

impl std::error::Error for Error {}

/// Iterates over an error and its sources, outermost first.
pub fn iterate_causes<'a>(
    error: &'a (dyn std::error::Error + 'static),
) -> impl Iterator<Item = &'a (dyn std::error::Error + 'static)> {
    // `io::Error::source` skips the error that it wraps.
    std::iter::successors(Some(error), |error| match error.downcast_ref().and_then(std::io::Error::get_ref) {
        Some(wrapped) => Some(wrapped as _),
        None => error.source(),
    })
}

/// The innermost source, which is the most specific: "Connection refused", not "error sending request".
pub fn get_root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    iterate_causes(error).last().unwrap_or(error).to_string()
}
