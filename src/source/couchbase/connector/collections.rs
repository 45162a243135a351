//! Finds the collections that the connector reads. A job reads one, but the connector may read a whole scope or bucket.

use indexmap::IndexSet;
use itertools::Itertools;

use super::config::{self, ConnectorConfig, Rule};
use super::routes::Routes;
use crate::config::draft::Draft;
use crate::error::{Error, Result};
use crate::source::key_filter::DEFAULT_NAME;

/// A placeholder for any collection that the connector reads but its file does not name.
const UNNAMED_COLLECTION: &str = "unnamed-collection";

/// Returns the scope and the name of each collection that gets jobs.
pub fn select_collections(
    config: &ConnectorConfig,
    rules: &[Rule],
    explicit: &Draft,
) -> Result<IndexSet<(String, String)>> {
    let scope = explicit.get_text("source.scope").unwrap_or(&config.couchbase.scope);
    if let Some(collection) = explicit.get_text("source.collection") {
        let scope = if scope.is_empty() { DEFAULT_NAME } else { scope };
        return Ok([(scope.to_owned(), collection.to_owned())].into());
    }
    let mut collections = list_named_collections(config, rules)?;
    collections.retain(|(other_scope, _)| scope.is_empty() || other_scope == scope);
    if collections.is_empty() {
        let cause = format!("the connector reads the whole scope `{scope}`, but a job reads one collection");
        return Err(
            Error::job("source.collection", cause).with_advice("Pass --bucket BUCKET/SCOPE/COLLECTION.")
        );
    }
    Ok(collections)
}

/// Ignores orphans if `index` may contain documents of another collection. This considers every collection that the
/// connector reads, not only those that the user selected.
pub fn configure_shared_index(
    draft: &mut Draft,
    config: &ConnectorConfig,
    rules: &[Rule],
    (scope, collection): (&str, &str),
    index: &str,
) -> Result<()> {
    let writes_to_index = |scope, name| Routes::new(rules, scope, name).map(|routes| routes.writes_to(index));
    let named_collections = list_named_collections(config, rules)?;
    for (other_scope, other_collection) in &named_collections {
        let is_other = (other_scope.as_str(), other_collection.as_str()) != (scope, collection);
        if is_other && writes_to_index(other_scope, other_collection)? {
            let comment =
                "Other collections are also written to this index, and their documents are not orphans.";
            draft.set_inferred("repair.orphans", "ignore", comment);
            return Ok(());
        }
    }
    // A draft without `source.collection` already has a TODO about the bucket's other collections.
    let has_unnamed_collections =
        config.couchbase.collections.is_empty() && draft.is_explicit("source.collection");
    if has_unnamed_collections
        && (writes_to_index(scope, UNNAMED_COLLECTION)?
            || Routes::new(rules, scope, collection)?.has_rule_for_other_collections(index))
    {
        let todo = "The connector also reads other collections, and its rules send their keys to this index. Change \
                    this only if no other collection has matching keys.";
        draft.set_with_todo("repair.orphans", "ignore", todo);
    }
    Ok(())
}

/// Returns the collections that the connector reads and that its file names.
fn list_named_collections(config: &ConnectorConfig, rules: &[Rule]) -> Result<IndexSet<(String, String)>> {
    let config::Couchbase { scope, collections, .. } = &config.couchbase;
    let mut names = Vec::from_iter(collections.iter().map(String::as_str));
    if names.is_empty() {
        let names_collection =
            |rule: &&Rule| rule.is_qualified && !rule.is_regex && rule.pattern.matches('.').count() > 1;
        names.push("_default._default");
        names.extend(rules.iter().filter(names_collection).map(|rule| rule.pattern.as_str()));
    }
    let split_name = |name: &str| {
        name.split('.').map(String::from).next_tuple().ok_or_else(|| {
            Error::usage(format!("the connector's collection `{name}` has no scope"))
                .with_advice("Write it as scope.collection in couchbase.collections.")
        })
    };
    let mut collections: IndexSet<(String, String)> = names.into_iter().map(split_name).try_collect()?;
    collections.retain(|(other_scope, _)| scope.is_empty() || other_scope == scope);
    Ok(collections)
}
