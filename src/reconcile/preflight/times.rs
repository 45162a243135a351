//! Infers how the copies format their times, and detects times in a zone that the job does not configure.

use std::collections::BTreeMap;

use super::context::DocumentPair;
use super::restriction::{Restriction, RestrictionScope};
use crate::document::json::Node;
use crate::document::times::{TimeStyles, list_times};
use crate::reconcile::compare::comparison::Comparison;
use crate::util::time::format::TimeFormat;
use crate::util::time::style::{TimeExample, TimeStyle};

/// Enough to include a fraction that ends in zeros, which distinguishes several styles.
const MAX_EXAMPLES: usize = 200;

#[derive(Clone, Default)]
pub struct TimeEvidence(BTreeMap<String, TimeField>);

#[derive(Clone, Default)]
struct TimeField {
    format: TimeFormat,
    examples: Vec<TimeExample>,
    /// Of the copies with no offset: those whose time equals the source's, and those that differ by a zone's
    /// offset.
    equal_count: u64,
    shifted_count: u64,
}

impl TimeEvidence {
    pub fn add(&mut self, pair: &DocumentPair<'_>, comparison: &Comparison) {
        let mut stored = BTreeMap::new();
        for time in list_times(pair.stored, &comparison.paths) {
            stored.entry(time.path).or_insert(time.value);
        }
        for time in list_times(pair.written, &comparison.paths) {
            let Some(copy) = stored.remove(&time.path) else { continue };
            let field = self
                .0
                .entry(time.path)
                .or_insert_with(|| TimeField { format: time.format.clone(), ..TimeField::default() });
            let parse = |value: Node<'_>| time.format.parse(&value.to_scalar()?);
            if let Some((source, copy)) = parse(time.value).zip(parse(copy)).filter(|(_, copy)| copy.is_local)
            {
                field.equal_count += u64::from(source.agrees_with(copy));
                field.shifted_count += u64::from(!source.is_local && source.differs_by_zone_offset(copy));
            }
            if field.examples.len() < MAX_EXAMPLES {
                field.examples.push(TimeExample { source: time.value.to_json(), copy: copy.to_json() });
            }
        }
    }

    pub fn learn_styles(&self) -> TimeStyles {
        let learn = |(path, field): (&String, &TimeField)| {
            Some((path.clone(), TimeStyle::learn(&field.examples, &field.format)?))
        };
        self.0.iter().filter_map(learn).collect()
    }

    pub fn list_restrictions(&self) -> Vec<Restriction> {
        // A zone that is UTC for half of the year shifts only half of the times.
        let is_shifted =
            |field: &TimeField| field.shifted_count > 2 && field.shifted_count * 3 > field.equal_count;
        let refuse = |(path, field): (&String, &TimeField)| {
            let cause = format!(
                "`{path}` has local times with no offset: in {} sampled copies it differs from the source by the \
                 offset of a time zone",
                field.shifted_count
            );
            let advice = "Set index.time_zone to the indexer's zone, such as \"Europe/Paris\".";
            Restriction::new("index.time_zone", RestrictionScope::LocalTimes(path.clone()), cause, advice)
        };
        self.0.iter().filter(|(_, field)| is_shifted(field)).map(refuse).collect()
    }
}
