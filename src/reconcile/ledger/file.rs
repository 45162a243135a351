//! Reads and writes the ledger file. `docs/ledger.md` specifies the format, including the order of all fields.

use std::collections::BTreeMap;
use std::fs::File;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::{CopyRevision, LedgerIdentity, LedgerRecord, ShardSummary};
use crate::error::Result;
use crate::util::spill::{Extent, TempFile, decode, encode};

/// The last four bytes are the format number.
const MAGIC: &[u8; 16] = b"trueupledger\0\0\0\x01";
const PAGE_BYTES: usize = 1 << 20;
/// Enough for the pages of a hundred billion records.
const MAX_CONTENTS_BYTES: u64 = 128 << 20;

pub const CHECKSUM_MISMATCH: &str = "the ledger file is corrupt (checksum mismatch)";

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LedgerPage {
    offset: u64,
    pub length: usize,
    checksum: u64,
}

#[derive(Default, Serialize, Deserialize)]
struct TableOfContents {
    identity: LedgerIdentity,
    /// Keyed by the shard's position among the alias's shards.
    shard_summaries: BTreeMap<u32, ShardSummary>,
    pages: Vec<LedgerPage>,
}

/// Reads the ledger that an earlier run stored.
pub struct LedgerReader {
    file: TempFile,
    contents: TableOfContents,
}

impl LedgerReader {
    /// The error is the reason why the ledger must be discarded.
    pub fn open(file: File, identity: &LedgerIdentity) -> Result<Self, &'static str> {
        let length = file.metadata().map_or(0, |metadata| metadata.len());
        let file = TempFile::from(file);
        let magic = file.read(Extent { offset: 0, length: MAGIC.len() }).map_err(|_| CHECKSUM_MISMATCH)?;
        if magic != MAGIC {
            let is_ledger = magic[..12] == MAGIC[..12];
            return Err(if is_ledger {
                "a later release of trueup wrote the ledger"
            } else {
                CHECKSUM_MISMATCH
            });
        }
        let contents = read_contents(&file, length).ok_or(CHECKSUM_MISMATCH)?;
        identity.find_change_since(&contents.identity).map_or(Ok(Self { file, contents }), Err)
    }

    pub fn get_shard_summary(&self, shard: u32) -> ShardSummary {
        self.contents.shard_summaries.get(&shard).copied().unwrap_or_default()
    }

    pub fn pages(&self) -> &[LedgerPage] {
        &self.contents.pages
    }

    /// Returns false, without calling `visit`, if the page is corrupt.
    pub fn read_records(
        &self,
        page: LedgerPage,
        mut visit: impl FnMut(LedgerRecord<'_>) -> Result<()>,
    ) -> Result<bool> {
        let Some(bytes) = read_page(&self.file, page) else { return Ok(false) };
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            visit(decode(&mut rest)?)?;
        }
        Ok(true)
    }
}

fn read_contents(file: &TempFile, file_length: u64) -> Option<TableOfContents> {
    let end = file_length.checked_sub(16)?;
    let trailer = file.read(Extent { offset: end, length: 16 }).ok()?;
    let (length, checksum) =
        (u64::from_le_bytes(*trailer.first_chunk()?), u64::from_le_bytes(*trailer.last_chunk()?));
    let offset = end.checked_sub(length).filter(|_| length <= MAX_CONTENTS_BYTES)?;
    decode(&mut &read_page(file, LedgerPage { offset, length: length as usize, checksum })?[..]).ok()
}

fn read_page(file: &TempFile, LedgerPage { offset, length, checksum }: LedgerPage) -> Option<Vec<u8>> {
    file.read(Extent { offset, length }).ok().filter(|bytes| xxh3_64(bytes) == checksum)
}

/// Writes this run's ledger. Several threads add records concurrently, each through its own [`PageBuffer`].
pub struct LedgerWriter {
    file: TempFile,
    contents: Mutex<TableOfContents>,
}

/// Records that are not in the file yet.
#[derive(Default)]
pub struct PageBuffer {
    bytes: Vec<u8>,
    shard_summaries: BTreeMap<u32, ShardSummary>,
}

impl LedgerWriter {
    pub fn new(identity: LedgerIdentity) -> Result<Self> {
        let file = TempFile::default();
        file.append(MAGIC)?;
        Ok(Self { file, contents: Mutex::new(TableOfContents { identity, ..TableOfContents::default() }) })
    }

    pub fn add_record(&self, buffer: &mut PageBuffer, record: &LedgerRecord<'_>) -> Result<()> {
        encode(record, &mut buffer.bytes)?;
        if let Some(CopyRevision { shard: Some(shard), revision, .. }) =
            record.copy.map(|copy| copy.copy_revision)
        {
            buffer.shard_summaries.entry(shard).or_default().merge(ShardSummary::from_revision(revision));
        }
        if buffer.bytes.len() > PAGE_BYTES { self.flush(std::mem::take(buffer)) } else { Ok(()) }
    }

    pub fn flush(&self, PageBuffer { bytes, shard_summaries }: PageBuffer) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        let (Extent { offset, length }, checksum) = (self.file.append(&bytes)?, xxh3_64(&bytes));
        let mut contents = self.contents.lock();
        contents.pages.push(LedgerPage { offset, length, checksum });
        for (shard, summary) in shard_summaries {
            contents.shard_summaries.entry(shard).or_default().merge(summary);
        }
        Ok(())
    }

    pub fn finish(&self) -> Result<File> {
        let mut bytes = Vec::new();
        encode(&*self.contents.lock(), &mut bytes)?;
        let trailer = [bytes.len() as u64, xxh3_64(&bytes)].map(u64::to_le_bytes);
        self.file.append(&[&bytes, trailer.as_flattened()].concat())?;
        self.file.to_file()
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use super::*;
    use crate::model::records::Revision;
    use crate::model::stamp::Stamp;
    use crate::reconcile::ledger::CopyMetadata;
    use crate::util::time::Timestamp;

    const FORMAT_1: &[u8] = include_bytes!("format-1.ledger");

    const REVISION: Revision = Revision { seq_no: 300, primary_term: 2 };
    const COPY: CopyMetadata = CopyMetadata {
        copy_revision: CopyRevision { location_hash: 77, revision: REVISION, shard: Some(1) },
        is_routed: true,
        stamp: Stamp { version: Some(u64::MAX), updated_at: Some(Timestamp(-5)) },
    };
    const RECORDS: [LedgerRecord<'_>; 3] = [
        LedgerRecord { id: "proved", copy: Some(COPY), verified_token: Some(9) },
        LedgerRecord { id: "drifted ı", copy: Some(COPY), verified_token: None },
        LedgerRecord { id: "dropped", copy: None, verified_token: Some(1 << 40) },
    ];

    fn build_identity() -> LedgerIdentity {
        LedgerIdentity { canonical_form: 1, projection: 2, source: 3, index: 4 }
    }

    /// Returns the summary of shard 1, after checking that every record was read as it was written.
    fn read_ledger(bytes: &[u8]) -> Result<ShardSummary, &'static str> {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(bytes).unwrap();
        let (ledger, mut expected) = (LedgerReader::open(file, &build_identity())?, RECORDS.iter());
        for page in ledger.pages() {
            let check = |record: LedgerRecord<'_>| {
                assert_eq!(Some(&record), expected.next());
                Ok(())
            };
            ledger.read_records(*page, check).unwrap().then_some(()).ok_or(CHECKSUM_MISMATCH)?;
        }
        assert_eq!(expected.next(), None);
        Ok(ledger.get_shard_summary(1))
    }

    #[test]
    fn format_1_is_written_and_read_byte_for_byte() {
        let (ledger, mut buffer, mut bytes) =
            (LedgerWriter::new(build_identity()).unwrap(), PageBuffer::default(), Vec::new());
        RECORDS.iter().for_each(|record| ledger.add_record(&mut buffer, record).unwrap());
        ledger.flush(buffer).unwrap();
        ledger.finish().unwrap().read_to_end(&mut bytes).unwrap();
        assert_eq!(bytes, FORMAT_1);
        assert_eq!(
            read_ledger(FORMAT_1),
            Ok(ShardSummary { document_count: 2, seq_no_sum: 600, max_revision: Some(REVISION) })
        );
    }

    #[test]
    fn every_changed_byte_and_every_truncation_is_detected() {
        for position in 0..FORMAT_1.len() {
            let mut bytes = FORMAT_1.to_vec();
            bytes[position] ^= 0x10;
            assert!(
                read_ledger(&bytes).is_err() && read_ledger(&FORMAT_1[..position]).is_err(),
                "byte {position}"
            );
        }
    }
}
