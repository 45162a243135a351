//! Infers the keys that determine a copy's location: `index.routing` and `index.target`.

use itertools::Itertools;

use super::pairs::{DocumentPair, PairedSample};
use super::transform::AddedFields;
use crate::commands::votes::{Votes, format_sample_fraction, is_supermajority};
use crate::config::draft::{Draft, format_sentence};
use crate::document::json::JsonKind;
use crate::model::records::AliasTopology;
use crate::util::text::format_name_list;

/// The most precise patterns come first, because a name that ends in a day can also match a month.
const TIME_PATTERNS: [&str; 9] =
    ["%Y.%m.%d", "%Y-%m-%d", "%Y_%m_%d", "%Y%m%d", "%Y.%m", "%Y-%m", "%Y_%m", "%Y%m", "%Y"];

/// An index name as a fixed prefix followed by a field's value.
#[derive(PartialEq, Eq, Hash)]
struct NameRule<'a> {
    prefix: &'a str,
    path: &'a str,
    time_pattern: Option<&'static str>,
}

pub fn infer_routing(
    draft: &mut Draft,
    sample: &PairedSample<'_>,
    topology: &AliasTopology,
    added_fields: &mut AddedFields,
) {
    let routed =
        Vec::from_iter(sample.pairs.iter().filter_map(|pair| Some((pair, pair.copy.routing.as_deref()?))));
    if topology.routing.is_some() || routed.is_empty() || draft.is_explicit("index.routing") {
        return;
    }
    let routed_fraction = sample.format_fraction(routed.len() as u64);
    let votes = Votes::from_iter(
        routed.iter().flat_map(|(pair, routing)| pair.record_fields.find_paths_with_value(routing)),
    );
    let best = votes.list_supermajorities(routed.len()).max_set_by_key(|(_, count)| *count);
    let Some(&(path, count)) = best.first() else {
        let todo = format!(
            "{routed_fraction} have a routing that no source field contains. Compute it in `transform`, name the new \
             field here, and omit it from `fields`."
        );
        return draft.add_todo("index.routing", "routing_key", format_sentence(&todo));
    };
    if !is_supermajority(routed.len(), sample.pairs.len()) {
        let has_value = |pair: &&DocumentPair<'_>| {
            pair.record_fields.get(path).is_some_and(|field| field.kind != JsonKind::Null)
        };
        // The key is set only if that would not move the copies that have no routing.
        return if sample.pairs.iter().filter(has_value).all(|pair| pair.copy.routing.is_some()) {
            let todo = format!(
                "It contains the routing of {routed_fraction}. The others have no routing and no value in this \
                 field. Confirm that the indexer routes by it."
            );
            draft.set_with_todo("index.routing", added_fields.expose_path(sample, path), todo)
        } else {
            let todo = format!(
                "Only {routed_fraction} are routed by `{path}`, and a repair would move them. Compute the routing \
                 in `transform` for the documents that the indexer routes, and name the new field here."
            );
            draft.add_todo("index.routing", "routing_key", todo)
        };
    }
    let paths = Vec::from_iter(best.iter().filter_map(|(path, _)| sample.to_document_path(path)));
    let (field, fraction) =
        (added_fields.expose_path(sample, path), format_sample_fraction(count, routed.len() as u64));
    set_best_match(draft, "index.routing", field, &paths, "contains the routing", &fraction);
}

pub fn infer_target(
    draft: &mut Draft,
    sample: &PairedSample<'_>,
    topology: &AliasTopology,
    added_fields: &mut AddedFields,
) {
    if topology.indices.len() < 2 || draft.is_explicit("index.target") {
        return;
    }
    let spans_indices = !sample.pairs.iter().map(|pair| &pair.copy.index).all_equal();
    let votes = Votes::from_iter(sample.pairs.iter().flat_map(list_name_rules));
    let best = votes.list_supermajorities(sample.pairs.len()).max_set_by_key(|(_, count)| *count);
    let Some(&(rule, count)) = best.first().filter(|_| spans_indices) else {
        let todo = "The alias has several indices, and no field determines their names. A repair cannot create a \
                    missing document until this key names its index.";
        let example = topology.write_index.as_ref().or(topology.indices.last()).map_or("", String::as_str);
        return draft.add_todo("index.target", example, todo);
    };
    let time_suffix = rule.time_pattern.map(|pattern| format!(":{pattern}")).unwrap_or_default();
    let template = format!("{}{{{}{time_suffix}}}", rule.prefix, added_fields.expose_path(sample, rule.path));
    let paths = Vec::from_iter(best.iter().map(|(rule, _)| rule.path));
    let fraction = sample.format_fraction(count);
    set_best_match(draft, "index.target", template, &paths, "gives the index name", &fraction);
}

/// Sets `key`, with a `TODO` if `evidence` is equally true of several `paths`.
fn set_best_match(
    draft: &mut Draft,
    key: &str,
    value: String,
    paths: &[&str],
    evidence: &str,
    fraction: &str,
) {
    if paths.len() > 1 {
        let todo = format!("Each of {} {evidence}. Which does the indexer use?", format_name_list(paths));
        draft.set_with_todo(key, value, todo);
    } else {
        draft.set_inferred(key, value, format!("It {evidence} of {fraction}."));
    }
}

/// Returns each rule that produces the name of this copy's index.
fn list_name_rules<'a>(pair: &'a DocumentPair<'_>) -> impl Iterator<Item = NameRule<'a>> {
    let fields =
        pair.record_fields.leaves().filter(|(path, _)| *path != "id" && !path.contains(['{', '}', ':']));
    fields.filter_map(move |(path, field)| {
        let build_rule = |suffix: &str, time_pattern| {
            Some(NameRule { prefix: pair.copy.index.strip_suffix(suffix)?, path, time_pattern })
        };
        TIME_PATTERNS
            .into_iter()
            .find_map(|pattern| build_rule(&field.time?.format(pattern)?, Some(pattern)))
            .or_else(|| build_rule(field.text.as_deref().filter(|text| !text.is_empty())?, None))
    })
}
