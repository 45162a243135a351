//! Documents that belong to another job are not deleted.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{create_table, index_rows, with_field};
use crate::support::{TestEnvironment, search};

/// A hundred documents of the job, one of which is an ordinary orphan, and five of another job.
fn create_shared_index(prefix: &str, other: &Value) -> Arc<TestEnvironment> {
    let env = create_table("'title' as title, n as price", 100, json!({}));
    index_rows(&env, "true", |row| with_field(row, "type", "book"));
    search::send_bulk(
        &env.get_index_name(1),
        (501..506).map(|n| (json!({"_id": format!("{prefix}{n}")}), other.to_string())),
    );
    env.execute_sql("delete from {name} where id = 1");
    env.set_job_keys("document.transform = '.type = \"book\"'\nrepair.orphans = 'delete'");
    env
}

#[test]
fn foreign_documents_are_detected_by_a_literal_an_id_prefix_or_their_fields() {
    for (prefix, other, expected) in [
        ("", json!({"type": "author", "title": "x", "price": 1}), "`type` is not `book`"),
        ("author:", json!({"title": "x", "price": 1}), "begin with `author:`"),
        ("", json!({"title": "x", "born": 1, "died": 2}), "`born`, `died`"),
        (
            "",
            json!({"id": 1, "updated_at": "2026-01-01", "type": "book", "title": "x", "director": "y"}),
            "`director`",
        ),
    ] {
        let env = create_shared_index(prefix, &other);
        env.write_file("ids.txt", format!("{prefix}501"));
        env.run("repair --ids ids.txt").assert_status("drift").assert_field("outcomes.refused", 1);
        env.run("rebuild")
            .assert_status("drift")
            .assert_field("rebuild.swapped", false)
            .assert_output_contains(expected);
        let output = env
            .run("repair")
            .assert_status("drift")
            .assert_field("outcomes.refused", 5)
            .assert_field("outcomes.repaired", 1);
        output.assert_field("refusals.0.guard", "foreign_documents").assert_output_contains(expected);
        env.run("repair --trust-job").assert_status("repaired").assert_field("deleted", 5);
    }
}

#[test]
fn translations_in_another_index_are_not_deleted_as_extra_copies() {
    for orphans in ["ignore", "delete"] {
        let env = create_table("'title' as title", 100, json!({}));
        env.add_index(2, json!({}));
        index_rows(&env, "true", |row| row);
        for id in 1..=5 {
            env.put_copy_at(
                2,
                None,
                &id.to_string(),
                1,
                with_field(env.get_copy(&id.to_string()), "title", "Titel"),
            );
        }
        env.set_job_keys(&format!("repair.orphans = '{orphans}'"));
        env.run("repair")
            .assert_status("drift")
            .assert_field("outcomes.refused", 5)
            .assert_output_contains(&env.get_index_name(2));
        assert_eq!(env.list_copies().len(), 105);
    }
}

#[test]
fn a_longer_id_prefix_belongs_to_another_job() {
    let env = TestEnvironment::new();
    env.execute_sql(
        "insert into {name} select 'order_' || n, 1, '{\"total\": 1}' from generate_series(1, 50) n",
    );
    env.run("repair --allow-writes 50").assert_status("repaired");
    let to_write = |n| (json!({"_id": format!("order_item_{n}")}), json!({"total": 1}).to_string());
    search::send_bulk(&env.get_index_name(1), (1..=4).map(to_write));
    env.set_job_keys("repair.orphans = 'delete'");
    env.run("repair")
        .assert_status("drift")
        .assert_field("outcomes.refused", 4)
        .assert_output_contains("begin with `order_item_`");
}
