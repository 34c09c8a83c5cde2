"""Decides when a running task must be stopped, and which outcome it then gets."""

from collections.abc import Set
from math import inf
from typing import NamedTuple

from queued.domain import execution
from queued.domain.batch import LaneClaim
from queued.domain.execution import CLEANUP, Outcome, TaskRow
from queued.domain.rules import Rules


class Stop(NamedTuple):
    """Gives a time on the monotonic clock, and the outcome of a task that is stopped then."""

    at: float
    outcome: Outcome


class StopConditions(NamedTuple):
    """Holds all that can stop a task, apart from the task's own row."""

    rules: Rules
    cancelled: Set[int] = frozenset()
    # The database's clock minus the monotonic clock.
    clock_offset: float = 0.0

    def time_limit(self, row: TaskRow, started: float) -> float:
        """Return when the timeout or the deadline passes. It is cheaper than `first_stop`."""
        timeout = self.rules.timeout_for(row)
        limit = inf if timeout is None else started + timeout
        return limit if row.deadline is None else min(limit, row.deadline - self.clock_offset)

    def first_stop(self, row: TaskRow, claim: LaneClaim, started: float) -> Stop | None:
        """Return the earliest of timeout, deadline and cancel. Only a timeout stops a cleanup.

        A cancel stops a chunk only if it is of all its tasks.
        """
        stops = []
        timeout = self.rules.timeout_for(row)
        if timeout is not None:
            stops.append(Stop(started + timeout, execution.timed_out(timeout, 0)))
        if row.phase != CLEANUP:
            if row.deadline is not None:
                stops.append(Stop(row.deadline - self.clock_offset, execution.deadline_passed()))
            others = (each.id for member in claim.members for each in member.rows)
            if row.id in self.cancelled and all(each in self.cancelled for each in others):
                stops.append(Stop(started, execution.cancelled()))
        return min(stops, key=lambda stop: stop.at, default=None)
