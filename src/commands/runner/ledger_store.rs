//! `--state`: downloads the ledger before a run, and uploads the updated ledger after it.

use super::connections::Connections;
use crate::engine::scan::ledger::Ledger;
use crate::error::Result;
use crate::index::inspector::IndexInspector;
use crate::job::Job;
use crate::model::partition::Partition;
use crate::reconcile::ledger::LedgerIdentity;
use crate::storage::{Location, Store};

/// Why [`LedgerStore::download`] returned `None`.
pub const NO_CHANGE_TOKENS_REASON: &str = "the source has no change token for each document, which a ledger \
    requires (for example, an export, a query, a view, or a table with row-level security)";

pub struct LedgerStore {
    store: Store,
    file_name: String,
    pub ledger: Ledger,
}

impl LedgerStore {
    /// Returns `None` if the source does not support a ledger.
    pub async fn download(
        location: &Location,
        job: &Job,
        partition: Option<Partition>,
        Connections { source, index, .. }: &Connections,
    ) -> Result<Option<Self>> {
        let suffix =
            partition.map(|Partition { index, count }| format!(".{index}-of-{count}")).unwrap_or_default();
        let (store, file_name) = (location.open()?, format!("{}{suffix}.ledger", job.name));
        let (source_identity, file) = futures::try_join!(source.get_identity(), store.download(&file_name))?;
        let Some(source_identity) = source_identity else { return Ok(None) };
        let identity =
            LedgerIdentity::new(&job.describe_projection(), &source_identity, &index.format_identity());
        let modified_at = file.as_ref().and_then(|file| file.metadata().ok()?.modified().ok());
        let mut ledger = Ledger::new(identity, file);
        if modified_at.is_some() && modified_at < source.capabilities().started_at {
            ledger = ledger.discard_previous(
                "the source's server was restarted after the ledger was written, and may have been restored from a backup",
            );
        }
        Ok(Some(Self { store, file_name, ledger }))
    }

    /// A failure is only logged, because the verdict does not depend on the upload.
    pub async fn upload(self) {
        let Some(file) = self.ledger.into_updated_file() else { return };
        if let Err(error) = self.store.upload(&self.file_name, file).await {
            tracing::warn!("the ledger was not stored, so the next run will read more documents: {error}");
        }
    }
}
