//! Authentication to Couchbase, and the errors that are reported when it fails.

use couchbase_standin::{Options, StandIn};

use crate::support::couchbase::create_connector_environment;
use crate::support::{CouchbaseFixture, TestEnvironment};

/// Points the job at the TLS ports, and writes `ca.pem`, `client.pem` and `client.key` to the job's directory.
fn use_tls(env: &TestEnvironment, couchbase: &CouchbaseFixture) {
    couchbase.server().certificates().write_to(env.directory.path()).unwrap();
    env.set_job_keys(&format!(
        "source = {{url = '{}', ca_file = 'ca.pem'}}",
        couchbase.server().tls_connection_string()
    ));
}

fn write_other_certificates(env: &TestEnvironment) {
    let other = StandIn::start(Options::default()).unwrap();
    other.certificates().write_to(&env.directory.path().join("other")).unwrap();
}

#[test]
fn a_wrong_password_bucket_scope_or_collection_is_reported_without_a_retry() {
    let (env, couchbase) = create_connector_environment(1, CouchbaseFixture::with_stand_in);
    // Each wrong setting fails earlier in the handshake than the previous one.
    for (setting, expected) in [
        ("collection = 'nope'", ["source.collection", "no collection `nope`"]),
        ("scope = 'nope'", ["source.scope", "no scope `nope`"]),
        ("bucket = 'nope'", ["source.bucket", "no bucket `nope`"]),
        ("password = 'hunter2'", ["source.password", "rejected"]),
    ] {
        let output =
            env.set_job_keys(&format!("source.{setting}")).run("audit").assert_usage_error(&expected);
        assert!(
            !output.format_output().contains("hunter2") && !output.format_output().contains("retrying"),
            "{}",
            output.format_output()
        );
    }
    assert_eq!(couchbase.server().counters().auth_failures, 2, "expected one attempt per node");
}

#[test]
fn tls_trusts_a_private_ca_and_no_other() {
    let (env, couchbase) = create_connector_environment(3, CouchbaseFixture::with_stand_in);
    use_tls(&env, &couchbase);
    env.run("audit --depth full").assert_status("in_sync").assert_field("hashed", 3);
    env.set_job_keys("source.password = 'wrong'").run("audit").assert_usage_error(&["source.password"]);
    write_other_certificates(&env);
    env.set_job_keys("source.ca_file = 'other/ca.pem'")
        .run("audit")
        .assert_usage_error(&["source.ca_file", "the CA that signed"]);
    env.remove_job_key("source.ca_file")
        .run("audit")
        .assert_usage_error(&["source.ca_file", "the CA that signed"]);
}

#[test]
fn a_client_certificate_replaces_the_password() {
    let (env, couchbase) = create_connector_environment(3, CouchbaseFixture::with_stand_in);
    use_tls(&env, &couchbase);
    env.set_job_keys("source = {cert_file = 'client.pem', key_file = 'client.key'}");
    env.run("audit").assert_usage_error(&["either `username` and `password`, or"]);
    env.remove_job_key("source.username")
        .remove_job_key("source.password")
        .run("audit --depth full")
        .assert_status("in_sync")
        .assert_field("hashed", 3);
    write_other_certificates(&env);
    env.set_job_keys("source.key_file = 'other/client.key'")
        .run("audit")
        .assert_usage_error(&["source.key_file"]);
    env.set_job_keys("source.cert_file = 'other/client.pem'")
        .run("audit")
        .assert_usage_error(&["source.cert_file"]);
}

#[test]
fn an_invalid_setting_is_reported_with_its_key() {
    let (env, couchbase) = create_connector_environment(0, CouchbaseFixture::with_stand_in);
    // Each invalid setting is detected before the settings above it.
    for (setting, expected) in [
        ("source.ca_file = 'ca.pem'", ["source.url", "couchbases://"]),
        (
            &format!("source.url = '{}?ssl=no_verify'", couchbase.server().connection_string()),
            ["source.url", "always verified"],
        ),
        ("index.versioning = 'external'", ["index.versioning", "sends no versions"]),
        ("document.metadata_field = 'doc'", ["document.metadata_field", "holds the content"]),
        ("source.key_regex = '(?!a)'", ["source.key_regex", "invalid regular expression"]),
        ("source.page_size = 1", ["source.page_size", "between 2 and 100000, got 1"]),
        ("source.collection = 'sales.orders'", ["source.collection", "one unquoted name"]),
    ] {
        env.set_job_keys(setting).run("audit").assert_usage_error(&expected);
    }
}
