//! Limits the rate at which any source is read.

use async_trait::async_trait;

use super::{Source, SourceCapabilities};
use crate::error::Result;
use crate::model::diagnosis::Diagnosis;
use crate::model::finding::Finding;
use crate::model::records::{AliasTopology, SourceDocument};
use crate::net::rate_limit::RateLimiter;
use crate::scan_sink::ScanSink;

pub struct RateLimitedSource {
    pub source: Box<dyn Source>,
    pub rate_limiter: RateLimiter,
}

#[async_trait]
#[deny(clippy::missing_trait_methods, reason = "a default method would bypass the source")]
impl Source for RateLimitedSource {
    fn capabilities(&self) -> &SourceCapabilities {
        self.source.capabilities()
    }

    async fn count_documents(&self) -> Result<u64> {
        self.source.count_documents().await
    }

    async fn is_empty(&self) -> Result<bool> {
        self.source.is_empty().await
    }

    async fn scan(&self, sink: ScanSink<'_>) -> Result<()> {
        self.source.scan(sink.with_rate_limiter(&self.rate_limiter)).await
    }

    async fn fetch_documents(&self, ids: &[&str]) -> Result<Vec<SourceDocument>> {
        let documents = self.source.fetch_documents(ids).await?;
        self.rate_limiter.consume_quota(ids.len()).await;
        Ok(documents)
    }

    async fn find_existing_ids(&self, ids: &[&str]) -> Result<Vec<String>> {
        let mut existing_ids = Vec::new();
        for ids in ids.chunks(self.rate_limiter.max_batch_size()) {
            existing_ids.extend(self.source.find_existing_ids(ids).await?);
            self.rate_limiter.consume_quota(ids.len()).await;
        }
        Ok(existing_ids)
    }

    async fn get_identity(&self) -> Result<Option<String>> {
        self.source.get_identity().await
    }

    fn get_schema_revision(&self) -> u64 {
        self.source.get_schema_revision()
    }

    async fn list_open_transactions(&self) -> Result<Vec<String>> {
        self.source.list_open_transactions().await
    }

    async fn annotate_findings(&self, findings: &mut [&mut Finding], topology: &AliasTopology) {
        self.source.annotate_findings(findings, topology).await;
    }

    async fn open_records(&self) -> Result<Option<Box<dyn Source>>> {
        let Some(source) = self.source.open_records().await? else { return Ok(None) };
        Ok(Some(Box::new(Self { source, rate_limiter: self.rate_limiter.clone() })))
    }

    async fn list_sample_ids(&self, count: usize) -> Result<Vec<String>> {
        self.source.list_sample_ids(count).await
    }

    async fn run_checks(&self) -> Result<Vec<Diagnosis>> {
        self.source.run_checks().await
    }
}
