//! One run in a job's history.

use serde::Serialize;

use crate::report::model::Report;

#[derive(Debug, Serialize)]
pub struct StoredRun {
    #[serde(rename = "folder")]
    pub output_directory: String,
    /// Whether the run compared only some ids or none, and therefore does not show the state of the alias.
    pub partial: bool,
    #[serde(flatten)]
    pub report: Report,
}
