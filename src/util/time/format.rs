//! Reads the times of one field, by its mapping's `format` and the job's `index.time_zone`.

use chrono_tz::Tz;

use super::Timestamp;
use super::pattern::Pattern;
use super::precise::{MILLISECOND, PreciseTime, SECOND};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Zone(pub(super) Tz);

impl Zone {
    pub fn parse(name: &str) -> Option<Self> {
        name.parse().ok().map(Self)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TimeFormat {
    /// Empty if the mapping gives no format.
    pub(super) patterns: Vec<Pattern>,
    pub(super) zone: Option<Tz>,
}

impl TimeFormat {
    pub const DEFAULT: Self = Self { patterns: Vec::new(), zone: None };

    pub fn new(format: Option<&str>, zone: Option<Zone>) -> Self {
        let entries = format.into_iter().flat_map(|format| format.split("||"));
        Self { patterns: entries.flat_map(Pattern::parse_all).collect(), zone: zone.map(|zone| zone.0) }
    }

    /// Also reads ISO 8601 and epoch milliseconds, which the source may hold whatever the mapping says.
    pub fn parse(&self, text: &str) -> Option<PreciseTime> {
        (self.patterns.iter().find_map(|pattern| self.parse_with(pattern, text)))
            .or_else(|| PreciseTime::parse_iso(text, self.zone))
            .or_else(|| PreciseTime::parse_epoch(text, MILLISECOND))
    }

    /// The time as it enters a fingerprint: truncated to the second if the mapping keeps no fraction.
    pub fn read_timestamp(&self, text: &str) -> Option<Timestamp> {
        if *self == Self::DEFAULT {
            return Timestamp::parse(text);
        }
        let has_no_fraction = |pattern: &Pattern| {
            matches!(pattern, Pattern::Text { unit: SECOND, .. } | Pattern::Epoch(SECOND))
        };
        let millis = self.parse(text)?.to_epoch_millis()?;
        let is_truncated = !self.patterns.is_empty() && self.patterns.iter().all(has_no_fraction);
        Some(Timestamp(if is_truncated { millis - millis.rem_euclid(1_000) } else { millis }))
    }

    /// A number may count seconds though the mapping does not say so, as in a field of the type `long`.
    pub fn are_equal(&self, left: &str, right: &str) -> bool {
        let read = |text| [self.parse(text), PreciseTime::parse_epoch(text, SECOND)].into_iter().flatten();
        read(left).any(|left| read(right).any(|right| left.agrees_with(right)))
    }

    /// Whether a date field with this format accepts `text`. `None` if the format is not supported.
    pub fn accepts(&self, text: &str) -> Option<bool> {
        let is_accepted = self.patterns.iter().any(|pattern| match pattern {
            Pattern::Iso => {
                !text.contains([' ', '/'])
                    && text.get(..4).is_some_and(|year| year.parse::<u16>().is_ok())
                    && text.as_bytes().get(4).is_none_or(|byte| *byte == b'-')
            }
            _ => self.parse_with(pattern, text).is_some(),
        });
        let is_understood = !self.patterns.is_empty() && !self.patterns.contains(&Pattern::Unsupported);
        (is_accepted || is_understood).then_some(is_accepted)
    }

    fn parse_with(&self, pattern: &Pattern, text: &str) -> Option<PreciseTime> {
        match pattern {
            Pattern::Epoch(unit) => PreciseTime::parse_epoch(text, *unit),
            Pattern::Text { layout, fraction_digits, unit } => {
                let time = PreciseTime::parse_layout(text, layout, *unit, self.zone)?;
                // chrono accepts fields of any width, and treats the fraction as optional.
                let is_all_digits = text.bytes().all(|byte| byte.is_ascii_digit());
                let has_full_width = !is_all_digits || text.len() == layout.len() + 2;
                (has_full_width && (*fraction_digits == 0 || text.contains('.'))).then_some(time)
            }
            Pattern::Iso | Pattern::Unsupported => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_format(format: &str) -> TimeFormat {
        TimeFormat::new(Some(format), None)
    }

    #[test]
    fn a_time_is_read_by_the_mappings_format() {
        for (format, text) in [
            ("epoch_second||strict_date_optional_time", "1772359200"),
            ("epoch_second||strict_date_optional_time", "2026-03-01T11:00:00+01:00"),
            ("dd/MM/yyyy HH:mm:ss", "01/03/2026 10:00:00"),
            ("yyyyMMddHHmmss||epoch_millis", "20260301100000"),
            ("yyyyMMddHHmmss||epoch_millis", "1772359200000"),
            ("basic_date_time", "20260301T100000.000Z"),
            ("uuuu-MM-dd'T'HH:mm:ss.SSSSSSSSSZZZZZ", "2026-03-01T10:00:00.000000000Z"),
            ("yyyy-MM-dd[ HH:mm]", "2026-03-01 10:00"),
        ] {
            let format = create_format(format);
            assert_eq!(format.read_timestamp(text), Some(Timestamp(1_772_359_200_000)), "{text}");
            assert_eq!(format.accepts(text), Some(true), "{text}");
        }
        assert_eq!(create_format("yyyy-MM-dd HH:mm:ss").accepts("2026-03-01T10:00:00Z"), Some(false));
        assert_eq!(create_format("week_date").accepts("2026-03-01T10:00:00Z"), None);
    }

    #[test]
    fn a_repeated_local_hour_agrees_with_both_of_its_instants() {
        let format = TimeFormat::new(None, Zone::parse("Europe/Paris"));
        for (hour, expected) in [("00", true), ("01", true), ("02", false)] {
            assert_eq!(
                format.are_equal(&format!("2026-10-25T{hour}:30:00Z"), "2026-10-25T02:30:00"),
                expected
            );
        }
    }

    #[test]
    fn times_agree_within_one_unit_of_the_coarser() {
        for (left, right, expected) in [
            ("2026-03-01T10:00:00.123700+00:00", "2026-03-01T10:00:00.124Z", true),
            ("2026-03-01T10:00:00.124+00:00", "2026-03-01T10:00:00.123999600Z", true),
            ("2026-03-01T10:00:00.123+00:00", "2026-03-01T10:00:00.124Z", false),
            ("2026-03-01T10:00:00.7+00:00", "2026-03-01T10:00:01Z", true),
            ("2026-03-01T10:00:00.7+00:00", "2026-03-01T10:00:00.000Z", false),
            ("2026-03-01T10:00:00.7+00:00", "1772359200", true),
            ("2026-03-01T10:00:01+00:00", "1772359200", false),
            ("2026-03-01T10:00:00.7+00:00", "1772359200000", false),
            ("2026-03-01", "2026-03-01T05:00:00Z", false),
        ] {
            assert_eq!(TimeFormat::DEFAULT.are_equal(left, right), expected, "{left} and {right}");
        }
    }

    #[test]
    fn a_time_without_an_offset_is_in_the_named_zone() {
        let format = TimeFormat::new(None, Zone::parse("Europe/Paris"));
        assert!(format.are_equal("2026-07-01T10:00:00Z", "2026-07-01 12:00:00"));
        assert!(format.are_equal("2026-01-01T10:00:00Z", "2026-01-01T11:00:00"));
    }
}
