//! What a source can use of the rest of the job.

use std::sync::Arc;

use super::SourceCapabilities;
use crate::document::config::DocumentConfig;
use crate::error::Result;
use crate::index::inspector::IndexConnector;
use crate::reconcile::compare::comparison::Comparison;

/// The job's keys outside `[source]` on which a source may depend.
#[derive(Clone, Copy)]
pub struct JobSettings<'a> {
    pub document: &'a DocumentConfig,
    pub index_routing: Option<&'a str>,
    pub index_target: Option<&'a str>,
    pub index_updated_at: Option<&'a str>,
}

pub struct SourceContext<'a> {
    pub job: JobSettings<'a>,
    /// Connects to the job's alias. Most sources never use it.
    pub index_connector: Arc<dyn IndexConnector>,
    /// Builds the job's comparison without the index's mapping.
    pub build_comparison: &'a (dyn Fn(&SourceCapabilities) -> Result<Comparison> + Sync),
}
