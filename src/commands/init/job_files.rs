//! Converts the options of `init` to drafts, and writes the drafts as job files.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::draft_job::{list_missing_variables, render_draft, set_explicit_key, validate_draft};
use super::{add_common_examples, draft_from_sample};
use crate::commands::next_command::{Action, NextCommand};
use crate::config::draft::{Draft, derive_job_name};
use crate::config::variables::expand_variables;
use crate::error::{Error, Result};
use crate::job::is_path;
use crate::source::kind::{ImportedJobs, InitArguments, InitOptionValues, JobImporter};
use crate::source::registry;
use crate::util::cancellation::Cancellation;

/// The flag that sets each job key, apart from the flags that sources declare.
const FLAGS_BY_KEY: [(&str, &str); 5] = [
    ("name", "name"),
    ("source.url", "source"),
    ("source.path", "source"),
    ("index.url", "index"),
    ("index.alias", "alias"),
];

pub struct InitOptions {
    /// A URL or a file path.
    pub source: Option<String>,
    pub source_options: InitOptionValues,
    /// If set, the jobs are imported instead of inferred from the live systems.
    pub import: Option<Import>,
    pub index_url: Option<String>,
    pub aliases: Vec<String>,
    /// Other job keys, each as `KEY=VALUE`.
    pub settings: Vec<String>,
    pub name: Option<String>,
    /// A file, a directory, or `-` to write no file.
    pub output_path: Option<PathBuf>,
}

/// Another tool's configuration file, and the importer that reads it.
pub struct Import {
    pub source_kind: &'static str,
    pub importer: &'static JobImporter,
    pub path: PathBuf,
}

#[derive(Serialize)]
pub struct InitResult {
    pub jobs: Vec<DraftedJob>,
    /// For an import, what was not converted. Otherwise, the result of testing the job on sampled documents.
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct DraftedJob {
    pub name: String,
    /// `None` if no file was written.
    pub path: Option<PathBuf>,
    pub text: String,
    pub inferred: Map<String, Value>,
    #[serde(rename = "questions")]
    pub todos: Vec<JobTodo>,
    /// The environment variables that the job needs and that are not set yet.
    pub variables: Vec<String>,
    pub next_command: Option<NextCommand>,
}

#[derive(Serialize)]
pub struct JobTodo {
    pub key: String,
    #[serde(rename = "question")]
    pub text: String,
}

/// Never overwrites a file.
pub async fn create_job_files(options: &InitOptions, cancellation: &Cancellation) -> Result<InitResult> {
    let (drafts, notes) = create_drafts(options, cancellation).await.map_err(replace_key_with_flag)?;
    let paths = drafts.iter().map(|draft| options.resolve_output_path(draft)).collect::<Result<Vec<_>>>()?;
    let jobs =
        drafts.iter().zip(paths).map(|(draft, path)| write_draft(draft, path)).collect::<Result<_>>()?;
    Ok(InitResult { jobs, notes })
}

async fn create_drafts(
    options: &InitOptions,
    cancellation: &Cancellation,
) -> Result<(Vec<Draft>, Vec<String>)> {
    let mut draft = options.build_explicit_draft()?;
    if let Some(Import { importer, path, .. }) = &options.import {
        let ImportedJobs { mut jobs, notes } = (importer.import_jobs)(path, &draft, &options.aliases)?;
        jobs.iter_mut().for_each(add_common_examples);
        jobs.iter().try_for_each(validate_draft)?;
        return Ok((jobs, notes));
    }
    // If the file exists, fail before connecting.
    options.resolve_output_path(&draft)?;
    let summary = draft_from_sample(&mut draft, cancellation).await?;
    Ok((vec![draft], vec![summary]))
}

impl InitOptions {
    fn build_explicit_draft(&self) -> Result<Draft> {
        let mut keys = Vec::from_iter(self.index_url.clone().map(|url| ("index.url", url)));
        if let Some(Import { source_kind, .. }) = self.import {
            if let Some(url) = &self.source {
                keys.extend([("source.kind", source_kind.to_owned()), ("source.url", url.clone())]);
            }
            keys.extend(registry::list_option_keys(&self.source_options));
        } else {
            keys.extend(self.resolve_source_keys()?);
            let [alias] = &self.aliases[..] else {
                let cause = format!("a job has one alias, but {} were given", self.aliases.len());
                return Err(Error::usage(cause).with_advice("Pass --alias once."));
            };
            let name = self.name.clone().unwrap_or_else(|| derive_job_name(alias));
            keys.extend([("name", name), ("index.alias", alias.clone())]);
        }
        for setting in &self.settings {
            // The error does not quote `setting`, which may be a secret.
            let (key, value) = setting.split_once('=').ok_or_else(|| {
                Error::usage("an argument of --set has no `=`")
                    .with_advice("Use KEY=VALUE, such as source.id=sku.")
            })?;
            keys.push((key, value.to_owned()));
        }
        let mut draft = Draft::default();
        let is_in_working_directory = self.get_output_directory() == Path::new("");
        for (key, mut value) in keys {
            // An argument is relative to the working directory, but a path in a job is relative to the job file.
            if !is_in_working_directory && is_path(key, &value) && !value.starts_with("${") {
                let path = std::path::absolute(&value).map_err(|error| {
                    Error::job(key, format!("cannot convert `{value}` to an absolute path: {error}"))
                        .with_advice("Pass an absolute path.")
                })?;
                value = path.to_string_lossy().into_owned();
            }
            set_explicit_key(&mut draft, key, &value)?;
        }
        Ok(draft)
    }

    fn resolve_source_keys(&self) -> Result<Vec<(&'static str, String)>> {
        let source = self.source.as_deref().unwrap_or_default();
        let address = &expand_variables(source, &|name| std::env::var(name).ok())
            .map_err(|cause| Error::job("source.url", cause))?;
        let (alias, options) = (self.aliases.first().map(String::as_str), &self.source_options);
        registry::resolve_source_keys(&InitArguments { source, address, alias, options })
    }

    /// Returns an empty path for the working directory.
    fn get_output_directory(&self) -> &Path {
        let output_path = self.output_path.as_deref().filter(|path| *path != Path::new("-"));
        let directory = output_path
            .and_then(|path| if self.import.is_some() || path.is_dir() { Some(path) } else { path.parent() });
        directory.filter(|directory| *directory != Path::new(".")).unwrap_or(Path::new(""))
    }

    /// Returns `None` if no file is to be written, and an error if the file exists.
    fn resolve_output_path(&self, draft: &Draft) -> Result<Option<PathBuf>> {
        let name = draft.get_text("name").unwrap_or_default();
        let path = match &self.output_path {
            Some(path) if path == Path::new("-") => return Ok(None),
            Some(path) if self.import.is_none() && !path.is_dir() => path.clone(),
            _ => self.get_output_directory().join(format!("{name}.toml")),
        };
        if path.symlink_metadata().is_ok() { Err(build_exists_error(&path)) } else { Ok(Some(path)) }
    }
}

/// A draft has no file, so an error names the flag that sets its key instead of a line.
fn replace_key_with_flag(mut error: Error) -> Error {
    let is_job_error = error.is_job();
    let Some(key) = error.key.take_if(|_| is_job_error) else { return error };
    let source_options = registry::list_init_options();
    let source_flags =
        source_options.iter().flat_map(|option| option.keys.iter().map(|key| (*key, option.name)));
    match FLAGS_BY_KEY.into_iter().chain(source_flags).find(|(known_key, _)| *known_key == key) {
        Some((_, flag)) => error.with_context(format!("--{flag}")),
        None if key.contains('.') => error.with_context(format!("--set {key}=VALUE")),
        None => error,
    }
}

fn build_exists_error(path: &Path) -> Error {
    Error::usage(format!("{} exists, and init never overwrites a file", path.display()))
        .with_advice("Remove it, or choose another path with --out.")
}

fn write_draft(draft: &Draft, path: Option<PathBuf>) -> Result<DraftedJob> {
    let text = render_draft(draft);
    if let Some(path) = &path {
        let result = (path.parent().map_or(Ok(()), std::fs::create_dir_all))
            .and_then(|()| std::fs::File::create_new(path))
            .and_then(|mut file| file.write_all(text.as_bytes()));
        result.map_err(|error| match error.kind() {
            ErrorKind::AlreadyExists if path.exists() => build_exists_error(path),
            _ => Error::usage(format!("cannot write {}: {error}", path.display()))
                .with_advice("Choose another path with --out."),
        })?;
    }
    Ok(DraftedJob {
        name: draft.get_text("name").unwrap_or_default().to_owned(),
        next_command: path.as_ref().map(|path| NextCommand::new(path, Action::Check)),
        path,
        text,
        inferred: draft.list_inferred().map(|(key, value)| (key.clone(), json!(value))).collect(),
        todos: draft.list_todos().map(|(key, text)| JobTodo { key: key.into(), text: text.into() }).collect(),
        variables: list_missing_variables(draft),
    })
}
