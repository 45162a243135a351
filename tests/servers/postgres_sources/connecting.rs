//! libpq's parameters and environment variables, and restricted roles.

use serde_json::json;
use url::Url;

use super::support::{
    audit_with_environment, create_large_environment, get_primary_url, replace_user, use_new_database,
    use_unprivileged_role,
};
use crate::support::{TestEnvironment, get_server_url};

#[test]
fn pgsslmode_require_never_connects_in_plain_text() {
    let env = TestEnvironment::with_products(3);
    for mode in ["require", "verify-ca", "verify-full"] {
        audit_with_environment(&env, &[("PGSSLMODE", mode)]).assert_usage_error(&["does not offer"]);
    }
    audit_with_environment(&env, &[("PGSSLMODE", "required")])
        .assert_usage_error(&["`sslmode`", "PGSSLMODE"]);
    audit_with_environment(&env, &[("PGSSLMODE", "allow")]).assert_status("in_sync");
    env.set_job_keys(&format!("source.url = '{}?sslmode=disable'", get_primary_url()));
    audit_with_environment(&env, &[("PGSSLMODE", "require")]).assert_status("in_sync");
}

#[test]
fn environment_variables_complete_the_url() {
    let (env, url) = (TestEnvironment::with_products(3), Url::parse(&get_primary_url()).unwrap());
    let (host, port, database) =
        (url.host_str().unwrap(), url.port().unwrap_or(5432).to_string(), &url.path()[1..]);
    let variables =
        [("PGHOST", host), ("PGPORT", &port), ("PGUSER", url.username()), ("PGDATABASE", database)];
    let output = audit_with_environment(env.set_job_keys("source.url = 'postgres://'"), &variables)
        .assert_status("in_sync");
    output.assert_field("source_host", format!("{host}:{port}")).assert_field("source_database", database);
}

#[test]
fn libpq_url_parameters_are_accepted_or_named() {
    let (env, url) = (TestEnvironment::with_products(3), get_primary_url());
    let parameters = "gssencmode=disable&sslsni=1&client_encoding=utf8&keepalives_count=3&target_session_attrs=primary\
                      &fallback_application_name=a&ssl_min_protocol_version=TLSv1.2&options=-c%20work_mem%3D8MB";
    env.set_job_keys(&format!("source.url = '{url}?{parameters}'")).run("audit").assert_status("in_sync");
    for (parameter, name) in
        [("pgbouncer=hunter2", "`pgbouncer`"), ("connect_timeout=hunter2", "`connect_timeout`")]
    {
        let output = env
            .set_job_keys(&format!("source.url = '{url}?{parameter}'"))
            .run("audit")
            .assert_usage_error(&[name]);
        assert!(!output.format_output().contains("hunter2"));
    }
}

#[test]
fn target_session_attrs_selects_the_primary_from_a_list_of_hosts() {
    let (env, replica) = (
        TestEnvironment::with_products(3),
        Url::parse(&get_server_url("TRUEUP_TEST_POSTGRES_REPLICA")).unwrap(),
    );
    let replica = format!("@{}:{},", replica.host_str().unwrap(), replica.port().unwrap_or(5432));
    env.set_job_keys(&format!(
        "source.url = '{}?target_session_attrs=primary'",
        get_primary_url().replace('@', &replica)
    ));
    env.run("repair").assert_status("in_sync");
}

#[test]
fn column_privileges_suffice_for_the_listed_fields() {
    let env = TestEnvironment::new();
    let _role = use_unprivileged_role(&env);
    env.execute_sql(
        "alter table {name} drop doc, add name text, add salary int; grant select (id, version, name) on {name} to {name};
         insert into {name} values ('a', 1, 'Ann', 5), ('b', 1, 'Bob', 6)",
    );
    env.put_copy("a", 1, json!({"id": "a", "name": "Ann"}));
    env.remove_job_key("source.document")
        .set_job_keys("document.fields = ['id', 'name']")
        .run("repair")
        .assert_status("repaired");
    assert_eq!(env.get_copy("b"), json!({"id": "b", "name": "Bob"}));
    for change in [
        "document.fields = ['name', 'salary']",
        "document = {fields = ['name'], transform = 'select(.salary > 5)'}",
    ] {
        env.set_job_keys(change).run("repair").assert_usage_error(&["`salary`", "may not read"]);
    }
    env.remove_job_key("document").run("audit").assert_usage_error(&["`salary`", "document.fields"]);
}

#[test]
fn a_role_that_cannot_read_the_server_identity_runs_without_a_ledger() {
    let env = TestEnvironment::with_products(1);
    let _role = use_unprivileged_role(&env);
    let (mut client, _database) = use_new_database(&env, "");
    let name = &env.name;
    let setup = format!(
        "create table {name} as select 'p0' as id, 1 as version, '{}'::jsonb as doc; grant select on {name} to {name};
         revoke execute on function pg_control_system from public",
        env.get_copy("p0")
    );
    client.batch_execute(&setup).unwrap();
    let mut url = Url::parse(&replace_user(&get_primary_url(), name)).unwrap();
    url.set_path(name);
    env.set_job_keys(&format!("source.url = '{url}'"))
        .run("audit --state state")
        .assert_status("in_sync")
        .assert_field("hashed", 1);
    assert!(!env.directory.path().join("state").exists());
}

/// A hypertable is a parent of such tables, and its compressed chunks reject `xmin`.
#[test]
fn xmin_is_not_read_from_a_table_with_children() {
    let env = TestEnvironment::with_products(3);
    env.execute_sql(
        "create table {name}_chunk () inherits ({name}); insert into {name}_chunk values ('q', 1, '{}')",
    );
    let (sender, receiver) = std::sync::mpsc::channel();
    crate::support::relay::start_postgres_relay(&env, move |bytes| {
        !bytes.windows(6).any(|window| window == b"t.xmin") || sender.send(()).is_ok()
    });
    env.run("audit --state state").assert_findings(&["q missing found"]);
    assert!(receiver.try_recv().is_err());
}

#[test]
fn a_table_with_children_is_read_in_block_ranges_up_to_the_end_of_its_largest_descendant() {
    let env = create_large_environment();
    env.execute_sql(
        "create table {name}_child () inherits ({name}); create table {name}_grandchild () inherits ({name}_child);
         with moved as (delete from only {name} where id <> 'p0' returning *) insert into {name}_grandchild table moved;
         update {name} set doc = '{}' where id in ('p0', 'p3999')",
    );
    env.execute_sql("vacuum full {name}");
    let (sender, receiver) = std::sync::mpsc::channel();
    crate::support::relay::start_postgres_relay(&env, move |bytes| {
        !bytes.windows(9).any(|window| window == b"t.ctid >=") || sender.send(()).is_ok()
    });
    let output = env.run("audit --depth full").assert_field("source_count", 4_000);
    output.assert_findings(&["p0 mismatched found", "p3999 mismatched found"]);
    assert!(receiver.try_recv().is_ok());
}
