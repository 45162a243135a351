//! Monitors the shard copies of a new index through `_search_shards`, which needs no cluster privilege.

use std::time::Duration;

use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::client::AdminClient;
use crate::error::{Error, Result};
use crate::index::elasticsearch::http::{build_protocol_error, encode_segment};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
const LOSS_POLL_INTERVAL: Duration = Duration::from_secs(2);
/// How long a shard may have no copy before it counts as lost.
const LOSS_TIMEOUT: Duration = Duration::from_secs(10);
/// How long to wait for missing copies while no shard is recovering.
const ALLOCATION_TIMEOUT: Duration = Duration::from_secs(120);
const ALLOCATION_ADVICE: &str = "Check the nodes' disk space and the `cluster.routing.allocation` settings.";

struct ShardCopies {
    /// The minimum over all shards.
    active_count: u64,
    /// The primary and `index.number_of_replicas`.
    configured_count: u64,
    is_recovering: bool,
}

fn build_loss_error(index: &str) -> Error {
    Error::failed(format!("`{index}` has lost a primary shard"))
        .with_advice("Check the cluster's nodes, then run the rebuild again.")
}

impl AdminClient<'_> {
    pub(super) async fn wait_for_primaries(&self, index: &str) -> Result<()> {
        let started_at = Instant::now();
        while self.read_shard_copies(index).await?.active_count == 0 {
            if started_at.elapsed() > ALLOCATION_TIMEOUT {
                let cause =
                    format!("a primary shard of `{index}` was not allocated within {ALLOCATION_TIMEOUT:?}");
                return Err(Error::failed(cause).with_advice(ALLOCATION_ADVICE));
            }
            sleep(POLL_INTERVAL / 5).await;
        }
        Ok(())
    }

    pub(super) async fn wait_until_replicated(&self, index: &str) -> Result<()> {
        let (old_index, mut progressed_at) = (&self.current_index, Instant::now());
        let mut has_logged = false;
        loop {
            let (old, new) =
                futures::try_join!(self.read_shard_copies(old_index), self.read_shard_copies(index))?;
            let required_count = old.active_count.min(new.configured_count);
            if new.active_count == 0 {
                return Err(build_loss_error(index));
            }
            if new.active_count >= required_count && !new.is_recovering {
                return Ok(());
            }
            if !std::mem::replace(&mut has_logged, true) {
                tracing::info!("waiting until each shard of `{index}` has {required_count} active copies");
            }
            // Recoveries of other indices delay those of this index.
            if new.is_recovering || self.is_cluster_recovering().await? {
                progressed_at = Instant::now();
            } else if progressed_at.elapsed() > ALLOCATION_TIMEOUT {
                let cause = format!(
                    "a shard of `{index}` has {} active copies but needs {required_count} to match `{old_index}`, \
                     and no recovery has run for {ALLOCATION_TIMEOUT:?}",
                    new.active_count
                );
                return Err(Error::failed(cause).with_advice(ALLOCATION_ADVICE));
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    pub(super) async fn poll_until_shard_loss(&self, index: &str) -> Error {
        let mut missing_since = None;
        loop {
            sleep(LOSS_POLL_INTERVAL).await;
            // Errors are ignored here: an unreachable cluster also fails the run's other requests.
            let is_missing = self.read_shard_copies(index).await.is_ok_and(|copies| copies.active_count == 0);
            missing_since = is_missing.then(|| missing_since.unwrap_or_else(Instant::now));
            if missing_since.is_some_and(|since| since.elapsed() >= LOSS_TIMEOUT) {
                return build_loss_error(index);
            }
        }
    }

    async fn read_shard_copies(&self, index: &str) -> Result<ShardCopies> {
        let (client, name) = (self.client, encode_segment(index));
        let settings: Value =
            client.get_json(&format!("{name}/_settings/index.number_of_*?flat_settings=true")).await?;
        let get_number = |key: &str| {
            let number = settings[index]["settings"][key].as_str().and_then(|text| text.parse::<u64>().ok());
            number.ok_or_else(|| build_protocol_error(&format!("the settings of `{index}` have no `{key}`")))
        };
        let routes: Value =
            client.get_json(&format!("{name}/_search_shards?filter_path=error,shards.state")).await?;
        let shards =
            Vec::from_iter(routes["shards"].as_array().into_iter().flatten().filter_map(Value::as_array));
        let is_active = |copy: &&Value| matches!(copy["state"].as_str(), Some("STARTED" | "RELOCATING"));
        let count_active = |copies: &&Vec<Value>| copies.iter().filter(is_active).count() as u64;
        // A shard with no assigned copy is not listed.
        let are_all_listed = shards.len() as u64 == get_number("index.number_of_shards")?;
        let configured_count = get_number("index.number_of_replicas")? + 1;
        Ok(ShardCopies {
            active_count: shards.iter().map(count_active).min().filter(|_| are_all_listed).unwrap_or(0),
            configured_count,
            // A relocation adds an initializing copy to a shard that has all its copies.
            is_recovering: shards.iter().any(|copies| {
                count_active(copies) < configured_count
                    && copies.iter().any(|copy| copy["state"] == "INITIALIZING")
            }),
        })
    }

    /// False if the user may not monitor the cluster.
    async fn is_cluster_recovering(&self) -> Result<bool> {
        let health = self.client.get_json_or_null("_cluster/health").await?;
        Ok(["initializing_shards", "relocating_shards"].iter().any(|key| health[key].as_u64() > Some(0)))
    }
}
