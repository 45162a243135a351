//! Converts source documents and index copies into comparable form, as the job configures it.

use std::collections::BTreeSet;

use bytes::Bytes;
use parking_lot::RwLock;
use schemars::JsonSchema;
use serde::Deserialize;

use super::digest::{Content, DocumentDigest};
use super::documents::{ExpectedDocument, ExpectedState, HashedCopy};
use crate::document::canonical::Fingerprint;
use crate::document::diff::are_equivalent;
use crate::document::edit::list_unselected_paths;
use crate::document::json::{Node, Parser};
use crate::document::paths::{PathRules, Rule};
use crate::document::template::Template;
use crate::document::times::TimeStyles;
use crate::document::{MAX_NESTING, Projected, Projection, ProjectionBuffers};
use crate::model::records::{IndexCopy, SourceDocument, get_custom_routing, is_indexable};
use crate::model::stamp::{SharedStamps, Stamp};
use crate::util::time::Timestamp;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Versioning {
    /// The indexer sends the source's version, with `version_type=external`.
    External,
    /// The indexer sends no version.
    Internal,
}

/// Where an index copy stores its stamp.
#[derive(Clone, Debug, Default)]
pub struct IndexStamps {
    /// The version is `_version`.
    pub external: bool,
    pub version_field: Option<String>,
    pub updated_at_field: Option<String>,
}

#[derive(Default)]
pub struct Comparison {
    pub projection: Projection,
    /// The ignored, volatile and time-typed fields.
    pub paths: PathRules,
    pub index_stamps: IndexStamps,
    pub shared_stamps: SharedStamps,
    pub routing_field: Option<String>,
    pub alias_routing: Option<String>,
    pub target: Option<Template>,
    pub alias: String,
    /// A copy updated after this is newer than the source, and is not drift.
    pub as_of: Option<Timestamp>,
    /// The paths under `opaque`, and those that the server computes.
    pub opaque_fields: Vec<String>,
    /// The paths under `document.fields`, as they are indexed.
    pub selected_fields: Vec<String>,
    /// The string, number and boolean literals in the job's transform and query.
    pub literals: BTreeSet<String>,
    /// How a write formats times. The write preflight infers this from the copies.
    pub time_styles: RwLock<TimeStyles>,
    /// Whether findings include the values of the fields that differ.
    pub reports_values: bool,
}

/// Buffers that are reused from one document to the next.
#[derive(Default)]
pub struct Buffers {
    projection: ProjectionBuffers,
    parsers: [Parser; 2],
    pub canonical: Vec<u8>,
}

impl Comparison {
    pub fn hash_source_body(&self, id: &str, body: &[u8], buffers: &mut Buffers) -> Content {
        match self.project(id, body, buffers) {
            Ok(Some((_, _, fingerprint))) => Content::Hashed(fingerprint),
            Ok(None) => Content::Dropped,
            Err(_) => Content::Unreadable,
        }
    }

    /// `documents` are all the source documents that have one id. More than one is an error.
    pub fn build_expected_state(&self, documents: &[SourceDocument], buffers: &mut Buffers) -> ExpectedState {
        let SourceDocument { id, stamp, body, metadata, .. } = match documents {
            [] => return ExpectedState::Absent,
            [document] => document,
            _ => {
                let reason = format!("the source has {} documents with this id", documents.len());
                return ExpectedState::Unreadable(reason);
            }
        };
        let projected = body.as_ref().map_err(String::clone).and_then(|body| self.project(id, body, buffers));
        let (Projected { transformed, indexed }, routing, fingerprint) = match projected {
            Err(reason) => return ExpectedState::Unreadable(reason),
            Ok(None) => return ExpectedState::Dropped,
            Ok(Some(projected)) => projected,
        };
        let body = match &self.projection.envelope {
            Some(envelope) => envelope.add_metadata(indexed, id, stamp.version, metadata.as_deref()).into(),
            None => Bytes::copy_from_slice(indexed.raw()),
        };
        let target = self.target.as_ref().map(|target| target.render(id, transformed));
        let target = target.filter(|target| target.as_ref() != Ok(&self.alias));
        ExpectedState::Present(ExpectedDocument { body, fingerprint, routing, target })
    }

    pub fn hash_index_copy(&self, id: &str, copy: IndexCopy, buffers: &mut Buffers) -> HashedCopy {
        let body = buffers.parsers[0].parse(&copy.body).ok();
        let routing = copy.location.routing.as_deref();
        let digest = DocumentDigest {
            stamp: self.read_index_stamp(Some(copy.version), |path| body?.get_path(path)),
            content: body.map_or(Content::Unreadable, |body| {
                self.hash_copy(id, routing, body, &mut buffers.canonical)
            }),
        };
        HashedCopy { copy, digest, lookup_routings: Vec::new() }
    }

    /// Gives the copy the expected fingerprint if the two differ only in how their times were rounded.
    pub fn apply_rounding_tolerance(
        &self,
        id: &str,
        hashed_copy: &mut HashedCopy,
        expected: &ExpectedDocument,
        buffers: &mut Buffers,
    ) {
        if self.paths.has_rule_below(Rule::Instant)
            && !hashed_copy.matches_content(expected)
            && hashed_copy.has_routing(id, expected.routing.as_deref())
            && let Some((source, copy)) = hashed_copy.parse_with_expected(expected, &mut buffers.parsers)
            && are_equivalent(source, copy, &self.paths)
        {
            hashed_copy.digest.content = Content::Hashed(expected.fingerprint);
        }
    }

    /// `get_field` returns a field of the copy, from its body or from a doc value.
    pub fn read_index_stamp<'a>(
        &self,
        version: Option<u64>,
        get_field: impl Fn(&str) -> Option<Node<'a>>,
    ) -> Stamp {
        let IndexStamps { external, version_field, updated_at_field } = &self.index_stamps;
        let read_version = |path: &str| {
            let value = get_field(path)?;
            // The connector writes a CAS as a signed number.
            value.parse_number().or_else(|| {
                self.projection.envelope.as_ref().and(value.parse_number().map(i64::cast_unsigned))
            })
        };
        let read_time = |path: &str| {
            let text = get_field(path)?.to_scalar()?;
            // A doc value is in milliseconds, regardless of the mapping's format.
            let millis = text.parse().ok().filter(|_| text.len() == 13);
            let parse = || self.paths.get_child(path.as_bytes()).time_format.parse(&text)?.to_epoch_millis();
            Some(Timestamp(millis.or_else(parse)?).normalize_update_time())
        };
        Stamp {
            version: if *external { version } else { version_field.as_deref().and_then(read_version) },
            updated_at: updated_at_field.as_deref().and_then(read_time),
        }
    }

    /// Lists the fields of a source document that `document.fields` omits and that a repair would not preserve.
    pub fn list_unselected_fields(&self, id: &str, body: &[u8], buffers: &mut Buffers) -> Vec<String> {
        let Some(fields) = &self.projection.fields else { return Vec::new() };
        let Ok(Some((projected, ..))) = self.project(id, body, buffers) else { return Vec::new() };
        let mut unselected_paths = list_unselected_paths(projected.transformed, fields);
        if let Some(envelope) = &self.projection.envelope {
            unselected_paths.iter_mut().for_each(|path| *path = envelope.get_indexed_path(path));
        }
        unselected_paths.retain(|path| !self.paths.get_child(path.as_bytes()).has_rule(Rule::Ignored));
        unselected_paths
    }

    /// Whether `index.target` gives another index for the copy's own fields. False if the copy lacks those
    /// fields.
    pub fn is_off_target(&self, index: &str, id: &str, body: Node<'_>) -> bool {
        let Some(target) = &self.target else { return false };
        let content = self.projection.envelope.as_ref().filter(|envelope| !envelope.content_at_top_level);
        let content = content.and_then(|_| body.get("doc")).unwrap_or(body);
        target.render(id, content).is_ok_and(|target| target != index && target != self.alias)
    }

    pub fn is_ahead(&self, source: Stamp, index: Stamp) -> bool {
        self.index_stamps.external && source.version.is_some() && index.version > source.version
    }

    pub fn is_newer_than_source(&self, index: Stamp) -> bool {
        self.as_of.is_some() && index.updated_at > self.as_of
    }

    pub fn hash_copy(
        &self,
        id: &str,
        routing: Option<&str>,
        body: Node<'_>,
        buffer: &mut Vec<u8>,
    ) -> Content {
        if body.nesting() > MAX_NESTING {
            return Content::Unreadable;
        }
        Content::Hashed(Fingerprint::compute(body, get_custom_routing(id, routing), &self.paths, buffer))
    }

    fn project<'a>(
        &self,
        id: &str,
        body: &'a [u8],
        buffers: &'a mut Buffers,
    ) -> Result<Option<(Projected<'a>, Option<String>, Fingerprint)>, String> {
        let Some(projected) = self.projection.project(id, body, &mut buffers.projection)? else {
            return Ok(None);
        };
        if !is_indexable(id) {
            return Err(format!(
                "the id has {} bytes, but the index accepts only ids of 1 to 512 bytes",
                id.len()
            ));
        }
        let routing = match &self.routing_field {
            Some(path) => projected.transformed.get_path(path).and_then(Node::to_scalar).map(String::from),
            None => self.alias_routing.clone(),
        };
        let routing = routing.filter(|routing| !routing.is_empty());
        let custom = get_custom_routing(id, routing.as_deref());
        let fingerprint =
            Fingerprint::compute(projected.indexed, custom, &self.paths, &mut buffers.canonical);
        Ok(Some((projected, routing, fingerprint)))
    }
}
