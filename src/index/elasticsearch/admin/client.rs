//! The state that the admin operations share, and their privileged requests.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use crate::document::json::{Node, Parser};
use crate::error::{Error, Result};
use crate::index::admin::IndexAdmin;
use crate::index::definition::{IndexDefinition, REPLICA_SETTINGS};
use crate::index::elasticsearch::alias::Alias;
use crate::index::elasticsearch::connection::Elasticsearch;
use crate::index::elasticsearch::http::{ALREADY_EXISTS, Client, Method, Reply, encode_json, encode_segment};
use crate::index::elasticsearch::read::hits;
use crate::net::retry::retry_transient;
use crate::util::text::format_name_list;

/// The aliases of one index by name, each with its filter, routings and flags.
pub type Aliases = BTreeMap<String, Value>;

pub fn list_aliases(alias: &Alias) -> Aliases {
    let mut aliases =
        Aliases::from_iter(alias.iterate_entries().map(|(name, entry)| (name.clone(), json!(entry))));
    for entry in aliases.values_mut().filter_map(Value::as_object_mut) {
        entry.retain(|_, value| !value.is_null());
    }
    aliases
}

pub struct AdminClient<'a> {
    pub elasticsearch: &'a Elasticsearch,
    pub client: &'a Client,
    pub alias: &'a Alias,
    /// The alias's only index when the run started.
    pub current_index: String,
    /// The aliases that a swap moves: those of the current index when it was last read.
    pub aliases: Mutex<Aliases>,
    requested_definition: IndexDefinition,
    /// `requested_definition` with what it inherits from the current index.
    definition: OnceCell<IndexDefinition>,
}

impl Elasticsearch {
    /// The definition is for new indices. Every method except `open_index` requires an alias with exactly one index.
    pub fn create_admin(&self, requested_definition: IndexDefinition) -> impl IndexAdmin {
        AdminClient {
            elasticsearch: self,
            client: &self.client,
            alias: &self.alias,
            current_index: self.topology.indices.concat(),
            aliases: list_aliases(&self.alias).into(),
            requested_definition,
            definition: OnceCell::new(),
        }
    }
}

impl AdminClient<'_> {
    /// For a request that needs more privileges than a repair does.
    pub async fn send_request(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Reply> {
        let reply = self.client.send_with_retry(method, path, body.and_then(encode_json)).await?;
        if reply.status != 403 {
            return Ok(reply);
        }
        let (aliases, alias) = (format_name_list(self.aliases.lock().keys()), &self.alias.name);
        let cause = format!("the index denied a request of the rebuild: {}", reply.parse_server_error());
        let advice = format!("Grant the user the `manage` privilege on {aliases} and `{alias}-*`.");
        Err(Error::failed(cause).with_advice(advice))
    }

    pub async fn search<T>(&self, path: &str, request: &Value, read: fn(Node<'_>) -> Result<T>) -> Result<T> {
        retry_transient(|| async {
            let body = self.client.post_once(path, request).await?.into_body()?;
            read(hits::parse_reply(&mut Parser::default(), &body)?)
        })
        .await
    }

    pub async fn get_definition(&self) -> Result<&IndexDefinition> {
        let fetch_definition = async || {
            let path =
                format!("{}?flat_settings=true&include_defaults=true", encode_segment(&self.current_index));
            let indices: Value = self.client.get_json(&path).await?;
            Ok(self.requested_definition.clone().inherit_from(&indices[&self.current_index]))
        };
        self.definition.get_or_try_init(fetch_definition).await
    }

    /// `template_aliases` override the aliases that a template would add.
    pub async fn put_index(&self, index: &str, template_aliases: &Aliases) -> Result<()> {
        let definition = self.get_definition().await?;
        // The template's aliases are removed next, which must not wait for the shards to start.
        let query = if template_aliases.is_empty() { "" } else { "?wait_for_active_shards=0" };
        let path = format!("{}{query}", encode_segment(index));
        let put = async |mut body: Value| {
            body["aliases"] = json!(template_aliases);
            self.send_request(Method::Put, &path, Some(&body)).await
        };
        let mut reply = put(definition.build_create_request(&[])).await?;
        // OpenSearch's `cluster.routing.allocation.awareness.balance` rejects an index with no replicas.
        if reply.status == 400 && reply.parse_server_error().kind != ALREADY_EXISTS {
            reply = put(definition.build_create_request(&REPLICA_SETTINGS)).await?;
        }
        // The name is unique to this run, so an existing index was created by an earlier attempt.
        if reply.is_success() || reply.parse_server_error().kind == ALREADY_EXISTS {
            return Ok(());
        }
        Err(Error::failed(format!("cannot create the index `{index}`: {}", reply.parse_server_error()))
            .with_advice("Check its settings and mapping."))
    }
}
