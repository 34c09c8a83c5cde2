"""Contenders take turns, so that a slow spell of the machine falls on them all."""

import statistics
import sys
import traceback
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
    once: bool = False  # it takes too long to be repeated

    @property
    def label(self) -> str:
        return f"{self.name}, {self.variant}" if self.variant else self.name


@dataclass(frozen=True)
class Median:
    name: str
    label: str
    metrics: Metrics
    runs: int
    peer: str | None
    earlier: bool = False


@dataclass(frozen=True)
class Standings:
    medians: Sequence[Median]

    def best(self, name: str, metric: str = "rate") -> Reading:
        entries = [median for median in self.medians if median.name == name]
        if not entries:
            return Reading(name, None)
        best = (max if metric == "rate" else min)(entries, key=lambda m: m.metrics[metric])
        return Reading(best.label, best.metrics[metric], best.runs, best.peer, best.earlier)


def interleave(contenders: Sequence[Contender], runs: int, failures: list[str]) -> list[Median]:
    """Run them in turns. A peer that fails is added to `failures`, and the others go on."""
    results: dict[Contender, list[Metrics]] = {contender: [] for contender in contenders}
    for turn in range(runs):
        for contender in _worth_repeating(results) if turn else contenders:
            try:
                metrics = contender.run()
            except Exception as error:
                if not contender.peer:
                    raise
                traceback.print_exc()
                failures.append(f"{contender.label}: {error!r:.200}")
                del results[contender]
                continue
            results[contender].append(metrics)
            values = ", ".join(f"{key} {value:,.1f}" for key, value in metrics.items())
            print(f"  {contender.label}: {values}", file=sys.stderr)
    return [_median(contender, own) for contender, own in results.items()]


def _worth_repeating(results: Mapping[Contender, list[Metrics]]) -> list[Contender]:
    """Leave out those that run once, and the variants whose first rate another one beat."""
    rates = {contender: own[0].get("rate", 0) for contender, own in results.items()}
    return [
        contender
        for contender, rate in rates.items()
        if not contender.once
        and rate == max(rates[other] for other in rates if other.name == contender.name)
    ]


def _median(contender: Contender, runs: list[Metrics]) -> Median:
    metrics = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
    return Median(contender.name, contender.label, metrics, len(runs), contender.peer)
