"""The inputs and the results of a benchmark."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import harness
from datasets import Dataset, Datasets
from harness import TimedCommand, Timing


@dataclass(frozen=True)
class Row:
    """`limit` is the goal: the greatest ratio of trueup's figure to the other that meets it."""

    work: str
    own: float
    against: str
    other: float
    limit: float | None = None
    unit: str = "s"


@dataclass(frozen=True)
class Bench:
    data: Datasets
    trueup: str
    rounds: int

    def catalog(self) -> Dataset:
        return self.data.catalog("catalog", self.data.scale_count(1_000_000))

    def audit(self, data: Dataset, depth: str, *flags: str) -> TimedCommand:
        return partial(harness.run_tool, "trueup", [self.trueup, *flags], data.directory, depth)

    def peer(self, name: str, data: Dataset, depth: str) -> TimedCommand:
        return partial(harness.run_tool, name, [], data.directory, depth)

    def run_interleaved(self, *commands: TimedCommand) -> list[Timing]:
        return list(harness.run_interleaved({str(n): command for n, command in enumerate(commands)}, self.rounds).values())

    def against(self, work: str, data: Dataset, depth: str, **limits: float | None) -> Iterator[Row]:
        """Compares an audit with the peers that `limits` names."""
        medians = harness.compare_tools(["trueup", *limits], [self.trueup], data.directory, depth, self.rounds)
        for peer, limit in limits.items():
            yield Row(work, medians["trueup"].seconds, peer, medians[peer].seconds, limit)


Benchmark = Callable[[Bench], Iterator[Row]]
