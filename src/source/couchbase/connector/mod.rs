//! Drafts one job for each index that Couchbase's Elasticsearch connector writes, from its configuration file alone.

mod collections;
mod config;
mod index_name;
mod java_regex;
mod key_pattern;
mod routes;
mod settings;

use std::path::Path;

use indexmap::IndexSet;
use itertools::Itertools;

use crate::config::draft::{Draft, derive_job_name};
use crate::error::{Error, Result};
use crate::source::kind::ImportedJobs;
use collections::{configure_shared_index, select_collections};
use config::ConnectorConfig;
use routes::Routes;

/// `explicit` has the keys that the user set, which override the file. If `aliases` is not empty, only those
/// indices get a job. An index whose name the connector derives from the keys must be in `aliases`.
pub fn import_jobs(path: &Path, explicit: &Draft, aliases: &[String]) -> Result<ImportedJobs> {
    let config = ConnectorConfig::read(path)?;
    let rules = config.resolve_rules()?;
    let collections = select_collections(&config, &rules, explicit)?;
    let routes: Vec<_> =
        collections.iter().map(|(scope, name)| Routes::new(&rules, scope, name)).try_collect()?;
    let mut indices = IndexSet::<_>::from_iter(aliases.iter().map(String::as_str));
    let (mut jobs, mut notes) = (Vec::new(), Vec::new());
    if aliases.is_empty() {
        indices.extend(routes.iter().flat_map(Routes::list_named_indices));
        let rule_numbers = routes.iter().flat_map(Routes::list_capturing_rules).map(|rule| rule.number);
        notes.extend(rule_numbers.unique().map(|number| {
            format!("rule {number} derives the index name from the key. To draft jobs for its indices, run init again with \
                 --alias NAME for each")
        }));
    }
    for index in indices {
        let sources =
            collections.iter().zip(&routes).filter(|(_, routes)| routes.writes_to(index)).collect_vec();
        if sources.is_empty() {
            return Err(Error::job("index.alias", format!("no rule of the connector writes to `{index}`"))
                .with_advice("Pass an index that an [[elasticsearch.type]] writes to, or omit --alias."));
        }
        for ((scope, collection), routes) in &sources {
            let mut draft = explicit.clone();
            let name =
                if sources.len() > 1 { format!("{index}-{scope}-{collection}") } else { index.to_owned() };
            // `@` would become `-`, and a file name that starts with `-` would be parsed as a flag.
            draft.set_inferred("name", derive_job_name(&name.replace('@', "_")), "");
            draft.header_comment =
                format!("Drafted by `trueup init` from {}. Test it with `trueup check`.", path.display());
            settings::configure_source(&mut draft, &config, scope, collection)?;
            settings::configure_key_filter(&mut draft, routes.select_keys(index));
            settings::configure_index(&mut draft, &config, index)?;
            settings::configure_envelope(&mut draft, &config.elasticsearch.doc_structure);
            settings::configure_rule_options(&mut draft, &routes.get_rules_for_index(index));
            configure_shared_index(&mut draft, &config, &rules, (scope, collection), index)?;
            jobs.push(draft);
        }
    }
    if jobs.is_empty() {
        let error = notes.pop().map(Error::usage).unwrap_or_else(|| {
            Error::usage("no [[elasticsearch.type]] writes to an index")
                .with_advice("Check the rules' `index`, `ignore` and collections.")
        });
        return Err(error.with_context(path.display()));
    }
    Ok(ImportedJobs { jobs, notes })
}
