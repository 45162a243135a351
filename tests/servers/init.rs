//! `init` drafts a job under which a healthy index is in sync, with a `TODO` for what the sample does not determine.

use couchbase_standin::{PASSWORD, USERNAME};
use serde_json::{Value, json};

use crate::common::{RunOutput, RunningProcess, create_command, run_in_directory};
use crate::support::couchbase::{CouchbaseFixture, create_connector_environment};
use crate::support::{TestEnvironment, create_product, get_server_url, search};

struct DraftedJob<'a> {
    env: &'a TestEnvironment,
    text: String,
    job: Value,
    todo_keys: Vec<String>,
}

fn run_init(env: &TestEnvironment, flags: &str) -> RunOutput {
    let line = format!("init --index {} --alias {} --out draft.toml {flags}", search::get_url(), env.name);
    run_in_directory(
        env.directory.path(),
        &line.replace("{postgres}", &get_server_url("TRUEUP_TEST_POSTGRES")),
    )
}

#[track_caller]
fn create_draft<'a>(env: &'a TestEnvironment, flags: &str) -> DraftedJob<'a> {
    let _ = std::fs::remove_file(env.directory.path().join("draft.toml"));
    let result = run_init(env, &format!("{flags} --json")).assert_exit_code(0).parse_json();
    let text = std::fs::read_to_string(env.directory.path().join("draft.toml")).unwrap();
    let todo_keys = result["jobs"][0]["questions"].as_array().unwrap().iter();
    let todo_keys = todo_keys.map(|todo| todo["key"].as_str().unwrap().to_owned()).collect();
    DraftedJob { env, job: toml::from_str(&text).unwrap(), text, todo_keys }
}

impl DraftedJob<'_> {
    /// `expected` has dotted keys, and null for one that must be unset.
    #[track_caller]
    fn assert_keys(self, expected: Value) -> Self {
        for (key, value) in expected.as_object().unwrap() {
            assert_eq!(
                key.split('.').fold(&self.job, |table, name| &table[name]),
                value,
                "{key} in\n{}",
                self.text
            );
        }
        self
    }

    #[track_caller]
    fn assert_todos(self, keys: &[&str]) -> Self {
        assert_eq!(self.todo_keys, keys, "{}", self.text);
        assert_eq!(self.text.matches("# TODO: ").count(), keys.len());
        self
    }

    /// Runs the draft unchanged, except that `settle` is 0.
    fn run(&self, command: &str) -> RunOutput {
        self.env.write_file("quick.toml", self.text.replace("# settle = \"15s\"", "settle = \"0s\""));
        let output_directory = self.env.directory.path().join(format!("out-{}", fastrand::u64(..)));
        let mut process = create_command(self.env.directory.path());
        process.args([command, "quick.toml", "--depth", "full", "--out"]).arg(&output_directory);
        RunningProcess::start(process, output_directory, b"").wait()
    }
}

/// Indexes the rows of `query`. Each has a bulk action and a document.
fn index_rows(env: &TestEnvironment, query: &str) {
    let rows = env.query(&format!("select action::text, body::text from ({query}) as t(action, body)"));
    search::send_bulk(
        &env.get_index_name(1),
        rows.iter().map(|row| (serde_json::from_str(row.get(0)).unwrap(), row.get(1))),
    );
}

#[test]
fn a_draft_for_a_json_column_with_external_versions_can_repair() {
    let env = TestEnvironment::with_products(60);
    env.execute_sql("update {name} set version = 100 + length(doc::text), doc = doc || '{\"cost\": 1}'");
    index_rows(
        &env,
        "select json_build_object('_id', id, 'version', version, 'version_type', 'external'), doc - 'cost' || '{\"seen\": 1}' from {name}",
    );
    env.put_row("p1", 999, json!({"name": "renamed", "cost": 2}));
    let mut drafted = create_draft(&env, "--source {postgres}").assert_todos(&["document.opaque"]).assert_keys(json!({
        "source.table": env.name, "source.id": "id", "source.document": "doc", "source.version": "version",
        "index.versioning": "external", "index.routing": null, "document.transform": null, "document.opaque": ["seen"],
        "document.fields": ["name", "price", "seller"],
    }));
    drafted.run("repair").assert_status("drift").assert_findings(&["p1 stale refused"]);
    drafted.text = drafted.text.replace("opaque = ", "ignore = ");
    env.write_file("draft.toml", &drafted.text);
    run_in_directory(env.directory.path(), "check draft.toml --repair").assert_exit_code(0);
    drafted.run("repair").assert_status("repaired").assert_findings(&["p1 stale repaired"]);
    assert_eq!(env.get_copy("p1"), json!({"name": "renamed", "seen": 1}));
}

#[test]
fn renamed_fields_routing_and_omitted_nulls_are_inferred() {
    let env = TestEnvironment::new();
    env.execute_sql(
        "drop table {name};
         create table {name} (pk int primary key, number int unique, title text, note text, shop int, revision int, created_at timestamptz, modified_at timestamptz);
         insert into {name} select n, 61 - n, 'item ' || n, case when n % 2 = 0 then 'note' end, 100 + n % 5, 3 + n % 4, '2020-01-01', now() - n * interval '1 hour'
         from generate_series(1, 60) n",
    );
    index_rows(
        &env,
        "select json_build_object('_id', number::text, 'routing', shop::text), json_strip_nulls(json_build_object('id', number, 'name', title, 'note', note,
         'modified_at', floor(extract(epoch from modified_at) * 1000)::int8)) from {name}",
    );
    let drafted = create_draft(&env, "--source {postgres}").assert_todos(&[]).assert_keys(json!({
        "source.id": "number", "source.document": null, "source.version": "revision", "source.updated_at": "modified_at",
        "index.updated_at": "modified_at", "index.routing": "shop", "index.versioning": "internal",
        "document.transform": ". + {id: ($id | tonumber), name: .title} | with_entries(select(.value != null))",
    }));
    drafted.run("audit").assert_status("in_sync").assert_field("hashed", 60);
}

#[test]
fn columns_outside_the_document_and_monthly_indices_are_inferred() {
    let env = TestEnvironment::new();
    env.execute_sql(
        "alter table {name} add placed date, add updated_at timestamptz, alter doc type text;
         insert into {name} select 'o' || n, null, json_build_object('total', n, 'lines', json_build_array(json_build_object('sku', n, 'cost', 1))),
         date '2024-01-15' + n % 2 * 31, now() - n * interval '1 minute' from generate_series(1, 40) n",
    );
    search::send_json("DELETE", &env.get_index_name(1), &Value::Null);
    [202_401, 202_402].into_iter().for_each(|month| env.add_index(month, json!({})));
    index_rows(
        &env,
        "select json_build_object('_id', id, '_index', '{name}-' || to_char(placed, 'YYYYMM')),
         doc::jsonb #- '{lines,0,cost}' || jsonb_build_object('updated_at', updated_at) from {name}",
    );
    let drafted = create_draft(&env, "--source {postgres}").assert_todos(&["index.versioning"]).assert_keys(json!({
        "source.document": null, "source.version": null, "index.updated_at": "updated_at",
        "index.target": format!("{}-{{placed:%Y%m}}", env.name), "document.fields": ["total", "lines.sku", "updated_at"],
    }));
    drafted.run("audit").assert_status("in_sync").assert_field("hashed", 40);
}

#[test]
fn versioning_stays_unset_if_both_kinds_would_produce_the_same_versions() {
    for versioning in ["external", "internal"] {
        let env = TestEnvironment::new();
        env.set_job_keys(&format!("index.versioning = '{versioning}'"))
            .load_documents((0..40).map(create_product));
        let drafted = create_draft(&env, "--source {postgres}")
            .assert_todos(&["index.versioning"])
            .assert_keys(json!({"index.versioning": null}));
        drafted.run("audit").assert_status("in_sync");
        drafted.run("repair").assert_usage_error(&["index.versioning"]);
    }
}

#[test]
fn a_rare_routing_and_a_rare_index_only_field_get_todos() {
    let env = TestEnvironment::with_products(40);
    let flags = "--source {postgres} --set index.versioning=external";
    env.put_row("big", 1, json!({"seller": "s1"}));
    env.put_copy_at(1, Some("s1"), "big", 1, json!({"seller": "s1", "pinned": true}));
    create_draft(&env, flags)
        .assert_todos(&["index.routing", "document.opaque"])
        .assert_keys(json!({"index.routing": null, "document.opaque": ["pinned"]}));

    let env = TestEnvironment::with_products(40);
    env.put_row("big", 1, json!({"tenant": "t"}));
    env.put_copy_at(1, Some("t"), "big", 1, json!({"tenant": "t"}));
    let drafted = create_draft(&env, flags)
        .assert_todos(&["index.routing"])
        .assert_keys(json!({"index.routing": "tenant"}));
    drafted.run("audit").assert_status("in_sync");
}

#[test]
fn a_computed_field_is_opaque_and_the_report_lists_it() {
    let env = TestEnvironment::with_products(30);
    env.execute_sql(
        "update {name} set doc = jsonb_set(doc, '{price}', to_jsonb((doc->>'price')::int + 1000))",
    );
    let drafted = create_draft(&env, "--source {postgres} --set index.versioning=external")
        .assert_todos(&["document.opaque"]);
    drafted.run("audit").assert_status("in_sync").assert_field("excluded_fields", json!(["price"]));
}

#[test]
fn an_export_gives_the_same_draft_in_every_file_layout() {
    let env = TestEnvironment::with_products(30);
    let lines = (0..30)
        .map(create_product)
        .map(|(id, body)| json!({"_id": {"$oid": id}, "stock": 1, "value": body}).to_string());
    let lines = Vec::from_iter(lines);
    let draft_from_export = |content: String| {
        env.write_file("export.json", content);
        create_draft(&env, "--source export.json")
    };
    let clean = draft_from_export(lines.join("\n"))
        .assert_keys(json!({"source.id": "_id.$oid", "source.document": "value", "document": null}));
    clean.run("audit").assert_status("in_sync");
    for content in [
        format!("\u{feff}\r\n{}\r\n\r\n", lines.join("\r\n\r\n")),
        format!("\u{feff}[\r\n{}]", lines.join(",\r\n")),
    ] {
        assert_eq!(draft_from_export(content).text, clean.text);
    }
}

#[test]
fn no_secret_is_written_and_no_file_is_overwritten() {
    let env = TestEnvironment::with_products(3);
    let with_password = get_server_url("TRUEUP_TEST_POSTGRES") + "?password=hunter2";
    let output = run_init(&env, &format!("--source {with_password}"))
        .assert_exit_code(0)
        .assert_output_contains("SOURCE_URL in the environment");
    let read_draft = || std::fs::read_to_string(env.directory.path().join("draft.toml")).unwrap();
    let first = read_draft();
    assert!(
        first.contains("url = \"${SOURCE_URL}\"")
            && !(first.clone() + &output.format_output()).contains("hunter2"),
        "{first}"
    );
    run_init(&env, "--source {postgres}").assert_exit_code(2).assert_output_contains("draft.toml exists");
    assert_eq!(read_draft(), first);

    let mut command = create_command(env.directory.path());
    command
        .args([
            "init",
            "--source",
            &with_password,
            "--index",
            &search::get_url(),
            "--alias",
            &env.name,
            "--out",
            "-",
        ])
        .env("PG_URL", &with_password);
    RunningProcess::start(command, output.output_directory, b"")
        .wait()
        .assert_exit_code(0)
        .assert_output_contains("url = \"${PG_URL}\"");
}

#[test]
fn each_error_names_the_flag_to_change() {
    let env = TestEnvironment::with_products(3);
    env.write_file("other.ndjson", "{\"id\": \"q1\"}");
    for (flags, expected) in [
        ("--source {postgres} --table absent", "--table: there is no table"),
        ("--source other.ndjson", "--set source.id=VALUE"),
        ("--source absent.ndjson", "an existing export file"),
        ("--source couchbase://127.0.0.1:1", "--bucket"),
        ("--source {postgres} --set index.ruoting=a", "Did you mean `index.routing`"),
        ("--source {postgres} --set compare.sample=half", "TOML number"),
    ] {
        run_init(&env, flags).assert_exit_code(2).assert_output_contains(expected);
        assert!(!env.directory.path().join("draft.toml").exists());
    }
    env.execute_sql("update {name} set id = 'other-' || id");
    create_draft(&env, "--source {postgres}").assert_todos(&["source.id", "index.versioning"]);
}

fn format_couchbase_flags(env: &TestEnvironment, fixture: &CouchbaseFixture) -> String {
    format!(
        "--source {} --bucket shop/_default/{} --set source.username={USERNAME} --set source.password_file={}",
        fixture.server().connection_string(),
        env.name,
        env.write_file("password", PASSWORD).display()
    )
}

#[test]
fn the_connectors_envelope_is_recognised() {
    let (env, fixture) = create_connector_environment(0, CouchbaseFixture::with_stand_in);
    fixture
        .load_documents(&env, (0..30).map(create_product).map(|(id, body)| (format!("product::{id}"), body)));
    fixture.put_document("session::1", "{}");
    fixture.put_document("product::p1", json!({"name": "renamed"}).to_string());
    let drafted = create_draft(&env, &format_couchbase_flags(&env, &fixture))
        .assert_todos(&["source.key_prefix"])
        .assert_keys(json!({
            "source.key_prefix": "product::", "index.version": "meta.cas", "index.versioning": "internal",
            "document": {"envelope": "couchbase-connector"},
        }));
    run_in_directory(env.directory.path(), "check draft.toml --repair")
        .assert_exit_code(0)
        .assert_output_contains("29 of 30 sampled documents agree");
    drafted.run("repair").assert_status("repaired").assert_findings(&["product::p1 stale repaired"]);
}

#[test]
fn couchbase_documents_without_an_envelope_use_their_update_time_as_the_stamp() {
    let (env, fixture) = create_connector_environment(0, CouchbaseFixture::with_stand_in);
    let documents = Vec::from_iter(
        (0..30)
            .map(|n| (format!("k{n}"), json!({"n": n, "updatedAt": 1_700_000_000_000_u64 + n}).to_string())),
    );
    fixture.put_documents(documents.clone());
    env.index_documents(1, documents);
    let expected = json!({"source.updated_at": "updatedAt", "index.updated_at": "updatedAt", "index.version": null, "document": null});
    create_draft(&env, &format_couchbase_flags(&env, &fixture))
        .assert_keys(expected)
        .run("audit")
        .assert_status("in_sync");
    run_in_directory(env.directory.path(), "check draft.toml")
        .assert_exit_code(0)
        .assert_output_contains("CREATE INDEX");
}

#[test]
fn a_job_from_the_connectors_file_audits_its_index() {
    let (env, fixture) = create_connector_environment(20, CouchbaseFixture::with_stand_in);
    fixture.put_documents([("private1", "{}"), ("other", "{}")]);
    let connector = format!(
        "couchbase = {{hosts = ['unused'], bucket = 'shop', collections = ['_default.{name}']}}
         [elasticsearch]
         hosts = ['{}']
         docStructure.metadataFieldName = 'meta'
         type = [{{prefix = 'private', ignore = true}}, {{prefix = 'p', index = '{name}'}}]",
        search::get_url(),
        name = env.name
    );
    env.write_file("connector.toml", connector);
    let line = format!("init --from-connector connector.toml {}", format_couchbase_flags(&env, &fixture));
    run_in_directory(env.directory.path(), &line).assert_exit_code(0);
    let audit = run_in_directory(env.directory.path(), &format!("audit {}.toml --json", env.name))
        .assert_exit_code(0)
        .parse_json();
    assert_eq!((&audit["status"], &audit["source_count"]), (&json!("in_sync"), &json!(20)));
}

#[test]
fn an_incompatible_index_gets_a_todo() {
    let env = TestEnvironment::with_index(json!({"mappings": {"_source": {"excludes": ["price"]}}}));
    env.load_documents((0..20).map(create_product));
    let drafted =
        create_draft(&env, "--source {postgres}").assert_todos(&["index.alias", "index.versioning"]);
    assert!(drafted.text.contains("excludes `price` from `_source`"), "{}", drafted.text);
}
