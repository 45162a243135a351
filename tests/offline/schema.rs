//! The schema accepts the same jobs as the loader, and docs/job.md documents every key.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use jsonschema::Validator;
use serde_json::Value;
use trueup::job::{JobFile, schema};

use crate::common::run_in_directory;

fn get_project_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Compiles the output of `trueup schema`.
fn build_validator() -> Validator {
    let schema = run_in_directory(&get_project_path(""), "schema").assert_exit_code(0).parse_json();
    assert!(!schema.to_string().contains(r#""null""#), "TOML has no null type");
    jsonschema::draft7::new(&schema).unwrap()
}

/// Converts a job as an editor does, which represents a date as a string.
fn convert_job_to_json(job: &str) -> Value {
    fn convert_value(value: toml::Value) -> Value {
        match value {
            toml::Value::Table(table) => {
                table.into_iter().map(|(key, value)| (key, convert_value(value))).collect()
            }
            toml::Value::Datetime(time) => time.to_string().into(),
            other => serde_json::json!(other),
        }
    }
    convert_value(toml::from_str(job).unwrap())
}

#[test]
fn every_example_job_is_valid_under_the_schema() {
    let files = std::fs::read_dir(get_project_path("jobs")).unwrap().map(|entry| entry.unwrap().path());
    let jobs =
        Vec::from_iter(files.filter(|path| path.extension().is_some_and(|extension| extension == "toml")));
    let validator = build_validator();
    assert!(jobs.len() >= 3);
    for path in jobs {
        assert!(
            validator.is_valid(&convert_job_to_json(&std::fs::read_to_string(&path).unwrap())),
            "{}",
            path.display()
        );
    }
}

#[test]
fn the_schema_and_the_loader_agree_on_each_change_to_a_job() {
    let (job, validator) =
        (std::fs::read_to_string(get_project_path("jobs/products.toml")).unwrap(), build_validator());
    for (from, to, is_valid) in [
        ("url = \"${PG_URL}\"", "url_file = \"export.ndjson\"", true),
        ("url = \"${INDEX_URL}\"", "url = [\"http://a\", \"http://b\"]", true),
        ("url = \"${PG_URL}\"", "", false),
        ("url = \"${PG_URL}\"", "url = \"x\"\nurl_file = \"export.ndjson\"", false),
        ("table =", "bucket =", false),
        ("\"external\"", "\"outside\"", false),
        ("\"15s\"", "15", false),
        ("orphans = \"delete\"", "max_deletes = -1", false),
        ("[repair]", "[repairs]", false),
    ] {
        assert!(job.contains(from), "{from}");
        let changed = job.replace(from, to);
        let is_loaded =
            JobFile::parse(&get_project_path("jobs/changed.toml"), &changed, &|_| Some("x".to_owned()))
                .is_ok();
        assert_eq!(
            (validator.is_valid(&convert_job_to_json(&changed)), is_loaded),
            (is_valid, is_valid),
            "{to}"
        );
    }
}

#[test]
fn job_reference_documents_exactly_the_keys_of_the_schema() {
    let (mut sections, mut documented) = (vec![String::new()], BTreeSet::new());
    let list_code_spans = |text: &str| Vec::from_iter(text.split('`').skip(1).step_by(2).map(String::from));
    let reference = std::fs::read_to_string(get_project_path("docs/job.md")).unwrap();
    for line in reference.lines() {
        if line.starts_with("##") {
            let tables = list_code_spans(line)
                .into_iter()
                .filter_map(|name| Some(format!("{}.", name.strip_prefix('[')?.strip_suffix(']')?)));
            sections = Vec::from_iter(tables.chain(line.contains("top level").then(String::new)));
        } else if let Some((names, _)) = line.strip_prefix("| ").and_then(|row| row.split_once(" | ")) {
            documented.extend(
                list_code_spans(names)
                    .iter()
                    .flat_map(|name| sections.iter().map(move |section| format!("{section}{name}"))),
            );
        }
    }
    let keys = BTreeSet::from_iter(schema::list_keys().into_iter().map(|(key, _)| key));
    let (undocumented, unknown) =
        (Vec::from_iter(keys.difference(&documented)), Vec::from_iter(documented.difference(&keys)));
    assert!(
        undocumented.is_empty() && unknown.is_empty(),
        "docs/job.md does not document {undocumented:?}, and documents the unknown keys {unknown:?}"
    );
}
