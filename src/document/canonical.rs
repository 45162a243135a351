//! The canonical encoding of a JSON value, and its hash. `docs/comparison.md` specifies the bytes.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_128;

use super::envelope::is_metadata;
use super::json::{JsonKind, Node};
use super::paths::{PathRules, Rule};
use crate::util::time::Timestamp;

/// Increase this with any change to the encoding. That invalidates every stored ledger.
pub const CANONICAL_FORM_VERSION: u32 = 1;

/// XXH3-128 of a document's canonical form and its routing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint(pub [u8; 16]);

impl Fingerprint {
    pub fn compute(
        document: Node<'_>,
        routing: Option<&str>,
        paths: &PathRules,
        buffer: &mut Vec<u8>,
    ) -> Self {
        buffer.clear();
        write_value(document, paths, buffer);
        if let Some(routing) = routing {
            write_string(routing.as_bytes(), buffer);
        }
        Self(xxh3_128(buffer).to_be_bytes())
    }

    /// Returns the form that the gate stores.
    pub fn to_hex(self) -> String {
        format!("{:032x}", u128::from_be_bytes(self.0))
    }
}

pub fn encode_canonical(node: Node<'_>, paths: &PathRules) -> Vec<u8> {
    let mut form = Vec::new();
    write_value(node, paths, &mut form);
    form
}

pub fn parse_instant(node: Node<'_>) -> Option<Timestamp> {
    Timestamp::parse(&node.to_scalar()?)
}

/// Whether the member is compared. An object that has only uncompared fields is not compared either.
/// Otherwise `ignore = ["meta.seen"]` would make `meta` itself a difference.
pub fn is_compared(value: Node<'_>, paths: &PathRules) -> bool {
    let has_only_uncompared = || {
        value.kind() == JsonKind::Object
            && value.members().all(|(key, value)| !is_compared(value, paths.get_child(&key.bytes())))
    };
    !(paths.has_rule(Rule::Ignored)
        || is_volatile(value, paths)
        || paths.has_uncompared_below() && has_only_uncompared())
}

pub fn is_volatile(value: Node<'_>, paths: &PathRules) -> bool {
    paths.has_rule(Rule::Volatile) || paths.has_rule(Rule::Metadata) && is_metadata(value, paths)
}

fn write_value(node: Node<'_>, paths: &PathRules, out: &mut Vec<u8>) {
    if paths.has_rule(Rule::Instant)
        && let Some(Timestamp(millis)) =
            node.to_scalar().and_then(|text| paths.time_format.read_timestamp(&text))
    {
        out.push(b'@');
        return out.extend(millis.to_be_bytes());
    }
    match node.kind() {
        JsonKind::Null => out.push(b'n'),
        JsonKind::True => out.push(b't'),
        JsonKind::False => out.push(b'f'),
        JsonKind::Number => write_number(node.raw(), out),
        JsonKind::Text | JsonKind::EscapedText => write_string(&node.bytes(), out),
        JsonKind::Array => {
            out.push(b'[');
            node.elements().for_each(|element| write_value(element, paths, out));
            out.push(b']');
        }
        JsonKind::Object => write_object(node, paths, out),
    }
}

#[inline(never)]
fn write_object(node: Node<'_>, paths: &PathRules, out: &mut Vec<u8>) {
    let mut members = SmallVec::<[(Cow<'_, [u8]>, Node<'_>); 16]>::new();
    // An integer made of a key's first bytes and its position sorts several times faster than the key.
    let mut order = SmallVec::<[u128; 16]>::new();
    for (key, value) in node.members() {
        let key = key.bytes();
        order.push(u128::from(get_key_prefix(&key)) << 64 | members.len() as u128);
        members.push((key, value));
    }
    let (members, order) = (&members[..], &mut order[..]);
    let member = |rank: &u128| &members[*rank as u64 as usize];
    let have_one_prefix = |a: &u128, b: &u128| a >> 64 == b >> 64;
    order.sort_unstable();
    for ties in order.chunk_by_mut(have_one_prefix).filter(|ties| ties.len() > 1) {
        ties.sort_by_key(|rank| &member(rank).0);
    }
    out.push(b'{');
    for same_key in order.chunk_by(|a, b| have_one_prefix(a, b) && member(a).0 == member(b).0) {
        let (key, value) = member(&same_key[same_key.len() - 1]);
        let paths = paths.get_child(key);
        match value.kind() {
            // Fast path for the most common members, which saves two calls.
            JsonKind::Text if paths.is_empty() => {
                [&key[..], &value.bytes()].into_iter().for_each(|text| write_string(text, out))
            }
            _ if is_compared(*value, paths) => {
                write_string(key, out);
                write_value(*value, paths, out);
            }
            _ => {}
        }
    }
    out.push(b'}');
}

fn get_key_prefix(key: &[u8]) -> u64 {
    let short = || {
        key.iter().zip((0..8).rev()).fold(0, |sum, (&byte, position)| sum | u64::from(byte) << (8 * position))
    };
    key.first_chunk().map_or_else(short, |bytes| u64::from_be_bytes(*bytes))
}

#[inline]
fn write_string(bytes: &[u8], out: &mut Vec<u8>) {
    let [a, b, c, d] = (bytes.len() as u32).to_be_bytes();
    out.extend_from_slice(&[b's', a, b, c, d]);
    out.extend_from_slice(bytes);
}

/// Writes the significant digits and a power of ten: `-1.50e2` becomes `#-15e1;`.
fn write_number(raw: &[u8], out: &mut Vec<u8>) {
    out.push(b'#');
    let (mantissa, exponent) = match raw.iter().position(|byte| byte | 0x20 == b'e') {
        Some(e) => (&raw[..e], str::from_utf8(&raw[e + 1..]).ok().and_then(|text| text.parse::<i32>().ok())),
        None => (raw, Some(0)),
    };
    let is_significant = |byte: &u8| matches!(byte, b'1'..=b'9');
    match (mantissa.iter().position(is_significant), mantissa.iter().rposition(is_significant), exponent) {
        (Some(first), Some(last), Some(exponent)) => {
            if raw[0] == b'-' {
                out.push(b'-');
            }
            out.extend(mantissa[first..=last].iter().filter(|&&byte| byte != b'.'));
            let point = mantissa.iter().position(|&byte| byte == b'.').unwrap_or(mantissa.len());
            let shift = point as i64 - last as i64 - i64::from(last < point);
            out.push(b'e');
            out.extend(itoa::Buffer::new().format(i64::from(exponent) + shift).as_bytes());
        }
        // No system stores a number whose exponent exceeds 32 bits, so its text is used unchanged.
        (Some(_), _, None) => out.extend(raw),
        _ => out.push(b'0'),
    }
    out.push(b';');
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::document::json::Parser;
    use crate::document::test_values::{build_seeded_config, generate_value, serialize_randomly};

    fn hash_text(text: &str, paths: &PathRules) -> Fingerprint {
        Fingerprint::compute(Parser::default().parse(text.as_bytes()).unwrap(), None, paths, &mut Vec::new())
    }

    fn have_equal_hashes(a: &str, b: &str) -> bool {
        hash_text(a, &PathRules::default()) == hash_text(b, &PathRules::default())
    }

    proptest! {
        #![proptest_config(build_seeded_config(2_000))]

        #[test]
        fn two_serializations_of_one_value_have_the_same_hash(value in generate_value(), one: u64, other: u64) {
            prop_assert!(have_equal_hashes(&serialize_randomly(&value, one), &serialize_randomly(&value, other)));
        }

        #[test]
        fn different_values_hash_differently(a in generate_value(), b in generate_value(), seed: u64) {
            prop_assert_eq!(have_equal_hashes(&serialize_randomly(&a, seed), &serialize_randomly(&b, seed)), a == b);
        }

        #[test]
        fn a_minimal_change_alters_the_hash(value in generate_value(), seed: u64) {
            prop_assert!(!have_equal_hashes(&serialize_randomly(&value, seed), &serialize_randomly(&value.mutate_leaf(seed), seed)));
        }
    }

    #[test]
    fn the_encoding_matches_the_specification() {
        let text = br#"{"b": [-1.50e2, 0.0, null], "a": "\u00e9"}"#;
        let form = encode_canonical(Parser::default().parse(text).unwrap(), &PathRules::default());
        assert_eq!(form, b"{s\0\0\0\x01as\0\0\0\x02\xc3\xa9s\0\0\0\x01b[#-15e1;#0;n]}");
    }

    /// `tests/fingerprints/fingerprint.py` is an independent implementation that checks the same vectors.
    #[test]
    fn fingerprints_match_the_test_vectors() {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Vector {
            document: String,
            routing: Option<String>,
            uncompared: Vec<String>,
            instants: Vec<String>,
            fingerprint: String,
        }
        let vectors: Vec<Vector> =
            serde_json::from_str(include_str!("../../tests/fingerprints/vectors.json")).unwrap();
        for Vector { document, routing, uncompared, instants, fingerprint } in vectors {
            let (mut paths, mut parser) = (PathRules::default(), Parser::default());
            paths.add(Rule::Ignored, uncompared);
            paths.add(Rule::Instant, instants);
            let root = parser.parse(document.as_bytes()).unwrap();
            let actual = Fingerprint::compute(root, routing.as_deref(), &paths, &mut Vec::new());
            assert_eq!(actual.to_hex(), fingerprint, "{document}");
        }
    }

    #[test]
    fn similar_but_unequal_values_have_different_hashes() {
        for (a, b) in [
            ("9007199254740993", "9007199254740992"),
            ("0.1", "0.10000000000000000001"),
            ("1", r#""1""#),
            ("[1,2]", "[2,1]"),
            ("[1]", "1"),
            (r#"{"a":null}"#, "{}"),
            (r#""a""#, r#""A""#),
            (r#""\ud800""#, r#""\ud801""#),
            ("1e99999999999", "1e99999999998"),
        ] {
            assert!(!have_equal_hashes(a, b), "{a} and {b}");
        }
    }

    #[test]
    fn the_last_duplicate_key_wins() {
        assert!(have_equal_hashes(r#"{"a":1,"b":0,"\u0061":2}"#, r#"{"a":2,"b":-0.0}"#));
    }

    #[test]
    fn uncompared_fields_and_their_otherwise_empty_parents_are_not_hashed() {
        let paths = PathRules::from_paths(Rule::Ignored, ["meta.seen", "parts.rank"]);
        let bare = hash_text(r#"{"parts":[{"a":1}]}"#, &paths);
        assert_eq!(hash_text(r#"{"meta":{"seen":1},"parts":[{"a":1,"rank":2}]}"#, &paths), bare);
        assert_eq!(hash_text(r#"{"meta.seen":1,"parts":[{"a":1}]}"#, &paths), bare);
        assert_ne!(hash_text(r#"{"meta":{"other":1},"parts":[{"a":1}]}"#, &paths), bare);
    }

    #[test]
    fn only_named_fields_are_instants() {
        let paths = PathRules::from_paths(Rule::Instant, ["at"]);
        let hash = |text| hash_text(text, &paths);
        assert_eq!(hash(r#"{"at":"1970-01-01T03:00:01.0009+03:00"}"#), hash(r#"{"at":1000}"#));
        assert_ne!(hash(r#"{"at":"1970-01-01T00:00:01.001Z"}"#), hash(r#"{"at":1000}"#));
        assert_ne!(hash(r#"{"to":"1970-01-01T00:00:01Z"}"#), hash(r#"{"to":1000}"#));
    }
}
