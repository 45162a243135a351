//! Selects the Couchbase keys that belong to a job, in a live collection or in a `cbexport` file.

use regex::Regex;

use crate::document::envelope::Envelope;
use crate::error::{Error, Result};

/// The name of a bucket's default scope, and of that scope's default collection.
pub const DEFAULT_NAME: &str = "_default";
/// The prefixes of the internal keys of the connector, Sync Gateway and transactions, sorted.
const SYSTEM_PREFIXES: [&str; 3] = ["_connector:", "_sync:", "_txn:"];
/// The prefix of the connector's checkpoints, the only keys that it skips without a rule.
const CONNECTOR_PREFIX: &str = "_connector:cbes:";
pub const MAX_KEY_BYTES: usize = 250;

#[derive(Clone, Debug)]
pub struct KeyFilter {
    prefix: String,
    include: Option<Regex>,
    exclude: Option<Regex>,
    /// Keys with these prefixes are never listed. They are sorted, and none is a prefix of another.
    skipped_prefixes: Vec<&'static str>,
}

/// The half-open range `start..end`. Keys are ordered by their bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyRange {
    pub start: String,
    pub end: Option<String>,
}

impl KeyFilter {
    /// `table` is the job table that contains the three settings, for error messages.
    pub fn new(
        table: &str,
        prefix: Option<&str>,
        include: Option<&str>,
        exclude: Option<&str>,
    ) -> Result<Self> {
        let compile_regex = |key: &str, pattern: Option<&str>| {
            // The pattern is first compiled alone, because `a)|(b` would escape the anchors.
            let compile_anchored =
                |pattern| Regex::new(pattern).and_then(|_| Regex::new(&format!("^(?:{pattern})$")));
            pattern.map(compile_anchored).transpose().map_err(|error| {
                let cause = error.to_string();
                let cause = cause.lines().last().unwrap_or_default().trim_start_matches("error: ");
                Error::job(&format!("{table}.{key}"), format!("invalid regular expression: {cause}"))
                    .with_advice("Correct its syntax. Lookaround and backreferences are not supported.")
            })
        };
        Ok(Self {
            prefix: prefix.unwrap_or_default().to_owned(),
            include: compile_regex("key_regex", include)?,
            exclude: compile_regex("exclude_key_regex", exclude)?,
            skipped_prefixes: SYSTEM_PREFIXES.to_vec(),
        })
    }

    /// With the connector's envelope, system keys are documents unless the job excludes them.
    pub fn with_envelope(self, envelope: Option<&Envelope>) -> Self {
        if envelope.is_none() {
            return self;
        }
        // `init` writes each ignored prefix as an alternative of the form `prefix.*`.
        let is_excluded = |prefix: &&str| {
            self.exclude.as_ref().is_some_and(|exclude| {
                let pattern = exclude.as_str().trim_start_matches("^(?:").trim_end_matches(")$");
                exclude.is_match(prefix)
                    && pattern.split('|').any(|alternative| alternative.strip_suffix(".*") == Some(prefix))
            })
        };
        let excluded = SYSTEM_PREFIXES[1..].iter().copied().filter(is_excluded);
        let skipped_prefixes = [CONNECTOR_PREFIX].into_iter().chain(excluded).collect();
        Self { skipped_prefixes, ..self }
    }

    /// Stored ledgers contain the hash of this text, so its format must not change.
    pub fn format_identity(&self) -> String {
        let [include, exclude] = [&self.include, &self.exclude].map(|regex| {
            regex.as_ref().map_or("None".to_owned(), |regex| format!("Some(Regex({:?}))", regex.as_str()))
        });
        format!("Keys {{ prefix: {:?}, only: {include}, except: {exclude} }}", self.prefix)
    }

    /// Returns the range from `key` to the end of its range in [`Self::get_ranges`], so that a partial index
    /// that covers the job also covers the result.
    pub fn get_range_from(&self, key: &str) -> KeyRange {
        let mut ends = self.get_ranges().into_iter().filter_map(|range| range.end);
        KeyRange { start: key.to_owned(), end: ends.find(|end| key < end.as_str()) }
    }

    /// Returns the ranges that contain every non-UTF-8 key whose lossy decoding is `key`.
    pub fn get_ranges_of_lossy_key(&self, key: &str) -> Vec<KeyRange> {
        let valid_prefix = key.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default();
        let intersect = |range: KeyRange| KeyRange {
            start: range.start.max(format!("{valid_prefix}\u{7f}")),
            end: range.end.into_iter().chain(get_prefix_upper_bound(valid_prefix)).min(),
        };
        let ranges = self.get_ranges().into_iter().map(intersect);
        ranges.filter(|range| range.end.as_ref().is_none_or(|end| range.start < *end)).collect()
    }

    pub fn contains(&self, key: &str) -> bool {
        ((1..=MAX_KEY_BYTES).contains(&key.len()) || is_lossy(key))
            // An empty `String` has a dangling pointer, on which glibc's AVX-512 `memcmp` is very slow.
            && (self.prefix.is_empty() || key.starts_with(&self.prefix))
            && !self.skipped_prefixes.iter().any(|prefix| key.starts_with(prefix))
            && self.include.as_ref().is_none_or(|include| include.is_match(key))
            && !self.exclude.as_ref().is_some_and(|exclude| exclude.is_match(key))
    }

    /// Whether the ranges contain only selected keys, so that the server can count them.
    pub fn has_exact_ranges(&self) -> bool {
        self.include.is_none() && self.exclude.is_none()
    }

    pub fn is_unfiltered(&self) -> bool {
        self.prefix.is_empty() && self.has_exact_ranges()
    }

    /// Returns the range of `prefix` without the system keys, of which Sync Gateway can store millions.
    pub fn get_ranges(&self) -> Vec<KeyRange> {
        let (mut ranges, mut start) = (Vec::new(), self.prefix.clone());
        for &skipped_prefix in &self.skipped_prefixes {
            if self.prefix.starts_with(skipped_prefix) {
                return Vec::new();
            }
            if let Some(upper_bound) =
                get_prefix_upper_bound(skipped_prefix).filter(|_| skipped_prefix.starts_with(&self.prefix))
            {
                ranges.push(KeyRange {
                    start: std::mem::replace(&mut start, upper_bound),
                    end: Some(skipped_prefix.into()),
                });
            }
        }
        ranges.push(KeyRange { start, end: get_prefix_upper_bound(&self.prefix) });
        ranges
    }
}

pub fn get_default_name() -> String {
    DEFAULT_NAME.to_owned()
}

/// Whether `key` may be the lossy decoding of a non-UTF-8 key, with U+FFFD in place of the invalid bytes.
pub fn is_lossy(key: &str) -> bool {
    !key.is_ascii() && key.contains(char::REPLACEMENT_CHARACTER)
}

/// Returns the smallest string greater than all that start with `prefix`. UTF-8 byte order is code point order.
fn get_prefix_upper_bound(prefix: &str) -> Option<String> {
    prefix.char_indices().rev().find_map(|(offset, last)| {
        let next = (last..=char::MAX).nth(1)?;
        Some(format!("{}{next}", &prefix[..offset]))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::document::test_values::build_seeded_config;

    const KEY_FRAGMENTS: &str = "(_|_sync:|_sync|_txn:|_connector:|;|a|b|\u{d7ff}|\u{e000}|\u{10ffff})";

    proptest! {
        #![proptest_config(build_seeded_config(2_000))]

        #[test]
        fn a_selected_key_is_in_exactly_one_range_and_any_other_key_in_none(
            prefix in prop::collection::vec(KEY_FRAGMENTS, 0..3), key in prop::collection::vec(KEY_FRAGMENTS, 1..4)
        ) {
            let (key_filter, key) = (KeyFilter::new("source", Some(&prefix.concat()), None, None).unwrap(), key.concat());
            let contains_key = |range: &&KeyRange| range.start <= key && range.end.as_ref().is_none_or(|end| key < *end);
            prop_assert_eq!(key_filter.get_ranges().iter().filter(contains_key).count(), usize::from(key_filter.contains(&key)));
        }
    }

    #[test]
    fn the_identity_has_the_format_of_stored_ledgers() {
        let key_filter = KeyFilter::new("source", Some("p"), Some(r"p\d"), None).unwrap();
        assert_eq!(
            key_filter.format_identity(),
            r#"Keys { prefix: "p", only: Some(Regex("^(?:p\\d)$")), except: None }"#
        );
    }

    #[test]
    fn a_regular_expression_must_match_the_whole_key() {
        let key_filter = KeyFilter::new("source", None, Some("a|b[0-9]+"), Some("b7")).unwrap();
        let is_selected =
            ["a", "ab", "b12", "b1x", "xb1", "b7", "b77", "a\n"].map(|key| key_filter.contains(key));
        assert_eq!(is_selected, [true, false, true, false, false, false, true, false]);
        assert!(KeyFilter::new("source", None, Some("a)|(b"), None).is_err());
    }
}
