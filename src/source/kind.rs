//! The static description of a kind of source, which each source's module gives to the registry.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use schemars::{Schema, SchemaGenerator};
use toml::de::ValueDeserializer;

use super::config::SourceConfig;
use super::infer::RecordModel;
use crate::config::draft::Draft;
use crate::error::Result;

/// Dotted job keys, each with its value as text.
pub type JobKeys = Vec<(&'static str, String)>;
/// The value of each [`InitOption`] that the user gave, by its name.
pub type InitOptionValues = BTreeMap<&'static str, String>;

#[derive(Debug)]
pub struct SourceKind {
    /// The value of `source.kind`, which is also the name of the Cargo feature.
    pub name: &'static str,
    /// The name in messages, such as `PostgreSQL`.
    pub display_name: &'static str,
    pub parse_config: fn(ValueDeserializer<'_>) -> Result<Arc<dyn SourceConfig>, toml::de::Error>,
    /// Builds the JSON Schema of the `[source]` section, without `kind`.
    pub build_schema: fn(&mut SchemaGenerator) -> Schema,
    pub record_model: RecordModel,
    /// Describes the address that `init` accepts, such as `a postgres:// URL`.
    pub address_help: &'static str,
    /// The URL schemes in which a user name without a password is not a secret, so `init` may write it to a job.
    pub schemes_with_user: &'static [&'static str],
    pub init_options: &'static [InitOption],
    /// Complete commands for the help of `init`.
    pub init_examples: &'static [&'static str],
    /// Returns the key for the address and any default keys, or `None` if the address is of another kind.
    /// The registry adds `source.kind` and the keys of `init_options`.
    pub resolve_address: fn(&InitArguments<'_>) -> Result<Option<JobKeys>>,
    pub importer: Option<JobImporter>,
}

/// A command-line option of `init`. Several kinds may declare an option of the same name.
#[derive(Debug)]
pub struct InitOption {
    /// The long flag, without its leading dashes.
    pub name: &'static str,
    pub value_name: &'static str,
    pub help: &'static str,
    /// The job keys that it sets. If there are several, its value is split at `/`.
    pub keys: &'static [&'static str],
    /// The options of the same kind that cannot be combined with it.
    pub conflicts_with: &'static [&'static str],
}

pub struct InitArguments<'a> {
    /// The source's address as the user typed it.
    pub source: &'a str,
    /// `source` with each `${NAME}` expanded.
    pub address: &'a str,
    pub alias: Option<&'a str>,
    pub options: &'a InitOptionValues,
}

impl InitArguments<'_> {
    pub fn get_scheme(&self) -> Option<&str> {
        self.address.split_once("://").map(|(scheme, _)| scheme)
    }
}

/// Drafts jobs from an indexer's configuration file, without connecting to a server.
#[derive(Debug)]
pub struct JobImporter {
    /// The option whose value is the file's path.
    pub option: InitOption,
    /// `given` has the user's keys, which override the file. If `aliases` is not empty, only those are drafted.
    pub import_jobs: fn(path: &Path, given: &Draft, aliases: &[String]) -> Result<ImportedJobs>,
}

pub struct ImportedJobs {
    pub jobs: Vec<Draft>,
    /// Describes each part of the configuration that no job covers.
    pub notes: Vec<String>,
}
