//! Formats the numbers and times on a page. Templates pass arguments by value or by reference, hence `Borrow`.

use std::borrow::Borrow;

use indicatif::HumanCount;

use crate::util::time::Timestamp;

pub fn format_number(number: impl Borrow<u64>) -> String {
    HumanCount(*number.borrow()).to_string()
}

pub fn format_minute(time: impl Borrow<Option<Timestamp>>) -> String {
    time.borrow().and_then(|time| time.format("%b %-d, %Y, %H:%M UTC")).unwrap_or_default()
}

/// Returns 0% only if `count` is 0, and 100% only if it is at least `total`.
pub fn format_percent(count: u64, total: u64) -> String {
    match 100.0 * count as f64 / total.max(1) as f64 {
        _ if count == 0 => "0%".to_owned(),
        _ if count >= total => "100%".to_owned(),
        ..0.01 => "< 0.01%".to_owned(),
        percent @ ..1.0 => format!("{percent:.2}%"),
        percent => format!("{:.1}%", percent.min(99.9)),
    }
}
