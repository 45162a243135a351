//! The registry entry of the Couchbase source.

use std::num::NonZeroU32;

use async_trait::async_trait;
use schemars::JsonSchema;

use super::CouchbaseSource;
use super::config::CouchbaseConfig;
use super::connector::import_jobs;
use super::rejection_log::RejectionLog;
use crate::config::draft::Draft;
use crate::error::{Error, Result};
use crate::reconcile::guard::MIN_GUARDED_COUNT;
use crate::source::Source;
use crate::source::config::{SourceConfig, parse_config};
use crate::source::context::{JobSettings, SourceContext};
use crate::source::infer::{RecordModel, RecordSample};
use crate::source::kind::{InitArguments, InitOption, JobImporter, JobKeys, SourceKind};

const BUCKET_OPTION: InitOption = InitOption {
    name: "bucket",
    value_name: "NAME",
    help: "The Couchbase bucket, or BUCKET/SCOPE/COLLECTION",
    keys: &["source.bucket", "source.scope", "source.collection"],
    conflicts_with: &[],
};

pub const KIND: SourceKind = SourceKind {
    name: "couchbase",
    display_name: "Couchbase",
    parse_config: parse_config::<CouchbaseConfig>,
    build_schema: CouchbaseConfig::json_schema,
    record_model: RecordModel {
        has_id_field: false,
        native_version: Some("CAS"),
        has_bare_envelope: true,
        ..RecordModel::DEFAULT
    },
    address_help: "a couchbase:// URL",
    schemes_with_user: &[],
    init_options: &[BUCKET_OPTION],
    init_examples: &[
        "trueup init --source couchbase://db --bucket shop --index https://search:9200 --alias products \\\n    \
         --set source.username=trueup --set source.password='${CB_PASSWORD}'",
        "trueup init --from-connector connector.toml --out jobs",
    ],
    resolve_address,
    importer: Some(JobImporter {
        option: InitOption {
            name: "from-connector",
            value_name: "FILE",
            help: "Draft one job per index from the TOML file of Couchbase's Elasticsearch connector, without \
                   connecting to a server",
            keys: &[],
            conflicts_with: &[],
        },
        import_jobs,
    }),
};

fn resolve_address(arguments: &InitArguments<'_>) -> Result<Option<JobKeys>> {
    if !matches!(arguments.get_scheme(), Some("couchbase" | "couchbases")) {
        return Ok(None);
    }
    if !arguments.options.contains_key(BUCKET_OPTION.name) {
        return Err(Error::job("source.url", "a Couchbase source requires a bucket")
            .with_advice("Add --bucket NAME, or --bucket BUCKET/SCOPE/COLLECTION."));
    }
    Ok(Some(vec![("source.url", arguments.source.to_owned())]))
}

#[async_trait]
impl SourceConfig for CouchbaseConfig {
    fn validate(&self, _job: JobSettings<'_>) -> Result<()> {
        self.validate_values()
    }

    async fn connect(&self, context: &SourceContext<'_>) -> Result<Box<dyn Source>> {
        let source = CouchbaseSource::connect(self, context.job.document.build_envelope()).await?;
        Ok(Box::new(CouchbaseSource { rejection_log: RejectionLog::new(self, context), ..source }))
    }

    fn get_rate_limit(&self, requested: Option<NonZeroU32>) -> Option<NonZeroU32> {
        requested.or(self.rate)
    }

    fn skips_non_objects(&self) -> bool {
        true
    }

    async fn sample_records(&self, ids: &[&str], _is_id_given: bool) -> Result<RecordSample> {
        Ok(RecordSample::Keyed(CouchbaseSource::connect(self, None).await?.fetch_documents(ids).await?))
    }

    /// A collection often contains several document types, each with its own key prefix and its own index.
    fn infer_from_ids(&self, draft: &mut Draft, indexed_ids: &[&str]) {
        if indexed_ids.len() as u64 > MIN_GUARDED_COUNT
            && !draft.is_explicit("source.key_regex")
            && let Some(prefix) = find_type_prefix(indexed_ids)
        {
            draft.set_with_todo(
                "source.key_prefix",
                prefix,
                "Every sampled id starts with this prefix. Remove this setting if the indexer also indexes other keys.",
            );
        }
    }
}

/// Returns the first word and its separator, such as `product::`, if all `ids` start with them.
fn find_type_prefix<'a>(ids: &[&'a str]) -> Option<&'a str> {
    let (first_id, is_separator) = (*ids.first()?, |character: char| !character.is_alphanumeric());
    let suffix = first_id[first_id.find(is_separator)?..].trim_start_matches(is_separator);
    first_id.strip_suffix(suffix).filter(|prefix| ids.iter().all(|id| id.starts_with(prefix)))
}
