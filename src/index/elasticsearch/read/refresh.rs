//! Keeps searches at most [`MAX_SEARCH_LAG`] behind the writes, whatever the refresh interval is.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::future::try_join_all;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::primaries::{Primaries, format_preference_parameter};
use crate::error::Result;
use crate::index::MAX_SEARCH_LAG;
use crate::index::elasticsearch::alias::Alias;
use crate::index::elasticsearch::family::Family;
use crate::index::elasticsearch::http::{Client, ServerError, encode_segment};

const DEFAULT_INTERVAL: &str = "1s";
/// The probability that no id of a refresh request is routed to a given shard is `exp(-IDS_PER_SHARD)`.
const IDS_PER_SHARD: u64 = 24;
const CONCURRENT_REFRESHES: usize = 4;

pub struct Refresher {
    /// The longest refresh interval of the alias's indices. `None` if one of them has refresh disabled.
    pub interval: Option<Duration>,
    /// The indices whose interval is longer than [`MAX_SEARCH_LAG`], or is not known.
    slow_indices: BTreeSet<String>,
    last_started_at: Mutex<Option<Instant>>,
}

impl Refresher {
    pub async fn fetch(client: &Client, family: Family, alias: &Alias) -> Result<Self> {
        let settings = BTreeMap::from_iter(
            alias.members.iter().map(|(index, member)| (index, member.get_setting("index.refresh_interval"))),
        );
        let default = match family {
            Family::OpenSearch if settings.values().any(Option::is_none) => {
                fetch_cluster_default(client).await?
            }
            _ => Some(DEFAULT_INTERVAL.to_owned()),
        };
        let (mut longest, mut slow_indices) = (Some(Duration::ZERO), BTreeSet::new());
        for (index, setting) in settings {
            let setting = setting.or(default.as_deref());
            let interval = parse_interval(setting.unwrap_or(DEFAULT_INTERVAL));
            if setting.is_none() || interval.is_none_or(|interval| interval > MAX_SEARCH_LAG) {
                slow_indices.insert(index.clone());
            }
            longest = longest.zip(interval).map(|(a, b)| a.max(b));
        }
        Ok(Self { interval: longest, slow_indices, last_started_at: Mutex::default() })
    }

    pub fn is_slow(&self, index: &str) -> bool {
        self.slow_indices.contains(index)
    }

    /// Runs `pass` unless a pass started at most [`MAX_SEARCH_LAG`] before this call. The time spent waiting
    /// for the lock is not counted, so the callers that queue behind a slow pass share the next one.
    async fn run_if_stale(&self, pass: impl Future<Output = Result<()>>) -> Result<()> {
        let requested_at = Instant::now();
        let mut last_started_at = self.last_started_at.lock().await;
        if last_started_at.is_some_and(|started_at| started_at + MAX_SEARCH_LAG > requested_at) {
            return Ok(());
        }
        let started_at = Instant::now();
        pass.await?;
        *last_started_at = Some(started_at);
        Ok(())
    }

    pub async fn refresh_slow_indices(&self, primaries: &Primaries) -> Result<()> {
        if self.slow_indices.is_empty() {
            return Ok(());
        }
        let pass = async {
            for chunk in Vec::from_iter(&self.slow_indices).chunks(CONCURRENT_REFRESHES) {
                let mut refreshes = Vec::new();
                for index in chunk {
                    refreshes.push(primaries.retry_read(move || refresh_primaries(primaries, index)));
                }
                try_join_all(refreshes).await?;
            }
            Ok(())
        };
        self.run_if_stale(pass).await
    }
}

/// `None` for `-1` and `0`, which disable the periodic refresh.
fn parse_interval(setting: &str) -> Option<Duration> {
    let interval = humantime::parse_duration(&setting.to_ascii_lowercase().replace("micros", "us"));
    interval.ok().filter(|interval| !interval.is_zero())
}

/// OpenSearch's default interval, which an index's settings do not show. `None` if the user may not read it.
async fn fetch_cluster_default(client: &Client) -> Result<Option<String>> {
    let path =
        "_cluster/settings?include_defaults=true&filter_path=error,*.cluster.default.index.refresh_interval";
    let settings = client.get_json_or_null(path).await?;
    let get_setting = |level| settings[level]["cluster"]["default"]["index"]["refresh_interval"].as_str();
    let setting = ["transient", "persistent", "defaults"].into_iter().find_map(get_setting);
    Ok((!settings.is_null()).then(|| setting.unwrap_or(DEFAULT_INTERVAL).to_owned()))
}

async fn refresh_primaries(primaries: &Primaries, index: &str) -> Result<()> {
    let Some(table) = primaries.get_node_routing().await? else {
        return refresh_shards(primaries, index, primaries.get_default_preference()).await;
    };
    for node in table.list_primary_nodes(index) {
        refresh_node(primaries, index, node).await?;
    }
    Ok(())
}

/// Refreshes the copies of `index` on `node`, and one copy of each other shard.
pub async fn refresh_node(primaries: &Primaries, index: &str, node: &str) -> Result<()> {
    refresh_shards(primaries, index, Some(&format!("_prefer_nodes:{node}"))).await
}

/// A multi-get with `refresh` refreshes each shard copy that it reads. Unlike `_refresh`, it does not
/// refresh the other copies, and needs only the `read` privilege.
async fn refresh_shards(primaries: &Primaries, index: &str, preference: Option<&str>) -> Result<()> {
    let member = primaries.alias.members.get(index);
    let shard_count = member.and_then(|member| member.get_numeric_setting("index.number_of_shards"));
    let ids = (0..shard_count.unwrap_or(1) * IDS_PER_SHARD).map(|n| format!("trueup-refresh-{n}"));
    let request = json!({"docs": Vec::from_iter(ids.map(|id| json!({"_id": id, "routing": id})))});
    let path = format!(
        "{}/_mget?refresh=true&realtime=false&_source=false&filter_path=error,docs.error{}",
        encode_segment(index),
        format_preference_parameter(preference)
    );
    let reply: Value = primaries.client.post_once(&path, &request).await?.parse_json()?;
    match reply.pointer("/docs/0/error") {
        Some(error) => Err(ServerError::new(503, error).redact().into_error()),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn queued_callers_share_one_slow_pass() {
        let refresher =
            Refresher { interval: None, slow_indices: BTreeSet::new(), last_started_at: Mutex::default() };
        let pass_count = std::cell::Cell::new(0);
        let run_pass = || async {
            pass_count.set(pass_count.get() + 1);
            tokio::time::sleep(MAX_SEARCH_LAG * 2).await;
            Ok(())
        };
        for expected_count in [1, 2] {
            try_join_all((0..5).map(|_| refresher.run_if_stale(run_pass()))).await.unwrap();
            assert_eq!(pass_count.get(), expected_count);
        }
    }

    #[test]
    fn a_disabled_refresh_has_no_interval() {
        assert_eq!(["-1", "0", "0s"].map(parse_interval), [None; 3]);
        let interval_millis =
            ["30s", "1M", "500000micros"].map(|text| parse_interval(text).unwrap().as_millis());
        assert_eq!(interval_millis, [30_000, 60_000, 500]);
    }
}
