//! An export file: NDJSON, or one JSON array.

mod backslashes;
mod cbexport;
mod config;
mod infer;
pub mod kind;
mod load;
mod offset_table;
mod split;
mod store;

use std::collections::HashSet;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use async_trait::async_trait;
use futures::stream::{self, StreamExt, TryStreamExt};
use tokio::sync::OnceCell;

use super::index_lookup::IndexLookup;
use super::{Source, SourceCapabilities};
use crate::error::{Error, Result};
use crate::model::diagnosis::Diagnosis;
use crate::model::records::SourceDocument;
use crate::reconcile::compare::comparison::Comparison;
use crate::scan_sink::{ScanPage, ScanSink, ScannedBody};
use crate::util::spill::Extent;
use crate::util::thread_pool::get_core_count;
use backslashes::{Escaping, build_doubled_error, build_uncertain_error};
use config::FileConfig;
use load::{Content, load_export};
use split::add_path_context;
use store::Record;

struct FileSource {
    config: FileConfig,
    capabilities: SourceCapabilities,
    /// The state of the file when it was opened.
    metadata: Metadata,
    comparison: Arc<Comparison>,
    /// Reads the indexed copies, to interpret ambiguous records. Without it, each record is read as plain JSON.
    lookup: Option<IndexLookup>,
    /// Loaded on first use, so that loading overlaps with the index scan.
    content: OnceCell<Result<Arc<Content>>>,
}

impl FileSource {
    fn open(config: &FileConfig) -> Result<Self> {
        let build_error = |cause: String| {
            add_path_context(&config.path, Error::job("source.path", cause))
                .with_advice("Set source.path to a readable export file.")
        };
        let metadata = std::fs::metadata(&config.path).map_err(|error| build_error(error.to_string()))?;
        if metadata.is_dir() {
            return Err(build_error("it is a directory".to_owned()));
        }
        Ok(Self {
            config: config.clone(),
            capabilities: build_capabilities(config),
            metadata,
            comparison: Arc::default(),
            lookup: None,
            content: OnceCell::new(),
        })
    }

    /// Always succeeds for a pipe, whose metadata changes with every write.
    fn ensure_unchanged(&self) -> Result<()> {
        let (path, before) = (&self.config.path, &self.metadata);
        if !before.is_file() {
            return Ok(());
        }
        let change = match std::fs::metadata(path) {
            Err(error) => &format!("it can no longer be read: {error}"),
            Ok(now) if (now.dev(), now.ino()) != (before.dev(), before.ino()) => {
                "it was replaced by another file"
            }
            Ok(now) if now.len() != before.len() => {
                &format!("its size changed from {} to {} bytes", before.len(), now.len())
            }
            Ok(now) if now.modified().ok() != before.modified().ok() => "it has a new modification time",
            Ok(_) => return Ok(()),
        };
        Err(Error::failed(format!("the export {} changed during the run ({change})", path.display()))
            .with_advice("Run again when the export is complete."))
    }

    /// Fails if the file has changed. That error takes precedence, because a change also explains a read error.
    async fn get_content(&self) -> Result<Arc<Content>> {
        let content = self.content.get_or_init(|| self.load_content()).await;
        self.ensure_unchanged()?;
        content.clone()
    }

    async fn load_content(&self) -> Result<Arc<Content>> {
        let (config, comparison) = (self.config.clone(), self.comparison.clone());
        let loading = tokio::task::spawn_blocking(move || load_export(&config, comparison));
        let (mut content, backslashes) = loading
            .await
            .map_err(|error| Error::failed(format!("the task that loads the export failed: {error}")))??;
        if let Some(lookup) = &self.lookup {
            content.escaping = backslashes.detect_escaping(lookup).await?;
        }
        match content.escaping {
            Escaping::Doubled => Err(add_path_context(&self.config.path, build_doubled_error())),
            // The copy under the correct id would be reported as an orphan.
            Escaping::Unknown if backslashes.has_ambiguous_id => {
                Err(add_path_context(&self.config.path, build_uncertain_error()))
            }
            _ => Ok(Arc::new(content)),
        }
    }

    async fn filter_indexed_ids(&self, ids: &[&str]) -> Result<HashSet<String>> {
        match &self.lookup {
            Some(lookup) => Ok(lookup.get_copies(ids).await?.into_iter().map(|(id, _)| id).collect()),
            None => Ok(ids.iter().map(|id| (*id).to_owned()).collect()),
        }
    }

    /// Returns the ids in one page of `wrapped_values` that have an indexed copy.
    async fn list_indexed_values(&self, content: &Content, page: Extent) -> Result<HashSet<String>> {
        let ids = content.wrapped_values.list_ids(page)?;
        self.filter_indexed_ids(&Vec::from_iter(ids.iter().map(String::as_str))).await
    }
}

fn build_capabilities(config: &FileConfig) -> SourceCapabilities {
    let (staleness_error, limitation) = match (config.as_of, config.authoritative) {
        (Some(as_of), _) => {
            let cause = format!(
                "the export shows the source as of {as_of}, so a write could restore a document that was deleted or \
                 changed later, even with source.authoritative"
            );
            let advice = "Use this job only to audit. If no data is newer than this file, you can instead remove \
                          source.as_of and set source.authoritative = true.";
            let limitation =
                format!("The source is an export as of {as_of}, and does not contain later changes.");
            (Some(Error::job("source.as_of", cause).with_advice(advice)), Some(limitation))
        }
        (None, false) => {
            let error = Error::job(
                "source.path",
                "an export may be out of date, so a write could overwrite newer data",
            );
            let advice = "If no data is newer than this file, set source.authoritative = true.";
            let limitation = "The source is an export, and does not contain changes made after it.";
            (Some(error.with_advice(advice)), Some(limitation.to_owned()))
        }
        (None, true) => (None, None),
    };
    SourceCapabilities {
        has_version: config.version.is_some(),
        has_updated_at: config.updated_at.is_some(),
        time_fields: Vec::from_iter(config.updated_at.clone()),
        has_cheap_bodies: true,
        as_of: config.as_of,
        staleness_error,
        limitations: Vec::from_iter(limitation),
        database: config.path.file_name().map(|name| name.to_string_lossy().into_owned()),
        ..SourceCapabilities::default()
    }
}

#[async_trait]
impl Source for FileSource {
    fn capabilities(&self) -> &SourceCapabilities {
        &self.capabilities
    }

    async fn open_records(&self) -> Result<Option<Box<dyn Source>>> {
        // A pipe cannot be read twice.
        if self.config.document.is_none() || !self.config.path.is_file() {
            return Ok(None);
        }
        let config = FileConfig { document: None, trust_backslashes: true, ..self.config.clone() };
        Ok(Some(Box::new(Self { metadata: self.metadata.clone(), ..Self::open(&config)? })))
    }

    async fn list_sample_ids(&self, count: usize) -> Result<Vec<String>> {
        let documents = &self.get_content().await?.documents;
        let Some(page) = documents.pages.first() else { return Ok(Vec::new()) };
        Ok(documents.list_ids(*page)?.into_iter().take(count).collect())
    }

    async fn run_checks(&self) -> Result<Vec<Diagnosis>> {
        let (path, count) =
            (self.config.path.display(), indicatif::HumanCount(self.count_documents().await?));
        Ok(vec![Diagnosis::ok("source", format!("{path} has {count} records, each with an id"))])
    }

    async fn count_documents(&self) -> Result<u64> {
        let content = self.get_content().await?;
        let mut count = content.documents.record_count;
        for page in &content.wrapped_values.pages {
            count += self.list_indexed_values(&content, *page).await?.len() as u64;
        }
        Ok(count)
    }

    async fn is_empty(&self) -> Result<bool> {
        Ok(self.get_content().await?.documents.record_count == 0 && self.count_documents().await? == 0)
    }

    async fn scan(&self, sink: ScanSink<'_>) -> Result<()> {
        let (content, scan_stream) = (self.get_content().await?, sink.start_stream());
        let (partition, include_bodies) = (sink.partition, sink.include_bodies);
        sink.add_to_total(content.documents.record_count);
        // For a page of `wrapped_values`, `indexed_values` has the ids to deliver.
        let deliver_page = |extent: Extent, indexed_values: Option<HashSet<String>>| {
            let content = content.clone();
            scan_stream.process_page(extent.length, move |page: &mut ScanPage| {
                let store =
                    if indexed_values.is_some() { &content.wrapped_values } else { &content.documents };
                store.read_records(extent, |Record { id, stamp, body }| {
                    if partition.is_some_and(|partition| !partition.contains_id(id))
                        || indexed_values.as_ref().is_some_and(|ids| !ids.contains(id))
                    {
                        return Ok(());
                    }
                    let body = body.filter(|body| !content.is_uncertain(id, body));
                    page.add_source_document(id, stamp, None, ScannedBody::new(include_bodies, body))
                })
            })
        };
        let pages = stream::iter(content.documents.pages.clone()).map(Ok);
        pages.try_for_each_concurrent(get_core_count(), |page| deliver_page(page, None)).await?;
        for page in &content.wrapped_values.pages {
            deliver_page(*page, Some(self.list_indexed_values(&content, *page).await?)).await?;
        }
        self.ensure_unchanged()?;
        scan_stream.finish();
        Ok(())
    }

    async fn fetch_documents(&self, ids: &[&str]) -> Result<Vec<SourceDocument>> {
        let (content, mut documents, mut values) = (self.get_content().await?, Vec::new(), Vec::new());
        for id in ids {
            content.documents.find_documents(id, &mut documents)?;
            content.wrapped_values.find_documents(id, &mut values)?;
        }
        let indexed_ids =
            self.filter_indexed_ids(&Vec::from_iter(values.iter().map(|value| value.id.as_str()))).await?;
        documents.extend(values.into_iter().filter(|value| indexed_ids.contains(&value.id)));
        for document in &mut documents {
            if document.body.as_ref().is_ok_and(|body| content.is_uncertain(&document.id, body)) {
                document.body = Err(build_uncertain_error().to_string());
            }
        }
        Ok(documents)
    }

    async fn find_existing_ids(&self, ids: &[&str]) -> Result<Vec<String>> {
        Ok(self.fetch_documents(ids).await?.into_iter().map(|document| document.id).collect())
    }

    async fn get_identity(&self) -> Result<Option<String>> {
        Ok(None)
    }
}
