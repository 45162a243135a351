//! The names and types of the source's columns.
//!
//! The driver's own type lookup is not used, because it keeps prepared statements on the connection.

use itertools::Itertools;
use tokio_postgres::SimpleQueryMessage;
use tokio_postgres::types::Type;

use super::connection::{BEGIN, Server, get_column, quote_identifier};
use crate::config::suggestion::suggest_name;
use crate::error::{Error, Result};
use crate::net::retry::retry_transient;

/// Lower OIDs belong to built-in objects.
const FIRST_USER_OID: u32 = 16_384;

pub struct Column {
    pub name: String,
    /// The OID of the base type behind any domains, or of the element type of an array.
    type_oid: u32,
    pub type_name: String,
    /// `pg_type.typtype`.
    pub type_kind: String,
    pub is_array: bool,
}

impl Column {
    /// The column reference, for a statement in which the source has the alias `t`.
    pub fn to_sql(&self) -> String {
        format!("t.{}", quote_identifier(&self.name))
    }

    /// Whether it, or each of its elements, has one of `types`.
    pub fn has_element_type(&self, types: &[Type]) -> bool {
        types.iter().any(|candidate| candidate.oid() == self.type_oid)
    }

    pub fn has_type(&self, types: &[Type]) -> bool {
        !self.is_array && self.has_element_type(types)
    }

    /// An enum, or a scalar type of an extension.
    pub fn has_user_scalar_type(&self) -> bool {
        !self.is_array && self.type_oid >= FIRST_USER_OID && matches!(self.type_kind.as_str(), "b" | "e")
    }
}

pub struct Columns {
    pub readable: Vec<Column>,
    /// The columns on which the role lacks `select`.
    pub hidden_names: Vec<String>,
}

impl Columns {
    /// `from` is a table or a subquery, without an alias.
    pub async fn read(server: &Server, from: &str, hidden_names: Vec<String>) -> Result<Self> {
        let no_rows = format!("select * from {from} as t limit 0");
        let names = read_names(server, &no_rows).await?;
        let aliases = Vec::from_iter((0..names.len()).map(|index| format!("c{index}")));
        let type_oids = aliases.iter().map(|alias| format!("pg_typeof(t.{alias})::oid")).join(", ");
        let sql = format!(
            "with recursive types (ordinal, oid, is_array) as (
                 select u.ordinal, u.oid, false
                 from (select) one left join ({no_rows}) t ({}) on true, unnest(array[{type_oids}]) with ordinality u (oid, ordinal)
                 union all
                 select ordinal, case typtype when 'd' then typbasetype else typelem end, is_array or typtype <> 'd'
                 from types join pg_type using (oid) where typtype = 'd' or typcategory = 'A' and typelem <> 0
             )
             select oid, format_type(oid, null), typtype::text, is_array from types join pg_type using (oid)
             where not (typtype = 'd' or typcategory = 'A' and typelem <> 0) order by ordinal",
            aliases.join(", ")
        );
        let rows = if names.is_empty() { Vec::new() } else { server.query(&sql, &[]).await? };
        let readable = names.into_iter().zip(&rows).map(|(name, row)| {
            Ok(Column {
                name,
                type_oid: get_column(row, 0)?,
                type_name: get_column(row, 1)?,
                type_kind: get_column(row, 2)?,
                is_array: get_column(row, 3)?,
            })
        });
        Ok(Self { readable: readable.collect::<Result<_>>()?, hidden_names })
    }

    /// Finds the column `name`, which the job sets under `key`, and returns the result of `classify`, which is
    /// `None` if the column's type is not `expected`.
    pub fn find<'a, T>(
        &'a self,
        key: &str,
        name: &str,
        expected: &str,
        classify: impl Fn(&'a Column) -> Option<T>,
    ) -> Result<T> {
        let (cause, advice) = match self.readable.iter().find(|column| column.name == name) {
            Some(column @ Column { type_name, is_array, .. }) => {
                if let Some(class) = classify(column) {
                    return Ok(class);
                }
                let suffix = if *is_array { "[]" } else { "" };
                let cause =
                    format!("the column `{name}` has the type {type_name}{suffix}, but must be {expected}");
                (cause, "Cast it in a `query`.".to_owned())
            }
            None if self.hidden_names.iter().any(|hidden| hidden == name) => (
                format!("the role may not read the column `{name}`"),
                "Grant it `select` on that column.".to_owned(),
            ),
            None => {
                let advice = suggest_name(name, self.readable.iter().map(|column| column.name.as_str()));
                (format!("there is no column `{name}`"), advice)
            }
        };
        Err(Error::job(key, cause).with_advice(advice))
    }
}

async fn read_names(server: &Server, select: &str) -> Result<Vec<String>> {
    let sql = format!("{BEGIN}; {select}; commit");
    let messages = retry_transient(|| async {
        let mut session = server.open_session().await?;
        // The extended protocol rejects a job's query that contains a second statement. The simple protocol would run it.
        session.query_all([(&format!("select from ({select}) t"), &[]), ("commit", &[])]).await?;
        let messages = server.with_timeout(session.simple_query(&sql)).await?;
        session.release();
        Ok(messages)
    });
    let get_names = |message| match message {
        SimpleQueryMessage::RowDescription(columns) => {
            Some(columns.iter().map(|column| column.name().to_owned()).collect())
        }
        _ => None,
    };
    Ok(messages.await?.into_iter().find_map(get_names).unwrap_or_default())
}
