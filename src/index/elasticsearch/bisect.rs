//! Splits a request in half until each half succeeds.

/// Calls `send` with `items`, and again with each half of a slice for which it returns `None`. The results
/// are in the order of `items`. A single item is sent again unchanged, so `send` must not keep declining it.
pub async fn send_bisecting<'a, T, R, E, F: Future<Output = Result<Option<Vec<R>>, E>>>(
    items: &'a [T],
    send: impl Fn(&'a [T]) -> F,
) -> Result<Vec<R>, E> {
    let (mut results, mut pending) = (Vec::with_capacity(items.len()), vec![items]);
    while let Some(items) = pending.pop().filter(|items| !items.is_empty()) {
        match send(items).await? {
            Some(sent) => results.extend(sent),
            None => pending.extend(items.chunks(items.len().div_ceil(2)).rev()),
        }
    }
    Ok(results)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_declined_slices_are_split_and_the_order_is_kept() {
        let send = |items: &'static [u8]| async move {
            Ok::<_, ()>((items.len() == 1 || !items.contains(&4)).then(|| vec![items]))
        };
        let requests = send_bisecting(&[1, 2, 3, 4, 5], send).await.unwrap();
        assert_eq!(requests, [&[1, 2, 3][..], &[4], &[5]]);
        assert!(send_bisecting(&[], send).await.unwrap().is_empty());
    }
}
