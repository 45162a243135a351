//! Maps the hash of an id to the offsets of its records. The table is stored in a temporary file.

use crate::error::Result;
use crate::util::spill::{Extent, SpillBuffer, TempFile};

/// A hash, an offset and a length. They are big-endian, so that byte order is numeric order.
type Entry = [[u8; 8]; 3];

const BUCKET_BYTES: usize = 16 << 10;
/// Only the first hash of each block is kept in memory, and a lookup reads one block.
const ENTRIES_PER_BLOCK: usize = 128;

/// Has one bucket for each value of the hash's first byte, so that each bucket can be sorted separately.
pub struct OffsetTableBuilder {
    temp_file: TempFile,
    buckets: [SpillBuffer; 256],
}

impl Default for OffsetTableBuilder {
    fn default() -> Self {
        Self { temp_file: TempFile::default(), buckets: std::array::from_fn(|_| SpillBuffer::default()) }
    }
}

impl OffsetTableBuilder {
    pub fn push(&mut self, hash: u64, record: Extent) -> Result<()> {
        let entry: Entry = [hash, record.offset, record.length as u64].map(u64::to_be_bytes);
        let bucket = &mut self.buckets[usize::from(entry[0][0])];
        bucket.tail.extend(entry.as_flattened());
        if bucket.tail.len() + size_of::<Entry>() > BUCKET_BYTES {
            bucket.spill(&self.temp_file)?;
        }
        Ok(())
    }

    pub fn build(self) -> Result<OffsetTable> {
        let (temp_file, mut blocks) = (self.temp_file, Vec::new());
        for bucket in self.buckets {
            let mut bytes = bucket.into_chunks(temp_file.clone()).collect::<Result<Vec<_>>>()?.concat();
            let entries = bytes.as_chunks_mut().0.as_chunks_mut().0;
            entries.sort_unstable_by_key(|entry: &Entry| u64::from_be_bytes(entry[0]));
            let mut offset = temp_file.append(entries.as_flattened().as_flattened())?.offset;
            for block in entries.chunks(ENTRIES_PER_BLOCK) {
                let length = size_of_val(block);
                blocks.push((u64::from_be_bytes(block[0][0]), Extent { offset, length }));
                offset += length as u64;
            }
        }
        Ok(OffsetTable { temp_file, blocks })
    }
}

pub struct OffsetTable {
    temp_file: TempFile,
    /// Each block's first hash, in order.
    blocks: Vec<(u64, Extent)>,
}

impl OffsetTable {
    pub fn find_extents(&self, hash: u64) -> Result<Vec<Extent>> {
        let first = self.blocks.partition_point(|(start, _)| *start < hash).saturating_sub(1);
        let mut records = Vec::new();
        for (_, block) in self.blocks[first..].iter().take_while(|(start, _)| *start <= hash) {
            let bytes = self.temp_file.read(*block)?;
            let entries =
                bytes.as_chunks().0.as_chunks().0.iter().map(|entry: &Entry| entry.map(u64::from_be_bytes));
            let matches = entries.filter(|[other, ..]| *other == hash);
            records.extend(matches.map(|[_, offset, length]| Extent { offset, length: length as usize }));
        }
        Ok(records)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_every_record_of_a_hash_across_spills_and_blocks() {
        // All hashes fall in two buckets, and hash `n` has `n` records.
        let hash = |n: u64| n << 63 | n;
        let records = |n| Vec::from_iter((0..n).map(|offset| Extent { offset, length: n as usize }));
        let mut builder = OffsetTableBuilder::default();
        for n in (0..300).rev() {
            records(n).into_iter().for_each(|record| builder.push(hash(n), record).unwrap());
        }
        let table = builder.build().unwrap();
        for n in 0..300 {
            let mut matches = table.find_extents(hash(n)).unwrap();
            matches.sort();
            assert_eq!(matches, records(n));
        }
        assert_eq!(table.find_extents(u64::MAX).unwrap(), []);
    }
}
