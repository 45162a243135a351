//! Certificates and credentials.

#[path = "../servers/postgres_sources/support.rs"]
mod postgres_support;

use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use serde_json::json;

use crate::support::{TestEnvironment, get_server_url, search};
use crate::{authenticate_with_role, build_postgres_url, get_pem_path, remove_credentials};
use postgres_support::{audit_with_environment, use_unprivileged_role};

fn format_identity_keys(section: &str, certificate: &str, key: &str) -> String {
    let (certificate, key) =
        (get_pem_path(&format!("{certificate}.pem")), get_pem_path(&format!("{key}.key")));
    format!("{section} = {{cert_file = '{certificate}', key_file = '{key}'}}")
}

/// PostgreSQL offers TLS too, so its CA is named.
pub fn create_environment() -> Arc<TestEnvironment> {
    let env = TestEnvironment::with_products(3);
    env.set_job_keys(&format!("source.ca_file = '{0}'\nindex.ca_file = '{0}'", get_pem_path("ca.pem")));
    env
}

#[test]
fn each_server_certificate_must_have_a_trusted_ca_and_the_host_name() {
    let postgres_url = get_server_url("TRUEUP_TEST_POSTGRES") + "?sslmode=verify-full";
    for (section, url) in [("index", search::get_url()), ("source", postgres_url)] {
        let (env, key) = (create_environment(), format!("{section}.ca_file"));
        env.set_job_keys(&format!("{section}.url = '{url}'")).run("audit").assert_status("in_sync");
        env.remove_job_key(&key).run("audit").assert_usage_error(&[&key, "the CA that signed"]);
        env.set_job_keys(&format!("{key} = '{}'", get_pem_path("other-ca.pem")))
            .run("audit")
            .assert_usage_error(&[&key]);

        let saved_on_windows =
            format!("\u{feff}{}", std::fs::read_to_string(get_pem_path("ca.pem")).unwrap());
        env.write_file("ca.crt", saved_on_windows.replace('\n', "\r\n"));
        env.set_job_keys(&format!("{key} = 'ca.crt'")).run("audit").assert_status("in_sync");

        env.set_job_keys(&format!("{section}.url = '{}'", url.replace("127.0.0.1", "localhost")));
        env.run("audit").assert_usage_error(&["a host name that the server's certificate lists"]);
    }
}

#[test]
fn a_password_authenticates_to_the_index_and_an_invalid_one_is_not_printed() {
    let env = create_environment();
    remove_credentials(&env).run("audit").assert_usage_error(&["refused the credentials"]);
    authenticate_with_role(&env, &json!({"indices": [{"names": ["*"], "privileges": ["all"]}]}));
    env.run("audit").assert_status("in_sync");
    let output = env
        .set_job_keys("index.password = 'hunter3'")
        .run("audit")
        .assert_usage_error(&["refused the credentials"]);
    assert!(!output.format_output().contains("hunter3"));
}

#[test]
fn an_api_key_authenticates_to_the_index_in_both_formats() {
    let env = create_environment();
    let key = search::send_json("POST", "_security/api_key", &json!({"name": env.name}));
    let get_field = |name| key[name].as_str().unwrap();
    remove_credentials(&env).set_job_keys("index.api_key_file = 'key'");
    for form in [get_field("encoded").to_owned(), format!("{}:{}", get_field("id"), get_field("api_key"))] {
        env.write_file("key", form + "\r\n");
        env.run("audit").assert_status("in_sync");
    }
    search::send_json("DELETE", "_security/api_key", &json!({"ids": [get_field("id")]}));
    env.run("audit").assert_usage_error(&["refused the credentials"]);
}

#[test]
fn a_client_certificate_authenticates_to_the_index_alone_or_with_a_password() {
    let env = create_environment();
    let mapping = json!({"roles": ["superuser"], "enabled": true, "rules": {"field": {"dn": "CN=client"}}});
    search::send_json("PUT", "_security/role_mapping/client", &mapping);
    remove_credentials(&env)
        .set_job_keys(&format_identity_keys("index", "client", "client"))
        .run("audit")
        .assert_status("in_sync");
    env.set_job_keys(&format_identity_keys("index", "client", "stranger"))
        .run("audit")
        .assert_usage_error(&["does not match"]);

    // The certificate alone grants every privilege, so this error shows that the password was sent too.
    authenticate_with_role(&env, &json!({})).set_job_keys(&format_identity_keys("index", "client", "client"));
    env.run("audit").assert_usage_error(&["has no access to"]);
    env.set_job_keys(&format_identity_keys("index", "stranger", "stranger"))
        .run("audit")
        .assert_usage_error(&["index.cert_file"]);
}

#[test]
fn a_client_certificate_from_the_job_or_the_url_authenticates_to_postgresql() {
    let (env, url) = (create_environment(), build_postgres_url("client"));
    env.execute_sql("drop role if exists client; create role client login; grant select on {name} to client");
    env.set_job_keys(&format!("source.url = '{url}'"))
        .run("audit")
        .assert_usage_error(&["client certificate"]);
    env.set_job_keys(&format_identity_keys("source", "stranger", "stranger"))
        .run("audit")
        .assert_usage_error(&["source.cert_file"]);
    env.set_job_keys(&format_identity_keys("source", "client", "client"))
        .run("audit")
        .assert_status("in_sync");

    let both = ["client.key", "client.pem"].map(|name| std::fs::read_to_string(get_pem_path(name)).unwrap());
    env.write_file("both.pem", both.concat());
    env.remove_job_key("source.key_file")
        .set_job_keys("source.cert_file = 'both.pem'")
        .run("audit")
        .assert_status("in_sync");

    let [ca, certificate, key] = ["ca.pem", "client.pem", "client.key"].map(get_pem_path);
    let url = format!("{url}?sslmode=verify-full&sslrootcert={ca}&sslcert={certificate}&sslkey={key}");
    env.remove_job_key("source.ca_file")
        .remove_job_key("source.cert_file")
        .set_job_keys(&format!("source.url = '{url}'"));
    env.run("audit").assert_status("in_sync");
}

#[test]
fn a_request_over_the_servers_own_limit_is_split_and_only_a_document_over_it_fails() {
    let (env, _state_lock) = (create_environment(), crate::STATE.lock());
    let build_body = |length: usize| json!({"name": "x ".repeat(length / 2), "price": 1, "seller": "s0"});
    (0..60).for_each(|n| env.put_row(&format!("q{n}"), 1, build_body(50_000)));
    env.put_row("huge", 1, build_body(2_000_000));
    let output =
        env.run("repair --allow-writes 61").assert_status("drift").assert_field("outcomes.repaired", 60);
    let huge = output.findings.iter().find(|finding| finding["id"] == "huge").unwrap();
    assert_eq!((&huge["outcome"], &huge["detail"]), (&json!("failed"), &json!("HTTP 413")));
}

#[test]
fn postgresql_sslmode_values_have_their_libpq_meaning() {
    let env = TestEnvironment::new();
    env.put_copy("p0", 1, json!({"ssl": true}));
    let query = "select 'p0' as id, 1 as version, json_build_object('ssl', ssl) as doc from pg_stat_ssl where pid = pg_backend_pid()";
    // The certificate does not list this host name.
    let url = get_server_url("TRUEUP_TEST_POSTGRES").replace("127.0.0.1", "localhost");
    env.set_job_keys(&format!("index.ca_file = '{}'", get_pem_path("ca.pem"))).remove_job_key("source.table");
    env.set_job_keys(&format!("source = {{url = '{url}', query = \"{query}\"}}"));
    let audit = |mode, ca: &str| {
        let ca_file = if ca.is_empty() { String::new() } else { get_pem_path(ca) };
        audit_with_environment(&env, &[("PGSSLMODE", mode), ("PGSSLROOTCERT", &ca_file)])
    };
    for (mode, ca) in
        [("", ""), ("prefer", ""), ("require", ""), ("require", "ca.pem"), ("verify-ca", "ca.pem")]
    {
        audit(mode, ca).assert_status("in_sync");
    }
    for mode in ["disable", "allow"] {
        audit(mode, "").assert_findings(&["p0 mismatched found"]);
    }
    for (mode, ca) in [("require", "other-ca.pem"), ("verify-ca", "other-ca.pem"), ("verify-ca", "")] {
        audit(mode, ca).assert_usage_error(&["the CA that signed"]);
    }
    audit("verify-full", "ca.pem").assert_usage_error(&["a host name that the server's certificate lists"]);
    // A job that names its CA and no mode is fully verified.
    env.set_job_keys(&format!("source.ca_file = '{}'", get_pem_path("ca.pem")));
    audit("disable", "").assert_usage_error(&["a host name that the server's certificate lists"]);
}

#[test]
fn postgresql_password_comes_from_pgpassword_or_the_password_file() {
    let env = create_environment();
    let _role = use_unprivileged_role(&env);
    env.execute_sql("alter role {name} password 'hunter:2'; grant select on {name} to {name}")
        .remove_job_key("source.ca_file");
    audit_with_environment(&env, &[]).assert_usage_error(&["PGPASSWORD"]);
    // The server admits this role only over TLS.
    audit_with_environment(&env, &[("PGPASSWORD", "hunter:2"), ("PGSSLMODE", "allow")])
        .assert_status("in_sync");
    audit_with_environment(&env, &[("PGPASSWORD", "hunter:2"), ("PGCHANNELBINDING", "require")])
        .assert_status("in_sync");

    let path = env.write_file("pgpass", format!("127.0.0.1:*:*:{}:hunter\\:2\n", env.name));
    let audit_with_mode = |mode| {
        std::fs::set_permissions(&path, std::fs::Permissions::from_mode(mode)).unwrap();
        audit_with_environment(&env, &[("PGPASSFILE", path.to_str().unwrap())])
    };
    audit_with_mode(0o600).assert_status("in_sync");
    audit_with_mode(0o644).assert_usage_error(&["0600"]);
}
