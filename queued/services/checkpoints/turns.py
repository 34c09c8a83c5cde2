"""Tells an async service of its records' ends one at a time, and suspends it when it is idle.

Records that are under way together must end in the same order in every run. So each waits here for
its turn, and the service gets to act on one end before it is told of the next.
"""

import asyncio
import heapq
from collections.abc import Awaitable, Callable
from contextvars import Context
from itertools import count
from math import inf
from time import monotonic
from typing import Any

from queued.services.checkpoints import siblings
from queued.services.checkpoints.entries import Entry
from queued.services.checkpoints.siblings import Activity
from queued.services.checkpoints.tracker import Operation, Tracker

# A coroutine that is told of an end acts on it within this many turns of the loop.
_TURNS_TO_GO_ON = 10
# How long a run is kept going, since its last record, for code that is outside any checkpoint.
_PATIENCE = {Activity.NONE: 0.0, Activity.BACKGROUND: 2.0, Activity.AWAITED: 60.0}
# How long an end waits for earlier events that do not come, although the service is busy.
_ORDER_PATIENCE = 5.0
# A timer that has cancelled a record before gets this much longer to do so again.
_CANCEL_SLACK = 0.25
_LONGEST_PAUSE = 0.05
# While the run goes on, its open waits are looked at this often, or less if they are many.
_LOOK_INTERVAL, _SECONDS_PER_LOOK = 0.5, 0.01


class Turns:
    """Holds the entries that wait, and runs an asyncio task that decides about them."""

    def __init__(self, tracker: Tracker, run: Callable[[Operation[Any]], Awaitable[Any]]) -> None:
        # How many operations there are, and how many requests and functions they have under way.
        self.operations = self.asking = self.calling = 0
        # The service has returned or raised, so there is nothing to suspend.
        self.is_closing = False
        self.has_cancelled_main = False
        self._tracker = tracker
        self._run = run
        self._waiting: dict[Entry, asyncio.Future[None]] = {}
        self._over: list[tuple[float, float, int, Entry]] = []
        self._serials = count()
        self._decider: asyncio.Task[None] | None = None
        self._last_caller = tracker.context.main
        self._active_at = self._looked_at = monotonic()
        self._change = asyncio.Event()

    def note_activity(self) -> None:
        self._active_at = monotonic()
        self.note_change()

    def note_change(self) -> None:
        self._change.set()

    async def wait(self, entry: Entry) -> None:
        """Return when an entry's end may be told, or when it is clear that it is not cancelled."""
        is_alone = self.operations == 1 and entry.caller is self._last_caller
        if entry.is_over and (entry.is_nested or (is_alone and self._is_next(entry))):
            return
        future = self._waiting[entry] = asyncio.get_running_loop().create_future()
        self._note_if_over(entry)
        self.note_activity()
        if self._decider is None or self._decider.done():
            # With a context of its own, it is none of the run's asyncio tasks.
            self._decider = asyncio.create_task(self._decide(), context=Context())
        try:
            await future
        finally:
            self._waiting.pop(entry, None)
            self._change.set()

    async def until_idle(self) -> None:
        """Let the run's other coroutines get as far as they can."""
        await self._let_others_run()
        while any(each.is_over for each in self._waiting) or not self._is_idle():
            await asyncio.sleep(_LONGEST_PAUSE / 10)

    def cancel_all(self) -> None:
        for future in self._waiting.values():
            future.cancel()
        # Left to end by itself, it would still be pending if the loop never ran again.
        if self._decider and not self.asking:
            self._decider.cancel()

    async def _decide(self) -> None:
        try:
            while self._waiting:
                await self._let_others_run()
                self._change.clear()
                if not await self._take_step():
                    quiet = monotonic() - self._active_at
                    pause = min(max(quiet, 0.001), _LONGEST_PAUSE)
                    timer = asyncio.get_running_loop().call_later(pause, self._change.set)
                    await self._change.wait()
                    timer.cancel()
        except asyncio.CancelledError:
            self.cancel_all()
            raise
        except BaseException as error:  # A request has ended the run.
            self._raise_in_all(error)

    async def _take_step(self) -> bool:
        """End one entry's wait, or the run. Return False if that must wait."""
        while self._over and self._over[0][-1] not in self._waiting:
            heapq.heappop(self._over)
        if self._over:
            return self._tell_next()
        if not self._waiting:
            return True
        held = [each for each in self._waiting if each.was_cancelled]
        opened = [each for each in self._waiting if not each.was_cancelled]
        if self.is_closing:
            return False
        if not self._is_idle():
            interval = max(_LOOK_INTERVAL, len(opened) * _SECONDS_PER_LOOK)
            return self._looked_at + interval < monotonic() and await self._look_again(opened)
        if held:
            first = min(held, key=_held_until)
            return _held_until(first) < monotonic() and self._release(first)
        if self._tracker.history.notes():
            await self._run(self._tracker.store_notes())
        else:
            self._suspend(opened)
        return True

    def _tell_next(self) -> bool:
        entry = self._over[0][-1]
        # A request that is under way may bring an end that has come earlier.
        if self.asking and entry.ended is None:
            return False
        if not self._is_next(entry):
            is_overdue = self._active_at + _ORDER_PATIENCE < monotonic()
            if not (is_overdue or self._is_idle()):
                return False
            if any(e.was_cancelled and _held_until(e) > monotonic() for e in self._waiting):
                return False
            with self._tracker.changed:
                self._tracker.history.skip_to(entry.ended)
        self._last_caller = entry.caller
        return self._release(entry)

    def _release(self, entry: Entry) -> bool:
        if not (future := self._waiting.pop(entry)).done():
            future.set_result(None)
        self.note_activity()
        return True

    async def _look_again(self, opened: list[Entry]) -> bool:
        for entry in opened:
            if entry in self._waiting:
                await self._run(self._tracker.look(entry))
                self._note_if_over(entry)
        self._looked_at = monotonic()
        return True

    def _suspend(self, opened: list[Entry]) -> None:
        """Raise the suspension in the service's own coroutine, where no sibling can stop it."""
        main = self._tracker.context.main
        callers = [main] if main else [each.caller for each in opened]
        ending = self._tracker.guard.suspend(opened, callers)
        self.is_closing = True
        if main is None:
            self._raise_in_all(ending)
        elif own := next((each for each in opened if each.caller is main), None):
            self._waiting.pop(own).set_exception(ending)
        else:
            self.has_cancelled_main = main.cancel()

    def _raise_in_all(self, error: BaseException) -> None:
        while self._waiting:
            if not (future := self._waiting.popitem()[1]).done():
                future.set_exception(error)

    def _note_if_over(self, entry: Entry) -> None:
        if entry.record and entry.is_over:
            place = entry.ended or inf, entry.record.over_at or inf, next(self._serials)
            heapq.heappush(self._over, (*place, entry))

    def _is_next(self, entry: Entry) -> bool:
        return self._tracker.history.is_next(entry.ended)

    def _is_idle(self) -> bool:
        if self.asking or self.calling:
            return False
        activity = siblings.activity_of(self._tracker.context, set(self._waiting.values()))
        return self._active_at + _PATIENCE[activity] <= monotonic()

    async def _let_others_run(self) -> None:
        for _ in range(_TURNS_TO_GO_ON):
            await asyncio.sleep(0)


def _held_until(entry: Entry) -> float:
    assert entry.record
    return entry.began + float(entry.record.typed or 0) + _CANCEL_SLACK
