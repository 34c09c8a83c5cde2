"""Contenders take turns, so that a slow spell of the machine falls on them all."""

import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from benchmarks.harness.figures import Reading

Metrics = Mapping[str, float]  # more is better for "rate", less for any other


@dataclass(frozen=True)
class Contender:
    name: str
    run: Callable[[], Metrics]
    variant: str = ""  # of contenders with one name, the best counts
    peer: str | None = None  # the name of the peer that it needs

    @property
    def label(self) -> str:
        return f"{self.name}, {self.variant}" if self.variant else self.name


@dataclass(frozen=True)
class Median:
    name: str
    label: str
    metrics: Metrics
    earlier: bool = False


@dataclass(frozen=True)
class Standings:
    medians: Sequence[Median]

    def best(self, *names: str, metric: str = "rate") -> Reading:
        entries = [median for median in self.medians if median.name in names]
        if not entries:
            return Reading(" or ".join(names), None)
        best = (max if metric == "rate" else min)(entries, key=lambda m: m.metrics[metric])
        return Reading(best.label, best.metrics[metric], best.earlier)


def interleave(contenders: Sequence[Contender], runs: int) -> list[Median]:
    results: list[list[Metrics]] = [[] for _ in contenders]
    for _ in range(runs):
        for contender, own in zip(contenders, results, strict=True):
            own.append(contender.run())
            values = ", ".join(f"{key} {value:,.1f}" for key, value in own[-1].items())
            print(f"  {contender.label}: {values}", file=sys.stderr)
    return [
        Median(c.name, c.label, {key: statistics.median(r[key] for r in own) for key in own[0]})
        for c, own in zip(contenders, results, strict=True)
    ]
