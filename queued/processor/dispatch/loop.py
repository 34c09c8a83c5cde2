"""Decides when a dispatch cycle is due, and runs it off the main thread."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import inf
from time import monotonic

from queued.domain.batch import ORDINARY
from queued.domain.time_share import TimeShare
from queued.errors import DatabaseError, LeaseLost
from queued.processor.background.threads import BackgroundThreads
from queued.processor.dispatch.cycle import CycleRequest, CycleResult
from queued.processor.dispatch.dispatcher import Dispatcher
from queued.processor.event_loop import EventLoop
from queued.processor.lease.heartbeat import Lease
from queued.processor.reporting.problems import LASTING_SECONDS
from queued.processor.results import ResultBuffer
from queued.reports.types import Problem
from queued.store.database import DedicatedConnection

# With no capacity, a wake-up can only be about a cancel. Progress is in no hurry either.
_UNHURRIED_INTERVAL = 0.1
_FAR_AWAY = 0.002
_GATHERING_SHARE = 0.3
# How long a cycle waits for very quick tasks that have just been started.
_QUICK = 0.001
# While nothing waits for long, cycles take only this share of the time, and so each does more.
_CYCLE_SHARE, _FREE_SECONDS, _LONGEST_PAUSE = 0.2, 0.02, 0.1
# If a task has waited this long for its start, the processor is behind, and does not pause.
_LONG_WAIT = 0.3

_Reply = CycleResult | DatabaseError | LeaseLost


class DispatchLoop:
    """Runs one cycle at a time on the dispatch thread. Other threads may call only `wake`.

    The daemon calls `start_if_due` and `collect` on each pass of its event loop.
    """

    def __init__(
        self,
        loop: EventLoop,
        threads: BackgroundThreads,
        connection: DedicatedConnection,
        results: ResultBuffer,
    ) -> None:
        # How many cycles in a row have failed.
        self.failures = 0
        # True while a transaction that may have claimed tasks is unconfirmed. Shutdown waits for
        # it, so that it can hand those tasks back without using a trial.
        self.is_claiming = False
        self._loop = loop
        self._health = threads.health
        self._problems = threads.problems
        self._failing_since = inf
        self._submit = threads.serial_executor("dispatch")
        self._connection = connection
        self._results = results
        self._dispatcher: Dispatcher | None = None
        self._in_flight = False
        self._reply: tuple[Dispatcher, _Reply] | None = None
        self._last: CycleResult | None = None
        self._round_trip = 0.0
        self._budget = TimeShare(_CYCLE_SHARE, _FREE_SECONDS, _LONGEST_PAUSE)
        self._behind_until = 0.0
        self._quick_tasks_end_at = 0.0
        self._woken = True
        self._last_started = self._not_before = self._next_poll = 0.0

    @property
    def is_in_flight(self) -> bool:
        return self._in_flight

    @property
    def is_database_far(self) -> bool:
        return self._round_trip > _FAR_AWAY

    @property
    def found_nothing(self) -> bool:
        """Tell whether the latest cycle looked everywhere in vain, with nothing new since."""
        last = self._last
        if last is None or self._in_flight or self._woken or self._results:
            return False
        _, searching, short, throttled = last.outlook
        has_work = any(last.batches.values()) or searching or short or throttled
        return ORDINARY in last.request.room and not has_work

    def use_lease(self, lease: Lease | None) -> None:
        """Change over to a new lease, or to none. The old one's results can no longer be stored."""
        self._dispatcher = Dispatcher(self._connection, lease) if lease else None
        self._results.ack(self._results.take())
        self._last = None
        self._woken = True

    def wake(self) -> None:
        """Note, from any thread, that there may be new work. That lasts until the next cycle."""
        if not self._woken:
            self._woken = True
            self._loop.wake()

    def run_last(self, work: Callable[[], None]) -> None:
        """Start no more cycles, and run `work` on the dispatch thread after the present one."""
        self.use_lease(None)
        self._submit(work)

    def start_if_due(self, request: CycleRequest, now: float, *, running: int) -> float:
        """Start a cycle, with the unstored results added, or return when one will be due.

        `running` is the number of tasks whose outcomes are yet to come.
        """
        if self._in_flight or self._dispatcher is None:
            return inf
        # Poll if the poll is due, or if a reload has shortened poll_interval.
        poll_interval = request.settings.processor.poll_interval
        if not now < self._next_poll <= now + poll_interval:
            self._next_poll = now + poll_interval
            # A search that is under way needs no poll, which would keep a long one from ending.
            if not (self._last and self._last.outlook.searching and request.room):
                self._woken = True
        due = max(self._due_at(request, now), self._not_before)
        if not self._is_hurried(request):
            due = max(due, self._budget.resumes_at)
        if due <= now and running and self._results.has_results():
            due = self._gathered_at
        if due > now:
            return min(due, self._next_poll)
        request = replace(request, unstored=self._results.take(), woken=self._woken)
        if request.woken:  # Otherwise another thread may have set it just now.
            self._woken = False
        self._submit(partial(self._run_cycle, self._dispatcher, request))
        self._in_flight = True
        self._last_started = now
        self.is_claiming |= bool(request.room)
        return inf

    def collect(self) -> CycleResult | None:
        """Return the result of a cycle that has just committed. A takeover raises LeaseLost."""
        if self._reply is None:
            return None
        dispatcher, reply = self._reply
        self._reply = None
        self._in_flight = False
        if isinstance(reply, DatabaseError):
            self._not_before = monotonic() + self._health.failed("dispatch", reply)
            self._woken = True
            self.failures += 1
            self.is_claiming &= dispatcher.is_in_doubt
            return None
        self._health.succeeded("dispatch")
        self.failures = 0
        self.is_claiming = False
        if dispatcher is not self._dispatcher:
            return None
        if isinstance(reply, LeaseLost):
            raise reply
        self._results.ack(reply.stored)
        self._last = reply
        self._round_trip = reply.round_trip
        self._budget.charge(reply.seconds, monotonic())
        results = reply.stored.results.values()
        if results and all(
            len(r.outcomes) == 1 and r.outcomes[0].duration < _QUICK / 2 for r in results
        ):
            self._quick_tasks_end_at = monotonic() + _QUICK
        claims = (batch[0] for batches in reply.batches.values() for batch in batches)
        if any(claim.rows[0].due < claim.claimed_at - _LONG_WAIT for claim in claims):
            self._behind_until = monotonic() + _LONGEST_PAUSE
        return reply

    @property
    def _gathered_at(self) -> float:
        """Return until when an outcome waits for others, which would otherwise wait for two cycles.

        That is worth it if the database is far away, or if tasks take far less than a cycle and
        yet cannot share a batch.
        """
        if self.is_database_far:
            return self._results.waiting_since + self._round_trip * _GATHERING_SHARE
        return self._quick_tasks_end_at

    def _is_hurried(self, request: CycleRequest) -> bool:
        """Tell whether a pause before the next cycle would cost throughput, or save nothing."""
        if self._last is None or request.until_empty or request.closing or self.is_database_far:
            return True
        return bool(self._last.outlook.short) or self._last_started < self._behind_until

    def _due_at(self, request: CycleRequest, now: float) -> float:
        last = self._last
        if last is None or self._results.has_results(beyond=last.request.unstored):
            return now
        next_at, searching, short, _ = last.outlook
        if request.room and (self._woken or searching or not short.isdisjoint(request.room)):
            return now
        if ORDINARY in request.room and ORDINARY not in last.request.room:
            return now
        if self._woken or self._results:
            return min(next_at, self._last_started + _UNHURRIED_INTERVAL)
        return next_at

    def _run_cycle(self, dispatcher: Dispatcher, request: CycleRequest) -> None:
        """Run a cycle, on the dispatch thread, and leave its reply for `collect`."""
        reply: _Reply
        try:
            reply = dispatcher.run_cycle(request)
        except (DatabaseError, LeaseLost) as error:
            reply = error
        self._report_problems(dispatcher, reply)
        self._reply = dispatcher, reply
        self._loop.wake()

    def _report_problems(self, dispatcher: Dispatcher, reply: _Reply) -> None:
        problems = [] if isinstance(reply, LeaseLost) else dispatcher.problems()
        if isinstance(reply, DatabaseError):
            self._failing_since = min(self._failing_since, monotonic())
            if self._failing_since + LASTING_SECONDS <= monotonic():
                problems.append(Problem("database", f"cannot start or store any task: {reply}"))
        else:
            self._failing_since = inf
        self._problems.report("dispatch", problems)
