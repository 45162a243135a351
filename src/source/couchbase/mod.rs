//! A Couchbase collection. The query service lists the keys, and the key-value service returns the documents.

mod address;
mod config;
mod connection;
mod connector;
mod credentials;
mod handshake;
pub mod kind;
mod lister;
mod plan;
mod reader;
mod rejection_log;
mod scan;
mod statement;

use async_trait::async_trait;
use futures::TryStreamExt;

use super::key_filter::is_lossy;
use super::{Source, SourceCapabilities, create_document};
use crate::document::envelope::Envelope;
use crate::document::json::Parser;
use crate::error::Result;
use crate::model::diagnosis::Diagnosis;
use crate::model::finding::Finding;
use crate::model::records::{AliasTopology, SourceDocument};
use crate::model::stamp::Stamp;
use crate::scan_sink::ScanSink;
use crate::util::time::Timestamp;
use config::CouchbaseConfig;
use connection::Connection;
use handshake::BucketInfo;
use lister::KeyLister;
use plan::{AccessMethod, ListingPlan};
use reader::{Document, DocumentDecoder, DocumentReader, ReadMode};
use rejection_log::RejectionLog;
use scan::Scan;
use statement::StatementBuilder;

const EMPTINESS_CHECK_BATCH_SIZE: usize = 16;
const INVALID_KEY_DETAIL: &str =
    "the document cannot be read because its Couchbase key is not UTF-8. Store it under another key.";
const LOCKED_DETAIL: &str =
    "the document stayed locked for longer than source.timeout, and a lock hides its CAS";

struct CouchbaseSource {
    lister: KeyLister,
    plan: ListingPlan,
    decoder: DocumentDecoder,
    fetch_mode: ReadMode,
    rejection_log: Option<RejectionLog>,
    capabilities: SourceCapabilities,
}

impl CouchbaseSource {
    /// With an `envelope`, keys and bodies are interpreted as the connector interprets them.
    ///
    /// Returns a job error if the password, bucket, scope or collection is wrong, or if no index lists the keys.
    async fn connect(config: &CouchbaseConfig, envelope: Option<Envelope>) -> Result<Self> {
        let lister = KeyLister {
            key_filter: config.build_key_filter()?.with_envelope(envelope.as_ref()),
            connection: Connection::open(config).await?,
            statements: StatementBuilder::new(config),
            stream_count: config.streams,
            page_size: config.page_size,
        };
        let plan = ListingPlan::discover(&lister, config.sequential_scan).await?;
        let limitation = (plan.access == AccessMethod::SequentialScan)
            .then_some("A sequential scan listed the keys, and may have missed the most recent writes.");
        let capabilities = SourceCapabilities {
            has_version: true,
            has_updated_at: config.updated_at.is_some(),
            time_fields: Vec::from_iter(config.updated_at.clone()),
            limitations: Vec::from_iter(limitation.map(String::from)),
            host: Some(lister.connection.hosts.clone()),
            database: Some(format!("{}.{}.{}", config.bucket, config.scope, config.collection)),
            ..SourceCapabilities::default()
        };
        let decoder = DocumentDecoder {
            updated_at: config.updated_at.clone(),
            trims_trailing_bytes: envelope.is_some(),
        };
        let has_metadata = envelope.is_some_and(|envelope| envelope.metadata_field.is_some());
        let fetch_mode = if has_metadata { ReadMode::BodyAndMetadata } else { ReadMode::Body };
        Ok(Self { lister, plan, decoder, fetch_mode, rejection_log: None, capabilities })
    }

    fn filter_selected_keys(&self, ids: &[&str]) -> Vec<String> {
        ids.iter().filter(|id| self.lister.key_filter.contains(id)).map(|id| (*id).to_owned()).collect()
    }

    /// Returns the ids that are the lossy decoding of a listed non-UTF-8 key. A read finds nothing for such an id.
    async fn find_invalid_keys(&self, ids: &[&str], is_found: impl Fn(&str) -> bool) -> Result<Vec<String>> {
        let mut invalid_keys = Vec::new();
        for id in ids {
            if is_lossy(id)
                && self.lister.key_filter.contains(id)
                && !is_found(id)
                && self.lister.has_lossy_key(id).await?
            {
                invalid_keys.push((*id).to_owned());
            }
        }
        Ok(invalid_keys)
    }

    fn create_reader(&self) -> DocumentReader<'_> {
        let covering_index = (self.plan.access == AccessMethod::Covering).then_some(&self.lister);
        DocumentReader { connection: &self.lister.connection, covering_index }
    }
}

#[async_trait]
impl Source for CouchbaseSource {
    fn capabilities(&self) -> &SourceCapabilities {
        &self.capabilities
    }

    async fn count_documents(&self) -> Result<u64> {
        self.lister.count_keys().await
    }

    /// A collection whose documents have all expired is empty, although their keys are still listed.
    async fn is_empty(&self) -> Result<bool> {
        let mut pages = self.lister.list_pages_in_order(EMPTINESS_CHECK_BATCH_SIZE);
        while let Some(rows) = pages.try_next().await? {
            for rows in rows.chunks(EMPTINESS_CHECK_BATCH_SIZE) {
                let keys = rows.iter().map(|row| row.key.clone()).collect();
                if !self.create_reader().find_existing_keys(keys).await?.is_empty() {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    async fn scan(&self, sink: ScanSink<'_>) -> Result<()> {
        let KeyLister { connection, statements, key_filter, .. } = &self.lister;
        if let Some(cause) = self.plan.describe_missing_stamps().filter(|_| !sink.include_bodies) {
            let statement = &self.plan.create_index;
            tracing::warn!("{cause}. To avoid these reads, create a covering index: {statement}");
        }
        if key_filter.is_unfiltered() {
            let counts = connection.query::<u64>(statements.build_total_count_query()).await?;
            sink.add_to_total(counts.iter().sum());
        }
        Scan::run(&self.lister, self.create_reader(), &self.decoder, sink).await
    }

    async fn fetch_documents(&self, ids: &[&str]) -> Result<Vec<SourceDocument>> {
        let documents =
            self.create_reader().read_documents(self.filter_selected_keys(ids), self.fetch_mode).await?;
        let is_found = |id: &str| documents.iter().any(|document| document.key == id);
        let invalid_keys = self.find_invalid_keys(ids, is_found).await?;
        let mut parser = Parser::default();
        let convert_document = |mut document: Document| SourceDocument {
            stamp: self.decoder.decode_document(&mut document, &mut parser),
            token: document.cas,
            // A CAS is a timestamp in nanoseconds.
            changed_at: document.cas.map(|cas| Timestamp((cas / 1_000_000).cast_signed())),
            body: document.cas.map(|_| document.body).ok_or_else(|| LOCKED_DETAIL.to_owned()),
            id: document.key,
            metadata: document.metadata,
        };
        let create_unreadable =
            |id| create_document(id, Stamp::default(), None, Err(INVALID_KEY_DETAIL.to_owned()));
        let unreadable = invalid_keys.into_iter().map(create_unreadable);
        Ok(documents.into_iter().map(convert_document).chain(unreadable).collect())
    }

    async fn find_existing_ids(&self, ids: &[&str]) -> Result<Vec<String>> {
        let existing_keys = self.create_reader().find_existing_keys(self.filter_selected_keys(ids)).await?;
        let invalid_keys =
            self.find_invalid_keys(ids, |id| existing_keys.iter().any(|key| key == id)).await?;
        Ok([existing_keys, invalid_keys].concat())
    }

    async fn annotate_findings(&self, findings: &mut [&mut Finding], topology: &AliasTopology) {
        if let Some(rejection_log) = &self.rejection_log {
            rejection_log.annotate_findings(findings, topology).await;
        }
    }

    /// Stored ledgers contain the hash of this text, so its format must not change.
    ///
    /// On Capella without `ca_file`, the bucket UUID and the collection id are unknown. The names alone are then
    /// sufficient, because a CAS is a nanosecond timestamp and does not repeat for a key.
    async fn get_identity(&self) -> Result<Option<String>> {
        let KeyLister { connection, statements, key_filter, .. } = &self.lister;
        let BucketInfo { bucket_uuid, collection_id, .. } = &connection.bucket_info;
        let (keyspace, keys) = (&statements.keyspace, key_filter.format_identity());
        Ok(Some(format!("{keyspace} {bucket_uuid:?} {collection_id:?} {keys}")))
    }

    async fn list_sample_ids(&self, count: usize) -> Result<Vec<String>> {
        let (mut pages, mut ids) = (self.lister.list_pages_in_order(count), Vec::new());
        while ids.len() < count
            && let Some(rows) = pages.try_next().await?
        {
            ids.extend(rows.into_iter().map(|row| row.key));
        }
        ids.truncate(count);
        Ok(ids)
    }

    async fn run_checks(&self) -> Result<Vec<Diagnosis>> {
        let description = format!("Couchbase, collection {}", self.lister.statements.keyspace);
        Ok(vec![Diagnosis::ok("source", description), self.plan.to_diagnosis()])
    }
}

#[cfg(test)]
mod tests {
    use couchbase_standin::{Options, PASSWORD, StandIn, USERNAME};

    use super::*;

    #[tokio::test]
    async fn the_identity_has_the_format_of_stored_ledgers() {
        let stand_in = StandIn::start(Options::default()).unwrap();
        stand_in.default_collection().create_covering_index(&[]);
        let config = serde_json::json!({
            "url": stand_in.connection_string(), "username": USERNAME, "password": PASSWORD, "bucket": "default",
        });
        let source = CouchbaseSource::connect(&serde_json::from_value(config).unwrap(), None).await.unwrap();
        let expected = concat!(
            r#"`default`.`_default`.`_default` Some("000000000000000000000000e35e00df") Some(0) "#,
            r#"Keys { prefix: "", only: None, except: None }"#
        );
        assert_eq!(source.get_identity().await.unwrap().unwrap(), expected);
    }
}
