//! How an indexer formats the times of one field, inferred from its copies.

use std::fmt::Write;

use chrono::DateTime;
use chrono_tz::Tz;

use super::MAX_EPOCH_SECONDS;
use super::format::TimeFormat;
use super::pattern::{FRACTION, Pattern};
use super::precise::{MILLISECOND, PreciseTime, SECOND};

/// The lengths of a fraction among which a writer takes the shortest exact one: fixed lengths, and those
/// of Python, Java and Go.
const FRACTION_LENGTHS: [&[u32]; 7] =
    [&[3], &[6], &[0], &[9], &[0, 6], &[0, 3, 6, 9], &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9]];

#[derive(Clone, Debug, PartialEq)]
pub struct TimeStyle {
    notation: Notation,
    /// Otherwise it truncates.
    is_rounded: bool,
}

#[derive(Clone, Debug, PartialEq)]
enum Notation {
    Epoch { unit: i128, is_quoted: bool },
    Text { layout: String, fraction_lengths: Vec<u32>, zone: Tz },
}

/// One time on both sides, each as JSON text.
#[derive(Clone)]
pub struct TimeExample {
    pub source: String,
    pub copy: String,
}

impl TimeStyle {
    /// `None` if the copies use the source's own format, or no style matches them.
    pub fn learn(examples: &[TimeExample], format: &TimeFormat) -> Option<Self> {
        let agreeing = Vec::from_iter(
            examples
                .iter()
                .filter(|example| format.are_equal(unquote(&example.source), unquote(&example.copy))),
        );
        let verbatim_count = agreeing.iter().filter(|example| example.source == example.copy).count();
        if verbatim_count > 0 && verbatim_count == agreeing.len() {
            return None;
        }
        let mut candidates = Vec::new();
        for notation in examples.iter().take(8).flat_map(|example| list_notations(&example.copy, format)) {
            if !candidates.contains(&notation) {
                candidates.push(notation);
            }
        }
        let styles = candidates.into_iter().flat_map(|notation| {
            [false, true].map(|rounds| Self { notation: notation.clone(), is_rounded: rounds })
        });
        // A stale copy still shows the notation, though not the rounding.
        let score = |style: &Self| {
            let produces =
                |input: &str, copy: &str| style.convert(input, format).is_some_and(|text| text == copy);
            (
                agreeing.iter().filter(|example| produces(&example.source, &example.copy)).count(),
                examples.iter().filter(|example| produces(&example.copy, &example.copy)).count(),
            )
        };
        let ((exact_count, fitting_count), best) =
            styles.map(|style| (score(&style), style)).min_by_key(|(score, _)| std::cmp::Reverse(*score))?;
        (fitting_count > 0 && (verbatim_count == 0 || exact_count > verbatim_count)).then_some(best)
    }

    /// The style of the mapping's first format, if the mapping would reject `json` as it is.
    pub fn find_required(json: &str, format: &TimeFormat) -> Option<Self> {
        if format.accepts(unquote(json)) != Some(false) {
            return None;
        }
        let notation = format.patterns.iter().find_map(|pattern| to_notation(pattern, format))?;
        Some(Self { notation, is_rounded: false })
    }

    /// Reformats a time. The input and the result are JSON text.
    pub fn convert(&self, json: &str, format: &TimeFormat) -> Option<String> {
        let text = unquote(json);
        let counts_seconds =
            text.parse::<i64>().is_ok_and(|number| (100_000_000..MAX_EPOCH_SECONDS).contains(&number));
        let time = if counts_seconds { PreciseTime::parse_epoch(text, SECOND) } else { format.parse(text) }?;
        let count_units =
            |unit: i128| (time.nanoseconds + if self.is_rounded { unit / 2 } else { 0 }).div_euclid(unit);
        match &self.notation {
            Notation::Epoch { unit, is_quoted: false } => Some(count_units(*unit).to_string()),
            Notation::Epoch { unit, is_quoted: true } => Some(format!("\"{}\"", count_units(*unit))),
            Notation::Text { layout, fraction_lengths, zone } => {
                let unit = 10_i128.pow(9 - fraction_lengths.last()?);
                let nanoseconds = count_units(unit) * unit;
                let (seconds, part) = (nanoseconds.div_euclid(SECOND), nanoseconds.rem_euclid(SECOND));
                let length = *fraction_lengths.iter().find(|length| part % 10_i128.pow(9 - **length) == 0)?;
                let digits = format!(".{part:09}");
                let layout =
                    layout.replace(FRACTION, if length == 0 { "" } else { &digits[..=length as usize] });
                let time = DateTime::from_timestamp(seconds.try_into().ok()?, 0)?.with_timezone(zone);
                let mut formatted = String::new();
                write!(formatted, "{}", time.format(&layout)).ok()?;
                Some(serde_json::Value::from(formatted).to_string())
            }
        }
    }
}

fn unquote(json: &str) -> &str {
    json.trim_matches('"')
}

fn to_notation(pattern: &Pattern, format: &TimeFormat) -> Option<Notation> {
    let zone = format.zone.unwrap_or(Tz::UTC);
    Some(match pattern {
        Pattern::Epoch(unit) => Notation::Epoch { unit: *unit, is_quoted: false },
        Pattern::Text { layout, fraction_digits, .. } => {
            Notation::Text { layout: layout.clone(), fraction_lengths: vec![*fraction_digits], zone }
        }
        Pattern::Iso => Notation::Text {
            layout: format!("%Y-%m-%dT%H:%M:%S{FRACTION}Z"),
            fraction_lengths: vec![3],
            zone: Tz::UTC,
        },
        Pattern::Unsupported => return None,
    })
}

/// The notations that may have given this copy.
fn list_notations(json: &str, format: &TimeFormat) -> Vec<Notation> {
    let (text, local_zone) = (unquote(json), format.zone.unwrap_or(Tz::UTC));
    let mut notations =
        Vec::from_iter(format.patterns.iter().filter_map(|pattern| to_notation(pattern, format)));
    notations.extend([MILLISECOND, SECOND].map(|unit| Notation::Epoch { unit, is_quoted: text != json }));
    if text.ends_with('Z') {
        for notation in &mut notations {
            if let Notation::Text { layout, zone, .. } = notation {
                (*layout, *zone) = (layout.replace("%:z", "Z").replace("%z", "Z"), Tz::UTC);
            }
        }
    }
    let Some((separator, after_seconds)) = text.get(10..11).zip(text.get(19..)) else {
        notations.push(Notation::Text {
            layout: "%Y-%m-%d".to_owned(),
            fraction_lengths: vec![0],
            zone: local_zone,
        });
        return notations;
    };
    let offset =
        after_seconds.trim_start_matches(|character: char| character == '.' || character.is_ascii_digit());
    let (offset_layout, zones) = match offset.len() {
        0 => ("", vec![local_zone]),
        1 => ("Z", vec![Tz::UTC]),
        3 => ("%:::z", vec![Tz::UTC, local_zone]),
        5 => ("%z", vec![Tz::UTC, local_zone]),
        _ => ("%:z", vec![Tz::UTC, local_zone]),
    };
    let layout =
        format!("%Y-%m-%d{}%H:%M:%S{FRACTION}{offset_layout}", if separator == " " { ' ' } else { 'T' });
    for (zone, lengths) in zones.into_iter().flat_map(|zone| FRACTION_LENGTHS.map(|lengths| (zone, lengths)))
    {
        notations.push(Notation::Text { layout: layout.clone(), fraction_lengths: lengths.to_vec(), zone });
    }
    notations
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::time::format::Zone;

    const SOURCES: [&str; 2] = [r#""2026-03-01T10:00:00.1237+00:00""#, r#""2026-07-01T10:00:00.9+00:00""#];

    #[test]
    fn a_time_is_formatted_like_the_copies() {
        let paris = TimeFormat::new(None, Zone::parse("Europe/Paris"));
        let custom = TimeFormat::new(Some("dd/MM/yyyy HH:mm:ss"), None);
        for (format, copies) in [
            (&TimeFormat::DEFAULT, ["1772359200123", "1782900000900"]),
            (&TimeFormat::DEFAULT, ["1772359200", "1782900001"]),
            (&TimeFormat::DEFAULT, [r#""2026-03-01T10:00:00.124Z""#, r#""2026-07-01T10:00:00.900Z""#]),
            (
                &TimeFormat::DEFAULT,
                [r#""2026-03-01T10:00:00.123700000Z""#, r#""2026-07-01T10:00:00.900000000Z""#],
            ),
            (&paris, [r#""2026-03-01 11:00:00""#, r#""2026-07-01 12:00:00""#]),
            (&custom, [r#""01/03/2026 10:00:00""#, r#""01/07/2026 10:00:00""#]),
        ] {
            let pairs = SOURCES.iter().zip(copies);
            let examples =
                pairs.map(|(source, copy)| TimeExample { source: (*source).into(), copy: copy.into() });
            let style = TimeStyle::learn(&Vec::from_iter(examples), format).unwrap();
            assert_eq!(SOURCES.map(|source| style.convert(source, format).unwrap()), copies);
        }
    }

    #[test]
    fn the_sources_format_is_kept_if_the_copies_use_it() {
        let examples = SOURCES.map(|source| TimeExample { source: source.into(), copy: source.into() });
        assert_eq!(TimeStyle::learn(&examples, &TimeFormat::DEFAULT), None);
    }
}
