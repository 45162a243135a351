//! Formats counts and durations for people.

use indicatif::HumanCount;

/// Returns `1 id` or `1,200 ids`.
pub fn format_count(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", HumanCount(count), if count == 1 { "" } else { "s" })
}

pub fn format_document_count(count: u64) -> String {
    format_count(count, "document")
}

/// Uses one unit and about two significant digits, such as `3.1 s` or `79 min`.
pub fn format_duration(seconds: f64) -> String {
    let units = [(86_400.0, "days"), (3_600.0, "h"), (60.0, "min")];
    let (size, unit) = units.into_iter().find(|(size, _)| seconds >= 2.0 * size).unwrap_or((1.0, "s"));
    let number = seconds / size;
    let has_decimal = number < 10.0 && number.fract() != 0.0;
    format!("{number:.*} {unit}", usize::from(has_decimal))
}
