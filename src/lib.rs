//! Proves that a search index agrees with its source of truth, and repairs what does not.
//!
//! [`cli`] parses the arguments and calls [`commands`], which load a [`job`] and run the stages of [`engine`].
//! The stages apply the rules of [`reconcile`] through the traits of [`source`] and [`index`], and their
//! results become a [`report`]. `docs/architecture.md` gives the layers.

pub mod cli;
pub mod commands;
pub mod config;
pub mod document;
pub mod engine;
pub mod error;
pub mod index;
pub mod job;
pub mod kv;
pub mod model;
pub mod net;
pub mod reconcile;
pub mod report;
pub mod scan_sink;
pub mod source;
pub mod storage;
pub mod util;
