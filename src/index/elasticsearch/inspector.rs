//! Implements [`IndexConnector`] and [`IndexInspector`].

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use itertools::Itertools;
use serde_json::{Value, json};

use super::config::IndexConfig;
use super::connection::Elasticsearch;
use super::family::Family;
use super::http::{Method, encode_segment};
use super::read::point_in_time::PointInTime;
use super::write::bulk::{BulkWriter, classify_failure};
use super::write::state::STATE_INDEX;
use crate::document::config::DocumentConfig;
use crate::error::{Error, Result};
use crate::index::incompatibility::Incompatibility;
use crate::index::inspector::{IndexConnector, IndexInspector};
use crate::index::mapping::Mapping;
use crate::model::diagnosis::{Diagnosis, Level};
use crate::model::records::{IndexLocation, Revision, Write, WriteCondition, WriteResult};
use crate::util::text::format_name_list;

const WRITE_BLOCKS: [&str; 3] =
    ["index.blocks.write", "index.blocks.read_only", "index.blocks.read_only_allow_delete"];
const UNUSED_ID: &str = "trueup-check";
const IMPOSSIBLE_REVISION: Revision = Revision { seq_no: i64::MAX, primary_term: i64::MAX };

#[async_trait]
impl IndexConnector for IndexConfig {
    async fn connect(&self, document: &DocumentConfig) -> Result<Box<dyn IndexInspector>> {
        Ok(Box::new(Elasticsearch::connect(self).await?.with_document(document)))
    }

    fn with_index_name(&self, name: &str) -> Arc<dyn IndexConnector> {
        Arc::new(Self {
            alias: name.to_owned(),
            write_alias: None,
            version: None,
            updated_at: None,
            routing: None,
            target: None,
            pipeline: None,
            ..self.clone()
        })
    }

    fn has_routing_field(&self) -> bool {
        self.routing.is_some()
    }
}

#[async_trait]
impl IndexInspector for Elasticsearch {
    fn product_name(&self) -> &'static str {
        self.family.into()
    }

    fn mappings(&self) -> &BTreeMap<String, Mapping> {
        &self.inspection.mappings
    }

    fn incompatibilities(&self) -> &[Incompatibility] {
        &self.compatibility.incompatibilities
    }

    fn list_slow_stamp_fields(&self) -> Vec<(&str, &'static str)> {
        let slow_fields =
            self.iterate_stamp_fields().filter(|(field, types)| !self.has_doc_values(field, types));
        slow_fields.map(|(field, types)| (field, types[0])).collect()
    }

    /// Of several, it returns the one that shares the longest prefix with the job's alias: `X-write` for `X-read`.
    fn find_write_alias(&self) -> Option<String> {
        if self.alias.find_write_index().is_some() {
            return None;
        }
        let count_shared_bytes =
            |name: &&String| name.bytes().zip(self.alias.name.bytes()).take_while(|(a, b)| a == b).count();
        let candidates = self.alias.iterate_entries().filter(|(_, entry)| entry.is_write_index == Some(true));
        candidates.map(|(name, _)| name).max_by_key(count_shared_bytes).cloned()
    }

    fn format_identity(&self) -> String {
        self.alias.format_identity(&self.inspection.mapping_reply)
    }

    async fn check_scan_access(&self) -> Result<()> {
        if let Some(shard) = self.primaries.list_shards().await?.first() {
            PointInTime::open(&self.primaries, self.family, shard).await?.close(&self.client).await;
        }
        Ok(())
    }

    async fn check_write_access(&self) -> Result<Diagnosis> {
        let writer = self.create_writer()?;
        let blocked = self.alias.members.iter().find_map(|(index, member)| {
            Some((index, WRITE_BLOCKS.into_iter().find(|block| member.get_setting(block) == Some("true"))?))
        });
        if let Some((index, block)) = blocked {
            let cause = format!("`{index}` rejects all writes because `{block}` is true");
            let statement = format!("PUT /{}/_settings {}", encode_segment(index), json!({block: null}));
            return Ok(diagnose_audit_only(cause, "Remove the block.").with_fix_statement(Some(statement)));
        }
        match self.query_write_privileges().await? {
            Some(diagnosis) => Ok(diagnosis),
            None => self.test_no_op_delete(&writer).await,
        }
    }
}

impl Elasticsearch {
    /// `None` unless the server is Elasticsearch with security enabled.
    async fn query_write_privileges(&self) -> Result<Option<Diagnosis>> {
        if self.family != Family::Elasticsearch {
            return Ok(None);
        }
        let path = format!("{STATE_INDEX}/_doc/{UNUSED_ID}");
        let state_reply = self.client.send_with_retry(Method::Get, &path, None).await?;
        let has_state_index = state_reply.status == 404 && state_reply.parse_server_error().kind.is_empty();
        let privileges = ["read", "index", "delete"];
        let state_privileges = privileges.into_iter().chain((!has_state_index).then_some("create_index"));
        let write_name = self.topology.write_alias.as_ref().unwrap_or(&self.topology.name);
        let request = json!({"index": [
            {"names": self.topology.indices, "privileges": privileges},
            {"names": [write_name], "privileges": ["create_doc"]},
            {"names": [STATE_INDEX], "privileges": Vec::from_iter(state_privileges)},
        ]});
        let reply = self.client.post_once("_security/user/_has_privileges", &request).await?;
        let reply: Value = reply.parse_json().unwrap_or_default();
        let Some(indices) = reply["index"].as_object() else { return Ok(None) };
        let describe_missing = |(index, privileges): (&String, &Value)| {
            let missing = privileges.as_object()?.iter().filter(|(_, is_granted)| **is_granted != true);
            let names = missing.map(|(name, _)| format!("`{name}`")).join(", ");
            (!names.is_empty()).then(|| format!("{names} on `{index}`"))
        };
        let missing = indices.iter().filter_map(describe_missing).join(", and ");
        Ok(Some(if missing.is_empty() {
            let indices = format_name_list(self.iterate_written_indices());
            Diagnosis::ok("repair", format!("the user may write to {indices} (reported by the security API)"))
        } else {
            diagnose_audit_only(format!("the user lacks {missing}"), "Grant these privileges.")
        }))
    }

    /// The server checks the privilege before the condition. Unlike a write, a delete that is conditional
    /// on a revision runs no pipeline, maps no field and creates no index.
    async fn test_no_op_delete(&self, writer: &BulkWriter) -> Result<Diagnosis> {
        let build_delete = |index: &str| Write {
            id: UNUSED_ID.to_owned(),
            location: IndexLocation { index: index.to_owned(), routing: Some(UNUSED_ID.to_owned()) },
            through_alias: false,
            condition: WriteCondition::Unchanged(IMPOSSIBLE_REVISION),
            body: None,
        };
        let deletes = Vec::from_iter(self.iterate_written_indices().map(build_delete));
        let (results, mut tested) = (writer.send_writes(&deletes).await, Vec::new());
        for (index, result) in self.iterate_written_indices().zip(results) {
            // The first repair creates the state index.
            if index == STATE_INDEX && result.as_ref().is_err_and(|error| error.status == 404) {
                continue;
            }
            match result.unwrap_or_else(classify_failure) {
                WriteResult::Conflict | WriteResult::Applied(_) => tested.push(index),
                WriteResult::Rejected(reason) | WriteResult::Blocked(reason) => {
                    let cause = format!("`{index}` rejects this user's writes ({reason})");
                    return Ok(diagnose_audit_only(cause, "Grant the user the `write` privilege on it."));
                }
                WriteResult::Retryable(reason) | WriteResult::Unknown(reason) => {
                    return Err(Error::failed(format!("cannot test a delete on `{index}`: {reason}")));
                }
            }
        }
        let message = format!(
            "the user may delete from {} (tested with a no-op delete); the privileges to index documents \
             and to create `{STATE_INDEX}` were not tested",
            format_name_list(tested)
        );
        Ok(Diagnosis::ok("repair", message))
    }

    fn iterate_written_indices(&self) -> impl Iterator<Item = &str> {
        self.topology.indices.iter().map(String::as_str).chain([STATE_INDEX])
    }
}

fn diagnose_audit_only(cause: String, advice: &str) -> Diagnosis {
    Diagnosis::new(Level::AuditOnly, "repair", cause).with_advice(advice)
}
