//! The binary against a cluster of three nodes with replicas. The tests run one at a time:
//!
//! `scripts/servers run postgresql opensearch-node-{1,2,3} -- cargo test --test cluster`

#[path = "../servers/index_safety/adapter.rs"]
mod adapter;
#[path = "../common/mod.rs"]
mod common;
mod heap;
#[allow(dead_code, reason = "the soak uses another part of it")]
mod nodes;
mod primaries;
mod rebuild;
mod settings;
#[allow(dead_code, unused_imports, reason = "these tests use a part of it")]
#[path = "../servers/support/mod.rs"]
mod support;
