//! The set of keys that one of the connector's rules matches.

use std::collections::BTreeSet;

use itertools::Itertools;
use regex_automata::hybrid::dfa::DFA;
use regex_automata::{Anchored, Input};

/// The start of the regex group that captures the index name.
pub const INDEX_GROUP: &str = "(?<index>";

#[derive(Clone)]
pub enum KeyPattern {
    Prefix(String),
    Regex(String),
    /// A regular expression that is matched against `scope.collection.key`.
    Qualified(String),
}

impl KeyPattern {
    /// Whether the prefixes alone prove that `self` matches every key of `other`.
    pub fn covers(&self, other: &Self) -> bool {
        matches!(self, Self::Prefix(prefix) if other.literal_prefix().starts_with(prefix))
    }

    pub fn may_overlap(&self, other: &Self) -> bool {
        self.literal_prefix().starts_with(other.literal_prefix())
            || other.literal_prefix().starts_with(self.literal_prefix())
    }

    /// A prefix that all matching keys are known to have.
    fn literal_prefix(&self) -> &str {
        if let Self::Prefix(prefix) = self { prefix } else { "" }
    }

    /// Returns a regex for the unqualified key. It has no named group, so that it can be joined with others.
    pub fn to_regex(&self) -> Option<String> {
        match self {
            Self::Prefix(prefix) => Some(format!("{}.*", regex::escape(prefix))),
            Self::Regex(regex) => Some(regex.replace(INDEX_GROUP, "(?:")),
            Self::Qualified(_) => None,
        }
    }
}

/// Returns false only if `pattern` matches no string that has one of the `alternatives` at each position. If
/// `is_prefix`, the string may have more characters after those.
pub fn can_match(pattern: &str, alternatives: impl Iterator<Item = Vec<char>>, is_prefix: bool) -> bool {
    let search = || {
        let automaton = DFA::new(&anchor_regex(pattern)).ok()?;
        let mut cache = automaton.create_cache();
        let start =
            automaton.start_state_forward(&mut cache, &Input::new("").anchored(Anchored::Yes)).ok()?;
        let mut states = BTreeSet::from([start]);
        for characters in alternatives {
            for (state, character) in std::mem::take(&mut states).into_iter().cartesian_product(characters) {
                let step = |state, byte| automaton.next_state(&mut cache, state, byte).ok();
                states.insert(character.to_string().bytes().try_fold(state, step)?);
            }
        }
        Some(states.into_iter().any(|state| match is_prefix {
            true => !state.is_dead(),
            false => automaton.next_eoi_state(&mut cache, state).ok().is_none_or(|end| end.is_match()),
        }))
    };
    search().unwrap_or(true)
}

pub fn anchor_regex(regex: &str) -> String {
    format!("^(?:{regex})$")
}

pub fn join_alternatives(regexes: Vec<String>) -> Option<String> {
    // Without a group, a flag such as `(?i)` would also apply to the later alternatives.
    let isolate_flags = |regex: String| if regex.contains("(?") { format!("(?:{regex})") } else { regex };
    (!regexes.is_empty()).then(|| regexes.into_iter().map(isolate_flags).join("|"))
}
