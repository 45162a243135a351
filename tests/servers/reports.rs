//! The report files that a run writes.

use serde_json::{Value, json};

use crate::common::{RunningProcess, create_command};
use crate::support::{TestEnvironment, create_product, search};

#[test]
fn a_finding_is_exact_in_ndjson_and_escaped_in_csv() {
    let env = TestEnvironment::with_products(1);
    let id = "=HYPERLINK(\"x\",\n\"y\")";
    env.put_row(id, i64::MAX, r#"{"card": {"number": "hunter2"}, "same": 1}"#);
    env.put_copy(id, i64::MAX as u64 - 1, r#"{"card": {"number": "hunter3"}, "same": 1}"#);
    let output = env.run("audit").assert_status("drift").assert_field("format", 1);
    let expected = json!({
        "id": id, "kind": "stale", "outcome": "found", "index": env.get_index_name(1), "routing": null,
        "source_stamp": {"version": i64::MAX, "updated_at": null}, "index_stamp": {"version": i64::MAX - 1, "updated_at": null},
        "changed_at": null, "fields": ["card.number"], "detail": null,
    });
    assert!(
        expected.as_object().unwrap().iter().all(|(key, value)| output.findings[0][key] == *value),
        "{}",
        output.format_output()
    );
    let row = csv::Reader::from_path(output.output_directory.join("drift.csv"))
        .unwrap()
        .records()
        .next()
        .unwrap()
        .unwrap();
    assert_eq!((&row[0], &row[5], &row[9]), (&*format!("'{id}"), "'9223372036854775807", "card.number"));
    for file in std::fs::read_dir(&output.output_directory).unwrap() {
        assert!(!std::fs::read_to_string(file.unwrap().path()).unwrap().contains("hunter"));
    }
}

#[test]
fn lag_is_the_age_of_the_changes_that_the_index_lacks() {
    let env = TestEnvironment::with_products(1);
    env.execute_sql("alter table {name} add at timestamptz; insert into {name} select n, 1, '{}', now() - n * interval '1 hour' from generate_series(1, 9) as n");
    let output = env.set_job_keys("source.updated_at = 'at'").run("audit").assert_status("drift");
    let hours = ["median", "p99", "max"]
        .map(|key| (output.report["lag"][format!("{key}_seconds")].as_f64().unwrap() / 3_600.0).round());
    assert_eq!(hours, [5.0, 9.0, 9.0]);
}

#[test]
fn the_default_directory_is_named_for_the_job_and_the_run() {
    let env = TestEnvironment::with_products(1);
    let mut command = create_command(env.directory.path());
    command.args(["audit", &env.write_job_file()]);
    let reports = env.directory.path().join("reports").join(&env.name);
    let output = RunningProcess::start(command, reports.clone(), b"").wait();
    let directory = std::fs::read_dir(reports).unwrap().next().unwrap().unwrap();
    let report: Value =
        std::fs::read_to_string(directory.path().join("report.json")).unwrap().parse().unwrap();
    assert_eq!((output.exit_code, report["run_id"].as_str()), (Some(0), directory.file_name().to_str()));
    assert!(
        output.stdout.starts_with(&format!("{}: in sync", env.name))
            && !output.format_output().contains('\x1b')
    );
}

#[test]
fn an_unwritable_output_directory_stops_a_repair_before_it_starts() {
    let env = TestEnvironment::with_products(1);
    env.put_row("new", 1, "{}");
    let (out, mut command) = (env.write_file("taken", "").join("out"), create_command(env.directory.path()));
    command.args(["repair", &env.write_job_file(), "--out"]).arg(&out);
    RunningProcess::start(command, out, b"").wait().assert_usage_error(&["--out"]);
    assert_eq!(env.get_write_count(), 1);
}

#[test]
fn report_values_adds_both_values_of_each_field() {
    let env = TestEnvironment::with_products(1);
    env.put_row("a", 2, json!({"price": 9_007_199_254_740_993_u64, "text": "é".repeat(300)}));
    env.put_copy("a", 1, r#"{"price": 1.50}"#);
    let output = env.set_job_keys("report.values = true").run("repair").assert_status("repaired");
    let text = format!("\"{}…", "é".repeat(199));
    let expected = json!({"price": {"source": "9007199254740993", "index": "1.50"}, "text": {"source": text, "index": null}});
    assert_eq!(output.findings[0]["values"], expected);
    for file in ["drift.csv", "report.html"] {
        assert!(
            std::fs::read_to_string(output.output_directory.join(file)).unwrap().contains("9007199254740993")
        );
    }
}

#[test]
fn a_finding_names_the_shard_that_the_server_would_choose() {
    for settings in
        [json!({"number_of_shards": 3}), json!({"number_of_shards": 3, "number_of_routing_shards": 15})]
    {
        let env = TestEnvironment::with_index(json!({"settings": settings}));
        env.load_documents((0..60).map(create_product));
        for n in 0..6 {
            env.put_row(&format!("missing é👩{n}"), 1, "{}");
            env.put_copy_at(1, Some(&format!("tenant {n}")), &format!("orphan {n}"), 1, "{}");
        }
        let output = env
            .run("audit")
            .assert_status("drift")
            .assert_field("drift.missing", 6)
            .assert_field("drift.orphaned", 6)
            .assert_field("shards", 3);
        for finding in &output.findings {
            let routing =
                search::percent_encode(finding["routing"].as_str().or(finding["id"].as_str()).unwrap());
            let chosen = search::get_json(&format!("{}/_search_shards?routing={routing}", env.name));
            assert_eq!(finding["shard"], chosen["shards"][0][0]["shard"], "{finding} under {settings}");
        }
    }
}

#[test]
fn a_mapping_that_rejects_documents_is_named_as_one_cause() {
    let env = TestEnvironment::with_products(1);
    (1..4).for_each(|n| {
        env.put_row(
            &format!("bad {n}"),
            1,
            json!({"name": "x".repeat(n), "price": format!("hunter2-{n}"), "seller": format!("s{n}")}),
        )
    });
    let output = env
        .run("repair")
        .assert_status("drift")
        .assert_field("causes.0.pattern", "mapping")
        .assert_field("causes.0.findings", 3);
    assert!(
        !output
            .assert_output_contains("The mapping rejects 3 documents")
            .assert_output_contains("`price`")
            .format_output()
            .contains("hunter2")
    );
}

#[test]
fn merged_partitions_match_a_single_run_and_one_command_repairs_them() {
    let env = TestEnvironment::with_products(200);
    env.execute_sql("update {name} set version = 2, doc = '{}' where id like 'p1_'; delete from {name} where id like 'p2_'");
    env.set_job_keys("repair.orphans = 'delete'");
    let (job, out) = (env.write_job_file(), env.directory.path().join("whole"));
    let run = |line: String| {
        let mut command = create_command(env.directory.path());
        command.args(line.split(' '));
        RunningProcess::start(command, out.clone(), b"").wait()
    };
    (0..3).for_each(|partition| {
        drop(run(format!(
            "audit {job} --depth full --rate 9000 --partition {partition}/3 --out parts/{partition}"
        )))
    });
    let (merged, single) =
        (run("merge parts --out whole".to_owned()).assert_status("drift"), env.run("audit --depth full"));
    for key in ["source_count", "index_count", "hashed", "drift", "outcomes", "causes", "estimated_remaining"]
    {
        assert_eq!(merged.get_field(key), single.get_field(key), "{key}");
    }
    let lines =
        |findings: &[Value]| std::collections::BTreeSet::from_iter(findings.iter().map(Value::to_string));
    assert_eq!(lines(&merged.findings), lines(&single.findings));
    let merged = merged.assert_field("next_command", format!("trueup repair {job} --from whole --rate 9000"));
    env.run_next_command(&merged).assert_status("repaired").assert_field("outcomes.repaired", 20);
}
