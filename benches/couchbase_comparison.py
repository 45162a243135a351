"""Loads a catalog into the Couchbase stand-in and, as the connector would, into an index; injects drift; and
times trueup and couchbase_peers.py alternately. benches/couchbase starts this."""

import argparse
import os
import random
import resource
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import catalog
import harness
import indexing
import orjson
import requests

SHARDS = 2
# A round at stamps is short, so noise affects it more.
ROUNDS = {"stamps": 15, "full": 3}
META = {"id": {"type": "keyword"}, "rev": {"type": "keyword"}, "cas": {"type": "long"}}
MAPPING = {"dynamic": False, "properties": {"doc": {"properties": catalog.MAPPING["properties"]}, "meta": {"properties": META}}}
JOB = """\
name = "{name}"

[source]
kind = "couchbase"
url = "{connection_string}"
username = "{username}"
password = "{password}"
bucket = "{bucket}"

[index]
url = "{es}"
alias = "{name}"
versioning = "internal"
version = "meta.cas"

[document]
envelope = "couchbase-connector"

[compare]
settle = "0s"
"""


def create_connector_copy(key: str, doc: dict, cas: int, n: int) -> dict:
    meta = {"rev": f"1-{cas:016x}0000000002000000", "flags": 2 << 24, "expiration": 0, "id": key, "vbucket": n % 1024}
    return {"meta": meta | {"vbuuid": 227_813_271_580_438, "seqno": n, "revSeqno": 1, "cas": cas, "lockTime": 0}, "doc": doc}


def load(stand_in: str, es: str, name: str, docs: int) -> dict[str, str]:
    """Returns the injected drift, id to kind: one document in 4,000 of each of four kinds."""
    rng = random.Random(1)
    words = ["".join(rng.choices(catalog.LETTERS, k=rng.randint(3, 10))) for _ in range(20_000)]
    # As real keys do, nearly all share one long prefix.
    keys = [f"product::{n:09}" if n % 50 else f"bundle::{n}" for n in range(docs)]
    rng.shuffle(keys)
    kinds = ["missing", "orphaned", "stale", "mismatched"]
    injected_drift = {key: kinds[n % 4] for n, key in enumerate(rng.sample(keys, max(4, docs // 1_000)))}

    def generate_bodies() -> Iterator[bytes]:
        for start in range(0, docs, catalog.BATCH):
            stored, indexed = [], []
            for n, key in enumerate(keys[start : start + catalog.BATCH], start):
                doc, cas, kind = catalog.create_product(rng, words, key, 50), 1_700_000_000 * 10**9 + rng.getrandbits(54), injected_drift.get(key)
                if kind != "orphaned":
                    stored.append(orjson.dumps({"key": key, "cas": cas, "value": doc}))
                doc["stock"] += kind in ("stale", "mismatched")
                if kind != "missing":
                    indexed += [orjson.dumps({"index": {"_id": key}}), orjson.dumps(create_connector_copy(key, doc, cas - (kind == "stale"), n))]
            requests.post(f"{stand_in}/standin/documents", data=b"\n".join(stored)).raise_for_status()
            yield b"\n".join(indexed) + b"\n"

    indexing.create_and_load(es, name, SHARDS, MAPPING, generate_bodies())
    return injected_drift


def get_children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run(name: str, stand_in: str, directory: Path, depth: str, cpu_seconds: list[float]) -> harness.Timing:
    requests.delete(f"{stand_in}/standin/counters").raise_for_status()
    drift, before = harness.read_expected_drift(directory, depth), get_children_cpu_seconds()
    if name == "trueup":
        timing = harness.run_tool(name, [os.environ["TRUEUP"]], directory, depth)
    else:
        peers = str(harness.BENCH_DIRECTORY / "couchbase_peers.py")
        seconds, memory, output = harness.run_timed([sys.executable, peers, name, str(directory / "job.toml"), "--depth", depth], 0)
        harness.check_findings(name, [(key, drift.get(key, "not injected")) for key in output.split()], directory, depth)
        timing = harness.Timing(seconds, memory)
    cpu_seconds.append(get_children_cpu_seconds() - before)
    counters = requests.get(f"{stand_in}/standin/counters").json()
    if depth == "stamps" and counters["gets"] + counters["query_fetches"] > len(drift):
        raise SystemExit(f"{name} fetched bodies whose stamps agree: {counters}")
    return timing


def compare(names: list[str], stand_in: str, directory: Path, depth: str, rounds: int) -> None:
    run("trueup", stand_in, directory, depth, [])  # Warms both servers.
    cpu: dict[str, list[float]] = defaultdict(list)
    medians = harness.run_interleaved({name: partial(run, name, stand_in, directory, depth, cpu[name]) for name in names}, rounds)
    for name, (seconds, memory) in medians.items():
        ratio = seconds / medians[names[0]].seconds
        print(f"{depth:7} {name:9} {seconds:7.2f} s {min(cpu[name]):7.2f} s of CPU {memory:6} MiB {ratio:6.2f} x {names[0]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--docs", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, help="for both depths")
    parser.add_argument("--delay-ms", type=int, default=1)
    parser.add_argument("--only", default="trueup,batched,parallel", help="ratios are to the first name")
    args = parser.parse_args()
    es, name = os.environ["TRUEUP_TEST_INDEX"].split()[0].rstrip("/"), f"bench_couchbase_{os.getpid()}"
    command = [os.environ["TRUEUP_STANDIN"], "--delay-ms", str(args.delay_ms)]
    # The stand-in ends when its standard input closes.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server, tempfile.TemporaryDirectory() as temp_directory:
        assert server.stdout
        ready, directory = orjson.loads(server.stdout.readline()), Path(temp_directory)
        try:
            (directory / "job.toml").write_text(JOB.format(name=name, es=es, **ready))
            (directory / "injected.json").write_bytes(orjson.dumps(load(ready["http_url"], es, name, args.docs)))
            print(f"{args.docs:,} keys in the Couchbase stand-in, with {args.delay_ms} ms added to each reply", flush=True)
            for depth, rounds in ROUNDS.items():
                compare(args.only.split(","), ready["http_url"], directory, depth, args.rounds or rounds)
        finally:
            requests.delete(f"{es}/{name}-1")


if __name__ == "__main__":
    main()
