//! Parses the durations of a job and of the command line, such as `15s` and `1d`.

use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serializer};

/// Longer than any useful duration, and short enough to add to any clock without overflow.
const MAX_DURATION: Duration = Duration::from_secs(366 * 86_400);

pub fn parse(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(duration) if duration <= MAX_DURATION => Ok(duration),
        Ok(_) => Err(format!("`{text}` exceeds the maximum duration of 366 days")),
        Err(_) => Err(format!("`{text}` is not a duration such as \"15s\", \"2h\" or \"1d\"")),
    }
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let text = String::deserialize(deserializer)
        .map_err(|_| D::Error::custom("a duration needs a unit and quotes, such as \"15s\""))?;
    parse(&text).map_err(D::Error::custom)
}

/// Formats the default values for the JSON Schema.
pub fn serialize<S: Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&humantime::format_duration(*duration))
}
