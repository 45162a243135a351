//! The settings in the connector's TOML file that affect a job. Other keys are ignored.

use std::path::Path;

use serde::Deserialize;

use super::java_regex::translate_regex;
use crate::error::{Error, Result};
use crate::util::text;

const WRONG_FILE_ADVICE: &str =
    "Check that this is the configuration file of Couchbase's Elasticsearch connector.";

#[derive(Deserialize)]
pub struct ConnectorConfig {
    pub couchbase: Couchbase,
    pub elasticsearch: Elasticsearch,
}

/// In all of these types, an empty string means that the key is not set.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Connection {
    pub hosts: Vec<String>,
    pub username: String,
    pub secure_connection: bool,
    pub path_to_ca_certificate: String,
    pub client_certificate: ClientCertificate,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ClientCertificate {
    #[serde(rename = "use")]
    pub is_enabled: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Couchbase {
    #[serde(flatten)]
    pub connection: Connection,
    pub bucket: Option<String>,
    /// `auto`, or the name of a set of alternate addresses.
    pub network: String,
    pub scope: String,
    /// Each has the form `scope.collection`.
    pub collections: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Elasticsearch {
    #[serde(flatten)]
    pub connection: Connection,
    pub aws: Aws,
    pub elastic_cloud: ElasticCloud,
    pub rejection_log: RejectionLog,
    pub doc_structure: DocumentStructure,
    type_defaults: TypeDefinition,
    #[serde(rename = "type")]
    types: Vec<TypeDefinition>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Aws {
    pub region: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ElasticCloud {
    pub enabled: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct RejectionLog {
    pub index: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DocumentStructure {
    pub metadata_field_name: String,
    pub document_content_at_top_level: bool,
    pub wrap_counters: bool,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct TypeDefinition {
    prefix: Option<String>,
    regex: Option<String>,
    index: Option<String>,
    pipeline: Option<String>,
    routing: Option<String>,
    ignore: Option<bool>,
    ignore_deletes: Option<bool>,
    match_on_qualified_key: Option<bool>,
}

/// One `[[elasticsearch.type]]`, with the defaults filled in.
#[derive(Clone, Debug, Default)]
pub struct Rule {
    /// The position in the file, starting at 1.
    pub number: usize,
    pub pattern: String,
    /// If false, the pattern is a prefix.
    pub is_regex: bool,
    /// Whether the pattern is matched against `scope.collection.key`.
    pub is_qualified: bool,
    pub index: String,
    pub pipeline: String,
    /// A JSON pointer into the Couchbase document.
    pub routing: String,
    pub is_ignored: bool,
    pub ignores_deletes: bool,
}

impl ConnectorConfig {
    /// Errors never quote a line of the file, which may contain a secret.
    pub fn read(path: &Path) -> Result<Self> {
        let text = text::read_text_file(path).map_err(|error| {
            Error::usage(format!("cannot read {}: {error}", path.display())).with_advice(WRONG_FILE_ADVICE)
        })?;
        let get_variable =
            |name: &str| std::env::vars_os().find(|(key, _)| key == name)?.1.into_string().ok();
        let text = substitute_variables(&text, get_variable);
        toml::from_str(&text).map_err(|error| {
            let line_number = error.span().map(|span| text::get_line_number(&text, span.start));
            let value =
                line_number.and_then(|number| Some(text.lines().nth(number - 1)?.split_once('=')?.1.trim()));
            let variable = value.filter(|value| value.starts_with("${")).and_then(find_variable);
            let advice = variable.map_or(WRONG_FILE_ADVICE.to_owned(), format_variable_advice);
            let line = line_number.map(|number| format!(", line {number}")).unwrap_or_default();
            Error::usage(format!("{}{line}: {}", path.display(), error.message())).with_advice(advice)
        })
    }

    pub fn resolve_rules(&self) -> Result<Vec<Rule>> {
        let defaults = &self.elasticsearch.type_defaults;
        let resolve_rule = |(definition, number): (&TypeDefinition, usize)| {
            let ((Some(pattern), None) | (None, Some(pattern))) = (&definition.prefix, &definition.regex)
            else {
                return Err(build_rule_error(number, "it must have exactly one of `prefix` and `regex`")
                    .with_advice("Set one of them, and remove the other."));
            };
            let mut rule = Rule {
                number,
                pattern: pattern.clone(),
                is_regex: definition.regex.is_some(),
                is_qualified: definition.match_on_qualified_key.or(defaults.match_on_qualified_key)
                    == Some(true),
                index: definition.index.clone().or(defaults.index.clone()).unwrap_or_default(),
                pipeline: definition.pipeline.clone().or(defaults.pipeline.clone()).unwrap_or_default(),
                routing: definition.routing.clone().or(defaults.routing.clone()).unwrap_or_default(),
                is_ignored: definition.ignore.or(defaults.ignore) == Some(true),
                ignores_deletes: definition.ignore_deletes.or(defaults.ignore_deletes) == Some(true),
            };
            let texts = [pattern, &rule.index, &rule.pipeline, &rule.routing];
            if let Some(name) = texts.into_iter().find_map(|text| find_variable(text)) {
                return Err(build_rule_error(number, &format!("it uses the unset variable {name}"))
                    .with_advice(format_variable_advice(name)));
            }
            if rule.is_regex {
                rule.pattern = translate_regex(pattern).ok_or_else(|| build_regex_error(number))?;
            }
            Ok(rule)
        };
        self.elasticsearch.types.iter().zip(1..).map(resolve_rule).collect()
    }
}

fn format_variable_advice(name: &str) -> String {
    format!("Set the environment variable {name} to the value that the connector uses.")
}

pub fn build_rule_error(number: usize, cause: &str) -> Error {
    Error::usage(format!("the connector's [[elasticsearch.type]] number {number}: {cause}"))
}

pub fn build_regex_error(number: usize) -> Error {
    build_rule_error(number, r"its regex is invalid, or uses look-around, a back-reference, \h, \v or (?U), which trueup does not support")
        .with_advice("Rewrite the regex in a copy of the file.")
}

/// Replaces `${NAME}` and `${NAME:default}`, as the connector does before it parses the TOML. `$${` is the escape
/// for `${`, and a variable with neither a value nor a default is left unchanged.
fn substitute_variables(mut rest: &str, get_variable: impl Fn(&str) -> Option<String>) -> String {
    let mut text = String::new();
    while let Some((before, after)) = rest.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            (text, rest) = (text + before + "${", after);
            continue;
        }
        let Some((reference, after)) = after.split_once('}') else { break };
        let (name, default) =
            reference.split_once(':').map_or((reference, None), |(name, text)| (name, Some(text)));
        let value =
            get_variable(name).or(default.map(String::from)).unwrap_or_else(|| format!("${{{reference}}}"));
        (text, rest) = (text + before + &value, after);
    }
    text + rest
}

/// Returns the name in the first `${NAME}` of `text`.
fn find_variable(text: &str) -> Option<&str> {
    let (name, _) = text.split_once("${")?.1.split_once('}')?;
    name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_').then_some(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_overrides_the_default_and_an_unknown_variable_is_unchanged() {
        let get_variable = |name: &str| (name == "SET").then(|| "1".to_owned());
        let text = substitute_variables(
            "${SET} ${SET:2} ${UNSET:db:8091} [${UNSET:}] ${UNSET} $${SET} ${",
            get_variable,
        );
        assert_eq!(text, "1 1 db:8091 [] ${UNSET} ${SET} ${");
    }
}
