//! Read-only access to the source of truth.
//!
//! A source is one module that implements [`Source`] and [`config::SourceConfig`], and one line in [`registry`].

pub mod config;
pub mod context;
#[cfg(feature = "couchbase")]
pub mod couchbase;
#[cfg(feature = "file")]
pub mod file;
pub mod index_lookup;
pub mod infer;
pub mod key_filter;
pub mod kind;
#[cfg(feature = "postgres")]
pub mod postgres;
pub mod rate_limited;
pub mod registry;

use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use bytes::Bytes;

use crate::error::{Error, Result};
use crate::model::diagnosis::Diagnosis;
use crate::model::finding::Finding;
use crate::model::records::{AliasTopology, SourceDocument};
use crate::model::stamp::Stamp;
use crate::scan_sink::ScanSink;
use crate::util::time::Timestamp;

/// The properties of a connected source that a run needs before it reads any document.
#[derive(Clone, Debug, Default)]
pub struct SourceCapabilities {
    pub has_version: bool,
    pub has_updated_at: bool,
    /// The document's fields that are compared as instants.
    pub time_fields: Vec<String>,
    /// Whether reading a body in a scan is cheaper than fetching it by id.
    pub has_cheap_bodies: bool,
    /// The time of the data, if the source is a snapshot from the past.
    pub as_of: Option<Timestamp>,
    /// Set if the source may be out of date. Commands that write fail with this error.
    pub staleness_error: Option<Error>,
    /// One sentence for each reason why the source may not be current and complete. The verdict lists them.
    pub limitations: Vec<String>,
    /// The server's address for the report, without credentials.
    pub host: Option<String>,
    /// The name of the database, the keyspace or the file.
    pub database: Option<String>,
    /// How long a write waits for the source's open transactions to end.
    pub transaction_timeout: Duration,
    /// When the source's server started, by the local clock. A restore from files reuses change tokens,
    /// and a restart is the only detectable sign of one.
    pub started_at: Option<SystemTime>,
}

/// Every method returns a complete result or an error, because a partial result would look like deleted documents.
///
/// `count_documents`, `scan`, `fetch_documents` and `find_existing_ids` fail if the source was truncated or
/// replaced since it was opened.
#[async_trait]
pub trait Source: Send + Sync {
    fn capabilities(&self) -> &SourceCapabilities;

    async fn count_documents(&self) -> Result<u64>;

    /// Must be cheap for a source of any size.
    async fn is_empty(&self) -> Result<bool>;

    /// Sends every document of the sink's partition to `sink`, in any order.
    ///
    /// The scan need not read a snapshot. A document that changes during the scan may be sent in either
    /// state, and one that is created or deleted during the scan may be omitted.
    async fn scan(&self, sink: ScanSink<'_>) -> Result<()>;

    /// Reads the current documents of `ids`. Ids that do not exist are omitted.
    async fn fetch_documents(&self, ids: &[&str]) -> Result<Vec<SourceDocument>>;

    /// Returns the ids that `fetch_documents` would return, without reading the bodies.
    async fn find_existing_ids(&self, ids: &[&str]) -> Result<Vec<String>>;

    /// Returns text that changes whenever an unchanged change token could refer to a different document, or
    /// `None` if the source has no change tokens that a ledger can use.
    async fn get_identity(&self) -> Result<Option<String>>;

    /// Increases when a read detects a change to the source's columns or storage. The preflight then runs again.
    fn get_schema_revision(&self) -> u64 {
        0
    }

    /// Returns a unique name for each transaction that currently has a write lock on one of the source's relations.
    async fn list_open_transactions(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// If the job reads only one field of each record, opens the same source with the whole record as the body.
    /// The preflight searches it for the column by which the indexer excludes rows.
    async fn open_records(&self) -> Result<Option<Box<dyn Source>>> {
        Ok(None)
    }

    /// Sets the `detail` of each finding for which the live indexer has logged a cause.
    async fn annotate_findings(&self, _findings: &mut [&mut Finding], _topology: &AliasTopology) {}

    /// Returns up to `count` ids. They are the cheapest to list, and not a random sample.
    async fn list_sample_ids(&self, _count: usize) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Returns the diagnoses that `check` prints for this source.
    async fn run_checks(&self) -> Result<Vec<Diagnosis>> {
        Ok(Vec::new())
    }
}

/// Creates a document without metadata, whose change time is the update time of its stamp.
pub fn create_document(
    id: String,
    stamp: Stamp,
    token: Option<u64>,
    body: Result<Bytes, String>,
) -> SourceDocument {
    SourceDocument { id, stamp, token, changed_at: stamp.updated_at, body, metadata: None }
}
