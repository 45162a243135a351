//! Removes duplicates from any number of ids, in bounded memory.

use std::collections::HashSet;

use parking_lot::Mutex;

use super::compare::candidate::LookupRequest;
use super::compare::digest::DocumentDigest;
use super::join::{EncodedEntries, EntryOrigin, Join, JoinEntry, JoinGroup};
use crate::error::Result;
use crate::util::batch::split_by_count;
use crate::util::spill::SpillQueue;

const MEMORY_BYTES: usize = 32 << 20;
const BATCH_ID_COUNT: usize = 1_000;
/// These take at most 32 MiB, if every id has the maximum length.
const MAX_RECENT_IDS: usize = 8_192;

pub fn deduplicate_ids(ids: impl Iterator<Item = Result<String>>) -> Result<SpillQueue<LookupRequest>> {
    let (origin, digest) = (EntryOrigin::Source { token: None }, DocumentDigest::ID_ONLY);
    let (mut join, requests) = (Join::new(MEMORY_BYTES), Mutex::new(SpillQueue::default()));
    // The join keeps all entries of one id in memory, so most duplicates are removed before it.
    let mut recent = HashSet::new();
    let ids = ids.filter(|id| {
        let Ok(id) = id else { return true };
        if recent.len() == MAX_RECENT_IDS {
            recent.clear();
        }
        !recent.contains(id) && recent.insert(id.clone())
    });
    for batch in split_by_count(ids, || BATCH_ID_COUNT) {
        let mut entries = EncodedEntries::default();
        batch?.iter().try_for_each(|id| entries.push(&JoinEntry { id, stream_id: 0, origin, digest }))?;
        join.add(&entries)?;
    }
    let add_request = |group: &JoinGroup<'_>| requests.lock().push(&LookupRequest::new(group.id));
    join.finish(&|_| true, &|| add_request)?;
    Ok(requests.into_inner())
}
