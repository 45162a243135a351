//! The state that writers keep in the cluster between runs: the lease and the journal.

pub mod journal;
mod journal_state;
pub mod lease;
pub mod recovery;
