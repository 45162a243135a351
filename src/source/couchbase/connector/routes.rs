//! Computes which keys the connector writes to one index. The first rule that matches a key applies.

use itertools::Itertools;
use regex::Regex;
use serde_json::json;

use super::config::{Rule, build_regex_error, build_rule_error};
use super::index_name::{build_capture_regex, list_alternatives, sanitize_index_name};
use super::key_pattern::{INDEX_GROUP, KeyPattern, anchor_regex, can_match, join_alternatives};
use crate::error::Result;

/// Keys that distinguish a rule that depends on the key from a rule that depends only on the collection.
const SAMPLE_KEYS: [&str; 5] = ["", "k", "0", "K.k::1", "_ é"];

/// The connector's rules, resolved for one collection.
pub struct Routes<'a> {
    /// `scope.collection.`
    qualifier: String,
    routes: Vec<Route<'a>>,
}

struct Route<'a> {
    rule: &'a Rule,
    keys: KeyPattern,
    destination: Destination,
}

#[derive(Clone, PartialEq)]
enum Destination {
    Ignored,
    Index(String),
    /// The index name is the sanitized text that the regex group `index` captures.
    Captured,
}

/// The job settings that select exactly the keys of one index.
pub struct Selection {
    pub prefix: Option<String>,
    pub regex: Option<String>,
    pub exclude_regex: Option<String>,
    /// Set if the other three fields select too many keys.
    pub transform: Option<String>,
}

impl<'a> Routes<'a> {
    pub fn new(rules: &'a [Rule], scope: &str, collection: &str) -> Result<Self> {
        let mut resolved = Self { qualifier: format!("{scope}.{collection}."), routes: Vec::new() };
        for rule in rules {
            for (keys, destination) in resolved.resolve_rule(rule)? {
                if !resolved.routes.iter().any(|earlier| earlier.keys.covers(&keys)) {
                    resolved.routes.push(Route { rule, keys, destination });
                }
            }
        }
        Ok(resolved)
    }

    /// Lists the indices whose names are known from the rules alone.
    pub fn list_named_indices(&self) -> impl Iterator<Item = &str> {
        self.routes.iter().filter_map(|route| match &route.destination {
            Destination::Index(name) => Some(name.as_str()),
            _ => None,
        })
    }

    /// Lists the rules that derive the index name from the key.
    pub fn list_capturing_rules(&self) -> impl Iterator<Item = &'a Rule> {
        self.routes.iter().filter(|route| route.destination == Destination::Captured).map(|route| route.rule)
    }

    pub fn get_rules_for_index(&self, index: &str) -> Vec<&'a Rule> {
        let routes = self.routes.iter().filter(|route| route.get_keys_for_index(index).is_some());
        routes.map(|route| route.rule).collect()
    }

    pub fn writes_to(&self, index: &str) -> bool {
        !self.get_rules_for_index(index).is_empty()
    }

    /// Whether a rule whose `index` setting is `index` may also match keys of another collection.
    pub fn has_rule_for_other_collections(&self, index: &str) -> bool {
        let is_limited_to_collection = |rule: &Rule| match rule.is_regex {
            false => rule.pattern.starts_with(&self.qualifier),
            true => {
                let start = self.qualifier.replace('.', r"\.");
                rule.pattern.trim_start_matches('^').starts_with(&start) && !rule.pattern.contains('|')
            }
        };
        let names_index = |rule: &Rule| rule.index == index && !rule.pattern.contains(INDEX_GROUP);
        self.get_rules_for_index(index)
            .into_iter()
            .any(|rule| names_index(rule) && !(rule.is_qualified && is_limited_to_collection(rule)))
    }

    pub fn select_keys(&self, index: &str) -> Selection {
        let keys = self.routes.iter().map(|route| route.get_keys_for_index(index));
        let matching =
            Vec::from_iter(keys.enumerate().filter_map(|(position, keys)| Some((position, keys?))));
        let considered = &self.routes[..matching.last().map_or(0, |(position, _)| position + 1)];
        let (mut excluded, mut is_exact) = (Vec::new(), true);
        for (position, route) in considered.iter().enumerate() {
            let overlaps = |is_later: bool| {
                matching.iter().any(|(other, keys)| {
                    *other != position && (*other > position) == is_later && keys.may_overlap(&route.keys)
                })
            };
            match (route.get_keys_for_index(index), route.keys.to_regex()) {
                (Some(_), regex) => is_exact &= regex.is_some() && route.destination != Destination::Captured,
                (None, _) if !overlaps(true) => {}
                (None, Some(regex)) if !overlaps(false) => excluded.push(regex),
                // This route overrides a later rule for some keys, and an earlier rule overrides it for others.
                (None, _) => is_exact = false,
            }
        }
        let selects_all = matching.iter().any(|(_, keys)| keys.covers(&KeyPattern::Prefix(String::new())));
        let (prefix, regex) = match &matching[..] {
            _ if selects_all => (None, None),
            [(_, KeyPattern::Prefix(prefix))] => (Some(prefix.clone()), None),
            _ => {
                let regexes: Option<_> = matching.iter().map(|(_, keys)| keys.to_regex()).collect();
                (None, regexes.and_then(join_alternatives))
            }
        };
        let transform = (!is_exact).then(|| {
            let branches = considered.iter().map(|route| self.format_branch(route, index)).join("\n  elif ");
            format!("select($id |\n  if {branches}\n  else false end)\n")
        });
        Selection { prefix, regex, exclude_regex: join_alternatives(excluded), transform }
    }

    /// Formats `CONDITION then RESULT` in jq. The result is true if `route` sends the key to `index`.
    fn format_branch(&self, route: &Route<'_>, index: &str) -> String {
        let is_for_index = route.destination == Destination::Index(index.to_owned());
        let (subject, regex) = match &route.keys {
            KeyPattern::Prefix(prefix) => {
                return format!("startswith({}) then {is_for_index}", json!(prefix));
            }
            KeyPattern::Regex(regex) => (String::new(), regex),
            KeyPattern::Qualified(regex) => (format!("{} + . | ", json!(self.qualifier)), regex),
        };
        let regex = json!(anchor_regex(regex));
        if route.destination != Destination::Captured {
            return format!("({subject}test({regex})) then {is_for_index}");
        }
        let name_regex = json!(anchor_regex(&build_capture_regex(index)));
        format!("({subject}test({regex})) then ({subject}capture({regex}) | .index | test({name_regex}))")
    }

    fn resolve_rule(&self, rule: &Rule) -> Result<Vec<(KeyPattern, Destination)>> {
        let (pattern, qualifier) = (rule.pattern.as_str(), self.qualifier.as_str());
        let destination = match rule.index.as_str() {
            _ if rule.is_ignored => Destination::Ignored,
            _ if rule.is_regex && pattern.contains(INDEX_GROUP) => Destination::Captured,
            "" => {
                return Err(build_rule_error(rule.number, "it has no index")
                    .with_advice("Set `index`, or `ignore = true`."));
            }
            index => Destination::Index(index.to_owned()),
        };
        if !rule.is_regex {
            let rest = pattern.strip_prefix(qualifier).or(qualifier.starts_with(pattern).then_some(""));
            let prefix = if rule.is_qualified { rest } else { Some(pattern) };
            return Ok(Vec::from_iter(
                prefix.map(|prefix| (KeyPattern::Prefix(prefix.to_owned()), destination)),
            ));
        }
        let regex = Regex::new(pattern)
            .and_then(|_| Regex::new(&anchor_regex(pattern)))
            .map_err(|_| build_regex_error(rule.number))?;
        if !rule.is_qualified {
            return Ok(expand_alternatives(pattern)
                .filter(|_| destination == Destination::Captured)
                .unwrap_or_else(|| vec![(KeyPattern::Regex(pattern.to_owned()), destination)]));
        }
        let route_key = |key| {
            let key = format!("{qualifier}{key}");
            Some(match regex.captures(&key)?.name("index").filter(|_| destination == Destination::Captured) {
                Some(name) => Destination::Index(sanitize_index_name(name.as_str())),
                None => destination.clone(),
            })
        };
        Ok(match SAMPLE_KEYS.map(route_key) {
            [Some(first), rest @ ..]
                if pattern.ends_with(".*") && rest.iter().all(|other| other.as_ref() == Some(&first)) =>
            {
                vec![(KeyPattern::Prefix(String::new()), first)]
            }
            _ if can_match(pattern, qualifier.chars().map(|character| vec![character]), true) => {
                vec![(KeyPattern::Qualified(pattern.to_owned()), destination)]
            }
            _ => Vec::new(),
        })
    }
}

impl Route<'_> {
    /// Returns a superset of the keys that this route sends to `index`, or `None` if it sends none.
    fn get_keys_for_index(&self, index: &str) -> Option<KeyPattern> {
        let (Destination::Captured, KeyPattern::Regex(regex) | KeyPattern::Qualified(regex)) =
            (&self.destination, &self.keys)
        else {
            return (self.destination == Destination::Index(index.to_owned())).then(|| self.keys.clone());
        };
        if sanitize_index_name(index) != index {
            return None;
        }
        let Some((before, group, after)) = split_at_index_group(regex) else {
            return Some(self.keys.clone());
        };
        can_match(group, list_alternatives(index), false).then(|| match self.keys {
            KeyPattern::Regex(_) => KeyPattern::Regex([before, &build_capture_regex(index), after].concat()),
            _ => self.keys.clone(),
        })
    }
}

/// Returns the text before, inside and after the group that captures the index name. Returns `None` if the group has
/// a nested group, or if it is repeated, because it then captures only its last repetition.
fn split_at_index_group(regex: &str) -> Option<(&str, &str, &str)> {
    let (before, rest) = regex.split_once(INDEX_GROUP)?;
    let (group, after) = rest.split_once(')')?;
    (!group.contains('(') && Regex::new(group).is_ok() && !after.starts_with(['?', '*', '+', '{']))
        .then_some((before, group, after))
}

/// Expands `(?<index>user|order)::.*` to one route per name, if no key can start with two of the names.
fn expand_alternatives(pattern: &str) -> Option<Vec<(KeyPattern, Destination)>> {
    let ("", names, rest) = split_at_index_group(pattern.trim_start_matches('^'))? else { return None };
    let is_simple = |name: &str| {
        name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
            && names.split('|').filter(|other| other.starts_with(name)).count() == 1
    };
    let route =
        |name| (KeyPattern::Regex(format!("{name}{rest}")), Destination::Index(sanitize_index_name(name)));
    (names.split('|').all(is_simple) && !rest.contains('|')).then(|| names.split('|').map(route).collect())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::document::json::Parser;
    use crate::document::test_values::build_seeded_config;
    use crate::document::transform::Transform;
    use crate::source::key_filter::KeyFilter;

    const PREFIXES: [&str; 7] = ["", "a", "ab", "b:", "s.c.a", "s.", "t."];
    const REGEXES: [&str; 15] = [
        "a.*",
        ".*b",
        "(?i)A:.*",
        "(?<index>a|b):.*",
        "(?<index>a|ab).*",
        "(?<index>.+?):.*",
        "(?<index>(a|b)+)",
        "(?<index>a|b)+",
        "(?<index>A|_b):.*",
        "(?<index>[^a-z:]+):.*",
        "(?<index>[[:word:]]+)(?-u:\\b).*",
        r"[^.]+\.(?<index>[^.]+).*",
        r"s\.c\.(?<index>[ab]+):.*",
        r"t\..*",
        r"s\..*b",
    ];

    fn generate_rule() -> impl Strategy<Value = Rule> {
        let pattern = prop_oneof![
            (prop::sample::select(&PREFIXES[..]), Just(false)),
            (prop::sample::select(&REGEXES[..]), Just(true))
        ];
        (pattern, any::<bool>(), "a|b", prop::bool::weighted(0.2)).prop_map(
            |((pattern, is_regex), is_qualified, index, is_ignored)| Rule {
                pattern: pattern.to_owned(),
                is_regex,
                is_qualified,
                index,
                is_ignored,
                ..Rule::default()
            },
        )
    }

    /// The connector's algorithm: tries each rule in order.
    fn find_destination_index(rules: &[(&Rule, Regex)], key: &str) -> Option<String> {
        let apply_rule = |(rule, regex): &(&Rule, Regex)| {
            let key = if rule.is_qualified { format!("s.c.{key}") } else { key.to_owned() };
            let captures = regex.captures(&key)?;
            Some((!rule.is_ignored).then(|| {
                captures.name("index").map_or(rule.index.clone(), |name| sanitize_index_name(name.as_str()))
            }))
        };
        rules.iter().find_map(apply_rule).flatten()
    }

    proptest! {
        #![proptest_config(build_seeded_config(100))]

        #[test]
        fn a_job_selects_exactly_the_keys_that_the_connector_sends_to_its_index(
            rules in prop::collection::vec(generate_rule(), 1..5),
            keys in prop::collection::vec("[abAÉ_:]{1,3}|[aAÉ_]b?:a?", 24),
            index in "a|b|ab|c|@b|é",
        ) {
            let routes = Routes::new(&rules, "s", "c").unwrap();
            let Selection { prefix, regex, exclude_regex, transform } = routes.select_keys(&index);
            let key_filter = KeyFilter::new("source", prefix.as_deref(), regex.as_deref(), exclude_regex.as_deref()).unwrap();
            let transform = Transform::compile(transform.as_deref().unwrap_or(".")).unwrap();
            let to_regex = |rule: &Rule| if rule.is_regex { anchor_regex(&rule.pattern) } else { format!("^{}", regex::escape(&rule.pattern)) };
            let compiled = Vec::from_iter(rules.iter().map(|rule| (rule, Regex::new(&to_regex(rule)).unwrap())));
            for key in keys {
                let is_selected = routes.writes_to(&index)
                    && key_filter.contains(&key)
                    && transform.apply(&key, Parser::default().parse(b"{}").unwrap(), &mut Vec::new()).unwrap();
                prop_assert_eq!(is_selected, find_destination_index(&compiled, &key) == Some(index.clone()), "{}", key);
            }
        }
    }
}
