"""The Couchbase overlay, against the stand-in."""

import json
import os
import subprocess
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import pytest
from cluster import Namespace
from node import Node, read_findings

ROOT = Path(__file__).parents[2]
DOCUMENTS = [{"key": f"p{number}", "cas": 1000 + number, "value": {"price": number}} for number in range(20)]


def find_standin() -> str:
    if path := os.environ.get("TRUEUP_STANDIN"):
        return path
    # As the tests build it, or every dependency would be compiled again with other features.
    subprocess.run(["cargo", "test", "--workspace", "--locked", "--test", "client", "--no-run"], cwd=ROOT, check=True)
    return str(Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "debug/couchbase-standin")


def send_request(method: str, url: str, body: str = "") -> None:
    request = urllib.request.Request(url, body.encode() or None, {"content-type": "application/json"}, method=method)
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()


@pytest.fixture
def standin(tmp_path: Path) -> Iterator[dict[str, str]]:
    """Serves DOCUMENTS until its standard input is closed, and gives its address and login."""
    documents_path = tmp_path / "documents.ndjson"
    documents_path.write_text("".join(f"{json.dumps(document)}\n" for document in DOCUMENTS))
    command = [find_standin(), "--bucket", "shop", "--load", str(documents_path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield json.loads(process.stdout.readline())


@pytest.fixture
def index_url(namespace: Namespace) -> Iterator[str]:
    """Indexes all DOCUMENTS but the first, as the connector would, in an index named after the namespace."""
    url = os.environ["TRUEUP_TEST_INDEX"].split()[0]
    lines = []
    for document in DOCUMENTS[1:]:
        metadata = {"id": document["key"], "cas": document["cas"]}
        lines += [{"index": {"_id": document["key"]}}, {"doc": document["value"], "meta": metadata}]
    send_request("POST", f"{url}/{namespace.name}/_bulk?refresh=true", "".join(f"{json.dumps(line)}\n" for line in lines))
    yield url
    send_request("DELETE", f"{url}/{namespace.name}")


def test_the_overlay_audits_couchbase_with_the_mounted_secrets(
    namespace: Namespace, node: Node, standin: dict[str, str], index_url: str
) -> None:
    namespace.edit("cron/couchbase/job.toml", '"products"', f'"{namespace.name}"')
    namespace.edit("cron/couchbase/job.toml", "[compare]", '[compare]\nsettle = "0s"')
    secrets = {"source-url": standin["connection_string"], "source-password": standin["password"], "index-url": index_url}
    literals = [f"--from-literal={key}={value}" for key, value in secrets.items()]
    namespace.kubectl("create", "secret", "generic", "trueup", *literals)
    namespace.kubectl("apply", "-k", "cron/couchbase")

    assert node.run(namespace.wait_for_new_pod(namespace.create_job())).returncode == 1
    [report] = node.list_reports()
    assert read_findings(report) == {"p0": "missing"}
