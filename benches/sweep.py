"""Inputs that nothing was tuned to, about 100 MB each. They have no goals: the worst ratio is the next to optimize."""

from collections.abc import Iterator

import shapes
from bench import Bench, Benchmark, Row
from datasets import Dataset
from delay import start_delay_relay
from shapes import Drift, Shape


def compare_at_both_depths(bench: Bench, work: str, data: Dataset) -> Iterator[Row]:
    for depth in ("stamps", "full"):
        yield from bench.against(f"{work}, {depth}", data, depth, tuned=None, floor=None)


def create_benchmark(work: str, shape: Shape, drift: Drift = shapes.LIGHT) -> Benchmark:
    return lambda bench: compare_at_both_depths(bench, work, bench.data.load_shape(shape, drift))


def benchmark_unchanged(bench: Bench) -> Iterator[Row]:
    data = bench.data.load_shape(shapes.USUAL, shapes.UNCHANGED)
    # By stamps alone, `tuned` would take half of the documents for drift.
    yield from bench.against("50% unchanged, stamps", data, "stamps", floor=None)
    yield from bench.against("50% unchanged, full", data, "full", tuned=None, floor=None)


def benchmark_delay(bench: Bench) -> Iterator[Row]:
    pg, es, data = bench.data.pg, bench.data.es, bench.data.load_shape(shapes.USUAL)
    with start_delay_relay(pg, 0.002) as delayed_pg, start_delay_relay(es, 0.002) as delayed_es:
        yield from compare_at_both_depths(bench, "2 ms delay", data.with_job(lambda job: job.replace(pg, delayed_pg).replace(es, delayed_es)))


def benchmark_file(bench: Bench) -> Iterator[Row]:
    table = bench.data.load_shape(shapes.USUAL)
    export = bench.data.export(table)
    for depth in ("stamps", "full"):
        bench.audit(table, depth)()
        from_file, from_table = bench.run_interleaved(bench.audit(export, depth), bench.audit(table, depth))
        yield Row(f"file source, {depth}", from_file.seconds, "from the table", from_table.seconds)


SWEEP: dict[str, Benchmark] = {
    "sweep-usual": create_benchmark("800 bytes", shapes.USUAL),
    "sweep-tiny": create_benchmark("100 bytes", shapes.TINY),
    "sweep-huge": create_benchmark("50 KB", shapes.HUGE),
    "sweep-deep": create_benchmark("nested 80 deep", shapes.DEEP),
    "sweep-keys": create_benchmark("long ids and keys", shapes.LONG_KEYS),
    "sweep-1-shard": create_benchmark("1 shard", shapes.ONE_SHARD),
    "sweep-24-shards": create_benchmark("24 shards", shapes.MANY_SHARDS),
    "sweep-drift": create_benchmark("30% drift", shapes.USUAL, shapes.HEAVY),
    "sweep-unchanged": benchmark_unchanged,
    "sweep-delay": benchmark_delay,
    "sweep-file": benchmark_file,
}
