//! Reads text files, and formats text for messages.

use std::borrow::Cow;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

/// Decodes UTF-8, or UTF-16 with a byte order mark, to UTF-8 without one.
pub fn decode_to_utf8(bytes: impl Read) -> impl BufRead {
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
    BufReader::with_capacity(256 << 10, text)
}

/// Keeps the first `max_chars` characters, and appends an ellipsis if there were more.
pub fn truncate_chars(text: &str, max_chars: usize) -> Cow<'_, str> {
    text.char_indices().nth(max_chars).map_or(text.into(), |(end, _)| format!("{}…", &text[..end]).into())
}

/// Reads a file of at most 1 MiB.
pub fn read_text_file(path: &Path) -> io::Result<String> {
    const MAX_BYTES: u64 = 1 << 20;
    let text = io::read_to_string(decode_to_utf8(File::open(path)?).take(MAX_BYTES + 1))?;
    if text.len() as u64 > MAX_BYTES {
        return Err(io::Error::other("the file exceeds the limit of 1 MiB"));
    }
    Ok(text)
}

/// The 1-based number of the line that contains the byte at `offset`.
pub fn get_line_number(text: &str, offset: usize) -> usize {
    text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1
}

/// Breaks prose at spaces. A word that is longer than `width` gets a line of its own.
pub fn wrap_lines(prose: &str, width: usize) -> Vec<String> {
    let options =
        textwrap::Options::new(width).break_words(false).word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::wrap(prose, options).into_iter().map(Cow::into_owned).collect()
}

/// Formats the first five names in backticks, followed by the number of the rest.
pub fn format_name_list<S: AsRef<str>>(names: impl IntoIterator<Item = S>) -> String {
    const MAX_SHOWN: usize = 5;
    let names = Vec::from_iter(names.into_iter().map(|name| format!("`{}`", name.as_ref())));
    match names.split_at_checked(MAX_SHOWN) {
        Some((shown, rest @ [_, ..])) => format!("{} and {} more", shown.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

pub fn capitalize(text: &str) -> String {
    let mut chars = text.chars();
    chars.next().into_iter().flat_map(char::to_uppercase).chain(chars).collect()
}

/// Quotes `word` as one argument of a shell command.
pub fn quote_shell_word(word: impl Display) -> String {
    shlex::try_quote(&word.to_string()).unwrap_or_default().into_owned()
}
