//! A document as a map of dotted paths, so that `init` and `check` can compare two documents field by field.

use indexmap::IndexMap;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::document::MAX_NESTING;
use crate::document::canonical::{encode_canonical, parse_instant};
use crate::document::json::{JsonKind, Node, Parser};
use crate::document::paths::{PathRules, is_within};
use crate::model::stamp::{SharedStamps, Stamp};
use crate::util::time::Timestamp;

/// A document with more paths than this uses its keys as data, so further paths add no information.
const MAX_PATHS: usize = 2_000;
/// The maximum length of an id, a routing, a stamp or an index name.
const MAX_TEXT_BYTES: usize = 512;

/// The fields by path, in document order.
#[derive(Clone, Debug, Default)]
pub struct FlatDocument(pub IndexMap<String, FlatField>);

#[derive(Clone, Debug)]
pub struct FlatField {
    pub kind: JsonKind,
    /// The hash of the canonical form. A path through an array has one hash for all its values.
    pub hash: u64,
    /// Set for a scalar of at most `MAX_TEXT_BYTES` that is outside any array.
    pub text: Option<String>,
    pub time: Option<Timestamp>,
    pub has_children: bool,
    pub is_in_array: bool,
}

impl FlatDocument {
    /// Returns an empty document unless `json` is an object within the nesting limit.
    pub fn from_json(json: &[u8]) -> Self {
        let (mut document, mut parser) = (Self::default(), Parser::default());
        if let Some(root) = parser.parse(json).ok().filter(|root| root.nesting() <= MAX_NESTING) {
            document.add_members(root, "", false);
        }
        document
    }

    pub fn get(&self, path: &str) -> Option<&FlatField> {
        self.0.get(path)
    }

    pub fn leaves(&self) -> impl Iterator<Item = (&str, &FlatField)> {
        self.0.iter().filter(|(_, field)| !field.has_children).map(|(path, field)| (path.as_str(), field))
    }

    pub fn top_level_names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str).filter(|path| !path.contains('.'))
    }

    /// Returns the fields of the object at `name`, with paths relative to it.
    pub fn strip_prefix(&self, name: &str) -> Self {
        self.map_paths(|path| Some(path.strip_prefix(name)?.strip_prefix('.')?.to_owned()))
    }

    /// The inverse of [`Self::strip_prefix`].
    pub fn with_prefix(&self, name: &str) -> Self {
        self.map_paths(|path| Some(format!("{name}.{path}")))
    }

    pub fn without_field(&self, name: &str) -> Self {
        self.map_paths(|path| (!is_within(path, name)).then(|| path.to_owned()))
    }

    fn map_paths(&self, map_path: impl Fn(&str) -> Option<String>) -> Self {
        Self(self.0.iter().filter_map(|(path, field)| Some((map_path(path)?, field.clone()))).collect())
    }

    pub fn find_paths_with_value(&self, text: &str) -> impl Iterator<Item = &str> {
        self.leaves().filter(move |(_, field)| field.text.as_deref() == Some(text)).map(|(path, _)| path)
    }

    fn add_members(&mut self, object: Node<'_>, prefix: &str, is_in_array: bool) {
        for (key, value) in object.members() {
            if self.0.len() < MAX_PATHS {
                self.add(format!("{prefix}{}", String::from_utf8_lossy(&key.bytes())), value, is_in_array);
            }
        }
    }

    fn add(&mut self, path: String, value: Node<'_>, is_in_array: bool) {
        let short_value = (!is_in_array && value.raw().len() <= MAX_TEXT_BYTES).then_some(value);
        let field = self.0.entry(path.clone()).or_insert_with(|| FlatField {
            kind: value.kind(),
            hash: 0,
            text: short_value.and_then(|value| value.to_scalar()).map(String::from),
            time: short_value.and_then(parse_plausible_time),
            has_children: false,
            is_in_array,
        });
        field.hash = xxh3_64_with_seed(&encode_canonical(value, &PathRules::default()), field.hash);
        let objects =
            Vec::from_iter(value.elements().chain([value]).filter(|inner| inner.members().next().is_some()));
        field.has_children |= !objects.is_empty();
        for object in objects {
            self.add_members(object, &format!("{path}."), is_in_array || value.kind() == JsonKind::Array);
        }
    }
}

impl FlatField {
    /// Returns true for the same value, or the same time in another format.
    pub fn is_equivalent(&self, other: &Self) -> bool {
        self.hash == other.hash || self.is_same_time(other)
    }

    /// Returns true for the same time, even if one side has rounded or truncated it.
    pub fn is_same_time(&self, other: &Self) -> bool {
        let to_stamp = |field: &Self| Stamp { version: None, updated_at: field.time };
        SharedStamps { version: false, updated_at: true }.nearly_agree(to_stamp(self), to_stamp(other))
            == Some(true)
    }

    pub fn as_integer(&self) -> Option<u64> {
        self.text.as_deref()?.parse().ok()
    }
}

/// Any integer parses as epoch seconds or milliseconds, so only times from 1990 to 2100 are accepted.
fn parse_plausible_time(value: Node<'_>) -> Option<Timestamp> {
    let time = parse_instant(value)?.normalize_update_time();
    (631_152_000_000..4_102_444_800_000).contains(&time.0).then_some(time)
}
