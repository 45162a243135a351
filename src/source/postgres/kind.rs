//! The registry's entry for PostgreSQL.

use async_trait::async_trait;
use schemars::JsonSchema;

use super::config::PostgresConfig;
use super::infer::find_id_candidates;
use super::reader::Postgres;
use crate::config::draft::{Draft, format_sentence};
use crate::document::config::DocumentConfig;
use crate::error::{Error, Result};
use crate::source::config::{SourceConfig, parse_config};
use crate::source::context::SourceContext;
use crate::source::infer::{RecordModel, RecordSample};
use crate::source::kind::{InitArguments, InitOption, JobKeys, SourceKind};
use crate::source::{Source, SourceCapabilities};

const URL_SCHEMES: &[&str] = &["postgres", "postgresql"];

pub const KIND: SourceKind = SourceKind {
    name: "postgres",
    display_name: "PostgreSQL",
    parse_config: parse_config::<PostgresConfig>,
    build_schema: PostgresConfig::json_schema,
    record_model: RecordModel { has_nested_stamps: false, has_json_text: true, ..RecordModel::DEFAULT },
    address_help: "a postgres:// URL",
    schemes_with_user: URL_SCHEMES,
    init_options: &[
        InitOption {
            name: "table",
            value_name: "NAME",
            help: "The PostgreSQL table or view [default: the alias's name]",
            keys: &["source.table"],
            conflicts_with: &["query"],
        },
        InitOption {
            name: "query",
            value_name: "SQL",
            help: "A select statement that returns one row per document, instead of a table",
            keys: &["source.query"],
            conflicts_with: &["table"],
        },
    ],
    init_examples: &[
        "trueup init --source \"$PG_URL\" --table products --index https://search:9200 --alias products",
    ],
    resolve_address,
    importer: None,
};

fn resolve_address(arguments: &InitArguments<'_>) -> Result<Option<JobKeys>> {
    let has_relation = ["table", "query"].iter().any(|name| arguments.options.contains_key(name));
    // A connection string such as `host=db dbname=shop` has no scheme, so only the options identify it.
    if !arguments.get_scheme().map_or(has_relation, |scheme| URL_SCHEMES.contains(&scheme)) {
        return Ok(None);
    }
    let mut keys = vec![("source.url", arguments.source.to_owned())];
    keys.extend(arguments.alias.filter(|_| !has_relation).map(|alias| ("source.table", alias.to_owned())));
    Ok(Some(keys))
}

#[async_trait]
impl SourceConfig for PostgresConfig {
    async fn connect(&self, context: &SourceContext<'_>) -> Result<Box<dyn Source>> {
        let mut source = Postgres::connect(self).await?;
        source.ensure_columns_readable(context.job)?;
        if source.relation.id.is_padded() {
            let index = context.index_connector.connect(&DocumentConfig::default()).await?;
            source.detect_id_padding(&*index).await?;
        }
        Ok(Box::new(source))
    }

    fn get_query(&self) -> Option<&str> {
        self.query.as_deref()
    }

    async fn sample_records(&self, ids: &[&str], is_id_given: bool) -> Result<RecordSample> {
        let candidates = find_id_candidates(self, is_id_given.then_some(self.id.as_str()), ids).await?;
        Ok(RecordSample::Candidates { candidates, document_field: self.document.clone() })
    }

    fn annotate_draft(&self, draft: &mut Draft, capabilities: &SourceCapabilities) {
        match &capabilities.staleness_error {
            Some(Error { key: Some(key), .. }) if key == "source.url" => draft.add_todo(
                "source.confirm_url",
                "${PRIMARY_URL}",
                "`url` is a replica. A repair also needs the URL of the primary.",
            ),
            Some(error) => draft.add_todo("source.authoritative", true, format_sentence(&error.to_string())),
            None => {}
        }
    }
}
