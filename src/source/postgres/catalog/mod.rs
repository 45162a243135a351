//! Tracks the relations that the source reads, and detects when one is truncated, dropped or replaced.

pub mod allow_list;
mod rewrite;
pub mod state;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use tokio_postgres::types::Type;

use super::connection::{Server, get_column};
use super::relation::Relation;
use crate::error::{Error, Result};
use state::{CatalogState, RelationState};

pub struct Catalog {
    /// The last verified state. An error is permanent, because a reload does not undo a truncation.
    state: Mutex<Result<Arc<CatalogState>>>,
    refresh_lock: tokio::sync::Mutex<()>,
    revision: AtomicU64,
    /// Set if writes are allowed only because the relations passed the allow-list.
    enforces_allow_list: bool,
}

impl Catalog {
    pub fn new(state: CatalogState, enforces_allow_list: bool) -> Self {
        let state = Mutex::new(Ok(Arc::new(state)));
        Self { state, refresh_lock: Default::default(), revision: 0.into(), enforces_allow_list }
    }

    pub fn get_state(&self) -> Result<Arc<CatalogState>> {
        self.state.lock().clone()
    }

    pub fn get_revision(&self) -> u64 {
        self.revision.load(Ordering::SeqCst)
    }

    /// Reads the catalog again after a read saw a different fingerprint. `locked_oids` are that read's relations.
    pub async fn refresh(&self, server: &Server, relation: &Relation, locked_oids: &[u32]) -> Result<()> {
        let _guard = self.refresh_lock.lock().await;
        let before = self.get_state()?;
        let mut after = CatalogState::read(server, relation, &[&before.oids, locked_oids].concat()).await?;
        for new in after.relations.values_mut() {
            new.is_partition |= before.relations.get(&new.oid).is_some_and(|old| old.is_partition);
        }
        let failure = self.find_failure(server, &before, &after).await?;
        let get_definition = |relation: &RelationState| {
            format!("{} {} {}", relation.oid, relation.version, relation.storage_version)
        };
        if !before.relations.values().map(get_definition).eq(after.relations.values().map(get_definition)) {
            self.revision.fetch_add(1, Ordering::SeqCst);
        }
        *self.state.lock() = failure.map_or(Ok(Arc::new(after)), Err);
        self.get_state().map(drop)
    }

    async fn find_failure(
        &self,
        server: &Server,
        before: &CatalogState,
        after: &CatalogState,
    ) -> Result<Option<Error>> {
        let snapshot = before.snapshot.lock().clone();
        // A view stores no rows, so it may be replaced by one over the same tables.
        for old in before.relations.values().filter(|relation| !relation.is_view()) {
            let change = match after.relations.get(&old.oid) {
                None if old.is_empty_partition() => continue,
                None => "dropped",
                Some(new) if old.is_empty_partition() && new.is_empty_partition() => continue,
                // A partition that the statement still reads may have any name.
                Some(new)
                    if new.qualified_name != old.qualified_name && !(old.is_partition && new.is_planned) =>
                {
                    "renamed or replaced"
                }
                Some(new) if old.is_planned && !new.is_planned => "detached or replaced",
                Some(new) if rewrite::was_truncated(server, old, new, &snapshot).await? => "truncated",
                Some(_) => continue,
            };
            let cause = format!(
                "the source changed during the run: `{}` was {change}, so its rows may appear to be deleted",
                old.name
            );
            return Ok(Some(Error::failed(cause).with_advice("Run again when the source is complete.")));
        }
        let limitation =
            allow_list::list_limitations(after).into_iter().next().filter(|_| self.enforces_allow_list);
        Ok(limitation.map(|limitation| {
            Error::failed(limitation).with_advice(
                "The definition of the source changed during the run, so a write could delete live documents or \
                 overwrite newer ones. Revert that change and run again. Set source.authoritative = true only if \
                 this source is current and complete.",
            )
        }))
    }

    /// Takes no lock on the relations, so it is not blocked by an exclusive lock.
    pub async fn list_write_transactions(&self, server: &Server) -> Result<Vec<String>> {
        // A prepared transaction keeps its virtual transaction id. `RowShareLock` is excluded, because a
        // foreign key check for a write to another table takes it.
        let sql = "select distinct virtualtransaction from pg_locks where relation = any($1) and granted \
                   and database = (select oid from pg_database where datname = current_database()) \
                   and mode in ('RowExclusiveLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock')";
        let state = self.get_state()?;
        let rows = server.query(sql, &[(&state.oids, Type::OID_ARRAY)]).await?;
        rows.iter().map(|row| get_column(row, 0)).collect()
    }
}
