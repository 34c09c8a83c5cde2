"""Follows one worker from the processor's side.

`WorkerHandle` acts on the worker's messages, `RunningBatch` turns its outcomes into results, and
`WorkerProcess` holds the process and moves the bytes.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from enum import Enum, auto
from math import inf
from time import monotonic
from typing import Any

from queued.model import execution
from queued.model.batch import BATCH_EXPIRY, Batch, LaneClaim, LaneResult, TaskUpdate, unstarted
from queued.model.execution import Outcome, TaskRow, new_tuple
from queued.model.requests import Request
from queued.processor.event_loop import EventLoop
from queued.processor.pool.process import ProcessTree
from queued.processor.pool.timeouts import StopConditions
from queued.processor.results import ResultBuffer
from queued.processor.systemd import without_systemd
from queued.services.command_folder import delete_abandoned_folders
from queued.worker import protocol
from queued.worker.protocol import TaskEnded

# The time allowed for the worker_stop hook, and for threads that a service has left running.
_GRACEFUL_STOP_SECONDS = 5.0
# The time allowed for getting ready for a batch, as by connecting. It uses no task's timeout.
_PREPARATION_SECONDS = 60.0


class WorkerState(Enum):
    """Lists the states of a worker. It never leaves ENDING."""

    LOADING = auto()
    IDLE = auto()
    BUSY = auto()
    ENDING = auto()


class UnexpectedMessage(Exception):
    """Says that a worker sent the outcome of a task that it was not running."""


class WorkerHandle:
    """Starts a worker, sends it batches, and puts what it reports into the result buffer."""

    def __init__(
        self,
        loop: EventLoop,
        settings: protocol.WorkerSettings,
        lifeline: int,
        results: ResultBuffer,
        on_request: Callable[["WorkerHandle", Request], None],
        on_idle: Callable[["WorkerHandle"], None],
    ) -> None:
        self.settings = settings
        self.state = WorkerState.LOADING
        # The options that its services declare, once it has loaded them; or why it cannot.
        self.declared: dict[str, Any] | None = None
        self.problem: str | None = None
        self.batch: RunningBatch | None = None
        self._results = results
        self._on_request = on_request
        self._on_idle = on_idle
        self._kill_outcome: Outcome | None = None
        self._kill_at = inf
        self.process = WorkerProcess(loop, self._read_messages, lifeline)
        self.process.send(settings)

    @property
    def is_ending(self) -> bool:
        return self.state == WorkerState.ENDING

    def run(self, batch: Batch, transaction: protocol.TransactionTicket | None) -> None:
        self.state = WorkerState.BUSY
        self.batch = RunningBatch(batch, monotonic())
        claims = [(claim.rows, claim.inherited) for claim in batch]
        self.process.send(protocol.RunBatch(claims, transaction))

    def reply(self, request: Request, value: Any) -> None:
        self.process.send(protocol.Reply(request.request_id, value))

    def check(self, now: float, conditions: StopConditions) -> float:
        """Kill the worker if it or its task is overdue. Return when to call again."""
        if self.is_ending and self._kill_at <= now:
            self.kill(None)
        batch = self.batch
        if self.state != WorkerState.BUSY or batch is None:
            return self._kill_at
        # Until the batch expires, the worker may move on to another task at any moment.
        if now <= batch.expires:
            return batch.expires
        self._read_messages()
        if self.state != WorkerState.BUSY:
            return now
        if now <= batch.expires:  # It began later than it was sent.
            return batch.expires
        self._results.add_results(batch.trim())
        started = batch.since if batch.has_begun else batch.since + _PREPARATION_SECONDS
        stop = batch.current and conditions.first_stop(batch.current, started)
        if not stop:
            return inf
        if stop.at > now:
            return stop.at
        self.kill(stop.outcome)
        return inf

    def stop_gracefully(self) -> None:
        """Tell an idle worker to exit. `check` kills it if it takes too long."""
        self.state = WorkerState.ENDING
        self._kill_at = monotonic() + _GRACEFUL_STOP_SECONDS
        self.process.end_input()

    def kill(self, outcome: Outcome | None) -> None:
        """Kill the worker. Its task gets `outcome`, unless it has reported its own by then."""
        self.state = WorkerState.ENDING
        self._kill_at = inf
        self._kill_outcome = self._kill_outcome or outcome
        self.process.kill()

    def on_exit(self, how: str) -> None:
        """Report the dead worker's batch. Any sooner, the lane's next task could overlap it."""
        self.state = WorkerState.ENDING
        self._read_messages()
        if self.declared is None and self._kill_outcome is None and self.problem is None:
            self.problem = f"a worker {how} while it loaded the services; see its output above"
        self.process.close()
        if self.batch:
            outcome = self._kill_outcome or execution.worker_died(how, 0)
            outcome = outcome._replace(duration=monotonic() - self.batch.since)
            self._results.add_results(self.batch.finish(outcome))
            self.batch = None

    def _read_messages(self) -> None:
        try:
            for message in self.process.read():
                if type(message) is TaskEnded and self.batch:
                    self.batch.end_task(message)
                else:
                    self._handle(message)
        except UnexpectedMessage:
            self.process.stop_reading()
            self._kill_for_invalid_message()
        if self.process.hung_up and not self.is_ending:
            self.kill(None)
        self.process.watch_pipe(self.state != WorkerState.IDLE)

    def _handle(self, message: protocol.Message | protocol.BadFrame) -> None:
        """Act on a message. Those about a batch are dropped once the pool has disowned it."""
        if isinstance(message, protocol.BatchBegan) and self.batch:
            self.batch.begin(message.instant)
        elif isinstance(message, protocol.BatchEnded) and self.batch:
            self._results.add_results(self.batch.finish())
            self.batch = None
            if self.state == WorkerState.BUSY:
                self.state = WorkerState.IDLE
                self._on_idle(self)
        elif isinstance(message, TaskUpdate) and self.batch:
            self._results.add_update(message)
        elif isinstance(message, Request):
            self._on_request(self, message)
        elif isinstance(message, protocol.Loaded):
            self.declared = message.declared
            if self.state == WorkerState.LOADING:
                self.state = WorkerState.IDLE
        elif isinstance(message, protocol.LoadFailed):
            self.problem = message.problem
        elif isinstance(message, protocol.BadFrame | protocol.ToWorker):
            self._kill_for_invalid_message()

    def _kill_for_invalid_message(self) -> None:
        how = "sent an invalid message, perhaps because a service wrote to the worker's pipe"
        if self.declared is None:
            self.problem = f"a worker {how}"
        self.kill(execution.worker_died(how, 0))


class RunningBatch:
    """Tracks which task of a batch is running, and collects the outcomes into results per lane.

    A worker starts no task after the batch has expired. So from then on the current task is known
    for certain, and the rest can be handed back without asking the worker.
    """

    def __init__(self, batch: Batch, now: float) -> None:
        # The time at which the batch was sent, and later that at which the current task began.
        self.since = now
        self.expires = now + BATCH_EXPIRY
        self.has_begun = False
        self._is_trimmed = len(batch) == 1 and len(batch[0].rows) == 1
        self._claims: deque[LaneClaim] = deque(batch)
        # The outcomes so far of the first of those claims, and the results of earlier claims.
        self._outcomes: list[Outcome] = []
        self._results: list[LaneResult] = []

    @property
    def current(self) -> TaskRow | None:
        """Return the task that is running, or is about to."""
        if not self._claims or self.since > self.expires:
            return None
        return self._claims[0].rows[len(self._outcomes)]

    def begin(self, instant: float) -> None:
        self.has_begun = True
        self.since = instant
        self.expires = instant + BATCH_EXPIRY

    def end_task(self, message: TaskEnded) -> None:
        task_id, instant, ends_claim, outcome = message
        outcomes = self._outcomes
        rows = self._claims[0].rows if self._claims else None
        if not rows or rows[len(outcomes)].id != task_id:
            raise UnexpectedMessage
        self.since = instant
        outcomes.append(outcome)
        if ends_claim or len(outcomes) == len(rows):
            self._results.append(self._close_claim())

    def trim(self) -> list[LaneResult]:
        """Give up all but the current task, once. Call it after expiry, with all messages read."""
        if self._is_trimmed or not self.has_begun:
            return []
        self._is_trimmed = True
        current = self.current
        if current is None:
            return self.finish()
        partial = self._close_claim()
        self._results.append(partial._replace(unstarted=partial.unstarted[1:], frees_lane=False))
        results = self.finish()
        self._claims.append(partial.claim._replace(rows=[current]))
        return results

    def finish(self, outcome: Outcome | None = None) -> list[LaneResult]:
        """Return all remaining results. The current task gets `outcome`, if it had begun."""
        if outcome is not None and self.has_begun and self.current is not None:
            self._outcomes.append(outcome)
        if self._outcomes:
            self._results.append(self._close_claim())
        results = self._results + unstarted(list(self._claims))
        self._results = []
        self._claims.clear()
        return results

    def _close_claim(self) -> LaneResult:
        claim = self._claims.popleft()
        outcomes = self._outcomes
        self._outcomes = []
        rows = claim.rows
        count = len(outcomes)
        return new_tuple(LaneResult, (claim, rows[:count], outcomes, rows[count:], True))


class WorkerProcess:
    """Starts a worker process, and exchanges messages with it without ever blocking."""

    def __init__(self, loop: EventLoop, on_readable: Callable[[], None], lifeline: int) -> None:
        self.hung_up = False
        self._is_garbled = False
        self._loop = loop
        self._on_readable = on_readable
        self._unread = bytearray()
        self._unsent = bytearray()
        self._socket, theirs = socket.socketpair()
        self._pipe, their_pipe = os.pipe()
        ends = theirs.fileno(), their_pipe, lifeline
        try:
            # -P: a queue.py or signal.py in the current folder must not hide the standard one.
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "queued.worker", *map(str, ends)],
                stdin=subprocess.DEVNULL,
                pass_fds=ends,
                start_new_session=True,
                env=without_systemd(),
            )
        except OSError:
            self._socket.close()
            os.close(self._pipe)
            raise
        finally:
            theirs.close()
            os.close(their_pipe)
        self._process = ProcessTree(process)
        self.pid = process.pid
        self._socket.setblocking(False)
        os.set_blocking(self._pipe, False)
        loop.watch(self._socket.fileno(), self._on_socket)

    def send(self, message: protocol.ToWorker) -> None:
        self._unsent += protocol.encode(message)
        self._flush()

    def read(self) -> list[protocol.Message | protocol.BadFrame]:
        if self._is_garbled:
            return []
        with contextlib.suppress(BlockingIOError):
            # The limit keeps a worker that writes without pause from stalling the processor.
            for _ in range(64):
                if not (chunk := os.read(self._pipe, 1 << 16)):
                    self._hang_up()
                    break
                self._unread += chunk
        return protocol.decode(self._unread)

    def stop_reading(self) -> None:
        """Ignore all that the worker has written and will write."""
        self._is_garbled = True
        self._hang_up()

    def watch_pipe(self, enabled: bool) -> None:
        """Choose whether every message wakes the processor, or only a byte on the socket."""
        if enabled and not self.hung_up:
            self._loop.watch(self._pipe, self._on_readable)
        else:
            self._loop.forget(self._pipe)

    def end_input(self) -> None:
        """Close the socket for writing, which tells the worker to exit."""
        self._process.is_exit_expected = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def kill(self) -> None:
        self._process.kill()

    def exit_reason(self) -> str | None:
        """Describe how the process ended. Return None while it is alive."""
        if (code := self._process.poll()) is None:
            return None
        if code >= 0:
            return f"exited with status {code}"
        hint = ", perhaps for want of memory" if -code == signal.SIGKILL else ""
        return f"was ended by signal {-code} ({signal.strsignal(-code)}){hint}"

    def memory(self) -> int:
        """Return the resident size in bytes."""
        import psutil

        try:
            return int(psutil.Process(self.pid).memory_info().rss)
        except psutil.Error:
            return 0

    def close(self) -> None:
        """Close the dead worker's socket and pipe, and delete its commands' files."""
        delete_abandoned_folders()
        self._hang_up()
        self._socket.close()
        os.close(self._pipe)

    def _on_socket(self) -> None:
        if self._unsent:
            self._flush()
        try:
            if not self._socket.recv(4096):
                self._hang_up()
        except BlockingIOError:
            return
        except OSError:
            self._hang_up()
        self._on_readable()

    def _flush(self) -> None:
        if self.hung_up:
            return
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()
        self._loop.watch(self._socket.fileno(), self._on_socket, writing=bool(self._unsent))

    def _hang_up(self) -> None:
        self.hung_up = True
        self._loop.forget(self._socket.fileno())
        self._loop.forget(self._pipe)
