//! Conditional writes through `_bulk`.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::atomic::{AtomicUsize, Ordering};

use async_trait::async_trait;
use itertools::Itertools;
use serde::Serialize;

use crate::document::json::{Node, Parser};
use crate::error::{Error, Result};
use crate::index::IndexWriter;
use crate::index::elasticsearch::bisect::send_bisecting;
use crate::index::elasticsearch::connection::Elasticsearch;
use crate::index::elasticsearch::http::{
    Client, DocumentKey, Method, Reply, ServerError, TransportError, build_internal_error,
    build_protocol_error, encode_segment,
};
use crate::index::elasticsearch::read::hits::{self, Hit};
use crate::index::incompatibility::BlockedOperation;
use crate::index::inspector::IndexInspector;
use crate::model::records::{Revision, Write, WriteCondition, WriteResult};
use crate::net::rate_limit::RateLimiter;

const MAX_REQUEST_BYTES: usize = 8 << 20;
/// Failures reduce the maximum request size, but not below this.
const MIN_REQUEST_BYTES: usize = 256 << 10;
/// The approximate length of an action line, without its id.
const ACTION_BYTES: usize = 160;
const GUARD_ID: &str = "trueup-guard";

/// The result of one write, or the server's error for it before `classify_failure`.
type ItemResult = Result<WriteResult, ServerError>;

/// Never resends a write that the server has received, not even after HTTP 429. The caller first reads both
/// sides and checks the lease again, so no write is based on an outdated read.
pub struct BulkWriter {
    client: Client,
    pipeline: Option<String>,
    /// Fields that no read returns. A write that omits one may erase it.
    required_fields: BTreeSet<String>,
    rate_limiter: RateLimiter,
    max_request_bytes: AtomicUsize,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Action<'a> {
    Index(ActionMetadata<'a>),
    Create(ActionMetadata<'a>),
    Delete(ActionMetadata<'a>),
    Update(ActionMetadata<'a>),
}

#[derive(Serialize)]
struct ActionMetadata<'a> {
    #[serde(flatten)]
    key: DocumentKey<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pipeline: Option<&'a str>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    require_alias: bool,
    #[serde(flatten)]
    precondition: Option<Precondition>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Precondition {
    Revision { if_seq_no: i64, if_primary_term: i64 },
    Version { version: u64, version_type: &'static str },
}

#[async_trait]
impl IndexWriter for BulkWriter {
    async fn write_batch(&self, writes: &[Write]) -> Vec<WriteResult> {
        let results = self.send_writes(writes).await;
        results.into_iter().map(|result| result.unwrap_or_else(classify_failure)).collect()
    }
}

impl Elasticsearch {
    /// Fails if an incompatibility blocks writes.
    pub fn create_writer(&self) -> Result<BulkWriter> {
        self.check_operation_allowed(BlockedOperation::Writes)?;
        Ok(BulkWriter {
            client: self.client.clone(),
            pipeline: self.config.pipeline.clone(),
            required_fields: self.compatibility.required_fields.clone(),
            rate_limiter: self.rate_limiter.clone(),
            max_request_bytes: MAX_REQUEST_BYTES.into(),
        })
    }
}

impl BulkWriter {
    pub(crate) async fn send_writes(&self, writes: &[Write]) -> Vec<ItemResult> {
        let needs_index_in_path = self.client.needs_index_in_path();
        let mut results = Vec::with_capacity(writes.len());
        for writes in writes.chunk_by(|a, b| !needs_index_in_path || a.location.index == b.location.index) {
            let Ok(sent) = send_bisecting(writes, |writes| self.send_within_limits(writes)).await;
            results.extend(sent);
        }
        results
    }

    /// `None` if `writes` must be split. A failed request can lower `max_request_bytes` for the next.
    async fn send_within_limits(&self, writes: &[Write]) -> Result<Option<Vec<ItemResult>>, Infallible> {
        let byte_count: usize = writes.iter().flat_map(|write| &write.body).map(|body| body.len()).sum();
        let fits = byte_count <= self.max_request_bytes.load(Ordering::Relaxed)
            && writes.len() <= self.rate_limiter.max_batch_size();
        let results = if fits || writes.len() == 1 { self.send_bulk(writes).await } else { None };
        if results.is_some() {
            self.rate_limiter.consume_quota(writes.len()).await;
        }
        Ok(results)
    }

    /// `None` if nothing was applied, and `writes` must be sent in smaller requests or with the index in the path.
    async fn send_bulk(&self, writes: &[Write]) -> Option<Vec<ItemResult>> {
        let apply_to_all = |result: WriteResult| Some(vec![Ok(result); writes.len()]);
        let names_index = !self.client.needs_index_in_path();
        let path = match writes.iter().map(|write| &write.location.index).all_equal_value() {
            _ if names_index => "_bulk".to_owned(),
            Ok(index) => format!("{}/_bulk", encode_segment(index)),
            Err(_) => return None,
        };
        let body = match self.encode_request(writes, names_index) {
            Ok(body) => bytes::Bytes::from(body),
            Err(_) if writes.len() > 1 => return None,
            Err(error) => return apply_to_all(WriteResult::Rejected(error.to_string())),
        };
        let sent = self.client.try_deliver(Method::Post, &path, Some(body.clone())).await;
        // Servers and proxies respond to an oversized request with either status, or close the connection.
        let may_be_too_large = sent
            .as_ref()
            .map_or_else(|failure| failure.may_have_arrived, |reply| matches!(reply.status, 413 | 429));
        if may_be_too_large && writes.len() > 1 && body.len() > MIN_REQUEST_BYTES {
            self.max_request_bytes.fetch_min((body.len() / 2).max(MIN_REQUEST_BYTES), Ordering::Relaxed);
        }
        match sent {
            Err(TransportError { error, may_have_arrived: true }) => {
                apply_to_all(WriteResult::Unknown(error.to_string()))
            }
            Err(TransportError { error, may_have_arrived: false }) => {
                apply_to_all(WriteResult::Retryable(error.to_string()))
            }
            Ok(reply) if reply.is_success() => match read_items(&reply, writes) {
                Ok(items) => {
                    if items.iter().any(|item| item.as_ref().is_err_and(is_overloaded)) {
                        self.client.back_off(reply.sent_at);
                    }
                    Some(items)
                }
                Err(error) => apply_to_all(WriteResult::Unknown(error.to_string())),
            },
            Ok(reply) if names_index && self.client.detect_explicit_index_refusal(&reply) => None,
            Ok(reply) if matches!(reply.status, 400 | 413) && writes.len() > 1 => None,
            Ok(reply) => Some(vec![Err(reply.parse_server_error()); writes.len()]),
        }
    }

    fn check_required_fields(&self, body: &[u8]) -> Result<()> {
        if self.required_fields.is_empty() {
            return Ok(());
        }
        let mut parser = Parser::default();
        let document =
            parser.parse(body).map_err(|error| build_internal_error("parse the body of a write", error))?;
        match self.required_fields.iter().find(|path| !contains_path(document, path.as_bytes())) {
            Some(path) => Err(Error::failed(format!(
                "write skipped: `{path}` is excluded from `_source` and missing from the source document, so the \
                 write could erase it"
            ))
            .with_advice("Set it in the source or in `document.transform` (null is allowed).")),
            None => Ok(()),
        }
    }

    /// If `names_index` is set, each action names its index. Otherwise the path does.
    fn encode_request(&self, writes: &[Write], names_index: bool) -> Result<Vec<u8>> {
        // Growing the buffer in steps would touch twice the memory, and page faults are much of a load's cost.
        let estimate_bytes =
            |write: &Write| ACTION_BYTES + write.id.len() + write.body.as_ref().map_or(0, |body| body.len());
        let mut buffer = Vec::with_capacity(writes.iter().map(estimate_bytes).sum());
        for write in writes {
            let precondition = match write.condition {
                WriteCondition::Absent => None,
                // The server ignores the condition if the sequence number is negative.
                WriteCondition::Unchanged(Revision { seq_no: ..0, .. }) => {
                    let cause = "the index returns no `_seq_no`, which a conditional write requires";
                    return Err(Error::failed(cause).with_advice("Only `trueup audit` works on this index."));
                }
                WriteCondition::Unchanged(Revision { seq_no, primary_term }) => {
                    Some(Precondition::Revision { if_seq_no: seq_no, if_primary_term: primary_term })
                }
                WriteCondition::External(version) => {
                    Some(Precondition::Version { version, version_type: "external" })
                }
                WriteCondition::ExternalGte(version) => {
                    Some(Precondition::Version { version, version_type: "external_gte" })
                }
            };
            let metadata = ActionMetadata {
                key: DocumentKey {
                    _index: names_index.then_some(&write.location.index),
                    _id: &write.id,
                    routing: write.location.routing.as_deref(),
                },
                pipeline: self.pipeline.as_deref().filter(|_| write.body.is_some()),
                require_alias: write.through_alias,
                precondition,
            };
            let action = match (&write.body, write.condition) {
                (None, _) => Action::Delete(metadata),
                (_, WriteCondition::Absent) => Action::Create(metadata),
                _ => Action::Index(metadata),
            };
            encode_action(&action, &mut buffer)?;
            if let Some(body) = &write.body {
                self.check_required_fields(body)?;
                buffer.extend_from_slice(body);
                buffer.push(b'\n');
            }
        }
        let creating = writes.iter().filter(|write| can_create_index(write));
        for index in BTreeSet::from_iter(creating.map(|write| &*write.location.index)) {
            encode_guard(names_index.then_some(index), &mut buffer)?;
        }
        Ok(buffer)
    }
}

/// The server creates a missing index for these writes, even if it then rejects them.
fn can_create_index(write: &Write) -> bool {
    !write.through_alias && (write.body.is_some() || !matches!(write.condition, WriteCondition::Unchanged(_)))
}

fn encode_action(action: &Action<'_>, buffer: &mut Vec<u8>) -> Result<()> {
    serde_json::to_writer(&mut *buffer, action)
        .map_err(|error| build_internal_error("serialize a bulk action as JSON", error))?;
    buffer.push(b'\n');
    Ok(())
}

/// Adds an item that prevents the request from creating `index` if it has just been deleted.
///
/// The server does not create an index if any item of the request requires its name to be an alias. It
/// rejects this item before it reaches a shard, since the name is not an alias, and applies the other items.
fn encode_guard(index: Option<&str>, buffer: &mut Vec<u8>) -> Result<()> {
    let guard = Action::Update(ActionMetadata {
        key: DocumentKey { _index: index, _id: GUARD_ID, routing: None },
        pipeline: None,
        require_alias: true,
        precondition: Some(Precondition::Revision { if_seq_no: i64::MAX, if_primary_term: i64::MAX }),
    });
    encode_action(&guard, buffer)?;
    buffer.extend_from_slice(b"{\"doc\":{}}\n");
    Ok(())
}

/// Whether `node` has a value at the dotted `path`, which may cross arrays and keys that contain dots.
fn contains_path(node: Node<'_>, path: &[u8]) -> bool {
    let is_on_path = |(key, value): (Node<'_>, Node<'_>)| match path.strip_prefix(&*key.bytes()) {
        Some([]) => true,
        Some([b'.', rest @ ..]) => contains_path(value, rest),
        _ => false,
    };
    node.members().any(is_on_path) || node.elements().any(|element| contains_path(element, path))
}

/// Omits the results of the guard items, which come last.
fn read_items(reply: &Reply, writes: &[Write]) -> Result<Vec<ItemResult>> {
    let mut parser = Parser::default();
    let items =
        hits::parse_reply(&mut parser, &reply.body)?.get("items").into_iter().flat_map(Node::elements);
    let read = |(item, write): (Node<'_>, &Write)| {
        let (_, result) = item.members().next()?;
        let (hit, status) = (Hit::new(result), result.get("status")?.parse_number()?);
        Some(match hit.error {
            None => Ok(WriteResult::Applied(hit.revision().unwrap_or(Revision::NONE))),
            error => Err(ServerError::from_write(status, &hits::parse_error(error), write.body.as_deref())),
        })
    };
    let results = Vec::from_iter(items.zip(writes).map_while(read));
    if results.len() < writes.len() {
        return Err(build_protocol_error("a bulk reply has too few items"));
    }
    Ok(results)
}

fn is_overloaded(error: &ServerError) -> bool {
    error.status == 429 && error.is_transient()
}

pub fn classify_failure(error: ServerError) -> WriteResult {
    match error.status {
        409 => WriteResult::Conflict,
        _ if is_overloaded(&error) => WriteResult::Retryable(error.to_string()),
        _ if error.is_transient() => WriteResult::Unknown(error.to_string()),
        _ if error.blocks_all_writes() => WriteResult::Blocked(error.to_string()),
        _ => WriteResult::Rejected(error.to_string()),
    }
}
