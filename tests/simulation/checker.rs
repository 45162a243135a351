//! Checks every write and every verdict against the whole history. It shares no logic with trueup.

use std::collections::{BTreeMap, BTreeSet};

use tokio::time::Instant;
use trueup::model::records::WriteCondition;

use crate::model::{IndexModel, Key, Slot, create_key};
use crate::state::{IndexRequest, Mode, Parameters, Row};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Author {
    Application,
    /// `history_index` identifies the source state that it writes.
    Indexer {
        history_index: usize,
    },
    Corruption,
    /// `is_after_journal_expiry` if the write is applied after the journal has correctly dropped its id.
    Run {
        number: usize,
        is_answered: bool,
        is_after_journal_expiry: bool,
    },
}

/// Who last wrote a slot, and which source state it holds.
#[derive(Clone, Copy, Debug)]
struct Origin {
    author: Author,
    history_index: usize,
    /// A run wrote it after the source had deleted the document or changed its routing.
    is_raced: bool,
    routing_hash: u64,
}

#[derive(Default)]
struct IdState {
    /// The two sides may differ for a reason other than the indexer's normal lag.
    is_tainted: bool,
    converged_at: Option<Instant>,
    /// The versions at which the index has held the document.
    live_versions: BTreeSet<u64>,
    writes: Vec<(Instant, Author)>,
}

pub struct Checker {
    parameters: Parameters,
    origins: BTreeMap<Key, Origin>,
    id_states: BTreeMap<String, IdState>,
    allows_rejections: bool,
    pub violations: Vec<String>,
    /// The events so far, for the failure message.
    pub trace: Vec<(Instant, Event)>,
    pub counters: Counters,
}

#[derive(Debug)]
#[expect(dead_code, reason = "only printed")]
pub enum Event {
    Source(String, Row),
    Index(Author, IndexRequest, bool),
    Note(String),
}

/// How often each edge case occurred, so that a simulation that does not reach them fails.
#[derive(Clone, Copy, Debug, Default, derive_more::AddAssign)]
pub struct Counters {
    pub writes: u64,
    pub deletes: u64,
    pub conflicts: u64,
    pub raced_writes: u64,
    pub unanswered_writes: u64,
    pub crashes: u64,
    pub stalls: u64,
    pub lost_leases: u64,
    pub findings: u64,
    /// Ids whose drift lasted for a whole run while their rows kept changing.
    pub changing_row_drift: u64,
}

fn hash_routing(routing: Option<&String>) -> u64 {
    routing.map_or(0, |routing| routing.bytes().map(u64::from).sum())
}

impl Checker {
    pub fn new(parameters: Parameters) -> Self {
        let (origins, watches, violations, trace, counters) = Default::default();
        Self {
            parameters,
            origins,
            id_states: watches,
            allows_rejections: false,
            violations,
            trace,
            counters,
        }
    }

    pub fn require(&mut self, holds: bool, violation: impl FnOnce() -> String) {
        if !holds {
            let violation = violation();
            self.record_note(format!("VIOLATION: {violation}"));
            self.violations.push(violation);
        }
    }

    pub fn record_note(&mut self, note: String) {
        self.trace.push((Instant::now(), Event::Note(note)));
    }

    pub fn taint(&mut self, id: &str) {
        self.get_id_state(id).is_tainted = true;
    }

    /// Records that the two sides agree, and that the indexer has no pending event for the id.
    pub fn mark_converged(&mut self, id: &str) {
        let state = self.get_id_state(id);
        if std::mem::take(&mut state.is_tainted) {
            state.converged_at = Some(Instant::now());
        }
    }

    /// A version that restarts at 1 is rejected for `gc_deletes`, whoever deleted the document.
    pub fn allow_rejections(&mut self) {
        self.allows_rejections = true;
    }

    pub fn record_source_write(&mut self, id: &str, row: &Row) {
        self.trace.push((Instant::now(), Event::Source(id.to_owned(), row.clone())));
        self.get_id_state(id).writes.push((Instant::now(), Author::Application));
        if let (Some(_), Some(origin)) =
            (&row.body, self.origins.get_mut(&create_key(id, row.routing.as_deref())))
        {
            origin.is_raced &= origin.routing_hash != hash_routing(row.routing.as_ref());
        }
    }

    /// `before` is the slot before the write, and `index` is the index after it.
    pub fn check_index_write(
        &mut self,
        author: Author,
        change: &IndexRequest,
        is_applied: bool,
        before: Option<&Slot>,
        rows: &[Row],
        index: &IndexModel,
    ) {
        let (id, key) = (&change.id, create_key(&change.id, change.routing.as_deref()));
        self.trace.push((Instant::now(), Event::Index(author, change.clone(), is_applied)));
        let replaced = before.and_then(|slot| Some((slot, *self.origins.get(&key)?)));
        if !is_applied {
            return self.check_rejected_write(author, change, replaced, rows);
        }
        let at = match (author, &change.body) {
            (Author::Indexer { history_index: at }, _) => at,
            (Author::Run { .. }, Some(_)) => self.check_run_put(change, replaced, rows),
            (Author::Run { .. }, None) => self.check_run_delete(change, replaced, rows, index),
            _ => 0,
        };
        let now = &rows[rows.len() - 1];
        let is_raced = matches!(author, Author::Run { .. })
            && change.body.is_some()
            && (now.body.is_none() || now.routing != change.routing);
        self.counters.raced_writes += u64::from(is_raced);
        self.origins.insert(
            key,
            Origin {
                author,
                history_index: at,
                is_raced,
                routing_hash: hash_routing(change.routing.as_ref()),
            },
        );
        let state = self.get_id_state(id);
        state.live_versions.extend(index.iterate_copies(id).map(|slot| slot.version));
        state.writes.push((Instant::now(), author));
        state.is_tainted |= !matches!(author, Author::Indexer { .. });
    }

    fn check_rejected_write(
        &mut self,
        author: Author,
        change: &IndexRequest,
        by: Option<(&Slot, Origin)>,
        rows: &[Row],
    ) {
        self.counters.conflicts += u64::from(matches!(author, Author::Run { .. }));
        if let (
            Author::Indexer { history_index: at },
            Some((slot, Origin { author: Author::Run { .. }, .. })),
        ) = (author, by)
        {
            let is_obsolete = at + 1 < rows.len() || slot.body == change.body;
            self.require(is_obsolete || self.allows_rejections, || {
                format!("an indexer's write of {} was blocked", change.id)
            });
        }
    }

    fn check_run_put(
        &mut self,
        change: &IndexRequest,
        replaced: Option<(&Slot, Origin)>,
        rows: &[Row],
    ) -> usize {
        self.counters.writes += 1;
        let version = match change.condition {
            Some(WriteCondition::External(version) | WriteCondition::ExternalGte(version)) => Some(version),
            _ => None,
        };
        let has_content = |row: &Row| row.body == change.body && row.routing == change.routing;
        let exact = rows.iter().rposition(|row| has_content(row) && Some(row.version) == version);
        let at = exact.or_else(|| rows.iter().rposition(has_content));
        self.require(at.is_some(), || format!("a run wrote what the source never held for {}", change.id));
        // A create overwrites a tombstone, and so does a repair of a copy with the tombstone's
        // version. The verify stage undoes these races.
        let was_live = |version: &u64| self.id_states[&change.id].live_versions.contains(version);
        let counts = |slot: &Slot| {
            slot.body.is_some() || self.parameters.mode == Mode::External && !was_live(&slot.version)
        };
        let is_older = replaced.is_some_and(|(slot, origin)| counts(slot) && at < Some(origin.history_index));
        self.require(!is_older, || format!("newer data of {} was overwritten", change.id));
        at.unwrap_or(0)
    }

    fn check_run_delete(
        &mut self,
        change: &IndexRequest,
        removed: Option<(&Slot, Origin)>,
        rows: &[Row],
        index: &IndexModel,
    ) -> usize {
        self.counters.deletes += 1;
        let (id, Some((slot, origin))) = (&change.id, removed) else { return 0 };
        if slot.body.is_some() {
            let since = &rows[origin.history_index..];
            let is_live = since.iter().all(|row| row.body.is_some());
            let has_kept_routing = is_live && since.iter().all(|row| row.routing == slot.routing);
            // A document whose routing changes can briefly lose its last copy. The verify stage restores it.
            let is_moving =
                self.id_states[id].writes.last().is_some_and(|(at, _)| at.elapsed().as_secs() < 30);
            let was_last = is_live && index.iterate_copies(id).next().is_none() && !is_moving;
            self.require(!has_kept_routing && !was_last, || format!("the live document {id} was deleted"));
            self.require(self.parameters.deletes_orphans || rows.len() > 1, || {
                format!("the orphan {id} was deleted although the job does not delete orphans")
            });
        }
        origin.history_index
    }

    /// Checks a finding of a run that started at `since`.
    pub fn check_finding(&mut self, id: &str, since: Instant) {
        self.counters.findings += 1;
        let state = self.get_id_state(id);
        let is_real = state.is_tainted || state.converged_at >= Some(since);
        self.require(is_real, || format!("a false finding for {id}"));
    }

    /// The number of source changes to the id since `since`, or `None` if the index was also written.
    pub fn count_changes_if_copy_is_unchanged(&self, id: &str, since: Instant) -> Option<usize> {
        let mut touches =
            self.id_states.get(id).into_iter().flat_map(|state| &state.writes).filter(|(at, _)| *at >= since);
        touches.try_fold(0, |count, (_, author)| (*author == Author::Application).then_some(count + 1))
    }

    /// The ids whose copy a run's write recreated or misrouted, and that have not been corrected.
    pub fn list_raced_ids(&self, by: impl Fn(Author) -> bool) -> Vec<String> {
        let raced = self.origins.iter().filter(|(_, origin)| origin.is_raced && by(origin.author));
        raced.map(|((_, id), _)| id.clone()).collect()
    }

    fn get_id_state(&mut self, id: &str) -> &mut IdState {
        self.id_states.entry(id.to_owned()).or_default()
    }
}
