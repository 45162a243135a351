//! Loads documents from NDJSON.

use std::io::{self, BufRead};

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::Collection;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Line<'a> {
    key: String,
    cas: Option<u64>,
    #[serde(borrow)]
    value: Option<&'a RawValue>,
    #[serde(default)]
    deleted: bool,
}

impl Collection {
    /// Applies lines of `{"key": ..., "cas": ..., "value": ...}` and returns how many.
    ///
    /// `value` is stored byte for byte, `cas` is optional, and `{"key": ..., "deleted": true}`
    /// deletes. An error names its line; the lines before it stay applied.
    pub fn load(&self, ndjson: impl BufRead) -> io::Result<u64> {
        let mut applied = 0;
        for (number, line) in (1..).zip(ndjson.lines()) {
            let line = line?;
            if line.trim().is_empty() {
                continue;
            }
            self.apply_line(&line).map_err(|cause| {
                io::Error::new(io::ErrorKind::InvalidData, format!("line {number}: {cause}"))
            })?;
            applied += 1;
        }
        Ok(applied)
    }

    fn apply_line(&self, line: &str) -> Result<(), String> {
        let line: Line = serde_json::from_str(line).map_err(|error| error.to_string())?;
        match (line.value, line.cas, line.deleted) {
            (Some(value), Some(cas), false) => self.put_with_cas(&line.key, value.get(), cas),
            (Some(value), None, false) => _ = self.put(&line.key, value.get()),
            (None, None, true) => _ = self.delete(&line.key),
            _ => return Err(r#"expected either "value" or "deleted": true"#.into()),
        }
        Ok(())
    }
}
