//! Rewrites a Java regular expression so that it matches the same keys in `key_regex` and in jq.

/// Java's predefined and POSIX classes are ASCII only. The `regex` crate writes those as `[:name:]`.
const POSIX_CLASSES: [&str; 13] = [
    "Lower", "Upper", "ASCII", "Alpha", "Digit", "Alnum", "Punct", "Graph", "Print", "Blank", "Cntrl",
    "XDigit", "Space",
];

/// Returns `None` if `pattern` has a construct that the `regex` crate would accept with a different meaning.
pub fn translate_regex(pattern: &str) -> Option<String> {
    let (mut rest, mut translated, mut class_depth) = (pattern, String::new(), 0_usize);
    while let Some(character) = take_char(&mut rest) {
        match character {
            '\\' => translated += &translate_escape(&mut rest, class_depth > 0)?,
            '(' if class_depth == 0 && has_unicode_flag(rest) => return None,
            _ => {
                class_depth = (class_depth + usize::from(character == '['))
                    .saturating_sub(usize::from(character == ']'));
                translated.push(character);
            }
        }
    }
    Some(translated)
}

fn translate_escape(rest: &mut &str, is_in_class: bool) -> Option<String> {
    let letter = take_char(rest)?;
    let format_class = |name: &str| {
        let class = format!("[:{}{name}:]", if letter.is_ascii_uppercase() { "^" } else { "" });
        if is_in_class { class } else { format!("[{class}]") }
    };
    Some(match letter {
        'd' | 'D' => format_class("digit"),
        'w' | 'W' => format_class("word"),
        's' | 'S' => format_class("space"),
        'b' => r"(?-u:\b)".to_owned(),
        'B' => r"(?-u:\B)".to_owned(),
        'p' | 'P' => {
            let property = rest.strip_prefix('{').and_then(|property| property.split_once('}'));
            match property.filter(|(name, _)| POSIX_CLASSES.contains(name)) {
                Some((name, after)) => {
                    *rest = after;
                    format_class(&name.to_ascii_lowercase())
                }
                None => format!("\\{letter}"),
            }
        }
        'Q' => {
            let (literal, after) = rest.split_once(r"\E").unwrap_or((*rest, ""));
            *rest = after;
            regex::escape(literal)
        }
        '<' | '>' => letter.to_string(),
        // Java matches any vertical whitespace, but the `regex` crate only a vertical tab.
        'v' => return None,
        _ => format!("\\{letter}"),
    })
}

/// In Java, the flag `U` selects Unicode classes. In the `regex` crate, it swaps greedy and lazy matching.
fn has_unicode_flag(group: &str) -> bool {
    let flags = group.strip_prefix('?').unwrap_or_default().chars();
    flags.take_while(|flag| flag.is_ascii_alphabetic() || *flag == '-').any(|flag| flag == 'U')
}

fn take_char(rest: &mut &str) -> Option<char> {
    let mut chars = rest.chars();
    let first = chars.next()?;
    *rest = chars.as_str();
    Some(first)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_are_ascii_only_and_quoted_text_is_literal() {
        for (pattern, matching, other) in [
            (r"\w+", "a_1", "é"),
            (r"[\w-]+:\d", "a-b:1", "a-b:١"),
            (r"\W\S", "é\u{a0}", "a\u{a0}"),
            (r"[^\d]\p{Alpha}", "١a", "١é"),
            (r"a\b.", "aé", "ab"),
            (r"\Qa.\w\E\<\\w", r"a.\w<\w", r"ab\w<\w"),
        ] {
            let regex = regex::Regex::new(&format!("^{}$", translate_regex(pattern).unwrap())).unwrap();
            assert!(regex.is_match(matching) && !regex.is_match(other), "{pattern}");
        }
        assert_eq!(translate_regex(r"(?iU)\w"), None);
    }
}
