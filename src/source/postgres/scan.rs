//! Reads a relation by binary `COPY`, in one snapshot, without blocking DDL for long.
//!
//! A table is read in chunks of blocks. Each chunk runs in a savepoint, whose rollback releases the
//! table's lock and keeps the snapshot. Any other relation is read by one statement, which is restarted
//! if it blocks another session.

use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures::future::{try_join, try_join_all};
use futures::stream::{self, TryStreamExt};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_postgres::types::Type;
use tokio_postgres::{CopyOutStream, SimpleQueryMessage};
use tokio_util::sync::CancellationToken;

use super::catalog::state::LOCKED_RELATIONS;
use super::connection::{BEGIN, Session, get_column, get_first_row, iterate_text_rows, quote_literal};
use super::errors::convert_error;
use super::reader::Postgres;
use super::row::{CopyPage, SourceRow, read_next_page};
use crate::error::{Error, Result};
use crate::scan_sink::{ScanPage, ScanSink, ScanStream, ScannedBody};
use crate::util::thread_pool::get_core_count;

const BEGIN_SNAPSHOT: &str = "begin isolation level repeatable read read only";
/// The transaction is idle between chunks, and while the consumer is slow.
const CHUNK_SETTINGS: &str =
    "set local idle_in_transaction_session_timeout = 0; set local enable_tidscan = on";
const DESCRIBE_TRANSACTION: &str = "select virtualtransaction, txid_current_snapshot()::text from pg_locks where pid = pg_backend_pid() limit 1";
/// The table named `$1`, its partitions and its child tables. Unlike `pg_partition_tree`, `pg_inherits` is read
/// in the transaction's snapshot.
const STORED_TABLES: &str = "pg_class where relkind <> 'p' and oid in (\
    with recursive tree (relid) as (select $1::regclass::oid union select inhrelid from pg_inherits join tree on inhparent = relid) \
    select relid from tree union select relid::oid from pg_partition_tree($1::regclass))";
/// The scan uses one connection for each this many blocks of 8 KiB.
const BLOCKS_PER_CONNECTION: u64 = 128;
const MAX_CHUNK_BLOCKS: u64 = 4_096;
const CHUNK_DURATION: Duration = Duration::from_millis(500);
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(500);

/// One attempt at a scan. The snapshot is lost with a connection, so a failure invalidates all chunks.
pub struct Scan<'a> {
    source: &'a Postgres,
    sink: ScanSink<'a>,
    stream: ScanStream<'a>,
    /// The virtual transaction id of each connection.
    transaction_ids: Mutex<Vec<String>>,
}

/// Assigns a table's blocks to the connections.
struct Chunks<'a> {
    table: &'a str,
    /// The size of the table, or of its largest partition or child table.
    block_count: u64,
    next_block: AtomicU64,
    exhausted: CancellationToken,
}

impl<'a> Scan<'a> {
    /// Returns the OIDs of the relations that a view or a query read. `estimated_rows` is the row count that
    /// earlier attempts added to the progress total. If `blocks_refresh`, the scan is one statement that
    /// keeps its locks on materialized views.
    pub async fn run(
        source: &'a Postgres,
        sink: ScanSink<'a>,
        estimated_rows: &AtomicU64,
        blocks_refresh: bool,
    ) -> Result<Vec<u32>> {
        if blocks_refresh {
            tracing::warn!(
                "the scan restarted repeatedly, so it now blocks `refresh materialized view` until it ends"
            );
        }
        let scan = Self { source, sink, stream: sink.start_stream(), transaction_ids: Mutex::default() };
        let table =
            source.relation.table.as_deref().filter(|_| source.relation.has_block_ranges && !blocks_refresh);
        let read = async {
            match table {
                Some(table) => scan.read_table(table, estimated_rows).await.map(|()| Vec::new()),
                None => scan.read_statement().await,
            }
        };
        let locked_oids = tokio::select! {
            result = read => result?,
            () = scan.wait_until_blocking(blocks_refresh) => {
                let cause = "the scan was cancelled, because another session's DDL was waiting for its lock";
                return Err(Error::transient(cause).with_advice("If this persists, run again after the schema migration."));
            }
        };
        scan.stream.finish();
        Ok(locked_oids)
    }

    async fn read_statement(&self) -> Result<Vec<u32>> {
        let Postgres { scan_server, relation, .. } = self.source;
        let mut session = self.source.begin_read(scan_server, BEGIN).await?;
        // `COPY` takes its snapshot before its locks, so this statement takes the locks first.
        session.query_all([(&relation.build_evaluation_sql(0), &[])]).await?;
        self.register_transaction(&mut session).await?;
        let sql = relation.build_copy_sql(self.sink, None..None);
        let copy = scan_server.with_timeout(session.copy_out(&sql)).await?;
        let messages = self.consume(&session, copy, &format!("{LOCKED_RELATIONS}; commit")).await?;
        session.release();
        Ok(iterate_text_rows(&messages).filter_map(|row| row.try_get(0).ok()??.parse().ok()).collect())
    }

    async fn read_table(&self, table: &str, estimated_rows: &AtomicU64) -> Result<()> {
        let mut session = self.source.begin_read(&self.source.scan_server, BEGIN_SNAPSHOT).await?;
        let snapshot = self.register_transaction(&mut session).await?;
        let size_sql = format!(
            "select coalesce(max(pg_relation_size(oid)), 0) / current_setting('block_size')::int, \
             coalesce(sum(greatest(reltuples, 0)), 0)::int8 from {STORED_TABLES}"
        );
        let [_, size, ..] = session
            .query_all([
                ("savepoint measure", &[]),
                (&size_sql, &[(&table, Type::TEXT)]),
                ("rollback to measure", &[]),
                ("release measure", &[]),
            ])
            .await?;
        let get_number = |index| get_column(get_first_row(&size)?, index).map(i64::unsigned_abs);
        let (block_count, row_count) = (get_number(0)?, get_number(1)?);
        self.sink
            .add_to_total(row_count.saturating_sub(estimated_rows.fetch_max(row_count, Ordering::Relaxed)));

        let chunks = Chunks { table, block_count, next_block: 0.into(), exhausted: CancellationToken::new() };
        let connection_count =
            (block_count / BLOCKS_PER_CONNECTION).clamp(1, get_core_count().clamp(2, 4) as u64);
        if connection_count == 1 {
            return self.read_chunks(session, &chunks).await;
        }
        // Without a shared snapshot, a row that an update moves between chunks could be read twice or not at all.
        let [exported] = session.query_all([("select pg_export_snapshot()", &[])]).await?;
        let snapshot_name: &str = get_column(get_first_row(&exported)?, 0)?;
        let workers = (1..connection_count).map(|_| self.run_worker(snapshot_name, &snapshot, &chunks));
        try_join(self.read_chunks(session, &chunks), try_join_all(workers)).await.map(drop)
    }

    /// Reads chunks on an additional connection, unless that cannot import the snapshot. A pooler may have no
    /// free connection, and a load balancer may route it to another replica.
    async fn run_worker(&self, snapshot_name: &str, snapshot: &str, chunks: &Chunks<'_>) -> Result<()> {
        let import_snapshot = async {
            let mut session = self.source.scan_server.open_session().await?;
            let name = quote_literal(snapshot_name);
            session.begin_transaction(&format!("{BEGIN_SNAPSHOT}; set transaction snapshot {name}")).await?;
            // Another server may have a snapshot of the same name.
            let is_same = self.register_transaction(&mut session).await? == snapshot;
            is_same.then_some(session).ok_or_else(|| Error::failed("it connected to a different server"))
        };
        match chunks.exhausted.run_until_cancelled(import_snapshot).await {
            Some(Ok(session)) => return self.read_chunks(session, chunks).await,
            Some(Err(error)) => tracing::debug!("the scan continues without an extra connection: {error}"),
            None => {}
        }
        Ok(())
    }

    /// Returns the transaction's snapshot.
    async fn register_transaction(&self, session: &mut Session<'_>) -> Result<String> {
        let [rows] = session.query_all([(DESCRIBE_TRANSACTION, &[])]).await?;
        let row = get_first_row(&rows)?;
        self.transaction_ids.lock().push(get_column(row, 0)?);
        get_column(row, 1)
    }

    async fn read_chunks(&self, session: Session<'_>, chunks: &Chunks<'_>) -> Result<()> {
        let server = session.server;
        server.with_timeout(session.batch_execute(&format!("{CHUNK_SETTINGS}; savepoint chunk"))).await?;
        let max_length = MAX_CHUNK_BLOCKS.min(self.sink.get_max_page_size() as u64);
        let mut length = max_length.div_ceil(32);
        loop {
            let start = chunks.next_block.fetch_add(length, Ordering::Relaxed);
            if start > chunks.block_count {
                break;
            }
            let end = Some(start + length).filter(|end| *end <= chunks.block_count);
            let sql = self.source.relation.build_copy_sql(self.sink, (start > 0).then_some(start)..end);
            let started = Instant::now();
            let copy = server.with_timeout(session.copy_out(&sql)).await?;
            let setup_duration = started.elapsed();
            self.consume(&session, copy, "rollback to chunk").await?;
            // With thousands of partitions or a distant server, short chunks would be mostly setup.
            let target_duration = CHUNK_DURATION.max(setup_duration * 5);
            let factor = target_duration.div_duration_f64(started.elapsed()).min(4.0);
            length = ((length as f64 * factor) as u64).clamp(1, max_length);
        }
        chunks.exhausted.cancel();
        // `relfilenode` has the snapshot's value, and `pg_relation_filenode` returns the current one.
        let sql = format!("select from {STORED_TABLES} and relfilenode <> pg_relation_filenode(oid)");
        let [rewritten] = session.query_and_commit([(&sql, &[(&chunks.table, Type::TEXT)])]).await?;
        if !rewritten.is_empty() {
            // A truncation is permanent, so it must not be retried.
            self.source.verify_catalog(&[]).await?;
            return Err(Error::transient(format!(
                "the table {} was rewritten during the scan, so the scan's snapshot may have missed rows",
                chunks.table
            ))
            .with_advice(
                "If this persists, run again after the `vacuum full`, `cluster` or `alter table`.",
            ));
        }
        Ok(())
    }

    /// Sends the rows to the sink, and returns the results of the SQL `end`. `end` is sent immediately, so the
    /// server releases its locks after it has written the last row, even if the rows are consumed slowly.
    async fn consume(
        &self,
        session: &Session<'_>,
        copy: CopyOutStream,
        end: &str,
    ) -> Result<Vec<SimpleQueryMessage>> {
        let server = session.server;
        let pages = stream::try_unfold(Some(Box::pin(copy)), async |messages| {
            let Some(messages) = messages else { return Ok(None) };
            let page = server.with_timeout(read_next_page(messages, self.sink.get_max_page_size())).await?;
            page.map(Some)
                .ok_or_else(|| Error::failed("the task that reads PostgreSQL's rows ended unexpectedly"))
        });
        let process_page =
            |rows: CopyPage| self.stream.process_page(rows.0.len(), self.create_page_reader(rows));
        let mut consumed = pin!(pages.try_for_each_concurrent(get_core_count(), process_page));
        let mut ended = pin!(session.simple_query(end));
        // The response to `end` also confirms that the server completed the `COPY`.
        tokio::select! {
            biased;
            result = &mut ended => consumed.await.and(result.map_err(|error| convert_error(server.key, &server.config.address, &error))),
            result = &mut consumed => {
                result?;
                server.with_timeout(ended).await
            }
        }
    }

    fn create_page_reader(
        &self,
        rows: CopyPage,
    ) -> impl FnOnce(&mut ScanPage) -> Result<()> + Send + 'static {
        let (has_text_time, include_bodies) = (self.source.relation.has_text_time, self.sink.include_bodies);
        let invalid_ids = self.source.invalid_ids.clone();
        move |page| {
            rows.for_each_row(|columns| match SourceRow::read(has_text_time, columns)? {
                SourceRow { id: Ok(id), stamp, token, body } => {
                    page.add_source_document(id, stamp, token, ScannedBody::new(include_bodies, body))
                }
                SourceRow { id: Err(escaped_id), stamp, .. } => {
                    invalid_ids.lock().insert(escaped_id.clone());
                    page.add_source_document(&escaped_id, stamp, None, ScannedBody::Unreadable)
                }
            })
        }
    }

    /// Returns once one statement has waited for this scan's lock at two consecutive polls. The
    /// application's reads queue behind that statement.
    async fn wait_until_blocking(&self, blocks_refresh: bool) {
        let sql = "select min(waiting.virtualtransaction) from pg_locks waiting join pg_locks own using (database, relation) \
                   where not waiting.granted and waiting.mode = 'AccessExclusiveLock' \
                   and own.granted and own.virtualtransaction = any($1) \
                   and not ($2 and exists (select from pg_class where oid = relation and relkind = 'm'))";
        let find_waiter = async || -> Result<Option<String>> {
            let transaction_ids = self.transaction_ids.lock().clone();
            let session = self.source.scan_server.open_session().await?;
            let parameters = [(&transaction_ids as _, Type::TEXT_ARRAY), (&blocks_refresh as _, Type::BOOL)];
            let [rows] = session.query_and_commit([(sql, &parameters)]).await?;
            get_column(get_first_row(&rows)?, 0)
        };
        // The longer interval lets a chunk end and release its lock, which preserves the scan's progress.
        let interval = LOCK_POLL_INTERVAL * if self.source.relation.has_block_ranges { 2 } else { 1 };
        let mut previous_waiter = None;
        loop {
            sleep(interval).await;
            match find_waiter().await {
                Ok(waiter) if waiter.is_some() && waiter == previous_waiter => return,
                Ok(waiter) => previous_waiter = waiter,
                // The role's connection limit may leave no connection for this.
                Err(_) => sleep(interval * 10).await,
            }
        }
    }
}
