//! Selects values from a join that needs no classification.

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::Result;
use crate::reconcile::join::JoinGroup;
use crate::scan_sink::ScanCollector;
use crate::util::spill::SpillQueue;
use crate::util::thread_pool::offload;

/// Joins the scans in `collector` by id, and returns the values that `select` makes of the groups.
pub async fn collect_groups<T: Serialize + DeserializeOwned + 'static>(
    collector: ScanCollector,
    select: fn(&JoinGroup<'_>) -> Option<T>,
) -> Result<SpillQueue<T>> {
    let (join, finished_streams) = collector.into_join();
    offload(join.get_byte_count(), move || {
        let values = Mutex::new(SpillQueue::default());
        let visit = |group: &JoinGroup<'_>| select(group).map_or(Ok(()), |value| values.lock().push(&value));
        join.finish(&|stream_id| finished_streams.contains(&stream_id), &|| visit)?;
        Ok(values.into_inner())
    })
    .await
}
