//! Lets a source read indexed documents by id.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::OnceCell;

use crate::document::config::DocumentConfig;
use crate::error::Result;
use crate::index::inspector::{IndexConnector, IndexInspector};
use crate::model::records::{IndexLocation, is_indexable};

const BATCH_SIZE: usize = 200;

/// Connects on first use, because most runs never use it.
pub struct IndexLookup {
    connector: Arc<dyn IndexConnector>,
    index: OnceCell<Result<Box<dyn IndexInspector>>>,
}

impl IndexLookup {
    pub fn new(connector: Arc<dyn IndexConnector>) -> Self {
        Self { connector, index: OnceCell::new() }
    }

    /// Returns the id and the body of each indexed copy of `ids`.
    pub async fn get_copies(&self, ids: &[&str]) -> Result<Vec<(String, Bytes)>> {
        let ids = Vec::from_iter(ids.iter().copied().filter(|id| is_indexable(id)));
        let mut bodies = Vec::new();
        for ids in ids.chunks(BATCH_SIZE) {
            let connect = || async { self.connector.connect(&DocumentConfig::default()).await };
            let index = self.index.get_or_init(connect).await.as_ref().map_err(Clone::clone)?;
            let (topology, mut locations) = (index.topology(), index.locate_copies(ids).await?);
            // A search misses a copy that was written after the last refresh, so the default location is read too.
            if let ([name], false) = (&topology.indices[..], self.connector.has_routing_field()) {
                let location = IndexLocation { index: name.clone(), routing: topology.routing.clone() };
                locations.extend(ids.iter().map(|id| ((*id).to_owned(), location.clone())));
                locations.sort();
                locations.dedup();
            }
            if !locations.is_empty() {
                let requests = Vec::from_iter(locations.iter().map(|(id, location)| (id.as_str(), location)));
                let copies = index.get_copies(&requests).await?;
                bodies.extend(
                    locations.into_iter().zip(copies).filter_map(|((id, _), copy)| Some((id, copy?.body))),
                );
            }
        }
        Ok(bodies)
    }
}
