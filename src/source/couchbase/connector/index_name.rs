//! Converts the text that a rule's `index` group captures to an index name, as the connector does.

/// Converts to lower case, and replaces a leading `_` or `-` with `@`.
pub fn sanitize_index_name(captured: &str) -> String {
    captured.strip_prefix(['_', '-']).map_or(captured.to_owned(), |rest| format!("@{rest}")).to_lowercase()
}

/// Builds a regex that matches every string that is sanitized to `index`. jq folds the case of only ASCII
/// letters, so other letters get a character class.
pub fn build_capture_regex(index: &str) -> String {
    let format_alternatives = |alternatives: Vec<char>| match alternatives[..] {
        [first, ..] if alternatives.len() == 1 || first.is_ascii_alphabetic() => {
            regex::escape(&first.to_string())
        }
        _ => format!("[{}]", regex::escape(&String::from_iter(alternatives))),
    };
    format!("(?i:{})", String::from_iter(list_alternatives(index).map(format_alternatives)))
}

/// For each character of `index`, lists that character and then the others that are sanitized to it.
pub fn list_alternatives(index: &str) -> impl Iterator<Item = Vec<char>> {
    index.char_indices().map(|(offset, character)| {
        let upper = Vec::from_iter(character.to_uppercase());
        match upper[..] {
            ['@'] if offset == 0 => vec!['@', '_', '-'],
            // A sigma has two lower-case forms.
            [upper] if upper != character && (upper == 'Σ' || upper.to_lowercase().eq([character])) => {
                vec![character, upper]
            }
            _ => vec![character],
        }
    })
}
