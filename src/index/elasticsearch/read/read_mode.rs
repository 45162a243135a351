//! Selects what a scan requests for each document, and converts each hit to an entry of the scan's page.

use serde_json::{Value, json};

use super::hits::Hit;
use crate::error::Result;
use crate::index::elasticsearch::connection::Elasticsearch;
use crate::model::stamp::Stamp;
use crate::scan_sink::{ScanPage, ScanSink};
use crate::util::thread_pool::get_core_count;

/// Two for each core, so that one page is hashed while the next is fetched.
pub fn get_reader_count() -> usize {
    (2 * get_core_count()).min(8)
}

#[derive(Clone, Copy, PartialEq)]
pub enum ReadMode {
    Bodies,
    /// Stamps from doc values, which is three times as fast as from a filtered `_source`.
    DocValues,
    /// The only stamp is a `long`, and is read as a second sort value, which is cheaper than a doc value.
    SortValue,
    /// Stamps from a filtered `_source`.
    StampFields,
    /// Only the id of a document whose `_source` is not valid JSON.
    Unreadable,
}

impl ReadMode {
    pub fn choose(elasticsearch: &Elasticsearch, sink: ScanSink<'_>) -> Self {
        if sink.include_bodies {
            return Self::Bodies;
        }
        // Doc values interpret a time without an offset as UTC.
        let needs_time_zone =
            elasticsearch.config.time_zone.is_some() && elasticsearch.stamps.updated_at_field.is_some();
        let fields = Vec::from_iter(elasticsearch.iterate_stamp_fields());
        if needs_time_zone || !fields.iter().all(|(field, types)| elasticsearch.has_doc_values(field, types))
        {
            return Self::StampFields;
        }
        // Elasticsearch rejects a plain sort by a field inside a `nested` object.
        let is_nested =
            |field| elasticsearch.inspection.mappings.values().any(|mapping| mapping.is_nested(field));
        match fields[..] {
            [(field, _)] if elasticsearch.has_doc_values(field, &["long"]) && !is_nested(field) => {
                Self::SortValue
            }
            _ => Self::DocValues,
        }
    }

    /// The first page of bodies is small, because the documents' sizes are not known yet.
    pub fn get_first_page_hits(self) -> usize {
        if self == Self::Bodies { 8 } else { 10_000 }
    }

    pub fn build_request(self, elasticsearch: &Elasticsearch, sink: ScanSink<'_>, query: &Value) -> Value {
        let (stamps, fields) =
            (&elasticsearch.stamps, elasticsearch.iterate_stamp_fields().map(|(field, _)| field));
        let mut request = json!({
            "query": query, "sort": ["_doc"], "track_total_hits": false, "version": stamps.external,
            "seq_no_primary_term": sink.include_revisions,
        });
        if self != Self::Bodies {
            request["_source"] = false.into();
        }
        match self {
            Self::Bodies | Self::Unreadable => {}
            Self::SortValue => {
                // Versions are never negative, so -1 is read as a missing version.
                let version = fields.map(|field| json!({field: {"missing": -1}}));
                request["sort"] = [json!("_doc")].into_iter().chain(version).collect();
            }
            Self::StampFields => request["_source"] = fields.collect(),
            Self::DocValues => {
                let build_doc_value = |field| match stamps.updated_at_field.as_deref() == Some(field) {
                    true => json!({"field": field, "format": "epoch_millis"}),
                    false => json!(field),
                };
                request["docvalue_fields"] = fields.map(build_doc_value).collect();
            }
        }
        request
    }

    /// `shard` is the shard's position, if the scan reads that whole shard.
    pub fn deliver_hit(self, hit: &Hit<'_>, shard: Option<u32>, page: &mut ScanPage) -> Result<()> {
        let (index, id, routing) = (hit.get_index()?, hit.get_id()?, hit.routing());
        let key = (&*index, &*id, routing.as_deref());
        if self == Self::Unreadable {
            return page.add_copy(key, Stamp::default(), hit.get_copy_revision(shard), None);
        }
        let stamp = page.read_index_stamp(hit.version(), |path| match self {
            Self::DocValues => hit.fields?.get(path)?.elements().next(),
            Self::SortValue => hit.sort?.elements().nth(1),
            _ => hit.source?.get_path(path),
        });
        let body = if self == Self::Bodies { Some(hit.get_body()?) } else { None };
        page.add_copy(key, stamp, hit.get_copy_revision(shard), body)
    }
}
