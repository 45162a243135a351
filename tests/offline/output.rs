//! `--json`, `--log json` and shell completions.

use serde_json::Value;

use crate::common::{RunOutput, run_in_directory};

fn run_command(line: &str) -> RunOutput {
    run_in_directory(tempfile::tempdir().unwrap().path(), line)
}

#[test]
fn json_flag_in_any_position_makes_errors_json_on_both_streams() {
    for (line, fragment) in [
        ("--json audit absent.toml", "cannot read the job file absent.toml"),
        ("audit absent.toml --json", "cannot read the job file absent.toml"),
        ("audit absent.toml --json --depth deep", "possible values"),
        ("--json", "subcommand"),
    ] {
        let output = run_command(line);
        let (result, log) = (output.parse_json(), serde_json::from_str::<Value>(&output.stderr).unwrap());
        assert!(output.exit_code == Some(2) && result["exit_code"] == 2, "{}", output.format_output());
        assert!(result["error"].as_str().unwrap().contains(fragment), "{}", output.format_output());
        assert!(log["level"] == "ERROR" && log["message"] == result["error"], "{}", output.format_output());
    }
}

#[test]
fn log_format_is_independent_of_result_format() {
    let output = run_command("audit absent.toml --log json");
    assert!(
        output.stdout.is_empty() && output.stderr.starts_with("{\"timestamp\":"),
        "{}",
        output.format_output()
    );
    let output = run_command("audit absent.toml --json --log text");
    assert!(
        output.parse_json()["exit_code"] == 2 && output.stderr.starts_with("error: "),
        "{}",
        output.format_output()
    );
}

#[test]
fn bash_completes_commands_and_flags() {
    let script = run_command("completions bash").stdout;
    assert_eq!(run_command("completions bash --json").parse_json()["script"], script);
    let request =
        "COMP_WORDS=(trueup repair --allow-d) COMP_CWORD=2; _trueup trueup --allow-d repair; echo $COMPREPLY";
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("complete.sh"), script + request).unwrap();
    let completions =
        std::process::Command::new("bash").arg(directory.path().join("complete.sh")).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&completions.stdout), "--allow-deletes\n");
}
