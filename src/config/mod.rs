//! Types and helpers that the sections of a job file share.

pub mod draft;
pub mod duration;
pub mod secret;
pub mod server;
pub mod suggestion;
pub mod variables;

use crate::error::{Error, Result};

/// Returns a job error for `key` unless `is_valid` is true.
pub fn ensure(is_valid: bool, key: &str, cause: impl Into<String>) -> Result<()> {
    if is_valid { Ok(()) } else { Err(Error::job(key, cause)) }
}

/// Checks that `name` is safe as a path segment. The error is the requirement that it violates.
pub fn validate_name(name: &str, max_length: usize) -> Result<(), String> {
    let has_valid_characters = name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    if has_valid_characters && (1..=max_length).contains(&name.len()) && !name.starts_with('.') {
        return Ok(());
    }
    Err(format!("must be 1 to {max_length} letters, digits, `.`, `_` and `-`, and must not start with `.`"))
}
