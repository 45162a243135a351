//! Aggregates any number of findings in bounded memory, for the HTML page and the likely causes.

mod counter;
mod kind_counts;
mod rows;
mod timeline;

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::model::finding::{Finding, Outcome};
use crate::util::text::truncate_chars;
use counter::FrequencyCounter;
pub use kind_counts::KindCounts;
use rows::TableRows;
pub use timeline::{Timeline, Window, get_next_step_millis};

#[derive(Default)]
pub struct FindingAggregate {
    pub fields: FrequencyCounter,
    pub routings: FrequencyCounter,
    /// By index name, which is empty for a document that has no copy, and then by shard.
    locations: BTreeMap<String, BTreeMap<Option<u32>, KindCounts>>,
    /// Why writes failed or were refused, by outcome. For `found`, these are the live indexer's rejected writes.
    pub rejections: BTreeMap<Outcome, FrequencyCounter>,
    pub timeline: Timeline,
    pub rows: TableRows,
}

impl FindingAggregate {
    pub fn add(&mut self, finding: &Finding) {
        let one = KindCounts::new(finding.kind, 1);
        finding.fields.iter().for_each(|field| self.fields.add(field, one));
        finding.routing.iter().for_each(|routing| self.routings.add(routing, one));
        let index = finding.index.as_deref().unwrap_or_default();
        let shards = match self.locations.get_mut(index) {
            Some(shards) => shards,
            None => self.locations.entry(index.to_owned()).or_default(),
        };
        *shards.entry(finding.shard).or_default() += one;
        let is_rejection = match finding.outcome {
            Outcome::Failed | Outcome::Refused => true,
            Outcome::Found => finding.has_rejection_log_detail(),
            Outcome::Repaired => false,
        };
        if let Some(detail) = finding.detail.as_ref().filter(|_| is_rejection) {
            self.rejections.entry(finding.outcome).or_default().add(&normalize_detail(detail), one);
        }
        finding.changed_at.iter().for_each(|&time| self.timeline.add(time, one));
        self.rows.add(finding);
    }

    /// Returns the counts of each index and shard, highest first. If the alias has only one index, missing
    /// documents are attributed to it.
    pub fn rank_locations<'a>(&'a self, indices: &'a [String]) -> Vec<((&'a str, Option<u32>), KindCounts)> {
        let mut ranked = BTreeMap::<_, KindCounts>::new();
        for (index, shards) in &self.locations {
            let index = match indices {
                [only] if index.is_empty() => only,
                _ => index,
            };
            for (&shard, &counts) in shards {
                *ranked.entry((index.as_str(), shard)).or_default() += counts;
            }
        }
        let mut ranked = Vec::from_iter(ranked);
        ranked.sort_by_key(|(_, counts)| std::cmp::Reverse(counts.total()));
        ranked
    }
}

/// Removes the position and the id from a server error, so that equal rejections are counted together. An example
/// is `[1:15] failed to parse field [price] of type [long] in document with id 'p1'`.
fn normalize_detail(detail: &str) -> String {
    let detail = detail.split(" in document with id '").next().unwrap_or(detail);
    let is_position = |word: &&str| {
        let inside = word.strip_prefix('[').and_then(|word| word.strip_suffix(']'));
        inside.is_some_and(|inside| {
            inside.contains(':') && inside.bytes().all(|c| c.is_ascii_digit() || c == b':')
        })
    };
    truncate_chars(&detail.split(' ').filter(|word| !is_position(word)).join(" "), counter::MAX_KEY_CHARS)
        .into_owned()
}
