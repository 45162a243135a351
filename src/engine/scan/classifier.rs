//! Classifies each joined id as in sync or as needing a lookup.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::engine::stats::{Counts, Totals};
use crate::error::Result;
use crate::reconcile::compare::candidate::{
    DriftCandidate, LookupRequest, ScanVerdict, classify_scan_entries,
};
use crate::reconcile::compare::comparison::Comparison;
use crate::reconcile::compare::digest::Content;
use crate::reconcile::join::{JoinGroup, JoinVisitor};
use crate::reconcile::ledger::file::{LedgerWriter, PageBuffer};
use crate::reconcile::ledger::{LedgerRecord, RevisionPair};
use crate::reconcile::sample::RotatingSample;
use crate::util::spill::SpillQueue;

/// How many candidates are looked up to estimate the ratio that has a new stamp and unchanged content.
pub const TRIAL_SAMPLE_SIZE: usize = 200;

#[derive(Clone, Copy, Default, derive_more::AddAssign)]
pub struct JoinStats {
    pub totals: Totals,
    pub counts: Counts,
    pub stamps_agree: u64,
    /// Candidates that each side has exactly once.
    pub paired_candidates: u64,
}

#[derive(Default)]
pub struct JoinResult {
    pub stats: JoinStats,
    pub candidates: SpillQueue<DriftCandidate>,
    /// Ids that only the index scan saw.
    pub orphans: SpillQueue<DriftCandidate>,
    /// The first paired candidates. They arrive in hash order, so they are an unbiased sample.
    pub trial_sample: Vec<LookupRequest>,
    /// Ids whose current revisions the ledger has not verified.
    pub changed: SpillQueue<LookupRequest>,
    /// The previous run's open findings whose stamps agree.
    pub open_findings: SpillQueue<LookupRequest>,
    /// The final value of [`JoinClassifier::sample`].
    pub sample: Option<RotatingSample>,
}

/// What shows that an id is in sync.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum JoinEvidence {
    Stamps,
    Content,
    Ledger,
}

pub struct JoinClassifier {
    pub comparison: Arc<Comparison>,
    pub evidence: JoinEvidence,
    pub ignores_orphans: bool,
    /// The index stores update times without fractions of a second.
    pub has_whole_seconds: bool,
    /// Samples the ids that are in sync by evidence other than their content.
    pub sample: Option<RotatingSample>,
    pub ledger: Option<Arc<LedgerWriter>>,
    /// Filled by the join's worker threads.
    pub result: Mutex<JoinResult>,
}

impl JoinClassifier {
    pub fn create_visitor(&self) -> BucketClassifier<'_> {
        BucketClassifier { classifier: self, stats: JoinStats::default(), page_buffer: PageBuffer::default() }
    }
}

/// Classifies one hash bucket of the join.
pub struct BucketClassifier<'a> {
    classifier: &'a JoinClassifier,
    stats: JoinStats,
    page_buffer: PageBuffer,
}

impl JoinVisitor for BucketClassifier<'_> {
    fn visit(&mut self, group: &JoinGroup<'_>) -> Result<()> {
        let Self { classifier, stats: JoinStats { totals, counts, stamps_agree, .. }, .. } = self;
        totals.source += u64::from(group.sources.iter().any(|source| source.content != Content::Dropped));
        totals.index += group.copies.len() as u64;
        if let (JoinEvidence::Ledger, Some(pair)) = (classifier.evidence, group.get_revision_pair()) {
            return self.classify_by_ledger(group, pair);
        }
        let verdict = classify_scan_entries(
            &classifier.comparison,
            classifier.evidence == JoinEvidence::Stamps,
            classifier.has_whole_seconds,
            &group.sources,
            &group.copies,
        );
        match verdict {
            ScanVerdict::StampsAgree if group.is_open_finding => {
                let request = LookupRequest { is_open_finding: true, ..group.to_lookup_request() };
                classifier.result.lock().open_findings.push(&request)?;
            }
            ScanVerdict::StampsAgree => {
                *stamps_agree += 1;
                self.offer_to_sample(group, None)?;
            }
            ScanVerdict::ContentAgrees => counts.hashed += 1,
            ScanVerdict::OnlyStampsDiffer => {
                counts.hashed += 1;
                counts.unchanged += 1;
            }
            ScanVerdict::Newer => counts.newer += 1,
            ScanVerdict::Excluded => counts.excluded += 1,
            // The id occurs only in the ledger or in the previous report.
            ScanVerdict::Candidate if group.sources.is_empty() && group.copies.is_empty() => {}
            ScanVerdict::Candidate if group.sources.is_empty() && classifier.ignores_orphans => {
                counts.ignored_orphans += 1
            }
            ScanVerdict::Candidate => self.add_candidate(group)?,
        }
        let agrees = matches!(
            verdict,
            ScanVerdict::ContentAgrees | ScanVerdict::OnlyStampsDiffer | ScanVerdict::Excluded
        );
        self.record_in_ledger(group, agrees)
    }

    fn finish(self) -> Result<()> {
        self.classifier.result.lock().stats += self.stats;
        self.classifier.ledger.as_ref().map_or(Ok(()), |ledger| ledger.flush(self.page_buffer))
    }
}

impl BucketClassifier<'_> {
    fn add_candidate(&mut self, group: &JoinGroup<'_>) -> Result<()> {
        let candidate = group.to_candidate();
        self.stats.counts.hashed += u64::from(candidate.was_hashed());
        let mut result = self.classifier.result.lock();
        if candidate.source.is_none() {
            return result.orphans.push(&candidate);
        }
        if candidate.copy.is_some() {
            self.stats.paired_candidates += 1;
            if result.trial_sample.len() < TRIAL_SAMPLE_SIZE {
                result.trial_sample.push(candidate.request.clone());
            }
        }
        result.candidates.push(&candidate)
    }

    fn classify_by_ledger(&mut self, group: &JoinGroup<'_>, pair: RevisionPair) -> Result<()> {
        if !group.verified_revisions.contains(&(pair.token, pair.copy.map(|copy| copy.copy_revision))) {
            let request = LookupRequest { revision_pair: Some(pair), ..group.to_lookup_request() };
            return self.classifier.result.lock().changed.push(&request);
        }
        let JoinStats { totals, counts, .. } = &mut self.stats;
        match pair.copy {
            Some(copy) => {
                let stamps_agree =
                    self.classifier.comparison.shared_stamps.agree(group.sources[0].stamp, copy.stamp);
                counts.verified_by_ledger += 1;
                counts.unchanged += u64::from(stamps_agree == Some(false));
            }
            None => {
                totals.source -= 1;
                counts.excluded += 1;
            }
        }
        self.offer_to_sample(group, Some(pair))?;
        self.record_in_ledger(group, true)
    }

    fn offer_to_sample(&self, group: &JoinGroup<'_>, revision_pair: Option<RevisionPair>) -> Result<()> {
        let Some(sample) = &self.classifier.sample else { return Ok(()) };
        sample.add_id(group.hash, || LookupRequest { revision_pair, ..group.to_lookup_request() })
    }

    fn record_in_ledger(&mut self, group: &JoinGroup<'_>, agrees: bool) -> Result<()> {
        let Some(ledger) = &self.classifier.ledger else { return Ok(()) };
        let (id, verified_token) = (group.id, group.token.filter(|_| agrees));
        let mut add_record =
            |copy| ledger.add_record(&mut self.page_buffer, &LedgerRecord { id, copy, verified_token });
        if group.copies.is_empty() && verified_token.is_some() {
            return add_record(None);
        }
        group.copy_metadata.iter().try_for_each(|copy| add_record(Some(*copy)))
    }
}
