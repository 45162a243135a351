//! Computes the shard of a document from its routing.
//!
//! The server takes a Murmur3 hash modulo a slot count, and assigns equal ranges of slots to the shards. The slot
//! count depends on the release and on the index's history, and is rarely reported. So each candidate count is
//! tested against sample routings whose shards the server reports.

use std::collections::BTreeSet;

use futures::stream::{self, StreamExt, TryStreamExt};
use serde_json::Value;

use crate::error::Result;
use crate::index::elasticsearch::alias::Alias;
use crate::index::elasticsearch::http::{Client, MAX_CONCURRENT_REQUESTS, encode_segment};

/// An incorrect rule matches each sample with a probability of at most one half.
const SAMPLE_ROUTING_COUNT: usize = 32;
const MAX_SLOTS: u32 = 1_024;

#[derive(Clone, Copy)]
pub struct RoutingRule {
    shard_count: u32,
    slot_count: u32,
    /// `index.routing_partition_size`: the id spreads a routing over this many slots.
    partition_size: u32,
}

fn hash_routing(routing: &str) -> Option<i32> {
    let bytes = Vec::from_iter(routing.encode_utf16().flat_map(u16::to_le_bytes));
    murmur3::murmur3_32(&mut &bytes[..], 0).ok().map(u32::cast_signed)
}

impl RoutingRule {
    pub fn find_shard(self, id: &str, routing: &str) -> Option<u32> {
        self.find_shard_at_offset(routing, hash_routing(id)?.rem_euclid(self.partition_size.cast_signed()))
    }

    fn find_shard_at_offset(self, routing: &str, offset: i32) -> Option<u32> {
        let slot = hash_routing(routing)?.wrapping_add(offset).rem_euclid(self.slot_count.cast_signed());
        slot.cast_unsigned().checked_div(self.slot_count / self.shard_count)
    }

    pub fn list_shards(self, routing: &str) -> BTreeSet<u32> {
        let offsets = 0..self.partition_size.cast_signed();
        offsets.filter_map(|offset| self.find_shard_at_offset(routing, offset)).collect()
    }
}

/// `None` if the index uses another routing scheme, as a time series does.
pub async fn infer_routing_rule(client: &Client, alias: &Alias, index: &str) -> Result<Option<RoutingRule>> {
    let get_setting = |key| {
        let number = u32::try_from(alias.members.get(index)?.get_numeric_setting(key)?);
        number.ok().filter(|number| (1..=1 << 30).contains(number))
    };
    let Some(shard_count) = get_setting("index.number_of_shards") else { return Ok(None) };
    let partition_size = get_setting("index.routing_partition_size").unwrap_or(1);
    if shard_count == 1 {
        return Ok(Some(RoutingRule { shard_count, slot_count: 1, partition_size }));
    }
    let routings = stream::iter(0..SAMPLE_ROUTING_COUNT).map(|n| fetch_routed_shards(client, index, n));
    let mut samples: Vec<_> = routings.buffered(MAX_CONCURRENT_REQUESTS).try_collect().await?;
    samples.retain(|(_, shards)| !shards.is_empty());
    // By default the slot count is the shard count times the largest power of two that fits.
    // Other factors are rare.
    let powers = (0..=MAX_SLOTS.ilog2()).rev().map(|exponent| 1 << exponent);
    let multiples = powers.chain(3..=MAX_SLOTS).filter_map(|factor| shard_count.checked_mul(factor));
    let candidates = get_setting("index.number_of_routing_shards")
        .into_iter()
        .chain(multiples.filter(|&slot_count| slot_count <= MAX_SLOTS));
    let fits =
        |rule: &RoutingRule| samples.iter().all(|(routing, shards)| rule.list_shards(routing) == *shards);
    let mut rules = candidates.map(|slot_count| RoutingRule { shard_count, slot_count, partition_size });
    Ok(rules.find(fits).filter(|_| samples.len() >= SAMPLE_ROUTING_COUNT / 2))
}

/// Returns the sample routing `n` and its shards, which are empty if the server does not report them.
async fn fetch_routed_shards(client: &Client, index: &str, n: usize) -> Result<(String, BTreeSet<u32>)> {
    let (index, routing) = (encode_segment(index), format!("r{n}"));
    let path = format!("{index}/_search_shards?routing={routing}&filter_path=error,shards.shard");
    let reply = client.get_json_or_null(&path).await?;
    let get_number = |copies: &Value| u32::try_from(copies[0]["shard"].as_u64()?).ok();
    Ok((routing, reply["shards"].as_array().into_iter().flatten().filter_map(get_number).collect()))
}
