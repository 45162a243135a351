//! The jobs that `init --from-connector` drafts, run against the index that the connector writes.

use serde_json::json;

use crate::common::run_in_directory;
use crate::support::couchbase::create_connector_environment;
use crate::support::{CouchbaseFixture, TestEnvironment};

/// Drafts a job from `rule` for the alias of `env`, and copies its key selection to the job of `env`.
fn import_rule(env: &TestEnvironment, rule: &str) {
    let connector = format!(
        "couchbase.hosts = ['db']\ncouchbase.bucket = 'shop'\nelasticsearch.hosts = ['search']\n\
         [[elasticsearch.type]]\n{rule}"
    );
    env.write_file("connector.toml", connector);
    let command = format!("init --from-connector connector.toml --alias {} --out jobs", env.name);
    run_in_directory(env.directory.path(), &command).assert_exit_code(0);
    let job = std::fs::read_to_string(env.directory.path().join(format!("jobs/{}.toml", env.name))).unwrap();
    let job: toml::Table = job.parse().unwrap();
    for (section, key) in [("source", "key_regex"), ("document", "transform")] {
        if let Some(value) = job[section].get(key) {
            env.set_job_keys(&format!("{section}.{key} = {value}"));
        }
    }
}

#[test]
fn keys_whose_captured_index_name_has_upper_case_letters_keep_their_copies() {
    let (env, couchbase) = create_connector_environment(0, CouchbaseFixture::with_stand_in);
    let names = [env.name.clone(), env.name.to_uppercase(), env.name.replacen('t', "T", 1)];
    couchbase.load_documents(
        &env,
        names.iter().zip(0..).map(|(name, number)| (format!("{name}::{number}"), json!({"a": 1}))),
    );
    couchbase.put_documents([("Other::1".to_owned(), "{}"), (format!("Other::{}::1", env.name), "{}")]);
    import_rule(&env, "regex = '(?<index>.+?)::.*'");
    env.run("repair --depth full").assert_status("in_sync").assert_field("source_count", 3);
}

#[test]
fn a_word_class_of_the_connector_is_ascii_only() {
    let (env, couchbase) = create_connector_environment(0, CouchbaseFixture::with_stand_in);
    couchbase.load_documents(&env, [(format!("{}:a1", env.name), json!({}))]);
    couchbase.put_document(&format!("{}:é1", env.name), "{}");
    for rule in
        [format!("regex = '\\w+:\\w+'\nindex = '{}'", env.name), r"regex = '(?<index>\w+):\w+\b'".to_owned()]
    {
        import_rule(&env, &rule);
        env.run("audit --depth full").assert_status("in_sync").assert_field("source_count", 1);
        std::fs::remove_dir_all(env.directory.path().join("jobs")).unwrap();
    }
}
