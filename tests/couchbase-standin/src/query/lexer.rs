//! Splits a statement into tokens.

use std::iter::Peekable;
use std::str::Chars;

use super::error::QueryError;

#[derive(Clone, Debug, PartialEq)]
pub enum Token {
    /// A keyword, or a name without backticks.
    Word(String),
    /// A name in backticks.
    Quoted(String),
    Text(String),
    Number(u64),
    Parameter(String),
    Symbol(&'static str),
}

const SYMBOLS: [&str; 12] = ["<=", ">=", "<", ">", "(", ")", "[", "]", ",", ".", "*", ";"];

pub fn tokenize(statement: &str) -> Result<Vec<Token>, QueryError> {
    let mut tokens = Vec::new();
    let mut rest = statement.trim_start();
    while !rest.is_empty() {
        let (token, after) = read_token(rest).ok_or_else(|| QueryError::syntax(rest))?;
        tokens.push(token);
        rest = after.trim_start();
    }
    Ok(tokens)
}

fn read_token(input: &str) -> Option<(Token, &str)> {
    if let Some(symbol) = SYMBOLS.into_iter().find(|symbol| input.starts_with(symbol)) {
        return Some((Token::Symbol(symbol), &input[symbol.len()..]));
    }
    match input.chars().next()? {
        '`' => read_quoted(&input[1..], '`')
            .filter(|(name, _)| !name.is_empty())
            .map(|(name, rest)| (Token::Quoted(name), rest)),
        quote @ ('"' | '\'') => read_quoted(&input[1..], quote).map(|(text, rest)| (Token::Text(text), rest)),
        '$' => read_word(&input[1..]).map(|(name, rest)| (Token::Parameter(name.into()), rest)),
        '0'..='9' => {
            read_word(input).and_then(|(digits, rest)| Some((Token::Number(digits.parse().ok()?), rest)))
        }
        _ => read_word(input).map(|(word, rest)| (Token::Word(word.into()), rest)),
    }
}

fn read_word(input: &str) -> Option<(&str, &str)> {
    let end = input.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(input.len());
    (end > 0).then(|| input.split_at(end))
}

/// Reads up to the closing quote. A quote is escaped by doubling it or by a backslash.
fn read_quoted(input: &str, quote: char) -> Option<(String, &str)> {
    let mut text = String::new();
    let mut chars = input.chars().peekable();
    loop {
        match chars.next()? {
            '\\' => text.push(read_escape(&mut chars)?),
            c if c == quote && chars.next_if_eq(&quote).is_none() => break,
            c => text.push(c),
        }
    }
    let rest_len: usize = chars.map(char::len_utf8).sum();
    Some((text, &input[input.len() - rest_len..]))
}

fn read_escape(chars: &mut Peekable<Chars>) -> Option<char> {
    match chars.next()? {
        'b' => Some('\u{8}'),
        'f' => Some('\u{c}'),
        'n' => Some('\n'),
        'r' => Some('\r'),
        't' => Some('\t'),
        'u' => char::from_u32(u32::from_str_radix(&chars.take(4).collect::<String>(), 16).ok()?),
        c @ ('\\' | '/' | '"' | '\'' | '`') => Some(c),
        _ => None,
    }
}
