//! For `check`: tests each Redis command that a run needs, on keys that belong to no document.
//!
//! A command that the server rejects gives an `ErrorKind::Job` error. Any other error means that it is unreachable.

use std::time::Duration;

use serde_json::{Map, Value};

use super::config::{CacheConfig, GateConfig};
use super::{KeyValueEntry, KeyValueStore};
use crate::document::config::DocumentConfig;
use crate::document::json::Parser;
use crate::document::template::Template;
use crate::error::{Error, ErrorKind, Result};

/// The value of every field in a probe key. It is a time, so it also fits a placeholder with a time pattern.
const FIELD_VALUE: &str = "1970-01-01T00:00:00Z";
const PROBE_TTL: Duration = Duration::from_secs(60);

pub async fn probe_gate_commands(
    store: &dyn KeyValueStore,
    gate: &GateConfig,
    document: &DocumentConfig,
) -> Result<()> {
    let key = render_probe_key(&gate.parse_template(document)?)?;
    let entry = KeyValueEntry { key: key.clone(), value: "checked".to_owned(), ttl: PROBE_TTL };
    let commands = async {
        store.ping().await?;
        store.get(&[&key]).await?;
        // Tested before `set`, so that a user without the delete privilege leaves no key behind.
        store.delete(&[&key]).await?;
        store.set(&[&key], "claim:check", PROBE_TTL).await?;
        let replaced = store.compare_and_set("claim:check", &[entry]).await;
        replaced.and(store.delete(&[&key]).await)
    };
    add_privilege_advice(commands.await, "gate", "+ping +get +mget +set +eval +unlink")
}

pub async fn probe_cache_commands(
    store: &dyn KeyValueStore,
    cache: &CacheConfig,
    document: &DocumentConfig,
) -> Result<()> {
    // A template with no placeholder names a key that is in use, which must not be deleted.
    let is_variable = |template: &&Template| template.has_id() || template.fields().next().is_some();
    let templates = cache.parse_templates(document)?;
    let keys: Vec<_> = templates.iter().filter(is_variable).map(render_probe_key).collect::<Result<_>>()?;
    let commands = async {
        store.ping().await?;
        store.delete(&Vec::from_iter(keys.iter().map(String::as_str))).await?;
        let Some(stream) = &cache.stream else { return Ok(()) };
        store.check_append_access(stream).await
    };
    add_privilege_advice(commands.await, "cache", "+ping +unlink +xadd")
}

fn render_probe_key(template: &Template) -> Result<String> {
    let fields = Map::from_iter(template.fields().map(|path| (path.to_owned(), FIELD_VALUE.into())));
    let (body, mut parser) = (Value::Object(fields).to_string(), Parser::default());
    let id = format!("trueup-check-{:016x}", fastrand::u64(..));
    let document = parser.parse(body.as_bytes()).map_err(|error| error.to_string());
    document.and_then(|document| template.render(&id, document)).map_err(|cause| {
        Error::failed(format!("cannot build a test key from the key template: {cause}"))
            .with_advice("Check the placeholders in gate.key and cache.keys.")
    })
}

fn add_privilege_advice(result: Result<()>, section: &str, privileges: &str) -> Result<()> {
    result.map_err(|error| {
        if error.is_job() || error.is_transient() {
            return error;
        }
        error.with_kind(ErrorKind::Job).with_key(&format!("{section}.url")).with_advice(format!(
            "Make sure that the server is a primary. Its user needs `{privileges}`, a `~` pattern that matches the \
             {section}'s keys, and `+select` for a database other than 0."
        ))
    })
}
