//! Builds the expected indexed document from a source document.

use super::edit;
use super::envelope::Envelope;
use super::json::{JsonKind, MAX_BYTES, MAX_NESTING, Node, Parser};
use super::paths::{PathRules, Rule};
use super::transform::Transform;

/// The job's `transform`, `fields` and `envelope`.
#[derive(Default)]
pub struct Projection {
    pub transform: Option<Transform>,
    pub fields: Option<PathRules>,
    pub envelope: Option<Envelope>,
    /// Whether the source also holds counters and binary values, which are skipped instead of being unreadable.
    pub skips_non_objects: bool,
}

/// Buffers that are reused across documents.
#[derive(Default)]
pub struct ProjectionBuffers {
    parsers: [Parser; 3],
    counter: Vec<u8>,
    transformed: Vec<u8>,
    selected: Vec<u8>,
    wrapped: Vec<u8>,
}

pub struct Projected<'a> {
    /// The document after `transform` and before `fields`. `index.routing` and `index.target` are read from it.
    pub transformed: Node<'a>,
    /// The expected content of the indexed copy.
    pub indexed: Node<'a>,
}

impl Projection {
    pub fn new(transform: Option<Transform>, fields: Option<&[String]>) -> Self {
        let fields = fields.map(|fields| PathRules::from_paths(Rule::Selected, fields));
        Self { transform, fields, ..Self::default() }
    }

    /// Returns `None` if the document is not indexed. An error says why the document is unreadable.
    pub fn project<'a>(
        &self,
        id: &str,
        body: &'a [u8],
        buffers: &'a mut ProjectionBuffers,
    ) -> Result<Option<Projected<'a>>, String> {
        let is_json = || simdutf8::basic::from_utf8(body).is_ok() && Parser::default().parse(body).is_ok();
        match self.apply_stages(id, body, buffers) {
            Err(_) if self.skips_non_objects && !is_json() => Ok(None),
            projected => projected,
        }
    }

    fn apply_stages<'a>(
        &self,
        id: &str,
        mut body: &'a [u8],
        buffers: &'a mut ProjectionBuffers,
    ) -> Result<Option<Projected<'a>>, String> {
        let ProjectionBuffers { parsers: [first, second, third], counter, transformed, selected, wrapped } =
            buffers;
        if self.skips_non_objects && !body.trim_ascii_start().starts_with(b"{") {
            counter.clear();
            if !self.envelope.as_ref().is_some_and(|envelope| envelope.wrap_counter(body, counter)) {
                return Ok(None);
            }
            body = counter;
        }
        let mut subject = "the document";
        if let Some(transform) = &self.transform {
            transformed.clear();
            if !transform.apply(id, parse_within_limits(subject, body, first)?, transformed)? {
                return Ok(None);
            }
            (subject, body) = ("the transform's output", transformed);
        }
        let root = parse_within_limits(subject, body, first)?;
        if root.kind() != JsonKind::Object {
            return Err(format!("{subject} is not a JSON object"));
        }
        let mut indexed = root;
        if let Some(fields) = &self.fields {
            selected.clear();
            edit::select_fields(root, fields, selected);
            indexed = second.parse(selected).map_err(|error| error.to_string())?;
        }
        if let Some(envelope) = self.envelope.as_ref().filter(|envelope| !envelope.is_passthrough()) {
            wrapped.clear();
            envelope.wrap(indexed, wrapped);
            indexed = parse_within_limits("the document in its envelope", wrapped, third)?;
        }
        Ok(Some(Projected { transformed: root, indexed }))
    }
}

/// Enforces the size and nesting limits, so that callers can traverse the result recursively.
fn parse_within_limits<'a>(
    subject: &str,
    body: &'a [u8],
    parser: &'a mut Parser,
) -> Result<Node<'a>, String> {
    if body.len() > MAX_BYTES {
        return Err(format!("{subject} is over the limit of {} MiB", MAX_BYTES >> 20));
    }
    simdutf8::basic::from_utf8(body).map_err(|_| format!("{subject} is not UTF-8 text"))?;
    let root = parser.parse(body).map_err(|error| format!("{subject} is {error}"))?;
    if root.nesting() > MAX_NESTING {
        return Err(format!("{subject} is nested deeper than the limit of {MAX_NESTING} levels"));
    }
    Ok(root)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn project(transform: Option<&str>, body: &[u8]) -> Result<Option<String>, String> {
        let transform = transform.map(|code| Transform::compile(code).unwrap());
        let (projection, mut buffers) =
            (Projection::new(transform, Some(&["a".into()])), ProjectionBuffers::default());
        let projected = projection.project("p1", body, &mut buffers)?;
        Ok(projected.map(|projected| projected.indexed.to_json()))
    }

    #[test]
    fn fields_are_selected_after_the_transform() {
        assert_eq!(project(Some(".a = .b"), br#"{"b": 1}"#).unwrap().unwrap(), r#"{"a":1}"#);
    }

    #[test]
    fn an_unreadable_document_gives_the_reason() {
        let nested =
            |levels: usize| format!(r#"{{"a":{}{}}}"#, "[".repeat(levels - 1), "]".repeat(levels - 1));
        assert!(project(Some("."), nested(MAX_NESTING).as_bytes()).is_ok());
        for (transform, body, reason) in [
            (None, b"[1]".to_vec(), "not a JSON object"),
            (None, b"{\"a\": \"\xff\"}".to_vec(), "not UTF-8"),
            (None, b"{\"a\": ".to_vec(), "not valid JSON"),
            (None, vec![b' '; MAX_BYTES + 1], "over the limit"),
            (Some("."), nested(MAX_NESTING + 1).into_bytes(), "nested deeper"),
            (Some("{a: nan}"), b"{}".to_vec(), "the transform's output is not valid JSON"),
        ] {
            assert!(project(transform, &body).unwrap_err().contains(reason), "{reason}");
        }
    }
}
