//! A time together with the precision in which it was written.

use chrono::format::{Parsed, StrftimeItems};
use chrono::{DateTime, NaiveDate, NaiveDateTime, TimeZone, Utc};
use chrono_tz::Tz;

pub const MILLISECOND: i128 = 1_000_000;
pub const SECOND: i128 = 1_000 * MILLISECOND;
pub const MINUTE: i128 = 60 * SECOND;
pub const HOUR: i128 = 60 * MINUTE;
pub const DAY: i128 = 24 * HOUR;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PreciseTime {
    /// Since the Unix epoch.
    pub(super) nanoseconds: i128,
    /// The nanoseconds in the last digit that was written.
    pub(super) unit: i128,
    /// How much later it may be, in the hour that repeats when daylight saving time ends.
    ambiguity: i128,
    /// It was written as a wall-clock time with no offset.
    pub is_local: bool,
}

impl PreciseTime {
    /// Reads ISO 8601 with `T` or a space, or a bare date. A time without an offset is in `zone`, or else UTC.
    pub(super) fn parse_iso(text: &str, zone: Option<Tz>) -> Option<Self> {
        let unit = if text.len() > 10 && !text.contains('.') { SECOND } else { MILLISECOND };
        if let Ok(time) = DateTime::parse_from_rfc3339(text) {
            return Some(Self::new(time.to_utc(), unit, false));
        }
        let text = text.replacen(' ', "T", 1);
        if let Ok(time) = DateTime::parse_from_str(&text, "%Y-%m-%dT%H:%M:%S%.f%#z") {
            return Some(Self::new(time.to_utc(), unit, false));
        }
        let local = text.parse::<NaiveDateTime>().or_else(|_| text.parse::<NaiveDate>().map(Into::into));
        Self::from_local(local.ok()?, unit, zone)
    }

    pub(super) fn parse_layout(text: &str, layout: &str, unit: i128, zone: Option<Tz>) -> Option<Self> {
        let mut parsed = Parsed::new();
        // A parser of offsets that also takes `Z`.
        let layout = layout.replace("%:z", "%#z").replace("%z", "%#z");
        chrono::format::parse(&mut parsed, text, StrftimeItems::new(&layout)).ok()?;
        if parsed.hour_mod_12().is_none() {
            parsed.set_hour(0).ok()?;
        }
        if parsed.minute().is_none() {
            parsed.set_minute(0).ok()?;
        }
        match parsed.offset() {
            Some(_) => Some(Self::new(parsed.to_datetime().ok()?.to_utc(), unit, false)),
            None => Self::from_local(parsed.to_naive_datetime_with_offset(0).ok()?, unit, zone),
        }
    }

    /// Reads a decimal number of units since the epoch.
    pub(super) fn parse_epoch(text: &str, unit: i128) -> Option<Self> {
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        if !fraction.bytes().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        let whole = i128::from(whole.parse::<i64>().ok()?) * unit;
        if fraction.is_empty() {
            return Some(Self { nanoseconds: whole, unit, ambiguity: 0, is_local: false });
        }
        let part = format!("{fraction:0<9.9}").parse::<i128>().ok()? * unit / SECOND;
        let nanoseconds = if text.starts_with('-') { whole - part } else { whole + part };
        Some(Self { nanoseconds, unit: MILLISECOND, ambiguity: 0, is_local: false })
    }

    fn from_local(local: NaiveDateTime, unit: i128, zone: Option<Tz>) -> Option<Self> {
        let times = zone.unwrap_or(Tz::UTC).from_local_datetime(&local);
        let (earliest, latest) = times.earliest().zip(times.latest())?;
        let ambiguity = i128::from((latest - earliest).num_seconds()) * SECOND;
        Some(Self { ambiguity, ..Self::new(earliest.to_utc(), unit, true) })
    }

    fn new(time: DateTime<Utc>, unit: i128, is_local: bool) -> Self {
        let nanoseconds = i128::from(time.timestamp()) * SECOND + i128::from(time.timestamp_subsec_nanos());
        Self { nanoseconds, unit, ambiguity: 0, is_local }
    }

    pub fn to_epoch_millis(self) -> Option<i64> {
        i64::try_from(self.nanoseconds.div_euclid(MILLISECOND)).ok()
    }

    /// Drivers round or truncate, so two times agree if they differ by less than one unit of the coarser.
    pub fn agrees_with(self, other: Self) -> bool {
        let distance = self.nanoseconds - other.nanoseconds;
        [distance, distance + self.ambiguity, distance - other.ambiguity]
            .iter()
            .any(|distance| distance.abs() < self.unit.max(other.unit).max(MILLISECOND))
    }

    /// Whether the two differ by the offset of some time zone, which is a number of quarter hours.
    pub fn differs_by_zone_offset(self, other: Self) -> bool {
        let (distance, quarter) = ((self.nanoseconds - other.nanoseconds).abs(), HOUR / 4);
        let quarters = (distance + quarter / 2) / quarter;
        (1..=56).contains(&quarters) && (distance - quarters * quarter).abs() < SECOND
    }
}
