"""`sync` and `rebuild`, on a catalog of 100,000 documents. Both need Redis, and PGSync needs wal_level=logical."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import catalog
import harness
import indexing
import requests
from bench import Bench, Row
from datasets import Dataset, join_lines
from harness import Timing

# What `rebuild` gives a new index while it loads. The peers get the same.
LOADING: dict = {"number_of_shards": 2, "number_of_replicas": 0, "refresh_interval": "-1"}
COLUMNS = (
    "id text, name text, description text, brand text, seller_id text, price float8, stock int, tags jsonb, attrs jsonb, updated_at text"
)


def load_clean_catalog(bench: Bench) -> Dataset:
    """With neither the injected drift nor what an interrupted run left."""
    data = bench.data.catalog("writes", bench.data.scale_count(100_000)).with_job(lambda job: f'{job}\n[repair]\norphans = "delete"\n')
    overrides = ["--allow-writes", str(data.docs), "--trust-job"]
    harness.run_timed([bench.trueup, "repair", str(data.job), "--depth", "full", *overrides, "--out", str(data.directory / "out")], 0)
    indexing.wait_until_idle(bench.data.es, data.name)
    return data


def assert_in_sync(bench: Bench, data: Dataset) -> None:
    indexing.wait_until_idle(bench.data.es, data.name)
    if differing := harness.run_timed([sys.executable, str(harness.BENCH_DIRECTORY / "peers.py"), "tuned", str(data.job)], 0)[2].split():
        raise SystemExit(f"{len(differing)} documents differ")


def benchmark_sync(bench: Bench) -> Iterator[Row]:
    """A signal for each document, of which one in five changed an indexed field, against writing them all."""
    db, es, data = bench.data.db, bench.data.es, load_clean_catalog(bench)
    gate = f'[gate]\nurl = "{os.environ["TRUEUP_TEST_REDIS"]}"\nkey = "{data.name}:{time.time_ns()}:{{id}}"\nttl = "1h"\n'
    gated, signals = data.with_job(lambda job: f"{job}\n{gate}"), data.directory / "signals"
    ids = [key for (key,) in db.execute(f"select id from {data.name} order by random()")]
    signals.write_text("\n".join(ids))
    writes: dict[str, int] = {}

    def run_with_signals(*command: str) -> Timing:
        return Timing(*harness.run_timed(["sh", "-c", 'exec "$@" <"$0"', str(signals), *command], 0)[:2])

    def get_write_count() -> int:
        return requests.get(f"{es}/{data.name}/_stats/indexing").json()["_all"]["primaries"]["indexing"]["index_total"]

    def run_after_changes(name: str, *command: str) -> Timing:
        db.execute(f"update {data.name} set version = version + 1")
        bench.data.change(data, len(ids) // 5, excluded_ids=[])
        before, timing = get_write_count(), run_with_signals(*command)
        writes[name] = get_write_count() - before
        assert_in_sync(bench, data)
        return timing

    def time_trueup() -> Timing:
        command = (bench.trueup, "sync", str(gated.job), "--out", str(data.directory / "out"))
        run_with_signals(*command)  # Fills the gate, which the script's writes bypassed.
        return run_after_changes("trueup", *command)

    def time_script() -> Timing:
        return run_after_changes("script", sys.executable, str(harness.BENCH_DIRECTORY / "write_all.py"), str(data.job))

    gate_timing, script_timing = bench.run_interleaved(time_trueup, time_script)
    yield Row(f"sync of {len(ids):,} signals", gate_timing.seconds, "Python bulk", script_timing.seconds, 1 / 2)
    yield Row("sync: documents written", writes["trueup"], "Python bulk", writes["script"], 1 / 5, "")


def benchmark_rebuild(bench: Bench) -> Iterator[Row]:
    """The load against ready-made _bulk requests and PGSync's first load, and then the whole command."""
    db, es, data = bench.data.db, bench.data.es, load_clean_catalog(bench)
    rows = db.execute(f"select id, version, doc::text from {data.name}").fetchall()
    bodies = list(join_lines((b"%b\n%b\n" % (indexing.format_action(key, version), doc.encode()) for key, version, doc in rows), catalog.BATCH))
    peer_index, total_seconds = f"{data.name}_peer", []

    def create_peer_index(mapping: dict) -> None:
        requests.delete(f"{es}/{peer_index}-1")
        requests.put(f"{es}/{peer_index}-1", json={"settings": LOADING, "mappings": mapping}).raise_for_status()

    def check_count(timing: Timing) -> Timing:
        requests.post(f"{es}/{peer_index}-1/_refresh").raise_for_status()
        if (count := requests.get(f"{es}/{peer_index}-1/_count").json()["count"]) != len(rows):
            raise SystemExit(f"{count} of {len(rows)} documents were loaded")
        requests.delete(f"{es}/{peer_index}-1")
        return timing

    def time_trueup() -> Timing:
        output = harness.run_timed([bench.trueup, "rebuild", str(data.job), "--json", "--out", str(data.directory / "out")], 0)[2]
        report = json.loads(output)
        if report["rebuild"]["loaded"] != len(rows) or report["rebuild"]["caught_up"]:
            raise SystemExit(f"the load was incomplete: {report['rebuild']}")
        assert_in_sync(bench, data)
        subprocess.run(report["rebuild"]["back_command"], shell=True, check=True, capture_output=True)
        requests.delete(f"{es}/{report['rebuild']['new_index']}").raise_for_status()
        total_seconds.append(report["seconds"])
        return Timing(report["timings"]["load"], 0)

    def time_bulk() -> Timing:
        create_peer_index(catalog.MAPPING)
        start = time.perf_counter()
        indexing.send_bulk(es, peer_index, bodies)
        return check_count(Timing(time.perf_counter() - start, 0))

    def time_pgsync() -> Timing:
        create_peer_index(catalog.MAPPING | {"dynamic": False})
        return check_count(time_pgsync_load(bench, peer_index))

    # PGSync makes a document of a row's columns, so it gets the same data in that form.
    db.execute(f"""drop table if exists {peer_index};
                   create table {peer_index} as select r.* from {data.name}, jsonb_to_record(doc) as r({COLUMNS});
                   alter table {peer_index} add primary key (id)""")
    db.execute(f"vacuum analyze {peer_index}")
    time_bulk()  # Warms the server.
    load, ready_made, other = bench.run_interleaved(time_trueup, time_bulk, time_pgsync)
    db.execute(f"drop table {peer_index}")
    yield Row(f"rebuild of {len(rows):,}: load", load.seconds, "raw _bulk", ready_made.seconds, 1 / 0.9)
    yield Row("rebuild: load", load.seconds, "PGSync", other.seconds, 1 / 2)
    yield Row("rebuild: with audits and swap", sorted(total_seconds)[len(total_seconds) // 2], "PGSync", other.seconds)


def time_pgsync_load(bench: Bench, table: str) -> Timing:
    """With its default settings. Installing its triggers and its replication slot is not timed."""
    info, index, programs = bench.data.db.info, urlsplit(bench.data.es), Path(os.environ["TRUEUP_PGSYNC"])
    with tempfile.TemporaryDirectory() as directory:
        schema = Path(directory, "schema.json")
        schema.write_text(json.dumps([{"database": info.dbname, "index": f"{table}-1", "nodes": {"table": table}}]))
        settings = {
            "PG_HOST": info.host,
            "PG_PORT": info.port,
            "PG_USER": info.user,
            "PG_PASSWORD": info.password or "none",
            "ELASTICSEARCH": False,
            "OPENSEARCH": True,
            "ELASTICSEARCH_HOST": index.hostname,
            "ELASTICSEARCH_PORT": index.port,
            "REDIS_URL": os.environ["TRUEUP_TEST_REDIS"],
            "CHECKPOINT_PATH": directory,
        }

        def run(program: str, *flags: str) -> Timing:
            environment = [f"{name}={value}" for name, value in settings.items()]
            return Timing(*harness.run_timed(["env", *environment, str(programs / program), "--config", str(schema), *flags], 0)[:2])

        try:
            run("bootstrap")
            return run("pgsync")
        finally:
            run("bootstrap", "--teardown")
