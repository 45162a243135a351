//! Reads every document of the alias, with one point in time for each shard.

use std::ops::Range;

use bytes::Bytes;
use futures::stream::{self, StreamExt, TryStreamExt};
use serde_json::{Value, json};

use super::hits::{self, Hit};
use super::lookahead::{Lookahead, SizedHit, Step};
use super::point_in_time::PointInTime;
use super::primaries::Shard;
use super::read_mode::{ReadMode, get_reader_count};
use super::sizing::PAGE_BYTES;
use crate::document::json::{Node, Parser};
use crate::error::{Error, ErrorKind, Result};
use crate::index::IndexReader;
use crate::index::elasticsearch::connection::Elasticsearch;
use crate::index::elasticsearch::http::build_protocol_error;
use crate::net::retry::retry_transient;
use crate::scan_sink::{ScanPage, ScanSink, ScanStream};

/// The size of a failed page is divided by this, and later pages grow back by the same factor.
const PAGE_SCALE_FACTOR: usize = 4;
/// A page of no more hits than this is read without sampling ahead.
const MAX_UNSAMPLED_HITS: usize = 16;
const LISTING_HITS: usize = 2_000;
/// A shard is split among readers only if each gets at least this many documents.
const MIN_RANGE_DOCUMENTS: u64 = 5_000;
/// How many times a shard's scan may start, if its point in time is lost.
const MAX_SHARD_ATTEMPTS: usize = 3;
/// When the node of a point in time fails, the cluster returns ordinary transient errors. After this many
/// attempts, a new point in time is opened on a live copy of the shard.
const MAX_POINT_IN_TIME_ATTEMPTS: usize = 4;

struct Scan<'a> {
    elasticsearch: &'a Elasticsearch,
    sink: ScanSink<'a>,
    read_mode: ReadMode,
    readers_per_shard: u64,
    document_count: u64,
}

/// One attempt to scan one shard.
struct ShardAttempt<'a> {
    scan: &'a Scan<'a>,
    query: Value,
    point: PointInTime,
    stream: ScanStream<'a>,
    position: u32,
    can_restart: bool,
}

/// Where a page ended.
struct Cursor {
    hit_count: usize,
    byte_count: usize,
    /// The last hit's Lucene document number and its whole `sort` array.
    last: Option<(u64, Value)>,
}

pub async fn scan_documents(elasticsearch: &Elasticsearch, sink: ScanSink<'_>) -> Result<()> {
    let (shards, document_count) =
        futures::try_join!(elasticsearch.primaries.list_shards(), elasticsearch.count_documents())?;
    let read_mode = ReadMode::choose(elasticsearch, sink);
    sink.add_to_total(document_count);
    elasticsearch.sizes.skip_index_sample();
    let mut shards = Vec::from_iter((0..).zip(shards));
    shards.retain(|(position, shard)| sink.includes_shard(*position, &shard.index, shard.number));
    let readers = get_reader_count();
    let readers_per_shard = readers.div_ceil(shards.len().max(1)) as u64;
    let scan = Scan { elasticsearch, sink, read_mode, readers_per_shard, document_count };
    stream::iter(&shards)
        .map(Ok)
        .try_for_each_concurrent(readers, |(position, shard)| scan.scan_shard(*position, shard))
        .await
}

impl Scan<'_> {
    async fn scan_shard(&self, position: u32, shard: &Shard) -> Result<()> {
        let (elasticsearch, mut attempt_count) = (self.elasticsearch, 0);
        loop {
            let stream = self.sink.start_stream();
            let point = PointInTime::open(&elasticsearch.primaries, elasticsearch.family, shard).await?;
            elasticsearch.open_points.lock().push(point.clone());
            attempt_count += 1;
            let query = elasticsearch.alias.build_query(&shard.index);
            let can_restart = attempt_count < MAX_SHARD_ATTEMPTS;
            let attempt = ShardAttempt { scan: self, query, point, stream, position, can_restart };
            let result = attempt.read_shard(shard).await;
            attempt.point.close(&elasticsearch.client).await;
            elasticsearch.open_points.lock().retain(|open| !open.is_same_as(&attempt.point));
            match result {
                Err(error) if error.is_expired() && can_restart => {
                    tracing::warn!("restarting the scan of {shard}: {error}");
                }
                result => return result.map(|()| attempt.stream.finish()),
            }
        }
    }
}

impl ShardAttempt<'_> {
    async fn read_shard(&self, shard: &Shard) -> Result<()> {
        let read_count = |body: Bytes| async move {
            hits::read_total_count(hits::parse_reply(&mut Parser::default(), &body)?)
        };
        let request = json!({"query": self.query, "track_total_hits": true});
        let (expected_count, ..) = self.search(request, 0, read_count).await?;

        // Deleted and nested documents also have document numbers, so the last range is open-ended.
        let range_count = (expected_count / MIN_RANGE_DOCUMENTS).clamp(1, self.scan.readers_per_shard);
        let get_bound = |n| if n == range_count { u64::MAX } else { expected_count / range_count * n };
        let readers = (0..range_count).map(|n| self.read_range(get_bound(n)..get_bound(n + 1)));
        futures::future::try_join_all(readers).await?;
        let read_count = self.stream.get_document_count();
        if read_count != expected_count {
            let cause = format!("{shard} has {expected_count} documents, but the scan read {read_count}");
            return Err(Error::failed(cause).with_advice("Run the command again."));
        }
        Ok(())
    }

    async fn read_range(&self, range: Range<u64>) -> Result<()> {
        let scan = self.scan;
        let mut lookahead = Lookahead::new(scan.document_count, range.start);
        let (mut next, mut last_sort, mut mean_bytes) = (range.start, None, None::<usize>);
        let (mut read_mode, mut hit_limit) = (scan.read_mode, usize::MAX);
        loop {
            let remaining = usize::try_from(range.end.saturating_sub(next)).unwrap_or(usize::MAX);
            let fitting_count =
                mean_bytes.map_or(scan.read_mode.get_first_page_hits(), |bytes| (PAGE_BYTES / bytes).max(1));
            let mut size = fitting_count.min(hit_limit).min(self.get_max_hits()).min(remaining);
            if let Some(mean_bytes) =
                mean_bytes.filter(|_| read_mode == ReadMode::Bodies && size > MAX_UNSAMPLED_HITS)
            {
                size = self.plan_page(&mut lookahead, next, size, mean_bytes).await?;
            }
            if size == 0 {
                return Ok(());
            }
            let mut request = read_mode.build_request(scan.elasticsearch, scan.sink, &self.query);
            if let Some(previous) = next.checked_sub(1) {
                let build_first = || self.point.build_search_after(previous, &request["sort"]);
                request["search_after"] = last_sort.clone().unwrap_or_else(build_first);
            }
            let read = |body| self.read_page(body, read_mode, next..range.end);
            let (cursor, size, attempt_count) = self.search(request, size, read).await?;
            match cursor {
                None if size == 1 => read_mode = ReadMode::Unreadable,
                None => hit_limit = size.div_ceil(PAGE_SCALE_FACTOR),
                Some(Cursor { hit_count, byte_count, last: Some((document, sort)) }) if hit_count >= size => {
                    hit_limit =
                        if attempt_count > 1 { size } else { hit_limit }.saturating_mul(PAGE_SCALE_FACTOR);
                    (next, last_sort, mean_bytes, read_mode) =
                        (document + 1, Some(sort), Some(byte_count.div_ceil(hit_count)), scan.read_mode);
                }
                Some(_) => return Ok(()),
            }
        }
    }

    fn get_max_hits(&self) -> usize {
        self.scan.elasticsearch.alias.get_max_hits().min(self.scan.sink.get_max_page_size())
    }

    /// The number of hits from the document number `next`, at most `max_hits`, that keeps the page's bytes bounded.
    async fn plan_page(
        &self,
        lookahead: &mut Lookahead,
        next: u64,
        max_hits: usize,
        mean_bytes: usize,
    ) -> Result<usize> {
        loop {
            match lookahead.plan_page(next, max_hits, mean_bytes) {
                Step::Read { hit_count } => return Ok(hit_count),
                Step::Sample { start, hit_count } => {
                    let min_score = 1.0 - 1.0 / lookahead.interval as f64;
                    let query = json!({
                        "query": self.query, "random_score": {}, "boost_mode": "replace", "min_score": min_score,
                    });
                    // With a source filter the server rewrites each document, so the reply is valid JSON.
                    let request =
                        json!({"query": {"function_score": query}, "_source": {"excludes": ["_trueup"]}});
                    let (samples, requested_count) = self.fetch_sized_hits(request, start, hit_count).await?;
                    self.scan.elasticsearch.rate_limiter.consume_quota(samples.len()).await;
                    lookahead.add_samples(samples, requested_count);
                }
                Step::List => {
                    let request = json!({"query": self.query, "stored_fields": "_none_"});
                    match self.fetch_sized_hits(request, next, LISTING_HITS).await? {
                        (hits, _) if hits.is_empty() => return Ok(0),
                        (hits, _) => lookahead.add_listing(hits),
                    }
                }
            }
        }
    }

    /// The hits of `request` from the document number `start`, and the `size` of the last attempt.
    async fn fetch_sized_hits(
        &self,
        mut request: Value,
        start: u64,
        hit_count: usize,
    ) -> Result<(Vec<SizedHit>, usize)> {
        (request["sort"], request["track_total_hits"]) = (json!(["_doc"]), false.into());
        if let Some(previous) = start.checked_sub(1) {
            request["search_after"] = self.point.build_search_after(previous, &request["sort"]);
        }
        let read = |body: Bytes| async move {
            let (mut sized_hits, mut next) = (Vec::new(), start);
            hits::for_each_hit(&mut Parser::default(), &body, |hit| {
                sized_hits.push((read_position(&hit, &mut next)?.0, hit.byte_count));
                Ok(())
            })?;
            Ok(sized_hits)
        };
        let (sized_hits, size, _) = self.search(request, hit_count.min(self.get_max_hits()), read).await?;
        Ok((sized_hits, size))
    }

    /// Searches the point in time. Returns the result of `read`, the `size` of the last attempt, and the attempt
    /// count. A page may fail because of its size, for example on a circuit breaker, so each retry requests less.
    async fn search<T, F: Future<Output = Result<T>>>(
        &self,
        request: Value,
        mut next_size: usize,
        read: impl Fn(Bytes) -> F,
    ) -> Result<(T, usize, usize)> {
        let Elasticsearch { client, primaries, .. } = self.scan.elasticsearch;
        let (read, mut attempt_count) = (&read, 0);
        retry_transient(|| {
            let (mut request, size) = (request.clone(), next_size);
            (request["size"], request["pit"]) = (size.into(), self.point.build_clause());
            (next_size, attempt_count) = (size.div_ceil(PAGE_SCALE_FACTOR), attempt_count + 1);
            let must_restart = self.can_restart && attempt_count >= MAX_POINT_IN_TIME_ATTEMPTS;
            async move {
                let reply = client.post_once(&primaries.build_search_path("", None), &request).await?;
                if must_restart && matches!(reply.status, 500 | 503) {
                    return Err(reply.to_error().with_kind(ErrorKind::Expired));
                }
                Ok((read(reply.into_body()?).await?, size, attempt_count))
            }
        })
        .await
    }

    /// Returns `None`, and delivers nothing, if the page contains a document that is not valid JSON.
    async fn read_page(&self, body: Bytes, read_mode: ReadMode, range: Range<u64>) -> Result<Option<Cursor>> {
        let (point, shard, page_body) = (self.point.clone(), self.position, body.clone());
        let read = move |page: &mut ScanPage| {
            let (mut parser, mut next) = (Parser::default(), range.start);
            let (mut hit_count, mut last_sort) = (0, Vec::new());
            let reply = hits::for_each_hit(&mut parser, &page_body, |hit| {
                let (document, sort) = read_position(&hit, &mut next)?;
                hit_count += 1;
                sort.raw().clone_into(&mut last_sort);
                if document < range.end { read_mode.deliver_hit(&hit, Some(shard), page) } else { Ok(()) }
            })?;
            reply.get("pit_id").and_then(Node::to_scalar).inspect(|id| point.update_id(id));
            let last = serde_json::from_slice(&last_sort).ok().map(|sort| (next - 1, sort));
            Ok(Cursor { hit_count, byte_count: page_body.len(), last })
        };
        match self.stream.process_page(body.len(), read).await {
            Err(_) if read_mode == ReadMode::Bodies && hits::is_invalid_json(&body) => Ok(None),
            result => result.map(Some),
        }
    }
}

/// The hit's Lucene document number and its `sort` array. It advances `next`, the lowest number allowed.
fn read_position<'a>(hit: &Hit<'a>, next: &mut u64) -> Result<(u64, Node<'a>)> {
    let position = hit.sort.and_then(|sort| Some((sort.elements().next()?.parse_number::<u64>()?, sort)));
    let (document, sort) = position
        .filter(|(document, _)| document >= next)
        .ok_or_else(|| build_protocol_error("the hits are not in `_doc` order"))?;
    *next = document + 1;
    Ok((document, sort))
}
