//! Distinguishes a truncation from a rewrite that keeps the rows. Both give a table a new file.

use tokio_postgres::types::Type;

use super::state::RelationState;
use crate::error::Result;
use crate::source::postgres::connection::Server;

/// Limits the search for an earlier row in a large table that was reloaded.
const MAX_EXAMINED_ROWS: u32 = 100_000;

/// `snapshot` is a transaction snapshot at which the table still had the state `before`.
pub async fn was_truncated(
    server: &Server,
    before: &RelationState,
    after: &RelationState,
    snapshot: &str,
) -> Result<bool> {
    // The refresh of a materialized view is atomic, and an empty table has no rows to lose.
    if after.file_node == before.file_node || after.kind != "r" || !before.has_blocks {
        return Ok(false);
    }
    // `set tablespace` copies the files, and is the only rewrite that assigns file numbers as `truncate` does.
    let was_moved = after.tablespace != before.tablespace;
    // Every other rewrite builds a temporary table, whose two row types take the next two OIDs.
    if !after.has_blocks || (after.has_adjacent_file && !was_moved) {
        return Ok(true);
    }
    let was_altered = after.storage_version != before.storage_version;
    if !after.is_readable {
        // `truncate` resets the row count, and `vacuum full` and `cluster` set it.
        return Ok(!(after.has_counted_rows || was_altered || was_moved));
    }
    // `vacuum full` and `cluster` keep each row's `xmin`, so some row was committed before `snapshot`.
    // `alter table` gives each row its own transaction id, which is not later than that of the catalog row.
    let sql = format!(
        "select not exists (
             select from (select xmin, xmin::text::int8 as id from only {} limit {MAX_EXAMINED_ROWS}) r
             where (id - txid_snapshot_xmax($1::txid_snapshot)) & 4294967295 > 1073741824
                     and id not in (select txid_snapshot_xip($1::txid_snapshot) & 4294967295)
                 or $2 and age(r.xmin) >= (select age(c.xmin) from pg_class c where c.oid = $3)
         )",
        after.qualified_name
    );
    server
        .query_value(&sql, &[(&snapshot, Type::TEXT), (&was_altered, Type::BOOL), (&after.oid, Type::OID)])
        .await
}
