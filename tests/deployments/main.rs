//! PostgreSQL as it is deployed: replicas, a balancer, a pooler, a subscriber and a restore.
//!
//! These tests pause and restart their servers, so `scripts/test` starts a separate set for them.

#[path = "../common/mod.rs"]
mod common;
mod pooler;
#[path = "../servers/postgres_sources/support.rs"]
mod postgres_support;
mod replicas;
mod standalone;
#[allow(dead_code, unused_imports, reason = "these tests use only some of it")]
#[path = "../servers/support/mod.rs"]
mod support;
