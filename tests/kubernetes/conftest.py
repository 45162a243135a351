"""Returns each test a restricted namespace, and a copy of the manifests to apply and to edit."""

import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

import catalog
import pytest
from cluster import Namespace, wait_until
from node import Node

ROOT = Path(__file__).parents[2]


@pytest.fixture
def namespace(tmp_path: Path) -> Iterator[Namespace]:
    for directory in ("cron", "jobs"):
        shutil.copytree(ROOT / directory, tmp_path / directory)
    shutil.copy(ROOT / "Dockerfile", tmp_path)
    namespace = Namespace(f"trueup-{uuid.uuid4().hex[:8]}", tmp_path)
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    body = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace.name, "labels": labels}}
    namespace.kubectl("create", "--filename", "-", body=body)
    wait_until("the service account", lambda: namespace.get("serviceaccounts")["items"])
    yield namespace
    namespace.kubectl("delete", "namespace", namespace.name, "--wait=false")


@pytest.fixture
def node(namespace: Namespace, tmp_path_factory: pytest.TempPathFactory) -> Node:
    return Node(namespace, tmp_path_factory.mktemp("node"))


@pytest.fixture
def injected_drift(namespace: Namespace) -> Iterator[dict[str, str]]:
    """Loads a catalog with drift, and points the job and the Secret at it. Returns the drift, id to kind."""
    pg, es = os.environ["TRUEUP_TEST_POSTGRES"], os.environ["TRUEUP_TEST_INDEX"].split()[0]
    name = namespace.name.replace("-", "_")
    namespace.edit("jobs/nightly.toml", '"products"', f'"{name}"')
    namespace.edit("jobs/nightly.toml", "[compare]", '[compare]\nsettle = "0s"')
    secrets = namespace.checkout / "secrets"
    secrets.mkdir()
    (secrets / "source-url").write_text(f"{pg}\n")
    (secrets / "index-url").write_text(f"{es}\n")
    namespace.kubectl("create", "secret", "generic", "trueup", "--from-file=secrets")
    # Small enough for a sample to be all of it.
    yield catalog.load(pg, es, name, docs=600, seed=1, shards=3, description_words=5)
    catalog.drop(pg, es, name)
