//! Decides whether the source's relations are known to be current and complete.

use super::state::{CatalogState, RelationState};
use crate::error::Result;
use crate::source::postgres::connection::Server;
use crate::source::postgres::relation::Relation;
use crate::util::text::format_name_list;

/// With this setting, a statement fails instead of being filtered by a policy.
pub const FORBID_ROW_SECURITY: &str = "set local row_security = off";

/// Returns one sentence for each kind of relation that is not on the allow-list. The list has only logged
/// tables that are not the target of a subscription.
pub fn list_limitations(state: &CatalogState) -> Vec<String> {
    let stored = Vec::from_iter(state.relations.values().filter(|relation| !relation.is_view()));
    if stored.is_empty() {
        return vec!["the source reads no table, so the origin of its rows is unknown".to_owned()];
    }
    let mut names_by_reason = indexmap::IndexMap::<String, Vec<&str>>::new();
    for relation in stored {
        let reason = match (relation.kind.as_str(), &relation.subscription) {
            ("r" | "p", None) if relation.is_logged => continue,
            ("r" | "p", None) => "an unlogged table is empty after a crash or a failover".to_owned(),
            (_, Some(name)) => {
                format!("a table in the logical subscription `{name}` may lag behind its publisher")
            }
            ("m", _) => "a materialized view is only as current as its last refresh".to_owned(),
            ("f", _) => {
                "a foreign table's rows come from another system, which may be out of date".to_owned()
            }
            (kind, _) => format!("a relation of kind `{kind}` is not an ordinary table"),
        };
        names_by_reason.entry(reason).or_default().push(&relation.name);
    }
    names_by_reason
        .into_iter()
        .map(|(reason, names)| format!("the source reads {}: {reason}", format_name_list(names)))
        .collect()
}

/// Asks the server whether a policy filters the read. Only the server knows which role applies behind
/// a view or a `security definer` function.
pub async fn find_row_security(
    server: &Server,
    relation: &Relation,
    state: &CatalogState,
) -> Result<Option<String>> {
    let mut secured = Vec::from_iter(state.relations.values().filter(|relation| relation.policies.is_some()));
    if secured.is_empty() {
        return Ok(None);
    }
    let message = match server
        .query_all([(FORBID_ROW_SECURITY, &[]), (&relation.build_sample_evaluation_sql(), &[])])
        .await
    {
        Err(error) if error.is_job() => error.cause,
        other => return other.map(|_| None),
    };
    let is_named = |table: &&RelationState| message.contains(&format!("\"{}\"", table.unqualified_name));
    // The server's message names the table, but another locale may use other quotation marks.
    if secured.iter().any(is_named) {
        secured.retain(is_named);
    }
    let policies = match Vec::from_iter(secured.iter().flat_map(|table| table.policies.iter().flatten())) {
        none if none.is_empty() => "no policy allows `select`".to_owned(),
        names => format!("policy {}", format_name_list(names)),
    };
    Ok(Some(format!(
        "row-level security on {} ({policies}) may hide rows, which then appear to be deleted \
         (grant BYPASSRLS to the role that reads the table; behind a view, that is the view's owner)",
        format_name_list(secured.iter().map(|table| &table.name))
    )))
}
