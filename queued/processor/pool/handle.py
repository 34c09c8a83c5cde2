"""What one worker is doing, and when it must be stopped."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from math import inf
from time import monotonic
from typing import Any

from queued.model import execution
from queued.model.batch import Batch, LaneResult, MetaUpdate, ProgressUpdate
from queued.model.execution import CLEANUP, Outcome, TaskRow
from queued.model.rules import Rules
from queued.processor.event_loop import EventLoop
from queued.processor.pool.process import WorkerProcess
from queued.processor.pool.running_batch import RunningBatch
from queued.worker import protocol

# For the worker_stop hook, and for threads that a service has left running.
_DISMISSAL_SECONDS = 5.0


class WorkerState(Enum):
    LOADING = auto()
    IDLE = auto()
    BUSY = auto()
    ENDING = auto()


@dataclass
class Desk:
    """What the workers share with their processor."""

    ask: Callable[["WorkerHandle", tuple[Any, ...]], None]
    reports: list[LaneResult] = field(default_factory=list)
    meta: list[MetaUpdate] = field(default_factory=list)
    progress: dict[int, ProgressUpdate] = field(default_factory=dict)
    rules: Rules = field(default_factory=Rules)
    to_stop: set[int] = field(default_factory=set)
    clock_offset: float = 0.0
    max_memory: int | None = None


class WorkerHandle:
    def __init__(
        self, loop: EventLoop, desk: Desk, settings: dict[str, Any], lifeline: int
    ) -> None:
        self.settings = settings
        self.state = WorkerState.LOADING
        # The options that its services declare, once it has loaded them; or why it cannot.
        self.declared: dict[str, Any] | None = None
        self.problem: str | None = None
        self.assignment: RunningBatch | None = None
        self._desk = desk
        self._verdict: Outcome | None = None
        self._kill_at = inf
        self.process = WorkerProcess(loop, self.attend, lifeline)
        # Pickled, because a service's args may hold dates.
        self.process.send(pickle.dumps(settings))

    def run(self, batch: Batch, transaction: tuple[Any, ...] | None) -> None:
        parts = [(list(map(tuple, part.rows)), part.inherited) for part in batch]
        self.state, self.assignment = WorkerState.BUSY, RunningBatch(batch, monotonic())
        self.process.send((parts, transaction))

    def attend(self) -> None:
        for message in self.process.read():
            if message[0] == protocol.ENDED and self.assignment:
                self.assignment.end_task(message[1], message[2], tuple.__new__(Outcome, message[3]))
            else:
                self._handle(*message)
        if self.process.hung_up and self.state != WorkerState.ENDING:
            self.kill(None)
        self.process.listen(closely=self.state != WorkerState.IDLE)

    def check(self, now: float) -> float:
        """Enforce the limits that have passed, and return when the next one does."""
        if self.state == WorkerState.ENDING and self._kill_at <= now:
            self.kill(None)
        if self.state != WorkerState.BUSY or (assignment := self.assignment) is None:
            return self._kill_at
        # Until the batch expires, the worker is left in peace.
        if now <= assignment.expires:
            return assignment.expires
        self.attend()
        if self.state != WorkerState.BUSY:
            return now
        if now <= assignment.expires:  # It began later than it was sent.
            return assignment.expires
        if assignment.begun and not assignment.trimmed:
            self._desk.reports += assignment.trim()
        instant, verdict = self._limit(assignment)
        if instant > now:
            return instant
        self.kill(verdict)
        return inf

    def dismiss(self) -> None:
        self.state, self._kill_at = WorkerState.ENDING, monotonic() + _DISMISSAL_SECONDS
        self.process.dismiss()

    def kill(self, verdict: Outcome | None) -> None:
        """`verdict` is the outcome of its task, unless that reports its own first."""
        self.state, self._kill_at, self._verdict = WorkerState.ENDING, inf, self._verdict or verdict
        self.process.kill()

    def bury(self, how: str) -> None:
        """Only now is its task reported: the next in the lane must not overlap with it."""
        self.state = WorkerState.ENDING
        self.attend()
        if self.declared is None and self._verdict is None and self.problem is None:
            self.problem = f"a worker {how} while it loaded the services; see its output above"
        self.process.close()
        if assignment := self.assignment:
            outcome = self._verdict or execution.worker_died(how, 0)
            outcome = outcome._replace(duration=monotonic() - assignment.since)
            self._desk.reports += assignment.finish(outcome)
            self.assignment = None

    def _handle(self, kind: int, *content: Any) -> None:
        desk = self._desk
        if kind == protocol.BEGAN and self.assignment:
            self.assignment.begin(*content)
        elif kind == protocol.IDLE and self.assignment:
            desk.reports += self.assignment.finish()
            self.assignment = None
            self._rest()
        elif kind == protocol.META and self.assignment:
            desk.meta.append(MetaUpdate(*content))
        elif kind == protocol.PROGRESS and self.assignment:
            desk.progress[content[0]] = ProgressUpdate(*content)
        elif kind == protocol.QUESTION:
            desk.ask(self, content)
        elif kind == protocol.READY:
            self.declared = content[0]
            if self.state == WorkerState.LOADING:
                self.state = WorkerState.IDLE
        elif kind == protocol.BROKEN:
            self.problem = content[0]

    def _rest(self) -> None:
        if self.state == WorkerState.BUSY:
            self.state = WorkerState.IDLE
            if self._desk.max_memory and self.process.memory() > self._desk.max_memory:
                self.dismiss()

    def _limit(self, assignment: RunningBatch) -> tuple[float, Outcome | None]:
        """When the current task must be stopped, and what is then said of it."""
        if (head := assignment.current) is None:
            return inf, None
        limits: list[tuple[float, Outcome | None]] = [(inf, None)]
        if (timeout := self._timeout(head)) is not None:
            limits.append((assignment.since + timeout, execution.timed_out(timeout, 0)))
        if head.phase != CLEANUP:
            if head.deadline is not None:
                limits.append(
                    (head.deadline - self._desk.clock_offset, execution.deadline_passed())
                )
            if head.id in self._desk.to_stop:
                limits.append((assignment.since, execution.cancelled()))
        return min(limits, key=lambda limit: limit[0])

    def _timeout(self, head: TaskRow) -> float | None:
        rules = self._desk.rules
        return head.timeout or rules.policy(head.model, rules.category(head.run_category)).timeout
