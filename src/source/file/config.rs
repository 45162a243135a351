//! The `[source]` table for `kind = "file"`.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::error::{Error, Result};
use crate::source::key_filter::{DEFAULT_NAME, KeyFilter, get_default_name};
use crate::util::time::Timestamp;

/// An export file: NDJSON, or one JSON array.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FileConfig {
    /// The path of the file. A relative path is resolved against the job file's directory.
    pub path: PathBuf,
    /// The field that holds each record's id.
    pub id: String,
    /// The field that holds the document. By default, the whole record is the document.
    pub document: Option<String>,
    /// A field that holds an integer that increases with each change.
    pub version: Option<String>,
    /// A field that holds the time of the last change.
    pub updated_at: Option<String>,
    /// The time when the export started. An indexed copy that was updated later is not drift. Requires
    /// `index.updated_at`. A job with this key cannot write.
    #[schemars(with = "Option<String>")]
    pub as_of: Option<Timestamp>,
    /// Declares that no data is newer than this file, so that a repair may write from it.
    #[serde(default)]
    pub authoritative: bool,
    /// Skips the check for backslashes that psql's `\copy` has doubled.
    #[serde(default)]
    pub trust_backslashes: bool,
    /// Declares that `cbexport json` wrote the file, and that `id` is its `--include-key` field. The table may be empty.
    pub cbexport: Option<CbexportConfig>,
}

/// The fields that `cbexport json` added are removed from each document, and system keys are skipped.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CbexportConfig {
    /// The export's `--scope-field`.
    pub scope_field: Option<String>,
    /// Selects the records of this scope.
    #[serde(default = "get_default_name")]
    pub scope: String,
    /// The export's `--collection-field`.
    pub collection_field: Option<String>,
    /// Selects the records of this collection.
    #[serde(default = "get_default_name")]
    pub collection: String,
    /// Selects the keys that start with this prefix.
    pub key_prefix: Option<String>,
    /// Selects the keys that this regular expression matches in full.
    pub key_regex: Option<String>,
    /// Excludes the keys that this regular expression matches in full.
    pub exclude_key_regex: Option<String>,
}

impl FileConfig {
    pub fn validate_cbexport(&self) -> Result<()> {
        let Some(cbexport) = &self.cbexport else { return Ok(()) };
        if self.document.is_some() {
            let cause =
                "cannot be combined with [source.cbexport], because each exported record is the document";
            return Err(Error::job("source.document", cause).with_advice("Remove this key."));
        }
        for (level, field, name) in [
            ("scope", &cbexport.scope_field, &cbexport.scope),
            ("collection", &cbexport.collection_field, &cbexport.collection),
        ] {
            if field.is_none() && name != DEFAULT_NAME {
                let cause = format!("selecting the {level} `{name}` requires {level}_field");
                return Err(Error::job(&format!("source.cbexport.{level}"), cause)
                    .with_advice(format!("Set {level}_field to the export's --{level}-field.")));
            }
        }
        cbexport.build_key_filter().map(drop)
    }
}

impl CbexportConfig {
    pub fn build_key_filter(&self) -> Result<KeyFilter> {
        let (include, exclude) = (self.key_regex.as_deref(), self.exclude_key_regex.as_deref());
        KeyFilter::new("source.cbexport", self.key_prefix.as_deref(), include, exclude)
    }
}
