//! AWS Signature Version 4, checked by a proxy that shares no code with the signer.

use hyper::header::HeaderMap;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use ring::{digest, hmac};

use crate::common::{RunOutput, RunningProcess, create_command};
use crate::support::proxy::Request;
use crate::support::{Proxy, Reply, TestEnvironment};

/// The example key pair from AWS's documentation, which grants no access.
const KEY_ID: &str = "AKIDEXAMPLE";
const SECRET: &str = "wJalrXUtnFEMI/K7MDENG+bPxRfiCYEXAMPLEKEY";
const TOKEN: &str = "session/token+1=";

fn encode_hex(bytes: impl AsRef<[u8]>) -> String {
    bytes.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn compute_sha256(bytes: &[u8]) -> String {
    encode_hex(digest::digest(&digest::SHA256, bytes))
}

/// The expected `Authorization` header of `request`, if it signs the headers in `signed`.
fn build_authorization(request: &Request, signed: &str, region: &str, service: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
    let encode = |text: &str| utf8_percent_encode(text, RESERVED).to_string();
    let get_header = |name: &str| request.headers[name].to_str().unwrap();
    let (path, query) = request.path.split_once('?').unwrap_or((&request.path, ""));
    let recode = |text| encode(&percent_decode_str(text).decode_utf8().unwrap());
    let pairs = query.split('&').filter_map(|pair| pair.split_once('='));
    let mut pairs = Vec::from_iter(pairs.map(|(name, value)| format!("{}={}", recode(name), recode(value))));
    pairs.sort();
    let canonical = [
        request.method.clone(),
        Vec::from_iter(path.split('/').map(encode)).join("/"),
        pairs.join("&"),
        signed.split(';').map(|name| format!("{name}:{}\n", get_header(name))).collect(),
        signed.to_owned(),
        compute_sha256(&request.body),
    ];
    let time = get_header("x-amz-date");
    let scope = format!("{}/{region}/{service}/aws4_request", &time[..8]);
    let to_sign =
        format!("AWS4-HMAC-SHA256\n{time}\n{scope}\n{}", compute_sha256(canonical.join("\n").as_bytes()));
    let sign = |key: Vec<u8>, text: &str| {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), text.as_bytes()).as_ref().to_vec()
    };
    let signature = scope.split('/').chain([&*to_sign]).fold(format!("AWS4{SECRET}").into_bytes(), sign);
    format!(
        "AWS4-HMAC-SHA256 Credential={KEY_ID}/{scope}, SignedHeaders={signed}, Signature={}",
        encode_hex(signature)
    )
}

#[test]
fn the_checker_agrees_with_the_example_that_aws_publishes() {
    let headers = [("host", "example.amazonaws.com"), ("x-amz-date", "20150830T123600Z")];
    let headers =
        HeaderMap::from_iter(headers.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())));
    let request = Request { method: "GET".to_owned(), path: "/".to_owned(), headers, ..Request::default() };
    let expected = "Signature=5fa00fa31553b73ebf1942676e86291e8372ff2a2260956d9b8aae1d763fbf31";
    assert!(build_authorization(&request, "host;x-amz-date", "us-east-1", "service").ends_with(expected));
}

/// Runs with no other AWS settings, and with the instance metadata service disabled.
fn run_repair(env: &TestEnvironment, secret: Option<&str>) -> RunOutput {
    let (job, mut command) = (env.write_job_file(), create_command(env.directory.path()));
    command.env_clear().env("AWS_EC2_METADATA_DISABLED", "true").env("AWS_METADATA_ENDPOINT", "disabled:");
    if let Some(secret) = secret {
        command.envs([
            ("AWS_ACCESS_KEY_ID", KEY_ID),
            ("AWS_SECRET_ACCESS_KEY", secret),
            ("AWS_SESSION_TOKEN", TOKEN),
        ]);
    }
    let output_directory = env.directory.path().join(job.replace(".toml", "-out"));
    command.args(["repair", &job, "--out"]).arg(&output_directory);
    let output = RunningProcess::start(command, output_directory, b"").wait();
    assert!(
        !output.format_output().contains(SECRET) && !output.format_output().contains(TOKEN),
        "{}",
        output.format_output()
    );
    output
}

#[test]
fn every_request_of_a_repair_is_signed() {
    let env = TestEnvironment::with_products(300);
    env.set_job_keys("index.aws_region = 'eu-west-1'").put_row("ü/ +%", 1, "{}");
    let _proxy = Proxy::intercept_all(&env, |_, request| {
        let signed = "host;x-amz-content-sha256;x-amz-date;x-amz-security-token";
        let is_signed = request.headers["authorization"]
            == build_authorization(request, signed, "eu-west-1", "es")
            && request.headers["x-amz-security-token"] == TOKEN;
        if is_signed { request.forward() } else { Reply::error(403, "") }
    });
    run_repair(&env, None).assert_usage_error(&["index.aws_region", "no AWS credentials"]);
    run_repair(&env, Some("another")).assert_usage_error(&["AWS credentials"]);
    run_repair(&env, Some(SECRET)).assert_status("repaired").assert_findings(&["ü/ +% missing repaired"]);
}
