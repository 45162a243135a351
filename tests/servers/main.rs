//! The binary against real servers. `scripts/test` starts them and names them in the environment.

mod aliases;
mod cases;
mod check;
#[path = "../common/mod.rs"]
mod common;
mod connector;
mod couchbase;
mod couchbase_access;
mod couchbase_faults;
mod depths;
mod explain;
mod exports;
mod failures;
mod groups;
mod guards;
mod hazards;
mod init;
mod invalidation;
mod journal;
mod ledger;
mod model;
mod network;
mod partitions;
mod postgres;
mod rebuild;
mod reports;
mod second_look;
mod signing;
mod sources;
mod spill;
mod storage;
mod support;
mod sync;
