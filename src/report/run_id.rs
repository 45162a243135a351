//! A run id, such as `20260301T020000Z-3fa9`, is the start time and four random hex digits. Run ids sort by time.

use crate::util::time::Timestamp;

const PATTERN: &str = "%Y%m%dT%H%M%SZ";

pub fn generate(started_at: Timestamp) -> String {
    format!("{}-{:04x}", started_at.format(PATTERN).unwrap_or_default(), fastrand::u16(..))
}

/// Returns `None` if `name` is not a run id.
pub fn parse_start_time(name: &str) -> Option<Timestamp> {
    let (time, random) = name.split_once('-')?;
    let is_random = random.len() == 4 && random.bytes().all(|byte| byte.is_ascii_hexdigit());
    Timestamp::parse_as(time, PATTERN).filter(|_| is_random)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_the_start_time_only_from_a_run_id() {
        assert_eq!(
            parse_start_time(&generate(Timestamp(1_709_287_200_123))),
            Some(Timestamp(1_709_287_200_000))
        );
        for name in ["backup", "20240301T100000Z", "20240301T100000Z-3fa9-keep", "20241301T100000Z-3fa9"] {
            assert_eq!(parse_start_time(name), None, "{name}");
        }
    }
}
