//! Runs the `trueup` binary, and reads its output and report.
#![allow(dead_code, reason = "each test target uses a subset")]

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

/// `TRUEUP_TEST_BINARY` names another build, to show that a new test fails on an earlier release.
pub fn create_command(directory: &Path) -> Command {
    let binary = std::env::var_os("TRUEUP_TEST_BINARY").unwrap_or(env!("CARGO_BIN_EXE_trueup").into());
    let mut command = Command::new(binary);
    command.current_dir(directory).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Polls `condition`, and fails the test if it is still false after 90 seconds.
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(90);
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting until {description}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Runs a command without reading its report. `line` is split as a shell would split it.
pub fn run_in_directory(directory: &Path, line: &str) -> RunOutput {
    let mut command = create_command(directory);
    command.args(shlex::split(line).unwrap());
    let files_before = count_report_files(directory);
    let output = RunningProcess::start(command, directory.join("no-report"), b"").wait();
    RunOutput { has_written_report: count_report_files(directory) > files_before, ..output }
}

fn count_report_files(path: &Path) -> usize {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| count_report_files(&entry.unwrap().path())).sum(),
        Err(_) => usize::from(path.ends_with("report.json") || path.ends_with("drift.ndjson")),
    }
}

pub struct RunningProcess {
    pub child: Child,
    pub output_directory: PathBuf,
}

impl RunningProcess {
    pub fn start(mut command: Command, output_directory: PathBuf, input: &[u8]) -> Self {
        let mut child = command.spawn().unwrap();
        // A run that rejects its flags may exit before it reads its input.
        let _ = child.stdin.take().unwrap().write_all(input);
        Self { child, output_directory }
    }

    pub fn send_signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    pub fn wait(self) -> RunOutput {
        let output = self.child.wait_with_output().unwrap();
        let read = |name| std::fs::read_to_string(self.output_directory.join(name));
        let (report, findings) = match read("report.json") {
            Ok(text) => {
                let report: Value = serde_json::from_str(&text).expect("report.json is not valid JSON");
                let lines = read("drift.ndjson").expect("the report has no drift.ndjson");
                let parse = |line| serde_json::from_str(line).expect("drift.ndjson has an invalid line");
                let findings = Vec::from_iter(lines.lines().map(parse));
                let counts = report["drift"].as_object().expect("report.json has no `drift`").values();
                assert_eq!(counts.map(|count| count.as_u64().unwrap()).sum::<u64>(), findings.len() as u64);
                (report, findings)
            }
            Err(_) => (Value::Null, Vec::new()),
        };
        RunOutput {
            exit_code: output.status.code(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
            report,
            findings,
            has_written_report: self.output_directory.exists(),
            output_directory: self.output_directory,
        }
    }
}

pub struct RunOutput {
    pub exit_code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    pub report: Value,
    pub findings: Vec<Value>,
    pub has_written_report: bool,
    pub output_directory: PathBuf,
}

impl RunOutput {
    /// Checks `status` and the corresponding exit code.
    #[track_caller]
    pub fn assert_status(self, status: &str) -> Self {
        let code = match status {
            "in_sync" | "repaired" => 0,
            "drift" => 1,
            _ => 3,
        };
        assert_eq!(
            (self.exit_code, self.report["status"].as_str()),
            (Some(code), Some(status)),
            "{}",
            self.format_output()
        );
        self
    }

    /// Checks for exit code 2, no report, and a message that contains each of `fragments`.
    #[track_caller]
    pub fn assert_usage_error(self, fragments: &[&str]) -> Self {
        assert!(self.exit_code == Some(2) && !self.has_written_report, "{}", self.format_output());
        assert!(
            fragments.iter().all(|fragment| self.stderr.contains(fragment)),
            "{fragments:?} are not all in {}",
            self.format_output()
        );
        self
    }

    /// Checks the findings, each as `id kind outcome`, in any order.
    #[track_caller]
    pub fn assert_findings(self, expected: &[&str]) -> Self {
        assert!(self.report.is_object(), "no report.json in {}", self.format_output());
        let get_text = |finding: &Value, key| finding[key].as_str().unwrap().to_owned();
        let line = |finding| ["id", "kind", "outcome"].map(|key| get_text(finding, key)).join(" ");
        let (mut found, mut expected) = (Vec::from_iter(self.findings.iter().map(line)), expected.to_vec());
        found.sort();
        expected.sort_unstable();
        assert_eq!(found, expected, "{}", self.format_output());
        self
    }

    /// Checks the value at a dotted path of `report.json`.
    #[track_caller]
    pub fn assert_field(self, path: &str, value: impl Into<Value>) -> Self {
        assert_eq!(self.get_field(path), &value.into(), "{path} in {}", self.format_output());
        self
    }

    /// Searches the messages: standard output, standard error and the findings' details.
    #[track_caller]
    pub fn assert_output_contains(self, fragment: &str) -> Self {
        let details = self.findings.iter().filter_map(|finding| finding["detail"].as_str());
        let is_found =
            details.chain([&*self.stdout, &*self.stderr]).any(|message| message.contains(fragment));
        assert!(is_found, "`{fragment}` is not in {}", self.format_output());
        self
    }

    #[track_caller]
    pub fn assert_exit_code(self, code: i32) -> Self {
        assert_eq!(self.exit_code, Some(code), "{}", self.format_output());
        self
    }

    /// Parses the output of `--json`.
    #[track_caller]
    pub fn parse_json(&self) -> Value {
        serde_json::from_str(&self.stdout)
            .unwrap_or_else(|error| panic!("{error} in {}", self.format_output()))
    }

    /// Fails the test if `report.json` lacks the key.
    #[track_caller]
    pub fn get_field(&self, path: &str) -> &Value {
        match self.report.pointer(&format!("/{}", path.replace('.', "/"))) {
            Some(value) => value,
            None => panic!("report.json has no key `{path}` in {}", self.format_output()),
        }
    }

    /// The exit code, the messages, the report and the first 12 findings, for an assertion's message.
    pub fn format_output(&self) -> String {
        let findings = Vec::from_iter(self.findings.iter().take(12).map(Value::to_string)).join("\n");
        format!("exit {:?}\n{}{}{}\n{findings}", self.exit_code, self.stdout, self.stderr, self.report)
    }
}
