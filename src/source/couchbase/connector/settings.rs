//! Translates the connector's settings to the keys of a job.

use indexmap::IndexSet;
use itertools::Itertools;

use super::config::{self, Connection, ConnectorConfig, DocumentStructure, Rule};
use super::routes::Selection;
use crate::config::draft::Draft;
use crate::error::{Error, Result};
use crate::reconcile::compare::comparison::Versioning;
use crate::source::key_filter::DEFAULT_NAME;
use crate::util::text::format_name_list;

pub fn configure_source(
    draft: &mut Draft,
    config: &ConnectorConfig,
    scope: &str,
    collection: &str,
) -> Result<()> {
    let config::Couchbase { connection, bucket, network, collections, .. } = &config.couchbase;
    // Without the suffix `=kv`, a port belongs to the management service. trueup connects to the key-value service.
    let mut hosts = connection.hosts.iter().map(|host| {
        host.strip_suffix("=kv").unwrap_or_else(|| strip_port(host.split('=').next().unwrap_or(host)))
    });
    let hosts = hosts.join(",");
    let scheme = if connection.secure_connection { "couchbases" } else { "couchbase" };
    draft.set_imported("source.kind", "couchbase");
    let mut url = if hosts.contains("://") { hosts } else { format!("{scheme}://{hosts}") };
    if !matches!(network.as_str(), "" | "auto") && !url.contains('?') {
        url = format!("{url}?network={network}");
    }
    configure_connection(draft, "source", connection, &url)?;
    draft.set_imported("source.rejection_index", &config.elasticsearch.rejection_log.index);
    draft.set_imported("source.bucket", bucket.as_deref().unwrap_or("default"));
    if (scope, collection) != (DEFAULT_NAME, DEFAULT_NAME) || draft.is_explicit("source.collection") {
        draft.set_imported("source.scope", scope);
        draft.set_imported("source.collection", collection);
    } else if collections.is_empty() {
        let todo = "The connector reads every collection, but this job reads only the default one. If the documents \
                    are in another collection, set its name and its scope.";
        draft.add_todo("source.collection", DEFAULT_NAME, todo);
    }
    Ok(())
}

pub fn configure_index(draft: &mut Draft, config: &ConnectorConfig, index: &str) -> Result<()> {
    let config::Elasticsearch { connection, aws, elastic_cloud, .. } = &config.elasticsearch;
    let scheme = if connection.secure_connection { "https" } else { "http" };
    let is_cloud_service = elastic_cloud.enabled || !aws.region.is_empty();
    let format_url = |host: &String| {
        let host = host.trim_end_matches('/');
        let needs_port = !is_cloud_service && strip_port(host) == host && !host.contains("${");
        let port = if needs_port { ":9200" } else { "" };
        if host.contains("://") { format!("{host}{port}") } else { format!("{scheme}://{host}{port}") }
    };
    let url = connection.hosts.iter().map(format_url).join(",");
    if aws.region.is_empty() {
        // The connector sends its password as the API key.
        if elastic_cloud.enabled && !draft.is_explicit("index.username") {
            draft.set_imported("index.api_key", "${INDEX_API_KEY}");
        }
        configure_connection(draft, "index", connection, &url)?;
    } else {
        draft.set_imported("index.url", &url);
        draft.set_imported("index.aws_region", &aws.region);
    }
    draft.set_inferred("index.alias", index, "");
    let comment = "The connector does not send external versions.";
    draft.set_inferred("index.versioning", Versioning::Internal.to_string(), comment);
    Ok(())
}

/// The connector stores each password in a separate TOML file, which is neither read nor copied.
fn configure_connection(draft: &mut Draft, section: &str, connection: &Connection, url: &str) -> Result<()> {
    let key = |name: &str| format!("{section}.{name}");
    if connection.hosts.is_empty() && !draft.is_explicit(&key("url")) {
        let error = Error::job(&key("url"), "the connector's `hosts` is empty");
        return Err(error.with_advice("Pass the server's URL."));
    }
    // `set_imported` treats a URL with a query as a secret, but a network name is not secret.
    match url.split_once("?network=") {
        Some((_, network)) if !url.contains(['@', '$']) && !network.contains(['&', '=']) => {
            draft.set_inferred(&key("url"), url, "");
        }
        _ => draft.set_imported(&key("url"), url),
    }
    if connection.client_certificate.is_enabled {
        let todo = "The connector uses a client certificate from a key store. Export the certificate and its private \
                    key as PEM, and set `cert_file` and `key_file`.";
        draft.add_todo(&key("cert_file"), "client.pem", todo);
    } else if !connection.username.is_empty() && !draft.is_explicit(&key("api_key")) {
        draft.set_imported(&key("username"), &connection.username);
        draft.set_imported(&key("password"), &format!("${{{}_PASSWORD}}", section.to_uppercase()));
    }
    let ca_path = connection.path_to_ca_certificate.as_str();
    if connection.secure_connection && ca_path.is_empty() {
        draft.add_example(&key("ca_file"), "ca.pem", "The server's CA, if the system does not trust it.");
    } else if connection.secure_connection {
        let todo = "This path is from the connector. In a job, a relative path is resolved against the job file's \
                    directory.";
        draft.set_with_todo(&key("ca_file"), ca_path, todo);
    }
    Ok(())
}

fn strip_port(host: &str) -> &str {
    host.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map_or(host, |(host, _)| host)
}

pub fn configure_key_filter(draft: &mut Draft, selection: Selection) {
    let Selection { prefix, regex, exclude_regex, transform } = selection;
    let transform_comment = "The connector's rules. The first rule that matches a key selects its index.";
    for (key, value, comment) in [
        ("source.key_prefix", prefix, ""),
        ("source.key_regex", regex, ""),
        ("source.exclude_key_regex", exclude_regex, "An earlier rule of the connector matches these keys."),
        ("document.transform", transform, transform_comment),
    ] {
        if let Some(value) = value {
            draft.set_inferred(key, value, comment);
        }
    }
}

pub fn configure_envelope(draft: &mut Draft, structure: &DocumentStructure) {
    draft.set_inferred("document.envelope", "couchbase-connector", "");
    let metadata_field = structure.metadata_field_name.as_str();
    if metadata_field.is_empty() {
        let comment = "Without metadata, the index does not store the CAS, so every run reads all content.";
        draft.set_inferred("document.metadata_field", "", comment);
    } else {
        if metadata_field != "meta" {
            draft.set_inferred("document.metadata_field", metadata_field, "");
        }
        draft.set_inferred("index.version", format!("{metadata_field}.cas"), "");
    }
    if structure.document_content_at_top_level {
        draft.set_inferred("document.content_at_top_level", true, "");
    }
    if structure.wrap_counters {
        draft.set_inferred("document.wrap_counters", true, "");
    }
}

/// The connector sets the pipeline, the routing and `ignoreDeletes` per rule, but a job has one value for each.
/// `rules` is not empty.
pub fn configure_rule_options(draft: &mut Draft, rules: &[&Rule]) {
    configure_pipeline(draft, &rules.iter().map(|rule| rule.pipeline.as_str()).collect());
    configure_routing(draft, &rules.iter().map(|rule| rule.routing.as_str()).collect());
    if rules.iter().all(|rule| rule.ignores_deletes) {
        let comment = "The connector sets ignoreDeletes, so orphans are expected.";
        draft.set_inferred("repair.orphans", "ignore", comment);
    } else if rules.iter().any(|rule| rule.ignores_deletes) {
        let todo = "Only some of this index's rules set ignoreDeletes, so this also hides the orphans of the other rules.";
        draft.set_with_todo("repair.orphans", "ignore", todo);
    }
}

/// An empty name in `pipelines` represents the rules without a pipeline.
fn configure_pipeline(draft: &mut Draft, pipelines: &IndexSet<&str>) {
    let Some(&pipeline) = pipelines.iter().find(|name| !name.is_empty()) else { return };
    if pipelines.len() == 1 {
        draft.set_inferred("index.pipeline", pipeline, "");
    } else {
        let todo = "The rules for this index use different pipelines. Write one job for each rule.";
        draft.add_todo("index.pipeline", pipeline, todo);
    }
    let todo = "List the fields that the pipeline adds. `trueup check` reports them.";
    draft.add_todo("document.ignore", vec!["indexed_at"], todo);
}

/// An empty JSON pointer in `routings` represents the rules without routing.
fn configure_routing(draft: &mut Draft, routings: &IndexSet<&str>) {
    let pointers = Vec::from_iter(routings.iter().filter(|pointer| !pointer.is_empty()));
    let Some(pointer) = pointers.first() else { return };
    let names =
        Vec::from_iter(pointer.split('/').skip(1).map(|name| name.replace("~1", "/").replace("~0", "~")));
    let has_array_index = names.iter().any(|name| name.parse::<usize>().is_ok());
    if pointers.len() > 1 || has_array_index {
        let todo = format!(
            "The connector routes by {}. Compute the routing value in `transform`, and set its field here.",
            format_name_list(pointers)
        );
        draft.add_todo("index.routing", "routing_key", todo);
    } else if routings.len() > 1 {
        let todo = "Only some of this index's rules route by this field. This setting is correct only if the \
                    documents of the other rules do not have the field.";
        draft.set_with_todo("index.routing", names.join("."), todo);
    } else {
        draft.set_inferred("index.routing", names.join("."), "");
    }
}
