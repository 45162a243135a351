use std::fs;
use std::path::Path;
use std::time::UNIX_EPOCH;

use serde_json::json;
use tempfile::tempdir;

use super::{create_settings, format_job_text, get_incomplete_fields, publish_report, run_trueup};

fn list_file_names(directory: &Path) -> Vec<String> {
    let mut names = Vec::from_iter(
        fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()),
    );
    names.sort();
    names
}

#[test]
fn retention_deletes_this_jobs_old_reports_and_nothing_else() {
    let directory = tempdir().unwrap();
    let (runs, keeping_all) =
        (directory.path().join("store/products"), create_settings(directory.path(), "store = 'store'"));
    let [old, annotated, recent] =
        [0, 1, 95].map(|day| publish_report(Some(&keeping_all), None, day, json!({}), []).run_id);
    fs::write(runs.join(&annotated).join("notes.txt"), "").unwrap();
    fs::write(runs.join(old).join("unfinished.txt"), "p1\n").unwrap();
    let publish_at = |path: &Path, overrides| drop(publish_report(None, Some(path), 0, overrides, []));
    let id = |n: u32| format!("20240101T000000Z-000{n}");
    publish_at(&runs.join("renamed"), json!({"run_id": "renamed"}));
    publish_at(&runs.join(id(1)), json!({"run_id": id(1), "name": "orders"}));
    publish_at(&runs.join(id(2)), json!({"run_id": id(2), "format": 2}));
    let (elsewhere, other_job) =
        (directory.path().join("elsewhere"), directory.path().join("store/products-2").join(id(3)));
    publish_at(&elsewhere, json!({"run_id": id(3)}));
    publish_at(&other_job, json!({"run_id": id(3)}));
    std::os::unix::fs::symlink(&elsewhere, runs.join(id(3))).unwrap();
    // One run is still writing, and one was killed long ago.
    let [_writing, killed] = [4, 5].map(|n| {
        fs::create_dir(runs.join(id(n))).unwrap();
        fs::File::create(runs.join(id(n)).join("drift.ndjson")).unwrap()
    });
    killed.set_modified(UNIX_EPOCH).unwrap();

    let settings = create_settings(directory.path(), "store = 'store'\nkeep = '30d'");
    let failed = publish_report(Some(&settings), None, 99, get_incomplete_fields(), []).run_id;
    let last = publish_report(Some(&settings), None, 100, json!({}), []).run_id;
    assert_eq!(
        list_file_names(&runs),
        [id(1), id(2), id(3), id(4), annotated.clone(), recent, failed, last, "renamed".to_owned()]
    );
    assert_eq!(list_file_names(&runs.join(annotated)), ["notes.txt"]);
    assert_eq!([elsewhere, other_job].map(|path| list_file_names(&path).len()), [5, 5]);
}

#[test]
fn expired_reports_are_deleted_before_the_run_and_the_newest_verdict_is_kept() {
    let directory = tempdir().unwrap();
    let (runs, keeping_all) =
        (directory.path().join("store/products"), create_settings(directory.path(), "store = 'store'"));
    let [_, verdict, _, newest] =
        [(0, json!({})), (1, json!({})), (2, get_incomplete_fields()), (3, json!({"listed": 1}))]
            .map(|(day, overrides)| publish_report(Some(&keeping_all), None, day, overrides, []).run_id);
    // The timeout expires before the run connects, so this run has no verdict.
    fs::write(directory.path().join("job.toml"), format_job_text("store = 'store'\nkeep = '30d'")).unwrap();
    let mut command = crate::common::create_command(directory.path());
    let mut child = command.args(["audit", "job.toml", "--ids", "-", "--timeout", "1s"]).spawn().unwrap();
    let _open_input = child.stdin.take();
    crate::common::wait_until("the run has ended", || child.try_wait().unwrap().is_some());
    assert_eq!(child.wait().unwrap().code(), Some(3));
    assert_eq!(list_file_names(&runs)[..2], [verdict, newest]);
    assert_eq!(list_file_names(&runs).len(), 3);
}

#[test]
fn an_invalid_report_section_is_reported_with_its_line() {
    let directory = tempdir().unwrap();
    for (line, fragments) in [
        ("keep = '0s'", "at least \"1h\""),
        ("store = 's3://key:hunter2@bucket'", "from the environment"),
        ("store = 'https://bucket'", "s3://bucket/prefix"),
        ("webhook_url = 'hooks/hunter2'", "absolute URL"),
        ("notify = 'problem'", "Did you mean `problems`"),
    ] {
        fs::write(directory.path().join("job.toml"), format_job_text(line)).unwrap();
        assert!(
            !run_trueup(directory.path(), "audit job.toml")
                .assert_usage_error(&["line 5", fragments])
                .format_output()
                .contains("hunter2")
        );
    }
}
