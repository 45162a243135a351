//! Scans, searches and real-time reads, all from primary shards.

pub mod hits;
mod lookahead;
mod lookup;
mod multi_get;
pub mod point_in_time;
pub mod primaries;
mod read_mode;
mod reader;
pub mod refresh;
mod replicas;
mod routing;
mod scan;
mod scan_ids;
pub mod sizing;
