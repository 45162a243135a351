//! A count for each drift kind.

use std::ops::AddAssign;

use strum::VariantArray;

use crate::model::finding::DriftKind;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KindCounts([u64; DriftKind::VARIANTS.len()]);

impl KindCounts {
    pub fn new(kind: DriftKind, count: u64) -> Self {
        let mut counts = Self::default();
        counts.0[kind as usize] = count;
        counts
    }

    pub fn sum_kinds(&self, kinds: &[DriftKind]) -> u64 {
        kinds.iter().map(|&kind| self.0[kind as usize]).sum()
    }

    pub fn total(&self) -> u64 {
        self.0.iter().sum()
    }

    pub fn iter_nonzero(self) -> impl Iterator<Item = (DriftKind, u64)> {
        DriftKind::VARIANTS.iter().copied().zip(self.0).filter(|(_, count)| *count > 0)
    }
}

impl AddAssign for KindCounts {
    fn add_assign(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(count, more)| *count += more);
    }
}
