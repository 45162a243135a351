//! The list of sources. No other module outside a source's own names it.

use std::borrow::Cow;
use std::ops::Deref;
use std::sync::Arc;

use itertools::Itertools;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Value, json};

use super::config::SourceConfig;
use super::kind::{InitArguments, InitOption, InitOptionValues, JobKeys, SourceKind};
use crate::config::suggestion::suggest_name;
use crate::error::{Error, Result};

macro_rules! register_sources {
    ($($feature:literal => $kind:expr,)*) => {
        /// Includes the kinds whose Cargo feature is disabled.
        const KIND_NAMES: &[&str] = &[$($feature),*];
        const KINDS: &[&SourceKind] = &[$(#[cfg(feature = $feature)] &$kind),*];
    };
}

// `init` selects the first kind that accepts an address.
register_sources! {
    "couchbase" => super::couchbase::kind::KIND,
    "postgres" => super::postgres::kind::KIND,
    "file" => super::file::kind::KIND,
}

/// The kinds that are compiled in.
pub fn list_kinds() -> impl Iterator<Item = &'static SourceKind> {
    KINDS.iter().copied()
}

/// `name` is the job's `source.kind`.
pub fn find_kind(name: Option<&str>) -> Result<&'static SourceKind> {
    let Some(name) = name else {
        let names = list_kinds().map(|kind| format!("\"{}\"", kind.name)).join(" or ");
        return Err(
            Error::job("source", "the section has no `kind`").with_advice(format!("Add kind = {names}."))
        );
    };
    list_kinds().find(|kind| kind.name == name).ok_or_else(|| match KIND_NAMES.contains(&name) {
        true => {
            Error::job("source.kind", format!("this build of trueup does not include the source `{name}`"))
                .with_advice(format!("Build trueup with the Cargo feature `{name}`."))
        }
        false => Error::job("source.kind", format!("unknown value `{name}`"))
            .with_advice(suggest_name(name, list_kinds().map(|kind| kind.name))),
    })
}

pub fn list_schemes_with_user() -> Vec<&'static str> {
    list_kinds().flat_map(|kind| kind.schemes_with_user).copied().collect()
}

/// The options of all kinds, unique by name, without the importers' options.
pub fn list_init_options() -> Vec<&'static InitOption> {
    list_kinds().flat_map(|kind| kind.init_options).unique_by(|option| option.name).collect()
}

/// The options that cannot be combined with `option`: its declared conflicts, and each option that belongs
/// only to other kinds.
pub fn list_conflicts(option: &InitOption) -> Vec<&'static str> {
    let list_names = |kind: &'static SourceKind| {
        let importer_option = kind.importer.as_ref().map(|importer| &importer.option);
        Vec::from_iter(kind.init_options.iter().chain(importer_option).map(|option| option.name))
    };
    let (own, others): (Vec<_>, Vec<_>) =
        list_kinds().map(list_names).partition(|names| names.contains(&option.name));
    let compatible = own.concat();
    let foreign = others.into_iter().flatten().filter(|name| !compatible.contains(name));
    foreign.chain(option.conflicts_with.iter().copied()).unique().collect()
}

/// Selects the kind for an address, and returns the `[source]` keys that `arguments` set.
pub fn resolve_source_keys(arguments: &InitArguments<'_>) -> Result<JobKeys> {
    for kind in list_kinds() {
        let Some(address_keys) = (kind.resolve_address)(arguments)? else { continue };
        let is_supported = |name: &str| kind.init_options.iter().any(|option| option.name == name);
        if let Some(name) = arguments.options.keys().find(|name| !is_supported(name)) {
            let advice =
                match kind.init_options.iter().map(|option| format!("--{}", option.name)).join(" or ") {
                    flags if flags.is_empty() => format!("Remove --{name}."),
                    flags => format!("Use {flags}."),
                };
            let cause = format!("--{name} does not apply to this source ({})", kind.display_name);
            return Err(Error::job("source.url", cause).with_advice(advice));
        }
        let kind_key = vec![("source.kind", kind.name.to_owned())];
        return Ok([kind_key, address_keys, list_option_keys(arguments.options)].concat());
    }
    // The address is not quoted, because it may contain a password.
    let expected = list_kinds().map(|kind| kind.address_help).join(", or ");
    Err(Error::job("source.url", "the address is not that of a supported source")
        .with_advice(format!("Give {expected}.")))
}

/// The job keys that `values` set.
pub fn list_option_keys(values: &InitOptionValues) -> JobKeys {
    let list_keys = |option: &'static InitOption| {
        let segments = values.get(option.name)?.splitn(option.keys.len(), '/');
        Some(option.keys.iter().copied().zip(segments.map(str::to_owned)))
    };
    list_init_options().into_iter().filter_map(list_keys).flatten().collect()
}

/// A `[source]` section of any kind.
#[derive(Clone, Debug)]
pub struct AnySourceConfig {
    pub kind: &'static SourceKind,
    pub config: Arc<dyn SourceConfig>,
}

impl Deref for AnySourceConfig {
    type Target = dyn SourceConfig;

    fn deref(&self) -> &Self::Target {
        &*self.config
    }
}

impl JsonSchema for AnySourceConfig {
    fn schema_name() -> Cow<'static, str> {
        "SourceConfig".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let build_variant = |kind: &SourceKind| {
            let mut schema = (kind.build_schema)(generator).to_value();
            schema["properties"]["kind"] = json!({"type": "string", "const": kind.name});
            let required = schema["required"].as_array().into_iter().flatten().cloned();
            schema["required"] = Value::from_iter([json!("kind")].into_iter().chain(required));
            schema
        };
        json_schema!({"description": "The source of truth.", "oneOf": Vec::from_iter(list_kinds().map(build_variant))})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_is_registered_under_its_own_name() {
        assert!(list_kinds().all(|kind| KIND_NAMES.contains(&kind.name)));
        for name in KIND_NAMES {
            match find_kind(Some(name)) {
                Ok(kind) => assert_eq!(kind.name, *name),
                Err(error) => {
                    assert!(error.to_string().contains(&format!("Cargo feature `{name}`")), "{error}")
                }
            }
        }
    }

    #[test]
    #[cfg(all(feature = "couchbase", feature = "postgres"))]
    fn an_option_conflicts_with_the_options_of_other_kinds() {
        let conflicts =
            list_init_options().into_iter().map(|option| (option.name, list_conflicts(option).join(" ")));
        let expected = [
            ("bucket", "table query"),
            ("table", "bucket from-connector query"),
            ("query", "bucket from-connector table"),
        ];
        assert_eq!(Vec::from_iter(conflicts), expected.map(|(name, conflicts)| (name, conflicts.to_owned())));
    }
}
