//! Applies the write preflight and the volume limits, before the first write and between writes.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::context::RunContext;
use super::preflight::{Coverage, Preflight, PreflightResult};
use super::stats::Totals;
use crate::error::Result;
use crate::model::refusal::{Guard, Refusal};
use crate::reconcile::compare::comparison::Versioning;
use crate::reconcile::compare::lookup_result::LookupResult;
use crate::reconcile::guard::{MIN_GUARDED_COUNT, WriteLimits};
use crate::reconcile::preflight::has_unexplained_routing;
use crate::reconcile::preflight::restriction::{Restriction, RestrictionScope};
use crate::reconcile::preflight::screen::ProposedWrite;
use crate::util::progress::Phase;

/// The most refusals that a run lists. Each refused finding still states its own cause.
pub const MAX_REFUSALS: usize = 20;

/// What the job and the operator allow a run to change, whichever way it writes.
#[derive(Clone)]
pub struct WritePolicy {
    pub limits: WriteLimits,
    /// The paths that are exempt from the write preflight.
    pub trusted_fields: Vec<String>,
}

/// When the write preflight runs. It always runs again after the source's schema changes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PreflightSchedule {
    BeforeFirstWrite,
    /// Also at this interval, for a run that outlives deployments of the indexer.
    Periodic(Duration),
    /// The caller has already run it, against the index that this one replaces.
    Prevalidated,
}

pub(crate) struct GuardOptions {
    pub schedule: PreflightSchedule,
    /// The versioning of the run's writes, which must be that of the live indexer.
    pub versioning: Versioning,
    /// The indexer skips unchanged documents, so a copy's version may be lower than the source's.
    pub is_gated: bool,
    /// The refusals that the same run has made on another index.
    pub earlier_refusals: Vec<Refusal>,
}

struct PreflightDecision {
    restrictions: Arc<[Restriction]>,
    schema_revision: u64,
    decided_at: Instant,
}

/// A number of ids to write or delete, and how many of them are deletes.
#[derive(Clone, Copy, Default, derive_more::AddAssign)]
pub(crate) struct WriteVolume {
    pub id_count: u64,
    pub delete_count: u64,
}

#[derive(Default)]
struct GuardState {
    refusals: Vec<Refusal>,
    blocking_refusal: Option<Refusal>,
    /// Set if the run has scanned all of both sides.
    scanned_totals: Option<Totals>,
    /// The number of documents on the larger side, once it is known.
    document_count: u64,
    planned: WriteVolume,
    /// The deletes that were sent or refused, and how many of them were planned as writes.
    delete_count: u64,
    unplanned_delete_count: u64,
}

pub(crate) struct Guards<'a> {
    context: &'a RunContext<'a>,
    policy: WritePolicy,
    options: GuardOptions,
    preflight: Preflight<'a>,
    decision: tokio::sync::Mutex<Option<PreflightDecision>>,
    state: Mutex<GuardState>,
}

impl<'a> Guards<'a> {
    pub fn new(context: &'a RunContext<'a>, mut policy: WritePolicy, options: GuardOptions) -> Self {
        policy.limits.max_deletes = scale_to_partition(context, policy.limits.max_deletes);
        let preflight = Preflight::new(&context.reader, context.settings.orphans);
        let state = GuardState { refusals: options.earlier_refusals.clone(), ..GuardState::default() };
        Self { context, policy, options, preflight, decision: Default::default(), state: state.into() }
    }

    /// Call this only with the totals of a scan of all ids, without a partition.
    pub fn set_scanned_totals(&self, totals: Option<Totals>) {
        self.state.lock().scanned_totals = totals;
    }

    pub fn list_refusals(&self) -> Vec<Refusal> {
        self.state.lock().refusals.clone()
    }

    /// The first refusal that applies to every write. After it, the run starts no more repairs.
    pub fn get_blocking_refusal(&self) -> Option<Refusal> {
        self.state.lock().blocking_refusal.clone()
    }

    /// Adds the lookup of a drifted id to the evidence for the preflight.
    pub fn add_evidence(&self, lookup: &LookupResult) {
        if self.needs_preflight() {
            self.preflight.add_drifted_lookup(lookup);
        }
    }

    fn needs_preflight(&self) -> bool {
        let is_prevalidated = self.options.schedule == PreflightSchedule::Prevalidated
            && self.context.reader.source.get_schema_revision() == 0;
        !self.policy.limits.trust_job && !is_prevalidated
    }

    /// Runs the write preflight. Returns whether it found a restriction that could refuse a write.
    pub async fn run_preflight(&self) -> Result<bool> {
        self.context.start_phase(Phase::Guards, 0);
        if self.context.reader.source.is_empty().await? {
            self.refuse_all(Some(Refusal::empty_source()));
            return Ok(false);
        }
        let mut decision = self.decision.lock().await;
        Ok(!self.update_decision(&mut decision, true).await?.is_empty())
    }

    /// Whether [`Self::check_volume`] would refuse `volume`.
    pub async fn exceeds_volume(&self, volume: WriteVolume) -> Result<bool> {
        Ok(self.find_volume_refusals(volume).await?.iter().any(Option::is_some))
    }

    /// Adds `volume` to the plan, and refuses all writes if the plan exceeds a limit. It checks both
    /// limits, so that the next run can override both at once.
    pub async fn check_volume(&self, volume: WriteVolume) -> Result<()> {
        if self.get_blocking_refusal().is_some_and(|refusal| refusal.guard == Guard::EmptySource) {
            return Ok(());
        }
        self.find_volume_refusals(volume).await?.into_iter().for_each(|refusal| self.refuse_all(refusal));
        self.state.lock().planned += volume;
        Ok(())
    }

    async fn find_volume_refusals(&self, mut volume: WriteVolume) -> Result<[Option<Refusal>; 2]> {
        let limits = self.policy.limits;
        let GuardState { planned, scanned_totals, .. } = *self.state.lock();
        volume += planned;
        let check_write_count =
            || limits.check_write_count(volume.id_count, self.state.lock().document_count);
        // Counting the source is slow, and can only raise the limit.
        if scanned_totals.is_none() && check_write_count().is_some() {
            self.raise_document_count(self.context.reader.source.count_documents().await?);
        }
        Ok([check_write_count(), limits.check_delete_count(volume.delete_count)])
    }

    fn raise_document_count(&self, count: u64) {
        let mut state = self.state.lock();
        state.document_count = state.document_count.max(scale_to_partition(self.context, count));
    }

    /// Previous restrictions remain, because a later sample may lack the evidence for them.
    async fn update_decision(
        &self,
        decision: &mut Option<PreflightDecision>,
        has_all_findings: bool,
    ) -> Result<Arc<[Restriction]>> {
        let schema_revision = self.context.reader.source.get_schema_revision();
        let mut restrictions = decision.as_ref().map_or(Vec::new(), |earlier| earlier.restrictions.to_vec());
        for restriction in Box::pin(self.list_restrictions(has_all_findings)).await? {
            if !restrictions.iter().any(|earlier| earlier.scope == restriction.scope) {
                restrictions.push(restriction);
            }
        }
        let (restrictions, decided_at) = (restrictions.into(), Instant::now());
        Ok(decision
            .insert(PreflightDecision { restrictions, schema_revision, decided_at })
            .restrictions
            .clone())
    }

    /// Whether the preflight must run again before `writes`.
    fn is_outdated(&self, decision: &PreflightDecision, writes: &[ProposedWrite<'_>]) -> bool {
        let reader = &self.context.reader;
        let restricts_moves =
            |restriction: &Restriction| matches!(restriction.scope, RestrictionScope::Moves { .. });
        let has_new_routing = || {
            !decision.restrictions.iter().any(restricts_moves)
                && writes.iter().any(|write| has_unexplained_routing(write.lookup, &reader.comparison))
        };
        decision.schema_revision != reader.source.get_schema_revision()
            || matches!(self.options.schedule, PreflightSchedule::Periodic(interval) if decision.decided_at.elapsed() > interval)
            || self.needs_preflight() && has_new_routing()
    }

    async fn list_restrictions(&self, has_all_findings: bool) -> Result<Vec<Restriction>> {
        let (reader, scanned_totals) = (&self.context.reader, self.state.lock().scanned_totals);
        let GuardOptions { schedule, versioning, is_gated, .. } = self.options;
        let totals = match scanned_totals {
            Some(Totals { source: 0, .. }) => {
                self.refuse_all(Some(Refusal::empty_source()));
                return Ok(Vec::new());
            }
            Some(totals) => totals,
            None => Totals { source: 0, index: reader.index.count_documents().await? },
        };
        self.raise_document_count(totals.source.max(totals.index));
        let is_replacement = schedule == PreflightSchedule::Prevalidated;
        if !self.needs_preflight() {
            if !is_replacement {
                self.preflight.learn_time_styles().await?;
            }
            return Ok(Vec::new());
        }
        let coverage = Coverage {
            index_count: scale_to_partition(self.context, totals.index),
            is_complete: scanned_totals.is_some() && has_all_findings && !is_replacement,
        };
        let PreflightResult { mut restrictions, sample_stats } =
            self.preflight.analyze_samples(coverage, |_, _| ()).await?;
        restrictions.retain(|restriction| !restriction.is_trusted(&self.policy.trusted_fields));
        self.refuse_all(sample_stats.check_versioning(
            versioning,
            is_gated,
            reader.index.topology(),
            totals.index,
        ));
        let is_blocking =
            |restriction: &&Restriction| matches!(restriction.scope, RestrictionScope::Everything);
        self.refuse_all(restrictions.iter().find(is_blocking).map(Restriction::to_refusal));
        Ok(restrictions)
    }

    /// Returns the preflight's refusal of each write, in the order of `writes`.
    pub async fn check_writes(&self, writes: &[ProposedWrite<'_>]) -> Result<Vec<Option<Refusal>>> {
        if writes.is_empty() {
            return Ok(Vec::new());
        }
        let restrictions = {
            let mut decision = self.decision.lock().await;
            match &*decision {
                Some(decision) if !self.is_outdated(decision, writes) => decision.restrictions.clone(),
                _ => {
                    tracing::info!("running the write preflight again");
                    self.preflight.clear_findings();
                    writes.iter().for_each(|write| self.add_evidence(write.lookup));
                    self.update_decision(&mut decision, false).await?
                }
            }
        };
        let matches = self.preflight.find_restrictions(&restrictions, writes).await?;
        let refusals = Vec::from_iter(matches.into_iter().map(|found| found.map(Restriction::to_refusal)));
        refusals.iter().flatten().for_each(|refusal| self.add_refusal(refusal));
        Ok(refusals)
    }

    /// Checks `count` deletes that are about to be sent. `unplanned_count` of them were planned as writes, before
    /// the source lost their rows. `is_rollback` says that this run wrote all of these documents.
    pub async fn check_deletes(
        &self,
        count: u64,
        unplanned_count: u64,
        is_rollback: bool,
    ) -> Result<Option<Refusal>> {
        let (total_count, unplanned_count) = {
            let mut state = self.state.lock();
            state.delete_count += count;
            state.unplanned_delete_count += unplanned_count;
            (state.delete_count, state.unplanned_delete_count)
        };
        // All rows of a very small source may really have been deleted while they were being written.
        if is_rollback && total_count <= MIN_GUARDED_COUNT {
            return Ok(None);
        }
        let refusal = if self.context.reader.source.is_empty().await? {
            Some(Refusal::empty_source())
        } else {
            let (limits, document_count) = (self.policy.limits, self.state.lock().document_count);
            (limits.check_delete_count(total_count))
                .or_else(|| limits.check_unplanned_deletes(unplanned_count, document_count))
        };
        self.refuse_all(refusal.clone());
        Ok(refusal)
    }

    /// Starts a new period for the delete limits of a long-running command.
    pub fn reset_delete_counts(&self) {
        let mut state = self.state.lock();
        (state.delete_count, state.unplanned_delete_count) = (0, 0);
    }

    fn refuse_all(&self, refusal: Option<Refusal>) {
        let Some(refusal) = refusal else { return };
        let GuardState { refusals, blocking_refusal, .. } = &mut *self.state.lock();
        blocking_refusal.get_or_insert_with(|| refusal.clone());
        match refusals.iter_mut().find(|earlier| earlier.guard == refusal.guard) {
            Some(earlier) => *earlier = refusal,
            None => refusals.push(refusal),
        }
    }

    /// Records a refusal that applies to only some writes.
    pub fn add_refusal(&self, refusal: &Refusal) {
        let refusals = &mut self.state.lock().refusals;
        if refusals.len() < MAX_REFUSALS && !refusals.contains(refusal) {
            refusals.push(refusal.clone());
        }
    }
}

/// The part of `count` that belongs to the run's partition.
fn scale_to_partition(context: &RunContext<'_>, count: u64) -> u64 {
    context.settings.partition.map_or(count, |partition| partition.split_limit(count))
}
