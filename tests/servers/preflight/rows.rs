//! Rows that the indexer excludes on purpose are not indexed.

use serde_json::json;

use super::{create_table, index_rows, without_field};
use crate::support::{TestEnvironment, create_product};

#[test]
fn soft_deleted_rows_are_refused_and_other_missing_rows_are_repaired() {
    let env = create_table("n as price, case when n % 4 = 0 then now() end as deleted_at", 400, json!({}));
    // Two deleted rows are still indexed.
    index_rows(&env, "deleted_at is null and id <> 7 or id in (4, 8)", |row| {
        without_field(row, "deleted_at")
    });
    env.set_job_keys("document.fields = ['id', 'updated_at', 'price']").write_file("ids.txt", "12");
    env.run_without_report("check", "--repair")
        .assert_exit_code(2)
        .assert_output_contains("`deleted_at` is not null");
    env.run("repair --ids ids.txt").assert_status("drift").assert_findings(&["12 missing refused"]);
    env.start_with_input("sync", b"12\n")
        .wait()
        .assert_status("drift")
        .assert_findings(&["12 missing refused"]);
    env.run("rebuild")
        .assert_status("drift")
        .assert_field("rebuild.swapped", false)
        .assert_output_contains("`deleted_at`");
    let output = env
        .run("repair")
        .assert_status("drift")
        .assert_field("outcomes.refused", 98)
        .assert_field("outcomes.repaired", 1);
    output
        .assert_field("refusals.0.guard", "excluded_rows")
        .assert_output_contains("where deleted_at is null");
    assert_eq!(env.list_copies().len(), 302);
}

#[test]
fn a_rare_value_is_found_in_an_index_larger_than_the_sample() {
    let columns = "case when n % 1000 = 0 then 'draft' else 'live' end as status, n % 2000 as seller";
    let env = create_table(columns, 6_000, json!({}));
    index_rows(&env, "status = 'live' and id % 37 <> 0", |row| row);
    let output = env
        .run("repair")
        .assert_status("drift")
        .assert_field("outcomes.refused", 6)
        .assert_field("outcomes.repaired", 162);
    assert!(
        !output.assert_output_contains("`status`").format_output().contains("draft"),
        "values are only shown with report.values"
    );
}

#[test]
fn a_column_outside_the_document_identifies_excluded_rows() {
    let env = TestEnvironment::with_products(50);
    env.execute_sql(
        "alter table {name} add is_hidden bool;
         insert into {name} select 'h' || id, version, doc, true from {name} limit 4;
         insert into {name} select 'new', version, doc from {name} limit 1",
    );
    env.run("repair")
        .assert_status("drift")
        .assert_field("outcomes.refused", 4)
        .assert_field("outcomes.repaired", 1)
        .assert_output_contains("`is_hidden`");
}

#[test]
fn rows_that_the_indexer_skips_by_their_key_are_refused() {
    let env = TestEnvironment::with_products(50);
    (50..55).map(create_product).for_each(|(id, body)| env.put_row(&format!("_sync:{id}"), 1, body));
    env.put_row("p99", 1, create_product(99).1);
    env.run("repair")
        .assert_status("drift")
        .assert_field("outcomes.refused", 5)
        .assert_field("outcomes.repaired", 1)
        .assert_output_contains("_sync:");
}
