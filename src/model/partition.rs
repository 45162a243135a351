//! One of the partitions into which a run is split.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::records::hash_id;

pub const MAX_PARTITIONS: u32 = 1_024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "UncheckedPartition")]
pub struct Partition {
    /// Zero-based.
    pub index: u32,
    pub count: u32,
}

#[derive(Deserialize)]
struct UncheckedPartition {
    index: u32,
    count: u32,
}

impl TryFrom<UncheckedPartition> for Partition {
    type Error = String;

    fn try_from(UncheckedPartition { index, count }: UncheckedPartition) -> Result<Self, String> {
        match index < count && count <= MAX_PARTITIONS {
            true => Ok(Self { index, count }),
            false => Err(format!(
                "partition.index is {index} and partition.count is {count}, but the index must be below the count, and the count at most {MAX_PARTITIONS}"
            )),
        }
    }
}

impl Partition {
    /// Assigns numbers to partitions round-robin.
    pub fn contains_number(self, number: u64) -> bool {
        number % u64::from(self.count) == u64::from(self.index)
    }

    pub fn contains_id(self, id: &str) -> bool {
        self.contains_number(hash_id(id))
    }

    /// Returns this partition's portion of `limit`. The portions of all partitions add up to `limit`.
    pub fn split_limit(self, limit: u64) -> u64 {
        let count = u64::from(self.count);
        limit / count + u64::from(u64::from(self.index) < limit % count)
    }
}

impl FromStr for Partition {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.split_once('/')
            .and_then(|(index, count)| {
                UncheckedPartition { index: index.parse().ok()?, count: count.parse().ok()? }.try_into().ok()
            })
            .ok_or_else(|| {
                format!("expected I/N, such as 0/4, where I counts from 0 and is below N, and N is at most {MAX_PARTITIONS}")
            })
    }
}

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_portions_of_a_limit_add_up_to_the_limit() {
        for limit in [0, 3, 1_000, 1_001] {
            let portions = (0..7).map(|index| Partition { index, count: 7 }.split_limit(limit));
            assert_eq!(portions.sum::<u64>(), limit);
        }
    }

    #[test]
    fn the_partition_index_is_zero_based() {
        assert_eq!("3/4".parse(), Ok(Partition { index: 3, count: 4 }));
        for invalid in ["4/4", "0/0", "-1/4", "1", "0/2000"] {
            assert!(invalid.parse::<Partition>().is_err(), "{invalid}");
        }
    }
}
