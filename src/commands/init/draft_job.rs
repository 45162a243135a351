//! The operations on a [`Draft`] that need the job's schema or loader.

use std::cell::RefCell;
use std::collections::BTreeSet;

use crate::config::draft::{Draft, is_public_url};
use crate::config::suggestion::suggest_name;
use crate::config::variables::expand_variables;
use crate::error::{Error, Result};
use crate::job::{Job, JobFile, schema};
use crate::source::registry;

/// Sets `key` to the text that the user typed, converted to the key's type.
pub fn set_explicit_key(draft: &mut Draft, key: &str, text: &str) -> Result<()> {
    let keys = schema::list_keys();
    let Some((_, schema)) = keys.iter().find(|(known, _)| known == key) else {
        let advice = suggest_name(key, keys.iter().map(|(known, _)| known.as_str()));
        return Err(Error::usage(format!("a job has no key `{key}`")).with_advice(advice));
    };
    let value = match schema["type"].as_str().unwrap_or("string") {
        "string" if is_public_url(key, text, &registry::list_schemes_with_user()) => text.into(),
        "string" => draft.hide_secret(key, text).into(),
        // Only a string can be a secret, so the error may quote `text`.
        type_name => text.parse().map_err(|_| {
            Error::job(key, format!("`{text}` is not a TOML {type_name}"))
                .with_advice("Write the value as in a job file, such as 0.5, true or [\"a\", \"b\"].")
        })?,
    };
    draft.set_explicit(key, value);
    Ok(())
}

/// Returns the text of the job file, with its sections in the schema's order.
pub fn render_draft(draft: &Draft) -> String {
    draft.render(schema::list_keys().iter().map(|(key, _)| key.as_str()))
}

/// Returns the job that the rendered file would load as.
pub fn build_job(draft: &Draft) -> Result<Job> {
    let get_variable =
        |name: &str| draft.get_secret(name).map(String::from).or_else(|| std::env::var(name).ok());
    JobFile::parse_draft(&render_draft(draft), &get_variable)
}

/// Validates a draft without reading the environment, because the job will run in another one.
pub fn validate_draft(draft: &Draft) -> Result<()> {
    JobFile::parse_draft(&render_draft(draft), &|_| Some("unknown".to_owned())).map(drop)
}

/// Returns the environment variables that the job reads, and that are unset or do not have the secret's value.
pub fn list_missing_variables(draft: &Draft) -> Vec<String> {
    let missing = RefCell::new(BTreeSet::new());
    let check_variable = |name: &str| {
        let value = std::env::var(name).ok();
        if value.is_none_or(|value| draft.get_secret(name).is_some_and(|secret| secret != value)) {
            missing.borrow_mut().insert(name.to_owned());
        }
        Some(String::new())
    };
    draft.list_texts().for_each(|text| drop(expand_variables(text, &check_variable)));
    missing.into_inner().into_iter().collect()
}

#[cfg(all(test, feature = "file"))]
mod tests {
    use super::*;

    fn create_draft(explicit_keys: &[(&str, &str)]) -> Draft {
        let mut draft = Draft::default();
        let base = [
            ("name", "n"),
            ("source.kind", "file"),
            ("source.path", "x"),
            ("index.url", "http://h"),
            ("index.alias", "a"),
        ];
        for (key, text) in base.iter().chain(explicit_keys) {
            set_explicit_key(&mut draft, key, text).unwrap();
        }
        draft
    }

    #[test]
    fn a_url_that_could_contain_a_secret_is_not_written() {
        for url in [
            "postgres://u:hunter2@h/db",
            "postgres://u@h/db?password=hunter2",
            "host=h password=hunter2",
            "https://hunter2@h",
            "postgres://u:a@hunter2@h",
        ] {
            let mut draft = create_draft(&[("index.url", url), ("index.password", "${A}hunter2${B}")]);
            draft.set_inferred("source.id", "id", "");
            assert!(!render_draft(&draft).contains("hunter2"), "{url}");
            assert_eq!(build_job(&draft).unwrap().index.password.unwrap().expose(), "${A}hunter2${B}");
        }
        for url in ["postgres://u@h:1/db", "couchbases://a,b"] {
            assert!(is_public_url("source.url", url, &["postgres"]), "{url}");
        }
    }

    #[test]
    fn names_from_documents_are_escaped() {
        let (mut draft, name) =
            (create_draft(&[]), "a\"'\n[repair]\norphans = \"delete\"\n${HOME}$${x}\u{1b}");
        draft.set_inferred("source.id", name, name);
        draft.add_todo("index.routing", name, name);
        draft.set_with_todo("document.ignore", vec![name; 3], name);
        let job = build_job(&draft).unwrap();
        assert_eq!((job.document.ignore, job.index.routing), (vec![name.to_owned(); 3], None));
        assert_eq!(job.repair.orphans, crate::reconcile::plan::OrphanPolicy::Report);
    }

    #[test]
    fn inference_does_not_replace_an_explicit_value() {
        let mut draft = create_draft(&[("source.id", "sku"), ("compare.sample", "0.5")]);
        draft.set_inferred("source.id", "id", "");
        draft.remove_inferred("source.id");
        assert_eq!(draft.get_text("source.id"), Some("sku"));
        assert_eq!(build_job(&draft).unwrap().compare.sample, 0.5);
    }
}
