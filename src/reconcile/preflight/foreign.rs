//! Detects orphans and extra copies that belong to another job.

use std::collections::{BTreeMap, BTreeSet};

use super::context::{DocumentPair, PreflightContext, get_bounded_entry, is_nearly_all};
use super::restriction::{Restriction, RestrictionScope};
use super::signature::{FieldNames, ForeignSignature, OwnPrefix, get_id_prefix, list_field_names};
use crate::document::effects::list_leaves;
use crate::document::json::{Node, Parser};
use crate::model::records::AliasTopology;
use crate::reconcile::compare::comparison::Comparison;
use crate::reconcile::compare::lookup_result::LookupResult;
use crate::reconcile::plan::OrphanPolicy;
use crate::util::text::{format_name_list, truncate_chars};

/// Fewer documents with an unusual property are treated as isolated bad writes, not as another job's.
const MIN_FOREIGN_COUNT: usize = 3;
const MAX_KEYS: usize = 5_000;
const MAX_LITERAL_CHARS: usize = 100;

/// The first few distinct ids for each key. The sample and the findings may both contain the same id.
#[derive(Clone, Default)]
struct ExampleIds<K>(BTreeMap<K, BTreeSet<String>>);

impl<K: Ord> ExampleIds<K> {
    fn add(&mut self, key: K, id: &str) {
        if let Some(ids) = get_bounded_entry(&mut self.0, key, MAX_KEYS) {
            ids.extend((ids.len() < MIN_FOREIGN_COUNT).then(|| id.to_owned()));
        }
    }

    fn list_ids(&self, is_selected: impl Fn(&K) -> bool) -> BTreeSet<&String> {
        self.0.iter().filter(|(key, _)| is_selected(key)).flat_map(|(_, ids)| ids).collect()
    }
}

#[derive(Clone, Default)]
pub struct ForeignEvidence {
    pair_count: u64,
    /// The number of paired copies that have each of the job's literals, by path and value.
    literals: BTreeMap<(String, String), u64>,
    /// Each paired id counts for every part of its prefix that ends at a separator, or for "" if it has no
    /// prefix.
    prefixes: BTreeMap<String, u64>,
    field_names: BTreeMap<String, u64>,
    indices: BTreeSet<String>,
    extra_values: ExampleIds<(String, String)>,
    extra_prefixes: ExampleIds<String>,
    extra_fields: ExampleIds<FieldNames>,
    /// Extra copies with different content in another index, by that index and by whether they have the
    /// source's stamp.
    second_copies: ExampleIds<(String, bool)>,
}

impl ForeignEvidence {
    pub fn add_pair(&mut self, pair: &DocumentPair<'_>, comparison: &Comparison) {
        self.pair_count += 1;
        for key in list_short_values(pair.stored).filter(|(_, value)| comparison.literals.contains(value)) {
            *self.literals.entry(key).or_default() += 1;
        }
        let prefix = get_id_prefix(&pair.lookup.id);
        let ends = prefix
            .match_indices(|character: char| character.is_ascii_punctuation())
            .map(|(offset, _)| offset + 1);
        for end in ends.chain(prefix.is_empty().then_some(0)) {
            *self.prefixes.entry(prefix[..end].to_owned()).or_default() += 1;
        }
        for name in list_field_names(pair.stored) {
            if let Some(count) = get_bounded_entry(&mut self.field_names, name, MAX_KEYS) {
                *count += 1;
            }
        }
        if !pair.is_drifted {
            self.indices.insert(pair.hashed_copy.copy.location.index.clone());
        }
    }

    /// Adds the copies that a repair would delete.
    pub fn add_extra_copies(
        &mut self,
        lookup: &LookupResult,
        comparison: &Comparison,
        topology: &AliasTopology,
    ) {
        let (kept_copy, mut parser) = (lookup.select_copy_to_keep(topology), Parser::default());
        for hashed_copy in lookup.list_extra_copies(topology) {
            let Some(copy) = hashed_copy.parse(&mut parser) else { continue };
            self.extra_fields.add(list_field_names(copy), &lookup.id);
            if !comparison.literals.is_empty() {
                list_short_values(copy).for_each(|value| self.extra_values.add(value, &lookup.id));
            }
            let (Some(expected), Some(kept_copy), Some(stamp)) =
                (lookup.get_expected_document(), kept_copy, lookup.get_source_stamp())
            else {
                self.extra_prefixes.add(get_id_prefix(&lookup.id).to_owned(), &lookup.id);
                continue;
            };
            let index = &hashed_copy.copy.location.index;
            if kept_copy.copy.location.index != *index && !hashed_copy.matches_content(expected) {
                let stamps_agree = comparison.shared_stamps.nearly_agree(stamp, hashed_copy.digest.stamp);
                self.second_copies.add((index.clone(), stamps_agree != Some(false)), &lookup.id);
            }
        }
    }

    pub fn list_restrictions(&self, context: &PreflightContext<'_>) -> Vec<Restriction> {
        let mut restrictions = self.find_literals();
        restrictions.extend(self.find_prefix().into_iter().chain(self.find_fields()));
        restrictions.extend(self.find_indices(context.orphans));
        restrictions
    }

    fn find_literals(&self) -> Vec<Restriction> {
        // A field is not a type name if the job's own copies have several different literals in it.
        let is_constant =
            |path: &String| self.literals.keys().filter(|(other, _)| other == path).count() == 1;
        let constants = (self.literals.iter())
            .filter(|((path, _), count)| is_nearly_all(**count, self.pair_count) && is_constant(path));
        let refuse = |((path, value), _): (&(String, String), _)| {
            let ids = self.extra_values.list_ids(|(other_path, other)| other_path == path && other != value);
            let description =
                format!("their `{path}` is not `{value}`, which is the value in this job and its copies");
            let (path, value, is_seen) = (path.clone(), value.clone(), !ids.is_empty());
            build_restriction(ForeignSignature::Literal { path, value, is_seen }, &description, &ids)
        };
        constants.map(refuse).collect()
    }

    fn find_prefix(&self) -> Option<Restriction> {
        let common = self.prefixes.iter().filter(|(_, count)| is_nearly_all(**count, self.pair_count));
        let own = common.map(|(prefix, _)| prefix).max_by_key(|prefix| prefix.len())?;
        let is_exact =
            own.is_empty() || self.prefixes.keys().all(|prefix| prefix == own || !prefix.starts_with(own));
        let own_prefix = OwnPrefix { text: own.clone(), is_exact };
        // A prefix that some of the job's own ids have is not foreign.
        let is_foreign =
            |prefix: &String| own_prefix.differs_from(prefix) && !self.prefixes.contains_key(prefix);
        let ids = self.extra_prefixes.list_ids(is_foreign);
        let others = self.extra_prefixes.0.keys().filter(|prefix| is_foreign(prefix) && !prefix.is_empty());
        let description = match (format_name_list(others), own.is_empty()) {
            (others, true) => format!("their ids begin with {others}, and this job's ids have no prefix"),
            (others, false) if others.is_empty() => {
                format!("their ids lack the prefix `{own}` of this job's ids")
            }
            (others, false) => format!("their ids begin with {others}, and this job's ids with `{own}`"),
        };
        (ids.len() >= MIN_FOREIGN_COUNT)
            .then(|| build_restriction(ForeignSignature::IdPrefix(own_prefix), &description, &ids))
    }

    fn find_fields(&self) -> Option<Restriction> {
        let usual_count = self.field_names.values().filter(|count| **count * 2 > self.pair_count).count();
        let is_unknown = |name: &&String| !self.field_names.contains_key(*name);
        // A copy with only some of the usual fields predates a backfill.
        let lacks_usual_field = |names: &FieldNames| {
            let mut fields = self.field_names.iter();
            fields.any(|(name, count)| is_nearly_all(*count, self.pair_count) && !names.contains(name))
        };
        let is_foreign = |names: &FieldNames| {
            let unknown_count = names.iter().filter(is_unknown).count();
            self.pair_count > 0
                && unknown_count > 0
                && (lacks_usual_field(names)
                    || (names.len() - unknown_count) * 2 < names.len().max(usual_count))
        };
        let ids = self.extra_fields.list_ids(is_foreign);
        let sets = BTreeSet::from_iter(self.extra_fields.0.keys().filter(|names| is_foreign(names)).cloned());
        let unknown = format_name_list(BTreeSet::from_iter(sets.iter().flatten().filter(is_unknown)));
        let description =
            format!("their fields differ from those of this job's copies, which never have {unknown}");
        (ids.len() >= MIN_FOREIGN_COUNT)
            .then(|| build_restriction(ForeignSignature::Fields(sets), &description, &ids))
    }

    /// An extra copy is this job's leftover if its stamp is old and its index also contains this job's
    /// documents.
    fn find_indices(&self, orphans: OrphanPolicy) -> Vec<Restriction> {
        let min_count = if orphans == OrphanPolicy::Ignore { 1 } else { MIN_FOREIGN_COUNT };
        let refuse = |index: &String| {
            let is_own = self.indices.contains(index);
            let ids =
                self.second_copies.list_ids(|(other, is_current)| other == index && (*is_current || !is_own));
            let description = format!("the index `{index}` has different content under the same ids");
            (ids.len() >= min_count)
                .then(|| build_restriction(ForeignSignature::Index(index.clone()), &description, &ids))
        };
        let indices = BTreeSet::from_iter(self.second_copies.0.keys().map(|(index, _)| index));
        indices.into_iter().filter_map(refuse).collect()
    }
}

fn build_restriction(signature: ForeignSignature, description: &str, ids: &BTreeSet<&String>) -> Restriction {
    let cause = format!("these copies seem to belong to another job: {description}");
    let advice = "Give this job an alias whose filter excludes them, or set repair.orphans = \"ignore\" for \
                  documents that only the index has.";
    Restriction::new("index.alias", RestrictionScope::ForeignCopies(signature), cause, advice)
        .with_example(ids.first().copied())
}

fn list_short_values(copy: Node<'_>) -> impl Iterator<Item = (String, String)> {
    list_leaves(copy).into_iter().filter_map(|(path, values)| match values[..] {
        [value] => Some((path, truncate_chars(&value.to_scalar()?, MAX_LITERAL_CHARS).into_owned())),
        _ => None,
    })
}
