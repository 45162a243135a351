"""Times trueup and its peers alternately on a directory from catalog.py, and checks every result."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

BENCH_DIRECTORY = Path(__file__).parent


class Timing(NamedTuple):
    seconds: float
    peak_mib: int


TimedCommand = Callable[[], Timing]


def run_timed(command: list[str], *expected_exits: int) -> tuple[float, int, str]:
    """Wall seconds, peak MiB of the largest process, and standard output."""
    process = subprocess.run([sys.executable, "-S", BENCH_DIRECTORY / "stopwatch.py", *command], capture_output=True, text=True, check=False)
    output, _, last = process.stdout.rstrip().rpartition("\n")
    if not last or int(last.split()[0]) not in expected_exits:
        raise SystemExit(f"unexpected exit from: {' '.join(command)}\n{output[-2_000:]}{process.stderr[-2_000:]}")
    _, seconds, memory = last.split()
    return float(seconds), int(memory), output


def read_findings(report: Path) -> Iterator[tuple[str, str]]:
    with (report / "drift.ndjson").open() as lines:
        yield from ((row["id"], row["kind"]) for row in map(json.loads, lines))


def read_expected_drift(directory: Path, depth: str) -> dict[str, str]:
    """The injected drift that this depth must find, id to kind."""
    injected_drift = json.loads((directory / "injected.json").read_text())
    return {key: kind for key, kind in injected_drift.items() if depth == "full" or kind != "mismatched"}


def check_findings(name: str, found: list[tuple[str, str]], directory: Path, depth: str) -> None:
    """A sample may also find any of the mismatches."""
    required, allowed = read_expected_drift(directory, depth), read_expected_drift(directory, "full" if depth == "sample" else depth)
    if len(found) != len(dict(found)) or not required.items() <= dict(found).items() <= allowed.items():
        raise SystemExit(f"{name} returned a wrong result: {len(found)} findings for {len(required)} injected")


def run_tool(name: str, trueup: list[str], directory: Path, depth: str) -> Timing:
    job, drift = str(directory / "job.toml"), read_expected_drift(directory, depth)
    if name == "trueup":
        with tempfile.TemporaryDirectory() as out:
            seconds, memory, _ = run_timed([trueup[0], "audit", job, "--depth", depth, "--out", out, *trueup[1:]], 1 if drift else 0)
            found = list(read_findings(Path(out)))
    else:
        seconds, memory, output = run_timed([sys.executable, str(BENCH_DIRECTORY / "peers.py"), name, job, "--depth", depth], 0)
        if name == "floor":
            return Timing(float(output), memory)
        found = [(key, drift.get(key, "not injected")) for key in output.split()]
    check_findings(name, found, directory, depth)
    return Timing(seconds, memory)


def run_interleaved(commands: Mapping[str, TimedCommand], rounds: int) -> dict[str, Timing]:
    """Median seconds and peak MiB for each name. Each round starts with a different command."""
    names = list(commands)
    runs: dict[str, list[Timing]] = {name: [] for name in names}
    for round_index in range(rounds):
        first = round_index % len(names)
        for name in names[first:] + names[:first]:
            runs[name].append(commands[name]())
    return {name: Timing(statistics.median(s for s, _ in rs), max(m for _, m in rs)) for name, rs in runs.items()}


def compare_tools(names: list[str], trueup: list[str], directory: Path, depth: str, rounds: int) -> dict[str, Timing]:
    """`trueup` is the binary and any further flags."""
    run_tool("floor", trueup, directory, depth)  # Warms both servers.
    return run_interleaved({name: partial(run_tool, name, trueup, directory, depth) for name in names}, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--trueup", default="target/release/trueup", help="the binary and any further flags")
    parser.add_argument("--depth", choices=["stamps", "full"], default="full")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="trueup,floor,tuned,plain", help="ratios are to the first name")
    args = parser.parse_args()
    names = args.only.split(",")
    medians = compare_tools(names, args.trueup.split(), args.directory, args.depth, args.rounds)
    for name, (seconds, memory) in medians.items():
        print(f"{name:7} {seconds:7.2f} s {memory:6} MiB {seconds / medians[names[0]][0]:6.2f} x {names[0]}")
