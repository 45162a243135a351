//! Groups the entries of both scans by id, in bounded memory.
//!
//! Entries arrive in any order and go to a bucket by the hash of their id. The buckets spill to disk when they
//! exceed the memory budget, and each is joined separately. No server's sort order or collation is involved.

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::compare::candidate::{DriftCandidate, LookupRequest};
use super::compare::digest::DocumentDigest;
use super::ledger::{CopyMetadata, CopyRevision, RevisionPair};
use crate::error::Result;
use crate::model::records::hash_id;
use crate::util::spill::{SpillBuffer, TempFile, decode, encode};

/// One bucket for each value of one byte of the hash.
const BUCKET_COUNT: usize = 256;
/// Each entry starts with its hash and its length, so that it can be moved without being decoded.
const HEADER_BYTES: usize = 12;
/// Below this size, sending buckets to other threads costs more than joining them.
const MIN_PARALLEL_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum EntryOrigin {
    Source {
        token: Option<u64>,
    },
    /// `verified_token` is set if the entry comes from the ledger in place of a shard scan, and the copy was
    /// verified.
    Index {
        is_routed: bool,
        revision: Option<CopyRevision>,
        verified_token: Option<u64>,
    },
    /// A verified ledger record. The copy may have changed since.
    Ledger {
        token: u64,
        revision: Option<CopyRevision>,
    },
    /// The previous run left a finding for this id open.
    OpenFinding,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct JoinEntry<'a> {
    pub id: &'a str,
    /// The scan stream that read the entry. A stream that fails is read again with a new id.
    pub stream_id: u32,
    pub origin: EntryOrigin,
    pub digest: DocumentDigest,
}

/// Entries that are encoded before the join's lock is taken.
#[derive(Default)]
pub struct EncodedEntries(Vec<u8>);

impl EncodedEntries {
    pub fn push(&mut self, entry: &JoinEntry<'_>) -> Result<()> {
        self.0.extend(hash_id(entry.id).to_le_bytes());
        let length_offset = self.0.len();
        self.0.extend([0; 4]);
        encode(entry, &mut self.0)?;
        let length = (self.0.len() - length_offset - 4) as u32;
        self.0[length_offset..length_offset + 4].copy_from_slice(&length.to_le_bytes());
        Ok(())
    }
}

/// Returns each entry's hash, and its bytes including the header.
fn split_frames(mut bytes: &[u8]) -> impl Iterator<Item = (u64, &[u8])> {
    std::iter::from_fn(move || {
        let (hash, rest) = bytes.split_first_chunk()?;
        let frame = bytes.split_off(..HEADER_BYTES + u32::from_le_bytes(*rest.first_chunk()?) as usize)?;
        Some((u64::from_le_bytes(*hash), frame))
    })
}

/// All entries of one id.
#[derive(Default)]
pub struct JoinGroup<'a> {
    pub id: &'a str,
    pub hash: u64,
    pub sources: Vec<DocumentDigest>,
    pub copies: Vec<DocumentDigest>,
    pub is_routed: bool,
    pub is_open_finding: bool,
    /// The source's change token, if the scans read revisions.
    pub token: Option<u64>,
    pub copy_metadata: Vec<CopyMetadata>,
    /// The source tokens and copy revisions that the ledger records as verified.
    pub verified_revisions: Vec<(u64, Option<CopyRevision>)>,
}

impl<'a> JoinGroup<'a> {
    pub fn to_lookup_request(&self) -> LookupRequest {
        LookupRequest {
            is_single_unrouted_copy: !self.is_routed && self.copies.len() <= 1,
            ..LookupRequest::new(self.id)
        }
    }

    pub fn to_candidate(&self) -> DriftCandidate {
        let (source, copy) = (self.sources.first().copied(), self.copies.first().copied());
        DriftCandidate { request: self.to_lookup_request(), source, copy, ..DriftCandidate::default() }
    }

    /// Returns `None` if the ledger cannot describe the id: a token or revision is missing, or a side has
    /// duplicates.
    pub fn get_revision_pair(&self) -> Option<RevisionPair> {
        let copy_count = self.copies.len();
        let is_single = self.sources.len() == 1 && copy_count <= 1 && copy_count == self.copy_metadata.len();
        let token = self.token.filter(|_| is_single)?;
        Some(RevisionPair { token, copy: self.copy_metadata.first().copied() })
    }

    /// Reuses the allocations of the previous id.
    fn refill(&mut self, hash: u64, entries: &[JoinEntry<'a>]) {
        (self.id, self.hash, self.is_routed, self.token) = (entries[0].id, hash, false, None);
        self.is_open_finding = false;
        self.sources.clear();
        self.copies.clear();
        self.copy_metadata.clear();
        self.verified_revisions.clear();
        for &JoinEntry { origin, digest, .. } in entries {
            match origin {
                EntryOrigin::Source { token } => {
                    self.token = token;
                    self.sources.push(digest);
                }
                EntryOrigin::Index { is_routed, revision, verified_token } => {
                    self.is_routed |= is_routed;
                    self.copies.push(digest);
                    let to_metadata =
                        |copy_revision| CopyMetadata { copy_revision, is_routed, stamp: digest.stamp };
                    self.copy_metadata.extend(revision.map(to_metadata));
                    self.verified_revisions.extend(verified_token.map(|token| (token, revision)));
                }
                EntryOrigin::Ledger { token, revision } => self.verified_revisions.push((token, revision)),
                EntryOrigin::OpenFinding => self.is_open_finding = true,
            }
        }
    }
}

pub struct Join {
    buckets: Vec<SpillBuffer>,
    /// The index of the hash byte that selects the bucket.
    level: u32,
    buffered_bytes: usize,
    memory_bytes: usize,
    temp_file: TempFile,
}

impl Join {
    pub fn new(memory_bytes: usize) -> Self {
        let buckets = std::iter::repeat_with(SpillBuffer::default).take(BUCKET_COUNT).collect();
        Self { buckets, level: 0, buffered_bytes: 0, memory_bytes, temp_file: TempFile::default() }
    }

    pub fn get_byte_count(&self) -> usize {
        self.buckets.iter().map(SpillBuffer::byte_count).sum()
    }

    pub fn add(&mut self, entries: &EncodedEntries) -> Result<()> {
        self.add_frames(&entries.0)
    }

    fn add_frames(&mut self, bytes: &[u8]) -> Result<()> {
        for (hash, frame) in split_frames(bytes) {
            self.buffered_bytes +=
                self.buckets[(hash >> (8 * self.level)) as usize % BUCKET_COUNT].push(frame);
        }
        // A quarter of the budget is reserved for the buckets that are being joined.
        if self.buffered_bytes > self.memory_bytes / 4 * 3 {
            self.buckets.iter_mut().try_for_each(|bucket| bucket.spill(&self.temp_file))?;
            self.buffered_bytes = 0;
        }
        Ok(())
    }

    /// Passes each id to a visitor once, without the entries of unfinished streams. Each bucket has its own
    /// visitor, and buckets are joined in parallel.
    pub fn finish<V: JoinVisitor>(
        self,
        is_finished: &(impl Fn(u32) -> bool + Sync),
        create_visitor: &(impl Fn() -> V + Sync),
    ) -> Result<()> {
        let is_parallel = self.level == 0 && self.get_byte_count() > MIN_PARALLEL_BYTES;
        let thread_count = if is_parallel { rayon::current_num_threads() } else { 1 };
        let bucket_budget_bytes = (self.memory_bytes / 4 / thread_count).max(MIN_PARALLEL_BYTES);
        let join = |bucket: SpillBuffer| {
            let bytes = bucket.byte_count();
            let chunks = bucket.into_chunks(self.temp_file.clone());
            // Sorting needs about as much additional memory as the entries occupy.
            if bytes * 2 > bucket_budget_bytes && self.level < 7 {
                let mut split = Self { level: self.level + 1, ..Self::new(bucket_budget_bytes) };
                for chunk in chunks {
                    split.add_frames(&chunk?)?;
                }
                return split.finish(is_finished, create_visitor);
            }
            join_bucket(&chunks.collect::<Result<Vec<_>>>()?, is_finished, create_visitor())
        };
        let mut buckets = self.buckets;
        buckets.retain(|bucket| bucket.byte_count() > 0);
        if is_parallel {
            buckets.into_par_iter().try_for_each(join)
        } else {
            buckets.into_iter().try_for_each(join)
        }
    }
}

pub trait JoinVisitor {
    fn visit(&mut self, group: &JoinGroup<'_>) -> Result<()>;
    fn finish(self) -> Result<()>;
}

impl<F: FnMut(&JoinGroup<'_>) -> Result<()>> JoinVisitor for F {
    fn visit(&mut self, group: &JoinGroup<'_>) -> Result<()> {
        self(group)
    }

    fn finish(self) -> Result<()> {
        Ok(())
    }
}

fn join_bucket(
    chunks: &[Vec<u8>],
    is_finished: impl Fn(u32) -> bool,
    mut visitor: impl JoinVisitor,
) -> Result<()> {
    let mut frames: Vec<(u64, &[u8])> = chunks.iter().flat_map(|chunk| split_frames(chunk)).collect();
    frames.sort_unstable_by_key(|(hash, _)| *hash);
    let (mut entries, mut group) = (Vec::<JoinEntry<'_>>::new(), JoinGroup::default());
    for same_hash in frames.chunk_by(|a, b| a.0 == b.0) {
        entries.clear();
        for (_, frame) in same_hash {
            entries.push(decode(&mut &frame[HEADER_BYTES..])?);
        }
        entries.retain(|entry| is_finished(entry.stream_id));
        entries.sort_by_key(|entry| entry.id);
        for same_id in entries.chunk_by(|a, b| a.id == b.id) {
            group.refill(same_hash[0].0, same_id);
            visitor.visit(&group)?;
        }
    }
    visitor.finish()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use itertools::Itertools;
    use parking_lot::Mutex;
    use proptest::prelude::*;

    use super::*;
    use crate::document::test_values::build_seeded_config;
    use crate::model::stamp::Stamp;
    use crate::reconcile::compare::digest::Content;

    /// For each id, the sorted versions on each side.
    type Joined = BTreeMap<String, [Vec<Option<u64>>; 2]>;
    /// The id, the stream id, whether the entry is from the source, and the version.
    type Row = (String, u32, bool, u64);

    fn is_finished(stream_id: u32) -> bool {
        stream_id != 3
    }

    fn run_naive_join(rows: &[Row]) -> Joined {
        let mut joined = Joined::new();
        for (id, _, is_source, version) in rows.iter().filter(|row| is_finished(row.1)) {
            joined.entry(id.clone()).or_default()[usize::from(*is_source)].push(Some(*version));
        }
        joined.values_mut().flatten().for_each(|versions| versions.sort());
        joined
    }

    fn run_join(rows: &[Row], memory_bytes: usize, hash_mask: u64) -> Joined {
        let mut join = Join::new(memory_bytes);
        for page in rows.chunks(50) {
            let mut entries = EncodedEntries::default();
            for (id, stream_id, is_source, version) in page {
                let origin = if *is_source {
                    EntryOrigin::Source { token: None }
                } else {
                    EntryOrigin::Index { is_routed: false, revision: None, verified_token: None }
                };
                let stamp = Stamp { version: Some(*version), updated_at: None };
                let (offset, digest) = (entries.0.len(), DocumentDigest { stamp, content: Content::Unread });
                entries.push(&JoinEntry { id, stream_id: *stream_id, origin, digest }).unwrap();
                entries.0[offset..offset + 8].copy_from_slice(&(hash_id(id) & hash_mask).to_le_bytes());
            }
            join.add(&entries).unwrap();
        }
        let found = Mutex::new(Joined::new());
        let visit = |group: &JoinGroup<'_>| {
            let versions = [&group.copies, &group.sources]
                .map(|side| side.iter().map(|digest| digest.stamp.version).sorted().collect());
            let previous = found.lock().insert(group.id.to_owned(), versions);
            assert!(previous.is_none(), "{} was visited twice", group.id);
            Ok(())
        };
        join.finish(&is_finished, &|| visit).unwrap();
        found.into_inner()
    }

    proptest! {
        #![proptest_config(build_seeded_config(200))]

        #[test]
        fn agrees_with_a_naive_join_in_memory_spilled_and_with_colliding_hashes(
            rows in prop::collection::vec(("[aAbı\\x00-]{0,3}", 0..4_u32, any::<bool>(), any::<u64>()), 0..300)
        ) {
            for (memory_bytes, hash_mask) in [(1 << 30, u64::MAX), (1_000, u64::MAX), (1_000, 0x101)] {
                prop_assert_eq!(run_join(&rows, memory_bytes, hash_mask), run_naive_join(&rows));
            }
        }
    }

    #[test]
    fn a_bucket_too_large_for_memory_is_split_again() {
        let rows: Vec<Row> =
            (0..20_000).map(|n| (format!("id{}", n / 3), n % 5, n % 2 == 0, n.into())).collect();
        for hash_mask in [!0xfe, !0xffff] {
            assert_eq!(run_join(&rows, 100_000, hash_mask), run_naive_join(&rows));
        }
    }
}
