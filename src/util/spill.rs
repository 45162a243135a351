//! Buffers and queues that move to disk when they exceed their memory budget.

use std::fs::File;
use std::io;
use std::marker::PhantomData;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};

/// Limits the total size of the process's temporary files. They have no directory entry, so a limit that is
/// enforced by scanning a directory, as the kubelet's is, does not count them.
pub const TEMP_SPACE_LIMIT_VARIABLE: &str = "TRUEUP_SCRATCH_LIMIT";
static LIMIT_BYTES: AtomicU64 = AtomicU64::new(u64::MAX);
static USED_BYTES: AtomicU64 = AtomicU64::new(0);

pub fn set_temp_space_limit(bytes: u64) {
    LIMIT_BYTES.store(bytes, Ordering::Relaxed);
}

/// Bytes that count against the temporary space limit until this value is dropped.
#[derive(Default)]
pub struct TempSpaceReservation(AtomicU64);

impl TempSpaceReservation {
    /// Returns the previous size of the reservation. Fails if the process now exceeds its limit.
    pub fn add_bytes(&self, bytes: u64) -> io::Result<u64> {
        let (before, used) =
            (self.0.fetch_add(bytes, Ordering::Relaxed), USED_BYTES.fetch_add(bytes, Ordering::Relaxed));
        let limit = LIMIT_BYTES.load(Ordering::Relaxed);
        if used.saturating_add(bytes) <= limit {
            return Ok(before);
        }
        let cause = format!(
            "the run needs more temporary disk space than {TEMP_SPACE_LIMIT_VARIABLE} allows ({})",
            bytesize::ByteSize(limit)
        );
        let error = Error::failed(cause).with_advice("Raise the limit, or split the run with --partition.");
        Err(io::Error::other(error))
    }
}

impl Drop for TempSpaceReservation {
    fn drop(&mut self) {
        USED_BYTES.fetch_sub(*self.0.get_mut(), Ordering::Relaxed);
    }
}

/// A temporary file, created on first use. It has no name, so a killed run leaves no file behind.
#[derive(Clone, Default)]
pub struct TempFile {
    file: Arc<Mutex<Option<Arc<File>>>>,
    length: Arc<TempSpaceReservation>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Extent {
    pub offset: u64,
    pub length: usize,
}

impl TempFile {
    pub fn append(&self, bytes: &[u8]) -> Result<Extent> {
        let offset =
            self.length.add_bytes(bytes.len() as u64).map_err(|error| Error::failed(error.to_string()))?;
        self.get_or_create_file().and_then(|file| file.write_all_at(bytes, offset)).map_err(to_disk_error)?;
        Ok(Extent { offset, length: bytes.len() })
    }

    pub fn read(&self, extent: Extent) -> Result<Vec<u8>> {
        let mut bytes = vec![0; extent.length];
        self.get_or_create_file()
            .and_then(|file| file.read_exact_at(&mut bytes, extent.offset))
            .map_err(to_disk_error)?;
        Ok(bytes)
    }

    /// Returns a handle to the file, positioned at its start.
    pub fn to_file(&self) -> Result<File> {
        self.get_or_create_file().and_then(|file| file.try_clone()).map_err(to_disk_error)
    }

    fn get_or_create_file(&self) -> io::Result<Arc<File>> {
        let mut slot = self.file.lock();
        match &*slot {
            Some(file) => Ok(file.clone()),
            None => Ok(slot.insert(Arc::new(tempfile::tempfile()?)).clone()),
        }
    }
}

/// For reading only.
impl From<File> for TempFile {
    fn from(file: File) -> Self {
        let length = TempSpaceReservation::default();
        if let Some(download) = file.metadata().ok().filter(|metadata| metadata.nlink() == 0) {
            // If this exceeds the limit, the next append fails.
            let _ = length.add_bytes(download.len());
        }
        Self { file: Arc::new(Some(Arc::new(file)).into()), length: length.into() }
    }
}

fn to_disk_error(error: io::Error) -> Error {
    Error::failed(format!("cannot use a temporary file in {}: {error}", std::env::temp_dir().display()))
        .with_advice("Set TMPDIR to a writable directory with more free space.")
}

pub fn encode(value: &impl Serialize, output: &mut Vec<u8>) -> Result<()> {
    postcard::to_io(value, output).map(drop).map_err(to_corruption_error)
}

/// Decodes one value from the front of `bytes`. Inlined, since moving the value costs as much as reading it.
#[inline(always)]
pub fn decode<'a, T: serde::Deserialize<'a>>(bytes: &mut &'a [u8]) -> Result<T> {
    let mut reader = postcard::Deserializer::from_bytes(bytes);
    let value = T::deserialize(&mut reader).map_err(to_corruption_error)?;
    *bytes = reader.finalize().map_err(to_corruption_error)?;
    Ok(value)
}

fn to_corruption_error(error: postcard::Error) -> Error {
    Error::failed(format!("a temporary file is corrupt: {error}"))
        .with_advice("Check the disk that holds TMPDIR, then run again.")
}

/// Whole records in write order: first those on disk, then those in `full_chunks`, then those in `tail`.
#[derive(Default)]
pub struct SpillBuffer {
    spilled: Vec<Extent>,
    full_chunks: Vec<Vec<u8>>,
    pub tail: Vec<u8>,
}

impl SpillBuffer {
    /// Growing one buffer beyond this size would copy it and fragment the heap.
    const CHUNK_BYTES: usize = 16 << 10;

    /// Returns the number of bytes of memory that this call allocated.
    pub fn push(&mut self, record: &[u8]) -> usize {
        let mut capacity = self.tail.capacity();
        if self.tail.len() + record.len() > capacity && capacity > Self::CHUNK_BYTES / 2 {
            self.full_chunks.push(std::mem::replace(&mut self.tail, Vec::with_capacity(Self::CHUNK_BYTES)));
            capacity = 0;
        }
        self.tail.extend_from_slice(record);
        self.tail.capacity() - capacity
    }

    pub fn byte_count(&self) -> usize {
        let in_memory = self.full_chunks.iter().chain([&self.tail]).map(Vec::len);
        self.spilled.iter().map(|extent| extent.length).chain(in_memory).sum()
    }

    pub fn spill(&mut self, temp_file: &TempFile) -> Result<()> {
        self.full_chunks.push(std::mem::take(&mut self.tail));
        let bytes = std::mem::take(&mut self.full_chunks).concat();
        if !bytes.is_empty() {
            self.spilled.push(temp_file.append(&bytes)?);
        }
        Ok(())
    }

    pub fn into_chunks(self, temp_file: TempFile) -> impl Iterator<Item = Result<Vec<u8>>> {
        let in_memory = self.full_chunks.into_iter().chain([self.tail]).map(Ok);
        self.spilled.into_iter().map(move |extent| temp_file.read(extent)).chain(in_memory)
    }
}

/// A first-in, first-out queue that uses about 1 MiB of memory for any number of values.
pub struct SpillQueue<T> {
    buffer: SpillBuffer,
    temp_file: TempFile,
    len: u64,
    values: PhantomData<fn() -> T>,
}

impl<T> Default for SpillQueue<T> {
    fn default() -> Self {
        Self { buffer: SpillBuffer::default(), temp_file: TempFile::default(), len: 0, values: PhantomData }
    }
}

impl<T: Serialize + DeserializeOwned> SpillQueue<T> {
    const TAIL_BYTES: usize = 512 << 10;

    pub fn push(&mut self, value: &T) -> Result<()> {
        encode(value, &mut self.buffer.tail)?;
        self.len += 1;
        if self.buffer.tail.len() > Self::TAIL_BYTES { self.buffer.spill(&self.temp_file) } else { Ok(()) }
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn into_values(self) -> impl Iterator<Item = Result<T>> {
        self.buffer.into_chunks(self.temp_file).flat_map(|chunk| {
            let mut offset = 0;
            std::iter::from_fn(move || {
                let chunk = match &chunk {
                    Ok(chunk) => chunk,
                    Err(error) => {
                        return (std::mem::replace(&mut offset, 1) == 0).then(|| Err(error.clone()));
                    }
                };
                let mut rest = chunk.get(offset..).filter(|rest| !rest.is_empty())?;
                let value = decode(&mut rest);
                offset = if value.is_ok() { chunk.len() - rest.len() } else { chunk.len() };
                Some(value)
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queue_keeps_its_order_across_spills() {
        let values: Vec<String> = (0..100_000).map(|n| format!("product::{n:09}")).collect();
        let mut queue = SpillQueue::default();
        values.iter().for_each(|value| queue.push(value).unwrap());
        assert!(queue.buffer.spilled.len() > 1 && queue.len() == 100_000);
        assert_eq!(queue.into_values().collect::<Result<Vec<_>>>().unwrap(), values);
    }
}
