//! Detects field-level and document-level security from the grants that the server reports to the user.

use futures::future::try_join_all;
use serde::Deserialize;
use serde_json::{Value, json};

use super::features::IndexFeatures;
use super::filter::{FieldFilter, list_strings, matches_wildcard};
use crate::error::{Error, Result};
use crate::index::elasticsearch::family::Family;
use crate::index::elasticsearch::http::{Client, Method, encode_segment};
use crate::net::retry::retry_transient;

/// One entry of the user's index privileges.
#[derive(Deserialize)]
pub struct Grant {
    names: Vec<String>,
    privileges: Vec<String>,
    #[serde(default)]
    field_security: Vec<Value>,
    #[serde(default)]
    query: Value,
    /// This grant does not override the restrictions of other grants.
    #[serde(skip)]
    only_restricts: bool,
}

impl IndexFeatures {
    /// Grants are additive, so an unrestricted read grant overrides a restricted one. A grant whose index
    /// pattern is a `/regular expression/` is assumed to restrict, and never to override.
    pub(super) fn apply_grants(&mut self, grants: &[Grant], names: [&String; 2]) {
        let can_read = |grant: &&Grant| grant.privileges.iter().any(|name| name == "read" || name == "all");
        let names_index = |grant: &Grant| {
            grant.names.iter().any(|pattern| names.iter().any(|name| matches_wildcard(pattern, name)))
        };
        let may_apply =
            |grant: &&Grant| names_index(grant) || grant.names.iter().any(|pattern| pattern.starts_with('/'));
        let grants = Vec::from_iter(grants.iter().filter(can_read).filter(may_apply));
        let get_filter = |grant: &&Grant| {
            grant
                .field_security
                .iter()
                .find_map(|fields| FieldFilter::new(&fields["grant"], &fields["except"]))
        };
        let overriding = || grants.iter().filter(|grant| names_index(grant) && !grant.only_restricts);
        if overriding().all(|grant| get_filter(grant).is_some()) {
            self.field_security = grants.iter().find_map(get_filter);
        }
        if overriding().all(|grant| !grant.query.is_null()) {
            self.has_document_security = grants.iter().any(|grant| !grant.query.is_null());
        }
    }
}

/// The user's own grants. Empty if the server does not report them.
pub async fn fetch_grants(client: &Client, family: Family) -> Result<Vec<Grant>> {
    if family == Family::OpenSearch {
        return fetch_opensearch_grants(client).await;
    }
    let parse_grants = |grants: &Value| Vec::<Grant>::deserialize(grants).unwrap_or_default();
    let (status, privileges) = query_security_api(client, "_security/user/_privileges").await?;
    if status != 400 {
        return Ok(parse_grants(&privileges["indices"]));
    }
    // That API rejects an API key with its own roles, but such a key can read its own descriptor.
    let (_, identity) = query_security_api(client, "_security/_authenticate").await?;
    let Some(id) = identity["api_key"]["id"].as_str() else { return Ok(Vec::new()) };
    let (_, mut keys) =
        query_security_api(client, &format!("_security/api_key?id={}", encode_segment(id))).await?;
    let roles = keys.pointer_mut("/api_keys/0/role_descriptors").and_then(Value::as_object_mut);
    let grants = roles.into_iter().flatten().filter_map(|(_, role)| role.get_mut("indices")?.as_array_mut());
    // A role has one `field_security` object, whereas a user's privileges have an array.
    let normalize_grant = |grant: &mut Value| {
        if let Some(fields) = grant.get_mut("field_security") {
            *fields = Value::Array(vec![fields.take()]);
        }
        grant.take()
    };
    Ok(parse_grants(&grants.flatten().map(normalize_grant).collect()))
}

/// With security disabled, Elasticsearch 7 returns HTTP 500, which is not transient.
async fn query_security_api(client: &Client, path: &str) -> Result<(u16, Value)> {
    let reply = retry_transient(|| async {
        let reply = client.send_once(Method::Get, path, None).await?;
        if reply.status == 500 { Ok(reply) } else { reply.fail_if_transient() }
    });
    reply.await.map(|reply| (reply.status, reply.parse_json().unwrap_or_default()))
}

/// A user can list its own roles, but needs access to the security REST API to read them. Returns only the
/// restricting entries, since by default no other role overrides a restriction.
async fn fetch_opensearch_grants(client: &Client) -> Result<Vec<Grant>> {
    let (_, user) = query_security_api(client, "_plugins/_security/authinfo").await?;
    let fetch_role = async |name: String| {
        let path = format!("_plugins/_security/api/roles/{}", encode_segment(&name));
        let (_, roles) = query_security_api(client, &path).await?;
        let permissions = roles[&name]["index_permissions"].as_array().into_iter().flatten();
        Ok::<_, Error>(Vec::from_iter(permissions.filter_map(parse_opensearch_restriction)))
    };
    let roles = try_join_all(list_strings(&user["roles"]).into_iter().map(fetch_role)).await?;
    Ok(roles.into_iter().flatten().collect())
}

/// In `fls`, `~` or `!` marks an excluded field. A masked field is returned as a hash.
fn parse_opensearch_restriction(permission: &Value) -> Option<Grant> {
    let (mut included, mut excluded) = (Vec::new(), Vec::new());
    for pattern in list_strings(&permission["fls"]) {
        match pattern.strip_prefix(['~', '!']) {
            Some(field) => excluded.push(field.to_owned()),
            None => included.push(pattern),
        }
    }
    let masked = list_strings(&permission["masked_fields"]);
    excluded.extend(masked.iter().filter_map(|rule| rule.split("::").next()).map(String::from));
    let hides_fields = !included.is_empty() || !excluded.is_empty();
    let query = permission["dls"].as_str().filter(|query| !query.trim().is_empty());
    (hides_fields || query.is_some()).then(|| Grant {
        names: list_strings(&permission["index_patterns"]),
        privileges: vec!["read".to_owned()],
        field_security: vec![json!({"grant": included, "except": excluded})],
        query: query.into(),
        only_restricts: true,
    })
}
