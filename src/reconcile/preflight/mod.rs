//! The write preflight: collects evidence from real documents, and derives restrictions on writes from it.
//!
//! A repair must write what the indexer would write. The restrictions are derived before the first write, and
//! [`screen`] then tests every write against them.

pub mod conditional;
mod context;
mod derived;
mod evidence;
pub mod excluded;
mod fields;
mod foreign;
mod placement;
pub mod predicate;
pub mod restriction;
pub mod screen;
mod signature;
mod stamps;
mod times;

pub use context::{EvidenceOrigin, NewestCopy, PreflightContext};
pub use evidence::PreflightEvidence;
pub use placement::has_unexplained_routing;
pub use stamps::is_later_than_source;
