"""Takes the steps of a refused cycle piece by piece, so that only the task at fault fails.

If not even its failure can be stored, its category *stalls*: cycles pass it, and the work is tried
again now and then.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import inf
from time import monotonic
from typing import Any, NamedTuple

from queued.errors import Refused
from queued.processor.dispatch.cycle import Applied, Cycle, Stalled
from queued.processor.dispatch.steps import Step
from queued.reports.types import Problem
from queued.store.categories import blocks
from queued.store.statements import assign
from queued.store.tasks import claiming, refusals
from queued.store.tasks.claiming import Claimant
from queued.store.tasks.refusals import Attempts, RefusedChange
from queued.store.transaction import Transaction

_RETRY_INTERVAL = 2.0
# One round of retries ends after this long, so that many stalls do not slow the rest down.
_ROUND_SECONDS = 0.2


class _Start(Step[int]):
    """Tries the starts that a refused cycle had chosen or, if it chose none, reading the fronts."""

    what = "its start"
    is_dry_run = True

    def __init__(self, claimant: Claimant | None) -> None:
        self._claimant = claimant

    def find(self, cycle: Cycle) -> list[int]:
        names = {name for name, _ in cycle.lanes.idle}
        depth = cycle.request.settings.processor.batch_size
        if cycle.chosen is None:
            return claiming.first_ready(cycle.transaction.session, names, depth)
        batches = (batch for each in cycle.chosen.batches.values() for batch in each)
        return [row.id for batch in batches for _, rows in batch for row in rows]

    def apply(self, transaction: Transaction, items: Sequence[int]) -> Applied:
        claiming.claim_by_id(transaction, items, self._claimant)
        return Applied()


class _Unpark(Step[int]):
    """Tries to unpark the tasks that a refused cycle had released."""

    is_dry_run = True

    def find(self, cycle: Cycle) -> list[int]:
        return list(blocks.parked_in(cycle.transaction.session, cycle.released))

    def apply(self, transaction: Transaction, items: Sequence[int]) -> Applied:
        assign(transaction.session, items, parked=False)
        return Applied()


class _Stall(NamedTuple):
    """Describes one item that a step cannot apply. It has a change if it is about a task."""

    step: Step[Any]
    item: Any
    problem: Problem
    change: RefusedChange | None


class Refusals:
    """Finds what a cycle was refused for, fails that task, and keeps what has stalled."""

    def __init__(self, attempts: Callable[[], Attempts]) -> None:
        self.stalled = Stalled()
        # What has been committed here, until a cycle reports it.
        self.applied = Applied()
        # On the monotonic clock.
        self.retry_at = inf
        self._attempts = attempts
        # The next to be tried again comes first.
        self._stalls: list[_Stall] = []

    def problems(self) -> list[Problem]:
        return [stall.problem for stall in self._stalls]

    def isolate(self, cycle: Cycle, steps: Sequence[Step[Any]], claimant: Claimant) -> bool:
        """Take a refused cycle's steps again. Return whether any had something to blame."""
        start = _Start(None if cycle.chosen is None else claimant)
        blamed = 0
        for step in (*steps, start, _Unpark()):
            items = step.split(self._find(step, cycle))
            for item, error in refusals.isolate(items, partial(self._apply, step, [])):
                self._fail(step, item, error)
                blamed += 1
        return blamed > 0

    def retry_if_due(self) -> bool:
        """Try the stalled work again, in turn. Return whether any of it has gone through."""
        began, count = monotonic(), len(self._stalls)
        if began < self.retry_at:
            return False
        try:
            for stall in list(self._stalls):
                has_ended = self._retry(stall)
                self._stalls = self._stalls[1:] + ([] if has_ended else [stall])
                if monotonic() > began + _ROUND_SECONDS:
                    break
        finally:
            self._index()
            # While stalls end, the rest probably will too.
            pause = 0 if len(self._stalls) < count else _RETRY_INTERVAL
            self.retry_at = monotonic() + pause if self._stalls else inf
        return len(self._stalls) < count

    def _find(self, step: Step[Any], cycle: Cycle) -> Sequence[Any]:
        def find(transaction: Transaction) -> Sequence[Any]:
            return step.find(replace(cycle, transaction=transaction, stalled=self.stalled))

        with suppress(Refused):
            return self._attempts().dry_run(find)
        return []

    def _apply(self, step: Step[Any], accepted: list[Any], items: Sequence[Any]) -> None:
        """Commit a step's change or, if it is a dry run, try it together with those `accepted`."""
        if not step.is_dry_run:
            self.applied.add(self._attempts().commit(partial(step.apply, items=items)))
            return
        # A unique index can refuse two changes together, and neither alone.
        self._attempts().dry_run(partial(step.apply, items=[*accepted, *items]))
        accepted += items

    def _fail(self, step: Step[Any], item: Any, error: Refused) -> None:
        """Fail the task that an item is about, or else stall it."""
        blamed = step.blame(item, error)
        if isinstance(blamed, Problem):
            self._stalls.append(_Stall(step, item, blamed, None))
        elif blamed and blamed.task_id not in self.stalled.tasks and not self._has_failed(blamed):
            problem = refusals.describe_stall(self._attempts(), blamed)
            self._stalls.append(_Stall(step, item, problem, blamed))
        else:
            return
        self._index()
        self.retry_at = min(self.retry_at, monotonic() + _RETRY_INTERVAL)

    def _has_failed(self, change: RefusedChange) -> bool:
        changes = refusals.fail(self._attempts(), change)
        self.applied.changes += changes or []
        return changes is not None

    def _retry(self, stall: _Stall) -> bool:
        change = stall.change
        # This is asked first. Otherwise a repair just after the try would fail the task needlessly.
        can_fail = change is not None and refusals.can_fail(self._attempts(), change)
        try:
            self._apply(stall.step, [], [stall.item])
        except Refused as error:
            return (
                change is not None and can_fail and self._has_failed(change._replace(error=error))
            )
        return True

    def _index(self) -> None:
        changes = [(stall.change, stall.problem) for stall in self._stalls if stall.change]
        self.stalled = Stalled(
            tasks={change.task_id for change, _ in changes},
            schedules={stall.item for stall in self._stalls if not stall.change},
            categories={
                problem.run_category or "" for change, problem in changes if not change.lane
            },
            lanes={change.lane for change, _ in changes if change.lane},
        )
