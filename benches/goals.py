"""The benchmarks that have a goal. Unless one says otherwise, it runs on the catalog of a million documents."""

import json
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import harness
import indexing
import server_cpu
import shapes
from bench import Bench, Row
from datasets import Dataset
from harness import Timing

# Rebuilds each document without changing it, so that the injected drift is still the result.
TRANSFORM = (
    "select(.price > 0) | {id: $id, name, description, brand, seller_id, price, stock, updated_at,"
    " tags: [.tags[]], attrs: (.attrs | {color, size, material, origin})}"
)
PLAIN_IMPORTS = "import hashlib, json, opensearchpy.helpers, psycopg"


def benchmark_stamps(bench: Bench) -> Iterator[Row]:
    """Depth `stamps` against the tuned script, and against only reading the data."""
    yield from bench.against("stamps", bench.catalog(), "stamps", tuned=1 / 2, floor=None)


def benchmark_sample(bench: Bench) -> Iterator[Row]:
    """The default depth against `stamps`."""
    data = bench.catalog()
    bench.audit(data, "sample")()
    sampled, stamped = bench.run_interleaved(bench.audit(data, "sample"), bench.audit(data, "stamps"))
    yield Row("sample", sampled.seconds, "stamps", stamped.seconds, 1.25)


def benchmark_full(bench: Bench) -> Iterator[Row]:
    """Depth `full` against the same two."""
    yield from bench.against("full", bench.catalog(), "full", tuned=1 / 3, floor=None)


def benchmark_plain(bench: Bench) -> Iterator[Row]:
    """Both depths against the usual script, which is slow."""
    for depth in ("stamps", "full"):
        yield from bench.against(depth, bench.catalog(), depth, plain=None)


def benchmark_transform(bench: Bench) -> Iterator[Row]:
    """Depth `full` with a jq transform, against none."""
    data = bench.catalog()
    through_jq = data.with_job(lambda job: f"{job}\n[document]\ntransform = '{TRANSFORM}'\n")
    bench.peer("floor", data, "full")()
    with_one, without = bench.run_interleaved(bench.audit(through_jq, "full"), bench.audit(data, "full"))
    yield Row("full, jq transform", with_one.seconds, "no transform", without.seconds, 2)


def benchmark_partitions(bench: Bench) -> Iterator[Row]:
    """The servers' CPU time for four partitions against two. The merged findings must be those of one run."""
    data = bench.catalog()

    def measure_server_cpu(depth: str, count: int) -> Timing:
        with tempfile.TemporaryDirectory() as out:
            parts = [f"{out}/{n}" for n in range(count)]
            before = server_cpu.get_cpu_seconds(bench.data.db, bench.data.es)
            for n, part in enumerate(parts):
                # Whether a part exits with 0 or 1 depends on its share. The merge fails if one has no verdict.
                harness.run_timed([bench.trueup, "audit", str(data.job), "--depth", depth, "--partition", f"{n}/{count}", "--out", part], 0, 1)
            cpu_seconds = server_cpu.get_cpu_seconds(bench.data.db, bench.data.es) - before
            harness.run_timed([bench.trueup, "merge", *parts, "--out", f"{out}/merged"], 1)
            harness.check_findings(f"{count} partitions", list(harness.read_findings(Path(out, "merged"))), data.directory, depth)
        return Timing(cpu_seconds, 0)

    for depth in ("stamps", "full"):
        measure_server_cpu(depth, 2)
        four, two = bench.run_interleaved(partial(measure_server_cpu, depth, 4), partial(measure_server_cpu, depth, 2))
        yield Row(f"{depth}, 4 partitions: server CPU", four.seconds, "2 partitions", two.seconds, 1.3)


def benchmark_ledger(bench: Bench) -> Iterator[Row]:
    """Depth `full` again with --state: with nothing changed, and after 1% changed on both sides."""
    data = bench.catalog()
    state, out = ["--state", str(data.directory / "state")], data.directory / "out"
    audit_with_ledger = bench.audit(data, "full", *state)
    audit_with_ledger()
    # A run that drops its ledger is still right, so the result alone would not show it.
    harness.run_timed([bench.trueup, "audit", str(data.job), "--depth", "full", *state, "--out", str(out)], 1)
    if not (report := json.loads((out / "report.json").read_text()))["trusted"]:
        raise SystemExit(f"trueup did not use its ledger: {report.get('ledger_unused')}")
    own, tuned = bench.run_interleaved(audit_with_ledger, bench.peer("tuned", data, "full"))
    yield Row("full, ledger, nothing changed", own.seconds, "tuned", tuned.seconds, 1 / 10)

    def run_after_changes() -> Timing:
        injected_drift = list(harness.read_expected_drift(data.directory, "full"))
        indexing.send_bulk(bench.data.es, data.name, bench.data.change(data, max(1, data.docs // 100), excluded_ids=injected_drift))
        indexing.wait_until_idle(bench.data.es, data.name)
        return audit_with_ledger()

    own, floor = bench.run_interleaved(run_after_changes, bench.peer("floor", data, "full"))
    yield Row("full, ledger, 1% changed", own.seconds, "floor", floor.seconds, 1)


def benchmark_repair(bench: Bench) -> Iterator[Row]:
    """A whole repair of 100,000 stale documents among 125,000, against sending ready-made _bulk requests."""
    es, stale = bench.data.es, bench.data.scale_count(100_000)
    data = bench.data.catalog("repair", stale * 5 // 4).with_job(lambda job: f'{job}\n[repair]\norphans = "delete"\n')
    out = data.directory / "out"
    command = [bench.trueup, "repair", str(data.job), "--allow-writes", str(data.docs), "--out", str(out)]

    def time_repair() -> Timing:
        bench.data.change(data, stale, excluded_ids=[])
        seconds, memory, _ = harness.run_timed(command, 0)
        if (count := json.loads((out / "report.json").read_text())["outcomes"]["repaired"]) != stale:
            raise SystemExit(f"trueup repaired {count} of {stale} documents")
        return check_in_sync(Timing(seconds, memory))

    def time_bulk() -> Timing:
        bodies = bench.data.change(data, stale, excluded_ids=[])
        start = time.perf_counter()
        indexing.send_bulk(es, data.name, bodies)
        return check_in_sync(Timing(time.perf_counter() - start, 0))

    def check_in_sync(timing: Timing) -> Timing:
        indexing.wait_until_idle(es, data.name)
        if differing := harness.run_timed([sys.executable, str(harness.BENCH_DIRECTORY / "peers.py"), "tuned", str(data.job)], 0)[2].split():
            raise SystemExit(f"{len(differing)} documents still differ")
        return timing

    # Clears the injected drift, and whatever an interrupted run left.
    harness.run_timed([*command, "--depth", "full"], 0)
    indexing.wait_until_idle(es, data.name)
    own, raw = bench.run_interleaved(time_repair, time_bulk)
    yield Row(f"repair of {stale:,}", own.seconds, "raw _bulk", raw.seconds, 2)


def benchmark_startup(bench: Bench) -> Iterator[Row]:
    """An audit of 1,000 documents, at any scale, against the plain script's imports."""
    audit = bench.audit(bench.data.catalog("catalog", 1_000), "sample")

    def time_imports() -> Timing:
        return Timing(*harness.run_timed([sys.executable, "-c", PLAIN_IMPORTS], 0)[:2])

    audit()
    time_imports()
    own, other = bench.run_interleaved(audit, time_imports)
    yield Row("audit of 1,000", own.seconds, "plain's imports", other.seconds, 1)


def benchmark_memory(bench: Bench) -> Iterator[Row]:
    """Ten million small documents at depth `full` with --memory 128MiB, against one million."""
    ten, one = (bench.data.load_shape(shape, shapes.CLEAN) for shape in (shapes.TEN_MILLION, shapes.TINY))
    audits = [bench.audit(data, "full", "--memory", "128MiB") for data in (ten, one)]
    audits[1]()
    many, few = bench.run_interleaved(*audits)
    yield Row(f"{ten.docs:,} small", many.seconds, f"{one.docs:,}", few.seconds, 11)
    yield create_peak_row(f"{ten.docs:,} small: peak", many)


def benchmark_drifted(bench: Bench) -> Iterator[Row]:
    """The same ten million, all of them stale. Always one round."""
    data = bench.data.load_shape(shapes.TEN_MILLION, shapes.TOTAL)
    with tempfile.TemporaryDirectory() as out:
        timing = Timing(*harness.run_timed([bench.trueup, "audit", str(data.job), "--depth", "full", "--memory", "128MiB", "--out", out], 1)[:2])
        check_all_stale(data, Path(out))
    yield create_peak_row(f"{data.docs:,} drifted, in {timing.seconds:.0f} s: peak", timing)


def create_peak_row(work: str, timing: Timing) -> Row:
    return Row(work, timing.peak_mib, "--memory + 128", 256, 1, "MiB")


def check_all_stale(data: Dataset, report: Path) -> None:
    times_found = bytearray(data.docs)
    for key, kind in harness.read_findings(report):
        times_found[int(key.removeprefix("doc::")) - 1] += 1 if kind == "stale" else 2
    if (correct_count := times_found.count(1)) != data.docs:
        raise SystemExit(f"trueup returned a wrong result: {correct_count} of {data.docs} documents found stale once")
