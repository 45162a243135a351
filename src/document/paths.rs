//! The job's dotted paths as a tree, which is traversed together with a document.

use crate::util::time::format::TimeFormat;

/// A rule that the job sets for a field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// Named in `fields`.
    Selected,
    /// Named in `ignore` or `opaque`.
    Ignored,
    /// Named in `opaque`.
    Opaque,
    /// Named in `volatile`.
    Volatile,
    /// Holds either the connector's metadata, which is volatile, or a field of the document.
    Metadata,
    /// Compared as an instant.
    Instant,
}

/// A path descends into arrays: `variants.price` is the price of each variant.
#[derive(Clone, Debug, Default)]
pub struct PathRules {
    own_rules: u8,
    descendant_rules: u8,
    pub time_format: TimeFormat,
    children: Vec<(Box<[u8]>, PathRules)>,
}

static NO_RULES: PathRules =
    PathRules { own_rules: 0, descendant_rules: 0, time_format: TimeFormat::DEFAULT, children: Vec::new() };

impl PathRules {
    pub fn from_paths<S: AsRef<str>>(rule: Rule, paths: impl IntoIterator<Item = S>) -> Self {
        let mut rules = Self::default();
        rules.add(rule, paths);
        rules
    }

    pub fn add<S: AsRef<str>>(&mut self, rule: Rule, paths: impl IntoIterator<Item = S>) {
        for path in paths {
            self.insert(rule, path.as_ref());
        }
    }

    pub fn add_instant(&mut self, path: &str, time_format: TimeFormat) {
        self.insert(Rule::Instant, path).time_format = time_format;
    }

    fn insert(&mut self, rule: Rule, path: &str) -> &mut Self {
        let mut node = self;
        for name in path.split('.').map(str::as_bytes) {
            node.descendant_rules |= 1 << rule as u8;
            let existing = node.children.iter().position(|(key, _)| **key == *name);
            let position = existing.unwrap_or_else(|| {
                node.children.push((name.into(), Self::default()));
                node.children.len() - 1
            });
            node = &mut node.children[position].1;
        }
        node.own_rules |= 1 << rule as u8;
        node
    }

    /// Returns the rules for the member `key`. As in the index, a key with dots descends several levels.
    #[inline]
    pub fn get_child(&self, key: &[u8]) -> &Self {
        let mut node = self;
        if node.children.is_empty() {
            return &NO_RULES;
        }
        for name in key.split(|&byte| byte == b'.') {
            match node.children.iter().find(|(key, _)| **key == *name) {
                Some((_, child)) if child.is_uncompared() || child.has_rule(Rule::Selected) => return child,
                Some((_, child)) => node = child,
                None => return &NO_RULES,
            }
        }
        node
    }

    /// Whether there is no rule for this field or for any field below it.
    pub fn is_empty(&self) -> bool {
        self.own_rules | self.descendant_rules == 0
    }

    pub fn has_rule(&self, rule: Rule) -> bool {
        self.own_rules & 1 << rule as u8 != 0
    }

    pub fn has_rule_below(&self, rule: Rule) -> bool {
        self.descendant_rules & 1 << rule as u8 != 0
    }

    pub fn is_uncompared(&self) -> bool {
        self.has_rule(Rule::Ignored) || self.has_rule(Rule::Volatile)
    }

    pub fn has_uncompared_below(&self) -> bool {
        self.has_rule_below(Rule::Ignored) || self.has_rule_below(Rule::Volatile)
    }
}

/// Whether `path` is `outer` or one of its descendants.
pub fn is_within(path: &str, outer: &str) -> bool {
    path.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

pub fn get_last_segment(path: &str) -> &str {
    path.rsplit('.').next().unwrap_or(path)
}
