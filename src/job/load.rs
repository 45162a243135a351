//! Loads a job file, and adds line numbers to its errors. No message quotes a line, since it may contain a secret.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, DeValue, ValueDeserializer};
use xxhash_rust::xxh3::xxh3_128;

use super::config::Job;
use crate::config::secret::SECRET_KEYS;
use crate::config::suggestion::suggest_name;
use crate::config::variables::expand_variables;
use crate::error::{Error, Result};
use crate::source::registry::{self, AnySourceConfig};
use crate::util::text;

const TOP_LEVEL_KEYS: [&str; 9] =
    ["name", "source", "index", "document", "compare", "repair", "gate", "cache", "report"];

/// Returns the value of an environment variable.
type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

pub struct JobFile {
    pub job: Job,
    /// Equal for jobs that differ only in formatting, comments, key order, secrets or the paths in `_file` keys.
    pub hash: String,
    loader: Loader,
}

#[derive(Default)]
struct Loader {
    /// Empty for a draft, which has no file yet.
    path: PathBuf,
    text: String,
    /// The byte range of each dotted key in `text`.
    key_spans: BTreeMap<String, Range<usize>>,
    /// The input of the job's hash: each value after `${NAME}` expansion, and before relative paths are resolved.
    hashed_values: BTreeMap<String, serde_json::Value>,
}

impl JobFile {
    pub fn load(path: &Path) -> Result<Self> {
        let text = text::read_text_file(path).map_err(|error| {
            Error::usage(format!("cannot read the job file {}: {error}", path.display()))
                .with_advice("Check its path and permissions.")
        })?;
        Self::parse(path, &text, &|name| std::env::var(name).ok())
    }

    pub fn parse(path: &Path, text: &str, environment: Environment<'_>) -> Result<Self> {
        let mut loader = Loader { path: path.to_owned(), text: text.to_owned(), ..Loader::default() };
        let mut root =
            DeTable::parse(text).map_err(|error| loader.convert_syntax_error(&error))?.into_inner();
        let job = loader
            .preprocess_table(&mut root, "", environment)
            .and_then(|()| loader.read_job(root))
            .and_then(|job| job.validate().map(|()| job))
            .map_err(|error| loader.add_position(error))?;
        // XXH3-128 of one `dotted.key=JSON` line for each value, sorted by key.
        let lines = loader.hashed_values.iter().map(|(key, value)| format!("{key}={value}\n"));
        let hash = format!("{:032x}", xxh3_128(String::from_iter(lines).as_bytes()));
        Ok(Self { job, hash, loader })
    }

    /// Parses a job that has no file. Its errors keep their `key`, and have no line number.
    pub fn parse_draft(text: &str, environment: Environment<'_>) -> Result<Job> {
        Self::parse(Path::new(""), text, environment).map(|file| file.job)
    }

    pub fn path(&self) -> &Path {
        &self.loader.path
    }

    /// Prefixes a job error that has a `key` with the file's path, the line number and the key.
    pub fn add_position(&self, error: Error) -> Error {
        self.loader.add_position(error)
    }

    /// Returns the line of `key`, or of its section if the key is absent.
    pub fn get_line_number(&self, key: &str) -> Option<usize> {
        self.loader.get_span(key).map(|span| text::get_line_number(&self.loader.text, span.start))
    }
}

impl Loader {
    fn read_job(&self, mut root: DeTable<'_>) -> Result<Job> {
        let mut keys = root.keys().map(|key| key.get_ref().as_ref());
        if let Some(key) = keys.find(|key| !TOP_LEVEL_KEYS.contains(key)) {
            return Err(Error::job(key, "unknown key").with_advice(suggest_name(key, TOP_LEVEL_KEYS)));
        }
        let source = self.read_source(root.remove("source"))?;
        Ok(Job {
            name: self.read_key(&mut root, "name")?.ok_or_else(|| {
                Error::job("name", "the job has no name")
                    .with_advice("Start the file with a line such as name = \"products\".")
            })?,
            source,
            index: self.read_key(&mut root, "index")?.ok_or_else(|| build_missing_section_error("index"))?,
            document: self.read_key(&mut root, "document")?.unwrap_or_default(),
            compare: self.read_key(&mut root, "compare")?.unwrap_or_default(),
            repair: self.read_key(&mut root, "repair")?.unwrap_or_default(),
            gate: self.read_key(&mut root, "gate")?,
            cache: self.read_key(&mut root, "cache")?,
            report: self.read_key(&mut root, "report")?.unwrap_or_default(),
        })
    }

    /// Reads `kind` separately, because serde's internally tagged enums lose the positions of errors.
    fn read_source(&self, section: Option<Spanned<DeValue<'_>>>) -> Result<AnySourceConfig> {
        let mut section = section.ok_or_else(|| build_missing_section_error("source"))?;
        let DeValue::Table(table) = section.get_mut() else {
            return Err(build_missing_section_error("source"));
        };
        let kind = registry::find_kind(self.read_key::<String>(table, "kind")?.as_deref())?;
        let config = (kind.parse_config)(ValueDeserializer::from(section));
        Ok(AnySourceConfig { kind, config: config.map_err(|error| self.convert_toml_error(&error))? })
    }

    /// Removes `key` from `table`, and deserializes its value.
    fn read_key<T: DeserializeOwned>(&self, table: &mut DeTable<'_>, key: &str) -> Result<Option<T>> {
        let value = table.remove(key).map(|value| T::deserialize(ValueDeserializer::from(value))).transpose();
        value.map_err(|error| self.convert_toml_error(&error))
    }

    /// Records the span of each key, expands `${NAME}`, resolves relative paths, and reads secrets from `_file` keys.
    fn preprocess_table(
        &mut self,
        table: &mut DeTable<'_>,
        prefix: &str,
        environment: Environment<'_>,
    ) -> Result<()> {
        let mut secret_files = Vec::new();
        for (name, value) in table.iter_mut() {
            let key = format!("{prefix}{}", name.get_ref());
            self.key_spans.insert(key.clone(), name.span());
            match value.get_mut() {
                DeValue::Table(inner) => self.preprocess_table(inner, &format!("{key}."), environment)?,
                DeValue::Datetime(time) => *value.get_mut() = DeValue::String(time.to_string().into()),
                other => expand_value(other, environment).map_err(|cause| Error::job(&key, cause))?,
            }
            let is_secret = SECRET_KEYS.contains(&name.get_ref().as_ref()) || key.ends_with("_file");
            if !is_secret && !matches!(value.get_ref(), DeValue::Table(_)) {
                // A value that cannot be converted is reported when its section is read.
                let json = serde_json::Value::deserialize(ValueDeserializer::from(value.clone()));
                self.hashed_values.insert(key.clone(), json.unwrap_or_default());
            }
            if let DeValue::String(path) = value.get_mut()
                && is_path(&key, path)
            {
                let resolved_path = self.path.parent().unwrap_or(Path::new("")).join(&**path);
                *path = resolved_path.to_string_lossy().into_owned().into();
                let stem = name.get_ref().strip_suffix("_file");
                let secret_name = SECRET_KEYS.into_iter().find(|secret| stem == Some(secret));
                secret_files.extend(secret_name.map(|secret| (secret, name.span(), resolved_path)));
            }
        }
        for (name, span, path) in secret_files {
            let key = format!("{prefix}{name}_file");
            let content = text::read_text_file(&path).map_err(|error| {
                Error::job(&key, format!("cannot read {}: {error}", path.display()))
                    .with_advice("Check the file's path and permissions.")
            })?;
            if content.trim().is_empty() {
                return Err(Error::job(&key, format!("{} is empty", path.display()))
                    .with_advice(format!("Write the value of `{name}` to that file.")));
            }
            let value = DeValue::String(content.trim_matches(['\r', '\n']).to_owned().into());
            table.remove(format!("{name}_file").as_str());
            self.key_spans.insert(format!("{prefix}{name}"), span.clone());
            if table.insert(Spanned::new(span.clone(), name.into()), Spanned::new(span, value)).is_some() {
                return Err(Error::job(&key, format!("both `{name}` and `{name}_file` are set"))
                    .with_advice("Remove one of them."));
            }
        }
        Ok(())
    }

    fn convert_syntax_error(&self, error: &toml::de::Error) -> Error {
        let converted = self.convert_toml_error(error);
        match error.span().and_then(|span| self.text.get(span)) {
            Some(name) if error.message() == "duplicate key" => converted.with_advice(format!(
                "`{name}` is defined twice. Remove one definition. If it is a section, move its keys into the first one."
            )),
            _ => converted.with_advice("Correct the TOML syntax."),
        }
    }

    fn convert_toml_error(&self, error: &toml::de::Error) -> Error {
        let message = error.message();
        // serde exposes the known names only as text: "unknown field `x`, expected one of `a`, `b`".
        let mut names = message.split('`').skip(1).step_by(2);
        let converted = match names.next() {
            Some(name) if message.starts_with("unknown field") => {
                let secret_names = names.clone().filter(|name| SECRET_KEYS.contains(name));
                let file_keys = Vec::from_iter(secret_names.map(|name| format!("{name}_file")));
                Error::usage(format!("unknown key `{name}`"))
                    .with_advice(suggest_name(name, names.chain(file_keys.iter().map(String::as_str))))
            }
            Some(name) if message.starts_with("unknown variant") => {
                Error::usage(format!("unknown value `{name}`")).with_advice(suggest_name(name, names))
            }
            Some(name) if message.starts_with("missing field") => {
                Error::usage(format!("this section has no `{name}`")).with_advice("Add this required key.")
            }
            _ => Error::usage(message),
        };
        match self.is_draft() {
            true => converted,
            false => converted.with_context(self.format_position(error.span().as_ref())),
        }
    }

    fn add_position(&self, mut error: Error) -> Error {
        let has_position = error.is_job() && !self.is_draft();
        match error.key.take_if(|_| has_position) {
            Some(key) => error.with_context(format!("{}: {key}", self.format_position(self.get_span(&key)))),
            None => error,
        }
    }

    fn is_draft(&self) -> bool {
        self.path.as_os_str().is_empty()
    }

    fn get_span(&self, key: &str) -> Option<&Range<usize>> {
        self.key_spans.get(key).or_else(|| self.key_spans.get(key.split('.').next()?))
    }

    fn format_position(&self, span: Option<&Range<usize>>) -> String {
        let line = span.map(|span| format!(", line {}", text::get_line_number(&self.text, span.start)));
        format!("{}{}", self.path.display(), line.unwrap_or_default())
    }
}

/// Returns true if `value` is the path of a local file or directory.
pub fn is_path(key: &str, value: &str) -> bool {
    key.ends_with("_file") || key.ends_with(".path") || key == "report.store" && !value.contains("://")
}

fn build_missing_section_error(name: &str) -> Error {
    Error::job(name, format!("the job has no [{name}] section")).with_advice("Add this required section.")
}

fn expand_value(value: &mut DeValue<'_>, environment: Environment<'_>) -> Result<(), String> {
    match value {
        DeValue::String(text) => expand_variables(text, environment).map(|expanded| *text = expanded.into()),
        DeValue::Array(items) => {
            items.iter_mut().try_for_each(|item| expand_value(item.get_mut(), environment))
        }
        _ => Ok(()),
    }
}
