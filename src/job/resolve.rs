//! Converts a job to the types that the lower layers use.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex::Regex;

use super::config::Job;
use crate::document::Projection;
use crate::document::paths::{PathRules, Rule, is_within};
use crate::document::template::Template;
use crate::error::{Error, Result};
use crate::model::records::AliasTopology;
use crate::model::stamp::SharedStamps;
use crate::reconcile::compare::comparison::{Comparison, Versioning};
use crate::report::config::ReportSettings;
use crate::source::SourceCapabilities;
use crate::source::context::JobSettings;
use crate::util::cancellation::Cancellation;
use crate::util::time::format::{TimeFormat, Zone};

impl Job {
    /// `cancellation` interrupts a running `document.transform`.
    pub fn build_comparison(
        &self,
        source: &SourceCapabilities,
        topology: &AliasTopology,
        cancellation: &Cancellation,
    ) -> Result<Comparison> {
        let index_stamps = self.index.to_stamps();
        let (document, catalog, mut paths) = (&self.document, &topology.fields, PathRules::default());
        // An ingest pipeline regenerates its outputs, and could append to a value that a repair preserved.
        let (pipeline_outputs, ignored): (Vec<_>, Vec<_>) = document.ignore.iter().partition(|path| {
            catalog.pipeline_outputs.iter().any(|output| is_within(path, output) || is_within(output, path))
        });
        let opaque_fields =
            Vec::from_iter(BTreeSet::from_iter(document.opaque.iter().chain(&catalog.computed).cloned()));
        paths.add(Rule::Ignored, ignored.into_iter().chain(&opaque_fields));
        paths.add(Rule::Opaque, &opaque_fields);
        paths.add(Rule::Volatile, document.volatile.iter().chain(pipeline_outputs));
        let envelope = document.build_envelope();
        if let Some(envelope) = &envelope {
            let rule = if envelope.can_metadata_collide() { Rule::Metadata } else { Rule::Volatile };
            paths.add(rule, &envelope.metadata_field);
        }
        let to_indexed_path = |field: &String| {
            envelope.as_ref().map_or(field.clone(), |envelope| envelope.get_indexed_path(field))
        };
        let volatile_dates = document.volatile.iter().filter(|path| catalog.date_formats.contains_key(*path));
        let zone = self.parse_time_zone()?;
        let index_dates = self.index.updated_at.iter().chain(volatile_dates).cloned();
        for path in source.time_fields.iter().map(to_indexed_path).chain(index_dates) {
            let format = catalog.date_formats.get(&path).and_then(Option::as_deref);
            paths.add_instant(&path, TimeFormat::new(format, zone));
        }
        let shared_stamps = SharedStamps {
            version: source.has_version && (index_stamps.external || index_stamps.version_field.is_some()),
            updated_at: source.has_updated_at && index_stamps.updated_at_field.is_some(),
        };
        Ok(Comparison {
            projection: Projection {
                skips_non_objects: self.source.skips_non_objects(),
                ..document.build_projection(cancellation)?
            },
            paths,
            index_stamps,
            shared_stamps,
            routing_field: self.index.routing.clone(),
            alias_routing: topology.routing.clone(),
            target: self.parse_target()?,
            alias: topology.name.clone(),
            as_of: source.as_of,
            opaque_fields,
            selected_fields: document.fields.iter().flatten().map(to_indexed_path).collect(),
            literals: self.list_literals(),
            time_styles: Default::default(),
            reports_values: self.report.values,
        })
    }

    pub fn to_source_settings(&self) -> JobSettings<'_> {
        JobSettings {
            document: &self.document,
            index_routing: self.index.routing.as_deref(),
            index_target: self.index.target.as_deref(),
            index_updated_at: self.index.updated_at.as_deref(),
        }
    }

    pub fn to_report_settings(&self) -> ReportSettings {
        ReportSettings {
            job_name: self.name.clone(),
            alias: self.index.alias.clone(),
            run_interval: self.compare.every,
            config: self.report.clone(),
        }
    }

    /// `index.versioning` has no default, because either value damages an index that uses the other.
    pub fn require_versioning(&self) -> Result<Versioning> {
        self.index.versioning.ok_or_else(|| {
            Error::job("index.versioning", "this key is required for writes, but is not set").with_advice(
                "Set it to \"external\" if the live indexer sends the source's version, and otherwise to \"internal\".",
            )
        })
    }

    pub fn ensure_can_repair(&self, source: &SourceCapabilities) -> Result<()> {
        source.staleness_error.clone().map_or(Ok(()), Err)?;
        if self.require_versioning()? == Versioning::External && !source.has_version {
            let cause = "external versioning writes the source's version, but this key is not set";
            return Err(Error::job("source.version", cause)
                .with_advice("Set it to the column or field that holds the version."));
        }
        Ok(())
    }

    pub(super) fn parse_time_zone(&self) -> Result<Option<Zone>> {
        let parse = |name: &String| {
            Zone::parse(name).ok_or_else(|| {
                Error::job("index.time_zone", format!("`{name}` is not a time zone"))
                    .with_advice("Use an IANA name, such as \"Europe/Paris\".")
            })
        };
        self.index.time_zone.as_ref().map(parse).transpose()
    }

    pub(super) fn parse_target(&self) -> Result<Option<Template>> {
        let target = self.index.target.as_deref().map(Template::parse).transpose();
        target.map_err(|error| error.with_key("index.target"))
    }

    /// Returns the string, integer and boolean literals of the transform and of the source's query.
    fn list_literals(&self) -> BTreeSet<String> {
        static LITERAL: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r#""([^"]*)"|'([^']*)'|\b(\d+|true|false)\b"#).expect("the pattern is valid")
        });
        let programs = self.document.transform.as_deref().into_iter().chain(self.source.get_query());
        let literals = programs.flat_map(|text| LITERAL.captures_iter(text));
        literals.map(|literal| literal.extract::<1>().1[0].to_owned()).collect()
    }
}
