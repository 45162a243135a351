//! Splits an export into records: the lines of NDJSON, or the elements of one array.

use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use serde::Deserializer;
use serde::de::{Error as _, IgnoredAny, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::backslashes::{build_doubled_error, decode_copy_text, is_copy_text};
use crate::document::json::{Node, Parser};
use crate::error::{Error, Result};
use crate::util::text::decode_to_utf8;

/// Eight times the maximum document size, so that an oversized document can still be reported by its id.
const MAX_LINE_BYTES: u64 = 256 << 20;
/// The number of leading bytes that are examined to detect the format.
const FORMAT_DETECTION_BYTES: u64 = 1 << 20;

/// Calls `handle_record` with each record of the file. An error includes the path and the position in the file.
pub fn read_records(path: &Path, handle_record: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let file = File::open(path).map_err(convert_io_error);
    file.and_then(|file| split_records(decode_to_utf8(file), handle_record))
        .map_err(|error| add_path_context(path, error))
}

pub fn add_path_context(path: &Path, error: Error) -> Error {
    error.with_context(format_args!("cannot read {}", path.display()))
}

pub fn parse_record<'a>(parser: &'a mut Parser, json: &'a [u8]) -> Result<Node<'a>> {
    parser.parse(json).map_err(|error| {
        if is_copy_text(json) {
            build_doubled_error().with_context(error)
        } else {
            create_format_error(error)
        }
    })
}

fn split_records(mut text: impl BufRead, handle_record: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let mut start = Vec::new();
    text.by_ref().take(FORMAT_DETECTION_BYTES).read_to_end(&mut start).map_err(convert_io_error)?;
    let text = start.as_slice().chain(text);
    if !start.trim_ascii_start().starts_with(b"[") {
        return split_lines(text, handle_record);
    }
    let mut json = serde_json::Deserializer::from_reader(BufReader::new(text));
    let mut visitor = ElementVisitor { handle_record, error: None };
    json.deserialize_seq(&mut visitor).and_then(|()| json.end()).map_err(|json_error| match visitor.error {
        Some(error) => {
            let (line, column) = (json_error.line(), json_error.column());
            error.with_context(format_args!("the array element that ends at line {line} column {column}"))
        }
        None if starts_with_copy_text(&start) => build_doubled_error().with_context(json_error),
        None => create_format_error(json_error),
    })
}

fn create_format_error(cause: impl fmt::Display) -> Error {
    Error::failed(cause.to_string())
        .with_advice("An export must contain one JSON object per line, or one array of JSON objects.")
}

fn convert_io_error(error: io::Error) -> Error {
    Error::failed(error.to_string()).with_advice("Check source.path and the file's permissions.")
}

/// Whether the start of an array has a syntax error that disappears when the escapes of `COPY` are decoded.
fn starts_with_copy_text(start: &[u8]) -> bool {
    let has_syntax_error =
        |json: &[u8]| serde_json::from_slice::<IgnoredAny>(json).is_err_and(|error| error.is_syntax());
    let complete_escapes =
        &start[..start.iter().rposition(|byte| *byte != b'\\').map_or(0, |index| index + 1)];
    has_syntax_error(start) && decode_copy_text(complete_escapes).is_some_and(|json| !has_syntax_error(&json))
}

fn split_lines(mut text: impl BufRead, mut handle_record: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let mut line = Vec::new();
    for line_number in 1_u64.. {
        line.clear();
        let result = match text.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line) {
            Ok(0) => break,
            Ok(length) if length as u64 == MAX_LINE_BYTES => Err(create_format_error(format!(
                "the line exceeds the limit of {} MiB",
                MAX_LINE_BYTES >> 20
            ))),
            Ok(_) if line.trim_ascii().is_empty() => Ok(()),
            Ok(_) => handle_record(line.trim_ascii()),
            Err(error) => Err(convert_io_error(error)),
        };
        result.map_err(|error| error.with_context(format_args!("line {line_number}")))?;
    }
    Ok(())
}

struct ElementVisitor<F> {
    handle_record: F,
    /// The error from `handle_record`, which a serde error cannot carry.
    error: Option<Error>,
}

impl<'de, F: FnMut(&[u8]) -> Result<()>> Visitor<'de> for &mut ElementVisitor<F> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an array of documents")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<(), A::Error> {
        while let Some(element) = elements.next_element::<Box<RawValue>>()? {
            if let Err(error) = (self.handle_record)(element.get().as_bytes()) {
                return Err(A::Error::custom(self.error.insert(error)));
            }
        }
        Ok(())
    }
}
