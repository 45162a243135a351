//! The catalog's description of the relations that the source reads.
//!
//! They are found among the session's locks after a read. Unlike a plan or `pg_depend`, the locks
//! include the relations behind functions.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use tokio_postgres::Row;
use tokio_postgres::types::Type;

use crate::error::Result;
use crate::source::postgres::connection::{Server, get_column, get_first_row};
use crate::source::postgres::relation::Relation;

pub const FINGERPRINT: &str = concat!(include_str!("fingerprint.sql"), include_str!("tracked_relations.sql"));
const RELATIONS: &str = concat!(include_str!("relations.sql"), include_str!("tracked_relations.sql"));
pub const LOCKED_RELATIONS: &str =
    "select distinct relation from pg_locks where pid = pg_backend_pid() and relation >= 16384";

/// A row of `relations.sql`.
pub struct RelationState {
    pub oid: u32,
    /// Qualified only if its schema is not on the session's `search_path`.
    pub name: String,
    pub unqualified_name: String,
    pub qualified_name: String,
    /// `pg_class.relkind`.
    pub kind: String,
    /// Remains true after the partition is detached.
    pub is_partition: bool,
    pub is_logged: bool,
    /// `None` unless row-level security is enabled.
    pub policies: Option<Vec<String>>,
    pub subscription: Option<String>,
    pub file_node: u32,
    pub tablespace: u32,
    pub has_blocks: bool,
    pub has_counted_rows: bool,
    /// Changes with each kind of `alter table` that can rewrite the rows.
    pub storage_version: String,
    /// Changes with its `pg_class` row, its columns' composite types and, for a view, its definition and functions.
    pub version: String,
    /// Whether the file of its TOAST table or of an index was numbered directly after its own.
    pub has_adjacent_file: bool,
    /// Whether the role can read all its rows directly.
    pub is_readable: bool,
    /// Whether planning the source's statement locks it. Otherwise only the execution of a function does.
    pub is_planned: bool,
}

impl RelationState {
    fn parse(row: &Row, planned_oids: &[u32]) -> Result<Self> {
        let oid = get_column(row, "oid")?;
        Ok(Self {
            oid,
            name: get_column(row, "name")?,
            unqualified_name: get_column(row, "unqualified_name")?,
            qualified_name: get_column(row, "qualified_name")?,
            kind: get_column(row, "kind")?,
            is_partition: get_column(row, "is_partition")?,
            is_logged: get_column(row, "is_logged")?,
            policies: get_column(row, "policies")?,
            subscription: get_column(row, "subscription")?,
            file_node: get_column(row, "file_node")?,
            tablespace: get_column(row, "tablespace")?,
            has_blocks: get_column(row, "has_blocks")?,
            has_counted_rows: get_column(row, "has_counted_rows")?,
            storage_version: get_column(row, "storage_version")?,
            version: get_column(row, "version")?,
            has_adjacent_file: get_column(row, "has_adjacent_file")?,
            is_readable: get_column(row, "is_readable")?,
            is_planned: planned_oids.contains(&oid),
        })
    }

    /// A partition that is itself partitioned has no rows of its own.
    pub fn is_empty_partition(&self) -> bool {
        self.is_partition && matches!(self.kind.as_str(), "r" | "p") && !self.has_blocks
    }

    pub fn is_view(&self) -> bool {
        self.kind == "v"
    }
}

pub struct CatalogState {
    pub relations: BTreeMap<u32, RelationState>,
    pub oids: Vec<u32>,
    pub fingerprint: String,
    /// The latest transaction snapshot at which `fingerprint` was seen.
    pub snapshot: Mutex<String>,
}

impl CatalogState {
    /// The result includes `known_oids`, even if this read does not lock them.
    pub async fn read(server: &Server, relation: &Relation, known_oids: &[u32]) -> Result<Self> {
        let known_oids = [(&known_oids as _, Type::OID_ARRAY)];
        // The fingerprint comes first, so a change between the last two statements is examined again.
        let [_, planned, _, summary, rows] = server
            .query_all([
                (&relation.build_evaluation_sql(0), &[]),
                (LOCKED_RELATIONS, &[]),
                (&relation.build_sample_evaluation_sql(), &[]),
                (FINGERPRINT, &known_oids),
                (RELATIONS, &known_oids),
            ])
            .await?;
        let planned_oids = planned.iter().map(|row| get_column(row, 0)).collect::<Result<Vec<u32>>>()?;
        let parse = |row| RelationState::parse(row, &planned_oids).map(|state| (state.oid, state));
        let summary = get_first_row(&summary)?;
        Ok(Self {
            relations: rows.iter().map(parse).collect::<Result<_>>()?,
            oids: get_column(summary, "oids")?,
            fingerprint: get_column(summary, "fingerprint")?,
            snapshot: Mutex::new(get_column(summary, "snapshot")?),
        })
    }
}
