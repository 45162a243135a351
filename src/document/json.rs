//! A flat index of the values in a JSON text.
//!
//! A comparison needs the exact digits of every number, and a repair needs the exact bytes of every value.
//! `serde_json` provides those only through `RawValue`, which parses the text again at each nesting level.
//! This parser reads the text once, copies nothing and does not recurse. Tests verify that it accepts the same
//! grammar as `serde_json`. It does not validate UTF-8.

use std::borrow::Cow;

use serde::Deserializer;

/// A larger document is unreadable. Above Couchbase's limit of 20 MiB, and below the index's request limit of 100 MB.
pub const MAX_BYTES: usize = 32 << 20;
/// A deeper document is unreadable. Ten times the index's default limit on mapping depth.
pub const MAX_NESTING: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JsonKind {
    Null,
    True,
    False,
    Number,
    /// A string without escapes.
    Text,
    EscapedText,
    Array,
    Object,
}

#[derive(Clone, Copy, Debug)]
struct Token {
    start: u32,
    end: u32,
    /// The number of tokens in this value, including this one.
    span: u32,
    /// The depth of nested arrays and objects, including this one.
    nesting: u16,
    kind: JsonKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("not valid JSON at byte {0}")]
pub struct InvalidJson(pub usize);

/// Buffers that are reused across texts.
#[derive(Default)]
pub struct Parser {
    tokens: Vec<Token>,
    open: Vec<usize>,
}

impl Parser {
    pub fn parse<'a>(&'a mut self, text: &'a [u8]) -> Result<Node<'a>, InvalidJson> {
        self.parse_with_callback(text, |_, _| ())
    }

    /// Returns `None` for invalid JSON, and for JSON that is nested too deeply for recursive traversal.
    pub fn parse_traversable<'a>(&'a mut self, text: &'a [u8]) -> Option<Node<'a>> {
        self.parse(text).ok().filter(|root| root.nesting() <= MAX_NESTING)
    }

    /// Passes each array or object in the array at `path` to `visit` as soon as it is parsed, and omits it from the
    /// result. A page of documents is therefore never in memory as tokens, which are larger than its text.
    pub fn parse_each<'a>(
        &'a mut self,
        text: &'a [u8],
        path: &[&str],
        mut visit: impl FnMut(Node<'_>),
    ) -> Result<Node<'a>, InvalidJson> {
        self.parse_with_callback(text, |Self { tokens, open }, closed| {
            let is_step = |(pair, key): (&[usize], &&str)| {
                let name = Node { text, tokens: &tokens[pair[1] - 1..] };
                tokens[pair[0]].kind == JsonKind::Object && *name.bytes() == *key.as_bytes()
            };
            if open.len() == path.len() + 1
                && tokens[open[path.len()]].kind == JsonKind::Array
                && open.windows(2).zip(path).all(is_step)
            {
                visit(Node { text, tokens: &tokens[closed..] });
                tokens.truncate(closed);
            }
        })
    }

    /// Calls `on_close` with the token of each array or object that has just ended.
    fn parse_with_callback<'a>(
        &'a mut self,
        text: &'a [u8],
        mut on_close: impl FnMut(&mut Self, usize),
    ) -> Result<Node<'a>, InvalidJson> {
        self.tokens.clear();
        self.open.clear();
        u32::try_from(text.len()).map_err(|_| InvalidJson(u32::MAX as usize))?;
        let mut offset = skip_whitespace(text, 0);
        let mut in_object = false;
        loop {
            if in_object {
                offset = skip_whitespace(text, self.parse_string(text, offset)?);
                offset = skip_whitespace(text, expect_literal(text, offset, b":")?);
            }
            offset = match text.get(offset) {
                Some(b'"') => self.parse_string(text, offset)?,
                Some(b'-' | b'0'..=b'9') => {
                    self.push(JsonKind::Number, offset, find_number_end(text, offset)?)
                }
                Some(b'n') => self.push(JsonKind::Null, offset, expect_literal(text, offset, b"null")?),
                Some(b't') => self.push(JsonKind::True, offset, expect_literal(text, offset, b"true")?),
                Some(b'f') => self.push(JsonKind::False, offset, expect_literal(text, offset, b"false")?),
                Some(&opener @ (b'{' | b'[')) => {
                    in_object = opener == b'{';
                    self.open.push(self.tokens.len());
                    self.push(if in_object { JsonKind::Object } else { JsonKind::Array }, offset, offset);
                    offset = skip_whitespace(text, offset + 1);
                    if !matches!(text.get(offset), Some(b'}' | b']')) {
                        continue;
                    }
                    offset
                }
                _ => return Err(InvalidJson(offset)),
            };
            // After a value, closes containers until a comma or the end of the text.
            loop {
                offset = skip_whitespace(text, offset);
                match (text.get(offset), self.open.last()) {
                    (Some(b','), Some(_)) => break,
                    (Some(&closer), Some(&open)) if closer == if in_object { b'}' } else { b']' } => {
                        offset += 1;
                        in_object = self.close(open, offset);
                        on_close(self, open);
                    }
                    (None, None) => return Ok(Node { text, tokens: &self.tokens }),
                    _ => return Err(InvalidJson(offset)),
                }
            }
            offset = skip_whitespace(text, offset + 1);
        }
    }

    #[inline(always)]
    fn push(&mut self, kind: JsonKind, start: usize, end: usize) -> usize {
        self.tokens.push(Token { start: start as u32, end: end as u32, span: 1, nesting: 0, kind });
        end
    }

    /// Returns whether the parent of the closed container is an object.
    fn close(&mut self, open: usize, end: usize) -> bool {
        self.open.pop();
        let span = (self.tokens.len() - open) as u32;
        let token = &mut self.tokens[open];
        let nesting = token.nesting.saturating_add(1);
        (token.end, token.span, token.nesting) = (end as u32, span, nesting);
        self.open.last().is_some_and(|&parent| {
            let parent = &mut self.tokens[parent];
            parent.nesting = parent.nesting.max(nesting);
            parent.kind == JsonKind::Object
        })
    }

    #[inline(always)]
    fn parse_string(&mut self, text: &[u8], start: usize) -> Result<usize, InvalidJson> {
        let mut offset = expect_literal(text, start, b"\"")?;
        let mut kind = JsonKind::Text;
        loop {
            offset = skip_plain_text(text, offset);
            offset += match text[offset..] {
                [b'"', ..] => return Ok(self.push(kind, start, offset + 1)),
                [b'\\', b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => 2,
                [b'\\', b'u', a, b, c, d, ..] if [a, b, c, d].iter().all(u8::is_ascii_hexdigit) => 6,
                _ => return Err(InvalidJson(offset)),
            };
            kind = JsonKind::EscapedText;
        }
    }
}

#[inline(always)]
fn skip_whitespace(text: &[u8], mut offset: usize) -> usize {
    while matches!(text.get(offset), Some(b' ' | b'\n' | b'\r' | b'\t')) {
        offset += 1;
    }
    offset
}

/// Finds the next quote, backslash or control character, sixteen bytes at a time.
#[inline(always)]
fn skip_plain_text(text: &[u8], mut offset: usize) -> usize {
    use wide::u8x16;
    while let Some(&chunk) = text[offset..].first_chunk::<16>() {
        let chunk = u8x16::from_array(chunk);
        let is = |byte| chunk.simd_eq(u8x16::splat(byte));
        let found = (is(b'"') | is(b'\\') | chunk.min(u8x16::splat(0x1f)).simd_eq(chunk)).to_bitmask();
        if found != 0 {
            return offset + found.trailing_zeros() as usize;
        }
        offset += 16;
    }
    offset + text[offset..].iter().take_while(|byte| !matches!(byte, b'"' | b'\\' | ..0x20)).count()
}

#[inline(always)]
fn expect_literal(text: &[u8], offset: usize, word: &[u8]) -> Result<usize, InvalidJson> {
    if text[offset..].starts_with(word) { Ok(offset + word.len()) } else { Err(InvalidJson(offset)) }
}

fn find_number_end(text: &[u8], start: usize) -> Result<usize, InvalidJson> {
    let digits = |offset: usize| match text[offset..].iter().take_while(|byte| byte.is_ascii_digit()).count()
    {
        0 => Err(InvalidJson(offset)),
        count => Ok(offset + count),
    };
    let mut offset = start + usize::from(text[start] == b'-');
    offset = if text.get(offset) == Some(&b'0') { offset + 1 } else { digits(offset)? };
    if text.get(offset) == Some(&b'.') {
        offset = digits(offset + 1)?;
    }
    if matches!(text.get(offset), Some(b'e' | b'E')) {
        offset = digits(offset + 1 + usize::from(matches!(text.get(offset + 1), Some(b'+' | b'-'))))?;
    }
    Ok(offset)
}

/// One value of a parsed text.
#[derive(Clone, Copy, Debug)]
pub struct Node<'a> {
    text: &'a [u8],
    /// The value's own token, then those inside it.
    tokens: &'a [Token],
}

impl<'a> Node<'a> {
    pub fn kind(self) -> JsonKind {
        self.tokens[0].kind
    }

    pub fn nesting(self) -> usize {
        self.tokens[0].nesting.into()
    }

    /// Returns the value's original text.
    pub fn raw(self) -> &'a [u8] {
        &self.text[self.tokens[0].start as usize..self.tokens[0].end as usize]
    }

    pub fn to_json(self) -> String {
        String::from_utf8_lossy(self.raw()).into_owned()
    }

    /// Like [`Self::bytes`], with invalid UTF-8 replaced.
    pub fn to_string_lossy(self) -> String {
        String::from_utf8_lossy(&self.bytes()).into_owned()
    }

    /// Returns a string's content, or the text of any other value. An unpaired surrogate is kept as WTF-8.
    #[inline]
    pub fn bytes(self) -> Cow<'a, [u8]> {
        let raw = self.raw();
        match self.kind() {
            JsonKind::Text => Cow::Borrowed(&raw[1..raw.len() - 1]),
            JsonKind::EscapedText => unescape(raw).map_or(Cow::Borrowed(raw), Cow::Owned),
            _ => Cow::Borrowed(raw),
        }
    }

    /// Returns a string's content, or the text of a number or a boolean.
    #[inline]
    pub fn to_scalar(self) -> Option<Cow<'a, str>> {
        match (self.kind(), self.bytes()) {
            (JsonKind::Null | JsonKind::Array | JsonKind::Object, _) => None,
            (_, Cow::Borrowed(bytes)) => str::from_utf8(bytes).ok().map(Cow::Borrowed),
            (_, Cow::Owned(bytes)) => String::from_utf8(bytes).ok().map(Cow::Owned),
        }
    }

    /// Parses a number, or a string that holds one.
    pub fn parse_number<T: std::str::FromStr>(self) -> Option<T> {
        self.to_scalar()?.parse().ok()
    }

    /// Iterates over an array's elements. Empty for any other value.
    pub fn elements(self) -> impl Iterator<Item = Node<'a>> {
        self.children(JsonKind::Array)
    }

    /// Iterates over an object's keys and values in text order. Empty for any other value.
    pub fn members(self) -> impl Iterator<Item = (Node<'a>, Node<'a>)> {
        let mut children = self.children(JsonKind::Object);
        std::iter::from_fn(move || children.next().zip(children.next()))
    }

    /// For a duplicate key, returns the last value, as `jsonb` does.
    pub fn get(self, key: &str) -> Option<Node<'a>> {
        self.members().filter(|(name, _)| *name.bytes() == *key.as_bytes()).last().map(|(_, value)| value)
    }

    /// Returns the value at a dotted path. As in the index, `a.b` finds both `{"a": {"b": 1}}` and `{"a.b": 1}`.
    pub fn get_path(self, path: &str) -> Option<Node<'a>> {
        let nested = |(dot, _)| self.get(&path[..dot])?.get_path(&path[dot + 1..]);
        self.get(path).or_else(|| path.match_indices('.').find_map(nested))
    }

    fn children(self, kind: JsonKind) -> impl Iterator<Item = Node<'a>> {
        let mut rest = if self.kind() == kind { &self.tokens[1..] } else { &[] };
        std::iter::from_fn(move || {
            let tokens = rest.split_off(..rest.first()?.span as usize)?;
            Some(Node { text: self.text, tokens })
        })
    }
}

fn unescape(quoted: &[u8]) -> Option<Vec<u8>> {
    struct Bytes;
    impl serde::de::Visitor<'_> for Bytes {
        type Value = Vec<u8>;
        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("a string")
        }
        fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Vec<u8>, E> {
            Ok(bytes.to_vec())
        }
    }
    serde_json::Deserializer::from_slice(quoted).deserialize_bytes(Bytes).ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::document::test_values::{build_seeded_config, generate_value, serialize_randomly};

    fn assert_agrees_with_serde_json(text: &str) {
        let is_valid = serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok();
        assert_eq!(Parser::default().parse(text.as_bytes()).is_ok(), is_valid, "{text}");
    }

    proptest! {
        #![proptest_config(build_seeded_config(4_000))]

        #[test]
        fn accepts_the_token_sequences_that_serde_json_accepts(
            text in r#"(\{|\}|\[|\]|,|:|"a"|"|\\|u00e9|-|0|1|\.|e|\+|true|null| |\n){0,9}"#
        ) {
            assert_agrees_with_serde_json(&text);
        }

        #[test]
        fn accepts_the_damaged_documents_that_serde_json_accepts(
            value in generate_value(), seed: u64, offset: prop::sample::Index, patch in r#"[\]\[{},:"\\0e.\x01-]?"#
        ) {
            let mut text: Vec<char> = serialize_randomly(&value, seed).chars().collect();
            assert_agrees_with_serde_json(&String::from_iter(&text));
            let offset = offset.index(text.len());
            text.splice(offset..=offset, patch.chars());
            assert_agrees_with_serde_json(&String::from_iter(&text));
        }
    }

    #[test]
    fn a_dotted_path_finds_nested_and_flat_keys() {
        let mut parser = Parser::default();
        let root = parser.parse(br#"{"a": {"b.c": {"d": 1}}, "e.f": "x\ny", "g": 1, "g": 2}"#).unwrap();
        assert_eq!(root.get_path("a.b.c.d").unwrap().raw(), b"1");
        assert_eq!(root.get_path("e.f").unwrap().to_scalar().unwrap(), "x\ny");
        assert_eq!(root.get_path("g").unwrap().raw(), b"2");
        assert!(root.get_path("a.b").is_none());
    }

    #[test]
    fn parse_each_visits_the_elements_at_a_path_and_keeps_the_rest() {
        let text = br#"{"a": {"c": [{}], "b": [{"b": [{}]}, [2]]}, "b": [["b", [{}]]], "z": 3}"#;
        let (mut parser, mut seen) = (Parser::default(), Vec::new());
        let rest = parser.parse_each(text, &["a", "b"], |element| seen.push(element.raw().to_vec())).unwrap();
        assert_eq!(seen, [&br#"{"b": [{}]}"#[..], b"[2]"]);
        let lengths = ["a.b", "a.c", "b"].map(|path| rest.get_path(path).unwrap().elements().count());
        assert_eq!(lengths, [0, 1, 1]);
        assert_eq!(rest.get("z").unwrap().raw(), b"3");
    }

    #[test]
    fn nesting_is_measured_without_recursion() {
        let text = "[".repeat(100_000) + &"]".repeat(100_000);
        assert_eq!(Parser::default().parse(text.as_bytes()).unwrap().nesting(), usize::from(u16::MAX));
        assert_eq!(Parser::default().parse(br#"{"a": [[1]], "b": {}}"#).unwrap().nesting(), 3);
    }
}
