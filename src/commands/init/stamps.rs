//! Infers the version and the update time, first in the source and then in the index.
//!
//! Values alone cannot distinguish `updated_at` from `created_at`, so field names are used too.

use itertools::Itertools;

use super::pairs::{DocumentPair, PairedSample};
use crate::commands::flat_document::FlatField;
use crate::commands::votes::Votes;
use crate::config::draft::Draft;
use crate::document::json::JsonKind;
use crate::util::text::format_name_list;

const VERSION_NAMES: [&str; 8] =
    ["version", "rowversion", "lockversion", "docversion", "revision", "rev", "cas", "v"];
const UPDATE_WORDS: [&str; 5] = ["update", "modif", "change", "edited", "mtime"];

pub fn infer_stamps(draft: &mut Draft, sample: &PairedSample<'_>) {
    match sample.index_sample.model.native_version {
        // If the index has the native version, a second stamp would only make the source's scan more expensive.
        Some(name) if infer_indexed_version(draft, sample, name, |pair| pair.native_version) => return,
        Some(_) => {}
        None => infer_version(draft, sample),
    }
    infer_updated_at(draft, sample);
}

/// Returns the record paths that satisfy `predicate` in a supermajority of the pairs, shortest first.
fn find_source_paths<'a>(
    sample: &'a PairedSample<'_>,
    predicate: impl Fn(&DocumentPair<'_>, &str, &FlatField) -> bool,
) -> Vec<&'a str> {
    let has_nested_stamps = sample.index_sample.model.has_nested_stamps;
    let mut votes = Votes::default();
    for pair in &sample.pairs {
        let fields = pair.record_fields.leaves().filter(|(path, _)| has_nested_stamps || !path.contains('.'));
        votes.add(fields.filter(|(path, field)| predicate(pair, path, field)).map(|(path, _)| path));
    }
    let paths = votes.list_supermajorities(sample.pairs.len()).map(|(&path, _)| path);
    paths.sorted_by_key(|path| (path.matches('.').count(), path.len())).collect()
}

/// Returns the indexed path that satisfies `predicate` most often, and its count. A simple majority is enough,
/// because stale copies have other stamps.
fn find_indexed_path(
    sample: &PairedSample<'_>,
    predicate: impl Fn(&DocumentPair<'_>, &str, &FlatField) -> bool,
) -> Option<(String, u64)> {
    let mut votes = Votes::default();
    for pair in &sample.pairs {
        let fields = pair.copy.body.leaves().filter(|(path, field)| predicate(pair, path, field));
        votes.add(fields.map(|(path, _)| path));
    }
    votes.find_majority(sample.pairs.len() as u64).map(|(&path, count)| (path.to_owned(), count))
}

fn infer_version(draft: &mut Draft, sample: &PairedSample<'_>) {
    let is_integer = |field: &FlatField| field.kind == JsonKind::Number && field.as_integer().is_some();
    let varies = sample.pairs.iter().map(|pair| pair.copy.version).unique().count() > 2;
    let by_value = find_source_paths(sample, |pair, _, field| {
        varies && is_integer(field) && field.as_integer() == Some(pair.copy.version)
    });
    let by_name = find_source_paths(sample, |_, path, field| is_integer(field) && is_version_name(path));
    if let Some(path) = by_value.iter().find(|path| by_name.contains(path)).or(by_value.first()) {
        draft.set_inferred("source.version", *path, "The index's _version has this value.");
    } else if let Some(path) = by_name.first() {
        let comment = "Inferred from its name. It must increase with each change.";
        draft.set_inferred("source.version", *path, comment);
    }
    if let Some(path) = draft.get_text("source.version").map(String::from) {
        infer_indexed_version(draft, sample, "version", |pair| pair.record_fields.get(&path)?.as_integer());
    }
}

/// Sets `index.version`, and returns true, if an indexed field has the source's version.
fn infer_indexed_version(
    draft: &mut Draft,
    sample: &PairedSample<'_>,
    version_name: &str,
    get_version: impl Fn(&DocumentPair<'_>) -> Option<u64>,
) -> bool {
    let varies = sample.pairs.iter().map(&get_version).unique().count() > 2;
    let found = find_indexed_path(sample, |pair, path, field| {
        (varies || is_version_name(path))
            && field.as_integer().is_some_and(|value| Some(value) == get_version(pair))
    });
    let Some((path, count)) = found else { return false };
    let comment = format!("It equals the source's {version_name} in {}.", sample.format_fraction(count));
    draft.set_inferred("index.version", path, comment);
    true
}

fn infer_updated_at(draft: &mut Draft, sample: &PairedSample<'_>) {
    let find_in_index = |source_path: &str| {
        let is_same_time = |pair: &DocumentPair<'_>, field: &FlatField| {
            pair.record_fields.get(source_path).is_some_and(|source| source.is_same_time(field))
        };
        // The name is tried first, because a document that has never changed has the same time in `created_at`.
        find_indexed_path(sample, |pair, path, field| is_update_name(path) && is_same_time(pair, field))
            .or_else(|| find_indexed_path(sample, |pair, _, field| is_same_time(pair, field)))
    };
    let by_name = find_source_paths(sample, |_, path, field| field.time.is_some() && is_update_name(path));
    if let [path] = by_name[..] {
        draft.set_inferred("source.updated_at", path, "Inferred from its name. Each change must update it.");
    } else if let Some(path) = by_name.iter().find(|path| find_in_index(path).is_some()).or(by_name.first()) {
        let todo = format!("Which of {} is updated by every change?", format_name_list(&by_name));
        draft.set_with_todo("source.updated_at", *path, todo);
    }
    if let Some((path, count)) = draft.get_text("source.updated_at").and_then(find_in_index) {
        let comment = format!("It equals the source's update time in {}.", sample.format_fraction(count));
        draft.set_inferred("index.updated_at", path, comment);
    }
}

/// Returns the last segment of a path, in lower case and without separators.
fn normalize_name(path: &str) -> String {
    path.rsplit('.').next().unwrap_or(path).to_lowercase().replace(['_', '-', '@'], "")
}

fn is_version_name(path: &str) -> bool {
    VERSION_NAMES.contains(&normalize_name(path).as_str())
}

fn is_update_name(path: &str) -> bool {
    UPDATE_WORDS.iter().any(|word| normalize_name(path).contains(word))
}
