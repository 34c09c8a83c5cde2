"""Going round rows that someone else has locked, such as an operator in an open transaction."""

from math import inf
from time import monotonic

from queued.model.batch import LaneResult, TaskUpdate
from queued.processor.dispatch.owned_lanes import OwnedLanes
from queued.store.session import Session
from queued.store.tasks import recording

LOCKED_RETRY = 0.2

# After a conflict, turns skip locked rows for this long, rather than wait for them.
_CAREFUL_SECONDS = 5.0
# Many locked categories are tried less often, yet before turns cease to be careful.
_LOCKED_PER_SECOND = 1000
_LONGEST_RETRY = 3.0


class LockContention:
    def __init__(self) -> None:
        # The categories whose first task is locked. The search passes them until `retry_at`.
        self.locked: set[str] = set()
        self._until = self._locked_since = 0.0

    @property
    def is_on(self) -> bool:
        return monotonic() < self._until

    @property
    def retry_at(self) -> float:
        if not self.locked:
            return inf
        pause = max(len(self.locked) / _LOCKED_PER_SECOND, LOCKED_RETRY)
        return self._locked_since + min(pause, _LONGEST_RETRY)

    def extend(self) -> None:
        self._until = monotonic() + _CAREFUL_SECONDS

    def met(self, categories: set[str], now: float) -> None:
        self.extend()
        if not self.locked:
            self._locked_since = now
        self.locked |= categories

    def defer(
        self,
        session: Session,
        holdings: OwnedLanes,
        reports: list[LaneResult],
        notes: list[TaskUpdate],
    ) -> tuple[list[LaneResult], list[TaskUpdate]]:
        """Keep back what touches a locked row, with the rest of its lane. Returns what can go."""
        if not (ids := recording.locked_by_others(session, reports, notes)):
            return reports, notes
        self.extend()
        stuck = {report.claim.lane for report in reports if ids & recording.touched(report)}
        holdings.deferred_reports = [report for report in reports if report.claim.lane in stuck]
        holdings.deferred_notes = [note for note in notes if note.task_id in ids]
        return (
            [report for report in reports if report.claim.lane not in stuck],
            [note for note in notes if note.task_id not in ids],
        )
