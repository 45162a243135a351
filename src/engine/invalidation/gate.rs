//! Stores the fingerprint of each indexed document, so that `sync` can skip an unchanged source document.
//!
//! A stale fingerprint would hide a change back to the content that it was computed from. Two rules prevent that:
//!
//! 1. Every writer deletes the key after its write, and *then* reads both sides again.
//! 2. A fingerprint only replaces a claim that was set before the read that returned the content. A write after
//!    that read has either deleted the claim already, or will delete the fingerprint.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::document::json::Parser;
use crate::document::template::Template;
use crate::error::Result;
use crate::kv::{KeyValueEntry, KeyValueStore};
use crate::reconcile::compare::documents::ExpectedDocument;

/// Not critical: a claim that outlives its run causes a gate miss, and one that expires early loses a fingerprint.
const CLAIM_TTL: Duration = Duration::from_secs(300);
/// Each TTL is reduced at random by up to this ratio, so that keys stored together do not expire together.
const TTL_JITTER_RATIO: f64 = 0.2;

#[derive(Clone)]
pub struct Gate {
    pub store: Arc<dyn KeyValueStore>,
    pub key: Template,
    pub ttl: Duration,
}

/// The placeholder that one batch sets on the keys whose fingerprints it intends to store.
pub(crate) struct Claim {
    /// Unique to this claim, and never equal to a fingerprint.
    token: String,
    keys: Mutex<BTreeSet<String>>,
    /// Setting the claim failed. It may still be applied late, after another writer has deleted the key.
    is_invalid: Mutex<bool>,
}

impl Claim {
    pub fn new(unique_token: &str) -> Self {
        Self { token: format!("claim:{unique_token}"), keys: Mutex::default(), is_invalid: false.into() }
    }
}

impl Gate {
    /// Returns `None` if the key template names a field that the document lacks.
    pub(crate) fn render_key(
        &self,
        id: &str,
        expected: Option<&ExpectedDocument>,
        parser: &mut Parser,
    ) -> Option<String> {
        let body = expected.filter(|_| self.key.fields().next().is_some()).map(|expected| &*expected.body);
        self.key.render(id, parser.parse(body.unwrap_or(b"{}")).ok()?).ok()
    }

    /// Replaces the fingerprints at `keys` with `claim`, or deletes them if there is no valid claim.
    pub(crate) async fn clear_fingerprints(&self, keys: &[&str], claim: Option<&Claim>) -> Result<()> {
        if let Some(claim) = claim.filter(|claim| !*claim.is_invalid.lock()) {
            claim.keys.lock().extend(keys.iter().map(|key| (*key).to_owned()));
            if self.store.set(keys, &claim.token, CLAIM_TTL).await.is_ok() {
                return Ok(());
            }
            // A server that is out of memory rejects `SET`, but still accepts deletes.
            *claim.is_invalid.lock() = true;
        }
        self.store.delete(keys).await
    }

    /// Replaces `claim` with the fingerprints of `verified`, and deletes its other keys. `verified` has the
    /// documents that reads after the claim found in the index.
    pub(crate) async fn store_fingerprints(
        &self,
        claim: Claim,
        verified: &[(String, ExpectedDocument)],
    ) -> Result<()> {
        if claim.is_invalid.into_inner() {
            return Ok(());
        }
        let (mut claimed, mut parser) = (claim.keys.into_inner(), Parser::default());
        let seed = xxh3_64_with_seed(claim.token.as_bytes(), 0);
        let entries = Vec::from_iter(verified.iter().filter_map(|(id, expected)| {
            let key = claimed.take(&self.render_key(id, Some(expected), &mut parser)?)?;
            let jitter = xxh3_64_with_seed(key.as_bytes(), seed) as f64 / u64::MAX as f64;
            let ttl = self.ttl.mul_f64(1.0 - TTL_JITTER_RATIO * jitter);
            Some(KeyValueEntry { key, value: expected.fingerprint.to_hex(), ttl })
        }));
        if !entries.is_empty() {
            self.store.compare_and_set(&claim.token, &entries).await?;
        }
        if !claimed.is_empty() {
            self.store.delete(&Vec::from_iter(claimed.iter().map(String::as_str))).await?;
        }
        Ok(())
    }
}
