//! Detects fields under `document.ignore` that are derived from the source, so that preserving them is wrong.

use std::collections::{BTreeMap, BTreeSet};

use super::context::{DocumentPair, EvidenceOrigin, PreflightContext, get_bounded_entry, is_nearly_all};
use super::restriction::{Restriction, RestrictionScope};
use crate::document::effects::{Change, FieldEffect, flatten_arrays, is_string, list_leaves};
use crate::document::json::{JsonKind, Node};
use crate::document::paths::{PathRules, Rule};
use crate::reconcile::compare::comparison::Comparison;
use crate::util::text::format_name_list;

/// Shorter text may be a substring of other text by chance.
const MIN_TEXT_BYTES: usize = 3;
/// A number or a length counts as an input only if it matches for this many distinct values.
const MIN_DISTINCT_VALUES: usize = 3;
/// A shorter array of integers is more likely a list of ids.
const MIN_INTEGER_DIMENSIONS: usize = 32;
const MAX_INPUTS: usize = 2_000;
/// Limits the substring search, whose cost is the number of inputs times the number of ignored values.
const MAX_SEARCHED_PAIRS: u64 = 200;

#[derive(Clone, Default)]
pub struct DerivedEvidence {
    pair_count: u64,
    ignored: BTreeMap<String, IgnoredField>,
    /// The ignored fields that contain a vector in any copy, from the sample or the findings.
    vector_paths: BTreeSet<String>,
}

#[derive(Clone, Default)]
struct IgnoredField {
    copy_count: u64,
    /// The copies in `copy_count` for which the job builds an initial value.
    built_count: u64,
    numeric_count: u64,
    inputs: BTreeMap<String, InputEvidence>,
}

/// How one compared field relates to one ignored field.
#[derive(Clone, Default)]
struct InputEvidence {
    /// The ignored field contains the compared field's values.
    values: MatchCounts,
    /// The ignored field has as many values as the compared array.
    lengths: MatchCounts,
    is_text: bool,
}

#[derive(Clone, Default)]
struct MatchCounts {
    tested_count: u64,
    match_count: u64,
    distinct_values: BTreeSet<String>,
}

impl MatchCounts {
    fn add(&mut self, is_match: bool, value: String) {
        self.tested_count += 1;
        self.match_count += u64::from(is_match);
        if is_match && self.distinct_values.len() < MIN_DISTINCT_VALUES {
            self.distinct_values.insert(value);
        }
    }

    fn is_consistent(&self, min_distinct: usize) -> bool {
        self.match_count * 2 > self.tested_count && self.distinct_values.len() >= min_distinct
    }
}

/// Lists the values under `document.ignore`, except those under `document.opaque`.
pub(super) fn list_ignored_values<'a>(document: Node<'a>, paths: &PathRules) -> Vec<(String, Node<'a>)> {
    let mut ignored = Vec::new();
    for (key, value) in flatten_arrays(&[document]).into_iter().flat_map(Node::members) {
        let (name, paths) = (key.to_string_lossy(), paths.get_child(&key.bytes()));
        if paths.has_rule(Rule::Ignored) {
            ignored.extend((!paths.has_rule(Rule::Opaque)).then_some((name, value)));
        } else if paths.has_rule_below(Rule::Ignored) {
            let inner = list_ignored_values(value, paths).into_iter();
            ignored.extend(inner.map(|(path, value)| (format!("{name}.{path}"), value)));
        }
    }
    ignored
}

/// Whether `value` is a dense vector, a sparse vector, or an object or array that contains one.
fn is_vector(value: Node<'_>) -> bool {
    let is_fraction = |number: &Node<'_>| number.kind() == JsonKind::Number && number.raw().contains(&b'.');
    let has_numbers = |values: Vec<Node<'_>>| {
        values.len() > 1
            && values.iter().all(|value| value.kind() == JsonKind::Number)
            && (values.len() >= MIN_INTEGER_DIMENSIONS || values.iter().any(is_fraction))
    };
    let members = Vec::from_iter(value.members().map(|(_, member)| member));
    has_numbers(value.elements().collect())
        || members.len() > 8 && has_numbers(members.clone())
        || members.into_iter().chain(value.elements()).any(is_vector)
}

/// The input of a vector is unknown, so a change to any compared text counts.
pub(super) fn changes_text(effects: &[FieldEffect<'_>], comparison: &Comparison) -> bool {
    let is_stamp =
        |effect: &FieldEffect<'_>| comparison.index_stamps.version_field.as_ref() == Some(&effect.path);
    effects.iter().any(|effect| {
        effect.change != Change::Unchanged && !effect.is_volatile && effect.has_text() && !is_stamp(effect)
    })
}

fn list_scalars(values: &[Node<'_>]) -> Vec<String> {
    let scalars = flatten_arrays(values)
        .into_iter()
        .filter(|value| is_string(*value) || value.kind() == JsonKind::Number);
    scalars.filter_map(|value| Some(value.to_scalar()?.to_lowercase())).collect()
}

impl DerivedEvidence {
    pub fn add(&mut self, pair: &DocumentPair<'_>, comparison: &Comparison) {
        let is_sampled = pair.origin == EvidenceOrigin::Sample;
        self.pair_count += u64::from(is_sampled);
        let mut by_path = BTreeMap::<String, Vec<Node<'_>>>::new();
        for (path, value) in list_ignored_values(pair.stored, &comparison.paths) {
            by_path.entry(path).or_default().push(value);
        }
        let built = list_ignored_values(pair.written, &comparison.paths);
        for (path, values) in by_path {
            let has_vector = values.iter().any(|value| is_vector(*value));
            self.vector_paths.extend(has_vector.then(|| path.clone()));
            if !is_sampled {
                continue;
            }
            let is_built = built.iter().any(|(built_path, _)| *built_path == path);
            let ignored = self.ignored.entry(path).or_default();
            ignored.copy_count += 1;
            ignored.built_count += u64::from(is_built);
            ignored.numeric_count += u64::from(values.iter().all(|value| value.kind() == JsonKind::Number));
            if !has_vector && ignored.copy_count <= MAX_SEARCHED_PAIRS {
                ignored.add_inputs(&values, pair);
            }
        }
    }

    pub fn list_restrictions(&self, context: &PreflightContext<'_>) -> Vec<Restriction> {
        let (mut restrictions, catalog) = (Vec::new(), &context.topology.fields);
        let mut refuse = |scope, cause, advice: &str| {
            restrictions.push(Restriction::new("document.ignore", scope, cause, advice))
        };
        let advice = "Move it to document.opaque and reindex through the application, or build it in \
                      document.transform.";
        let is_ignored = |path: &&String| {
            let paths = context.comparison.paths.get_child(path.as_bytes());
            paths.has_rule(Rule::Ignored) && !paths.has_rule(Rule::Opaque)
        };
        for path in BTreeSet::from_iter(catalog.vectors.iter().filter(is_ignored).chain(&self.vector_paths)) {
            let cause = format!(
                "`{path}` is a vector under document.ignore, so a write that changes text would keep the \
                 vector of the old text"
            );
            refuse(RestrictionScope::VectorInputs(path.clone()), cause, advice);
        }
        for (path, ignored) in &self.ignored {
            let inputs = ignored.inputs.iter().filter(|(_, input)| {
                input.values.is_consistent(if input.is_text { 1 } else { MIN_DISTINCT_VALUES })
                    || input.lengths.is_consistent(MIN_DISTINCT_VALUES)
            });
            let inputs = Vec::from_iter(inputs.map(|(input, _)| input.clone()));
            if !inputs.is_empty() {
                let cause = format!(
                    "`{path}` is under document.ignore and is built from {}, so a write that changes those \
                     fields would keep an outdated value",
                    format_name_list(&inputs)
                );
                refuse(RestrictionScope::Inputs { path: path.clone(), inputs }, cause, advice);
            }
            if is_nearly_all(ignored.copy_count, self.pair_count)
                && ignored.built_count < ignored.copy_count
                && ignored.numeric_count < ignored.copy_count
                && !catalog.has_opaque_pipeline
            {
                let cause = format!(
                    "a new document would lack `{path}`, which is under document.ignore and which {} of {} sampled \
                     copies have",
                    ignored.copy_count, self.pair_count
                );
                let advice = "Give it an initial value in document.transform, such as the row's update time for a \
                              write timestamp. Existing copies keep their value. If the indexer computes the field, \
                              move it to document.opaque.";
                refuse(RestrictionScope::CreatesWithout(path.clone()), cause, advice);
            }
        }
        restrictions
    }
}

impl IgnoredField {
    fn add_inputs(&mut self, values: &[Node<'_>], pair: &DocumentPair<'_>) {
        let inner =
            flatten_arrays(values).into_iter().flat_map(list_leaves).map(|(_, values)| list_scalars(&values));
        let groups = Vec::from_iter(inner.chain([list_scalars(values)]));
        let (contained, id) = (BTreeSet::from_iter(groups.iter().flatten()), pair.lookup.id.to_lowercase());
        for effect in pair.effects.iter().filter(|effect| !effect.is_volatile) {
            let inputs = list_scalars(&effect.stored);
            if inputs.is_empty() || inputs == [id.as_str()] {
                continue;
            }
            let Some(input) = get_bounded_entry(&mut self.inputs, effect.path.clone(), MAX_INPUTS) else {
                continue;
            };
            let is_text = effect.has_text() && inputs.iter().all(|text| text.len() >= MIN_TEXT_BYTES);
            let is_contained = |input: &String| {
                contained.contains(input)
                    || is_text && contained.iter().any(|text| text.contains(input.as_str()))
            };
            input.is_text |= is_text;
            input.values.add(inputs.iter().all(is_contained), inputs.concat());
            let has_same_length = groups.iter().any(|group| group.len() == inputs.len());
            input.lengths.add(has_same_length, inputs.len().to_string());
        }
    }
}
