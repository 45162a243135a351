//! The two sides of a comparison: the document that the index should have, and a copy that it has.

use bytes::Bytes;

use super::digest::{Content, DocumentDigest};
use crate::document::canonical::Fingerprint;
use crate::document::json::{Node, Parser};
use crate::model::records::{IndexCopy, get_custom_routing};

/// What the index should contain for one id, according to the source.
#[derive(Clone, Debug)]
pub enum ExpectedState {
    Absent,
    /// The source has the document, but the transform has no output for it.
    Dropped,
    Unreadable(String),
    Present(ExpectedDocument),
}

#[derive(Clone, Debug)]
pub struct ExpectedDocument {
    pub body: Bytes,
    pub fingerprint: Fingerprint,
    pub routing: Option<String>,
    /// The index that `index.target` gives for this document, or else the template field that the document
    /// lacks.
    pub target: Option<Result<String, String>>,
}

#[derive(Clone, Debug)]
pub struct HashedCopy {
    pub copy: IndexCopy,
    pub digest: DocumentDigest,
    /// The lookup routings that returned this copy. Different routings can select the same shard.
    pub lookup_routings: Vec<Option<String>>,
}

impl HashedCopy {
    pub fn parse<'a>(&'a self, parser: &'a mut Parser) -> Option<Node<'a>> {
        parser.parse_traversable(&self.copy.body)
    }

    /// Returns the expected body and the copy's body, in that order.
    pub fn parse_with_expected<'a>(
        &'a self,
        expected: &'a ExpectedDocument,
        [left, right]: &'a mut [Parser; 2],
    ) -> Option<(Node<'a>, Node<'a>)> {
        Some((left.parse(&expected.body).ok()?, self.parse(right)?))
    }

    pub fn has_routing(&self, id: &str, routing: Option<&str>) -> bool {
        get_custom_routing(id, self.copy.location.routing.as_deref()) == get_custom_routing(id, routing)
    }

    pub fn is_on_target(&self, expected: &ExpectedDocument) -> bool {
        !matches!(&expected.target, Some(Ok(target)) if *target != self.copy.location.index)
    }

    /// Whether the copy has the index and the routing that the job gives the document.
    pub fn is_at_expected_location(&self, id: &str, expected: &ExpectedDocument) -> bool {
        self.is_on_target(expected) && self.has_routing(id, expected.routing.as_deref())
    }

    /// The server accepts encodings other than UTF-8, and returns the bytes unchanged.
    pub(super) fn is_not_json(&self) -> bool {
        self.digest.content == Content::Unreadable && Parser::default().parse(&self.copy.body).is_err()
    }

    pub fn matches_content(&self, expected: &ExpectedDocument) -> bool {
        self.digest.content == Content::Hashed(expected.fingerprint)
    }

    /// Whether the copy needs no write: it has the expected content and routing, and is in the target index.
    pub fn is_correct(&self, expected: &ExpectedDocument) -> bool {
        self.matches_content(expected) && self.is_on_target(expected)
    }
}
