//! The connector's rejection log: an index with one entry for each write that Elasticsearch rejected. An entry's
//! id is the document's key.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

use regex::Regex;
use serde::Deserialize;

use super::config::CouchbaseConfig;
use crate::model::finding::{DriftKind, Finding};
use crate::model::records::AliasTopology;
use crate::source::context::SourceContext;
use crate::source::index_lookup::IndexLookup;

/// The name in the connector's example configuration.
const DEFAULT_INDEX: &str = "cbes-rejects";

/// An entry's error message quotes the document's values, so only the error type and the field name are reported.
static ERROR_TYPE: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new(r"\b[a-z_]{1,60}_exception\b").ok());
static FIELD_NAME: LazyLock<Option<Regex>> = LazyLock::new(|| {
    Regex::new(
        r"(?:failed to parse field|mapper|object mapping for|dynamic introduction of) \[([^\]]{1,200})\]",
    )
    .ok()
});

pub struct RejectionLog {
    index_name: String,
    is_configured: bool,
    lookup: IndexLookup,
    has_failed: AtomicBool,
}

#[derive(Deserialize)]
struct Entry {
    index: String,
    action: String,
    error: String,
}

impl RejectionLog {
    /// Returns `None` if the job has no rejection log.
    pub fn new(config: &CouchbaseConfig, context: &SourceContext<'_>) -> Option<Self> {
        let default_name = context.job.document.envelope.map(|_| DEFAULT_INDEX);
        let index_name =
            config.rejection_index.as_deref().or(default_name).filter(|name| !name.is_empty())?;
        Some(Self {
            index_name: index_name.to_owned(),
            is_configured: config.rejection_index.is_some(),
            lookup: IndexLookup::new(context.index_connector.with_index_name(index_name)),
            has_failed: AtomicBool::new(false),
        })
    }

    /// The verdict does not depend on the log, so a failure to read it causes at most a warning.
    pub async fn annotate_findings(&self, findings: &mut [&mut Finding], topology: &AliasTopology) {
        if self.has_failed.load(Ordering::Relaxed) {
            return;
        }
        let ids = Vec::from_iter(findings.iter().map(|finding| finding.id.as_str()));
        let entries: HashMap<_, _> = match self.lookup.get_copies(&ids).await {
            Ok(entries) => entries.into_iter().collect(),
            Err(error) => {
                if !self.has_failed.swap(true, Ordering::Relaxed) && self.is_configured {
                    tracing::warn!(
                        "cannot read source.rejection_index = \"{}\", so findings will not mention rejections (the \
                         connector creates this index at its first rejection): {error}",
                        self.index_name
                    );
                }
                return;
            }
        };
        let audited_names = || topology.indices.iter().chain([&topology.name]).chain(&topology.write_alias);
        for finding in findings {
            let action = match finding.kind {
                DriftKind::Missing | DriftKind::Stale | DriftKind::Mismatched => "INDEX",
                DriftKind::Orphaned => "DELETE",
                _ => continue,
            };
            let entry = entries.get(&finding.id).and_then(|body| serde_json::from_slice::<Entry>(body).ok());
            if let Some(entry) = entry
                && entry.action == action
                && audited_names().any(|name| *name == entry.index)
            {
                finding.set_rejection_log_detail(&self.describe_rejection(&entry.error));
            }
        }
    }

    /// Returns the text that follows "the connector logged a rejection".
    fn describe_rejection(&self, error: &str) -> String {
        let error_type = ERROR_TYPE.as_ref().and_then(|regex| regex.find(error));
        let field_name = FIELD_NAME.as_ref().and_then(|regex| regex.captures(error)?.get(1));
        format!(
            "of this document in `{}`{}{}",
            self.index_name,
            error_type.map(|name| format!(": {}", name.as_str())).unwrap_or_default(),
            field_name.map(|name| format!(" for the field `{}`", name.as_str())).unwrap_or_default(),
        )
    }
}
