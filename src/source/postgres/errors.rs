//! Classifies the driver's errors, and adds advice.

use tokio_postgres::error::{DbError, SqlState};

use crate::error::{Error, ErrorKind, get_root_cause};
use crate::net::tls;

/// The SQLSTATE classes whose messages describe the connection, the statement or the server.
const CLASSES_WITHOUT_VALUES: &[&str] = &["08", "0A", "25", "28", "3D", "3F", "40", "42", "53", "55", "57"];

/// `key` is the job's key for the server's URL, and `address` is its `host:port`.
pub fn convert_error(key: &str, address: &str, error: &tokio_postgres::Error) -> Error {
    let Some(server_error) = error.as_db_error() else {
        return tls::convert_handshake_error("source", "PostgreSQL", error)
            .unwrap_or_else(|| convert_client_error(key, address, error));
    };
    let code = server_error.code();
    let message =
        format!("PostgreSQL returned error {}: {}", code.code(), describe_server_error(server_error));
    match code.code().get(..2) {
        _ if *code == SqlState::QUERY_CANCELED => Error::failed(message).with_advice(
            "Raise the role's statement_timeout, unless another session cancelled the statement.",
        ),
        // Connection, rollback, resources and shutdown.
        Some("08" | "40" | "53" | "57") => {
            Error::transient(message).with_advice("If this persists, check the server's load and its log.")
        }
        // Authorization, and an unknown database.
        Some("28" | "3D") => Error::job(key, message)
            .with_advice("Check the user, its password or certificate, and the database."),
        // Syntax and privileges.
        Some("42" | "3F" | "0A") => Error::job("source", message)
            .with_advice("Check the table or query, and that the role may select from it."),
        _ => Error::failed(message)
            .with_advice("Find the failed statement in the server's log, and correct the data or the query."),
    }
}

/// Returns the server's message if it cannot contain a row's value, and otherwise the name of the condition.
fn describe_server_error(error: &DbError) -> String {
    let code = error.code().code();
    // A function can raise any text with any SQLSTATE.
    let is_raised = error.routine() == Some("exec_stmt_raise");
    if !is_raised && CLASSES_WITHOUT_VALUES.iter().any(|class| code.starts_with(class)) {
        return error.message().to_owned();
    }
    let condition = match code {
        _ if is_raised => "a function raised an exception",
        "21000" => "cardinality violation",
        "22003" => "numeric value out of range",
        "22007" => "invalid datetime format",
        "22008" => "datetime field overflow",
        "22012" => "division by zero",
        "22021" => "character not in repertoire",
        "22023" => "invalid parameter value",
        "22P02" => "invalid text representation",
        "22P05" => "untranslatable character",
        _ if code.starts_with("22") => "data exception",
        _ => "error",
    };
    format!("{condition} (the full message may contain row values, so it is only in the server's log)")
}

/// The driver distinguishes these errors from a lost connection only by their text.
fn convert_client_error(key: &str, address: &str, error: &tokio_postgres::Error) -> Error {
    match get_root_cause(error).as_str() {
        "server does not support TLS" => {
            Error::job(key, "the job or PGSSLMODE requires TLS, but this PostgreSQL server does not offer it")
                .with_advice("Set `ssl = on` on the server.")
        }
        "password missing" => Error::job(key, "PostgreSQL requires a password")
            .with_advice("Set source.password or PGPASSWORD."),
        cause if cause.contains("channel binding") || cause.contains("sslnegotiation") => {
            Error::job(key, cause).with_advice(
                "Check the URL's parameters, or PGCHANNELBINDING, PGSSLNEGOTIATION and PGSSLMODE. \
                 channel_binding=require needs TLS and SCRAM authentication. sslnegotiation=direct needs \
                 sslmode=require or stricter.",
            )
        }
        cause => create_connection_error(address, cause),
    }
}

pub fn create_connection_error(address: &str, cause: impl std::fmt::Display) -> Error {
    Error::transient(format!("the connection to PostgreSQL at {address} failed: {cause}"))
        .with_advice("Check that the server is running at the address in the job.")
}

/// Converts an invalid-statement error that occurs during a run. The same statement succeeded when the source
/// was opened, so the source has changed and the job is valid.
pub fn convert_late_error(error: Error) -> Error {
    match error.is_job() && error.key.as_deref() == Some("source") {
        true => Error { kind: ErrorKind::Failed, key: None, ..error }
            .with_context("the source changed during the run"),
        false => error,
    }
}
