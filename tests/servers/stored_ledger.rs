//! A ledger that an earlier release stored is still used.

use std::path::Path;

use crate::common::{RunningProcess, create_command};
use crate::support::TestEnvironment;

/// The first release wrote `products.ledger` for `job.toml`, on other servers. A ledger's identity is checked
/// in the order canonical form, projection, source and index, so a reason that names the source shows that the
/// file opens and that the job still has the same projection hash.
#[test]
fn the_first_releases_ledger_has_the_projection_hash_of_its_job() {
    let (env, stored) =
        (TestEnvironment::new(), Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats/1/ledger"));
    let job = std::fs::read_to_string(stored.join("job.toml")).unwrap();
    for (job, expected) in
        [(job.clone(), "the source's identity"), (job + "opaque = ['slug']\n", "the job's projection")]
    {
        env.write_file("job.toml", job);
        env.write_file("products.ledger", std::fs::read(stored.join("products.ledger")).unwrap());
        let mut command = create_command(env.directory.path());
        command.env("NAME", &env.name).args(["audit", "job.toml", "--state", ".", "--out", "out"]);
        RunningProcess::start(command, env.directory.path().join("out"), b"")
            .wait()
            .assert_status("in_sync")
            .assert_output_contains(expected);
    }
}
