//! Selects the job's records from the output of `cbexport json`, and removes the fields that it added.

use super::config::CbexportConfig;
use crate::document::envelope::Envelope;
use crate::document::json::{JsonKind, Node};
use crate::error::{Error, Result};
use crate::source::key_filter::KeyFilter;

pub struct CbexportDecoder<'a> {
    key_filter: KeyFilter,
    /// The scope field and the collection field, each with the value that the job selects.
    expected_fields: Vec<(&'a str, &'a str)>,
    key_field: &'a str,
    envelope: Option<&'a Envelope>,
    document: Vec<u8>,
}

impl<'a> CbexportDecoder<'a> {
    pub fn new(
        config: &'a CbexportConfig,
        key_field: &'a str,
        envelope: Option<&'a Envelope>,
    ) -> Result<Self> {
        let names = [(&config.scope_field, &config.scope), (&config.collection_field, &config.collection)];
        let expected_fields =
            names.into_iter().filter_map(|(field, name)| Some((field.as_deref()?, name.as_str())));
        Ok(Self {
            key_filter: config.build_key_filter()?.with_envelope(envelope),
            expected_fields: expected_fields.collect(),
            key_field,
            envelope,
            document: Vec::new(),
        })
    }

    /// `cbexport` writes a body that is not an object as `{"value": ...}`, exactly like a document with only that
    /// field. A counter that the connector wraps is not ambiguous, because both cases have the same copy.
    pub fn may_be_wrapped_value(&self, record: Node<'_>) -> bool {
        let mut members = record.members().filter(|(name, _)| !self.is_added_field(*name));
        let (Some((name, value)), None) = (members.next(), members.next()) else { return false };
        *name.bytes() == *b"value"
            && value.kind() != JsonKind::Object
            && !self.envelope.is_some_and(|envelope| envelope.wrap_counter(value.raw(), &mut Vec::new()))
    }

    fn is_added_field(&self, name: Node<'_>) -> bool {
        let mut added = self.expected_fields.iter().map(|(field, _)| *field).chain([self.key_field]);
        added.any(|field| *name.bytes() == *field.as_bytes())
    }

    /// Returns the document as Couchbase stores it, or `None` if the job does not select it.
    pub fn extract_document(&mut self, key: &str, record: Node<'_>) -> Result<Option<&[u8]>> {
        for (field, name) in &self.expected_fields {
            let value = record
                .get(field)
                .filter(|value| matches!(value.kind(), JsonKind::Text | JsonKind::EscapedText));
            let value = value.ok_or_else(|| {
                Error::failed(format!("the record has no string at `{field}`"))
                    .with_advice("Check that [source.cbexport] matches the flags of the export.")
            })?;
            if *value.bytes() != *name.as_bytes() {
                return Ok(None);
            }
        }
        if !self.key_filter.contains(key) {
            return Ok(None);
        }
        self.document.clear();
        for (name, value) in record.members() {
            if self.is_added_field(name) {
                continue;
            }
            for bytes in [b",", name.raw(), b":", value.raw()] {
                self.document.extend_from_slice(bytes);
            }
        }
        // Replace the leading comma with the opening brace.
        self.document.splice(..self.document.len().min(1), *b"{");
        self.document.push(b'}');
        Ok(Some(&self.document))
    }
}
