"""Follows one worker from the processor's side, from its start to its exit.

`serial` and `shared` add what each kind of worker does with its tasks.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto
from math import inf
from time import monotonic, time
from typing import Any, NamedTuple

from queued.domain.batch import LaneClaim, TaskUpdate
from queued.domain.execution import Outcome, TaskRow
from queued.domain.requests import PRINTED_HEADING, Request, keep_end, printed_text
from queued.domain.task_log import Logged
from queued.processor.event_loop import EventLoop
from queued.processor.pools.process import WorkerProcess
from queued.processor.pools.timeouts import StopConditions
from queued.processor.results import ResultBuffer
from queued.worker import protocol, stacks
from queued.worker.protocol import TaskEnded

# The time allowed for the worker_stop hook, and for threads that a service has left running.
_GRACEFUL_STOP_SECONDS = 5.0


class WorkerState(Enum):
    """Lists the states of a worker. It never leaves ENDING."""

    LOADING = auto()
    IDLE = auto()
    BUSY = auto()
    ENDING = auto()


class UnexpectedMessage(Exception):
    """Says that a worker sent the outcome of a task that it was not running."""


class PoolServices(NamedTuple):
    """Holds what the pool gives to each of its workers."""

    loop: EventLoop
    # See GuardProcess.
    lifeline: int
    results: ResultBuffer
    on_request: Callable[["WorkerHandle", Request], None]
    on_hooks: Callable[["WorkerHandle", protocol.HooksKnown], None]
    # Tells whether a worker uses more than `max_worker_memory`.
    is_too_large: Callable[[WorkerProcess], bool]
    log: Any


class WorkerHandle(ABC):
    """Starts a worker, acts on its messages, and ends it."""

    def __init__(
        self, pool: PoolServices, settings: protocol.WorkerSettings, slots: int = 0
    ) -> None:
        self.settings = settings
        self.state = WorkerState.LOADING
        # The options that its services declare, once it has loaded them; or why it cannot.
        self.declared: dict[str, Any] | None = None
        self.problem: str | None = None
        # Where it is, if loading them is taking long.
        self.stuck_at: str | None = None
        self._pool = pool
        self._kill_outcome: Outcome | None = None
        self._kill_at = inf
        # By task id, the end of what a running command has printed.
        self._printed: dict[int, bytearray] = {}
        self.process = WorkerProcess(pool.loop, self.read_messages, pool.lifeline)
        self.process.send(replace(settings, slots=slots))

    @property
    def is_ending(self) -> bool:
        return self.state == WorkerState.ENDING

    @property
    @abstractmethod
    def running(self) -> int:
        """Return the number of tasks that it is running."""

    @abstractmethod
    def disown(self) -> None:
        """Forget its tasks, so that nothing is reported about them."""

    @abstractmethod
    def start_of(self, task_id: int) -> tuple[TaskRow, LaneClaim] | None:
        """Return a task's row and its claim, or None if it is not running here."""

    def cycle_of(self, task_id: int) -> int | None:
        start = self.start_of(task_id)
        return start[1].cycle if start else None

    def is_stopping(self, task_id: int) -> bool:
        """Tell whether a task has been told to stop, and may be running on regardless."""
        return False

    def reply(self, request: Request, value: Any) -> None:
        self.process.send(protocol.Reply(request.request_id, value))

    def check(self, now: float, conditions: StopConditions) -> float:
        """Stop the worker or its tasks if they are overdue. Return when to call again."""
        if self._kill_at <= now:
            self.kill(None)
        next_at = self._check_tasks(now, conditions) if self.state == WorkerState.BUSY else inf
        return min(next_at, self._kill_at)

    def stop_gracefully(self) -> None:
        """Tell an idle worker to exit. `check` kills it if it takes too long."""
        self.state = WorkerState.ENDING
        self._kill_at = monotonic() + _GRACEFUL_STOP_SECONDS
        self.process.end_input()

    def kill(self, outcome: Outcome | None) -> None:
        """Kill the worker. A task gets `outcome`, unless it has reported its own by then."""
        self.state = WorkerState.ENDING
        self._kill_at = inf
        self._kill_outcome = self._kill_outcome or outcome
        self.process.kill()

    def on_exit(self, how: str) -> None:
        """Report the dead worker's tasks. Any sooner, a lane's next task could overlap one."""
        self.state = WorkerState.ENDING
        self.read_messages()
        if self.declared is None and self._kill_outcome is None and self.problem is None:
            self.problem = f"a worker {how} while it loaded the services; see its output above"
        self.process.close()
        self._report_unfinished(self._kill_outcome or self._outcome_of_crash(how))

    def read_messages(self) -> None:
        try:
            for message in self.process.read():
                if type(message) is TaskEnded and self.running:
                    self._end_task(message)
                else:
                    self._handle(message)
        except UnexpectedMessage:
            self.process.stop_reading()
            self._kill_for_invalid_message()
        if self.process.hung_up and not self.is_ending:
            self.kill(None)

    @abstractmethod
    def _check_tasks(self, now: float, conditions: StopConditions) -> float:
        """Stop the tasks that are overdue, and return when to call again."""

    @abstractmethod
    def _end_task(self, message: TaskEnded) -> None:
        """Take a task's outcome, or raise UnexpectedMessage."""

    @abstractmethod
    def _outcome_of_crash(self, how: str) -> Outcome:
        """Return the outcome of a task whose worker ended in this way."""

    @abstractmethod
    def _report_unfinished(self, outcome: Outcome) -> None:
        """Give this outcome to the tasks that had begun, and hand the others back."""

    def _handle(self, message: protocol.Message | protocol.BadFrame) -> None:
        """Act on a message. Those about tasks are dropped once the pool has disowned them."""
        if isinstance(message, TaskUpdate) and self.running:
            self._pool.results.add_update(message)
        elif isinstance(message, Logged):
            self._keep(message)
        elif isinstance(message, protocol.SpanReport):
            self._pool.results.add_span(message)
        elif isinstance(message, Request):
            self._pool.on_request(self, message)
        elif isinstance(message, protocol.Loaded):
            self.declared = message.declared
            if self.state == WorkerState.LOADING:
                self.state = WorkerState.IDLE
        elif isinstance(message, protocol.HooksKnown):
            self._pool.on_hooks(self, message)
        elif isinstance(message, protocol.LoadStuck):
            self.stuck_at = message.problem
        elif isinstance(message, protocol.LoadFailed):
            self.problem = message.problem
        elif isinstance(message, protocol.BadFrame | protocol.ToWorker):
            self._kill_for_invalid_message()

    def _keep(self, logged: Logged) -> None:
        if start := self.start_of(logged.task_id):
            self._pool.results.logs.add(logged, *start)
            if logged.is_command:
                keep_end(self._printed.setdefault(logged.task_id, bytearray()), logged.data)

    def _with_stack(self, task_id: int, outcome: Outcome, report: str) -> Outcome:
        """Log where a task was stopped, and say so in the error of a timeout."""
        if not (stack := stacks.readable(report)):
            return outcome
        self._keep(Logged(task_id, time(), "warning", stack.encode(errors="backslashreplace")))
        is_timeout = outcome.error_type == "Timeout"
        return outcome._replace(error=f"{outcome.error}\n\n{stack}") if is_timeout else outcome

    def _with_printed(self, row: TaskRow, outcome: Outcome, *, log: bool = True) -> Outcome:
        """Add what a task's command had printed to the outcome of a task that was stopped."""
        if not (text := printed_text(self._printed.pop(row.id, bytearray())).strip()):
            return outcome
        if log:
            about = {"id": row.id, "model": row.model, "category": row.run_category}
            self._pool.log.warning("command was stopped", **about, trial=row.trial, output=text)
        return outcome._replace(error=f"{outcome.error}\n\n{PRINTED_HEADING}\n{text}")

    def _kill_for_invalid_message(self) -> None:
        how = "sent an invalid message, perhaps because a service wrote to the worker's pipe"
        if self.declared is None:
            self.problem = f"a worker {how}"
        self.kill(self._outcome_of_crash(how))
