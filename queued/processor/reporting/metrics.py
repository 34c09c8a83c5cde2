"""Counts outcomes for the dashboard's charts and for the metrics."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterable
from operator import attrgetter
from time import monotonic

from queued.logs import make_logger
from queued.model.batch import StatusChange
from queued.model.errors import Refused
from queued.model.execution import CLEANUP
from queued.model.outage import LogThrottle
from queued.model.rules import Rules
from queued.processor.dispatch.messages import CycleResult
from queued.store import activity
from queued.store.backends.base import TransactionOptions
from queued.store.connection import DedicatedConnection

# The label of the categories that no pattern in the configuration matches.
_OTHER = "other"
_COMPLETED, _FAILED, _DURATION, _WAITED, _WAITS = range(len(activity.FIGURES))
_duration_of = attrgetter("duration")
_due_of = attrgetter("due")


class MetricsBuffer:
    """Adds up figures by category pattern until they are stored. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._warnings = LogThrottle(60, monotonic)
        self._figures: dict[str, list[float]] = defaultdict(lambda: [0] * len(activity.FIGURES))

    def add_cycle(self, result: CycleResult) -> None:
        rules = result.request.settings.rules
        with self._lock:
            for claim, started, outcomes, _, _ in result.stored.results.values():
                figures = self._of(rules, claim.lane[0])
                figures[_DURATION] += sum(map(_duration_of, outcomes))
                if started and not started[0].number_of_trials:
                    waited = claim.claimed_at * len(started) - sum(map(_due_of, started))
                    figures[_WAITED] += max(0, waited)
                    figures[_WAITS] += len(started)
            for name, count in Counter(row.run_category for row, _ in result.completed).items():
                self._of(rules, name)[_COMPLETED] += count
        self.add_changes(rules, result.changes)

    def add_changes(self, rules: Rules, changes: Iterable[StatusChange]) -> None:
        with self._lock:
            for change in changes:
                if change.phase != CLEANUP and change.status in ("Complete", "Error"):
                    figure = _COMPLETED if change.status == "Complete" else _FAILED
                    self._of(rules, change.category)[figure] += 1

    def store(self, connection: DedicatedConnection, options: TransactionOptions) -> None:
        """Commit the figures, and then take them off, so that an outage loses none."""
        with self._lock:
            stored = {label: list(figures) for label, figures in self._figures.items()}
        if not stored:
            return
        try:
            with connection.transaction(options) as session:
                activity.add(session, stored)
        except Refused as error:
            if self._warnings.allows("refused"):
                make_logger().warning("metrics dropped", reason=str(error))
        with self._lock:
            for label, figures in stored.items():
                left = [now - then for now, then in zip(self._figures[label], figures, strict=True)]
                self._figures[label] = left
                if not any(left):
                    del self._figures[label]

    def _of(self, rules: Rules, category: str) -> list[float]:
        return self._figures[rules.category(category).pattern or _OTHER]
