//! Converts between the key column and document ids.

use tokio_postgres::types::Type;

use super::columns::{Column, Columns};
use super::connection::{quote_identifier, quote_literal};
use crate::error::Result;

/// The first release with `pg_input_is_valid`.
const INPUT_VALIDATION_VERSION: i32 = 160_000;

#[derive(Clone, Debug, PartialEq)]
enum IdType {
    Integer,
    Numeric,
    Uuid,
    /// Contains the type to cast the ids to, so that the comparison can use an index.
    Text(String),
    /// `char(n)`. Drivers return it with its padding, and a cast to `text` removes that.
    Padded,
    /// A type whose syntax only the server knows.
    Other {
        type_name: String,
        can_validate: bool,
    },
}

pub struct IdColumn {
    pub quoted_name: String,
    id_type: IdType,
    /// Whether the ids of a `char(n)` column lack its padding.
    pub is_trimmed: bool,
}

impl IdColumn {
    pub fn new(columns: &Columns, name: &str, server_version: i32) -> Result<Self> {
        let classify = |column: &Column| {
            let type_name = column.type_name.clone();
            let has_type = |types: &[Type]| column.has_type(types);
            Some(match type_name.as_str() {
                _ if has_type(&[Type::INT2, Type::INT4, Type::INT8]) => IdType::Integer,
                _ if has_type(&[Type::NUMERIC]) => IdType::Numeric,
                _ if has_type(&[Type::UUID]) => IdType::Uuid,
                _ if has_type(&[Type::BPCHAR]) => IdType::Padded,
                _ if has_type(&[Type::TEXT, Type::VARCHAR, Type::NAME]) => IdType::Text("text".to_owned()),
                "citext" if !column.is_array => IdType::Text(type_name),
                _ if column.has_user_scalar_type()
                    || has_type(&[Type::OID, Type::INET, Type::CIDR, Type::MACADDR]) =>
                {
                    IdType::Other { type_name, can_validate: server_version >= INPUT_VALIDATION_VERSION }
                }
                _ => return None,
            })
        };
        let expected = "text, an integer, a numeric, a uuid, an enum or an extension's scalar type";
        let id_type = columns.find("source.id", name, expected, classify)?;
        Ok(Self { quoted_name: quote_identifier(name), id_type, is_trimmed: false })
    }

    pub fn is_padded(&self) -> bool {
        self.id_type == IdType::Padded
    }

    /// The SQL expression for the id, formatted as a driver returns it.
    pub fn to_text_sql(&self) -> String {
        let column = format!("t.{}", self.quoted_name);
        match self.id_type {
            // `concat` uses the type's output function, which a cast to `text` may not.
            IdType::Padded | IdType::Other { .. } if !self.is_trimmed => {
                format!("case when {column} is not null then concat({column}) end")
            }
            _ => format!("{column}::text"),
        }
    }

    /// A condition that matches the ids in the `text[]` parameter `$1`.
    pub fn to_lookup_sql(&self) -> String {
        let column = format!("t.{}", self.quoted_name);
        let type_name = match &self.id_type {
            IdType::Integer => "int8",
            IdType::Numeric => "numeric",
            IdType::Uuid => "uuid",
            IdType::Padded => "bpchar",
            IdType::Text(type_name) => type_name,
            IdType::Other { type_name, can_validate: true } => {
                let is_valid = format!("pg_input_is_valid(id, {})", quote_literal(type_name));
                let ids = format!("select id::{type_name} from unnest($1) id where {is_valid}");
                return format!("{column}::{type_name} = any(array({ids}))");
            }
            IdType::Other { .. } => return format!("{} = any($1)", self.to_text_sql()),
        };
        format!("{column} = any($1::{type_name}[])")
    }

    /// Whether a row could have `id`. The index may contain other ids, and one would fail the cast of a whole batch.
    pub fn is_valid_id(&self, id: &str) -> bool {
        match self.id_type {
            IdType::Integer => id.parse::<i64>().is_ok_and(|number| number.to_string() == id),
            IdType::Numeric => {
                let is_digits =
                    |digits: &str| !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
                id == "NaN"
                    || id.len() <= 1_000 && id.strip_prefix('-').unwrap_or(id).splitn(2, '.').all(is_digits)
            }
            IdType::Uuid => {
                let is_valid = |(index, byte): (usize, u8)| match index {
                    8 | 13 | 18 | 23 => byte == b'-',
                    _ => matches!(byte, b'0'..=b'9' | b'a'..=b'f'),
                };
                id.len() == 36 && id.bytes().enumerate().all(is_valid)
            }
            IdType::Text(_) | IdType::Padded | IdType::Other { .. } => !id.contains('\0'),
        }
    }
}
