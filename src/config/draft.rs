//! A job file that `init` is drafting: its keys, the evidence for each value, and the open `TODO`s.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use itertools::Itertools;
use toml::Value;

use super::secret::SECRET_KEYS;
use crate::util::text::{capitalize, wrap_lines};

const MAX_LINE_WIDTH: usize = 100;
/// A shorter secret may equal an unrelated environment variable by chance, whose name would then reveal it.
const MIN_MATCHED_BYTES: usize = 16;

#[derive(Clone, Default)]
pub struct Draft {
    pub header_comment: String,
    entries: IndexMap<String, Entry>,
    /// The values of the `${NAME}` variables that replace secrets in the file.
    secrets: BTreeMap<String, String>,
}

#[derive(Clone)]
struct Entry {
    value: Value,
    /// If false, the key is commented out.
    is_set: bool,
    /// The user set it, so inference does not replace it.
    is_explicit: bool,
    is_todo: bool,
    comment: String,
}

impl Draft {
    /// Sets a value that the user typed. It is written as it is, so a secret must first pass [`Self::hide_secret`].
    pub fn set_explicit(&mut self, key: &str, value: Value) {
        let entry = Entry { value, is_set: true, is_explicit: true, is_todo: false, comment: String::new() };
        self.entries.insert(key.to_owned(), entry);
    }

    /// Sets text from an imported file as explicit, and hides it if it is a secret. An explicit key is kept.
    pub fn set_imported(&mut self, key: &str, text: &str) {
        if !text.is_empty() && !self.is_explicit(key) {
            let value = self.hide_secret(key, text).into();
            self.set_explicit(key, value);
        }
    }

    /// Sets a value that the evidence determines.
    pub fn set_inferred(&mut self, key: &str, value: impl Into<Value>, comment: impl Into<String>) {
        self.insert_entry(key, value.into(), true, false, comment.into());
    }

    /// Sets the most likely value, with a `TODO` to confirm it.
    pub fn set_with_todo(&mut self, key: &str, value: impl Into<Value>, todo: impl Into<String>) {
        self.insert_entry(key, value.into(), true, true, todo.into());
    }

    /// Adds the key commented out, with a `TODO`.
    pub fn add_todo(&mut self, key: &str, example: impl Into<Value>, todo: impl Into<String>) {
        self.insert_entry(key, example.into(), false, true, todo.into());
    }

    /// Adds the key commented out, unless the draft already has it.
    pub fn add_example(&mut self, key: &str, example: impl Into<Value>, comment: &str) {
        if !self.entries.contains_key(key) {
            self.insert_entry(key, example.into(), false, false, comment.to_owned());
        }
    }

    /// Adds a `TODO` to a key that the draft already has, even an explicit one.
    pub fn append_todo(&mut self, key: &str, todo: &str) {
        if let Some(entry) = self.entries.get_mut(key) {
            (entry.is_todo, entry.comment) = (true, format!("{} {todo}", entry.comment).trim().to_owned());
        }
    }

    pub fn remove_inferred(&mut self, key: &str) {
        self.entries.retain(|other, entry| other != key || entry.is_explicit);
    }

    /// Returns true if the user set `key` or its `_file` form.
    pub fn is_explicit(&self, key: &str) -> bool {
        let entries = [self.entries.get(key), self.entries.get(&format!("{key}_file"))];
        entries.iter().flatten().any(|entry| entry.is_explicit)
    }

    pub fn get_text(&self, key: &str) -> Option<&str> {
        self.entries.get(key).filter(|entry| entry.is_set)?.value.as_str()
    }

    /// Returns the secret that `${variable}` replaces.
    pub fn get_secret(&self, variable: &str) -> Option<&str> {
        self.secrets.get(variable).map(String::as_str)
    }

    /// Returns the values of the string keys that are set.
    pub fn list_texts(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().filter_map(|key| self.get_text(key))
    }

    pub fn list_inferred(&self) -> impl Iterator<Item = (&String, &Value)> {
        let inferred = self.entries.iter().filter(|(_, entry)| entry.is_set && !entry.is_explicit);
        inferred.map(|(key, entry)| (key, &entry.value))
    }

    /// Returns each key that has a `TODO`, with its text.
    pub fn list_todos(&self) -> impl Iterator<Item = (&String, &String)> {
        self.entries.iter().filter(|(_, entry)| entry.is_todo).map(|(key, entry)| (key, &entry.comment))
    }

    /// Renders the TOML file. The sections are in the order in which they occur in `known_keys`.
    pub fn render<'a>(&'a self, known_keys: impl Iterator<Item = &'a str>) -> String {
        let mut sections =
            IndexMap::<_, _>::from_iter(known_keys.map(|key| (split_key(key).0, String::new())));
        for (key, entry) in &self.entries {
            let (section, name) = split_key(key);
            *sections.entry(section).or_default() += &entry.render(name);
        }
        sections.retain(|_, lines| !lines.is_empty());
        let render_section = |(name, lines): (&str, String)| {
            if name.is_empty() { lines } else { format!("\n[{name}]\n{lines}") }
        };
        format_comment(&self.header_comment) + &String::from_iter(sections.into_iter().map(render_section))
    }

    fn insert_entry(&mut self, key: &str, value: Value, is_set: bool, is_todo: bool, comment: String) {
        if !self.is_explicit(key) {
            let value = if is_set { escape_variables(value) } else { value };
            let entry = Entry { value, is_set, is_explicit: false, is_todo, comment };
            self.entries.insert(key.to_owned(), entry);
        }
    }

    /// Replaces a secret by a variable: an environment variable that has this value, or else one named after `key`.
    pub fn hide_secret(&mut self, key: &str, text: &str) -> String {
        let is_variable =
            text.strip_prefix("${").is_some_and(|rest| rest.find('}') == rest.len().checked_sub(1));
        if !SECRET_KEYS.contains(&split_key(key).1) || is_variable || is_public_url(key, text, &[]) {
            return text.to_owned();
        }
        let variable = std::env::vars_os()
            .filter(|(_, value)| text.len() >= MIN_MATCHED_BYTES && value == text)
            .filter_map(|(name, _)| name.into_string().ok())
            .filter(|name| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'))
            .min()
            .unwrap_or_else(|| key.replace('.', "_").to_uppercase());
        self.secrets.insert(variable.clone(), text.to_owned());
        format!("${{{variable}}}")
    }
}

/// Returns true if `key` is a server's URL and `url` cannot contain a secret. It must have no query and no
/// password, and may have a user name only if its scheme is in `schemes_with_user`.
pub fn is_public_url(key: &str, url: &str, schemes_with_user: &[&str]) -> bool {
    let Some((scheme, rest)) = url.split_once("://") else { return false };
    let is_public_user = |(user, _): (&str, &str)| schemes_with_user.contains(&scheme) && !user.contains(':');
    matches!(split_key(key).1, "url" | "confirm_url")
        && !url.contains(['?', '#', '=', ' '])
        && rest.rsplit_once('@').is_none_or(is_public_user)
}

/// Converts an alias to a job name, which allows fewer characters.
pub fn derive_job_name(alias: &str) -> String {
    let name = alias.replace(|c: char| !c.is_ascii_alphanumeric() && !"._-".contains(c), "-");
    format!("{:.100}", name.trim_start_matches('.'))
}

/// Gives a message a capital letter and a final period, for use in a comment.
pub fn format_sentence(message: &str) -> String {
    let ending = if message.ends_with(['.', '?']) { "" } else { "." };
    capitalize(message) + ending
}

/// Splits a dotted key into its section, which is empty for a top-level key, and its name.
fn split_key(key: &str) -> (&str, &str) {
    key.rsplit_once('.').unwrap_or(("", key))
}

/// Inferred values come from documents, so the loader must not expand a `${NAME}` in them.
fn escape_variables(value: Value) -> Value {
    match value {
        Value::String(text) => text.replace("${", "$${").into(),
        Value::Array(items) => Value::Array(items.into_iter().map(escape_variables).collect()),
        other => other,
    }
}

impl Entry {
    fn render(&self, name: &str) -> String {
        let mut line = format!("{name} = {}\n", self.value);
        if let Some(items) = self.value.as_array().filter(|_| line.len() > MAX_LINE_WIDTH) {
            line = format!("{name} = [\n    {},\n]\n", items.iter().join(",\n    "));
        }
        if !self.is_set {
            line = line.lines().map(|line| format!("# {line}\n")).collect();
        }
        format_comment(&format!("{}{}", if self.is_todo { "TODO: " } else { "" }, self.comment)) + &line
    }
}

fn format_comment(prose: &str) -> String {
    let lines = wrap_lines(&prose.replace(char::is_control, " "), MAX_LINE_WIDTH - 2);
    lines.iter().filter(|line| !line.is_empty()).map(|line| format!("# {line}\n")).collect()
}
