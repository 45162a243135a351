//! One suite that every source must pass.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Value, json};

use crate::support::{CouchbaseFixture, TestEnvironment};

/// A source that the tests can fill. Each document's `at` is its update time.
pub trait Fixture {
    /// Also points the environment's job at the source.
    fn new(env: &Arc<TestEnvironment>) -> Self;
    /// Creates or replaces documents, or deletes those given as `None`.
    fn write_documents(&mut self, documents: &[(String, Option<String>)]);
}

struct TableFixture(Arc<TestEnvironment>);

impl Fixture for TableFixture {
    fn new(env: &Arc<TestEnvironment>) -> Self {
        env.execute_sql("create view {name}_v as select id, doc, doc->>'at' as at from {name}");
        env.remove_job_key("source.version").set_job_keys("source = {table = '{name}_v', updated_at = 'at'}");
        Self(env.clone())
    }

    fn write_documents(&mut self, documents: &[(String, Option<String>)]) {
        self.0.execute_sql("begin");
        for (id, body) in documents {
            match body {
                Some(body) => self.0.put_row(id, 1, body),
                None => _ = self.0.execute_sql(&format!("delete from {{name}} where id = $id${id}$id$")),
            }
        }
        self.0.execute_sql("commit");
    }
}

impl Fixture for CouchbaseFixture {
    fn new(env: &Arc<TestEnvironment>) -> Self {
        let fixture = Self::new(env, &["at"]);
        env.set_job_keys("source = {updated_at = 'at', page_size = 100}");
        fixture
    }

    fn write_documents(&mut self, documents: &[(String, Option<String>)]) {
        self.put_documents(documents.iter().filter_map(|(key, body)| Some((key, body.as_ref()?))));
        documents.iter().filter(|(_, body)| body.is_none()).for_each(|(key, _)| self.delete_document(key));
    }
}

struct FileFixture(Arc<TestEnvironment>, BTreeMap<String, String>);

impl Fixture for FileFixture {
    fn new(env: &Arc<TestEnvironment>) -> Self {
        env.remove_job_key("source").write_file("export", "");
        env.set_job_keys("source = {kind = 'file', path = 'export', id = 'key', document = 'doc', updated_at = 'doc.at', authoritative = true}");
        Self(env.clone(), BTreeMap::new())
    }

    fn write_documents(&mut self, documents: &[(String, Option<String>)]) {
        for (id, body) in documents {
            match body {
                Some(body) => {
                    self.1.insert(id.clone(), format!("{{\"key\": {}, \"doc\": {body}}}\n", json!(id)))
                }
                None => self.1.remove(id),
            };
        }
        self.0.write_file("export", String::from_iter(self.1.values().cloned()));
    }
}

fn build_document(day: u32, value: impl Into<Value>) -> String {
    json!({"at": format!("2024-03-{day:02}T10:00:00Z"), "value": value.into()}).to_string()
}

fn create_change(id: &str, body: Option<String>) -> (String, Option<String>) {
    (id.to_owned(), body)
}

/// Documents `p0` to `p{count - 1}` on both sides.
fn create_in_sync_environment<F: Fixture>(count: u32) -> (Arc<TestEnvironment>, F) {
    let env = TestEnvironment::with_index(
        json!({"mappings": {"dynamic": false, "properties": {"at": {"type": "date"}}}}),
    );
    env.set_job_keys("index = {versioning = 'internal', updated_at = 'at'}\nrepair.orphans = 'delete'");
    let (mut source, documents) = (F::new(&env), (0..count).map(|n| (format!("p{n}"), build_document(1, n))));
    source.write_documents(&Vec::from_iter(documents.clone().map(|(id, body)| (id, Some(body)))));
    env.index_documents(1, documents);
    (env, source)
}

pub fn is_in_sync_at_every_depth<F: Fixture>() {
    let (env, _source) = create_in_sync_environment::<F>(2_500);
    for (depth, hashed) in [("counts", 0), ("stamps", 0), ("sample", 1_000), ("full", 2_500)] {
        env.run(&format!("audit --depth {depth}"))
            .assert_status("in_sync")
            .assert_field("source_count", 2_500)
            .assert_field("hashed", hashed)
            .assert_field("settled", 0);
    }
}

pub fn drift_is_found_and_repaired<F: Fixture>() {
    let (env, mut source) = create_in_sync_environment::<F>(50);
    source.write_documents(&[
        create_change("new", Some(build_document(2, 0))),
        create_change("p0", None),
        create_change("p1", Some(build_document(2, 0))),
        create_change("p2", Some(build_document(1, 0))),
    ]);
    let stamp_audit = env.run("audit --depth stamps").assert_status("drift").assert_findings(&[
        "new missing found",
        "p0 orphaned found",
        "p1 stale found",
    ]);
    assert!(stamp_audit.get_field("lag.max_seconds").is_number());
    env.run("repair --depth full")
        .assert_status("repaired")
        .assert_field("outcomes.repaired", 4)
        .assert_field("drift.mismatched", 1);
    assert_eq!(
        [env.get_copy("p0"), env.get_copy("p2")],
        [Value::Null, build_document(1, 0).parse().unwrap()]
    );
    env.run("audit --depth full").assert_status("in_sync");
}

pub fn special_ids_and_large_numbers_are_preserved<F: Fixture>() {
    let (env, mut source) = create_in_sync_environment::<F>(1);
    let ids = ["a\"b", "a\\b", "a/b", "a\nb", "😀", "a'`b", "ışık", "IŞIK"];
    source.write_documents(&ids.map(|id| create_change(id, Some(build_document(1, json!([id, u64::MAX]))))));
    env.run("repair").assert_status("repaired").assert_field("drift.missing", ids.len());
    ids.iter().for_each(|id| assert_eq!(env.get_copy(id)["value"], json!([id, u64::MAX])));
    env.list_copies();
    env.run("audit --depth stamps").assert_status("in_sync").assert_field("settled", 0);
}

pub fn listed_ids_are_read_without_a_scan<F: Fixture>() {
    let (env, mut source) = create_in_sync_environment::<F>(5);
    source.write_documents(&[
        create_change("p0", None),
        create_change("p1", Some(build_document(2, 0))),
        create_change("p2", None),
    ]);
    let ids = format!("p0\np1\np3\nnever\n{}\n", "x".repeat(600));
    env.start_with_input("repair --ids -", ids.as_bytes())
        .wait()
        .assert_status("repaired")
        .assert_findings(&["p0 orphaned repaired", "p1 stale repaired"]);
}

pub fn an_empty_source_deletes_nothing<F: Fixture>() {
    let (env, mut source) = create_in_sync_environment::<F>(2);
    source.write_documents(&[create_change("p0", None), create_change("p1", None)]);
    env.run("repair").assert_status("drift").assert_field("refusals.0.guard", "empty_source");
    env.start_with_input("repair --ids -", b"p0")
        .wait()
        .assert_status("drift")
        .assert_field("refusals.0.guard", "empty_source");
    assert_eq!(env.get_write_count(), 2);
}

pub fn a_document_over_the_depth_limit_is_unreadable<F: Fixture>() {
    let (env, mut source) = create_in_sync_environment::<F>(2);
    source.write_documents(&[create_change(
        "p0",
        Some(format!(r#"{{"a": {}{}}}"#, "[".repeat(250), "]".repeat(250))),
    )]);
    env.run("repair --depth full").assert_status("drift").assert_findings(&["p0 unreadable refused"]);
    assert_eq!(env.get_write_count(), 2);
}

macro_rules! suite {
    ($module:ident, $fixture:ty) => {
        mod $module {
            suite!(@ $fixture: is_in_sync_at_every_depth drift_is_found_and_repaired special_ids_and_large_numbers_are_preserved
                listed_ids_are_read_without_a_scan an_empty_source_deletes_nothing a_document_over_the_depth_limit_is_unreadable);
        }
    };
    (@ $fixture:ty: $($test:ident)*) => {
        $(#[test] fn $test() { super::$test::<$fixture>() })*
    };
}

suite!(couchbase, super::CouchbaseFixture);
suite!(postgres, super::TableFixture);
suite!(file, super::FileFixture);
