//! Infers a jq program for what indexers commonly do: add the id or a column, rename a field, and omit nulls.

use std::collections::HashSet;

use indexmap::IndexMap;
use itertools::{Itertools, chain};
use serde_json::json;

use super::draft_job::build_job;
use super::pairs::{DocumentPair, PairedSample};
use crate::commands::flat_document::{FlatDocument, FlatField};
use crate::commands::votes::Votes;
use crate::config::draft::Draft;
use crate::document::ProjectionBuffers;
use crate::document::config::DocumentConfig;
use crate::document::json::JsonKind;
use crate::error::Result;
use crate::reconcile::guard::MIN_GUARDED_COUNT;
use crate::util::cancellation::Cancellation;
use crate::util::text::format_name_list;

const DROP_NULLS: &str = "with_entries(select(.value != null))";

/// The fields that the transform adds to the document, by name.
pub struct AddedFields(IndexMap<String, FieldOrigin>);

#[derive(Clone, PartialEq, Eq, Hash)]
enum FieldOrigin {
    Id {
        is_number: bool,
    },
    /// A path of the record.
    Path(String),
    /// A constant, as JSON text.
    Constant(String),
}

impl AddedFields {
    /// Finds the indexed fields that the document lacks, and that equal the id, another field or a constant.
    pub fn find(sample: &PairedSample<'_>) -> Self {
        let mut added_fields = IndexMap::new();
        for name in sample.pairs.iter().flat_map(|pair| pair.copy.content.top_level_names()).unique() {
            let record_path =
                sample.root.as_ref().map_or(name.to_owned(), |root| format!("{}.{name}", root.name));
            if sample.pairs.iter().any(|pair| pair.record_fields.get(&record_path).is_some()) {
                continue;
            }
            let values = sample.pairs.iter().filter_map(|pair| Some((pair, pair.copy.content.get(name)?)));
            let values = Vec::from_iter(values.filter(|(_, field)| field.kind != JsonKind::Null));
            // Fields with only one or two distinct values can be equal by chance.
            let varies = values.iter().map(|(_, field)| field.hash).unique().count() > 2;
            let has_same_name = |origin: &FieldOrigin| match origin {
                FieldOrigin::Path(path) => path.rsplit('.').next() == Some(name),
                _ => false,
            };
            let votes = Votes::from_iter(values.iter().flat_map(|(pair, field)| list_origins(pair, field)));
            let best = (votes.list_supermajorities(values.len()).map(|(origin, _)| origin))
                .filter(|origin| varies || has_same_name(origin))
                .min_by_key(|origin| (!matches!(origin, FieldOrigin::Id { .. }), !has_same_name(origin)));
            let origin = best.cloned().or_else(|| find_constant(sample, name));
            added_fields.extend(origin.map(|origin| (name.to_owned(), origin)));
        }
        Self(added_fields)
    }

    /// Returns the name by which `index.routing` or `index.target` can refer to a path of the record. If the path is
    /// outside the document, this adds it as a field.
    pub fn expose_path(&mut self, sample: &PairedSample<'_>, path: &str) -> String {
        if let Some(path) = sample.to_document_path(path) {
            return path.to_owned();
        }
        let origin = FieldOrigin::Path(path.to_owned());
        let existing_name = self.0.iter().find(|(_, other)| **other == origin).map(|(name, _)| name.clone());
        let name = existing_name.unwrap_or_else(|| path.replace('.', "_"));
        self.0.insert(name.clone(), origin);
        name
    }

    fn build_program(&self, sample: &PairedSample<'_>, reads_record: bool) -> Option<String> {
        let document = match sample.root.as_ref().filter(|_| reads_record) {
            Some(root) if root.is_text => format!("({} | fromjson)", format_jq_path(&root.name)),
            Some(root) => format_jq_path(&root.name),
            None => ".".to_owned(),
        };
        let (mut required, mut optional) = (Vec::new(), Vec::new());
        for (name, origin) in &self.0 {
            let value = match origin {
                FieldOrigin::Id { is_number: false } => "$id".to_owned(),
                FieldOrigin::Id { is_number: true } => "($id | tonumber)".to_owned(),
                FieldOrigin::Constant(json) => json.clone(),
                FieldOrigin::Path(path) => match sample.to_document_path(path) {
                    Some(inner) if document != "." => document.clone() + &format_jq_path(inner),
                    inner => format_jq_path(inner.unwrap_or(path)),
                },
            };
            let member = format!("{}: {value}", format_jq_name(name));
            if let FieldOrigin::Path(path) = origin
                && sample.pairs.iter().any(|pair| pair.record_fields.get(path).is_none())
            {
                optional.push(format!("({{{member}}} | {DROP_NULLS})"));
            } else {
                required.push(member);
            }
        }
        let required = (!required.is_empty()).then(|| format!("{{{}}}", required.join(", ")));
        (!self.0.is_empty()).then(|| chain!([document], required, optional).join(" + "))
    }
}

/// Finds a string that is the same in every copy, or such a number whose name suggests a version or a type. Any other
/// number or boolean may be a counter or a flag that has not varied yet.
fn find_constant(sample: &PairedSample<'_>, name: &str) -> Option<FieldOrigin> {
    let may_be_number =
        ["version", "schema", "type", "kind"].iter().any(|word| name.to_lowercase().contains(word));
    let get_json = |pair: &DocumentPair<'_>| {
        let field = pair.copy.content.get(name).filter(|field| field.time.is_none())?;
        match field.kind {
            JsonKind::Text | JsonKind::EscapedText => Some(json!(field.text.as_ref()?).to_string()),
            JsonKind::Number if may_be_number => field.text.clone(),
            _ => None,
        }
    };
    let json = get_json(sample.pairs.first()?)?;
    let is_constant = sample.pairs.len() as u64 > MIN_GUARDED_COUNT
        && sample.pairs.iter().all(|pair| get_json(pair).as_ref() == Some(&json));
    is_constant.then_some(FieldOrigin::Constant(json))
}

fn list_origins(pair: &DocumentPair<'_>, indexed: &FlatField) -> Vec<FieldOrigin> {
    let id = (indexed.text.as_ref() == Some(&pair.copy.id))
        .then_some(FieldOrigin::Id { is_number: indexed.kind == JsonKind::Number });
    let paths =
        pair.record_fields.0.iter().filter(|(_, field)| !field.is_in_array && field.is_equivalent(indexed));
    id.into_iter().chain(paths.map(|(path, _)| FieldOrigin::Path(path.clone()))).collect()
}

/// Sets `source.document` and `document.transform`, and returns each pair's document after both are applied.
pub fn infer_transform(
    draft: &mut Draft,
    sample: &PairedSample<'_>,
    mut added_fields: AddedFields,
) -> Result<Vec<FlatDocument>> {
    // An explicit `source.document` hides the rest of the record from the transform.
    let is_record_visible = !draft.is_explicit("source.document");
    if draft.is_explicit("document.transform") {
        return project_sample(sample, build_job(draft)?.document.transform, is_record_visible);
    }
    let mut reads_record = (added_fields.0.values())
        .any(|origin| matches!(origin, FieldOrigin::Path(path) if sample.to_document_path(path).is_none()));
    if reads_record && !is_record_visible {
        added_fields.0.clear();
        reads_record = false;
    }
    if let Some(root) = sample.root.as_ref().filter(|_| !reads_record) {
        draft.set_inferred("source.document", root.name.as_str(), "It contains the indexed fields.");
    }
    let add_program = added_fields.build_program(sample, reads_record);
    let projected = project_sample(sample, add_program.clone(), reads_record)?;
    let steps = [
        add_program.map(|program| (program, format!("adds {}", format_name_list(added_fields.0.keys())))),
        infer_null_filter(sample, &projected).map(|program| (program, "omits nulls".to_owned())),
    ];
    let (programs, descriptions): (Vec<_>, Vec<_>) = steps.into_iter().flatten().unzip();
    if programs.is_empty() {
        return Ok(projected);
    }
    let (program, comment) = (programs.join(" | "), format!("The indexer {}.", descriptions.join(", and ")));
    draft.set_inferred("document.transform", program.as_str(), comment);
    project_sample(sample, Some(program), reads_record)
}

fn project_sample(
    sample: &PairedSample<'_>,
    transform: Option<String>,
    reads_record: bool,
) -> Result<Vec<FlatDocument>> {
    let config = DocumentConfig { transform, ..DocumentConfig::default() };
    let projection = config.build_projection(&Cancellation::default())?;
    let mut buffers = ProjectionBuffers::default();
    let project = |pair: &DocumentPair<'_>| {
        let input = if reads_record { &pair.record } else { &pair.document };
        let projected = projection.project(&pair.copy.id, input, &mut buffers).ok().flatten();
        projected.map(|projected| FlatDocument::from_json(projected.transformed.raw())).unwrap_or_default()
    };
    Ok(sample.pairs.iter().map(project).collect())
}

/// Returns a program that drops nulls, if no copy has a null and some copy lacks an indexed field that is null in its
/// source document.
fn infer_null_filter(sample: &PairedSample<'_>, projected: &[FlatDocument]) -> Option<String> {
    let indexed = || sample.pairs.iter().flat_map(|pair| pair.copy.content.leaves());
    if indexed().any(|(_, field)| field.kind == JsonKind::Null) {
        return None;
    }
    let indexed = HashSet::<&str>::from_iter(indexed().map(|(path, _)| path));
    let dropped = sample.pairs.iter().zip(projected).flat_map(|(pair, document)| {
        document.leaves().filter(|(path, field)| {
            field.kind == JsonKind::Null && indexed.contains(path) && pair.copy.content.get(path).is_none()
        })
    });
    Some(match dropped.map(|(path, _)| path.contains('.')).max()? {
        true => format!("walk(if type == \"object\" then {DROP_NULLS} else . end)"),
        false => DROP_NULLS.to_owned(),
    })
}

fn format_jq_path(path: &str) -> String {
    path.split('.').map(|name| format!(".{}", format_jq_name(name))).collect()
}

fn format_jq_name(name: &str) -> String {
    let is_word = name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if is_word { name.to_owned() } else { json!(name).to_string() }
}
