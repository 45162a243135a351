//! Reads the ids of `--ids` and `--from`.

use std::fs::File;
use std::io::{self, BufRead, Read};

use super::options::IdInput;
use crate::engine::scan::Scope;
use crate::error::{Error, Result};
use crate::model::partition::Partition;
use crate::reconcile::distinct::deduplicate_ids;
use crate::report::{Status, reader};
use crate::storage::Location;
use crate::util::text::decode_to_utf8;

/// Larger than the index's limit of 512 bytes, so that an id that is too long to index can still be reported.
const MAX_ID_BYTES: usize = 4_096;
pub const STANDARD_INPUT_NAME: &str = "standard input";

/// Returns the distinct ids of `input` that belong to `partition`.
pub async fn read_scope(input: &IdInput, partition: Option<Partition>, job_name: &str) -> Result<Scope> {
    let ids: Box<dyn Iterator<Item = Result<String>>> = match input {
        IdInput::Stdin => Box::new(read_id_list(io::stdin(), STANDARD_INPUT_NAME.to_owned())),
        IdInput::File(path) => {
            let name = path.display().to_string();
            let file = File::open(path).map_err(|error| {
                Error::usage(format!("cannot read ids from {name}: {error}"))
                    .with_advice("Pass a readable file to --ids.")
            })?;
            Box::new(read_id_list(file, name))
        }
        IdInput::Report(location) => Box::new(read_unrepaired_ids(location, job_name).await?),
    };
    let is_in_partition = |id: &Result<String>| {
        id.as_ref().ok().zip(partition).is_none_or(|(id, partition)| partition.contains_id(id))
    };
    deduplicate_ids(ids.filter(is_in_partition)).map(Scope::Listed)
}

/// Whitespace around an id may belong to the id, or may have been added by an editor. A wrong guess would miss
/// the document, so this yields both the untrimmed and the trimmed id.
fn read_id_list(input: impl Read, input_name: String) -> impl Iterator<Item = Result<String>> {
    read_id_lines(decode_to_utf8(input), input_name).flat_map(|id| {
        let trimmed = id.as_ref().ok().filter(|id| id.trim() != *id).map(|id| Ok(id.trim().to_owned()));
        std::iter::once(id).chain(trimmed)
    })
}

/// Yields each non-blank line untrimmed, because an id may start or end with a space. Iteration continues after
/// an invalid line, and ends after an I/O error.
pub fn read_id_lines(input: impl BufRead, input_name: String) -> impl Iterator<Item = Result<String>> {
    let (mut input, mut line_number, mut is_mid_line) = (Some(input), 0, false);
    let lines = std::iter::from_fn(move || {
        let (reader, mut line) = (input.as_mut()?, Vec::new());
        line_number += 1;
        // An overlong line may never end, so its remainder is skipped only after its error has been returned.
        let skipped = if std::mem::take(&mut is_mid_line) { reader.skip_until(b'\n') } else { Ok(0) };
        let byte_count = skipped.and_then(|_| reader.take(MAX_ID_BYTES as u64).read_until(b'\n', &mut line));
        let text = str::from_utf8(&line).map(|line| line.trim_end_matches(['\r', '\n']));
        let error = match (byte_count, text) {
            (Ok(0), _) => return None,
            (Ok(MAX_ID_BYTES), _) => {
                is_mid_line = !line.ends_with(b"\n");
                Error::usage(format!("the line is over {MAX_ID_BYTES} bytes long"))
                    .with_advice("Put one id on each line.")
            }
            (Ok(_), Ok(id)) if id.contains(['\r', '\0']) => {
                Error::usage("the id contains a carriage return or a NUL")
                    .with_advice("Save the file as UTF-8 with LF or CRLF line endings.")
            }
            (Ok(_), Ok(id)) => return Some(Ok(id.to_owned())),
            (Ok(_), Err(_)) => {
                Error::usage("the line is not valid UTF-8").with_advice("Save the file as UTF-8.")
            }
            (Err(error), _) => {
                input = None;
                Error::usage(error.to_string())
                    .with_advice("Check that the input is a readable file or pipe.")
            }
        };
        Some(Err(error.with_context(format!("cannot read ids from {input_name}: line {line_number}"))))
    });
    lines.filter(|id| !id.as_ref().is_ok_and(|id| id.trim().is_empty()))
}

async fn read_unrepaired_ids(
    location: &Location,
    job_name: &str,
) -> Result<impl Iterator<Item = Result<String>>> {
    let store = location.open()?;
    let report = reader::read_report(&store).await?;
    if let Some(report) = report.as_ref().filter(|report| report.name != job_name) {
        let cause = format!("{location} is a report of job `{}`, not of `{job_name}`", report.name);
        return Err(Error::usage(cause).with_advice(format!("Pass a report of `{job_name}` to --from.")));
    }
    let mut ids = reader::read_open_ids(&store, report.as_ref()).await?.peekable();
    if report.is_none_or(|report| report.status == Status::Incomplete) {
        if ids.peek().is_none() {
            return Err(Error::usage(format!("the run in {location} had no verdict and no findings"))
                .with_advice("Run again without --from."));
        }
        tracing::warn!(
            "the run in {location} had no verdict, so there may be more drift than it found. Run again without --from to find all of it."
        );
    }
    Ok(ids)
}
