//! Times are compared at the coarser precision, and written in the indexer's format.

use chrono::{DateTime, DurationRound, TimeDelta, Utc};
use serde_json::{Value, json};

use super::{create_table, index_rows, read_time, update_rows, with_field};

/// Repairs a stale and a missing document, and checks that each is what the indexer would write.
#[track_caller]
fn assert_repairs_in_style(mapping: Value, job: &str, format_time: fn(DateTime<Utc>) -> Value) {
    let env = create_table("n as price", 200, json!({"updated_at": mapping}));
    let build_document =
        |row: Value| with_field(row.clone(), "updated_at", format_time(read_time(&row["updated_at"])));
    index_rows(&env, "true", build_document);
    for depth in ["stamps", "full"] {
        env.set_job_keys(job)
            .run(&format!("audit --depth {depth}"))
            .assert_status("in_sync")
            .assert_field("lag", Value::Null);
    }
    update_rows(&env, "price = 0", "id = 1");
    env.execute_sql("insert into {name} values (201, '2026-07-01 10:00:00.9996+00', 1)");
    env.run("repair")
        .assert_status("repaired")
        .assert_findings(&["1 stale repaired", "201 missing repaired"]);
    for row in env.query("select id::text, row_to_json(t)::text from {name} t where id in (1, 201)") {
        assert_eq!(env.get_copy(row.get(0)), build_document(serde_json::from_str(row.get(1)).unwrap()));
    }
}

#[test]
fn epoch_milliseconds_stay_numbers() {
    assert_repairs_in_style(json!({"type": "date"}), "", |time| time.timestamp_millis().into());
}

#[test]
fn epoch_seconds_stay_seconds_with_any_mapping() {
    for mapping in [json!({"type": "date", "format": "epoch_second"}), json!({"type": "long"})] {
        assert_repairs_in_style(mapping, "", |time| time.timestamp().into());
    }
}

#[test]
fn the_mappings_format_is_written() {
    let mapping = json!({"type": "date", "format": "yyyy-MM-dd HH:mm:ss"});
    assert_repairs_in_style(mapping.clone(), "", |time| time.format("%F %T").to_string().into());
    let env = create_table("n as price", 1, json!({"updated_at": mapping}));
    env.run("repair").assert_status("repaired");
    assert_eq!(env.get_copy("1")["updated_at"], "2026-03-01 10:01:01");
}

#[test]
fn rounding_to_the_millisecond_is_not_drift() {
    assert_repairs_in_style(json!({"type": "date"}), "", |time| {
        time.duration_round(TimeDelta::milliseconds(1)).unwrap().format("%FT%T%.3fZ").to_string().into()
    });
}

#[test]
fn nanoseconds_that_the_database_rounded_up_are_not_drift() {
    let env = create_table("n as price", 20, json!({}));
    env.execute_sql("update {name} set updated_at = date_trunc('milliseconds', updated_at)");
    index_rows(&env, "true", |row| {
        let time = read_time(&row["updated_at"]) - TimeDelta::nanoseconds(400);
        with_field(row, "updated_at", time.format("%FT%T%.9fZ").to_string())
    });
    env.run("audit").assert_status("in_sync");
    env.execute_sql("update {name} set updated_at = updated_at + interval '2 ms' where id = 1");
    env.run("audit --depth stamps").assert_status("drift").assert_findings(&["1 stale found"]);
}

#[test]
fn local_times_require_index_time_zone() {
    let format_time = |time: DateTime<Utc>| {
        time.with_timezone(&chrono_tz::America::New_York).format("%FT%T").to_string().into()
    };
    assert_repairs_in_style(json!({"type": "date"}), "index.time_zone = 'America/New_York'", format_time);
    let env = create_table("n as price", 20, json!({}));
    index_rows(&env, "true", |row| {
        with_field(row.clone(), "updated_at", format_time(read_time(&row["updated_at"])))
    });
    env.run("repair --allow-writes 20")
        .assert_status("drift")
        .assert_field("outcomes.refused", 20)
        .assert_output_contains("index.time_zone");
    env.set_job_keys("index.time_zone = 'Paris'")
        .run("audit")
        .assert_usage_error(&["index.time_zone", "IANA"]);
}
