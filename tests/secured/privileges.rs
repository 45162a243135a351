//! The roles in `docs/connecting.md` and `docs/postgres.md` are sufficient, and each of their privileges is required.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::common::run_in_directory;
use crate::support::{TestEnvironment, search};
use crate::tls::create_environment;
use crate::{authenticate_with_role, build_postgres_url, remove_credentials};

/// Returns the code block of the docs that begins with `start`, with this environment's names.
fn get_documented_block(start: &str, env: &TestEnvironment) -> String {
    let docs = concat!(include_str!("../../docs/connecting.md"), include_str!("../../docs/postgres.md"));
    let (_, rest) = docs.split_once(start).unwrap();
    rest.split_once("```").unwrap().0.replace("products", &env.name)
}

fn get_documented_role(name: &str, env: &TestEnvironment) -> Value {
    serde_json::from_str(&get_documented_block(&format!("PUT _security/role/{name}"), env)).unwrap()
}

/// The environment has one finding for each kind of write.
fn create_drifted_environment() -> Arc<TestEnvironment> {
    let env = create_environment();
    env.set_job_keys("repair.orphans = 'delete'");
    env.put_row("p0", 2, r#"{"name": "new"}"#);
    env.put_row("new", 1, r#"{"name": "new"}"#);
    env.put_copy("old", 1, "{}");
    env
}

/// Returns one copy of `role` for each privilege, without that privilege.
fn list_reduced_roles(role: &Value) -> Vec<Value> {
    let mut reduced = Vec::new();
    for (entry, grant) in role["indices"].as_array().unwrap().iter().enumerate() {
        for privilege in 0..grant["privileges"].as_array().unwrap().len() {
            let mut role = role.clone();
            role["indices"][entry]["privileges"].as_array_mut().unwrap().remove(privilege);
            reduced.push(role);
        }
    }
    reduced
}

#[test]
fn the_audit_role_audits_at_every_depth_and_writes_nothing() {
    let env = create_drifted_environment();
    let role = get_documented_role("trueup-audit", &env);
    authenticate_with_role(&env, &role).run("audit --depth counts").assert_field("index_count", 4);
    for depth in ["stamps", "sample", "full"] {
        let output = env.run(&format!("audit --depth {depth}")).assert_status("drift");
        output.assert_findings(&["p0 stale found", "new missing found", "old orphaned found"]);
    }
    let open = search::get_json(&format!("{}/_stats/search", env.name));
    assert_eq!(open["_all"]["total"]["search"]["open_contexts"], 0);
    env.run("repair").assert_status("incomplete").assert_output_contains("trueup-state");
    assert_eq!(env.get_write_count(), 4);
    for reduced in list_reduced_roles(&role) {
        let output = authenticate_with_role(&env, &reduced).run("audit");
        assert!(
            matches!(output.exit_code, Some(2 | 3)) && output.findings.is_empty(),
            "{reduced}: {}",
            output.format_output()
        );
    }
}

#[test]
fn the_repair_role_repairs_on_a_new_cluster_and_needs_each_privilege() {
    let _state_lock = crate::STATE.lock();
    let repair = |edit_role: &dyn Fn(Value) -> Value| {
        let env = create_drifted_environment();
        search::send_request("DELETE", "trueup-state", String::new());
        authenticate_with_role(&env, &edit_role(get_documented_role("trueup-repair", &env))).run("repair")
    };
    repair(&|role| role).assert_status("repaired").assert_field("outcomes.repaired", 3);
    for index in 0..list_reduced_roles(&get_documented_role("trueup-repair", &TestEnvironment::new())).len() {
        let output = repair(&|role| list_reduced_roles(&role).remove(index));
        let is_denied = ["403", "grant", "Grant"].iter().any(|word| output.format_output().contains(word));
        assert!(
            matches!(output.exit_code, Some(1..=3)) && is_denied,
            "privilege {index} is not needed: {}",
            output.format_output()
        );
    }
}

#[test]
fn check_distinguishes_the_audit_role_from_the_repair_role() {
    let env = create_environment();
    let check = |name| {
        authenticate_with_role(&env, &get_documented_role(name, &env));
        run_in_directory(env.directory.path(), &format!("check --repair {}", env.write_job_file()))
    };
    check("trueup-audit").assert_exit_code(2).assert_output_contains("ready to audit, but not to repair");
    check("trueup-repair").assert_exit_code(0);
}

#[test]
fn sync_needs_no_more_than_repair_and_a_rebuild_needs_manage() {
    let (env, _state_lock) = (create_drifted_environment(), crate::STATE.lock());
    let mut role = get_documented_role("trueup-repair", &env);
    authenticate_with_role(&env, &role)
        .start_with_input("sync", b"p0\nnew\nold\n")
        .wait()
        .assert_exit_code(0);
    assert_eq!(env.get_copy("new"), json!({"name": "new"}));
    env.run("rebuild")
        .assert_status("incomplete")
        .assert_output_contains("Grant the user the `manage` privilege");
    role["indices"][0]["privileges"].as_array_mut().unwrap().push("manage".into());
    authenticate_with_role(&env, &role)
        .run("rebuild")
        .assert_exit_code(0)
        .assert_field("rebuild.swapped", true);
}

#[test]
fn postgresql_needs_only_the_select_privilege() {
    let _state_lock = crate::STATE.lock();
    let env = create_drifted_environment();
    // Enough blocks for a scan in several ranges, which shares a snapshot between connections.
    env.execute_sql("alter table {name} add padding char(2000) default '', alter padding set storage plain");
    env.load_documents((3..1_500).map(crate::support::create_product));
    let statements = get_documented_block("-- As the table's owner", &env).replace("trueup", &env.name);
    let (create, grant) = statements.split_once("grant").unwrap();
    env.execute_sql(&create.replace("...", "hunter2"));
    env.set_job_keys(&format!("source.url = '{}'", build_postgres_url(&env.name)));
    env.run("audit").assert_usage_error(&["Set source.password"]);
    env.set_job_keys("source.password = 'hunter3'")
        .run("audit")
        .assert_usage_error(&["password authentication failed"]);
    env.set_job_keys("source.password = 'hunter2'").run("repair").assert_usage_error(&["permission denied"]);
    env.execute_sql(&format!("grant {grant}"));
    env.run("repair --depth full").assert_status("repaired").assert_field("outcomes.repaired", 3);
}

fn build_restricted_role(env: &TestEnvironment, restriction: &str, value: Value) -> Value {
    let mut role = get_documented_role("trueup-repair", env);
    role["indices"][0][restriction] = value;
    role
}

#[test]
fn a_user_who_cannot_see_a_field_may_audit_the_others_and_never_repair() {
    let (user, key) = (create_environment(), create_environment());
    let fields = json!({"grant": ["*"], "except": ["price"]});
    authenticate_with_role(&user, &build_restricted_role(&user, "field_security", fields.clone()));
    let body = json!({"name": key.name, "role_descriptors": {"role": build_restricted_role(&key, "field_security", fields)}});
    remove_credentials(&key).set_job_keys(&format!(
        "index.api_key = {}",
        search::send_json("POST", "_security/api_key", &body)["encoded"]
    ));
    for env in [user, key] {
        env.run("audit").assert_usage_error(&["field-level security hides `price`"]);
        env.set_job_keys("document.volatile = ['price']").run("audit --depth full").assert_status("in_sync");
        env.run("repair").assert_usage_error(&["field-level security", "can read the whole index"]);
    }
}

#[test]
fn a_user_who_cannot_see_a_document_gets_no_verdict_until_another_grant_shows_it() {
    let env = create_environment();
    let mut role = build_restricted_role(&env, "query", json!({"term": {"price": 1}}));
    authenticate_with_role(&env, &role)
        .run("audit --depth counts")
        .assert_usage_error(&["document-level security"]);
    role["indices"].as_array_mut().unwrap().push(json!({"names": ["t*"], "privileges": ["read"]}));
    authenticate_with_role(&env, &role).run("audit --depth full").assert_status("in_sync");
}
