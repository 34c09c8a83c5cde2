"""Carrying outcomes to the dispatcher's thread, and deciding when a turn is due."""

from collections.abc import Callable
from functools import partial
from math import inf
from time import monotonic

from queued.model.errors import DatabaseError, LeaseLost
from queued.processor.background.threads import BackgroundThreads
from queued.processor.dispatch.cycle import Dispatcher
from queued.processor.dispatch.messages import CycleRequest, CycleResult
from queued.processor.event_loop import EventLoop
from queued.processor.results import ResultBuffer, Unstored

# With no worker free, a wake-up can only be about a cancel; progress is in no hurry either.
_LEISURELY_INTERVAL = 0.1


class DispatchLoop:
    def __init__(
        self,
        loop: EventLoop,
        threads: BackgroundThreads,
        results: ResultBuffer,
        answered: Callable[[CycleResult], None],
        refused: Callable[[], None],
    ) -> None:
        self.dispatcher: Dispatcher | None = None
        self.poll_interval = 1.0
        self.failures = 0
        self.is_away = False
        # A turn under way, or in doubt, may have counted starts that are to be handed back.
        self.is_claiming = False
        self.last: CycleResult | None = None
        self.run_errand = threads.errands("turns")
        self._loop = loop
        self._outage = threads.outage
        self._results = results
        self._answered = answered
        self._refused = refused
        self._woken = True
        self._last_at = self._not_before = self._next_poll = self._next_at = 0.0

    @property
    def has_unstored(self) -> bool:
        deferring = self.last is not None and self.last.deferring
        return bool(self._results or deferring)

    @property
    def found_nothing(self) -> bool:
        """Whether the latest turn looked everywhere, and nothing has happened since."""
        last = self.last
        if last is None or self.is_away or self._woken or self.has_unstored:
            return False
        return bool(last.demand.slots) and not (last.batches or last.searching or last.throttled)

    def serve(self, dispatcher: Dispatcher | None) -> None:
        """Change over to another lease. What was for the old one can no longer be stored."""
        self.dispatcher, self.last, self._woken = dispatcher, None, True
        self._results.ack(self._results.take())

    def wake(self) -> None:
        self._woken = True

    def send_if_due(self, now: float, slots: int, make: Callable[[], CycleRequest]) -> float:
        """Returns when to call it again."""
        last = self.last
        if self.is_away or self.dispatcher is None:
            return inf
        # Further off than the interval, once a reload has shortened that.
        if not now < self._next_poll <= now + self.poll_interval:
            self._woken, self._next_poll = True, now + self.poll_interval
        due = self._next_at
        has_searched = last and last.demand.slots and not (last.searching or self._woken)
        if self._results.has_results() or (slots and not has_searched):
            due = now
        elif self._woken or self._results:
            due = min(due, self._last_at + _LEISURELY_INTERVAL)
        if (due := max(due, self._not_before)) > now:
            return min(due, self._next_poll)
        results, updates = self._results.take()
        demand = make()
        demand.reports, demand.notes = list(results.values()), list(updates.values())
        demand.slots, demand.woken = slots, self._woken
        self.is_away, self._woken, self._last_at = True, False, now
        self.is_claiming |= bool(slots)
        self.run_errand(partial(self._turn, self.dispatcher, demand))
        return inf

    def _turn(self, dispatcher: Dispatcher, demand: CycleRequest) -> None:
        result: CycleResult | DatabaseError | LeaseLost
        try:
            result = dispatcher.turn(demand)
        except (DatabaseError, LeaseLost) as error:
            result = error
        self._loop.call(partial(self._return, dispatcher, result))

    def _return(
        self, dispatcher: Dispatcher, result: CycleResult | DatabaseError | LeaseLost
    ) -> None:
        self.is_away = False
        if isinstance(result, DatabaseError):
            self._not_before = monotonic() + self._outage.failed("turns", result)
            self._woken, self.failures = True, self.failures + 1
            self.is_claiming &= dispatcher.is_in_doubt
            return
        self._outage.succeeded("turns")
        self.failures, self.is_claiming = 0, False
        if dispatcher is not self.dispatcher:
            return
        if isinstance(result, LeaseLost):
            self._refused()
            return
        stored = {*map(id, result.demand.reports), *map(id, result.demand.notes)}
        results, updates = self._results.take()
        results = {serial: each for serial, each in results.items() if id(each) in stored}
        updates = {serial: each for serial, each in updates.items() if id(each) in stored}
        self._results.ack(Unstored(results, updates))
        self.last, self._next_at = result, result.next_at - result.clock_offset
        self._answered(result)
