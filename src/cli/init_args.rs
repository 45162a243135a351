//! The arguments of `init`. The source registry supplies the flags that are specific to a source.

use std::path::PathBuf;

use clap::{Arg, ArgMatches, Args, Command, FromArgMatches, value_parser};
use itertools::Itertools;

use crate::commands::init::job_files::{Import, InitOptions};
use crate::source::kind::{InitOption, InitOptionValues, JobImporter};
use crate::source::registry;

#[derive(Args)]
#[command(after_help = format_examples())]
pub struct InitArgs {
    #[arg(long, value_name = "URL|FILE", help = format_source_help())]
    #[arg(required_unless_present_any = list_import_flags(), required = list_import_flags().is_empty())]
    source: Option<String>,
    #[command(flatten)]
    source_args: SourceArgs,
    /// The URL of Elasticsearch or OpenSearch
    #[arg(long, value_name = "URL", required_unless_present_any = [list_import_flags(), vec!["set"]].concat())]
    index: Option<String>,
    /// The alias or index; for an import, generate jobs only for these
    #[arg(long, value_name = "NAME")]
    #[arg(required_unless_present_any = list_import_flags(), required = list_import_flags().is_empty())]
    alias: Vec<String>,
    /// Set any other job key, such as index.ca_file=ca.pem or source.id=sku; can be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// The job's name [default: the name of the alias]
    #[arg(long, conflicts_with_all = list_import_flags())]
    name: Option<String>,
    /// The file to write, or - to print the job; for an import, the directory [default: NAME.toml]
    #[arg(long, value_name = "PATH")]
    out: Option<PathBuf>,
}

impl InitArgs {
    pub fn into_options(self) -> InitOptions {
        InitOptions {
            source: self.source,
            source_options: self.source_args.options,
            import: self.source_args.import,
            index_url: self.index,
            aliases: self.alias,
            settings: self.set,
            name: self.name,
            output_path: self.out,
        }
    }
}

struct SourceArgs {
    options: InitOptionValues,
    import: Option<Import>,
}

impl Args for SourceArgs {
    fn augment_args(command: Command) -> Command {
        let import_args = list_importers()
            .map(|(_, importer)| build_arg(&importer.option).value_parser(value_parser!(PathBuf)));
        command.args(registry::list_init_options().into_iter().map(build_arg)).args(import_args)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for SourceArgs {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let options = registry::list_init_options()
            .into_iter()
            .filter_map(|option| Some((option.name, matches.get_one::<String>(option.name)?.clone())));
        let import = list_importers().find_map(|(source_kind, importer)| {
            let path = matches.get_one::<PathBuf>(importer.option.name)?.clone();
            Some(Import { source_kind, importer, path })
        });
        Ok(Self { options: options.collect(), import })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|updated| *self = updated)
    }
}

fn build_arg(option: &InitOption) -> Arg {
    Arg::new(option.name)
        .long(option.name)
        .value_name(option.value_name)
        .help(option.help)
        .conflicts_with_all(registry::list_conflicts(option))
}

/// Returns each importer with the name of its source kind.
fn list_importers() -> impl Iterator<Item = (&'static str, &'static JobImporter)> {
    registry::list_kinds().filter_map(|kind| Some((kind.name, kind.importer.as_ref()?)))
}

fn list_import_flags() -> Vec<&'static str> {
    list_importers().map(|(_, importer)| importer.option.name).collect()
}

fn format_source_help() -> String {
    format!("The source of truth: {}", registry::list_kinds().map(|kind| kind.address_help).join(", or "))
}

fn format_examples() -> String {
    let examples = registry::list_kinds().flat_map(|kind| kind.init_examples).join("\n");
    format!(
        "Examples:\n{}\n\ninit only reads from the source and the index. It never overwrites a file, and it writes \
         each secret as ${{NAME}}.",
        textwrap::indent(&examples, "  ")
    )
}
