//! Serializes the job keys that a ledger's validity depends on.
//!
//! A ledger stores the hash of this text, so the text is a stored format, including the type names in it.
//! Any change to the text of an existing job invalidates that job's ledger. Append a new key only if the
//! job sets it.

use itertools::Itertools;

use super::config::Job;
use crate::document::config::{DocumentConfig, EnvelopeKind};
use crate::reconcile::compare::comparison::IndexStamps;

impl Job {
    pub fn describe_projection(&self) -> String {
        let DocumentConfig {
            transform,
            fields,
            envelope,
            metadata_field,
            content_at_top_level,
            wrap_counters,
            ignore,
            volatile,
            opaque,
        } = &self.document;
        let IndexStamps { external, version_field, updated_at_field } = self.index.to_stamps();
        let [transform, metadata_field, version_field, updated_at_field, routing] =
            [transform, metadata_field, &version_field, &updated_at_field, &self.index.routing]
                .map(|text| format_option(text.as_deref().map(format_string)));
        let fields = format_option(fields.as_deref().map(format_list));
        let envelope =
            format_option(envelope.map(|EnvelopeKind::CouchbaseConnector| "CouchbaseConnector".to_owned()));
        let (ignore, volatile) = (format_list(ignore), format_list(volatile));
        let mut text = format!(
            "(DocumentSection {{ transform: {transform}, fields: {fields}, envelope: {envelope}, \
             metadata_field: {metadata_field}, content_at_top_level: {content_at_top_level}, \
             wrap_counters: {wrap_counters}, ignore: {ignore}, volatile: {volatile} }}, \
             IndexStamps {{ external: {external}, version_field: {version_field}, \
             updated_at_field: {updated_at_field} }}, {routing})"
        );
        if self.document.build_envelope().is_some_and(|envelope| envelope.can_metadata_collide()) {
            text += " with a document's own metadata field";
        }
        let optional = [
            ("opaque", (!opaque.is_empty()).then(|| format_list(opaque))),
            ("time_zone", self.index.time_zone.as_deref().map(format_string)),
            ("target", self.index.target.as_deref().map(format_string)),
        ];
        text.extend(optional.into_iter().filter_map(|(key, value)| Some(format!(" {key}: {}", value?))));
        text
    }
}

fn format_string(text: &str) -> String {
    let escape = |character: char| match character {
        '\'' => character.to_string(),
        _ => character.escape_debug().to_string(),
    };
    format!("\"{}\"", String::from_iter(text.chars().map(escape)))
}

fn format_list(texts: &[String]) -> String {
    format!("[{}]", texts.iter().map(|text| format_string(text)).join(", "))
}

fn format_option(value: Option<String>) -> String {
    value.map_or("None".to_owned(), |value| format!("Some({value})"))
}
