//! A stamp is a version or an update time that both the source and the index store.

use std::cmp::Ordering;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::util::time::Timestamp;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub version: Option<u64>,
    pub updated_at: Option<Timestamp>,
}

/// The stamp components that the job configures for both sides.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SharedStamps {
    pub version: bool,
    pub updated_at: bool,
}

impl SharedStamps {
    pub fn has_any(self) -> bool {
        self.version || self.updated_at
    }

    /// Returns `None` if neither side has a value, so that only the content can be compared.
    pub fn agree(self, source: Stamp, index: Stamp) -> Option<bool> {
        // A copy is one millisecond later only if its time was rounded up.
        self.agree_within(source, index, -1..=0)
    }

    /// Like [`Self::agree`], for times that either side may have rounded or truncated to the second.
    pub fn nearly_agree(self, source: Stamp, index: Stamp) -> Option<bool> {
        let is_whole = |stamp: Stamp| stamp.get_update_millis().is_some_and(|millis| millis % 1_000 == 0);
        let tolerance = if is_whole(source) || is_whole(index) { 999 } else { 1 };
        self.agree_within(source, index, -tolerance..=tolerance)
    }

    /// Returns `Less` if the copy is older than the source, and `None` if the stamps have no component in
    /// common.
    pub fn compare(self, index: Stamp, source: Stamp) -> Option<Ordering> {
        let versions = index.version.zip(source.version).filter(|_| self.version);
        let times = index.get_update_millis().zip(source.get_update_millis()).filter(|_| self.updated_at);
        let by_time = times.map(|(index_time, source_time)| {
            match (Self { version: false, ..self }).nearly_agree(source, index) {
                Some(true) => Ordering::Equal,
                _ => index_time.cmp(&source_time),
            }
        });
        versions.map(|(index, source)| index.cmp(&source)).into_iter().chain(by_time).reduce(Ordering::then)
    }

    /// `tolerance_millis` is the allowed range of the source's time minus the copy's time.
    fn agree_within(
        self,
        source: Stamp,
        index: Stamp,
        tolerance_millis: RangeInclusive<i64>,
    ) -> Option<bool> {
        let versions = [source, index].map(|stamp| stamp.version.filter(|_| self.version));
        let times = [source, index].map(|stamp| stamp.get_update_millis().filter(|_| self.updated_at));
        let times_agree = match times {
            [Some(source), Some(index)] => tolerance_millis.contains(&source.saturating_sub(index)),
            [source, index] => source == index,
        };
        (versions != [None; 2] || times != [None; 2]).then_some(versions[0] == versions[1] && times_agree)
    }
}

impl Stamp {
    pub fn get_update_millis(self) -> Option<i64> {
        self.updated_at.map(|time| time.normalize_update_time().0)
    }
}
