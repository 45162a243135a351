//! Groups items into batches that are bounded in count and in bytes.

use crate::error::Result;

#[derive(Clone, Copy, Debug)]
pub struct BatchLimits {
    pub max_count: usize,
    /// An item larger than this forms a batch of its own.
    pub max_bytes: usize,
}

pub fn split_into_batches<T>(
    items: impl IntoIterator<Item = T>,
    limits: BatchLimits,
    get_byte_count: impl Fn(&T) -> usize,
) -> impl Iterator<Item = Vec<T>> {
    let mut items = items.into_iter().map(move |item| (get_byte_count(&item), item)).peekable();
    std::iter::from_fn(move || {
        let (mut total_bytes, first_item) = items.next()?;
        let mut batch = vec![first_item];
        while batch.len() < limits.max_count
            && let Some((byte_count, item)) =
                items.next_if(|(byte_count, _)| total_bytes.saturating_add(*byte_count) <= limits.max_bytes)
        {
            total_bytes += byte_count;
            batch.push(item);
        }
        Some(batch)
    })
}

/// For ids, whose documents' sizes are not yet known. `get_max_count` is called before each batch, so the
/// count can follow the sizes of the documents that earlier batches read.
pub fn split_by_count<T>(
    mut items: impl Iterator<Item = Result<T>>,
    get_max_count: impl Fn() -> usize,
) -> impl Iterator<Item = Result<Vec<T>>> {
    std::iter::from_fn(move || {
        let batch: Result<Vec<T>> = items.by_ref().take(get_max_count()).collect();
        Some(batch).filter(|batch| !batch.as_ref().is_ok_and(Vec::is_empty))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_ends_at_either_limit_and_an_oversized_item_is_alone() {
        let limits = BatchLimits { max_count: 3, max_bytes: 10 };
        let batches = Vec::from_iter(split_into_batches([11, 1, 1, 1, 4, 6, 1], limits, |size| *size));
        assert_eq!(batches, [vec![11], vec![1, 1, 1], vec![4, 6], vec![1]]);
    }
}
