//! Instants, in UTC and truncated to the millisecond. The only module that uses `chrono`.

pub mod format;
pub mod pattern;
pub mod precise;
pub mod style;

use std::fmt::{self, Write};
use std::time::Duration;

use chrono::format::{Item, StrftimeItems};
use chrono::{DateTime, NaiveDateTime, SecondsFormat, Utc};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use precise::PreciseTime;

/// As milliseconds, smaller numbers are before March 1973. As seconds, larger ones are after the year 5000.
const MAX_EPOCH_SECONDS: i64 = 100_000_000_000;

/// Milliseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(pub i64);

impl Timestamp {
    /// Reads ISO 8601 with `T` or a space, a bare date, or epoch milliseconds. A time without a
    /// zone is UTC, as it is to the index.
    pub fn parse(text: &str) -> Option<Self> {
        if let Ok(time) = DateTime::parse_from_rfc3339(text) {
            return Some(Self(time.timestamp_millis()));
        }
        if let Ok(millis) = text.parse() {
            return Some(Self(millis));
        }
        PreciseTime::parse_iso(text, None)?.to_epoch_millis().map(Self)
    }

    /// Treats a value that would be before 1973 as seconds, since no document was last updated then.
    pub fn normalize_update_time(self) -> Self {
        if (MAX_EPOCH_SECONDS / 1_000..MAX_EPOCH_SECONDS).contains(&self.0) {
            Self(self.0 * 1_000)
        } else {
            self
        }
    }

    /// Reads what [`Self::format`] writes with the same pattern.
    pub fn parse_as(text: &str, pattern: &str) -> Option<Self> {
        Some(Self(NaiveDateTime::parse_from_str(text, pattern).ok()?.and_utc().timestamp_millis()))
    }

    /// Zero if `earlier` is later.
    pub fn duration_since(self, earlier: Self) -> Duration {
        Duration::from_millis(u64::try_from(self.0.saturating_sub(earlier.0)).unwrap_or(0))
    }

    /// Formats with a `strftime` pattern.
    pub fn format(self, pattern: &str) -> Option<String> {
        let mut text = String::new();
        write!(text, "{}", DateTime::from_timestamp_millis(self.0)?.format(pattern)).ok()?;
        Some(text)
    }

    pub fn is_pattern(pattern: &str) -> bool {
        StrftimeItems::new(pattern).all(|item| item != Item::Error)
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match DateTime::from_timestamp_millis(self.0) {
            Some(time) if (0..253_402_300_800_000).contains(&self.0) => {
                f.write_str(&time.to_rfc3339_opts(SecondsFormat::Millis, true))
            }
            // RFC 3339 ends at the year 9999, and what is written must parse again.
            _ => self.0.fmt(f),
        }
    }
}

/// Text in reports, and a number in temporary files.
impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.collect_str(self)
        } else {
            self.0.serialize(serializer)
        }
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if !deserializer.is_human_readable() {
            return i64::deserialize(deserializer).map(Self);
        }
        let text = String::deserialize(deserializer)?;
        let to_error = || {
            de::Error::custom(format!(
                "`{text}` is not a valid time; expected a value such as 2026-03-01T02:00:00Z"
            ))
        };
        Self::parse(&text).ok_or_else(to_error)
    }
}

/// Wall time that advances with tokio's monotonic clock, so that a paused runtime pauses it too.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    started_at: Timestamp,
    started: tokio::time::Instant,
}

impl Clock {
    pub fn system() -> Self {
        Self::starting_at(Timestamp(Utc::now().timestamp_millis()))
    }

    pub fn starting_at(started_at: Timestamp) -> Self {
        Self { started_at, started: tokio::time::Instant::now() }
    }

    pub fn started_at(&self) -> Timestamp {
        self.started_at
    }

    pub fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn now(&self) -> Timestamp {
        Timestamp(self.started_at.0.saturating_add_unsigned(self.elapsed().as_millis() as u64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_format_of_an_instant_parses_to_the_same_value() {
        for text in [
            "2024-03-01T10:00:00.123Z",
            "2024-03-01T10:00:00.123999+00:00",
            "2024-03-01 13:00:00.1234+03",
            "2024-03-01T13:00:00.123+0300",
            "2024-03-01T10:00:00.123",
            "2024-03-01 10:00:00.123",
            "1709287200123",
        ] {
            assert_eq!(Timestamp::parse(text), Some(Timestamp(1_709_287_200_123)), "{text}");
        }
        assert_eq!(Timestamp::parse("2024-03-01"), Some(Timestamp(1_709_251_200_000)));
    }

    #[test]
    fn an_ambiguous_date_is_not_guessed() {
        assert_eq!(Timestamp::parse("01/02/2024"), None);
    }

    #[test]
    fn what_is_written_parses_again() {
        for millis in [i64::MIN, -1, 0, 1_709_287_200_123, 253_402_300_800_000, i64::MAX] {
            assert_eq!(Timestamp::parse(&Timestamp(millis).to_string()), Some(Timestamp(millis)));
        }
    }
}
