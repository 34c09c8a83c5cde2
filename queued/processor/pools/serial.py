"""Follows an ordinary worker, which runs a batch of tasks one after another."""

from collections import deque
from math import inf
from time import monotonic

from queued.domain import execution
from queued.domain.batch import BATCH_EXPIRY, Batch, LaneClaim, LaneResult, unstarted
from queued.domain.execution import Outcome, TaskRow, new_tuple
from queued.processor.pools.handle import UnexpectedMessage, WorkerHandle, WorkerState
from queued.processor.pools.timeouts import StopConditions
from queued.worker import protocol
from queued.worker.protocol import TaskEnded

# The time allowed for getting ready for a batch, as by connecting. It uses no task's timeout.
_PREPARATION_SECONDS = 60.0
# How long a worker has to say where its task is, and the silence that ends its answer.
_STACK_SECONDS, _STACK_PAUSE = 0.5, 0.01


class SerialWorker(WorkerHandle):
    """Sends a worker batches, and puts their outcomes into the result buffer."""

    _batch: "RunningBatch | None" = None
    # Once its task is being stopped: what it has reported of its stacks, and when to look again.
    _stacks: bytearray | None = None
    _next_look_at = 0.0

    @property
    def running(self) -> int:
        return 0 if self._batch is None else 1

    def run(self, batch: Batch, transaction: protocol.TransactionTicket | None) -> None:
        self.state = WorkerState.BUSY
        self._batch = RunningBatch(batch, monotonic())
        claims = [(claim.rows, claim.inherited, claim.goes_on_after) for claim in batch]
        self.process.send(protocol.RunBatch(claims, transaction, protocol.members_of(batch[0])))

    def disown(self) -> None:
        self._batch = None

    def start_of(self, task_id: int) -> tuple[TaskRow, LaneClaim] | None:
        batch = self._batch
        row = batch and batch.current
        return (row, batch.claim) if batch and row and row.id == task_id else None

    def _check_tasks(self, now: float, conditions: StopConditions) -> float:
        batch = self._batch
        if batch is None:
            return inf
        # Until the batch expires, the worker may move on to another task at any moment.
        if now <= batch.expires:
            return batch.expires
        self.read_messages()
        if self.state != WorkerState.BUSY:
            return now
        if now <= batch.expires:  # It began later than it was sent.
            return batch.expires
        self.process.watch_pipe(True)  # A slow task's progress is stored as it comes.
        self._pool.results.add_results(batch.trim())
        started = batch.since if batch.has_begun else batch.since + _PREPARATION_SECONDS
        stop = batch.current and conditions.first_stop(batch.current, batch.claim, started)
        if not stop:
            return inf
        if stop.at > now:
            return stop.at
        self.state = WorkerState.ENDING
        self._kill_outcome = stop.outcome
        self._kill_at = now + _STACK_SECONDS
        self._stacks = bytearray()
        self.process.ask_for_stacks()
        return now + _STACK_PAUSE

    def check(self, now: float, conditions: StopConditions) -> float:
        """Do as any handle, and kill a worker that is being stopped once its stacks are written."""
        if self._stacks is None or self._kill_at == inf:
            return super().check(now, conditions)
        if now < self._next_look_at:
            return self._next_look_at
        more = self.process.read_stacks()
        self._stacks += more
        if self._kill_at <= now or (self._stacks and not more):
            self.kill(None)
        self._next_look_at = now + _STACK_PAUSE
        return self._next_look_at

    def _end_task(self, message: TaskEnded) -> None:
        assert self._batch
        self._batch.end_task(message)

    def _outcome_of_crash(self, how: str) -> Outcome:
        return execution.worker_died(how, 0)

    def _report_unfinished(self, outcome: Outcome) -> None:
        if self._batch:
            outcome = outcome._replace(duration=monotonic() - self._batch.since)
            if row := self._batch.current:
                report = (self._stacks or b"").decode(errors="replace")
                outcome = self._with_printed(row, self._with_stack(row.id, outcome, report))
            self._pool.results.add_results(self._batch.finish(outcome))
            self._batch = None

    def _handle(self, message: protocol.Message | protocol.BadFrame) -> None:
        if isinstance(message, protocol.BatchBegan) and self._batch:
            self._batch.begin(message.instant)
        elif isinstance(message, protocol.BatchEnded) and self._batch:
            self._pool.results.add_results(self._batch.finish())
            self._batch = None
            self._printed.clear()
            self.process.watch_pipe(False)
            if self.state == WorkerState.BUSY:
                self.state = WorkerState.IDLE
                if self._pool.is_too_large(self.process):
                    self.stop_gracefully()
        else:
            super()._handle(message)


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
    def claim(self) -> LaneClaim:
        """Return the claim of the current task."""
        return self._claims[0]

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
