//! Classifies the server's errors, and removes document content from them.

use std::collections::BTreeSet;
use std::fmt;

use serde_json::Value;

use crate::document::json::{Node, Parser};
use crate::error::Error;

pub const ALREADY_EXISTS: &str = "resource_already_exists_exception";
const LOST_POINT_IN_TIME: &str = "search_context_missing_exception";
/// Replaces the type of any exception that an ingest processor throws.
const PROCESSOR_FAILED: &str = "ingest_processor_failure";
/// The error types whose reason describes the server's state, and never a document's content.
const SERVER_STATE_KINDS: [&str; 17] = [
    "circuit_breaking_exception",
    "cluster_block_exception",
    "es_rejected_execution_exception",
    "illegal_index_shard_state_exception",
    "index_closed_exception",
    "index_not_found_exception",
    "no_shard_available_action_exception",
    "node_closed_exception",
    "node_disconnected_exception",
    "node_not_connected_exception",
    "rejected_execution_exception",
    "routing_missing_exception",
    "security_exception",
    "unavailable_shards_exception",
    "version_conflict_engine_exception",
    LOST_POINT_IN_TIME,
    PROCESSOR_FAILED,
];
const MISSING_PIPELINE: &str = "pipeline with id [";
const NO_WRITE_INDEX: &str = "no write index is defined for alias [";
/// The node that a request named has no copy of the shard.
const SHARD_MOVED: &str = "no data nodes with criteria [";
const EXPLICIT_INDEX: &str = "explicit index in ";
/// Prefixes of the `illegal_argument_exception` reasons that describe the request or the index.
const REQUEST_REASONS: [&str; 7] = [
    MISSING_PIPELINE,
    NO_WRITE_INDEX,
    SHARD_MOVED,
    EXPLICIT_INDEX,
    "Limit of total fields [",
    "Result window is too large",
    "Too many ids specified",
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServerError {
    pub status: u16,
    /// The type of the root cause, such as `index_not_found_exception`.
    pub kind: String,
    reason: String,
}

impl ServerError {
    /// `error` is that of a reply, of one bulk item, or of one document of a multi-get.
    pub fn new(status: u16, error: &Value) -> Self {
        let cause = error.pointer("/root_cause/0").unwrap_or(error);
        // A processor fails because of one document's content, often with HTTP 500, and quotes it in the reason.
        let processor = error["header"]["processor_type"].as_str();
        let processor = processor.or((cause["type"] == "fail_processor_exception").then_some("fail"));
        if let Some(processor) = processor.filter(|_| status != 429) {
            let reason = format!("the `{processor}` processor of an ingest pipeline rejected the document");
            return Self { status, kind: PROCESSOR_FAILED.to_owned(), reason };
        }
        let reason = cause["reason"].as_str().or(error.as_str()).unwrap_or_default();
        let kind = match cause["type"].as_str().unwrap_or_default() {
            "search_context_missing_nodes_exception" => LOST_POINT_IN_TIME,
            kind => kind,
        };
        Self { status, kind: kind.to_owned(), reason: format!("{reason:.500}") }
    }

    /// The failure of one write. It names the field of `document` that the server's reasons mention.
    pub fn from_write(status: u16, error: &Value, document: Option<&[u8]>) -> Self {
        let mut server_error = Self::new(status, error).redact();
        if server_error.reason.is_empty()
            && let Some(field) = document.and_then(|document| find_field_name(error, document))
        {
            server_error.reason = format!("the server rejected the field `{field}`");
        }
        server_error
    }

    /// For a request that reads or writes documents: drops a reason that could quote one.
    pub fn redact(mut self) -> Self {
        let is_safe = SERVER_STATE_KINDS.contains(&self.kind.as_str())
            || REQUEST_REASONS.into_iter().any(|prefix| self.is_illegal_argument(prefix));
        if !is_safe {
            self.reason.clear();
        }
        self
    }

    fn is_illegal_argument(&self, prefix: &str) -> bool {
        self.kind == "illegal_argument_exception" && self.reason.starts_with(prefix)
    }

    /// The node has `rest.action.multi.allow_explicit_index: false`.
    pub fn forbids_explicit_index(&self) -> bool {
        self.is_illegal_argument(EXPLICIT_INDEX)
    }

    pub fn is_transient(&self) -> bool {
        match self.kind.as_str() {
            _ if self.is_illegal_argument(SHARD_MOVED) => true,
            // The block for a full disk has the status 429, but does not clear within the retry period.
            "cluster_block_exception" => self.status >= 500,
            LOST_POINT_IN_TIME | PROCESSOR_FAILED => false,
            _ => matches!(self.status, 408 | 429 | 500..),
        }
    }

    /// Whether the cause of a failed write would also fail the write of any other document.
    pub fn blocks_all_writes(&self) -> bool {
        match self.kind.as_str() {
            PROCESSOR_FAILED => false,
            "cluster_block_exception" | "index_closed_exception" => true,
            _ if [MISSING_PIPELINE, NO_WRITE_INDEX].iter().any(|text| self.is_illegal_argument(text)) => true,
            // Invalid credentials, a missing privilege, a missing index, or a read-only gateway.
            _ => matches!(self.status, 401..=407),
        }
    }

    pub fn into_error(self) -> Error {
        let cause = format!("the index returned {self}");
        let error = match self.kind.as_str() {
            LOST_POINT_IN_TIME => Error::expired(cause),
            _ if self.is_transient() => Error::transient(cause),
            _ => Error::failed(cause),
        };
        error.with_advice(match self.status {
            401 | 403 => "Check the credentials in [index], the user's privileges and the index's blocks.",
            _ => "Check the cluster's health and logs.",
        })
    }
}

/// The first bracketed or quoted path in the chain of reasons that consists of keys of `document`.
/// Only keys are returned, so no wording of a reason can leak a field value.
fn find_field_name(error: &Value, document: &[u8]) -> Option<String> {
    let (mut parser, mut keys) = (Parser::default(), BTreeSet::new());
    let mut pending = vec![parser.parse(document).ok()?];
    while let Some(node) = pending.pop() {
        for key in node.members().filter_map(|(key, _)| Node::to_scalar(key)) {
            keys.extend(key.split('.').map(String::from));
        }
        pending.extend(node.members().map(|(_, value)| value).chain(node.elements()));
    }
    let causes = std::iter::successors(Some(error), |cause| cause.get("caused_by"));
    let reasons = causes.filter_map(|cause| cause["reason"].as_str());
    let mut tokens = reasons.flat_map(|reason| reason.split(['[', ']', '"', '\'']).skip(1).step_by(2));
    tokens.find_map(|token| {
        // A multi-field, such as `name.keyword`, is named by its parent.
        let segments = Vec::from_iter(token.split('.').take_while(|segment| keys.contains(*segment)));
        (!segments.is_empty()).then(|| segments.join("."))
    })
}

impl fmt::Display for ServerError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "HTTP {}", self.status)?;
        let mut parts = [&self.kind, &self.reason].into_iter().filter(|part| !part.is_empty());
        parts.try_for_each(|part| write!(formatter, ": {part}"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_temporary_errors_are_transient() {
        let is_transient = |status, kind| ServerError::new(status, &json!({"type": kind})).is_transient();
        assert!(is_transient(429, "es_rejected_execution_exception") && is_transient(502, ""));
        assert!(is_transient(503, "cluster_block_exception"));
        assert!(!is_transient(429, "cluster_block_exception") && !is_transient(400, "parsing_exception"));
    }

    #[test]
    fn a_rejected_write_keeps_only_the_error_type_and_the_field_name() {
        let describe = |reason: &str, cause: &str| {
            let error =
                json!({"type": "mapper_parsing_exception", "reason": reason, "caused_by": {"reason": cause}});
            ServerError::from_write(400, &error, Some(br#"{"user": [{"card": "4111"}]}"#)).to_string()
        };
        let expected = "HTTP 400: mapper_parsing_exception: the server rejected the field `user.card`";
        assert_eq!(describe("[1:9] failed to parse field [user.card.raw]. Preview: '4111'", ""), expected);
        assert_eq!(describe("failed to parse [4111]", "bad value for field=\"user.card\""), expected);
        let without_field = describe("new wording with 4111 in field [4111]", "");
        assert_eq!(without_field, "HTTP 400: mapper_parsing_exception");
    }
}
