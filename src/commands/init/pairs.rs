//! Pairs each sampled copy with its source record, and finds the document within that record.

use std::collections::{HashMap, HashSet};

use bytes::Bytes;
use itertools::chain;

use super::copies::{IndexSample, SampledCopy};
use crate::commands::flat_document::FlatDocument;
use crate::commands::votes::{Votes, format_sample_fraction, is_supermajority};
use crate::config::draft::Draft;
use crate::document::json::{JsonKind, Node, Parser};
use crate::error::{Error, Result};
use crate::source::infer::{IdCandidate, RecordSample};

pub struct PairedSample<'a> {
    pub index_sample: &'a IndexSample,
    pub pairs: Vec<DocumentPair<'a>>,
    /// The member of each record that contains the document. `None` if the record is the document.
    pub root: Option<DocumentRoot>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct DocumentRoot {
    pub name: String,
    /// The member is a string that contains JSON.
    pub is_text: bool,
}

pub struct DocumentPair<'a> {
    pub copy: &'a SampledCopy,
    pub record: Bytes,
    pub document: Bytes,
    /// The document's paths, prefixed with the root's name, followed by the record's other paths.
    pub record_fields: FlatDocument,
    /// The version that the source keeps outside the record, if it has one.
    pub native_version: Option<u64>,
}

impl PairedSample<'_> {
    /// Converts a path of the record to a path of the document. Returns `None` if it is outside the document.
    pub fn to_document_path<'p>(&self, path: &'p str) -> Option<&'p str> {
        self.root.as_ref().map_or(Some(path), |root| path.strip_prefix(&root.name)?.strip_prefix('.'))
    }

    /// Formats `count` as a fraction of the pairs.
    pub fn format_fraction(&self, count: u64) -> String {
        format_sample_fraction(count, self.pairs.len() as u64)
    }
}

/// Also sets `source.id`, if the source has that key.
pub fn pair_copies<'a>(
    draft: &mut Draft,
    index_sample: &'a IndexSample,
    record_sample: RecordSample,
) -> Result<PairedSample<'a>> {
    let (mut records, mut versions, mut root) = (HashMap::new(), HashMap::new(), None);
    match record_sample {
        RecordSample::Keyed(documents) => {
            for document in documents {
                versions.insert(document.id.clone(), document.stamp.version);
                records.extend(document.body.ok().map(|body| (document.id, body)));
            }
        }
        RecordSample::Candidates { candidates, document_field } => {
            records = choose_id(draft, index_sample, candidates)?;
            root = choose_root(index_sample, &records, document_field.as_deref());
        }
    }
    let to_pair = |copy: &'a SampledCopy| {
        let record = records.get(&copy.id)?.clone();
        let (document, record_fields) = match &root {
            None => (record.clone(), FlatDocument::from_json(&record)),
            Some(root) => {
                let (_, document) =
                    list_object_members(&record).into_iter().find(|(other, _)| other == root)?;
                let mut fields = FlatDocument::from_json(&document).with_prefix(&root.name);
                fields.0.extend(FlatDocument::from_json(&record).without_field(&root.name).0);
                (document, fields)
            }
        };
        let native_version = versions.get(&copy.id).copied().flatten();
        Some(DocumentPair { copy, record, document, record_fields, native_version })
    };
    Ok(PairedSample { index_sample, pairs: index_sample.copies.iter().filter_map(to_pair).collect(), root })
}

/// Several columns of small integers can all contain the ids, so this chooses the one whose records have the most
/// values in common with the copies. Returns its records by id.
fn choose_id(
    draft: &mut Draft,
    IndexSample { copies, model, .. }: &IndexSample,
    candidates: Vec<IdCandidate>,
) -> Result<HashMap<String, Bytes>> {
    let compute_score = |candidate: &IdCandidate| -> usize {
        let score_copy = |copy| Some(1 + count_shared_values(copy, candidate.records.get(&copy.id)?));
        copies.iter().filter_map(score_copy).sum()
    };
    let mismatch = match copies.first() {
        Some(copy) => {
            format!("no column or field of the source contains the index's ids, such as `{}`", copy.id)
        }
        None => "the index is empty, so it has no ids to search for".to_owned(),
    };
    let best = candidates.into_iter().rev().max_by_key(|each| (compute_score(each), each.is_unique));
    let usable = best.filter(|best| best.is_unique || !best.records.is_empty());
    let Some(IdCandidate { name, records, .. }) = usable else {
        if draft.is_explicit("source.id") {
            return Ok(HashMap::new());
        }
        let advice = format!(
            "Set source.id to the column or field that contains the ids. {}",
            model.missing_id_advice
        );
        return Err(Error::job("source.id", mismatch).with_advice(advice.trim_end()));
    };
    let fraction = format_sample_fraction(records.len() as u64, copies.len() as u64);
    if records.is_empty() {
        let todo = format!(
            "This is the table's key, but {mismatch}. If the indexer computes its ids, compute them in a `query`."
        );
        draft.set_with_todo("source.id", name, todo);
    } else if is_supermajority(records.len(), copies.len()) {
        draft.set_inferred("source.id", name, format!("It contains the `_id` of {fraction}."));
    } else {
        let todo = format!(
            "Confirm that this is the id. It is the best match, but contains the `_id` of only {fraction}."
        );
        draft.set_with_todo("source.id", name, todo);
    }
    Ok(records)
}

/// Counts the fields of `copy` whose value occurs anywhere in `record`.
fn count_shared_values(copy: &SampledCopy, record: &Bytes) -> usize {
    let texts =
        list_object_members(record).into_iter().filter(|(root, _)| root.is_text).map(|(_, json)| json);
    let fields =
        texts.chain([record.clone()]).flat_map(|json| FlatDocument::from_json(&json).0.into_values());
    let hashes = HashSet::<u64>::from_iter(fields.map(|field| field.hash));
    copy.content.leaves().filter(|(_, field)| hashes.contains(&field.hash)).count()
}

/// Chooses the member that has the most of the copies' fields under the same names. `None` is the record itself.
/// `explicit_name` is `source.document`, if the user set it.
fn choose_root(
    IndexSample { copies, model, .. }: &IndexSample,
    records: &HashMap<String, Bytes>,
    explicit_name: Option<&str>,
) -> Option<DocumentRoot> {
    let mut votes = Votes::default();
    for (copy, record) in copies.iter().filter_map(|copy| Some((copy, records.get(&copy.id)?))) {
        let members = list_object_members(record).into_iter();
        let members = members.filter(|(root, _)| model.has_json_text || !root.is_text);
        for (root, json) in chain([(None, record.clone())], members.map(|(root, json)| (Some(root), json))) {
            if explicit_name.is_some() && root.as_ref().map(|root| root.name.as_str()) != explicit_name {
                continue;
            }
            let fields = FlatDocument::from_json(&json);
            let is_shared = |path, field| fields.get(path).is_some_and(|other| other.is_equivalent(field));
            let match_count = copy.content.leaves().filter(|&(path, field)| is_shared(path, field)).count();
            // A document column is more likely than the row itself if both match equally well.
            let weight = if root.is_some() { 3 } else { 2 };
            votes.add(std::iter::repeat_n(root, weight * match_count + usize::from(explicit_name.is_some())));
        }
    }
    votes.rank_by_count().next()?.0.clone()
}

/// Returns the members of a record that are objects, or strings that begin like one.
fn list_object_members(record: &[u8]) -> Vec<(DocumentRoot, Bytes)> {
    let mut parser = Parser::default();
    let members = parser.parse(record).into_iter().flat_map(|root| root.members());
    let objects = members.filter(|(_, value)| value.bytes().trim_ascii_start().starts_with(b"{"));
    let to_member = |(key, value): (Node<'_>, Node<'_>)| {
        let (name, is_text) = (key.to_scalar()?.into_owned(), value.kind() != JsonKind::Object);
        Some((DocumentRoot { name, is_text }, Bytes::from(value.bytes().into_owned())))
    };
    objects.filter_map(to_member).collect()
}
