//! Lists keys from a Couchbase index. Several key ranges are listed concurrently, each one page at a time.

use std::sync::Arc;

use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::connection::Connection;
use super::statement::{Columns, StatementBuilder};
use crate::document::canonical::parse_instant;
use crate::document::json::Parser;
use crate::error::{Error, Result};
use crate::source::key_filter::{KeyFilter, KeyRange, is_lossy};
use crate::util::time::Timestamp;

const PAGES_PER_RANGE: usize = 4;

pub struct KeyLister {
    pub connection: Arc<Connection>,
    pub statements: StatementBuilder,
    pub key_filter: KeyFilter,
    pub stream_count: usize,
    pub page_size: usize,
}

/// One listed key. The other fields are set only for [`Columns::Stamps`].
#[derive(Deserialize)]
pub struct Row {
    pub key: String,
    #[serde(default, deserialize_with = "deserialize_cas")]
    pub cas: Option<u64>,
    /// Seconds since the Unix epoch, or 0 if the document never expires.
    #[serde(default)]
    pub expiry: Option<u32>,
    #[serde(default, deserialize_with = "deserialize_timestamp")]
    pub updated_at: Option<Timestamp>,
}

impl KeyLister {
    /// Lists each selected key once, in any order. A page is yielded only after its query has succeeded.
    pub fn list_pages(&self, columns: Columns, max_size: usize) -> BoxStream<'_, Result<Vec<Row>>> {
        let size = max_size.clamp(2, self.page_size);
        let pages = self.split_ranges().map_ok(move |range| self.paginate_range(range, columns, size));
        pages.try_flatten_unordered(self.stream_count).boxed()
    }

    /// Counts the listed keys, including those of expired documents and of bodies that are not JSON objects.
    pub async fn count_keys(&self) -> Result<u64> {
        if !self.key_filter.has_exact_ranges() {
            let add = |sum, page: Vec<Row>| async move { Ok(sum + page.len() as u64) };
            return self.list_pages(Columns::Keys, self.page_size).try_fold(0, add).await;
        }
        // One query per range, because a single query over a large collection would time out.
        let counts = self
            .split_ranges()
            .map_ok(|range| self.connection.query::<u64>(self.statements.build_count_query(&range)));
        let add = |sum, rows: Vec<u64>| async move { Ok(sum + rows.iter().sum::<u64>()) };
        counts.try_buffer_unordered(self.stream_count).try_fold(0, add).await
    }

    /// Lists one range at a time, in pages of about `size` keys, for a caller that needs only the first keys.
    pub fn list_pages_in_order(&self, size: usize) -> BoxStream<'_, Result<Vec<Row>>> {
        let size =
            if self.key_filter.has_exact_ranges() { size.clamp(2, self.page_size) } else { self.page_size };
        stream::iter(self.key_filter.get_ranges())
            .flat_map(move |range| self.paginate_range(range, Columns::Keys, size))
            .boxed()
    }

    /// Returns the CAS of `key` in the covering index.
    pub async fn get_indexed_cas(&self, key: &str) -> Result<Option<u64>> {
        Ok(self.get_row(key, Columns::Stamps).await?.and_then(|row| row.cas))
    }

    /// Whether `key` is the lossy decoding of a listed key. Decoders differ in how many U+FFFD they write for
    /// consecutive invalid bytes.
    pub async fn has_lossy_key(&self, key: &str) -> Result<bool> {
        let collapse_replacements = |key: &str| {
            let mut chars = Vec::from_iter(key.chars());
            chars.dedup_by(|next, previous| next == previous && *next == char::REPLACEMENT_CHARACTER);
            chars
        };
        let expected = collapse_replacements(key);
        for range in self.key_filter.get_ranges_of_lossy_key(key) {
            let mut pages = self.paginate_range(range, Columns::Keys, self.page_size);
            while let Some(rows) = pages.try_next().await? {
                if rows.iter().any(|row| is_lossy(&row.key) && collapse_replacements(&row.key) == expected) {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    async fn get_row(&self, key: &str, columns: Columns) -> Result<Option<Row>> {
        let range = self.key_filter.get_range_from(key);
        let mut rows: Vec<Row> =
            self.connection.query(self.statements.build_page_query(&range, columns, 1)).await?;
        Ok(rows.pop().filter(|row| row.key == key))
    }

    fn split_ranges(&self) -> BoxStream<'_, Result<KeyRange>> {
        stream::iter(self.key_filter.get_ranges()).flat_map(|range| self.split_range(range)).boxed()
    }

    /// Splits `range` into subranges with equal key counts.
    ///
    /// Real keys share a few long prefixes, so alphabetical boundaries would put nearly all keys in one subrange.
    /// The boundaries are therefore read from the index, which skips keys without sending them.
    fn split_range(&self, range: KeyRange) -> BoxStream<'_, Result<KeyRange>> {
        let split_next = move |remaining: Option<KeyRange>| async move {
            let Some(remaining) = remaining else { return Ok(None) };
            let statement =
                self.statements.build_split_point_query(&remaining, PAGES_PER_RANGE * (self.page_size - 1));
            let is_inside =
                |key: &String| remaining.start < *key && remaining.end.as_ref().is_none_or(|end| key < end);
            Ok(Some(match self.connection.query(statement).await?.pop().filter(is_inside) {
                Some(boundary) => (
                    KeyRange { start: remaining.start, end: Some(boundary.clone()) },
                    Some(KeyRange { start: boundary, end: remaining.end }),
                ),
                None => (remaining, None),
            }))
        };
        stream::try_unfold(Some(range), split_next).boxed()
    }

    /// Each page starts at the last key of the previous page. The range ends only at a page with no new key,
    /// because a plan that fetches documents may return a short page at any point.
    fn paginate_range(
        &self,
        range: KeyRange,
        columns: Columns,
        size: usize,
    ) -> BoxStream<'_, Result<Vec<Row>>> {
        let next = move |(mut range, is_first): (KeyRange, bool)| async move {
            let mut rows: Vec<Row> =
                self.connection.query(self.statements.build_page_query(&range, columns, size)).await?;
            let is_full = rows.len() >= size;
            rows.retain(|row| is_first || row.key != range.start);
            self.truncate_to_valid_key(&mut rows, is_full).await?;
            let Some(last) = rows.last() else { return Ok(None) };
            if last.key < range.start {
                return Err(build_pagination_error());
            }
            range.start.clone_from(&last.key);
            rows.retain(|row| self.key_filter.contains(&row.key));
            Ok(Some((rows, (range, false))))
        };
        stream::try_unfold((range, true), next).boxed()
    }

    /// The response has U+FFFD in place of invalid UTF-8 bytes, and a page that starts at such a key may skip keys.
    async fn truncate_to_valid_key(&self, rows: &mut Vec<Row>, is_full: bool) -> Result<()> {
        if let Some(last_valid_index) = rows.iter().rposition(|row| !is_lossy(&row.key)) {
            rows.truncate(last_valid_index + 1);
        } else if is_full {
            let last = rows.last().ok_or_else(build_pagination_error)?;
            self.get_row(&last.key, Columns::Keys).await?.ok_or_else(build_pagination_error)?;
        }
        Ok(())
    }
}

fn build_pagination_error() -> Error {
    Error::failed("cannot paginate the keys that Couchbase listed, probably because they are not UTF-8")
        .with_advice("Exclude those keys with source.key_prefix.")
}

/// SQL++ integers are signed, so a CAS of 2^63 or more is returned as a negative number.
fn deserialize_cas<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    let text = <&str>::deserialize(deserializer)?;
    text.parse().or_else(|_| text.parse().map(i64::cast_unsigned)).map(Some).map_err(D::Error::custom)
}

fn deserialize_timestamp<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Timestamp>, D::Error> {
    let value = <&RawValue>::deserialize(deserializer)?;
    Ok(Parser::default().parse(value.get().as_bytes()).ok().and_then(parse_instant))
}
