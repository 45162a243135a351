//! Runs a `SELECT` against one snapshot of a collection.

use std::ops::{Bound, RangeBounds};

use serde_json::{Map, Value};

use super::error::QueryError;
use super::field;
use super::plan::Plan;
use super::response::Rows;
use super::statement::{Column, Comparison, Operand, Order, Projection, Select};
use crate::store::{Document, Key, Store};

/// A statement's clauses, with its parameters filled in.
pub struct Scan<'a> {
    select: &'a Select,
    plan: &'a Plan,
    bounds: Vec<(Comparison, &'a [u8])>,
    offset: usize,
    limit: usize,
}

/// What a scan found. It shares the bodies, so rows are written with the store unlocked.
pub enum ScanResult {
    Count(usize),
    Entries(Vec<(Key, Document)>),
}

impl<'a> Scan<'a> {
    /// `request` holds each named parameter under its name, `$` included.
    pub fn bind(
        select: &'a Select,
        plan: &'a Plan,
        request: &'a Map<String, Value>,
    ) -> Result<Self, QueryError> {
        let value = |operand: &'a Operand| operand.resolve(request);
        let number = |operand: &'a Option<Operand>, default| match operand {
            None => Ok(default),
            Some(operand) => value(operand)
                .and_then(Value::as_u64)
                .map(|n| n as usize)
                .ok_or_else(|| QueryError::bad_operand(operand)),
        };
        let mut bounds = Vec::new();
        for (comparison, operand) in &select.conditions {
            let key =
                value(operand).and_then(Value::as_str).ok_or_else(|| QueryError::bad_operand(operand))?;
            bounds.push((*comparison, key.as_bytes()));
        }
        let (offset, limit) = (number(&select.offset, 0)?, number(&select.limit, usize::MAX)?);
        Ok(Self { select, plan, bounds, offset, limit })
    }

    /// Returns the result, and the number of bodies fetched.
    ///
    /// The limit applies before the fetch, so a listed document that no longer exists shortens the page.
    pub fn run(&self, store: &mut Store) -> (ScanResult, u64) {
        let mut found = if self.plan.uses_index() {
            match self.get_key_range() {
                Some(range) => self.collect_page(store.get_index().range::<[u8], _>(range)),
                None => self.collect_page(std::iter::empty()),
            }
        } else {
            let range = self.get_key_range();
            let in_range =
                |key: &Key| range.is_some_and(|range| RangeBounds::<[u8]>::contains(&range, &**key));
            let mut entries: Vec<_> = store.live_documents().filter(|(key, _)| in_range(key)).collect();
            if self.select.order.is_some() {
                entries.sort_unstable_by_key(|(key, _)| *key);
            }
            self.collect_page(entries.into_iter())
        };

        let mut fetches = 0;
        if let (ScanResult::Entries(entries), true) = (&mut found, self.plan.needs_fetch) {
            entries.retain_mut(|(key, document)| {
                let Some(slot) = store.get_live_slot(key) else { return false };
                slot.body_fetches += 1;
                fetches += 1;
                *document = Document { cas: slot.visible_cas(), ..slot.document.clone() };
                // Couchbase documents `META().expiration` as correct only from a covering index.
                document.content.expiry = 0;
                true
            });
        }
        (found, fetches)
    }

    pub fn write_rows(&self, found: &ScanResult, max_rows: usize, rows: &mut Rows) {
        match found {
            ScanResult::Count(_) if max_rows == 0 => {}
            ScanResult::Count(count) => write_json(rows.start_row(), count),
            ScanResult::Entries(entries) => {
                for (key, document) in entries.iter().take(max_rows) {
                    write_row(rows.start_row(), &self.select.projection, key, document);
                }
            }
        }
    }

    /// The intersection of the bounds, or `None` if it is empty.
    fn get_key_range(&self) -> Option<KeyRange<'a>> {
        use Comparison::{Greater, GreaterOrEqual, Less, LessOrEqual};
        let side =
            |of: [Comparison; 2]| self.bounds.iter().filter(move |(comparison, _)| of.contains(comparison));
        let low =
            side([Greater, GreaterOrEqual]).max_by_key(|(comparison, key)| (*key, *comparison == Greater));
        let high =
            side([Less, LessOrEqual]).min_by_key(|(comparison, key)| (*key, *comparison == LessOrEqual));
        if let (Some(low), Some(high)) = (low, high)
            && (low.1 > high.1 || low.1 == high.1 && (low.0, high.0) != (GreaterOrEqual, LessOrEqual))
        {
            return None;
        }
        let bound = |end: Option<&(Comparison, &'a [u8])>| match end {
            None => Bound::Unbounded,
            Some((Greater | Less, key)) => Bound::Excluded(*key),
            Some((GreaterOrEqual | LessOrEqual, key)) => Bound::Included(*key),
        };
        Some((bound(low), bound(high)))
    }

    fn collect_page<'e>(
        &self,
        entries: impl DoubleEndedIterator<Item = (&'e Key, &'e Document)>,
    ) -> ScanResult {
        if matches!(self.select.projection, Projection::Count) {
            return ScanResult::Count(entries.count());
        }
        let own = |(key, document): (&Key, &Document)| (key.clone(), document.clone());
        ScanResult::Entries(match self.select.order {
            Some(Order::Descending) => entries.rev().skip(self.offset).take(self.limit).map(own).collect(),
            _ => entries.skip(self.offset).take(self.limit).map(own).collect(),
        })
    }
}

type KeyRange<'a> = (Bound<&'a [u8]>, Bound<&'a [u8]>);

fn write_row(output: &mut Vec<u8>, projection: &Projection, key: &[u8], document: &Document) {
    if let Projection::Value(column) = projection {
        return write_column(output, column, key, document);
    }
    for (position, column) in projection.columns().iter().enumerate() {
        output.push(if position == 0 { b'[' } else { b',' });
        write_column(output, column, key, document);
    }
    output.push(b']');
}

fn write_column(output: &mut Vec<u8>, column: &Column, key: &[u8], document: &Document) {
    let content = &document.content;
    match column {
        Column::Id => write_json(output, &String::from_utf8_lossy(key)),
        // SQL++ has signed integers only.
        Column::Cas => write_json(output, &document.cas.cast_signed()),
        Column::CasText => {
            output.push(b'"');
            write_json(output, &document.cas.cast_signed());
            output.push(b'"');
        }
        Column::Expiration => write_json(output, &content.expiry),
        Column::Field(path) => {
            // Inside an array, a missing value is written as null.
            let value = content.is_json.then(|| field::find_field(&content.body, path)).flatten();
            output.extend_from_slice(value.unwrap_or(b"null"));
        }
    }
}

fn write_json(output: &mut Vec<u8>, value: &impl serde::Serialize) {
    serde_json::to_writer(output, value).expect("a string or a number always serialises into memory");
}
