//! The job's table or query, and the statements that read it.

use std::collections::HashSet;
use std::ops::Range;

use itertools::Itertools;
use tokio_postgres::types::Type;

use super::columns::{Column, Columns};
use super::config::PostgresConfig;
use super::connection::{Server, get_column, quote_identifier};
use super::formatting::{ServerInfo, build_row_json, build_settings};
use super::id_column::IdColumn;
use crate::error::{Error, Result};
use crate::model::partition::Partition;
use crate::scan_sink::ScanSink;

const INTEGER_TYPES: &[Type] = &[Type::INT2, Type::INT4, Type::INT8, Type::NUMERIC];
const TEXT_TYPES: &[Type] = &[Type::TEXT, Type::VARCHAR];
const TIME_TYPES: &[Type] = &[Type::TIMESTAMPTZ, Type::TIMESTAMP, Type::DATE];
/// How many rows of a view or a query are evaluated to find the relations that its functions read.
const SAMPLE_ROW_COUNT: u32 = 100;

pub struct Relation {
    /// A quoted name or a parenthesized query, with the alias `t`.
    from: String,
    /// The quoted name, unless it is a view or a query.
    pub table: Option<String>,
    /// Whether the scan can read ranges of blocks by `ctid`.
    pub has_block_ranges: bool,
    /// Whether rows are read with `tableoid` and `xmin` as their change token.
    pub has_tokens: bool,
    pub id: IdColumn,
    version: String,
    /// The SQL expression, including its cast.
    updated_at: String,
    /// Whether `updated_at` is read as text, and not as a binary timestamp.
    pub has_text_time: bool,
    body: String,
    pub time_columns: Vec<String>,
    /// The columns that the body omits because the role may not read them.
    pub hidden_columns: Vec<String>,
    /// The `set local` statements that its statements need.
    pub settings: String,
}

/// What the job's `table` or `query` resolves to.
pub struct Target {
    /// The `from` item, without an alias.
    from: String,
    pub table: Option<String>,
    has_block_ranges: bool,
    has_tokens: bool,
    pub columns: Columns,
}

impl Relation {
    pub fn new(target: &Target, info: &ServerInfo, config: &PostgresConfig) -> Result<Self> {
        let (columns, is_table) = (&target.columns, target.table.is_some());
        let id = IdColumn::new(columns, &config.id, info.version)?;
        let find_column = |key, name: &str, expected, types: &[&[Type]]| {
            columns
                .find(key, name, expected, |column| column.has_type(&types.concat()).then(|| column.to_sql()))
        };
        let version = match &config.version {
            Some(name) => find_column("source.version", name, "an integer", &[INTEGER_TYPES])?,
            None => "null".to_owned(),
        };
        let classify_time = |column: &Column| {
            let time_type = match column.has_type(TIME_TYPES) {
                // A local time counts as UTC, which is the session's time zone only for a table.
                true if is_table || column.has_type(&[Type::TIMESTAMPTZ]) => "timestamptz",
                true => "timestamp",
                false if column.has_type(INTEGER_TYPES) || column.has_type(TEXT_TYPES) => "text",
                false => return None,
            };
            Some((column.to_sql(), time_type))
        };
        let (updated_at, time_type) = match &config.updated_at {
            Some(name) => {
                columns.find("source.updated_at", name, "a time, or epoch milliseconds", classify_time)?
            }
            None => ("null".to_owned(), "timestamptz"),
        };
        let (body, body_columns, hidden_columns) = match &config.document {
            Some(name) => {
                let types = [&[Type::JSON, Type::JSONB], TEXT_TYPES];
                (find_column("source.document", name, "json, jsonb or text", &types)?, &[][..], Vec::new())
            }
            None => {
                let body = build_row_json(info, &columns.readable, is_table);
                (body, &columns.readable[..], columns.hidden_names.clone())
            }
        };
        let time_columns = body_columns.iter().filter(|column| column.has_element_type(TIME_TYPES));
        Ok(Self {
            from: format!("{} as t", target.from),
            table: target.table.clone(),
            has_block_ranges: target.has_block_ranges,
            has_tokens: target.has_tokens,
            id,
            version,
            updated_at: format!("{updated_at}::{time_type}"),
            has_text_time: time_type == "text",
            body,
            time_columns: time_columns.map(|column| column.name.clone()).collect(),
            hidden_columns,
            settings: build_settings(info, body_columns, is_table),
        })
    }

    /// Trims the ids of a `char(n)` key if more of `indexed_ids` match a trimmed key than a padded key.
    /// Returns `false` if both forms match equally often.
    pub async fn match_id_padding(&mut self, server: &Server, indexed_ids: &[&str]) -> Result<bool> {
        if !self.id.is_padded() {
            return Ok(true);
        }
        self.id.is_trimmed = false;
        let ids = self.filter_ids(indexed_ids);
        let rows = server.query(&self.build_existing_ids_sql(), &[(&ids, Type::TEXT_ARRAY)]).await?;
        let padded_ids = rows.iter().map(|row| get_column(row, 0)).collect::<Result<Vec<&str>>>()?;
        let ids = HashSet::<&str>::from_iter(ids);
        let padded_count = padded_ids.iter().filter(|id| ids.contains(**id)).count();
        let trimmed_count = padded_ids.iter().filter(|id| ids.contains(id.trim_end_matches(' '))).count();
        self.id.is_trimmed = trimmed_count > padded_count;
        Ok(trimmed_count != padded_count)
    }

    /// Selects up to `count` keys of a `char(n)` column that are shorter than `n`, with their padding.
    pub fn build_padded_ids_sql(&self, count: usize) -> String {
        let id = format!("concat(t.{})", self.id.quoted_name);
        format!(r#"select {id} from {} where {id} collate "C" like '% ' limit {count}"#, self.from)
    }

    /// Returns the ids that are valid for the id column's type.
    pub fn filter_ids<'a>(&self, ids: &[&'a str]) -> Vec<&'a str> {
        ids.iter().copied().filter(|id| self.id.is_valid_id(id)).collect()
    }

    pub fn build_count_sql(&self) -> String {
        format!("select count(*) from {}", self.from)
    }

    pub fn build_first_ids_sql(&self, count: usize) -> String {
        format!("select {} from {} limit {count}", self.id.to_text_sql(), self.from)
    }

    pub fn build_first_row_sql(&self) -> String {
        format!("select from {} limit 1", self.from)
    }

    /// Evaluates all expressions of a read for up to `row_count` rows, and returns only their count.
    pub fn build_evaluation_sql(&self, row_count: u32) -> String {
        let select = self.build_select_sql(true, false);
        format!("select count(evaluated.*) from ({select} limit {row_count}) evaluated")
    }

    pub fn build_sample_evaluation_sql(&self) -> String {
        self.build_evaluation_sql(if self.table.is_some() { 0 } else { SAMPLE_ROW_COUNT })
    }

    /// An unbounded end of `blocks` includes the blocks that were added after the table was measured.
    pub fn build_copy_sql(&self, sink: ScanSink<'_>, blocks: Range<Option<u64>>) -> String {
        let bounds = [(">=", blocks.start), ("<", blocks.end)].into_iter();
        let bounds =
            bounds.filter_map(|(operator, block)| Some(format!(" and t.ctid {operator} '({},0)'", block?)));
        // Partitions of a run are scanned at different times, and a row can move to another block, so they
        // are selected by id. Each partition includes the rows with a null id, and fails as a full run does.
        let partition_filter = sink.partition.map(|Partition { index, count }| {
            let hash = format!(r#"hashtext(t.{}::text collate "C")"#, self.id.quoted_name);
            format!(" and (({hash} & 2147483647) % {count} = {index}) is not false")
        });
        format!(
            "copy ({} where true{}) to stdout (format binary)",
            self.build_select_sql(sink.include_bodies, sink.include_revisions && self.has_tokens),
            String::from_iter(bounds.chain(partition_filter))
        )
    }

    /// `$1` is the ids as `text[]`, as in `build_existing_ids_sql`. This SQL text is part of a ledger's
    /// identity, so any change to it invalidates stored ledgers.
    pub fn build_fetch_sql(&self) -> String {
        format!("{} where {}", self.build_select_sql(true, self.has_tokens), self.id.to_lookup_sql())
    }

    pub fn build_existing_ids_sql(&self) -> String {
        format!("select {} from {} where {}", self.id.to_text_sql(), self.from, self.id.to_lookup_sql())
    }

    /// Selects the columns that [`super::row::SourceRow`] reads.
    fn build_select_sql(&self, with_body: bool, with_token: bool) -> String {
        let Self { id, version, updated_at, from, .. } = self;
        let body = if with_body { &self.body } else { "null" };
        let token = if with_token { ", t.tableoid, t.xmin" } else { "" };
        format!("select {}, {version}::int8, {updated_at}, {body}::text{token} from {from}", id.to_text_sql())
    }
}

impl Target {
    pub async fn resolve(server: &Server, config: &PostgresConfig) -> Result<Self> {
        match (&config.table, &config.query) {
            (Some(name), None) => Self::find_table(server, name).await,
            (None, Some(query)) => {
                // The newline ends a trailing `--` comment before the closing parenthesis.
                let from =
                    format!("(\n{}\n)", query.trim_end_matches(|c: char| c == ';' || c.is_whitespace()));
                let columns = Columns::read(server, &from, Vec::new()).await?;
                Ok(Self { from, table: None, has_block_ranges: false, has_tokens: false, columns })
            }
            _ => Err(Error::job("source", "exactly one of `table` and `query` must be set").with_advice(
                "Set `table` to a name, or replace it with `query`, which is a complete `select` statement.",
            )),
        }
    }

    /// Tries `name` as one literal identifier, then as a literal `schema.name`, then with SQL's case folding.
    async fn find_table(server: &Server, name: &str) -> Result<Self> {
        let (quoted, qualified) =
            (quote_identifier(name), name.splitn(2, '.').map(quote_identifier).join("."));
        let names = [(&quoted as _, Type::TEXT), (&qualified as _, Type::TEXT), (&name as _, Type::TEXT)];
        let rows = server.query(include_str!("table.sql"), &names).await?;
        let row = rows.first().ok_or_else(|| {
            Error::job("source.table", format!("there is no table or view `{name}`"))
                .with_advice("Check the name, its schema and the database.")
        })?;
        let has_block_ranges: bool = get_column(row, "has_block_ranges")?;
        let quoted: String = get_column(row, "name")?;
        let readable: Vec<String> = get_column(row, "readable_columns")?;
        let hidden: Vec<String> = get_column(row, "hidden_columns")?;
        // With no readable column, the server's own error names the missing privilege.
        let from = match hidden.is_empty() || readable.is_empty() {
            true => quoted.clone(),
            false => format!("(select {} from {quoted})", readable.join(", ")),
        };
        Ok(Self {
            columns: Columns::read(server, &from, hidden).await?,
            from,
            table: get_column::<bool>(row, "is_table")?.then_some(quoted),
            has_block_ranges,
            has_tokens: has_block_ranges && !get_column::<bool>(row, "has_child_tables")?,
        })
    }
}
