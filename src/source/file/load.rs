//! Reads an export once, into a temporary file.

use std::sync::Arc;

use super::backslashes::{Escaping, EscapingDetector, is_ambiguous};
use super::cbexport::CbexportDecoder;
use super::config::FileConfig;
use super::split::{parse_record, read_records};
use super::store::{Record, RecordStore, RecordStoreBuilder};
use crate::document::canonical::parse_instant;
use crate::document::json::{Node, Parser};
use crate::error::{Error, Result};
use crate::model::stamp::Stamp;
use crate::reconcile::compare::comparison::Comparison;

pub struct Content {
    pub documents: RecordStore,
    /// The `cbexport` records that may represent a body that is not an object. Each is a document only if the
    /// index has a copy of it.
    pub wrapped_values: RecordStore,
    pub escaping: Escaping,
    comparison: Arc<Comparison>,
}

impl Content {
    pub fn is_uncertain(&self, id: &str, body: &[u8]) -> bool {
        self.escaping == Escaping::Unknown && is_ambiguous(&self.comparison.projection, id, body)
    }
}

/// A single record without an id fails the whole source. It could be any document, so skipping it would report
/// that document's copy as an orphan.
pub fn load_export(config: &FileConfig, comparison: Arc<Comparison>) -> Result<(Content, EscapingDetector)> {
    let projection = &comparison.projection;
    let (mut documents, mut wrapped_values) = (RecordStoreBuilder::default(), RecordStoreBuilder::default());
    let (mut backslashes, mut parser) = (EscapingDetector::default(), Parser::default());
    let envelope = projection.envelope.as_ref();
    let cbexport =
        config.cbexport.as_ref().map(|cbexport| CbexportDecoder::new(cbexport, &config.id, envelope));
    let mut cbexport = cbexport.transpose()?;
    let add_record = |json: &[u8]| {
        let root = parse_record(&mut parser, json)?;
        let id = root.get_path(&config.id).and_then(Node::to_scalar);
        let id = id.ok_or_else(|| build_missing_id_error(config))?;
        let get_field = |path: &Option<String>| root.get_path(path.as_deref()?);
        let stamp = Stamp {
            version: get_field(&config.version).and_then(Node::parse_number),
            updated_at: get_field(&config.updated_at).and_then(parse_instant),
        };
        let store = match &cbexport {
            Some(cbexport) if cbexport.may_be_wrapped_value(root) => &mut wrapped_values,
            _ => &mut documents,
        };
        let body = match &mut cbexport {
            Some(cbexport) => match cbexport.extract_document(&id, root)? {
                None => return Ok(()),
                document => document,
            },
            None if config.document.is_some() => get_field(&config.document).map(Node::raw),
            None => Some(root.raw()),
        };
        if config.cbexport.is_none() && !config.trust_backslashes {
            backslashes.observe_record(projection, json, &id, body);
        }
        store.push(&Record { id: &id, stamp, body })
    };
    read_records(&config.path, add_record)?;
    let (documents, wrapped_values) = (documents.build()?, wrapped_values.build()?);
    Ok((Content { documents, wrapped_values, escaping: Escaping::PlainJson, comparison }, backslashes))
}

fn build_missing_id_error(config: &FileConfig) -> Error {
    let id = &config.id;
    let general_advice =
        if config.cbexport.is_some() { "" } else { "Check source.id, and that the file is UTF-8. " };
    Error::failed(format!("the record has no string or number at `{id}` (source.id)")).with_advice(format!(
        "{general_advice}`cbexport json` writes the key only if it is run with `--include-key {id}`."
    ))
}
