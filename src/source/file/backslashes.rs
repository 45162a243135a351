//! Detects JSON that PostgreSQL's `COPY` wrote in text format, which doubles each backslash.
//!
//! Such a file is often valid JSON with different values: a line break is parsed as a backslash and an `n`. A single
//! record that `COPY` cannot have written proves that the file is plain JSON. Otherwise the indexed copies show
//! which of the two interpretations is correct.

use std::collections::HashSet;

use crate::document::json::{JsonKind, Node, Parser};
use crate::document::{Projection, ProjectionBuffers};
use crate::error::{Error, Result};
use crate::source::index_lookup::IndexLookup;

const MAX_SAMPLE_SIZE: usize = 1_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Escaping {
    PlainJson,
    Doubled,
    /// Records for which [`is_ambiguous`] returns true must not be written.
    Unknown,
}

/// One interpretation of a record.
#[derive(PartialEq, Eq)]
struct Interpretation {
    id: String,
    /// The hash of the projected document, or `None` if the projection excludes it or fails.
    document_hash: Option<u64>,
    /// The hashes of its keys and strings.
    string_hashes: HashSet<u64>,
}

#[derive(Default)]
pub struct EscapingDetector {
    is_plain_json: bool,
    pub has_ambiguous_id: bool,
    /// The JSON and `COPY` interpretations of records for which the two would be indexed differently.
    sample: Vec<[Interpretation; 2]>,
}

impl EscapingDetector {
    /// `record` is valid JSON that contains `id` and `body`.
    pub fn observe_record(&mut self, projection: &Projection, record: &[u8], id: &str, body: Option<&[u8]>) {
        if self.is_plain_json || memchr::memchr(b'\\', record).is_none() {
            return;
        }
        self.is_plain_json = !is_copy_text(record);
        self.has_ambiguous_id |= id.contains('\\');
        if !self.is_plain_json && self.sample.len() < MAX_SAMPLE_SIZE {
            self.sample.extend(body.and_then(|body| interpret_as_json_and_copy(projection, id, body)));
        }
    }

    pub async fn detect_escaping(&self, lookup: &IndexLookup) -> Result<Escaping> {
        if self.is_plain_json || self.sample.is_empty() {
            return Ok(Escaping::PlainJson);
        }
        let (mut escaping, mut parser) = (Escaping::Unknown, Parser::default());
        for sample in self.sample.chunks(100) {
            let ids = HashSet::<&str>::from_iter(
                sample.iter().flatten().map(|interpretation| interpretation.id.as_str()),
            );
            for (id, body) in lookup.get_copies(&Vec::from_iter(ids)).await? {
                let indexed = parser.parse(&body).map(collect_string_hashes).unwrap_or_default();
                let supports = |interpretation: &Interpretation, other: &Interpretation| {
                    let mut distinct = interpretation.string_hashes.difference(&other.string_hashes);
                    interpretation.id == id && (other.id != id || distinct.any(|hash| indexed.contains(hash)))
                };
                if sample.iter().any(|[as_json, as_copy]| supports(as_copy, as_json)) {
                    return Ok(Escaping::Doubled);
                }
                if sample.iter().any(|[as_json, as_copy]| supports(as_json, as_copy)) {
                    escaping = Escaping::PlainJson;
                }
            }
        }
        Ok(escaping)
    }
}

pub fn build_doubled_error() -> Error {
    Error::failed(
        r"the file's backslashes are doubled, as in the text format of psql's \copy and PostgreSQL's COPY",
    )
    .with_advice("Export it with `psql -At -c 'select row_to_json(...) ...' > FILE` instead.")
}

pub fn build_uncertain_error() -> Error {
    Error::failed(
        "every backslash in the export is doubled, as in the output of psql's \\copy, and no indexed copy shows \
         whether that is intended",
    )
    .with_advice(
        "Export it with `psql -At -c 'select ...' > FILE` instead, or set source.trust_backslashes = true if the \
         values are correct.",
    )
}

/// Whether the record would be indexed differently if it were `COPY` text.
pub fn is_ambiguous(projection: &Projection, id: &str, body: &[u8]) -> bool {
    memchr::memchr(b'\\', body).is_some() && interpret_as_json_and_copy(projection, id, body).is_some()
}

/// Whether `text` is valid JSON after the escapes of `COPY` are decoded.
pub fn is_copy_text(text: &[u8]) -> bool {
    decode_copy_text(text).is_some_and(|json| Parser::default().parse(&json).is_ok())
}

/// Returns `None` if `text` has an escape that `COPY` does not write for JSON.
pub fn decode_copy_text(text: &[u8]) -> Option<Vec<u8>> {
    let (mut bytes, mut decoded) = (text.iter().copied(), Vec::with_capacity(text.len()));
    while let Some(byte) = bytes.next() {
        decoded.push(match (byte, (byte == b'\\').then(|| bytes.next())) {
            (_, None | Some(Some(b'\\'))) => byte,
            (_, Some(Some(b'n'))) => b'\n',
            (_, Some(Some(b'r'))) => b'\r',
            (_, Some(Some(b't'))) => b'\t',
            _ => return None,
        });
    }
    Some(decoded)
}

/// Returns `None` if both interpretations would be indexed identically.
fn interpret_as_json_and_copy(projection: &Projection, id: &str, body: &[u8]) -> Option<[Interpretation; 2]> {
    let mut buffers = ProjectionBuffers::default();
    let mut interpret = |id: String, body: &[u8]| {
        let indexed =
            projection.project(&id, body, &mut buffers).ok().flatten().map(|document| document.indexed);
        Interpretation {
            document_hash: indexed.map(|document| xxhash_rust::xxh3::xxh3_64(document.raw())),
            string_hashes: indexed.map(collect_string_hashes).unwrap_or_default(),
            id,
        }
    };
    // Parsing a string of `COPY` text as JSON gives the JSON encoding of the original string.
    let decoded_id = serde_json::from_str(&format!("\"{id}\"")).unwrap_or_else(|_| id.to_owned());
    let interpretations = [interpret(id.to_owned(), body), interpret(decoded_id, &decode_copy_text(body)?)];
    (interpretations[0] != interpretations[1]).then_some(interpretations)
}

fn collect_string_hashes(root: Node<'_>) -> HashSet<u64> {
    let (mut hashes, mut pending) = (HashSet::new(), vec![root]);
    while let Some(node) = pending.pop() {
        if matches!(node.kind(), JsonKind::Text | JsonKind::EscapedText) {
            hashes.insert(xxhash_rust::xxh3::xxh3_64(&node.bytes()));
        }
        pending.extend(node.elements().chain(node.members().flat_map(<[Node<'_>; 2]>::from)));
    }
    hashes
}
