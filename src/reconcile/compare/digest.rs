//! The fixed-size summary of a document that a scan or a lookup keeps in place of its body.

use serde::{Deserialize, Serialize};

use crate::document::canonical::Fingerprint;
use crate::model::stamp::Stamp;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Content {
    /// The body was not read.
    Unread,
    Hashed(Fingerprint),
    /// The transform has no output for the document.
    Dropped,
    Unreadable,
}

/// The result of one read of a document, from either the source or the index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DocumentDigest {
    pub stamp: Stamp,
    pub content: Content,
}

impl DocumentDigest {
    /// The digest of a document of which only the id was read.
    pub const ID_ONLY: Self =
        Self { stamp: Stamp { version: None, updated_at: None }, content: Content::Unread };
}
