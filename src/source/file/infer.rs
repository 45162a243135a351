//! Finds the fields of an export that could be `source.id`.

use std::collections::HashSet;
use std::path::Path;

use bytes::Bytes;
use indexmap::IndexMap;

use super::split::{parse_record, read_records};
use crate::document::json::{Node, Parser};
use crate::error::{ErrorKind, Result};
use crate::source::infer::IdCandidate;

/// Without a limit, an export that uses data as field names would have a candidate for each record.
const MAX_CANDIDATES: usize = 64;

/// Returns the fields that hold any of `ids`. Reads the file once, and checks every field of the first two levels,
/// or only `id_field` if it is set.
pub fn find_id_candidates(path: &Path, id_field: Option<&str>, ids: &[&str]) -> Result<Vec<IdCandidate>> {
    let (ids, mut parser) = (HashSet::<&str>::from_iter(ids.iter().copied()), Parser::default());
    let mut candidates = IndexMap::<String, IdCandidate>::new();
    let check_record = |json: &[u8]| {
        let root = parse_record(&mut parser, json)?;
        let mut check_field = |get_name: &dyn Fn() -> Option<String>, value: Node<'_>| {
            let id = value.to_scalar().filter(|id| ids.contains(&**id))?;
            let name = get_name()
                .filter(|name| candidates.len() < MAX_CANDIDATES || candidates.contains_key(name))?;
            let create_candidate =
                || IdCandidate { name: name.clone(), is_unique: true, ..Default::default() };
            let candidate = candidates.entry(name.clone()).or_insert_with(create_candidate);
            candidate.is_unique &=
                candidate.records.insert(id.into_owned(), Bytes::copy_from_slice(json)).is_none();
            Some(())
        };
        if let Some(name) = id_field {
            root.get_path(name).and_then(|value| check_field(&|| Some(name.to_owned()), value));
            return Ok(());
        }
        for (key, value) in root.members() {
            check_field(&|| Some(key.to_scalar()?.into_owned()), value);
            for (inner_key, value) in value.members() {
                check_field(&|| Some(format!("{}.{}", key.to_scalar()?, inner_key.to_scalar()?)), value);
            }
        }
        Ok(())
    };
    read_records(path, check_record)
        .map_err(|error| error.with_kind(ErrorKind::Job).with_key("source.path"))?;
    Ok(candidates.into_values().collect())
}
