"""Lets cycles work around rows that someone else has locked, such as an operator's open UPDATE."""

from collections.abc import Callable
from math import inf
from time import monotonic

from queued.domain.batch import Lane
from queued.processor.reporting.problems import LASTING_SECONDS
from queued.processor.results import Unstored
from queued.reports.types import Problem
from queued.store.session import Session
from queued.store.statements import locked_by_others
from queued.store.tasks import recording

# How soon what was skipped is tried again.
LOCKED_RETRY = 0.2

# After a conflict, cycles skip locked rows for this long, rather than wait for them.
_SKIP_SECONDS = 5.0


class LockContention:
    """Knows whether cycles should skip locked rows, and which results those keep out.

    Skipping costs a statement per step, so it is only on for a while after a conflict.
    """

    def __init__(self, has_row_locks: bool, clock: Callable[[], float] = monotonic) -> None:
        self._has_row_locks = has_row_locks
        self._clock = clock
        self._skip_until = -inf
        # The locked task that keeps each lane's results from being stored, and since when.
        self._unstorable: dict[Lane, tuple[int, float]] = {}

    @property
    def is_recent(self) -> bool:
        """Tell whether there has just been a conflict."""
        return self._clock() < self._skip_until

    @property
    def skip_locked(self) -> bool:
        return self._has_row_locks and self.is_recent

    def problems(self) -> list[Problem]:
        """Describe the results that a lock has kept from being stored for long."""
        return [
            Problem(
                "task",
                f'cannot go on with "{category}": another transaction keeps task {task_id} locked; '
                "commit it or roll it back",
                category,
                task_id,
            )
            for (category, _), (task_id, since) in self._unstorable.items()
            if since + LASTING_SECONDS <= self._clock()
        ]

    def note_conflict(self) -> None:
        self._skip_until = self._clock() + _SKIP_SECONDS

    def storable(self, session: Session, unstored: Unstored) -> Unstored:
        """Leave out what touches a locked row, with the other results of its lane."""
        before, self._unstorable = self._unstorable, {}
        if not self.skip_locked:
            return unstored
        results, updates = unstored
        needed = {key: recording.rows_to_lock(result) for key, result in results.items()}
        ids = {update.task_id for update in updates.values()}.union(*needed.values())
        locked = locked_by_others(session, ids)
        if not locked:
            return unstored
        self.note_conflict()
        stuck = {
            results[key].claim.lane: min(needed[key] & locked)
            for key in results
            if needed[key] & locked
        }
        self._unstorable = {
            lane: before.get(lane, (task_id, self._clock())) for lane, task_id in stuck.items()
        }
        return Unstored(
            {key: result for key, result in results.items() if result.claim.lane not in stuck},
            {key: update for key, update in updates.items() if update.task_id not in locked},
        )
