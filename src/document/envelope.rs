//! Reproduces the document that Couchbase's Elasticsearch connector writes.

use std::io::Write;

use serde_json::json;

use super::json::{InvalidJson, JsonKind, Node, Parser};
use super::paths::PathRules;

/// A number with at most this many characters round-trips through a double.
const EXACT_DIGITS: usize = 15;
const METADATA_KEYS: [&str; 10] =
    ["id", "cas", "rev", "revSeqno", "seqno", "vbucket", "vbuuid", "flags", "expiration", "lockTime"];

/// The connector's `docStructure`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub metadata_field: Option<String>,
    /// If false, the content is nested under `doc`.
    pub content_at_top_level: bool,
    pub wrap_counters: bool,
}

/// A Couchbase document's metadata, other than its key and its CAS.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Metadata {
    pub rev_seqno: Option<u64>,
    pub seqno: Option<u64>,
    pub vbucket: Option<usize>,
    pub vbuuid: Option<u64>,
    pub flags: u32,
    pub expiration: u32,
}

impl Envelope {
    /// Returns the path of a content `field` in the indexed copy.
    pub fn get_indexed_path(&self, field: &str) -> String {
        if self.content_at_top_level { field.to_owned() } else { format!("doc.{field}") }
    }

    /// Writes `{"value": n}` and returns true if `body` is a counter and counters are indexed.
    pub fn wrap_counter(&self, body: &[u8], out: &mut Vec<u8>) -> bool {
        let digits = str::from_utf8(body.trim_ascii()).ok().filter(|text| !text.starts_with('+'));
        let count = digits.and_then(|digits| digits.parse::<u64>().ok()).filter(|_| self.wrap_counters);
        count.is_some_and(|count| write!(out, r#"{{"value":{}}}"#, count.cast_signed()).is_ok())
    }

    /// Whether the connector sends a document's bytes unchanged.
    pub fn is_passthrough(&self) -> bool {
        self.content_at_top_level && self.metadata_field.is_none()
    }

    /// Whether a top-level field of a document can have the same name as the metadata field.
    pub fn can_metadata_collide(&self) -> bool {
        self.content_at_top_level && self.metadata_field.is_some()
    }

    /// Writes the envelope without its metadata, which is not compared. The connector parses each decimal as a
    /// double, so a longer decimal is rounded here too. Integers keep every digit.
    pub fn wrap(&self, content: Node<'_>, out: &mut Vec<u8>) {
        let (open, close) = if self.content_at_top_level { ("", "") } else { (r#"{"doc":"#, "}") };
        out.extend_from_slice(open.as_bytes());
        // The connector replaces a null that has the metadata's name.
        let colliding_name = self.metadata_field.as_deref().filter(|_| self.content_at_top_level);
        match colliding_name
            .filter(|name| content.get(name).is_some_and(|value| value.kind() == JsonKind::Null))
        {
            None => write_rounded(content, out),
            Some(name) => {
                out.push(b'{');
                let members = content.members().filter(|(key, _)| *key.bytes() != *name.as_bytes());
                for (index, (key, value)) in members.enumerate() {
                    out.extend(b",".iter().filter(|_| index > 0).chain(key.raw()).chain(b":"));
                    write_rounded(value, out);
                }
                out.push(b'}');
            }
        }
        out.extend_from_slice(close.as_bytes());
    }

    /// Returns the body that a repair writes: `wrapped` plus the metadata that the source provides. As in the
    /// connector, a document field with the metadata's name takes precedence over the metadata.
    pub fn add_metadata(
        &self,
        wrapped: Node<'_>,
        id: &str,
        cas: Option<u64>,
        metadata: Option<&Metadata>,
    ) -> Vec<u8> {
        let mut body = wrapped.raw().to_vec();
        let Some(name) = self.metadata_field.as_deref().filter(|name| wrapped.get(name).is_none()) else {
            return body;
        };
        // The connector writes Java's signed integers, and the index maps them as signed.
        let mut meta = json!({"id": id, "cas": cas.map(u64::cast_signed)});
        if let Some(Metadata { rev_seqno, seqno, vbucket, vbuuid, flags, expiration }) = metadata {
            let rev = |(rev_seqno, cas)| format!("{rev_seqno}-{cas:016x}{expiration:08x}{flags:08x}");
            meta["rev"] = rev_seqno.zip(cas).map(rev).into();
            meta["revSeqno"] = rev_seqno.map(u64::cast_signed).into();
            meta["seqno"] = seqno.map(u64::cast_signed).into();
            meta["vbucket"] = (*vbucket).into();
            meta["vbuuid"] = vbuuid.map(u64::cast_signed).into();
            meta["flags"] = flags.cast_signed().into();
            meta["expiration"] = expiration.cast_signed().into();
            meta["lockTime"] = 0.into();
        }
        meta.as_object_mut().into_iter().for_each(|meta| meta.retain(|_, value| !value.is_null()));
        let comma = if wrapped.members().next().is_some() { "," } else { "" };
        body.pop();
        body.extend(format!("{comma}{}:{meta}}}", json!(name)).bytes());
        body
    }
}

/// Distinguishes the metadata that the connector or a repair wrote from a document field of the same name.
/// A repair may write only some of the keys, and preserves the ignored ones.
pub fn is_metadata(value: Node<'_>, paths: &PathRules) -> bool {
    let is_expected_key = |key: &[u8]| {
        METADATA_KEYS.iter().any(|known| known.as_bytes() == key) || paths.get_child(key).is_uncompared()
    };
    value.get("id").is_some() && value.get("cas").is_some()
        || value.kind() == JsonKind::Object && value.members().all(|(key, _)| is_expected_key(&key.bytes()))
}

/// The connector parses a body's first object, and ignores any bytes after it.
pub fn trim_trailing_bytes<'a>(body: &'a [u8], parser: &mut Parser) -> &'a [u8] {
    let Err(InvalidJson(offset)) = parser.parse(body) else { return body };
    let is_object = |start: &&[u8]| parser.parse(start).is_ok_and(|root| root.kind() == JsonKind::Object);
    body.get(..offset).filter(is_object).unwrap_or(body)
}

fn write_rounded(value: Node<'_>, out: &mut Vec<u8>) {
    let mut rest = value.raw();
    visit_long_decimals(value, &mut |text, double| {
        let start = text.as_ptr().addr() - rest.as_ptr().addr();
        out.extend_from_slice(&rest[..start]);
        out.extend_from_slice(format!("{double:?}").as_bytes());
        rest = &rest[start + text.len()..];
    });
    out.extend_from_slice(rest);
}

/// Visits the decimals in text order.
fn visit_long_decimals<'a>(node: Node<'a>, visit: &mut impl FnMut(&'a [u8], f64)) {
    match node.kind() {
        JsonKind::Object => node.members().for_each(|(_, value)| visit_long_decimals(value, visit)),
        JsonKind::Array => node.elements().for_each(|element| visit_long_decimals(element, visit)),
        JsonKind::Number
            if node.raw().len() > EXACT_DIGITS && node.raw().iter().any(|byte| b".eE".contains(byte)) =>
        {
            if let Some(double) = node.parse_number().filter(|double: &f64| double.is_finite()) {
                visit(node.raw(), double);
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::document::paths::Rule;
    use crate::document::{Projection, ProjectionBuffers};

    fn build_envelope(metadata_field: Option<&str>, content_at_top_level: bool) -> Envelope {
        let metadata_field = metadata_field.map(String::from);
        Envelope { metadata_field, content_at_top_level, wrap_counters: true }
    }

    fn project_body(envelope: Envelope, body: &[u8]) -> Option<String> {
        let projection =
            Projection { envelope: Some(envelope), skips_non_objects: true, ..Projection::default() };
        let mut buffers = ProjectionBuffers::default();
        let projected = projection.project("k", body, &mut buffers).unwrap()?;
        Some(projected.indexed.to_json())
    }

    fn add_test_metadata(body: &str, cas: Option<u64>, metadata: Option<&Metadata>) -> String {
        let mut parser = Parser::default();
        let (envelope, wrapped) =
            (build_envelope(Some("meta"), true), parser.parse(body.as_bytes()).unwrap());
        String::from_utf8(envelope.add_metadata(wrapped, "k\"", cas, metadata)).unwrap()
    }

    #[test]
    fn long_decimals_are_rounded_unless_the_envelope_is_passthrough() {
        let body = r#"{"a": [0.10000000000000001, 1.10], "b": 18446744073709551615, "c": 2.00000000000000000001e30}"#;
        let rounded = r#"{"doc":{"a": [0.1, 1.10], "b": 18446744073709551615, "c": 2e30}}"#;
        assert_eq!(project_body(build_envelope(None, false), body.as_bytes()).unwrap(), rounded);
        assert_eq!(project_body(build_envelope(None, true), body.as_bytes()).unwrap(), body);
    }

    #[test]
    fn only_objects_and_wrapped_counters_are_indexed() {
        let wrapping = || build_envelope(Some("meta"), false);
        assert_eq!(project_body(wrapping(), b"42 ").unwrap(), r#"{"doc":{"value":42}}"#);
        assert_eq!(project_body(wrapping(), b"18446744073709551615").unwrap(), r#"{"doc":{"value":-1}}"#);
        assert_eq!(project_body(Envelope { wrap_counters: false, ..wrapping() }, b"42"), None);
        for body in [&b"-1"[..], b"+1", b"1.5", b"[{}]", b"\"text\"", b"", b"{}\xff", b"{\"a\": \"\xff\"}"] {
            assert_eq!(project_body(wrapping(), body), None);
        }
    }

    #[test]
    fn metadata_is_recognized_with_missing_or_ignored_keys() {
        let paths = PathRules::from_paths(Rule::Ignored, ["seen"]);
        for (text, expected) in [
            (r#"{"id": "k", "cas": 1, "new": 1}"#, true),
            (r#"{"id": "k", "seen": 1}"#, true),
            (r#"{"rev": "1-0", "vbucket": 1}"#, true),
            (r#"{"id": "k", "tag": 1}"#, false),
            ("[]", false),
        ] {
            let actual = is_metadata(Parser::default().parse(text.as_bytes()).unwrap(), &paths);
            assert_eq!(actual, expected, "{text}");
        }
    }

    #[test]
    fn the_metadata_matches_the_connector_format() {
        let metadata = Metadata {
            rev_seqno: Some(3),
            seqno: Some(9),
            vbucket: Some(7),
            vbuuid: Some(u64::MAX),
            flags: 2 << 24,
            expiration: 255,
        };
        let body: serde_json::Value =
            add_test_metadata(r#"{"a": 1}"#, Some((1 << 60) + 1), Some(&metadata)).parse().unwrap();
        let meta = json!({
            "id": "k\"", "cas": (1_u64 << 60) + 1, "rev": "3-1000000000000001000000ff02000000", "revSeqno": 3,
            "seqno": 9, "vbucket": 7, "vbuuid": -1, "flags": 33_554_432, "expiration": 255, "lockTime": 0,
        });
        assert_eq!(body, json!({"a": 1, "meta": meta}));
    }

    #[test]
    fn metadata_omits_unknown_values_and_never_replaces_a_document_field() {
        assert_eq!(add_test_metadata("{ }", None, None), r#"{ "meta":{"id":"k\""}}"#);
        assert_eq!(add_test_metadata(r#"{"meta": 1}"#, Some(5), None), r#"{"meta": 1}"#);
    }
}
