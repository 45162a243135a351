//! The session settings and the SQL that turn a row into JSON.
//!
//! A column's JSON must not depend on the database's settings. An expression in a view or a query, such
//! as `placed_at::date`, must use those settings, as it does for the application's driver.

use itertools::Itertools;
use tokio_postgres::types::Type;

use super::columns::Column;
use super::connection::{Server, get_column, get_first_row, quote_identifier, quote_literal};
use crate::error::Result;

pub struct ServerInfo {
    pub version: i32,
    pub is_replica: bool,
    pub database: String,
    time_zone: String,
    is_sql_ascii: bool,
    can_check_connection: bool,
}

impl ServerInfo {
    pub async fn read(server: &Server) -> Result<Self> {
        let sql = "select current_setting('server_version_num')::int, pg_is_in_recovery(), current_database()::text, \
                   current_setting('timezone'), current_setting('server_encoding') = 'SQL_ASCII', \
                   current_setting('client_connection_check_interval', true) is not null and version() like '%linux%'";
        let rows = server.query(sql, &[]).await?;
        let row = get_first_row(&rows)?;
        Ok(Self {
            version: get_column(row, 0)?,
            is_replica: get_column(row, 1)?,
            database: get_column(row, 2)?,
            time_zone: get_libpq_setting("PGTZ").map_or_else(|| get_column(row, 3), Ok)?,
            is_sql_ascii: get_column(row, 4)?,
            can_check_connection: get_column(row, 5)?,
        })
    }
}

fn get_libpq_setting(variable: &str) -> Option<String> {
    std::env::var(variable).ok().filter(|value| !value.is_empty() && !value.eq_ignore_ascii_case("default"))
}

/// `columns` are the columns that are converted to JSON. A table has no expressions that a setting could change.
pub fn build_settings(info: &ServerInfo, columns: &[Column], is_table: bool) -> String {
    let is_needed = |predicate: fn(&Column) -> bool| {
        is_table || columns.iter().any(|column| column.type_kind == "c" || predicate(column))
    };
    let date_style = get_libpq_setting("PGDATESTYLE");
    let settings = [
        ("timezone", if is_table { "UTC" } else { &info.time_zone }, true),
        ("extra_float_digits", "3", true),
        ("intervalstyle", "postgres", is_needed(|column| column.has_element_type(&[Type::INTERVAL]))),
        ("bytea_output", "hex", is_needed(|column| column.has_element_type(&[Type::BYTEA]))),
        ("datestyle", date_style.as_deref().unwrap_or_default(), date_style.is_some()),
        ("datestyle", "ISO", is_needed(|column| matches!(column.type_kind.as_str(), "r" | "m"))),
        // Otherwise one row that is not UTF-8 fails the whole statement.
        ("client_encoding", "SQL_ASCII", info.is_sql_ascii),
        // Ends a statement whose client was killed, or whose cancel request a load balancer misrouted.
        ("client_connection_check_interval", "1s", info.can_check_connection),
    ];
    let applied = settings.into_iter().filter(|(_, _, is_applied)| *is_applied);
    applied.map(|(name, value, _)| format!("set local {name} = {}; ", quote_literal(value))).collect()
}

/// The row as JSON, with each `timestamptz` column in UTC regardless of the session's time zone.
pub fn build_row_json(info: &ServerInfo, columns: &[Column], is_table: bool) -> String {
    let has_offset = |column: &Column| column.has_element_type(&[Type::TIMESTAMPTZ]);
    let is_utc = is_table || ["UTC", "Etc/UTC", "GMT"].contains(&info.time_zone.as_str());
    let has_unique_names = columns.iter().map(|column| &column.name).all_unique();
    if is_utc || !has_unique_names || !columns.iter().any(has_offset) {
        return "row_to_json(t.*)".to_owned();
    }
    let format_column = |column: &Column| {
        let value = column.to_sql();
        let json = match (has_offset(column), column.is_array) {
            (false, _) => value,
            (true, false) => format_in_utc(&value),
            (true, true) => format!(
                "case array_ndims({value}) when 1 then to_json(array(\
                 select {} from unnest({value}) with ordinality u (element, ordinal) order by u.ordinal\
                 )) else to_json({value}) end",
                format_in_utc("u.element")
            ),
        };
        format!("{json} as {}", quote_identifier(&column.name))
    };
    format!("(select row_to_json(r.*) from (select {}) r)", columns.iter().map(format_column).join(", "))
}

fn format_in_utc(value: &str) -> String {
    format!(
        "case when isfinite({value}) and {value} >= '0001-01-01 00:00+00' \
         then to_json((to_json({value} at time zone 'UTC') #>> '{{}}') || '+00:00') else to_json({value}) end"
    )
}
