"""Runs benchmarks on running servers and prints their table. `benches/run` starts the servers and calls this."""

import argparse
import os
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path

import goals
import sync_rebuild
from bench import Bench, Benchmark, Row
from datasets import Datasets
from harness import BENCH_DIRECTORY
from sweep import SWEEP


def benchmark_couchbase(bench: Bench) -> Iterator[Row]:
    """It has a server and columns of its own, so it prints its own lines."""
    flags = ["--docs", str(bench.data.scale_count(1_000_000)), "--rounds", str(bench.rounds)]
    if subprocess.run([str(BENCH_DIRECTORY / "couchbase"), *flags], check=False).returncode:
        raise SystemExit("benches/couchbase failed")
    yield from ()


# The ledger's comes after the others on the catalog, because it rewrites some documents.
GOALS: dict[str, Benchmark] = {
    benchmark.__name__.removeprefix("benchmark_"): benchmark
    for benchmark in (
        goals.benchmark_startup,
        goals.benchmark_stamps,
        goals.benchmark_sample,
        goals.benchmark_full,
        goals.benchmark_transform,
        goals.benchmark_partitions,
        goals.benchmark_ledger,
        goals.benchmark_repair,
        goals.benchmark_memory,
        goals.benchmark_drifted,
    )
}
WRITE_BENCHMARKS: dict[str, Benchmark] = {"sync": sync_rebuild.benchmark_sync, "rebuild": sync_rebuild.benchmark_rebuild}
BENCHMARKS = GOALS | WRITE_BENCHMARKS | {"plain": goals.benchmark_plain, "couchbase": benchmark_couchbase} | SWEEP
GROUPS = {"goals": list(GOALS), "writes": list(WRITE_BENCHMARKS), "sweep": list(SWEEP)}
LINE = "| {:38} | {:>10} | {:16} | {:>10} | {:>6} | {:14} |"


def format_row(row: Row) -> str:
    ratio = row.own / row.other
    own, other = (f"{value:.{2 if row.unit == 's' else 0}f} {row.unit}" for value in (row.own, row.other))
    goal = "" if row.limit is None else f"{row.limit:.3g}: {'met' if ratio <= row.limit else 'MISSED'}"
    return LINE.format(row.work, own, row.against, other, f"{ratio:.2f}", goal)


def run_benchmarks(names: list[str], bench: Bench) -> list[str]:
    """Prints each row as it is measured. Returns the names that failed, which do not stop the others."""
    print(LINE.format("Work", "trueup", "Against", "Its figure", "Ratio", "Goal, at most"))
    print(LINE.format(*[""] * 6).replace(" ", "-"), flush=True)
    failed = []
    for name in names:
        try:
            for row in BENCHMARKS[name](bench):
                print(format_row(row), flush=True)
        except (SystemExit, OSError) as error:
            print(f"{name}: {''.join(traceback.format_exception_only(error))}", file=sys.stderr)
            failed.append(name)
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(prog="benches/run", add_help=False)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--drop", action="store_true")
    parser.add_argument("--validate", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_intermixed_args()
    names = [name for given in args.names or ([] if args.drop else ["goals"]) for name in GROUPS.get(given, [given])]
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"no benchmark is called {', '.join(unknown)}; choose from {', '.join([*GROUPS, *BENCHMARKS])}")
    if args.scale <= 0 or args.rounds < 1:
        parser.error("--scale and --rounds must be above 0")
    if args.validate:
        return

    pg, es = os.environ["TRUEUP_TEST_POSTGRES"], os.environ["TRUEUP_TEST_INDEX"].split()[0].rstrip("/")
    with tempfile.TemporaryDirectory() as temp_directory:
        data = Datasets(pg, es, args.scale, Path(temp_directory))
        failed = run_benchmarks(names, Bench(data, os.environ["TRUEUP"], args.rounds)) if names else []
        if args.drop:
            data.drop()
    if failed:
        raise SystemExit(f"error: failed: {' '.join(failed)}")


if __name__ == "__main__":
    main()
