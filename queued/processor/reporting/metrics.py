"""Counts outcomes for the dashboard's charts and for the metrics."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from operator import add, sub
from time import monotonic

from queued.domain.batch import LaneResult, StatusChange
from queued.domain.execution import CLEANUP, OutcomeKind
from queued.domain.rules import Rules
from queued.errors import Refused
from queued.logs import LogThrottle, make_logger
from queued.processor.dispatch.cycle import CycleResult
from queued.reports.overview import OTHER
from queued.reports.timings import Histogram
from queued.store import activity, timings
from queued.store.backends.base import TransactionOptions
from queued.store.database import DedicatedConnection

_FAILURES = OutcomeKind.RAISED, OutcomeKind.FAILED_PERMANENTLY, OutcomeKind.DIED
# A stopping processor waits no longer than this for a thread whose connection hangs.
_LONGEST_WAIT = 1.0


class _Sums(dict[str, list[float]]):
    """Adds up lists of figures, by label."""

    def add(self, label: str, figures: Sequence[float]) -> None:
        self[label] = list(map(add, self[label], figures)) if label in self else list(figures)

    def take_off(self, stored: "_Sums") -> None:
        for label, figures in stored.items():
            self[label] = list(map(sub, self[label], figures))
            if not any(self[label]):
                del self[label]


class MetricsBuffer:
    """Adds up figures by category pattern and by service until they are stored.

    Any thread may use it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._storing = threading.Lock()
        self._warnings = LogThrottle(60, monotonic)
        # In the order of activity.FIGURES, and of TIMING_FIGURES.
        self._by_pattern = _Sums()
        self._by_service = _Sums()

    def add_cycle(self, result: CycleResult) -> None:
        rules = result.request.settings.rules
        results: dict[str, list[LaneResult]] = defaultdict(list)
        if rules.categories:
            for each in result.stored.results.values():
                results[_label(rules, each.claim.lane[0])].append(each)
            completed = Counter[str]()
            for name, count in Counter(
                [row.run_category for row, _ in result.applied.completed]
            ).items():
                completed[_label(rules, name)] += count
        else:
            results[OTHER] = list(result.stored.results.values())
            completed = Counter({OTHER: len(result.applied.completed)})
        with self._lock:
            for label, group in results.items():
                self._add_times(rules, label, group)
            for label, count in (+completed).items():
                self._by_pattern.add(label, (count, 0, 0, 0, 0, 0))
        self.add_changes(rules, result.applied.changes)

    def add_changes(self, rules: Rules, changes: Iterable[StatusChange]) -> None:
        with self._lock:
            for change in changes:
                if change.phase != CLEANUP and change.status in ("Complete", "Error"):
                    figures = change.status == "Complete", change.status == "Error", 0, 0, 0
                    counts = list(map(int, (*figures, change.is_final_error)))
                    self._by_pattern.add(_label(rules, change.category), counts)

    def store(self, connection: DedicatedConnection, options: TransactionOptions) -> None:
        """Commit the figures, and then take them off, so that an outage loses none.

        At shutdown two threads may call it. They take turns, or both would store the same figures.
        """
        if self._storing.acquire(timeout=_LONGEST_WAIT):
            try:
                self._store(connection, options)
            finally:
                self._storing.release()

    def _store(self, connection: DedicatedConnection, options: TransactionOptions) -> None:
        with self._lock:
            by_pattern, by_service = _Sums(self._by_pattern), _Sums(self._by_service)
        if not (by_pattern or by_service):
            return
        try:
            with connection.transaction(options) as session:
                activity.add(session, by_pattern)
                if by_service:
                    timings.add(session, by_service)
        except Refused as error:
            if self._warnings.allows("refused"):
                make_logger().warning("metrics dropped", reason=str(error))
        with self._lock:
            self._by_pattern.take_off(by_pattern)
            self._by_service.take_off(by_service)

    def _add_times(self, rules: Rules, label: str, results: Iterable[LaneResult]) -> None:
        """Count how long each start ran, and how long each task waited for its first."""
        times: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
        failures: list[str] = []
        for claim, started, outcomes, _, _ in results:
            claimed_at = claim.claimed_at
            for row, outcome in zip(started, outcomes):  # noqa: B905 (a keyword makes zip slow)
                durations, waits = times[row.model]
                durations.append(outcome.duration)
                if not row.number_of_trials:
                    waits.append(claimed_at - row.due if claimed_at > row.due else 0.0)
                if outcome.kind and outcome.kind in _FAILURES:
                    failures.append(row.model)
        failed = Counter(failures)
        for model, (durations, waits) in times.items():
            run, wait = Histogram.of(durations), Histogram.of(waits)
            self._by_pattern.add(label, (0, 0, run.seconds, wait.seconds, wait.count, 0))
            service = rules.service_name(model) or OTHER
            self._by_service.add(service, timings.figures_of(failed[model], run, wait))


def _label(rules: Rules, category: str) -> str:
    return rules.category(category).pattern or OTHER
