//! An HTTP reply, and its conversion to a result.

use std::time::Duration;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::Instant;

use super::server_error::ServerError;
use crate::error::{Error, Result};

pub struct Reply {
    pub status: u16,
    pub body: Bytes,
    /// The reply has the `X-Elastic-Product` header.
    pub is_elasticsearch: bool,
    pub retry_after: Option<Duration>,
    /// The request read or wrote documents, which an error's reason may quote.
    pub may_quote_documents: bool,
    pub sent_at: Instant,
}

impl Reply {
    pub fn parse_server_error(&self) -> ServerError {
        let body: Value = serde_json::from_slice(&self.body).unwrap_or_default();
        let error = ServerError::new(self.status, &body["error"]);
        if self.may_quote_documents { error.redact() } else { error }
    }

    pub fn to_error(&self) -> Error {
        let error = self.parse_server_error().into_error();
        if error.is_transient() { error.with_retry_after(self.retry_after) } else { error }
    }

    pub fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }

    pub fn fail_if_transient(self) -> Result<Self> {
        let is_transient = !self.is_success() && self.parse_server_error().is_transient();
        if is_transient { Err(self.to_error()) } else { Ok(self) }
    }

    pub fn into_body(self) -> Result<Bytes> {
        if self.is_success() { Ok(self.body) } else { Err(self.to_error()) }
    }

    /// For a delete, which also succeeds if its target does not exist.
    pub fn check_deleted(self) -> Result<()> {
        if self.status == 404 { Ok(()) } else { self.into_body().map(drop) }
    }

    pub fn parse_json<T: DeserializeOwned>(self) -> Result<T> {
        serde_json::from_slice(&self.into_body()?).map_err(|error| {
            build_protocol_error(&format!("JSON {:?} error at byte {}", error.classify(), error.column()))
        })
    }
}

/// `detail` must not quote the reply, which may contain documents.
pub fn build_protocol_error(detail: &str) -> Error {
    let cause = format!("the index sent a reply that is not valid for Elasticsearch or OpenSearch: {detail}");
    Error::failed(cause).with_advice("Check `index.url`, and any proxy in front of the cluster.")
}

pub fn build_internal_error(operation: &str, cause: impl std::fmt::Display) -> Error {
    Error::failed(format!("cannot {operation}: {cause}")).with_advice("This is a bug in trueup. Report it.")
}
