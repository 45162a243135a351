//! Finds the time values in a document, and reformats them for a write.

use std::collections::BTreeMap;

use super::json::{JsonKind, Node};
use super::paths::{PathRules, Rule};
use crate::util::time::format::TimeFormat;
use crate::util::time::style::TimeStyle;

/// By dotted path. A field without an entry keeps the source's format, if the mapping accepts it.
pub type TimeStyles = BTreeMap<String, TimeStyle>;

pub struct TimeValue<'a> {
    pub path: String,
    pub value: Node<'a>,
    pub format: &'a TimeFormat,
}

/// Returns each string and number in a field that holds instants, in text order.
pub fn list_times<'a>(document: Node<'a>, paths: &'a PathRules) -> Vec<TimeValue<'a>> {
    let mut times = Vec::new();
    collect_times(document, paths, "", &mut times);
    times
}

fn collect_times<'a>(value: Node<'a>, paths: &'a PathRules, path: &str, times: &mut Vec<TimeValue<'a>>) {
    match value.kind() {
        JsonKind::Array => value.elements().for_each(|element| collect_times(element, paths, path, times)),
        JsonKind::Object => {
            for (key, member) in value.members() {
                let (paths, dot) = (paths.get_child(&key.bytes()), if path.is_empty() { "" } else { "." });
                let has_times = paths.has_rule(Rule::Instant) || paths.has_rule_below(Rule::Instant);
                if has_times && !paths.has_rule(Rule::Ignored) {
                    collect_times(member, paths, &format!("{path}{dot}{}", key.to_string_lossy()), times);
                }
            }
        }
        JsonKind::Number | JsonKind::Text if paths.has_rule(Rule::Instant) => {
            times.push(TimeValue { path: path.to_owned(), value, format: &paths.time_format });
        }
        _ => {}
    }
}

/// Returns the document with each time in the indexer's format, or `None` if nothing changes.
pub fn reformat_times(document: Node<'_>, paths: &PathRules, styles: &TimeStyles) -> Option<Vec<u8>> {
    let (mut output, mut rest) = (Vec::new(), document.raw());
    for TimeValue { path, value, format } in list_times(document, paths) {
        let formatted = str::from_utf8(value.raw()).ok().and_then(|json| match styles.get(&path) {
            Some(style) => style.convert(json, format),
            None => TimeStyle::find_required(json, format)?.convert(json, format),
        });
        let Some(formatted) = formatted else { continue };
        let start = value.raw().as_ptr().addr() - rest.as_ptr().addr();
        output.extend_from_slice(&rest[..start]);
        output.extend_from_slice(formatted.as_bytes());
        rest = &rest[start + value.raw().len()..];
    }
    (!output.is_empty()).then(|| [&output, rest].concat())
}
