"""Keeps what tasks have produced until a dispatch cycle has stored it."""

from collections.abc import Iterable
from itertools import count
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from queued.domain import chunks
from queued.domain.batch import LaneResult, MetaUpdate, TaskUpdate
from queued.processor.task_logs import LogBuffer

if TYPE_CHECKING:
    from queued.worker.protocol import SpanReport


class Unstored(NamedTuple):
    """Holds results and updates in order of arrival, each under a serial number."""

    results: dict[int, LaneResult]
    updates: dict[int, TaskUpdate]

    def categories_going_on(self) -> dict[str, str]:
        """Return each result's category and model, or nothing unless all are simple successes."""
        found = {}
        for claim, _, outcomes, unstarted, frees_lane in self.results.values():
            row = claim.rows[0]
            if unstarted or not (frees_lane and outcomes[-1].is_plain_success):
                return {}
            if row.parent_id or row.holds or claim.leader:
                return {}
            found[row.run_category] = row.model
        return {} if self.updates else found


class ResultBuffer:
    """Owns every outcome and update that is not in the database yet. One thread uses it.

    `take` copies the contents for a cycle, and only `ack` removes any. So a cycle that fails, or
    that stores a part, loses nothing.
    """

    def __init__(self) -> None:
        # When the first result since the last `take` arrived, on the monotonic clock.
        self.waiting_since = 0.0
        self.logs = LogBuffer()
        self._has_untaken = False
        self._serials = count()
        self._results: dict[int, LaneResult] = {}
        self._updates: dict[int, TaskUpdate] = {}
        # The serial number of the latest update of each task's progress, and of each of its keys.
        self._latest: dict[tuple[int, str | None], int] = {}

    def __bool__(self) -> bool:
        return bool(self._results or self._updates)

    def add_results(self, results: Iterable[LaneResult]) -> None:
        for result in results:
            self.add_result(result)

    def add_result(self, result: LaneResult) -> None:
        if not self._has_untaken:
            self._has_untaken = True
            self.waiting_since = monotonic()
        if self.logs.running:
            self.logs.end(result)
        if result.claim.members:
            self._results.update(zip(self._serials, chunks.divided(result), strict=False))
        else:
            self._results[next(self._serials)] = result

    def add_update(self, update: TaskUpdate) -> None:
        """Add an update, in place of an earlier one of the same value."""
        subject = _subject(update)
        if subject in self._latest:
            del self._updates[self._latest[subject]]
        serial = next(self._serials)
        self._latest[subject] = serial
        self._updates[serial] = update

    def add_span(self, report: "SpanReport") -> None:
        """Take a worker's span. Only the subclass that is used with tracing on gets any."""

    def has_results(self, *, beyond: Unstored | None = None) -> bool:
        """Tell whether it holds any result, or any that is not among those of `beyond`."""
        return not self._results.keys() <= (beyond.results.keys() if beyond else set())

    def take(self) -> Unstored:
        self._has_untaken = False
        return Unstored(dict(self._results), dict(self._updates))

    def ack(self, stored: Unstored) -> None:
        """Forget what a cycle has committed."""
        for serial in stored.results:
            self._results.pop(serial, None)
        for serial in stored.updates:
            if update := self._updates.pop(serial, None):
                del self._latest[_subject(update)]


def _subject(update: TaskUpdate) -> tuple[int, str | None]:
    return update.task_id, update.key if isinstance(update, MetaUpdate) else None
