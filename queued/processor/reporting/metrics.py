"""Counting outcomes for the dashboard's charts and the metrics."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterable
from operator import attrgetter

from queued.model.batch import StatusChange
from queued.model.execution import CLEANUP
from queued.model.rules import Rules
from queued.processor.dispatch.messages import CycleResult
from queued.store import activity
from queued.store.backends.base import TransactionOptions
from queued.store.connection import DedicatedConnection

# The label of the categories that no pattern in the configuration matches.
_OTHER = "other"
_COMPLETED, _FAILED, _DURATION, _WAITED, _WAITS = range(len(activity.FIGURES))
_DURATION_OF, _DUE_OF = attrgetter("duration"), attrgetter("due")


class MetricsBuffer:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._figures: dict[str, list[float]] = defaultdict(lambda: [0] * len(activity.FIGURES))

    def add(self, answer: CycleResult) -> None:
        rules = answer.demand.setup.rules
        with self._lock:
            for part, started, outcomes, _, _ in answer.demand.reports:
                figures = self._of(rules, part.lane[0])
                figures[_DURATION] += sum(map(_DURATION_OF, outcomes))
                if started and not started[0].number_of_trials:
                    waited = part.claimed_at * len(started) - sum(map(_DUE_OF, started))
                    figures[_WAITED] += max(0, waited)
                    figures[_WAITS] += len(started)
            for name, count in Counter(head.run_category for head, _ in answer.finished).items():
                self._of(rules, name)[_COMPLETED] += count
        self.add_endings(rules, answer.endings)

    def add_endings(self, rules: Rules, endings: Iterable[StatusChange]) -> None:
        with self._lock:
            for ending in endings:
                if ending.phase != CLEANUP and ending.status in ("Complete", "Error"):
                    figure = _COMPLETED if ending.status == "Complete" else _FAILED
                    self._of(rules, ending.category)[figure] += 1

    def store(self, link: DedicatedConnection, patience: TransactionOptions) -> None:
        with self._lock:
            stored = {label: list(figures) for label, figures in self._figures.items()}
        if not stored:
            return
        with link.transaction(patience) as session:
            activity.add(session, stored)
        with self._lock:
            for label, figures in stored.items():
                left = [now - then for now, then in zip(self._figures[label], figures, strict=True)]
                self._figures[label] = left
                if not any(left):
                    del self._figures[label]

    def _of(self, rules: Rules, category: str) -> list[float]:
        return self._figures[rules.category(category).pattern or _OTHER]
