//! The connected source, and the reads that verify that its relations are unchanged.

use std::collections::HashSet;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::catalog::Catalog;
use super::catalog::state::FINGERPRINT;
use super::config::PostgresConfig;
use super::connection::{BEGIN, Parameters, Server, Session, get_column, get_first_row};
use super::errors::convert_late_error;
use super::relation::Relation;
use super::replication::begin_after_replay;
use crate::error::{Error, Result};
use crate::net::retry::retry_transient;
use crate::source::SourceCapabilities;

/// The most attempts at one read, if each attempt detects another change to the catalog.
const MAX_READ_ATTEMPTS: usize = 8;

pub struct Postgres {
    pub(super) config: PostgresConfig,
    /// The server at `source.url`.
    pub(super) scan_server: Server,
    /// The server at `source.confirm_url`: the primary, if `scan_server` is a replica.
    pub(super) confirm_server: Option<Server>,
    /// Whether each read from `scan_server` first waits for its replay.
    pub(super) waits_for_replay: bool,
    /// Whether `scan_server` is the current server or its physical replica. A logical subscriber has other OIDs.
    pub(super) has_same_oids: bool,
    pub(super) relation: Relation,
    /// The catalog of the current server.
    pub(super) catalog: Catalog,
    /// The ids that a scan found to be invalid UTF-8, escaped. A lookup cannot find their rows.
    pub(super) invalid_ids: Arc<Mutex<HashSet<String>>>,
    pub(super) capabilities: SourceCapabilities,
}

impl Postgres {
    /// The server with the most current data, which lookups read.
    pub(super) fn get_current_server(&self) -> &Server {
        self.confirm_server.as_ref().unwrap_or(&self.scan_server)
    }

    /// Begins a transaction that sees everything committed before this call, even on a replica.
    pub(super) async fn begin_read<'a>(&self, server: &'a Server, begin: &str) -> Result<Session<'a>> {
        if self.waits_for_replay && std::ptr::eq(server, &self.scan_server) {
            return begin_after_replay(server, self.confirm_server.as_ref(), begin, server.timeout).await;
        }
        let mut session = server.open_session().await?;
        // The default transaction begins in the round trip of its first statements.
        if begin != BEGIN {
            session.begin_transaction(begin).await?;
        }
        Ok(session)
    }

    /// Reads from the current server, and verifies the catalog's fingerprint in the same transaction.
    pub(super) async fn read_verified(&self, sql: &str, parameters: Parameters<'_>) -> Result<Vec<Row>> {
        let server = self.get_current_server();
        for _ in 0..MAX_READ_ATTEMPTS {
            let state = self.catalog.get_state()?;
            let statements = [(sql, parameters), (FINGERPRINT, &[(&state.oids, Type::OID_ARRAY)])];
            let read = retry_transient(|| async {
                self.begin_read(server, BEGIN).await?.query_and_commit(statements).await
            });
            let [rows, summary] = read.await.map_err(convert_late_error)?;
            let summary = get_first_row(&summary)?;
            if get_column::<&str>(summary, "fingerprint")? == state.fingerprint {
                *state.snapshot.lock() = get_column(summary, "snapshot")?;
                return Ok(rows);
            }
            // The rows are discarded: a function whose snapshot is older than a rewrite sees an empty table.
            let locked_oids: Vec<u32> = get_column(summary, "oids")?;
            self.catalog.refresh(server, &self.relation, &locked_oids).await.map_err(convert_late_error)?;
        }
        let cause =
            format!("the definition of the source's tables changed during each of {MAX_READ_ATTEMPTS} reads");
        Err(Error::failed(cause).with_advice("Run again after the schema migration."))
    }

    /// Verifies the catalog after a scan or a count. `locked_oids` are the relations that it read.
    pub(super) async fn verify_catalog(&self, locked_oids: &[u32]) -> Result<()> {
        let state = self.catalog.get_state()?;
        // `locked_oids` includes indexes, and `state.oids` does not.
        let sql =
            "select from pg_class where oid = any($1) and oid <> all($2) and relkind in ('r', 'p', 'm', 'f')";
        let oids = [(&locked_oids as _, Type::OID_ARRAY), (&state.oids as _, Type::OID_ARRAY)];
        if !locked_oids.is_empty() && !self.get_current_server().query(sql, &oids).await?.is_empty() {
            self.catalog.refresh(self.get_current_server(), &self.relation, locked_oids).await?;
        }
        self.read_verified(&self.relation.build_evaluation_sql(0), &[]).await.map(drop)
    }

    /// Reads the current rows of `ids`. The first column of `sql` must be the id.
    pub(super) async fn read_by_ids(&self, sql: &str, ids: &[&str]) -> Result<Vec<Row>> {
        let ids = self.relation.filter_ids(ids);
        let mut rows = self.read_verified(sql, &[(&ids, Type::TEXT_ARRAY)]).await?;
        // A collation, or a type such as citext, can match a row whose id has different bytes.
        let requested_ids = HashSet::<&str>::from_iter(ids);
        rows.retain(|row| row.try_get(0).is_ok_and(|id: &str| requested_ids.contains(id)));
        Ok(rows)
    }

    pub(super) fn find_invalid_ids(&self, ids: &[&str]) -> Vec<String> {
        let invalid_ids = self.invalid_ids.lock();
        ids.iter().filter_map(|id| invalid_ids.get(*id).cloned()).collect()
    }

    /// A replica cancels a statement or closes its connection when the statement conflicts with replay.
    pub(super) fn add_conflict_advice(&self, error: Error) -> Error {
        if !(error.is_transient() && self.waits_for_replay) {
            return convert_late_error(error);
        }
        let advice = "If this is a recovery conflict, set hot_standby_feedback = on or raise \
                      max_standby_streaming_delay on the replica, or scan the primary.";
        let advice = error.advice.as_ref().map_or(advice.to_owned(), |first| format!("{first} {advice}"));
        error.with_advice(advice)
    }
}
