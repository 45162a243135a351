//! The registry entry of the file source.

use std::num::NonZeroU32;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use schemars::JsonSchema;

use super::FileSource;
use super::config::FileConfig;
use super::infer::find_id_candidates;
use crate::config::draft::Draft;
use crate::error::{Error, Result};
use crate::source::config::{SourceConfig, parse_config};
use crate::source::context::{JobSettings, SourceContext};
use crate::source::index_lookup::IndexLookup;
use crate::source::infer::{RecordModel, RecordSample};
use crate::source::kind::{InitArguments, JobKeys, SourceKind};
use crate::source::{Source, SourceCapabilities};

pub const KIND: SourceKind = SourceKind {
    name: "file",
    display_name: "export file",
    parse_config: parse_config::<FileConfig>,
    build_schema: FileConfig::json_schema,
    record_model: RecordModel {
        missing_id_advice: "An export from `cbexport json` contains the keys only if it was made with --include-key.",
        ..RecordModel::DEFAULT
    },
    address_help: "the path of an existing export file",
    schemes_with_user: &[],
    init_options: &[],
    init_examples: &[
        "trueup init --source export.ndjson --index https://search:9200 --alias products \\\n    \
                      --set index.api_key='${ES_API_KEY}'",
    ],
    resolve_address,
    importer: None,
};

fn resolve_address(arguments: &InitArguments<'_>) -> Result<Option<JobKeys>> {
    let is_export = arguments.get_scheme().is_none()
        && arguments.options.is_empty()
        && Path::new(arguments.address).is_file();
    Ok(is_export.then(|| vec![("source.path", arguments.source.to_owned())]))
}

#[async_trait]
impl SourceConfig for FileConfig {
    fn validate(&self, job: JobSettings<'_>) -> Result<()> {
        self.validate_cbexport()?;
        if self.as_of.is_some() && job.index_updated_at.is_none() {
            return Err(Error::job("source.as_of", "requires index.updated_at").with_advice(
                "Set index.updated_at to the indexed field that holds each copy's update time.",
            ));
        }
        Ok(())
    }

    async fn connect(&self, context: &SourceContext<'_>) -> Result<Box<dyn Source>> {
        let source = FileSource::open(self)?;
        let comparison = Arc::new((context.build_comparison)(source.capabilities())?);
        let lookup = Some(IndexLookup::new(context.index_connector.clone()));
        Ok(Box::new(FileSource { lookup, comparison, ..source }))
    }

    /// Reading a file puts no load on a server.
    fn get_rate_limit(&self, _requested: Option<NonZeroU32>) -> Option<NonZeroU32> {
        None
    }

    async fn sample_records(&self, ids: &[&str], is_id_given: bool) -> Result<RecordSample> {
        let candidates = find_id_candidates(&self.path, is_id_given.then_some(self.id.as_str()), ids)?;
        Ok(RecordSample::Candidates { candidates, document_field: self.document.clone() })
    }

    fn annotate_draft(&self, draft: &mut Draft, _capabilities: &SourceCapabilities) {
        draft.add_example(
            "source.as_of",
            "2026-03-01T02:00:00Z",
            "The time when the export started. A copy that was updated later is not drift. Requires index.updated_at.",
        );
        draft.add_example(
            "source.authoritative",
            true,
            "Allows a repair to write from this file. Set it only if no data is newer than the file.",
        );
    }
}
