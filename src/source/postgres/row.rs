//! Rows in PostgreSQL's binary format, from a query or from `COPY`.
//!
//! `tokio_postgres::binary_copy` is not used: it allocates each row, and freeing the rows on another thread
//! costs more than hashing them.

use std::pin::Pin;

use futures::TryStreamExt;
use tokio_postgres::CopyOutStream;
use tokio_postgres::types::{FromSql, Type};
use tokio_util::task::AbortOnDropHandle;

use crate::error::{Error, Result};
use crate::model::stamp::Stamp;
use crate::util::time::Timestamp;

/// PostgreSQL's epoch, 2000-01-01, in Unix milliseconds.
const EPOCH_MILLIS: i64 = 946_684_800_000;
const MAX_PAGE_BYTES: usize = 1 << 20;
const MAX_PAGE_ROWS: usize = 8_192;
/// The header of a binary `COPY`: the signature, no flags and no extension.
const COPY_HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";

type Messages = Pin<Box<CopyOutStream>>;

/// The bytes of a column of any type.
pub struct RawValue<'a>(pub &'a [u8]);

impl<'a> FromSql<'a> for RawValue<'a> {
    fn from_sql(_: &Type, raw: &'a [u8]) -> Result<Self, Box<dyn std::error::Error + Sync + Send>> {
        Ok(Self(raw))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

pub struct SourceRow<'a> {
    /// `Err` contains the escaped id if it is not UTF-8.
    pub id: Result<&'a str, String>,
    pub stamp: Stamp,
    /// The row's `tableoid` and `xmin`. The table is included, because a partition can be swapped for another.
    pub token: Option<u64>,
    /// `None` if it is null, or was not selected.
    pub body: Option<&'a [u8]>,
}

/// The id, the version, the update time, the body, the table and `xmin`.
pub type RawColumns<'a> = [Option<&'a [u8]>; 6];

/// The row may lack the last two columns.
pub fn get_raw_columns(row: &tokio_postgres::Row) -> RawColumns<'_> {
    std::array::from_fn(|index| {
        (index < row.len()).then(|| row.try_get::<_, Option<RawValue<'_>>>(index).ok()?)?.map(|raw| raw.0)
    })
}

impl<'a> SourceRow<'a> {
    pub fn read(
        has_text_time: bool,
        [id, version, updated_at, body, table, xmin]: RawColumns<'a>,
    ) -> Result<Self> {
        let parse_i64 = |bytes: &[u8]| Some(i64::from_be_bytes(bytes.try_into().ok()?));
        let parse_u32 = |bytes: Option<&[u8]>| Some(u64::from(u32::from_be_bytes(bytes?.try_into().ok()?)));
        let updated_at = updated_at.and_then(|bytes| match has_text_time {
            true => Timestamp::parse(str::from_utf8(bytes).ok()?),
            false => Some(Timestamp(parse_i64(bytes)?.div_euclid(1_000) + EPOCH_MILLIS)),
        });
        let version = version.and_then(parse_i64).and_then(|version| u64::try_from(version).ok());
        let id = id.ok_or_else(|| {
            Error::failed("a row's id is null (source.id)").with_advice("Exclude such rows with a `query`.")
        })?;
        let id = str::from_utf8(id).map_err(|_| id.escape_ascii().to_string());
        let token = parse_u32(table).zip(parse_u32(xmin)).map(|(table, xmin)| table << 32 | xmin);
        Ok(Self { id, stamp: Stamp { version, updated_at }, token, body })
    }
}

/// Complete rows in the wire format.
pub struct CopyPage(pub Vec<u8>);

/// Returns the next page, and the stream unless it has ended, or `None` if the reading task failed. The
/// server sends one row per message.
pub async fn read_next_page(
    mut messages: Messages,
    max_rows: usize,
) -> Result<Option<(CopyPage, Option<Messages>)>, tokio_postgres::Error> {
    let max_rows = max_rows.min(MAX_PAGE_ROWS);
    // A task shares a thread with the connection, which would otherwise wake another thread for every 8 KiB.
    let task = tokio::spawn(async move {
        let mut page = Vec::new();
        for _ in 0..max_rows {
            let Some(message) = messages.try_next().await? else { return Ok((CopyPage(page), None)) };
            if page.is_empty() {
                page.reserve((message.len() * max_rows * 2).min(MAX_PAGE_BYTES + MAX_PAGE_BYTES / 8));
            }
            page.extend_from_slice(message.strip_prefix(COPY_HEADER).unwrap_or(&message));
            if page.len() >= MAX_PAGE_BYTES {
                break;
            }
        }
        Ok((CopyPage(page), Some(messages)))
    });
    AbortOnDropHandle::new(task).await.ok().transpose()
}

impl CopyPage {
    pub fn for_each_row(&self, mut visit_row: impl FnMut(RawColumns<'_>) -> Result<()>) -> Result<()> {
        let mut rest = &self.0[..];
        // A count of -1 columns ends the stream.
        while !matches!(rest, [] | [0xff, 0xff]) {
            visit_row(
                take_row(&mut rest)
                    .ok_or_else(|| Error::failed("PostgreSQL sent a malformed row in a binary COPY"))?,
            )?;
        }
        Ok(())
    }
}

fn take_row<'a>(rest: &mut &'a [u8]) -> Option<RawColumns<'a>> {
    let (mut columns, count) =
        (RawColumns::default(), u16::from_be_bytes(rest.split_off(..2)?.try_into().ok()?));
    for column in columns.get_mut(..usize::from(count))? {
        // A length of -1 is null.
        if let Ok(length) = usize::try_from(i32::from_be_bytes(rest.split_off(..4)?.try_into().ok()?)) {
            *column = Some(rest.split_off(..length)?);
        }
    }
    Some(columns)
}
