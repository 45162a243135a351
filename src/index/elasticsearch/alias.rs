//! A resolved alias: its indices, their settings, its filters and its routing.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::http::{Client, Method, Reply, encode_segment};
use crate::error::{Error, Result};
use crate::model::records::AliasTopology;

/// `index.version.created` of OpenSearch 2.9.0. Elasticsearch's numbers are all lower.
const OPENSEARCH_2_9: u64 = 2_090_099 | 0x0800_0000;

#[derive(Clone, Debug, Deserialize)]
pub struct MemberIndex {
    #[serde(default)]
    aliases: BTreeMap<String, AliasEntry>,
    /// Only `_routing`.
    #[serde(default)]
    mappings: Value,
    /// The keys are flat, and the values are strings.
    settings: BTreeMap<String, Value>,
    pub data_stream: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct AliasEntry {
    filter: Option<Value>,
    index_routing: Option<String>,
    search_routing: Option<String>,
    pub is_write_index: Option<bool>,
    is_hidden: Option<bool>,
}

impl MemberIndex {
    pub fn get_setting(&self, key: &str) -> Option<&str> {
        self.settings.get(key)?.as_str()
    }

    pub fn get_numeric_setting(&self, key: &str) -> Option<u64> {
        self.get_setting(key)?.parse().ok()
    }

    pub fn has_replicas(&self) -> bool {
        let counts = ["index.number_of_replicas", "index.number_of_search_replicas"];
        counts.into_iter().any(|key| self.get_numeric_setting(key) > Some(0))
            || self.get_setting("index.auto_expand_replicas").is_some_and(|range| range != "false")
    }

    pub fn needs_routing(&self) -> bool {
        self.mappings["_routing"]["required"] == true
    }
}

#[derive(Clone, Debug)]
pub struct Alias {
    pub name: String,
    pub members: BTreeMap<String, MemberIndex>,
    /// Whether the server sent the `X-Elastic-Product` header.
    pub has_product_header: bool,
}

impl Alias {
    /// `name` may be a concrete index.
    pub async fn resolve(client: &Client, name: &str) -> Result<Self> {
        let fields = "error,*.aliases,*.settings,*.data_stream,*.mappings._routing";
        let path = format!("{}?flat_settings=true&filter_path={fields}", encode_segment(name));
        let reply = client.send_with_retry(Method::Get, &path, None).await?;
        let has_product_header = reply.is_elasticsearch;
        Ok(Self {
            name: name.to_owned(),
            members: check_access(reply, name)?.parse_json()?,
            has_product_header,
        })
    }

    pub fn get_filter(&self, index: &str) -> Option<&Value> {
        self.get_entry(index)?.filter.as_ref()
    }

    /// A query for the alias's documents in `index`, since a search of a concrete index ignores the alias's filter.
    pub fn build_query(&self, index: &str) -> Value {
        self.get_filter(index).map_or(json!({"match_all": {}}), |filter| json!({"bool": {"filter": filter}}))
    }

    /// Whether the server supports the preference `_primary` and search pipelines. This uses the version that
    /// created an index, because reading the server's version needs a cluster privilege.
    pub fn is_from_opensearch_2_9(&self) -> bool {
        self.iterate_numeric_setting("index.version.created").any(|version| version >= OPENSEARCH_2_9)
    }

    pub fn has_replicas(&self) -> bool {
        self.members.values().any(MemberIndex::has_replicas)
    }

    pub fn count_shards(&self) -> u64 {
        self.iterate_numeric_setting("index.number_of_shards").sum()
    }

    fn iterate_numeric_setting(&self, key: &str) -> impl Iterator<Item = u64> {
        self.members.values().filter_map(move |member| member.get_numeric_setting(key))
    }

    /// Whether the alias has a `search_routing`, which limits its searches to some shards.
    pub fn narrows_searches(&self) -> bool {
        self.members
            .keys()
            .filter_map(|index| self.get_entry(index))
            .any(|entry| entry.search_routing.is_some())
    }

    /// The index that a write to this name goes to. `None` if the server would reject the write.
    pub fn find_write_index(&self) -> Option<&String> {
        let is_only_index = self.members.len() == 1;
        let accepts_writes = |index: &&String| {
            self.get_entry(index).and_then(|entry| entry.is_write_index).unwrap_or(is_only_index)
        };
        self.members.keys().find(accepts_writes)
    }

    pub fn get_index_routing(&self, index: &str) -> Option<&String> {
        self.get_entry(index)?.index_routing.as_ref()
    }

    pub fn build_topology(&self) -> Result<AliasTopology> {
        let indices = Vec::from_iter(self.members.keys().cloned());
        let get_routing = |index: &String| self.get_index_routing(index).cloned();
        let Some(first) = indices.first() else { return Err(build_missing_alias_error(&self.name)) };
        if indices.iter().any(|index| get_routing(index) != get_routing(first)) {
            let cause = format!("the alias `{}` has different routings for its indices", self.name);
            return Err(Error::job("index.alias", cause).with_advice("Write one job for each index."));
        }
        let is_write_index =
            |index: &&String| self.get_entry(index).is_some_and(|entry| entry.is_write_index == Some(true));
        Ok(AliasTopology {
            name: self.name.clone(),
            write_index: indices.iter().find(is_write_index).cloned(),
            routing: get_routing(first),
            shard_count: self.count_shards(),
            indices,
            ..AliasTopology::default()
        })
    }

    /// The maximum `size` of one search.
    pub fn get_max_hits(&self) -> usize {
        self.iterate_numeric_setting("index.max_result_window").fold(10_000, u64::min) as usize
    }

    /// The maximum number of ids in one `ids` query. It leaves half of the hits for extra copies.
    pub fn get_max_query_ids(&self) -> usize {
        (self.get_max_hits() / 2).max(1)
    }

    /// Whether both have the same indices, by name and UUID, with the same filter and routing.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.iterate_identity().eq(other.iterate_identity())
    }

    /// Stored ledgers contain a hash of this text, so its format must not change. The type and field names in
    /// it are literals; `Debug` formats only `Option`, `Vec`, strings, booleans and `serde_json::Value`.
    pub fn format_identity(&self, mapping_reply: &Value) -> String {
        let format_entry = |entry: &AliasEntry| {
            let AliasEntry { filter, index_routing, search_routing, is_write_index, is_hidden } = entry;
            format!(
                "Some(AliasEntry {{ filter: {filter:?}, index_routing: {index_routing:?}, search_routing: \
                 {search_routing:?}, is_write_index: {is_write_index:?}, is_hidden: {is_hidden:?} }})"
            )
        };
        let mut members = self.iterate_identity().map(|(index, uuid, entry)| {
            format!("({index:?}, {uuid:?}, {})", entry.map_or("None".to_owned(), format_entry))
        });
        let histories = self.members.values().map(|member| member.get_setting("index.history.uuid"));
        let mut mappings = mapping_reply.clone();
        mappings.sort_all_objects();
        format!("[{}] {:?} {mappings}", members.join(", "), Vec::from_iter(histories))
    }

    fn iterate_identity(&self) -> impl Iterator<Item = (&String, Option<&str>, Option<&AliasEntry>)> {
        self.members
            .iter()
            .map(|(index, member)| (index, member.get_setting("index.uuid"), self.get_entry(index)))
    }

    /// Every alias of this alias's indices, including itself.
    pub fn iterate_entries(&self) -> impl Iterator<Item = (&String, &AliasEntry)> {
        self.members.values().flat_map(|member| &member.aliases)
    }

    pub fn get_entry(&self, index: &str) -> Option<&AliasEntry> {
        self.members.get(index)?.aliases.get(&self.name)
    }
}

fn build_missing_alias_error(name: &str) -> Error {
    Error::job("index.alias", format!("there is no alias or index `{name}`"))
        .with_advice("Run `GET _cat/aliases` to list the aliases.")
}

fn check_access(reply: Reply, name: &str) -> Result<Reply> {
    match reply.status {
        404 if reply.parse_server_error().kind == "index_not_found_exception" => {
            Err(build_missing_alias_error(name))
        }
        401 => Err(Error::job("index.url", "the index refused the credentials (HTTP 401)").with_advice(
            "Check `index.username` and `index.password`, `index.api_key` or `index.cert_file`.",
        )),
        // Elasticsearch and OpenSearch report an exception type. Amazon's gateway does not.
        403 if reply.parse_server_error().kind.is_empty() => {
            Err(Error::job("index.url", "a gateway in front of the index refused the request (HTTP 403)")
                .with_advice(
                    "Check the AWS credentials and `index.aws_region`, or the gateway's access rules.",
                ))
        }
        403 => Err(Error::job("index.alias", format!("the user has no access to `{name}` (HTTP 403)"))
            .with_advice("Grant the user the `read` and `view_index_metadata` privileges on it.")),
        _ => Ok(reply),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_identity_text_is_that_of_ledger_format_1() {
        let entry = json!({"filter": {"terms": {"n": [1, "x", true]}}, "is_write_index": true});
        let members = json!({
            "a-1": {"aliases": {"a": entry}, "settings": {"index.uuid": "u"}},
            "a-2": {"settings": {"index.history.uuid": "h"}},
        });
        let members = serde_json::from_value(members).unwrap();
        let alias = Alias { name: "a".to_owned(), members, has_product_header: true };
        let expected = concat!(
            r#"[("a-1", Some("u"), Some(AliasEntry { filter: Some(Object {"terms": Object {"n": Array [Number(1), "#,
            r#"String("x"), Bool(true)]}}), index_routing: None, search_routing: None, is_write_index: Some(true), "#,
            r#"is_hidden: None })), ("a-2", None, None)] [None, Some("h")] "#,
            r#"{"a-1":{"mappings":{"dynamic":"strict","properties":{}}},"a-2":{"mappings":{}}}"#,
        );
        let mappings =
            json!({"a-2": {"mappings": {}}, "a-1": {"mappings": {"properties": {}, "dynamic": "strict"}}});
        assert_eq!(alias.format_identity(&mappings), expected);
    }
}
