//! A repair does not write a field differently than the indexer would.

use serde_json::{Value, json};

use super::{create_table, index_rows, read_time, update_rows, with_field, without_field};
use crate::common::run_in_directory;
use crate::support::{TestEnvironment, get_server_url, search};

/// Runs `init` for the test's table and alias, and returns the `[document]` table of `draft.toml`.
fn draft_job(env: &TestEnvironment) -> toml::Value {
    let line = format!(
        "init --source {} --index {} --alias {} --set index.versioning=internal --set compare.settle=0s --out draft.toml",
        get_server_url("TRUEUP_TEST_POSTGRES"),
        search::get_url(),
        env.name
    );
    run_in_directory(env.directory.path(), &line).assert_exit_code(0);
    let text = std::fs::read_to_string(env.directory.path().join("draft.toml")).unwrap();
    text.parse::<toml::Table>().unwrap()["document"].clone()
}

#[test]
fn an_omitted_field_is_refused_although_no_stamp_agrees() {
    let env = create_table("'item' as name, n as price", 200, json!({}));
    index_rows(&env, "true", |row| row);
    update_rows(&env, "name = 'renamed'", "true");
    env.set_job_keys("document.transform = 'del(.price)'").write_file("ids.txt", "7");
    for command in ["repair", "repair --allow-writes 200", "repair --ids ids.txt", "rebuild"] {
        env.run(command)
            .assert_status("drift")
            .assert_output_contains("erase `price`")
            .assert_field("outcomes.repaired", 0);
    }
    env.start_with_input("sync", b"7\n")
        .wait()
        .assert_status("drift")
        .assert_output_contains("erase `price`");
    env.run_without_report("check", "--repair").assert_exit_code(2).assert_output_contains("`price`");
    assert_eq!(env.get_write_count(), 200);
    env.run("repair --ids ids.txt --trust-field name").assert_status("drift");
    env.run("repair --ids ids.txt --trust-field price").assert_status("repaired");
}

#[test]
fn text_that_the_indexer_computes_is_opaque_and_not_volatile() {
    let env = create_table("'<p>text ' || n || '</p>' as description", 100, json!({}));
    index_rows(&env, "true", |row| with_field(row.clone(), "description", format!("text {}", row["id"])));
    assert_eq!(draft_job(&env)["opaque"], toml::Value::from(vec!["description"]));
    update_rows(&env, "description = '<p>new</p>'", "id = 1");
    env.set_job_keys("document.volatile = ['description']");
    env.run("repair")
        .assert_status("drift")
        .assert_findings(&["1 stale refused"])
        .assert_output_contains("replace the text of `description`");
    env.remove_job_key("document")
        .set_job_keys("document.opaque = ['description', 'updated_at']\nrepair.orphans = 'delete'");
    env.execute_sql("delete from {name} where id = 2");
    let output = env
        .run("repair --depth full")
        .assert_status("drift")
        .assert_findings(&["1 stale refused", "2 orphaned repaired"]);
    output.assert_output_contains("document.opaque");
    assert_eq!(env.get_copy("1")["description"], "text 1");
}

#[test]
fn an_ignored_field_with_child_ids_is_not_left_stale() {
    let reviews =
        "(select jsonb_agg(jsonb_build_object('id', n * 10 + k)) from generate_series(0, n % 3) k) as review";
    let env = create_table(&format!("n as price, {reviews}"), 100, json!({}));
    index_rows(&env, "id < 100", |row| {
        let ids =
            Value::from_iter(row["review"].as_array().unwrap().iter().map(|review| review["id"].clone()));
        with_field(row, "_meta", json!({"review": {"id": ids}}))
    });
    assert_eq!(draft_job(&env)["opaque"], toml::Value::from(vec!["_meta"]));
    update_rows(&env, r#"review = review || '{"id": 9999}'"#, "id = 1");
    update_rows(&env, "price = 0", "id = 2");
    let output = env
        .set_job_keys("document.ignore = ['_meta']")
        .run("repair")
        .assert_status("drift")
        .assert_output_contains("built from `review.id`");
    output.assert_findings(&["1 stale refused", "2 stale repaired", "100 missing refused"]);
    assert_eq!(env.get_copy("2")["_meta"]["review"]["id"], json!([20, 21, 22]));
}

#[test]
fn new_text_does_not_keep_the_old_vector() {
    let env = create_table("'text ' || n as text, n as price", 50, json!({}));
    index_rows(&env, "true", |row| with_field(row, "embedding", json!([0.25, 0.5, 0.125])));
    update_rows(&env, "text = 'other'", "id = 1");
    update_rows(&env, "price = 0", "id = 2");
    env.set_job_keys("document.ignore = ['embedding']");
    env.run("repair")
        .assert_status("drift")
        .assert_findings(&["1 stale refused", "2 stale repaired"])
        .assert_output_contains("`embedding` is a vector");
    env.run("rebuild")
        .assert_status("drift")
        .assert_field("rebuild.swapped", false)
        .assert_output_contains("`embedding` is a vector");
}

#[test]
fn a_field_inside_an_array_is_not_dropped() {
    let env =
        create_table("jsonb_build_array(jsonb_build_object('sku', n, 'cost', 2)) as lines", 50, json!({}));
    index_rows(&env, "true", |row| row);
    env.set_job_keys("document.fields = ['id', 'updated_at', 'lines.sku']");
    env.run("rebuild")
        .assert_status("drift")
        .assert_field("rebuild.swapped", false)
        .assert_output_contains("`lines.cost`");
}

#[test]
fn a_rare_field_is_not_erased_and_other_writes_proceed() {
    let env = create_table("n as price, case when n % 20 = 0 then 5 end as discount", 400, json!({}));
    index_rows(&env, "id < 399", |row| {
        if row["discount"].is_null() { without_field(row, "discount") } else { row }
    });
    update_rows(&env, "price = 0", "id = 1");
    env.set_job_keys("document.transform = 'del(.discount)'");
    // The 19 copies that have the field, and the new row that has it.
    let output =
        env.run("repair --depth full").assert_status("drift").assert_output_contains("erase `discount`");
    output.assert_field("outcomes.refused", 20).assert_field("outcomes.repaired", 2);
    assert_eq!((&env.get_copy("20")["discount"], &env.get_copy("1")["price"]), (&json!(5), &json!(0)));
}

#[test]
fn a_changed_type_and_an_added_field_are_refused() {
    let env = create_table("n as price, 'secret' as note", 50, json!({}));
    index_rows(&env, "true", |row| {
        without_field(with_field(row.clone(), "price", row["price"].to_string()), "note")
    });
    update_rows(&env, "price = price + 1", "true");
    env.run("repair --allow-writes 50")
        .assert_status("drift")
        .assert_field("outcomes.refused", 50)
        .assert_output_contains("add `note`");
    env.run("repair --allow-writes 50 --trust-field note")
        .assert_field("outcomes.refused", 50)
        .assert_output_contains("type of `price`");
    assert_eq!(env.get_write_count(), 50);
}

#[test]
fn a_routed_copy_is_not_moved_by_a_job_without_routing() {
    let env = create_table("n as price", 40, json!({}));
    index_rows(&env, "id > 1", |row| row);
    let row = env.query("select row_to_json(t)::text from {name} t where id = 1")[0].get::<_, String>(0);
    env.put_copy_at(1, Some("tenant"), "1", 1, row);
    update_rows(&env, "price = 0", "id = 2");
    let output = env
        .run("repair --depth full")
        .assert_status("drift")
        .assert_findings(&["1 misplaced refused", "2 stale repaired"]);
    output.assert_output_contains("set index.routing");
    assert!(env.list_copies().contains(&"1 tenant 1".to_owned()));
}

#[test]
fn a_copy_moves_to_the_index_that_the_target_names() {
    let env = create_table("1 as vendor", 20, json!({}));
    env.add_index(2, json!({}));
    index_rows(&env, "true", |row| row);
    update_rows(&env, "vendor = 2", "id = 1");
    env.execute_sql("update {name} set vendor = 2 where id = 2");
    index_rows(&env, "id = 2", |row| row);
    env.set_job_keys("index.target = '{name}-{vendor}'");
    env.run("repair --depth full")
        .assert_status("repaired")
        .assert_findings(&["1 misplaced repaired", "2 misplaced repaired"]);
    let copies = env.list_copies();
    assert_eq!((copies.len(), &copies[18..]), (20, &["2 - 1".to_owned(), "2 - 2".to_owned()][..]));
}

#[test]
fn a_constant_is_inferred_and_no_document_is_created_without_it() {
    let env = create_table("n as price", 50, json!({}));
    index_rows(&env, "id < 50", |row| with_field(row, "_entity_type", "Book"));
    env.set_job_keys("document.ignore = ['_entity_type']");
    env.run("repair")
        .assert_status("drift")
        .assert_findings(&["50 missing refused"])
        .assert_output_contains("lack `_entity_type`");
    assert_eq!(draft_job(&env)["transform"].as_str(), Some(r#". + {_entity_type: "Book"}"#));
    run_in_directory(env.directory.path(), "repair draft.toml").assert_exit_code(0);
    assert_eq!(env.get_copy("50")["_entity_type"], "Book");
}

#[test]
fn a_date_format_that_rejects_the_jobs_times_fails_the_check() {
    let env = create_table(
        "to_char(now(), 'YYYY-MM-DD') as day",
        20,
        json!({"day": {"type": "date", "format": "dd/MM/yyyy"}}),
    );
    env.run_without_report("check", "--repair").assert_exit_code(2).assert_output_contains("`day`");
}

#[test]
fn a_write_time_in_epoch_seconds_is_a_stamp() {
    let format = json!({"updated_at": {"type": "date", "format": "epoch_second||strict_date_optional_time"}});
    let env = create_table("n as price", 200, format);
    index_rows(&env, "true", |row| {
        with_field(row.clone(), "updated_at", read_time(&row["updated_at"]).timestamp())
    });
    env.run("audit --depth stamps").assert_status("in_sync").assert_field("hashed", 0);
    env.set_job_keys("document.transform = '.price += 1'")
        .run("repair")
        .assert_status("drift")
        .assert_output_contains("change `price`");
    assert_eq!(env.get_write_count(), 200);
}

#[test]
fn a_field_that_the_job_always_leaves_null_is_not_erased() {
    let env = create_table("'item' as name, n as price", 200, json!({}));
    index_rows(&env, "true", |row| row);
    update_rows(&env, "name = 'renamed'", "true");
    env.set_job_keys("document.transform = '.price = .misspelled'");
    for command in ["repair --allow-writes 200", "rebuild"] {
        env.run(command)
            .assert_status("drift")
            .assert_output_contains("erase `price`")
            .assert_field("outcomes.repaired", 0);
    }
    assert_eq!(env.get_copy("7")["price"], 7);
}

#[test]
fn an_integer_vector_in_one_copy_is_not_left_stale() {
    let env = create_table("'item' as name", 50, json!({}));
    index_rows(&env, "id <> 7", |row| row);
    index_rows(&env, "id = 7", |row| with_field(row, "terms", Vec::from_iter(0..64)));
    update_rows(&env, "name = 'renamed'", "id in (7, 8)");
    env.set_job_keys("document.ignore = ['terms']");
    env.run("repair")
        .assert_status("drift")
        .assert_findings(&["7 stale refused", "8 stale repaired"])
        .assert_output_contains("`terms` is a vector");
}

#[test]
fn a_write_time_gets_its_initial_value_from_the_transform() {
    let env = create_table("n as price", 50, json!({}));
    index_rows(&env, "id <> 7", |row| with_field(row, "indexed_at", "2026-06-01T00:00:00Z"));
    assert_eq!(draft_job(&env)["ignore"], toml::Value::from(vec!["indexed_at"]));
    update_rows(&env, "price = 0", "id = 8");
    env.set_job_keys("document.ignore = ['indexed_at']");
    env.run("repair")
        .assert_findings(&["7 missing refused", "8 stale repaired"])
        .assert_output_contains("initial value");
    update_rows(&env, "price = 0", "id = 9");
    env.set_job_keys("document.transform = '.indexed_at = .updated_at'");
    env.set_job_keys("document.fields = ['id', 'price', 'updated_at', 'indexed_at']");
    assert!(
        !env.run_without_report("check", "--repair")
            .assert_exit_code(0)
            .format_output()
            .contains("would lack")
    );
    env.run("repair").assert_status("repaired").assert_findings(&["7 missing repaired", "9 stale repaired"]);
    assert_eq!(read_time(&env.get_copy("7")["indexed_at"]), read_time(&env.get_copy("7")["updated_at"]));
    assert_eq!(env.get_copy("9")["indexed_at"], "2026-06-01T00:00:00Z");
}

#[test]
fn a_field_that_a_flag_hides_in_a_few_rows_is_not_exposed() {
    let columns = "'user' || n as email, n % 25 = 0 as hide_email, n as price, case when n % 30 = 1 then 0 end as sale_price, n as stock";
    let env = create_table(columns, 600, json!({}));
    index_rows(&env, "true", |row| {
        let email = if row["hide_email"] == true { Value::Null } else { row["email"].clone() };
        let price = if row["sale_price"].is_null() { &row["price"] } else { &row["sale_price"] };
        json!({"updated_at": row["updated_at"], "email": email, "price": price, "stock": row["stock"]})
    });
    assert_eq!(draft_job(&env)["opaque"], toml::Value::from(vec!["email", "price"]));
    env.execute_sql("update {name} set stock = 0 where id between 2 and 21");
    env.set_job_keys("document.fields = ['updated_at', 'email', 'price', 'stock']");
    let output = env
        .run("repair --depth full")
        .assert_field("outcomes.refused", 44)
        .assert_field("outcomes.repaired", 20);
    output
        .assert_output_contains("`email` in rows whose `hide_email` is true")
        .assert_output_contains("`price` in rows whose `sale_price` is not null");
    assert_eq!((&env.get_copy("25")["email"], &env.get_copy("31")["price"]), (&Value::Null, &json!(0)));
}
