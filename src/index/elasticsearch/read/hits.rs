//! Reads the documents in the reply to a search or a multi-get.

use std::borrow::Cow;

use crate::document::json::{JsonKind, Node, Parser};
use crate::error::{Error, Result};
use crate::index::elasticsearch::http::{ServerError, build_protocol_error};
use crate::model::records::{IndexLocation, Revision};
use crate::reconcile::ledger::{CopyRevision, hash_location};

/// A search hit, or one document of a multi-get reply.
#[derive(Default)]
pub struct Hit<'a> {
    /// The length of the hit's JSON text.
    pub byte_count: usize,
    index: Option<Node<'a>>,
    id: Option<Node<'a>>,
    routing: Option<Node<'a>>,
    version: Option<Node<'a>>,
    seq_no: Option<Node<'a>>,
    primary_term: Option<Node<'a>>,
    pub score: Option<Node<'a>>,
    pub source: Option<Node<'a>>,
    pub fields: Option<Node<'a>>,
    pub sort: Option<Node<'a>>,
    pub found: Option<Node<'a>>,
    pub error: Option<Node<'a>>,
}

impl<'a> Hit<'a> {
    pub fn new(node: Node<'a>) -> Self {
        let mut hit = Self { byte_count: node.raw().len(), ..Self::default() };
        for (key, value) in node.members() {
            *match key.raw() {
                b"\"_index\"" => &mut hit.index,
                b"\"_id\"" => &mut hit.id,
                b"\"_routing\"" => &mut hit.routing,
                b"\"_version\"" => &mut hit.version,
                b"\"_seq_no\"" => &mut hit.seq_no,
                b"\"_primary_term\"" => &mut hit.primary_term,
                b"\"_score\"" => &mut hit.score,
                b"\"_source\"" => &mut hit.source,
                b"\"fields\"" => &mut hit.fields,
                b"\"sort\"" => &mut hit.sort,
                b"\"found\"" => &mut hit.found,
                b"\"error\"" => &mut hit.error,
                _ => continue,
            } = Some(value);
        }
        hit
    }

    pub fn get_id(&self) -> Result<Cow<'a, str>> {
        self.id.and_then(Node::to_scalar).ok_or_else(|| build_protocol_error("a hit has no id"))
    }

    pub fn routing(&self) -> Option<Cow<'a, str>> {
        self.routing?.to_scalar()
    }

    pub fn version(&self) -> Option<u64> {
        self.version?.parse_number()
    }

    pub fn get_index(&self) -> Result<Cow<'a, str>> {
        self.index.and_then(Node::to_scalar).ok_or_else(|| build_protocol_error("a hit has no index"))
    }

    pub fn get_location(&self) -> Result<IndexLocation> {
        Ok(IndexLocation { index: self.get_index()?.into_owned(), routing: self.routing().map(String::from) })
    }

    pub fn revision(&self) -> Option<Revision> {
        Some(Revision {
            seq_no: self.seq_no?.parse_number()?,
            primary_term: self.primary_term?.parse_number()?,
        })
    }

    /// `None` if the search did not request sequence numbers, or the index has none.
    pub fn get_copy_revision(&self, shard: Option<u32>) -> Option<CopyRevision> {
        let revision = self.revision().filter(|revision| revision.seq_no >= 0)?;
        Some(CopyRevision {
            location_hash: hash_location(&self.index?.to_scalar()?, self.routing().as_deref()),
            revision,
            shard,
        })
    }

    pub fn get_body(&self) -> Result<Node<'a>> {
        self.source.ok_or_else(|| {
            Error::failed("the index stores no `_source`, so its content cannot be compared")
                .with_advice("Use `--depth counts`.")
        })
    }
}

pub fn parse_reply<'a>(parser: &'a mut Parser, body: &'a [u8]) -> Result<Node<'a>> {
    parser.parse(body).map_err(|error| build_protocol_error(&error.to_string()))
}

/// The server copies `_source` into a reply verbatim. One document in UTF-16, or with a comment,
/// therefore makes the whole reply invalid, and must be isolated by smaller requests.
pub fn is_invalid_json(body: &[u8]) -> bool {
    Parser::default().parse(body).is_err()
}

/// The hits of a search. Fails for a partial result, which the server returns with HTTP 200.
pub fn iterate_hits(reply: Node<'_>) -> Result<impl Iterator<Item = Hit<'_>>> {
    let get_count = |key| {
        let count = reply.get_path(key).and_then(Node::parse_number::<u64>);
        count.ok_or_else(|| build_protocol_error("a search reply has no `_shards`"))
    };
    if get_count("_shards.failed")? > 0 || get_count("_shards.successful")? < get_count("_shards.total")? {
        let failure =
            reply.get_path("_shards.failures").and_then(|failures| failures.elements().next()?.get("reason"));
        return Err(parse_server_error(503, failure).into_error());
    }
    if reply.get("timed_out").is_some_and(|flag| flag.kind() == JsonKind::True) {
        return Err(Error::transient("the index reported that a search timed out")
            .with_advice("Check the cluster's load and its `search.default_search_timeout` setting."));
    }
    let hits = reply.get_path("hits.hits").map(|hits| hits.elements().map(Hit::new));
    hits.ok_or_else(|| build_protocol_error("a search reply has no `hits.hits`"))
}

/// Calls `visit` with each hit of a large reply while parsing it, and returns the rest of the reply. The reply is
/// known to be complete only at the end, so on an error the caller must discard what `visit` collected.
pub fn for_each_hit<'a>(
    parser: &'a mut Parser,
    body: &'a [u8],
    mut visit: impl FnMut(Hit<'_>) -> Result<()>,
) -> Result<Node<'a>> {
    let mut result = Ok(());
    let visit_node = |hit: Node<'_>| {
        if result.is_ok() {
            result = visit(Hit::new(hit));
        }
    };
    let reply = parser
        .parse_each(body, &["hits", "hits"], visit_node)
        .map_err(|error| build_protocol_error(&error.to_string()))?;
    iterate_hits(reply)?.try_for_each(|_| Err(build_protocol_error("a hit is not an object")))?;
    result.map(|()| reply)
}

pub fn read_total_count(reply: Node<'_>) -> Result<u64> {
    drop(iterate_hits(reply)?);
    let is_exact = reply.get_path("hits.total.relation").is_some_and(|relation| *relation.bytes() == *b"eq");
    let count = reply.get_path("hits.total.value").and_then(Node::parse_number).filter(|_| is_exact);
    count.ok_or_else(|| build_protocol_error("`hits.total` is missing or not exact"))
}

/// The `sum` aggregation at `path`. `None` from 2^53, since the server sums in double precision.
pub fn read_exact_sum(reply: Node<'_>, path: &str) -> Option<u64> {
    let sum = reply.get_path(path)?.parse_number::<f64>()?;
    (sum < (1_u64 << 53) as f64).then_some(sum as u64)
}

pub fn parse_server_error(status: u16, error: Option<Node<'_>>) -> ServerError {
    ServerError::new(status, &parse_error(error)).redact()
}

pub fn parse_error(error: Option<Node<'_>>) -> serde_json::Value {
    error.and_then(|error| serde_json::from_slice(error.raw()).ok()).unwrap_or_default()
}
