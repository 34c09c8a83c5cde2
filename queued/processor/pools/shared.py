"""Follows a shared worker, which runs many tasks at once. The processor keeps their time."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from time import monotonic

from queued.domain import execution
from queued.domain.batch import SHARED_BYTES, LaneClaim, LaneResult, unstarted
from queued.domain.execution import Outcome, TaskRow, new_tuple
from queued.formatting import first_line
from queued.processor.pools.handle import (
    PoolServices,
    UnexpectedMessage,
    WorkerHandle,
    WorkerState,
)
from queued.processor.pools.timeouts import StopConditions
from queued.worker import protocol
from queued.worker.protocol import TaskEnded

# How long an async task or a command has to end, once it has been told to.
_CANCEL_SECONDS = 5.0


@dataclass(slots=True)
class _Slot:
    """Holds one running task."""

    claim: LaneClaim
    started: float
    # When it must be told to stop; after that, when it counts as stuck.
    due: float
    # Set once it has been told to stop. It gets this outcome however it then ends.
    stop_outcome: Outcome | None = None
    is_stuck: bool = False


class SharedWorker(WorkerHandle):
    """Sends a worker tasks, tells it which to stop, and retires it if one cannot be stopped.

    A retired worker gets no more tasks, and ends when those that it has are done or stuck.
    """

    def __init__(
        self, pool: PoolServices, settings: protocol.WorkerSettings, slots: int, grace: float
    ) -> None:
        """`grace` is how long the other tasks have to finish, once one is stuck."""
        super().__init__(pool, settings, slots)
        self.slots = slots
        self.is_retired = False
        self._grace = grace
        self._tasks: dict[int, _Slot] = {}
        # The size of their payloads and meta_data.
        self._bytes = 0
        # The tasks of each message that the worker has not yet said it has read.
        self._unread: deque[Sequence[LaneClaim]] = deque()
        # No task is due before this, though the one that set it may have ended.
        self._next_due = inf
        self._give_up_at = inf
        self._is_loop_blocked = False

    @property
    def running(self) -> int:
        return len(self._tasks)

    @property
    def free_slots(self) -> int:
        is_ready = self.state in (WorkerState.IDLE, WorkerState.BUSY)
        can_start = is_ready and not (self.is_retired or self._is_loop_blocked)
        return self.slots - len(self._tasks) if can_start and self._bytes < SHARED_BYTES else 0

    def run(self, claims: Sequence[LaneClaim], conditions: StopConditions) -> None:
        now = monotonic()
        self.state = WorkerState.BUSY
        for claim in claims:
            row = claim.rows[0]
            due = conditions.time_limit(row, now)
            self._tasks[row.id] = _Slot(claim, now, due)
            self._bytes += row.size
            self._next_due = min(self._next_due, due)
        self._unread.append(claims)
        tasks = [(each.rows[0], each.inherited, protocol.members_of(each)) for each in claims]
        self.process.send(protocol.RunShared(tasks))

    def disown(self) -> None:
        self._tasks.clear()
        self._bytes = 0
        self._unread.clear()

    def start_of(self, task_id: int) -> tuple[TaskRow, LaneClaim] | None:
        slot = self._tasks.get(task_id)
        return (slot.claim.rows[0], slot.claim) if slot else None

    def is_stopping(self, task_id: int) -> bool:
        slot = self._tasks.get(task_id)
        return slot is not None and slot.stop_outcome is not None

    def read_messages(self) -> None:
        before = self.running
        super().read_messages()
        if self.running < before and self.state == WorkerState.BUSY:
            if not self.is_retired and self._pool.is_too_large(self.process):
                self._retire("it uses more than max_worker_memory")
            if not self._tasks:
                self.state = WorkerState.IDLE
                if self.is_retired:
                    self.stop_gracefully()

    def _check_tasks(self, now: float, conditions: StopConditions) -> float:
        for task_id in self._tasks.keys() & conditions.cancelled:
            slot = self._tasks[task_id]
            if slot.stop_outcome is None:
                slot.due = self._next_due = now
        if min(self._next_due, self._give_up_at) <= now:
            self.read_messages()  # A task that has ended in time keeps its outcome.
            for slot in [slot for slot in self._tasks.values() if slot.due <= now]:
                self._stop(slot, now, conditions)
            self._next_due = min((slot.due for slot in self._tasks.values()), default=inf)
        if self.state != WorkerState.BUSY:
            return inf
        if self._give_up_at <= now or all(slot.is_stuck for slot in self._tasks.values()):
            self.kill(self._outcome_of_crash("was killed to stop another task"))
            return inf
        return min(self._next_due, self._give_up_at)

    def _stop(self, slot: _Slot, now: float, conditions: StopConditions) -> None:
        if slot.stop_outcome is not None:
            self._mark_stuck(slot, now)
            return
        row = slot.claim.rows[0]
        stop = conditions.first_stop(row, slot.claim, slot.started)
        if stop is None or stop.at > now:  # A reload has changed its timeout, or it is a cleanup.
            slot.due = stop.at if stop else inf
            return
        slot.stop_outcome = stop.outcome
        slot.due = now + _CANCEL_SECONDS
        self.process.send(protocol.StopTask(row.id))

    def _mark_stuck(self, slot: _Slot, now: float) -> None:
        slot.is_stuck = True
        slot.due = inf
        self._give_up_at = min(self._give_up_at, now + self._grace)
        row = slot.claim.rows[0]
        cause = slot.stop_outcome and first_line(slot.stop_outcome.error)
        reason = f"a task cannot be stopped: {cause}"
        self._retire(reason, id=row.id, model=row.model, category=row.run_category)

    def _retire(self, reason: str, **task: object) -> None:
        self.is_retired = True
        self._pool.log.warning("shared worker retired", **task, pid=self.process.pid, reason=reason)

    def _end_task(self, message: TaskEnded) -> None:
        slot = self._tasks.pop(message.task_id, None)
        if slot is None:
            raise UnexpectedMessage
        self._bytes -= slot.claim.rows[0].size
        outcome = message.outcome
        if slot.stop_outcome is not None:
            outcome = slot.stop_outcome._replace(duration=outcome.duration)
            # The worker has lived to log the output itself.
            outcome = self._with_printed(slot.claim.rows[0], outcome, log=False)
        self._printed.pop(message.task_id, None)
        self._report(slot.claim, outcome)

    def _outcome_of_crash(self, how: str) -> Outcome:
        return execution.crashed_in_shared_worker(how)

    def _report_unfinished(self, outcome: Outcome) -> None:
        now = monotonic()
        never_read = {claim.rows[0].id for claims in self._unread for claim in claims}
        for task_id, slot in self._tasks.items():
            if task_id in never_read:
                self._pool.results.add_results(unstarted([slot.claim]))
            else:
                ending = self._with_printed(slot.claim.rows[0], slot.stop_outcome or outcome)
                self._report(slot.claim, ending._replace(duration=now - slot.started))
        self.disown()

    def _report(self, claim: LaneClaim, outcome: Outcome) -> None:
        result = new_tuple(LaneResult, (claim, claim.rows, [outcome], [], True))
        self._pool.results.add_result(result)

    def _handle(self, message: protocol.Message | protocol.BadFrame) -> None:
        if isinstance(message, protocol.BatchBegan) and self._unread:
            self._unread.popleft()
        elif isinstance(message, protocol.CannotStop) and message.task_id in self._tasks:
            slot = self._tasks[message.task_id]
            if slot.stop_outcome is not None:  # Otherwise it is about an earlier trial.
                self._mark_stuck(slot, monotonic())
        elif isinstance(message, protocol.StackReport) and message.task_id in self._tasks:
            slot = self._tasks[message.task_id]
            if slot.stop_outcome is not None:
                slot.stop_outcome = self._with_stack(
                    message.task_id, slot.stop_outcome, message.report
                )
        elif isinstance(message, protocol.LoopBlocked):
            self._is_loop_blocked = message.is_blocked
        else:
            super()._handle(message)
