//! An invalid job or flag exits with 2, and the error has the line number and advice.

use std::path::Path;

use trueup::job::JobFile;

use crate::common::{RunOutput, RunningProcess, create_command};

/// No test connects to these servers.
const JOB: &str = r#"name = "products"

[source]
kind = "postgres"
url = "postgres://user:hunter2@127.0.0.1:1/db"
table = "products"
id = "id"

[index]
url = "http://127.0.0.1:1"
alias = "products"
"#;

fn run_with_job(job: &str, line: &str) -> RunOutput {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("job.toml"), job).unwrap();
    let mut command = create_command(directory.path());
    command.args(line.split(' ')).args(["--out", "out"]);
    let output = RunningProcess::start(command, directory.path().join("out"), b"").wait();
    assert!(
        !output.output_directory.exists() && !output.format_output().contains("hunter2"),
        "{}",
        output.format_output()
    );
    output
}

#[test]
fn job_errors_include_the_line_number() {
    for (from, to, fragments) in [
        ("table =", "tabel =", ["line 6", "Did you mean `table`"]),
        ("[index]", "[indx]", ["line 9", "Did you mean `index`"]),
        ("id = \"id\"", "", ["line 3", "no `id`"]),
        ("\"postgres\"", "\"postgress\"", ["line 4", "Did you mean `postgres`"]),
        ("kind = \"postgres\"", "", ["line 3", "kind = "]),
        ("/db\"", "/db", ["line 5", "string"]),
        ("postgres://", "mysql://", ["line 5", "postgres://"]),
        ("http://127.0.0.1:1", "search:9200", ["line 10", "https://search:9200"]),
        ("http://127.0.0.1:1", "${TRUEUP_UNSET}", ["line 10", "TRUEUP_UNSET is not set"]),
        ("alias = \"products\"", "alias = \"prod*\"", ["line 11", "not a pattern"]),
        ("name = \"products\"", "name = \"../x\"", ["line 1", "letters"]),
    ] {
        run_with_job(&JOB.replace(from, to), "audit job.toml").assert_usage_error(&fragments);
    }
    for (extra_keys, fragments) in [
        ("versioning = \"extrenal\"", ["line 12", "Did you mean `external`"]),
        ("versioning = \"external or internal\"", ["line 12", "Use one of"]),
        ("pasword_file = \"x\"", ["line 12", "Did you mean `password_file`"]),
        ("password_file = \"absent\"", ["line 12", "cannot read absent"]),
        ("password_file = \"/dev/null\"", ["line 12", "is empty"]),
        ("password = [\"hunter2\"]", ["line 12", "in quotes"]),
        ("api_key = \"hunter2\\nx\"", ["line 12", "not an API key"]),
        ("target = \"o-{at\"", ["line 12", "is not closed with `}`"]),
        ("[compare]\nsettle = 15", ["line 13", "\"15s\""]),
        ("[compare]\nsettle = \"9999999y\"", ["line 13", "maximum duration"]),
        ("[compare]\nsample = 5", ["line 13", "0.01"]),
        ("[compare]\nsample = nan", ["line 13", "0.01"]),
        ("[repair]\nmax_deletes = -1", ["line 13", "-1"]),
        ("[document]\ntransform = \"{at: now}\"", ["line 13", "`now` is disabled"]),
        ("[document]\nignore = [\"a.*\"]", ["line 13", "no wildcard"]),
    ] {
        run_with_job(&format!("{JOB}{extra_keys}"), "audit job.toml").assert_usage_error(&fragments);
    }
}

#[test]
fn invalid_command_lines_are_usage_errors() {
    for (line, fragments) in [
        ("audit absent.toml", "cannot read the job file absent.toml"),
        ("audit job.toml --depth deep", "possible values"),
        ("audit job.toml --trust-job", "unexpected argument"),
        ("audit job.toml --ids absent.txt", "cannot read ids from absent.txt"),
        ("audit job.toml --ids - --from x", "cannot be used with"),
        ("audit job.toml --from .", "the report directory of one run"),
        ("audit job.toml --memory 256", "256MiB"),
        ("audit job.toml --group tonight", "--partition"),
        ("audit job.toml --partition 0/2 --group ../tonight", "letters"),
        ("repair job.toml --depth counts", "--depth stamps"),
        ("repair job.toml", "index.versioning"),
    ] {
        run_with_job(JOB, line).assert_usage_error(&[fragments]);
    }
}

#[test]
fn secret_files_are_relative_to_the_job_and_secrets_are_redacted() {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("secret"), "\u{feff}\r\nhunter2 ${X}\r\n\r\n").unwrap();
    let job =
        format!("\u{feff}{JOB}username = \"a$${{b}}\"\n\npassword_file = \"secret\"\n").replace('\n', "\r\n");
    std::fs::write(directory.path().join("job.toml"), job).unwrap();
    let job = JobFile::load(&directory.path().join("job.toml")).unwrap().job;
    assert_eq!(
        (job.index.username.as_deref(), job.index.password.as_ref().unwrap().expose()),
        (Some("a${b}"), "hunter2 ${X}")
    );
    assert!(job.source.kind.name == "postgres" && !format!("{job:?}").contains("hunter2"));
}

#[test]
fn every_example_job_is_valid() {
    let examples = std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("jobs"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let examples: Vec<_> =
        examples.filter(|path| path.extension().is_some_and(|extension| extension == "toml")).collect();
    assert!(examples.len() >= 3);
    let secret = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&secret, "x").unwrap();
    for path in examples {
        // A checkout has no secrets/, so one temporary file replaces each secret file.
        let text =
            ["source-url", "index-url"].iter().fold(std::fs::read_to_string(&path).unwrap(), |text, name| {
                text.replace(&format!("../secrets/{name}"), secret.path().to_str().unwrap())
            });
        let parsed = JobFile::parse(&path, &text, &|_| Some("x".to_owned()));
        assert_eq!(parsed.err().map(|error| error.to_string()), None);
    }
}
