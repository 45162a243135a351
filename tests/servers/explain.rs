//! `explain` shows what a run would find, and what a repair then does.

use serde_json::{Value, json};

use crate::common::{RunningProcess, create_command};
use crate::support::{TestEnvironment, create_product, search};

fn run_explain(env: &TestEnvironment, id: &str, exit_code: i32) -> Value {
    env.run_without_report("explain", &format!("--json -- {id}")).assert_exit_code(exit_code).parse_json()
}

fn list_actions(explanation: &Value) -> Vec<String> {
    let format_step = |step: &Value| {
        format!("{} {}", step["action"].as_str().unwrap(), step["routing"].as_str().unwrap_or("-"))
    };
    explanation["repair"].as_array().unwrap().iter().map(format_step).collect()
}

#[test]
fn each_field_has_its_values_and_its_state() {
    let env = TestEnvironment::new();
    env.set_job_keys(
        "document = {fields = ['name', 'big', 'o', 'gone', 'at'], ignore = ['seen'], volatile = ['at']}",
    );
    env.put_row("p", 2, r#"{"name": "a", "big": 9007199254740993, "o": {"x": 1.0, "y": 2}, "gone": null, "at": 2, "cost": 1}"#);
    env.put_copy("p", 1, "{\"name\": \"a\", \"big\": 9007199254740992, \"o\": {\"x\": 1, \"y\": 3}, \"at\": 1, \"seen\": 7, \"new\": [1, 2]}");

    let explanation = run_explain(&env, "p", 1);
    assert_eq!(
        (&explanation["kind"], &explanation["source"]["not_indexed"]),
        (&json!("stale"), &json!(["cost"]))
    );
    let get_field = |path: &str| {
        explanation["fields"].as_array().unwrap().iter().find(|field| field["path"] == path).unwrap().clone()
    };
    assert_eq!(
        get_field("big"),
        json!({"path": "big", "state": "differs", "source": 9007199254740993_u64, "index": 9007199254740992_u64})
    );
    assert_eq!(get_field("gone"), json!({"path": "gone", "state": "differs", "source": null}));
    assert_eq!(get_field("new"), json!({"path": "new", "state": "differs", "index": [1, 2]}));
    let states = ["name", "o.x", "o.y", "at", "seen"].map(|path| get_field(path)["state"].clone());
    assert_eq!(states, ["same", "same", "differs", "volatile", "ignored"]);

    let output = env
        .run_without_report("explain", "p")
        .assert_exit_code(1)
        .assert_output_contains("p is stale")
        .assert_output_contains("as version 2");
    assert!(
        output.stdout.lines().any(|line| line.split_whitespace().eq(["~", "o.y", "2", "3"])),
        "{}",
        output.format_output()
    );
    assert_eq!(env.get_write_count(), 1);
}

#[test]
fn equal_strings_are_printed_identically_however_they_are_escaped() {
    let env = TestEnvironment::new();
    env.put_row("p", 1, r#"{"tags": ["çay", "7\""]}"#);
    env.put_copy("p", 1, r#"{"tags": ["\u00e7ay", "7\u0022"]}"#);
    let output = env.run_without_report("explain", "p").assert_exit_code(0);
    for text in [r#""çay""#, r#""7\"""#] {
        assert_eq!(output.stdout.matches(text).count(), 2, "{}", output.format_output());
    }
}

#[test]
fn the_drift_kind_matches_that_of_an_audit() {
    let env = TestEnvironment::with_products(4);
    env.put_row("missing", 1, json!({"name": "new"}));
    env.put_row("unreadable", 1, "[]");
    env.put_row("p0", 1, json!({"name": "changed"}));
    env.put_row("p1", 2, create_product(1).1);
    env.put_copy("p2", 9, create_product(2).1);
    env.put_copy("orphan", 1, json!({}));
    let audit = env.run("audit --depth full").assert_status("drift");
    assert_eq!(audit.findings.len(), 5);
    for finding in &audit.findings {
        let explanation = run_explain(&env, finding["id"].as_str().unwrap(), 1);
        let is_written = ["missing", "mismatched"].iter().any(|kind| finding["kind"] == *kind);
        assert_eq!(explanation["kind"], finding["kind"]);
        assert_eq!(
            list_actions(&explanation),
            [if is_written { "write -" } else { "leave -" }],
            "{explanation}"
        );
    }
    for (id, verdict) in [("p1", "unchanged"), ("p3", "in_sync"), ("-nowhere", "in_sync")] {
        assert_eq!(run_explain(&env, id, 0)["verdict"], verdict);
    }
    assert_eq!(
        list_actions(&run_explain(env.set_job_keys("repair.orphans = 'delete'"), "orphan", 1)),
        ["delete -"]
    );
    assert_eq!(run_explain(env.set_job_keys("repair.orphans = 'ignore'"), "orphan", 0)["verdict"], "ignored");
    env.remove_job_key("index.versioning")
        .run_without_report("explain", "missing")
        .assert_exit_code(1)
        .assert_output_contains("this job cannot repair: index.versioning");
}

#[test]
fn a_move_is_shown_as_a_write_and_a_delete_and_the_next_command_performs_it() {
    let env = TestEnvironment::with_index(json!({"settings": {"number_of_shards": 5}}));
    env.set_job_keys("index.routing = 'seller'").put_row("it's", 1, json!({"seller": "right"}));
    env.put_copy_at(1, Some("other"), "it's", 1, json!({"seller": "right"}));
    let explanation = run_explain(&env, "\"it's\"", 1);
    assert_eq!(list_actions(&explanation), ["write right", "delete other"]);

    // These two routings map to the same shard, so the write alone moves the copy.
    let get_shard = |routing: &str| {
        search::get_json(&format!("{}/_search_shards?routing={routing}", env.name))["shards"][0][0]["shard"]
            .take()
    };
    let routing =
        (0..100).map(|n| format!("r{n}")).find(|routing| get_shard(routing) == get_shard("right")).unwrap();
    env.put_row("near", 1, json!({"seller": "right"}));
    env.put_copy_at(1, Some(&routing), "near", 1, json!({"seller": "right"}));
    assert_eq!(list_actions(&run_explain(&env, "near", 1)), ["write right"]);

    let line = explanation["next_command"].as_str().unwrap().replace("trueup", env!("CARGO_BIN_EXE_trueup"));
    let repair = std::process::Command::new("sh")
        .args(["-c", &line])
        .current_dir(env.directory.path())
        .output()
        .unwrap();
    assert!(repair.status.success(), "{repair:?}");
    assert_eq!(env.list_copies(), [format!("1 {routing} near"), "1 right it's".to_owned()]);
}

#[test]
fn control_characters_are_escaped_and_a_long_value_is_truncated_around_its_difference() {
    let env = TestEnvironment::new();
    let build_body = |word: &str| json!({"text": format!("{}{word}{}", "é".repeat(300), "z".repeat(300)), "\u{1b}[2J": "\u{9b}2J"});
    env.put_row("p", 1, build_body("RIGHT"));
    env.put_copy("p", 1, build_body("WRONG"));
    let plain = env
        .run_without_report("explain", "p")
        .assert_output_contains("RIGHT")
        .assert_output_contains("WRONG");
    assert!(
        plain.stdout.lines().all(|line| line.chars().count() <= 100 && !line.contains(char::is_control)),
        "{}",
        plain.format_output()
    );
    env.run_without_report("explain", "p --all").assert_output_contains(&"é".repeat(300));

    let mut command = create_command(env.directory.path());
    command.args(["explain", &env.write_job_file(), "p"]).env("CLICOLOR_FORCE", "1").env_remove("NO_COLOR");
    let coloured = RunningProcess::start(command, plain.output_directory, b"")
        .wait()
        .assert_output_contains("\u{1b}[31m");
    assert_eq!(console::strip_ansi_codes(&coloured.stdout).lines().count(), plain.stdout.lines().count());
    assert!(!coloured.stdout.contains("\u{1b}[2J"));
}
