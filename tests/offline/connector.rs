//! `init --from-connector` writes one job for each index, with no server.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};

use crate::common::{RunOutput, run_in_directory};

const CONNECTOR: &str = r#"
[group]
name = 'shop'

[couchbase]
hosts = ['db1:8091', 'db2:11310=kv']
bucket = 'shop'
username = 'reader'
pathToPassword = 'secrets/couchbase-password.toml'
collections = ['sales.all']

[elasticsearch]
hosts = ['search', 'spare:9201']
secureConnection = true

[elasticsearch.docStructure]
metadataFieldName = 'meta'

[elasticsearch.typeDefaults]
index = 'rest'

[[elasticsearch.type]]
prefix = 'order:draft:'
ignore = true

[[elasticsearch.type]]
prefix = 'order:'
index = 'orders'
routing = '/customer/id'
ignoreDeletes = true

[[elasticsearch.type]]
regex = '(?<index>users|teams)/[0-9]+'

[[elasticsearch.type]]
prefix = ''
"#;

/// Returns the output, and the files that the command wrote to `jobs`, by name.
fn run_init(connector: &str, flags: &str) -> (RunOutput, BTreeMap<String, String>) {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("connector.toml"), connector).unwrap();
    let output = run_in_directory(
        directory.path(),
        &format!("init --from-connector connector.toml --out jobs {flags}"),
    );
    (output, read_files(&directory.path().join("jobs")))
}

fn read_files(directory: &Path) -> BTreeMap<String, String> {
    let entries = std::fs::read_dir(directory).into_iter().flatten().map(Result::unwrap);
    entries
        .map(|entry| {
            (entry.file_name().into_string().unwrap(), std::fs::read_to_string(entry.path()).unwrap())
        })
        .collect()
}

fn parse_job(job: &str) -> Value {
    toml::from_str(job).unwrap()
}

#[test]
fn each_index_gets_its_own_keys_and_its_rules_options() {
    let (output, jobs) = run_init(CONNECTOR, "");
    output
        .assert_exit_code(0)
        .assert_output_contains("SOURCE_PASSWORD in the environment")
        .assert_output_contains("trueup check jobs/orders.toml");
    assert_eq!(Vec::from_iter(jobs.keys()), ["orders.toml", "rest.toml", "teams.toml", "users.toml"]);
    let expected = json!({
        "name": "orders",
        "source": {
            "kind": "couchbase", "url": "couchbase://db1,db2:11310", "username": "reader", "password": "${SOURCE_PASSWORD}",
            "bucket": "shop", "scope": "sales", "collection": "all", "key_prefix": "order:", "exclude_key_regex": "order:draft:.*",
        },
        "index": {"url": "https://search:9200,https://spare:9201", "alias": "orders", "versioning": "internal", "version": "meta.cas", "routing": "customer.id"},
        "document": {"envelope": "couchbase-connector"},
        "compare": {},
        "repair": {"orphans": "ignore"},
    });
    assert_eq!(parse_job(&jobs["orders.toml"]), expected);
    assert_eq!(parse_job(&jobs["users.toml"])["source"]["key_regex"], "users/[0-9]+");
    assert_eq!(
        parse_job(&jobs["rest.toml"])["source"]["exclude_key_regex"],
        "order:draft:.*|order:.*|users/[0-9]+|teams/[0-9]+"
    );
}

#[test]
fn the_documents_structure_is_imported() {
    let without_metadata = CONNECTOR
        .replace("metadataFieldName = 'meta'", "documentContentAtTopLevel = true\nwrapCounters = true");
    let job = parse_job(&run_init(&without_metadata, "--alias rest").1["rest.toml"]);
    let expected = json!({"envelope": "couchbase-connector", "metadata_field": "", "content_at_top_level": true, "wrap_counters": true});
    assert_eq!((&job["document"], &job["index"]["version"]), (&expected, &Value::Null));
}

#[test]
fn an_index_whose_name_is_derived_from_the_key_is_drafted_only_with_alias() {
    let capturing = CONNECTOR.replace("users|teams", "[a-z]+");
    run_init(&capturing, "")
        .0
        .assert_exit_code(0)
        .assert_output_contains("rule 3 derives the index name from the key");
    let (_, jobs) = run_init(&capturing, "--alias carts");
    assert_eq!(Vec::from_iter(jobs.keys()), ["carts.toml"]);
    assert_eq!(parse_job(&jobs["carts.toml"])["source"]["key_regex"], "(?:(?i:carts)/[0-9]+)");
}

#[test]
fn collections_that_share_an_index_do_not_treat_each_others_documents_as_orphans() {
    let two_collections = CONNECTOR.replace("'sales.all'", "'sales.new', 'sales.old'");
    let (_, jobs) = run_init(&two_collections, "--alias rest");
    assert_eq!(Vec::from_iter(jobs.keys()), ["rest-sales-new.toml", "rest-sales-old.toml"]);
    assert!(jobs.values().all(|job| parse_job(job)["repair"]["orphans"] == "ignore"));

    let separate_indices = two_collections
        .replace("prefix = ''", "matchOnQualifiedKey = true\nregex = '[^.]+\\.(?<index>[^.]+).*'");
    let job = parse_job(&run_init(&separate_indices, "").1["old.toml"]);
    assert_eq!((&job["source"]["collection"], &job["repair"]), (&json!("old"), &json!({})));
}

#[test]
fn a_captured_index_name_is_sanitized_as_in_the_connector() {
    let (_, jobs) = run_init(&CONNECTOR.replace("users|teams", "Users|_Teams"), "");
    let get_selection = |file: &str| {
        let job = parse_job(&jobs[file]);
        json!([job["index"]["alias"], job["source"]["key_regex"]])
    };
    assert_eq!(get_selection("users.toml"), json!(["users", "Users/[0-9]+"]));
    assert_eq!(get_selection("_teams.toml"), json!(["@teams", "_Teams/[0-9]+"]));
}

#[test]
fn a_selected_collection_still_ignores_orphans_in_a_shared_index() {
    let get_orphans = |connector: &str, flags: &str| {
        let (output, jobs) = run_init(connector, flags);
        output.assert_exit_code(0);
        parse_job(jobs.values().next().unwrap())["repair"]["orphans"].take()
    };
    let flags = "--alias rest --bucket shop/sales/new";
    for collections in [
        "collections = ['sales.new', 'sales.old']",
        "collections = ['sales.new', 'hr.new']",
        "scope = 'sales'",
        "",
    ] {
        let connector = CONNECTOR.replace("collections = ['sales.all']", collections);
        assert_eq!(get_orphans(&connector, flags), "ignore", "{collections}");
    }
    let two_scopes = CONNECTOR.replace("'sales.all'", "'sales.new', 'hr.new'");
    assert_eq!(get_orphans(&two_scopes, "--alias rest --bucket shop/sales"), "ignore");

    assert_eq!(get_orphans(&CONNECTOR.replace("sales.all", "sales.new"), flags), Value::Null);
    let whole_bucket = CONNECTOR.replace("collections = ['sales.all']", "");
    let single_collection =
        whole_bucket.replace("prefix = ''", "matchOnQualifiedKey = true\nprefix = 'sales.new.'");
    assert_eq!(get_orphans(&single_collection, flags), Value::Null);
}

#[test]
fn elastic_cloud_the_network_the_default_bucket_and_the_rejection_log_are_imported() {
    let connector = CONNECTOR.replace("bucket = 'shop'", "network = 'external'").replace(
        "hosts = ['search', 'spare:9201']",
        "hosts = ['shop.es.example/']\nusername = 'unused'\nelasticCloud.enabled = true\nrejectionLog.index = 'rejects'",
    );
    let job = parse_job(&run_init(&connector, "--alias rest").1["rest.toml"]);
    let (source, index) = (&job["source"], &job["index"]);
    assert_eq!(
        json!([source["url"], source["bucket"], source["rejection_index"]]),
        json!(["couchbase://db1,db2:11310?network=external", "default", "rejects"])
    );
    assert_eq!(
        json!([index["url"], index["api_key"], index["username"]]),
        json!(["https://shop.es.example", "${INDEX_API_KEY}", null])
    );
}

#[test]
fn variables_are_substituted_before_the_file_is_parsed() {
    let connector = CONNECTOR
        .replace("name = 'shop'", "name = '${CBES_GROUP}'\nstatic.totalMembers = ${CBES_TOTAL_MEMBERS:9999}")
        .replace("'reader'", "'${CBES_USERNAME:reader}'");
    let (output, jobs) = run_init(&connector, "");
    output.assert_exit_code(0);
    assert_eq!(jobs, run_init(CONNECTOR, "").1);
    run_init(&connector.replace(":9999", ""), "")
        .0
        .assert_exit_code(2)
        .assert_output_contains("environment variable CBES_TOTAL_MEMBERS");
    run_init(&connector.replace("'order:'", "'${CBES_PREFIX}'"), "")
        .0
        .assert_exit_code(2)
        .assert_output_contains("environment variable CBES_PREFIX");
}

#[test]
fn a_byte_order_mark_crlf_and_blank_lines_change_no_job() {
    let reformatted = format!("\u{feff}{}", CONNECTOR.replace('\n', "\r\n\r\n"));
    let (clean, jobs) = (run_init(CONNECTOR, "").1, run_init(&reformatted, "").1);
    assert!(clean.len() == 4 && jobs == clean);
}

#[test]
fn no_job_is_written_if_one_of_the_files_exists() {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("connector.toml"), CONNECTOR).unwrap();
    std::fs::write(directory.path().join("rest.toml"), "existing").unwrap();
    let before = read_files(directory.path());
    run_in_directory(directory.path(), "init --from-connector connector.toml")
        .assert_exit_code(2)
        .assert_output_contains("rest.toml exists");
    assert_eq!(read_files(directory.path()), before);
}

#[test]
fn an_invalid_or_unsupported_file_is_rejected_with_the_cause() {
    for (from, to, expected) in [
        ("[couchbase]", "[couchbse]", "missing field `couchbase`"),
        ("bucket = 'shop'", "bucket = shop", "line 7"),
        ("index = 'rest'", "", "number 4: it has no index"),
        ("prefix = 'order:'", "", "number 2: it must have exactly one of"),
        ("users|teams)", "a)(?!b)", "look-around"),
        ("collections = ['sales.all']", "scope = 'sales'", "--bucket: the connector reads the whole scope"),
        ("'sales.all'", "'all'", "scope.collection"),
    ] {
        let (output, jobs) = run_init(&CONNECTOR.replace(from, to), "");
        output.assert_exit_code(2).assert_output_contains(expected);
        assert!(jobs.is_empty());
    }
}
