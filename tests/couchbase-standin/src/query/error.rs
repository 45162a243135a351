//! The query service's errors. Clients match on the codes, and some on the messages too.

use hyper::StatusCode;

use crate::cluster::MissingResource;

pub struct QueryError {
    pub http_status: StatusCode,
    pub code: u32,
    pub message: String,
}

impl QueryError {
    fn new(http_status: StatusCode, code: u32, message: impl Into<String>) -> Self {
        Self { http_status, code, message: message.into() }
    }

    pub fn read_only() -> Self {
        let message = "The server or request is read-only and cannot accept this write statement.";
        Self::new(StatusCode::FORBIDDEN, 1000, message)
    }

    pub fn bad_request(cause: impl std::fmt::Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, 1040, format!("Error processing request: {cause}"))
    }

    pub fn unavailable() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, 1180, "Service shutting down")
    }

    pub fn unauthenticated() -> Self {
        Self::new(StatusCode::UNAUTHORIZED, 2120, "Failure to authenticate user")
    }

    pub fn syntax(near: &str) -> Self {
        Self::new(StatusCode::BAD_REQUEST, 3000, format!("syntax error - at {near}"))
    }

    pub fn no_index(path: [&str; 3]) -> Self {
        let keyspace = format!("`default`:`{}`", path.join("`.`"));
        let message = format!("No index available on keyspace {keyspace} that matches your query.");
        Self::new(StatusCode::NOT_FOUND, 4000, message)
    }

    pub fn sequential_scan_denied(path: [&str; 3]) -> Self {
        let message = format!(
            "User does not have credentials to use sequential scans. Add role query_use_sequential_scans on \
             default:{} to allow the statement to run.",
            path.join(".")
        );
        Self::new(StatusCode::UNAUTHORIZED, 13014, message)
    }

    pub fn index_exists(name: &str) -> Self {
        Self::new(StatusCode::CONFLICT, 4300, format!("The index {name} already exists."))
    }

    pub fn bad_operand(operand: &impl std::fmt::Display) -> Self {
        let message = format!("Error evaluating {operand}: no value, or one of the wrong type");
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, 5010, message)
    }

    pub fn unknown(unknown: MissingResource, [bucket, scope, collection]: [&str; 3]) -> Self {
        let missing = "not found in CB datastore";
        let (code, message) = match unknown {
            MissingResource::Bucket => {
                (12003, format!("Keyspace {missing}: default:{bucket} - cause: No bucket named {bucket}"))
            }
            MissingResource::Scope => (12021, format!("Scope {missing} default:{bucket}.{scope}")),
            MissingResource::Collection => {
                (12003, format!("Keyspace {missing}: default:{bucket}.{scope}.{collection}"))
            }
        };
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, code, message)
    }

    pub fn scan_timed_out() -> Self {
        Self::new(StatusCode::OK, 12015, "Index scan timed out")
    }
}
