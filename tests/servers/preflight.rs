//! The write preflight, which runs before the first write.

mod fields;
mod foreign;
mod indexers;
mod ordinary;
mod rows;
mod sources;
mod times;

use std::sync::Arc;

use serde_json::{Value, json};

use crate::support::{TestEnvironment, search};

/// A table of plain columns with an update time, an index with these field mappings, and a job with
/// internal versions. Each row is `select`ed from `n`, which runs from 1 to `row_count`.
fn create_table(columns: &str, row_count: u32, properties: Value) -> Arc<TestEnvironment> {
    let env = TestEnvironment::with_index(json!({"mappings": {"properties": properties}}));
    env.execute_sql(&format!(
        "drop table {{name}};
         create table {{name}} as select n as id, timestamptz '2026-03-01 10:00:00.1237+00' + n * interval '61.001 s' as updated_at,
             {columns} from generate_series(1, {row_count}) as n;
         alter table {{name}} add primary key (id)"
    ));
    env.remove_job_key("source.document").remove_job_key("source.version");
    env.set_job_keys(
        "source.updated_at = 'updated_at'\nindex = {versioning = 'internal', updated_at = 'updated_at'}",
    );
    env
}

/// Indexes the rows that match `condition`, converted by `build_document`.
fn index_rows(env: &TestEnvironment, condition: &str, build_document: impl Fn(Value) -> Value) {
    let rows = env.query(&format!(
        "select id::text, row_to_json(t)::text from {{name}} t where {condition} order by t.id"
    ));
    let to_write = |row: &postgres::Row| {
        (
            json!({"_id": row.get::<_, &str>(0)}),
            build_document(serde_json::from_str(row.get(1)).unwrap()).to_string(),
        )
    };
    search::send_bulk(&env.get_index_name(1), rows.iter().map(to_write));
}

/// Changes rows as the application would, while the indexer is down.
fn update_rows(env: &TestEnvironment, assignments: &str, condition: &str) {
    env.execute_sql(&format!("update {{name}} set {assignments}, updated_at = updated_at + interval '30 days 7.3 s' where {condition}"));
}

fn with_field(mut document: Value, name: &str, value: impl Into<Value>) -> Value {
    document[name] = value.into();
    document
}

fn without_field(mut document: Value, name: &str) -> Value {
    document.as_object_mut().unwrap().remove(name);
    document
}

fn read_time(value: &Value) -> chrono::DateTime<chrono::Utc> {
    value.as_str().unwrap().parse().unwrap()
}
