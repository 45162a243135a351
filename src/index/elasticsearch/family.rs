//! Distinguishes Elasticsearch from OpenSearch.

use serde_json::Value;

use super::http::{Client, Method};
use crate::error::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
pub enum Family {
    Elasticsearch,
    OpenSearch,
}

/// For a reply without the `X-Elastic-Product` header, which a proxy may have removed.
/// `GET /` requires a cluster privilege that an OpenSearch user may lack, so HTTP 403 means OpenSearch.
pub async fn detect_family(client: &Client) -> Result<Family> {
    let reply = client.send_with_retry(Method::Get, "", None).await?;
    let is_forbidden = reply.status == 403;
    let is_opensearch = reply.parse_json::<Value>().is_ok_and(|info| {
        info["version"]["distribution"] == "opensearch"
            || info["tagline"].as_str().is_some_and(|tagline| tagline.contains("OpenSearch"))
    });
    Ok(if is_opensearch || is_forbidden { Family::OpenSearch } else { Family::Elasticsearch })
}
