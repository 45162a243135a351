//! Reads the given ids by searching the alias, which finds them under any routing and in any of its indices.

use std::collections::HashMap;

use futures::stream::{self, TryStreamExt};
use serde_json::json;

use super::hits;
use super::read_mode::{ReadMode, get_reader_count};
use super::sizing::BatchPlan;
use crate::document::json::Parser;
use crate::error::Result;
use crate::index::elasticsearch::bisect::send_bisecting;
use crate::index::elasticsearch::connection::Elasticsearch;
use crate::model::records::is_indexable;
use crate::scan_sink::{IdIterator, ScanPage, ScanSink, ScanStream};
use crate::util::batch::split_by_count;

struct IdScan<'a> {
    elasticsearch: &'a Elasticsearch,
    sink: ScanSink<'a>,
    stream: ScanStream<'a>,
    read_mode: ReadMode,
}

pub async fn scan_ids(elasticsearch: &Elasticsearch, ids: IdIterator, sink: ScanSink<'_>) -> Result<()> {
    elasticsearch.refresh_slow_indices().await?;
    elasticsearch.sizes.skip_index_sample();
    let read_mode = ReadMode::choose(elasticsearch, sink);
    let scan = IdScan { elasticsearch, sink, stream: sink.start_stream(), read_mode };
    let batch_size = sink.get_max_page_size().min(elasticsearch.alias.get_max_query_ids());
    stream::iter(split_by_count(ids, || batch_size))
        .try_for_each_concurrent(get_reader_count(), |ids| scan.scan_batch(ids))
        .await?;
    scan.stream.finish();
    Ok(())
}

impl IdScan<'_> {
    async fn scan_batch(&self, ids: Vec<String>) -> Result<()> {
        let ids = Vec::from_iter(ids.iter().map(String::as_str).filter(|id| is_indexable(id)));
        if self.read_mode != ReadMode::Bodies {
            return send_bisecting(&ids, |ids| self.deliver_ids(ids)).await.map(drop);
        }
        let mut plan = BatchPlan::new(&self.elasticsearch.sizes, ids.len());
        while let Some(positions) = plan.take_request() {
            let request_ids = Vec::from_iter(positions.iter().map(|position| ids[*position]));
            let sizes = send_bisecting(&request_ids, |ids| self.deliver_ids(ids)).await?;
            plan.record_sizes(&positions, &sizes);
        }
        Ok(())
    }

    /// Returns the byte count of each id's hits, or `None` if `ids` must be split.
    async fn deliver_ids(&self, ids: &[&str]) -> Result<Option<Vec<usize>>> {
        let primaries = &self.elasticsearch.primaries;
        match primaries.retry_read(|| self.search_ids(ids, self.read_mode)).await? {
            None if ids.len() == 1 => {
                primaries.retry_read(|| self.search_ids(ids, ReadMode::Unreadable)).await
            }
            sizes => Ok(sizes),
        }
    }

    /// Returns `None`, and delivers nothing, if a document is not valid JSON or several ids fill the reply.
    async fn search_ids(&self, ids: &[&str], read_mode: ReadMode) -> Result<Option<Vec<usize>>> {
        let Self { elasticsearch, sink, .. } = *self;
        let size = elasticsearch.get_id_search_size(ids.len());
        let mut request = read_mode.build_request(elasticsearch, sink, &json!({"ids": {"values": ids}}));
        request["size"] = size.into();
        let bodies = elasticsearch.primaries.send_search(&elasticsearch.alias.name, &request).await?;
        let (page_bodies, can_split) = (bodies.clone(), ids.len() > 1);
        let read = move |page: &mut ScanPage| {
            let mut parsers = Vec::from_iter(page_bodies.iter().map(|_| Parser::default()));
            let (mut all_hits, mut sizes) = (Vec::new(), HashMap::<String, usize>::new());
            for (parser, body) in parsers.iter_mut().zip(&page_bodies) {
                all_hits.extend(hits::iterate_hits(hits::parse_reply(parser, body)?)?);
            }
            if all_hits.len() >= size && can_split {
                return Ok(None);
            }
            for hit in &all_hits {
                read_mode.deliver_hit(hit, None, page)?;
                if read_mode == ReadMode::Bodies {
                    *sizes.entry(hit.get_id()?.into_owned()).or_default() += hit.byte_count;
                }
            }
            Ok(Some(sizes))
        };
        let list_sizes = |sizes: HashMap<String, usize>| {
            ids.iter().map(|id| sizes.get(*id).copied().unwrap_or(0)).collect()
        };
        let has_invalid_json = || bodies.iter().any(|body| hits::is_invalid_json(body));
        match self.stream.process_page(bodies.iter().map(|body| body.len()).sum(), read).await {
            Err(_) if read_mode == ReadMode::Bodies && has_invalid_json() => Ok(None),
            result => Ok(result?.map(list_sizes)),
        }
    }
}
