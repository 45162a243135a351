//! Finds the fields that the draft would write differently from the indexer.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex::Regex;

use super::draft_job::build_job;
use crate::config::draft::{Draft, format_sentence};
use crate::document::effects::{Change, FieldEffect, flatten_arrays, list_effects};
use crate::document::json::{JsonKind, Node, Parser};
use crate::error::Result;
use crate::reconcile::compare::comparison::Comparison;
use crate::reconcile::compare::digest::Content;
use crate::reconcile::compare::lookup_result::LookupResult;
use crate::reconcile::preflight::restriction::{Restriction, RestrictionScope};
use crate::util::text::format_name_list;

pub const OPAQUE_TODO: &str = "The sample does not show how the indexer computes these fields. While they are listed \
     here, they are not compared, and a repair writes no document. Compute each in `transform` and remove it here. If \
     one does not depend on the source, such as a view count, move it to `ignore`.";
/// If an indexed prefix of the source's text is shorter than this, the text was more likely changed than truncated.
const MIN_TRUNCATED_BYTES: usize = 8;

/// Finds the fields in which the copy has the source's value in another format. The preflight misses these if only a
/// few copies differ, because it treats them as drift.
pub fn find_reformatted_fields(lookup: &LookupResult, comparison: &Comparison) -> Option<Vec<String>> {
    let hashed_copy = lookup.copies().next()?;
    if hashed_copy.digest.content == Content::Unreadable || lookup.stamps_agree(comparison) == Some(false) {
        return None;
    }
    let (mut source_parser, mut index_parser) = (Parser::default(), Parser::default());
    let written = source_parser.parse(&lookup.get_expected_document()?.body).ok()?;
    let stored = index_parser.parse(&hashed_copy.copy.body).ok()?;
    let effects = list_effects(written, Some(stored), &comparison.paths).into_iter();
    Some(effects.filter(is_reformatted).map(|effect| effect.path).collect())
}

fn is_reformatted(effect: &FieldEffect<'_>) -> bool {
    let (written, stored) = (flatten_arrays(&effect.written), flatten_arrays(&effect.stored));
    match effect.change {
        _ if effect.is_volatile => false,
        Change::Unchanged => false,
        // The indexer omits empty values, or writes an empty value for null.
        _ if written.iter().chain(&stored).all(|value| is_empty(*value)) => true,
        Change::Added | Change::Dropped => false,
        Change::Retyped | Change::Changed => {
            let normalize_all =
                |values: &[Node<'_>]| BTreeSet::from_iter(values.iter().map(|value| normalize(*value)));
            normalize_all(&written) == normalize_all(&stored)
                || matches!((&written[..], &stored[..]), ([source], [copy]) if is_shortened(*source, *copy))
        }
    }
}

fn is_empty(value: Node<'_>) -> bool {
    value.kind() == JsonKind::Null || matches!(value.raw(), b"\"\"" | b"{}")
}

/// Removes markup, case, white space and punctuation. A number keeps its sign and its decimal point.
fn normalize(value: Node<'_>) -> String {
    static FORMATTING: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"<[^>]*>|&\w+;|[\W_]").expect("the pattern is valid"));
    match (value.parse_number::<f64>(), String::from_utf8_lossy(&value.bytes())) {
        (Some(number), _) => number.to_string(),
        (None, text) => FORMATTING.replace_all(&text.to_lowercase(), "").into_owned(),
    }
}

/// Returns true if `copy` is the text of `source` truncated, or its number rounded.
fn is_shortened(source: Node<'_>, copy: Node<'_>) -> bool {
    let (source_text, copy_text) = (source.bytes(), copy.bytes());
    let count_decimals =
        |text: &[u8]| text.iter().position(|byte| *byte == b'.').map_or(0, |point| text.len() - point - 1);
    match source.parse_number::<f64>().zip(copy.parse_number::<f64>()) {
        Some((exact, rounded)) => {
            let decimals = count_decimals(&copy_text);
            decimals < count_decimals(&source_text) && (exact - rounded).abs() < 0.1_f64.powi(decimals as i32)
        }
        None => copy_text.len() >= MIN_TRUNCATED_BYTES && source_text.starts_with(&copy_text),
    }
}

/// Adds `paths`, and the other fields that the draft cannot reproduce, to `document.opaque`. Adds a `TODO` for the
/// other restrictions.
pub fn infer_opaque_fields(
    draft: &mut Draft,
    restrictions: &[Restriction],
    mut paths: BTreeSet<String>,
) -> Result<()> {
    for restriction in restrictions {
        let todo = format_sentence(&restriction.to_string());
        match &restriction.scope {
            RestrictionScope::Changes(path) | RestrictionScope::Drops { path, .. } => {
                paths.insert(path.clone());
            }
            RestrictionScope::LocalTimes(_) => draft.add_todo("index.time_zone", "Europe/Paris", todo),
            RestrictionScope::ExcludedRows(_) => {
                draft.add_example("document.transform", "select(CONDITION)", "");
                draft.append_todo("document.transform", &todo);
            }
            RestrictionScope::ForeignCopies(_) if restriction.applies_to_whole_job() => {
                draft.append_todo("index.alias", &todo)
            }
            _ => {}
        }
    }
    if paths.is_empty() {
        return Ok(());
    }
    if draft.is_explicit("document.opaque") {
        let todo = format!("The indexer also computes {}. Add them to this list.", format_name_list(&paths));
        draft.append_todo("document.opaque", &todo);
    } else {
        paths.extend(build_job(draft)?.document.opaque);
        draft.remove_inferred("document.opaque");
        draft.set_with_todo("document.opaque", Vec::from_iter(paths), OPAQUE_TODO);
    }
    Ok(())
}
