//! The `[report]` section of a job.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};
use url::Url;

use crate::config::secret::Secret;
use crate::error::{Error, Result};
use crate::storage::Location;

const DEFAULT_STORE: &str = "reports";
const MIN_KEEP: Duration = Duration::from_secs(3_600);

/// Where reports are stored, and where metrics and notifications are sent.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct ReportConfig {
    /// Each run is stored in `STORE/NAME/RUN_ID`. A directory, `s3://bucket/prefix`, `gs://bucket/prefix` or
    /// `az://container/prefix`. Credentials come from the environment. The default is `reports` in the
    /// working directory.
    #[schemars(with = "Option<String>")]
    pub store: Option<Location>,
    /// Delete this job's stored reports at this age, such as `90d`. By default, all are kept.
    #[serde(deserialize_with = "deserialize_optional_duration")]
    #[schemars(with = "Option<String>")]
    pub keep: Option<Duration>,
    /// Include both values of each differing field in the findings. By default, reports have only field names.
    pub values: bool,
    /// A Prometheus Pushgateway that receives the metrics, such as `http://pushgateway:9091`.
    pub pushgateway_url: Option<Secret>,
    /// A Slack-compatible incoming webhook that receives the summary.
    pub webhook_url: Option<Secret>,
    /// Which runs are sent to the webhook.
    pub notify: Notify,
    /// The URL at which `store` is served, so that the webhook message can link to the report.
    pub link: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Notify {
    /// Every run.
    #[default]
    Always,
    /// Runs that end with the status `drift` or `incomplete`.
    Problems,
}

/// The values of a job that are needed to store, find and send its reports.
#[derive(Clone, Debug)]
pub struct ReportSettings {
    pub job_name: String,
    pub alias: String,
    /// The job's `compare.every`.
    pub run_interval: Duration,
    pub config: ReportConfig,
}

impl ReportConfig {
    pub fn validate(&self) -> Result<()> {
        if let Some(keep) = self.keep.filter(|keep| *keep < MIN_KEEP) {
            let cause = format!("must be at least \"1h\", got \"{}\"", humantime::format_duration(keep));
            return Err(Error::job("report.keep", cause).with_advice("Omit the key to keep all reports."));
        }
        let urls = [
            ("report.pushgateway_url", self.pushgateway_url.as_ref().map(Secret::expose)),
            ("report.webhook_url", self.webhook_url.as_ref().map(Secret::expose)),
            ("report.link", self.link.as_deref()),
        ];
        let is_http = |url| Url::parse(url).is_ok_and(|url| matches!(url.scheme(), "http" | "https"));
        match urls.into_iter().find(|(_, url)| url.is_some_and(|url| !is_http(url))) {
            Some((key, _)) => {
                Err(Error::job(key, "must be an absolute URL that starts with https:// or http://"))
            }
            None => Ok(()),
        }
    }

    pub fn get_store_location(&self) -> Location {
        self.store.clone().unwrap_or_else(|| Location::Directory(DEFAULT_STORE.into()))
    }
}

impl ReportSettings {
    /// Returns `STORE/NAME`, which has one subdirectory for each run.
    pub fn get_job_location(&self) -> Location {
        self.config.get_store_location().join(&self.job_name)
    }
}

fn deserialize_optional_duration<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Duration>, D::Error> {
    crate::config::duration::deserialize(deserializer).map(Some)
}
