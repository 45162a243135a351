//! The [`Source`] implementation.

use std::sync::atomic::{AtomicU64, Ordering};

use async_trait::async_trait;
use bytes::Bytes;
use futures::TryFutureExt;
use tokio_postgres::types::Type;

use super::check::diagnose_source;
use super::config::PostgresConfig;
use super::connection::{BEGIN, collect_first_column, get_column, get_first_row};
use super::reader::Postgres;
use super::row::{SourceRow, get_raw_columns};
use super::scan::Scan;
use crate::error::Result;
use crate::model::diagnosis::Diagnosis;
use crate::model::records::SourceDocument;
use crate::model::stamp::Stamp;
use crate::net::retry::retry_transient;
use crate::scan_sink::ScanSink;
use crate::source::{Source, SourceCapabilities, create_document};

/// After this many restarts, a scan blocks the refresh of a materialized view. Otherwise frequent refreshes
/// could prevent it from ever completing.
const MAX_RESTARTS_FOR_REFRESH: u64 = 2;

#[async_trait]
impl Source for Postgres {
    fn capabilities(&self) -> &SourceCapabilities {
        &self.capabilities
    }

    async fn list_sample_ids(&self, count: usize) -> Result<Vec<String>> {
        let rows = self.get_current_server().query(&self.relation.build_first_ids_sql(count), &[]).await?;
        Ok(collect_first_column(&rows))
    }

    async fn run_checks(&self) -> Result<Vec<Diagnosis>> {
        diagnose_source(self).await
    }

    async fn count_documents(&self) -> Result<u64> {
        let sql = self.relation.build_count_sql();
        let attempt = || async {
            self.begin_read(&self.scan_server, BEGIN).await?.query_and_commit([(&sql, &[])]).await
        };
        let [rows] = retry_transient(|| attempt().map_err(|error| self.add_conflict_advice(error))).await?;
        self.verify_catalog(&[]).await?;
        get_column(get_first_row(&rows)?, 0).map(i64::unsigned_abs)
    }

    async fn is_empty(&self) -> Result<bool> {
        Ok(self.read_verified(&self.relation.build_first_row_sql(), &[]).await?.is_empty())
    }

    async fn scan(&self, sink: ScanSink<'_>) -> Result<()> {
        let (estimated_rows, attempt_count) = (AtomicU64::new(0), AtomicU64::new(0));
        let reads_materialized_view =
            self.catalog.get_state()?.relations.values().any(|relation| relation.kind == "m");
        let attempt = || {
            let restart_count = attempt_count.fetch_add(1, Ordering::Relaxed);
            let blocks_refresh = reads_materialized_view && restart_count >= MAX_RESTARTS_FOR_REFRESH;
            Scan::run(self, sink, &estimated_rows, blocks_refresh)
                .map_err(|error| self.add_conflict_advice(error))
        };
        let locked_oids = retry_transient(attempt).await?;
        self.verify_catalog(if self.has_same_oids { &locked_oids } else { &[] }).await
    }

    async fn fetch_documents(&self, ids: &[&str]) -> Result<Vec<SourceDocument>> {
        let mut documents = Vec::with_capacity(ids.len());
        // Each row is freed once it is copied, so a batch is in memory only once.
        for row in self.read_by_ids(&self.relation.build_fetch_sql(), ids).await? {
            let SourceRow { id, stamp, token, body } =
                SourceRow::read(self.relation.has_text_time, get_raw_columns(&row))?;
            let body = body.map(Bytes::copy_from_slice).ok_or_else(|| "the document is null".to_owned());
            documents.extend(id.map(|id| create_document(id.to_owned(), stamp, token, body)));
        }
        for id in self.find_invalid_ids(ids) {
            let body = Err("the id is not UTF-8 text".to_owned());
            documents.push(create_document(id, Stamp::default(), None, body));
        }
        Ok(documents)
    }

    async fn find_existing_ids(&self, ids: &[&str]) -> Result<Vec<String>> {
        let rows = self.read_by_ids(&self.relation.build_existing_ids_sql(), ids).await?;
        Ok([collect_first_column(&rows), self.find_invalid_ids(ids)].concat())
    }

    async fn open_records(&self) -> Result<Option<Box<dyn Source>>> {
        if self.config.document.is_none() {
            return Ok(None);
        }
        match Self::connect(&PostgresConfig { document: None, ..self.config.clone() }).await {
            Ok(mut records) => {
                records.relation.id.is_trimmed = self.relation.id.is_trimmed;
                Ok(Some(Box::new(records)))
            }
            // The role may lack the privileges to evaluate the other columns.
            Err(error) if error.is_job() => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn get_schema_revision(&self) -> u64 {
        self.catalog.get_revision()
    }

    async fn list_open_transactions(&self) -> Result<Vec<String>> {
        self.catalog.list_write_transactions(self.get_current_server()).await
    }

    async fn get_identity(&self) -> Result<Option<String>> {
        let has_tokens = self.relation.has_tokens && self.capabilities.started_at.is_some();
        let Some(table) = self.relation.table.as_ref().filter(|_| has_tokens) else { return Ok(None) };
        // Aurora lacks these functions, and a role may be denied them. The run then reads every row.
        let rows = self.scan_server.query(include_str!("identity.sql"), &[(table, Type::TEXT)]).await;
        let rows = rows.inspect_err(|error| {
            tracing::warn!("the run stores no ledger, because it cannot read the server's identity: {error}")
        });
        let identity = rows.ok().and_then(|rows| rows.first()?.try_get::<_, String>(0).ok());
        Ok(identity.map(|identity| format!("{identity} {}", self.relation.build_fetch_sql())))
    }
}
