//! Traits through which commands and sources connect to an index and inspect it without naming an adapter.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;

use super::IndexReader;
use super::incompatibility::{BlockedOperation, Incompatibility};
use super::mapping::Mapping;
use crate::document::config::DocumentConfig;
use crate::error::Result;
use crate::model::diagnosis::Diagnosis;

/// No method changes the index. Those that are not `async` return what was read on connecting.
#[async_trait]
pub trait IndexInspector: IndexReader {
    fn product_name(&self) -> &'static str;

    /// The mapping of each concrete index, by index name.
    fn mappings(&self) -> &BTreeMap<String, Mapping>;

    fn incompatibilities(&self) -> &[Incompatibility];

    /// Fails with the first of the most severe incompatibilities that block `operation`.
    fn check_operation_allowed(&self, operation: BlockedOperation) -> Result<()> {
        let blocking = self.incompatibilities().iter().rev().filter(|each| each.blocks >= operation);
        blocking.max_by_key(|each| each.blocks).map_or(Ok(()), |worst| Err(worst.to_error(operation)))
    }

    /// The stamp fields that a scan must read from `_source`, each with a type that has usable doc values.
    fn list_slow_stamp_fields(&self) -> Vec<(&str, &'static str)>;

    /// If the job's alias rejects writes, returns another alias that writes to one of its indices.
    fn find_write_alias(&self) -> Option<String>;

    /// A text that changes when the same sequence numbers could refer to other documents.
    /// Ledgers store its hash, so its format must not change.
    fn format_identity(&self) -> String;

    /// Fails if the user lacks a privilege that a scan needs and a search does not.
    async fn check_scan_access(&self) -> Result<()>;

    /// Diagnoses whether the user can write to the alias's indices and to the state store.
    async fn check_write_access(&self) -> Result<Diagnosis>;
}

#[async_trait]
pub trait IndexConnector: Send + Sync {
    /// `document` determines which fields are compared, and thus which incompatibilities apply.
    async fn connect(&self, document: &DocumentConfig) -> Result<Box<dyn IndexInspector>>;

    /// A connector to another index of the same cluster, without the keys that describe the job's indexer.
    fn with_index_name(&self, name: &str) -> Arc<dyn IndexConnector>;

    /// Whether `index.routing` is set.
    fn has_routing_field(&self) -> bool;
}
