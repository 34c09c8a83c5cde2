"""How long each service's tasks take, which sizes the batches."""

from collections import defaultdict
from collections.abc import Container, Iterable

from queued.model.batch import BATCH_SECONDS, LaneResult

# What a worker spends on a task that does nothing.
_OVERHEAD = 5e-6
# A service earns its batches step by step, and loses them at once.
_GROWTH = 4


class Pace:
    def __init__(self) -> None:
        self._costs: dict[str, float] = {}

    def cost(self, model: str) -> float:
        return self._costs.get(model, BATCH_SECONDS)

    def capacity(self, models: Iterable[str]) -> int:
        """The most tasks that a batch of the quickest of these could hold."""
        return max(1, int(BATCH_SECONDS / min(map(self.cost, models), default=BATCH_SECONDS)))

    def learn(self, reports: Iterable[LaneResult], services: Container[str]) -> None:
        durations: dict[str, list[float]] = defaultdict(list)
        floors: dict[str, float] = {}
        for report in reports:
            for head, outcome in zip(report.started, report.outcomes, strict=True):
                durations[head.model].append(outcome.duration)
            if report.started and report.unstarted:
                # Cut short by a failure or by children: claiming more was a waste.
                floors[report.started[-1].model] = BATCH_SECONDS / len(report.started)
        for model, seen in durations.items():
            if model in services:
                mean = sum(seen) / len(seen) + _OVERHEAD
                cost = max(mean, self.cost(model) / _GROWTH, floors.get(model, 0))
                self._costs[model] = min(cost, BATCH_SECONDS)
