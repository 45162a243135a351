//! What a run needs in order to write to the index itself. The limits are in `guard::WritePolicy`.

use super::invalidation::outbox::{InvalidationTargets, Outbox};
use super::state::journal::Journal;
use super::state::lease::LeaseHolder;
use crate::index::{IndexWriter, StateStore};
use crate::reconcile::compare::comparison::Versioning;

pub struct WriteContext<'a> {
    pub writer: &'a dyn IndexWriter,
    pub state: &'a dyn StateStore,
    /// The key of the job's lease and journal in `state`.
    pub state_key: String,
    pub holder: LeaseHolder,
    pub versioning: Versioning,
    pub invalidation_targets: InvalidationTargets,
    /// Seeds the retry jitter and the tokens of claims and events. It must be unique to the run.
    pub seed: u64,
}

/// The journal and the outbox of a run that holds a lease.
#[derive(Clone, Copy)]
pub(crate) struct LeaseSession<'a> {
    pub journal: &'a Journal<'a>,
    pub outbox: &'a Outbox,
}
