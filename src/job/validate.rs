//! The checks of a job that need no server.

use humantime::format_duration;

use super::config::Job;
use crate::config::{ensure, validate_name};
use crate::error::{Error, Result};
use crate::reconcile::compare::comparison::Versioning;
use crate::util::cancellation::Cancellation;

impl Job {
    pub(super) fn validate(&self) -> Result<()> {
        // The name and the alias are not quoted, because a misplaced URL may contain a password.
        validate_name(&self.name, 100).map_err(|requirement| Error::job("name", requirement))?;
        let alias = self.index.alias.as_str();
        let is_single_alias = !matches!(alias, "" | "." | "..")
            && !alias.starts_with(['_', '-', '<'])
            && !alias.contains(['*', ',', ':']);
        let cause = "must be one alias or index of this cluster, not a pattern or a list";
        ensure(is_single_alias, "index.alias", cause)?;
        self.validate_limits()?;
        self.validate_paths()?;
        self.source.validate(self.to_source_settings())?;
        self.document.validate()?;
        if self.document.envelope.is_some() && self.index.versioning == Some(Versioning::External) {
            let cause = "\"external\" cannot be used with `document.envelope`, because the connector sends no versions";
            return Err(Error::job("index.versioning", cause)
                .with_advice("Set it to \"internal\", and set `index.version` to \"meta.cas\"."));
        }
        self.report.validate()?;
        self.gate.iter().try_for_each(|gate| gate.parse_template(&self.document).map(drop))?;
        self.cache.iter().try_for_each(|cache| cache.parse_templates(&self.document).map(drop))?;
        self.document.build_projection(&Cancellation::default())?;
        self.parse_target()?;
        self.parse_time_zone().map(drop)
    }

    fn validate_limits(&self) -> Result<()> {
        let (sample, max_share) = (self.compare.sample, self.repair.max_share);
        let cause = format!("must be a ratio greater than 0 and at most 1, such as 0.01, got {sample}");
        ensure(sample > 0.0 && sample <= 1.0, "compare.sample", cause)?;
        let cause = format!("must be a ratio between 0 and 1, such as 0.10, got {max_share}");
        ensure((0.0..=1.0).contains(&max_share), "repair.max_share", cause)?;
        for (key, duration) in [("compare.every", self.compare.every), ("repair.lease", self.repair.lease)] {
            let cause = format!("must be at least \"1s\", got \"{}\"", format_duration(duration));
            ensure(duration.as_secs() > 0, key, cause)?;
        }
        Ok(())
    }

    fn validate_paths(&self) -> Result<()> {
        let document = &self.document;
        if document.fields.as_ref().is_some_and(Vec::is_empty) {
            return Err(Error::job("document.fields", "the list is empty")
                .with_advice("List the indexed fields, or remove the key to index all fields."));
        }
        for (key, paths) in [
            ("document.fields", document.fields.as_deref().unwrap_or_default()),
            ("document.ignore", &document.ignore),
            ("document.volatile", &document.volatile),
            ("document.opaque", &document.opaque),
        ] {
            let is_invalid = |path: &&String| path.contains('*') || path.split('.').any(str::is_empty);
            if let Some(path) = paths.iter().find(is_invalid) {
                return Err(Error::job(key, format!("`{path}` is not a valid field path"))
                    .with_advice("Use a dotted path with no wildcard, such as `price.amount`."));
            }
        }
        Ok(())
    }
}
