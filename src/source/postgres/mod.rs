//! A PostgreSQL table, view or query as a source.

mod cancel;
mod catalog;
mod check;
mod columns;
pub mod config;
mod connection;
mod errors;
mod formatting;
mod id_column;
mod infer;
pub mod kind;
mod libpq;
mod open;
mod reader;
mod relation;
mod replication;
mod row;
mod scan;
mod source;

pub use reader::Postgres;
