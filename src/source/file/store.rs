//! An export's documents, stored in a temporary file so that any of them can be read again by id.
//!
//! This copy also stays unchanged if the export is replaced, and allows the export to be a pipe.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::offset_table::{OffsetTable, OffsetTableBuilder};
use crate::error::Result;
use crate::model::records::{SourceDocument, hash_id};
use crate::model::stamp::Stamp;
use crate::source::create_document;
use crate::util::spill::{Extent, TempFile, decode, encode};

const PAGE_BYTES: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
pub struct Record<'a> {
    pub id: &'a str,
    pub stamp: Stamp,
    /// `None` if the record has no value at `source.document`.
    #[serde(with = "serde_bytes", borrow)]
    pub body: Option<&'a [u8]>,
}

#[derive(Default)]
pub struct RecordStoreBuilder {
    temp_file: TempFile,
    pages: Vec<Extent>,
    page: Vec<u8>,
    offsets: OffsetTableBuilder,
    record_count: u64,
}

impl RecordStoreBuilder {
    pub fn push(&mut self, record: &Record<'_>) -> Result<()> {
        let start = self.page.len();
        encode(record, &mut self.page)?;
        let page_offset = self.pages.last().map_or(0, |page| page.offset + page.length as u64);
        let extent = Extent { offset: page_offset + start as u64, length: self.page.len() - start };
        self.offsets.push(hash_id(record.id), extent)?;
        self.record_count += 1;
        if self.page.len() > PAGE_BYTES { self.flush_page() } else { Ok(()) }
    }

    pub fn build(mut self) -> Result<RecordStore> {
        self.flush_page()?;
        let Self { temp_file, pages, offsets, record_count, .. } = self;
        Ok(RecordStore { temp_file, pages, offsets: offsets.build()?, record_count })
    }

    fn flush_page(&mut self) -> Result<()> {
        self.pages.push(self.temp_file.append(&self.page)?);
        self.page.clear();
        Ok(())
    }
}

pub struct RecordStore {
    temp_file: TempFile,
    pub pages: Vec<Extent>,
    offsets: OffsetTable,
    pub record_count: u64,
}

impl RecordStore {
    pub fn read_records(
        &self,
        extent: Extent,
        mut handle_record: impl FnMut(Record<'_>) -> Result<()>,
    ) -> Result<()> {
        let bytes = self.temp_file.read(extent)?;
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            handle_record(decode(&mut rest)?)?;
        }
        Ok(())
    }

    pub fn list_ids(&self, page: Extent) -> Result<Vec<String>> {
        let mut ids = Vec::new();
        self.read_records(page, |record| {
            ids.push(record.id.to_owned());
            Ok(())
        })?;
        Ok(ids)
    }

    /// Appends every record with this `id` to `documents`.
    pub fn find_documents(&self, id: &str, documents: &mut Vec<SourceDocument>) -> Result<()> {
        self.offsets.find_extents(hash_id(id))?.into_iter().try_for_each(|extent| {
            self.read_records(extent, |Record { id: record_id, stamp, body }| {
                let body = body
                    .map(Bytes::copy_from_slice)
                    .ok_or_else(|| "the record has no value at source.document".to_owned());
                documents
                    .extend((record_id == id).then(|| create_document(id.to_owned(), stamp, None, body)));
                Ok(())
            })
        })
    }
}
