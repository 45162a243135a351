//! Key-value reads in batches. All reads of a batch are in flight concurrently.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use couchbase::error::ErrorKind;
use couchbase::subdoc::lookup_in_specs::{GetSpecOptions, LookupInSpec};
use futures::FutureExt;
use futures::stream::{self, FuturesUnordered, StreamExt, TryStreamExt};
use serde::Deserialize;
use tokio::time::{Instant, timeout};

use super::connection::{Connection, apply_timeout, convert_client_error, run_task};
use super::lister::KeyLister;
use crate::document::canonical::parse_instant;
use crate::document::envelope::{Metadata, trim_trailing_bytes};
use crate::document::json::{Node, Parser};
use crate::error::Result;
use crate::model::stamp::Stamp;
use crate::net::retry::retry_transient;

/// The CAS that the server returns for a locked document.
const LOCKED_CAS: u64 = u64::MAX;
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(100);
const MAX_CONCURRENT_LOCK_POLLS: usize = 16;
/// The default read timeout of Couchbase's other clients.
const INITIAL_READ_TIMEOUT: Duration = Duration::from_millis(2_500);
/// The fixed cost of one read, as the body size that takes about as long to transfer.
const READ_OVERHEAD_BYTES: usize = 4 << 10;

/// How much of a document to read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadMode {
    Cas,
    Body,
    /// The body, and the values that the connector writes to its `meta` field.
    BodyAndMetadata,
}

/// A live document.
pub struct Document {
    pub key: String,
    /// `None` while the document is locked.
    pub cas: Option<u64>,
    /// Empty in [`ReadMode::Cas`].
    pub body: Bytes,
    /// Set only in [`ReadMode::BodyAndMetadata`], and only if the document is not locked.
    pub metadata: Option<Box<Metadata>>,
}

/// Extracts the body and the stamp that are compared from a document.
#[derive(Clone)]
pub struct DocumentDecoder {
    /// `source.updated_at`.
    pub updated_at: Option<String>,
    /// Whether the live indexer is Couchbase's connector, which ignores any bytes after a body's first object.
    pub trims_trailing_bytes: bool,
}

impl DocumentDecoder {
    /// Trims the body of `document`, and returns its stamp.
    pub fn decode_document(&self, document: &mut Document, parser: &mut Parser) -> Stamp {
        if self.trims_trailing_bytes {
            let length = trim_trailing_bytes(&document.body, parser).len();
            document.body.truncate(length);
        }
        // The path is resolved as in SQL++, so that a key-value read and a query return the same stamp.
        let updated_at = self.updated_at.as_ref().and_then(|path| {
            parse_instant(path.split('.').try_fold(parser.parse(&document.body).ok()?, Node::get)?)
        });
        Stamp { version: document.cas, updated_at }
    }
}

pub struct DocumentReader<'a> {
    pub connection: &'a Arc<Connection>,
    /// The lister, if its index contains the CAS.
    pub covering_index: Option<&'a KeyLister>,
}

impl DocumentReader<'_> {
    /// Omits the keys that are unknown, deleted or expired. A document has no CAS only if it stayed locked for
    /// all of `source.timeout`. A single lock lasts at most 30 seconds.
    pub async fn read_documents(&self, keys: Vec<String>, mode: ReadMode) -> Result<Vec<Document>> {
        let mut documents = self.read_once(keys, mode).await?;
        let deadline = Instant::now() + self.connection.timeout;
        while Instant::now() < deadline {
            let locked = Vec::from_iter(documents.extract_if(.., |document| document.cas.is_none()));
            if locked.is_empty() {
                break;
            }
            tokio::time::sleep(LOCK_POLL_INTERVAL).await;
            documents.extend(self.read_locked(locked, mode).await?);
        }
        Ok(documents)
    }

    /// Returns the keys of the documents that [`Self::read_documents`] would return.
    pub async fn find_existing_keys(&self, keys: Vec<String>) -> Result<Vec<String>> {
        Ok(self.read_once(keys, ReadMode::Cas).await?.into_iter().map(|document| document.key).collect())
    }

    /// Reads locked documents again. A lock does not hide the CAS from the index, and the indexed CAS belongs to
    /// the body if the body is the same before and after the query.
    async fn read_locked(&self, locked: Vec<Document>, mode: ReadMode) -> Result<Vec<Document>> {
        let read_again = |before: Document| async move {
            let indexed_cas = match self.covering_index {
                Some(lister) => lister.get_indexed_cas(&before.key).await?,
                None => None,
            };
            let after = self.read_once(vec![before.key], mode).await?.pop();
            Ok(after.map(|after| {
                let cas = after.cas.or(indexed_cas.filter(|_| after.body == before.body));
                Document { cas, ..after }
            }))
        };
        stream::iter(locked)
            .map(read_again)
            .buffer_unordered(MAX_CONCURRENT_LOCK_POLLS)
            .try_filter_map(|document| async { Ok(document) })
            .try_collect()
            .await
    }

    async fn read_once(&self, mut keys: Vec<String>, mode: ReadMode) -> Result<Vec<Document>> {
        // A key that is too long cannot exist, and would fail the whole batch.
        keys.retain(|key| key.len() <= self.connection.max_key_bytes);
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        retry_transient(|| run_task(read_with_concurrency_limit(self.connection.clone(), keys.clone(), mode)))
            .await
    }
}

/// Fewer batches run concurrently when their latency rises, compared with batches of a similar size.
async fn read_with_concurrency_limit(
    connection: Arc<Connection>,
    keys: Vec<String>,
    mode: ReadMode,
) -> Result<Vec<Document>> {
    let (permit, sent_at) = (connection.concurrency_limiter.acquire_permit().await, Instant::now());
    let result = apply_timeout(connection.timeout, read_batch(&connection, keys, mode)).await;
    let count_bytes = |document: &Document| READ_OVERHEAD_BYTES + document.body.len();
    match &result {
        Ok(documents) => permit.record_reply("read", documents.iter().map(count_bytes).sum()),
        Err(error) if error.is_transient() => connection.concurrency_limiter.back_off(sent_at),
        Err(_) => {}
    }
    result
}

/// If the client sends a read just as its connection closes, no reply ever arrives. When replies stop, the
/// pending keys are therefore requested again, and the timeout doubles each time.
async fn read_batch(connection: &Connection, keys: Vec<String>, mode: ReadMode) -> Result<Vec<Document>> {
    let (mut documents, mut read_timeout) = (Vec::with_capacity(keys.len()), INITIAL_READ_TIMEOUT);
    let mut has_reply = vec![false; keys.len()];
    while has_reply.contains(&false) {
        let pending = keys.iter().enumerate().filter(|(index, _)| !has_reply[*index]);
        let reads =
            pending.map(|(index, key)| read_document(connection, key, mode).map(move |reply| (index, reply)));
        let mut reads = FuturesUnordered::from_iter(reads);
        while let Ok(Some((index, reply))) = timeout(read_timeout, reads.next()).await {
            has_reply[index] = true;
            match reply {
                Ok(document) => documents.push(document),
                Err(error) if *error.kind() == ErrorKind::DocumentNotFound => {}
                Err(error) => return Err(convert_client_error(error)),
            }
        }
        read_timeout *= 2;
    }
    Ok(documents)
}

/// The client follows a moved vBucket, and retries after a temporary failure or a lost connection.
async fn read_document(
    connection: &Connection,
    key: &str,
    mode: ReadMode,
) -> couchbase::error::Result<Document> {
    let filter_unlocked = |cas| Some(cas).filter(|cas| *cas != LOCKED_CAS);
    if mode == ReadMode::Cas {
        let reply = Box::pin(connection.collection.exists(key, None)).await?;
        // Otherwise continue with a get: only a get makes Couchbase delete an expired document and notify the indexer.
        if reply.exists() {
            let cas = filter_unlocked(reply.cas());
            return Ok(Document { key: key.to_owned(), cas, body: Bytes::new(), metadata: None });
        }
    }
    let reply = connection.collection.get(key, None).await?;
    let body = match (mode, reply.content_as_raw().0) {
        (ReadMode::Cas, _) => Bytes::new(),
        (_, body) => Bytes::copy_from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body)),
    };
    // If the document changes between the two reads, the connector is about to overwrite its copy anyway.
    // The server may reject a sub-document lookup of a locked document.
    let metadata = match mode {
        ReadMode::BodyAndMetadata if reply.cas() != LOCKED_CAS => {
            Some(Box::new(Box::pin(read_metadata(connection, key)).await?))
        }
        _ => None,
    };
    Ok(Document { key: key.to_owned(), cas: filter_unlocked(reply.cas()), body, metadata })
}

async fn read_metadata(connection: &Connection, key: &str) -> couchbase::error::Result<Metadata> {
    /// The virtual attribute `$document`. Older servers omit some of its fields.
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Attributes {
        revid: String,
        seqno: String,
        vbucket_uuid: String,
        flags: u32,
        exptime: u32,
    }
    let path = LookupInSpec::get("$document", GetSpecOptions::new().xattr(true));
    let attributes: Attributes = connection.collection.lookup_in(key, &[path], None).await?.content_as(0)?;
    let parse_hex = |text: &str| u64::from_str_radix(text.strip_prefix("0x")?, 16).ok();
    let hash = (crc32fast::hash(key.as_bytes()) >> 16 & 0x7fff) as usize;
    Ok(Metadata {
        rev_seqno: attributes.revid.parse().ok(),
        seqno: parse_hex(&attributes.seqno),
        vbucket: connection.bucket_info.vbucket_count.and_then(|count| hash.checked_rem(count)),
        vbuuid: parse_hex(&attributes.vbucket_uuid),
        flags: attributes.flags,
        expiration: attributes.exptime,
    })
}

#[cfg(test)]
mod tests {
    use couchbase_standin::{Options, PASSWORD, StandIn, USERNAME};

    use super::*;

    /// The stand-in's conformance suite also runs this test against gocaves, by setting `TRUEUP_CONFORMANCE_*`.
    #[tokio::test]
    async fn reads_return_exact_bytes_and_stamps_and_omit_absent_documents() {
        let stand_in = StandIn::start(Options::default()).unwrap();
        let get_setting = |name, default: &str| {
            std::env::var(format!("TRUEUP_CONFORMANCE_{name}")).unwrap_or(default.into())
        };
        let config = serde_json::json!({
            "url": get_setting("URL", &stand_in.connection_string()),
            "username": get_setting("USERNAME", USERNAME),
            "password": get_setting("PASSWORD", PASSWORD),
            "bucket": "default",
        });
        let connection = Connection::open(&serde_json::from_value(config).unwrap()).await.unwrap();
        let (collection, reader) =
            (&connection.collection, DocumentReader { connection: &connection, covering_index: None });

        let mut expected = Vec::new();
        for n in 0..300 {
            let (key, body) = (format!("k{n:03}"), format!("{{\"n\": {n}.10}}"));
            let cas = collection.upsert_raw(&key, body.as_bytes(), 2 << 24, None).await.unwrap().cas();
            expected.push((key, Some(cas), Bytes::from(body)));
        }
        let keys = Vec::from_iter(expected.iter().map(|(key, ..)| key.clone()).chain(["never".into()]));
        collection.remove(expected.remove(0).0, None).await.unwrap();
        for mode in [ReadMode::Cas, ReadMode::Body, ReadMode::BodyAndMetadata] {
            let mut documents = reader.read_documents(keys.clone(), mode).await.unwrap();
            documents.sort_by(|a, b| a.key.cmp(&b.key));
            assert_eq!(documents.len(), expected.len());
            for (document, (key, cas, body)) in documents.iter().zip(&expected) {
                assert_eq!((&document.key, &document.cas), (key, cas));
                assert_eq!(document.body, if mode == ReadMode::Cas { &[][..] } else { body });
                let flags = document.metadata.as_ref().map(|metadata| metadata.flags);
                assert_eq!(flags, (mode == ReadMode::BodyAndMetadata).then_some(2 << 24));
            }
        }

        let lock = collection.get_and_lock("k001", Duration::from_secs(30), None).await.unwrap().cas();
        let locked = reader.read_once(vec!["k001".into()], ReadMode::BodyAndMetadata).await.unwrap();
        assert_eq!((locked[0].cas, &locked[0].body), (None, &expected[0].2));
        let unlock = async {
            tokio::time::sleep(LOCK_POLL_INTERVAL).await;
            collection.unlock("k001", lock, None).await.unwrap();
        };
        let (documents, ()) =
            tokio::join!(reader.read_documents(vec!["k001".into()], ReadMode::Body), unlock);
        assert_eq!(documents.unwrap()[0].cas, Some(collection.get("k001", None).await.unwrap().cas()));
    }
}
