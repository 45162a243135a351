//! Infers the source fields that are not indexed, and the indexed fields that the source lacks.

use std::collections::HashSet;

use indexmap::IndexMap;
use itertools::Itertools;

use super::opaque::OPAQUE_TODO;
use super::pairs::PairedSample;
use crate::commands::flat_document::FlatDocument;
use crate::config::draft::Draft;
use crate::document::json::JsonKind;
use crate::document::paths::is_within;
use crate::index::inspector::IndexInspector;
use crate::reconcile::guard::MIN_GUARDED_COUNT;
use crate::util::text::format_name_list;

/// How many sampled documents have a path, on each side.
#[derive(Clone, Copy, Default)]
struct Presence {
    source: usize,
    index: usize,
    /// At least one source document has a value other than null at the path.
    has_value: bool,
}

/// `projected` has each pair's document after the transform.
pub fn infer_fields(
    draft: &mut Draft,
    sample: &PairedSample<'_>,
    projected: &[FlatDocument],
    index: &dyn IndexInspector,
) {
    let mut paths = IndexMap::<&str, Presence>::new();
    for (pair, document) in sample.pairs.iter().zip(projected) {
        for (path, field) in &document.0 {
            let presence = paths.entry(path).or_default();
            presence.source += 1;
            presence.has_value |= field.kind != JsonKind::Null;
        }
        pair.copy.content.0.keys().for_each(|path| paths.entry(path).or_default().index += 1);
    }
    paths.retain(|path, _| !path.contains('*') && !path.split('.').any(str::is_empty));
    let has_envelope = draft.get_text("document.envelope").is_some();
    let mapped = index.mappings().values().flat_map(|mapping| mapping.list_top_level_fields());
    let mapped = Vec::from_iter(mapped.filter(|name| !has_envelope && !name.contains('*')));
    // If only a few documents have a field that no copy has, they may be drift.
    let is_frequent = |count: usize| count as u64 > MIN_GUARDED_COUNT || count * 2 > sample.pairs.len();
    let is_unmapped = |path: &str| !mapped.is_empty() && !path.contains('.') && !mapped.contains(&path);
    let omitted = find_outermost_paths(&paths, |path, presence| {
        presence.index == 0 && (is_frequent(presence.source) || is_unmapped(path))
    });
    // Even a rare field counts, because a repair would erase it.
    let index_only = find_outermost_paths(&paths, |_, presence| presence.source == 0);

    if !omitted.is_empty() {
        let mut fields = list_indexed_paths(&paths, &omitted, &index_only);
        let has_no_shared_field = fields.is_empty();
        // The sample may have missed a rare field, but the mapping lists every field.
        fields.extend(mapped.iter().filter(|name| !paths.contains_key(**name)).unique());
        let always_null = Vec::from_iter(omitted.iter().filter(|path| !paths[**path].has_value));
        let comment = format!(
            "These source fields are not indexed under their own names: {}.",
            format_name_list(&omitted)
        );
        if has_no_shared_field {
            let todo = "No field has the same name in the source and the index. Describe in `transform` how the \
                        indexer builds its documents.";
            draft.add_todo("document.fields", fields, todo);
        } else if always_null.is_empty() {
            draft.set_inferred("document.fields", fields, comment);
        } else {
            let todo = format!(
                "{comment} These are null in every sampled document: {}. Add to document.fields any that the indexer \
                 writes when it is not null.",
                format_name_list(always_null)
            );
            draft.set_with_todo("document.fields", fields, todo);
        }
    }
    let indexed_paths = index_only.iter().map(|path| sample.index_sample.to_indexed_path(path));
    let unexplained = indexed_paths.chain(sample.index_sample.list_fields_outside_envelope());
    let pipeline_outputs = &index.topology().fields.pipeline_outputs;
    let (ignored, opaque): (Vec<_>, Vec<_>) = unexplained.partition(|path| {
        pipeline_outputs.iter().any(|output| is_within(output, path)) || is_write_time(sample, path)
    });
    if !ignored.is_empty() {
        draft.set_inferred(
            "document.ignore",
            ignored,
            "An ingest pipeline writes these, or they contain the time of indexing. Before a repair can create a \
             document, `transform` must give each such time an initial value, such as the row's update time.",
        );
    }
    if !opaque.is_empty() {
        draft.set_with_todo("document.opaque", opaque, OPAQUE_TODO);
    }
}

const WRITE_TIME_WORDS: [&str; 8] =
    ["indexed", "ingest", "synced", "@timestamp", "index_time", "written", "loaded", "imported"];

/// Checks the name as well as the values, because a time that the indexer computes from the source looks the same.
fn is_write_time(sample: &PairedSample<'_>, path: &str) -> bool {
    let name = path.to_lowercase();
    let mut values = sample.pairs.iter().filter_map(|pair| pair.copy.body.get(path));
    WRITE_TIME_WORDS.iter().any(|word| name.contains(word)) && values.all(|field| field.time.is_some())
}

/// Returns the paths that satisfy `predicate`, except those inside another such path.
fn find_outermost_paths<'a>(
    paths: &IndexMap<&'a str, Presence>,
    predicate: impl Fn(&str, Presence) -> bool,
) -> Vec<&'a str> {
    let is_match = |path: &str| paths.get(path).is_some_and(|presence| predicate(path, *presence));
    paths.keys().copied().filter(|path| is_match(path) && !list_parents(path).any(is_match)).collect()
}

/// Returns the fewest paths that cover every field except those in `omitted` and `index_only`.
fn list_indexed_paths<'a>(
    paths: &IndexMap<&'a str, Presence>,
    omitted: &[&str],
    index_only: &[&str],
) -> Vec<&'a str> {
    let partly_omitted = HashSet::<&str>::from_iter(omitted.iter().flat_map(|path| list_parents(path)));
    let excluded = HashSet::<&str>::from_iter(omitted.iter().chain(index_only).copied());
    find_outermost_paths(paths, |path, _| {
        !partly_omitted.contains(path)
            && !list_parents(path).chain([path]).any(|path| excluded.contains(path))
    })
}

fn list_parents(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('.').map(|(dot, _)| &path[..dot])
}
