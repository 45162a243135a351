//! Translates one entry of a date field's `format` from the index's notation.

use super::precise::{DAY, HOUR, MILLISECOND, MINUTE, SECOND};

/// The fraction of a second in a layout, including its decimal point.
pub const FRACTION: &str = "%.f";

#[derive(Clone, Debug, PartialEq)]
pub enum Pattern {
    /// ISO 8601 with `T`, in which everything after the year is optional.
    Iso,
    /// A number of units, each of this many nanoseconds.
    Epoch(i128),
    Text {
        /// For `strftime`.
        layout: String,
        fraction_digits: u32,
        /// The nanoseconds in its smallest field.
        unit: i128,
    },
    Unsupported,
}

impl Pattern {
    /// A pattern with optional sections yields two patterns: one with all of them and one with none.
    pub fn parse_all(entry: &str) -> Vec<Self> {
        let java = match entry.strip_prefix("strict_").unwrap_or(entry) {
            "epoch_millis" => return vec![Self::Epoch(MILLISECOND)],
            "epoch_second" => return vec![Self::Epoch(SECOND)],
            "date_optional_time" | "date_optional_time_nanos" | "dateOptionalTime" | "iso8601" => {
                return vec![Self::Iso];
            }
            "date_time" => "yyyy-MM-dd'T'HH:mm:ss.SSSXXX",
            "date_time_no_millis" => "yyyy-MM-dd'T'HH:mm:ssXXX",
            "date" | "year_month_day" => "yyyy-MM-dd",
            "date_hour" => "yyyy-MM-dd'T'HH",
            "date_hour_minute" => "yyyy-MM-dd'T'HH:mm",
            "date_hour_minute_second" => "yyyy-MM-dd'T'HH:mm:ss",
            "date_hour_minute_second_millis" | "date_hour_minute_second_fraction" => {
                "yyyy-MM-dd'T'HH:mm:ss.SSS"
            }
            "basic_date" => "yyyyMMdd",
            "basic_date_time" => "yyyyMMdd'T'HHmmss.SSSXX",
            "basic_date_time_no_millis" => "yyyyMMdd'T'HHmmssXX",
            custom => custom,
        };
        let mut variants = vec![java.replace(['[', ']'], "")];
        if let (Some(start), Some(end)) = (java.find('['), java.rfind(']')) {
            variants.push(format!("{}{}", &java[..start], &java[end + 1..]));
        }
        variants.iter().map(|java| Self::translate(java).unwrap_or(Self::Unsupported)).collect()
    }

    fn translate(java: &str) -> Option<Self> {
        let (mut layout, mut fraction_digits, mut unit) = (String::new(), 0, None::<i128>);
        let (characters, mut is_quoted) = (Vec::from_iter(java.chars()), false);
        for run in characters.chunk_by(|a, b| a == b && a.is_ascii_alphabetic()) {
            let (field, field_unit) = match (run[0], run.len()) {
                ('\'', _) => {
                    is_quoted = !is_quoted;
                    continue;
                }
                (letter, _) if is_quoted || !letter.is_ascii_alphabetic() => {
                    layout += &String::from_iter(run).replace('%', "%%");
                    continue;
                }
                ('y' | 'u', 4) => ("%Y", None),
                ('M', 1) => ("%-m", None),
                ('M', 2) => ("%m", None),
                ('M', 3) => ("%b", None),
                ('M', 4) => ("%B", None),
                ('E', 1..=3) => ("%a", None),
                ('d', 1) => ("%-d", Some(DAY)),
                ('d', 2) => ("%d", Some(DAY)),
                ('H', 1) => ("%-H", Some(HOUR)),
                ('H', 2) => ("%H", Some(HOUR)),
                ('h', 2) => ("%I", Some(HOUR)),
                ('a', 1) => ("%p", None),
                ('m', 2) => ("%M", Some(MINUTE)),
                ('s', 2) => ("%S", Some(SECOND)),
                ('S', digits @ 1..=9) => {
                    layout.pop().filter(|point| *point == '.')?;
                    fraction_digits = digits as u32;
                    (FRACTION, Some(10_i128.pow(9 - fraction_digits)))
                }
                ('X' | 'x', 3) | ('Z', 5) => ("%:z", None),
                ('X' | 'x', 1 | 2) | ('Z', 1..=3) => ("%z", None),
                _ => return None,
            };
            layout += field;
            unit = unit.into_iter().chain(field_unit).min();
        }
        Some(Self::Text { layout, fraction_digits, unit: unit? })
    }
}
