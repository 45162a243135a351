//! TLS, authentication and least privileges, on the secured servers that `scripts/test --all` starts.

#[path = "../common/mod.rs"]
mod common;
mod privileges;
#[allow(dead_code, unused_imports, reason = "these tests use only some of it")]
#[path = "../servers/support/mod.rs"]
mod support;
mod tls;

use serde_json::{Value, json};
use support::{TestEnvironment, search};

/// Locked by each test that repairs, because one of them deletes `trueup-state`.
static STATE: parking_lot::Mutex<()> = parking_lot::Mutex::new(());

/// The path of one of the servers' certificates or keys.
fn get_pem_path(name: &str) -> String {
    format!("{}/certificates/{name}", support::get_server_url("TRUEUP_SERVERS_RUN"))
}

/// Makes the job connect to the index over TLS, without credentials.
fn remove_credentials(env: &TestEnvironment) -> &TestEnvironment {
    let url = search::get_url().replace("admin:password@", "");
    env.set_job_keys(&format!("index = {{url = '{url}', ca_file = '{}'}}", get_pem_path("ca.pem")))
}

/// Creates a user with one role, and makes the job authenticate as that user.
fn authenticate_with_role<'a>(env: &'a TestEnvironment, role: &Value) -> &'a TestEnvironment {
    let name = &env.name;
    search::send_json("PUT", &format!("_security/role/{name}"), role);
    search::send_json(
        "PUT",
        &format!("_security/user/{name}"),
        &json!({"password": "hünter2: @", "roles": [name]}),
    );
    remove_credentials(env).set_job_keys("index = {username = '{name}', password = 'hünter2: @'}")
}

fn build_postgres_url(user: &str) -> String {
    support::get_server_url("TRUEUP_TEST_POSTGRES").replacen("postgres@", &format!("{user}@"), 1)
}
