"""One lease of an in-process Processor."""

import contextlib
from time import monotonic, sleep
from typing import Any

from queued.client.queue import Queue
from queued.model import execution
from queued.model.batch import LaneClaim, LaneResult, TaskUpdate, unstarted
from queued.model.errors import Conflict, DatabaseError, LeaseLost
from queued.model.requests import Request
from queued.processor.background.threads import BackgroundThreads, DatabaseHealth
from queued.processor.dispatch.cycle import Dispatcher
from queued.processor.dispatch.messages import CycleRequest, CycleResult, DispatchSettings
from queued.processor.lease.heartbeat import TURNS, Lease, Membership, Profile, new_token
from queued.processor.reporting import outcome_log
from queued.processor.reporting.metrics import MetricsBuffer
from queued.services.context import ExecutionContext
from queued.services.registry import Registry
from queued.services.runner import Runner, RunResult
from queued.services.task import Task
from queued.services.transactional import run_in_transaction
from queued.store.connection import DedicatedConnection
from queued.store.queries import task_requests

_LOCK_WAIT = 60.0
_NOTE_INTERVAL = 0.2


class InlineExecutor:
    """Claims, runs and records tasks. It is also the channel of those that it runs."""

    def __init__(self, queue: Queue, profile: Profile, registry: Registry, log: Any) -> None:
        self.claimed: dict[Task, LaneClaim] = {}
        self.last: CycleResult | None = None
        self._database = database = queue._database
        self._log = log
        self._setup = DispatchSettings(profile.rules, batch_size=1)
        self._runner = Runner(registry.services, registry.around_task)
        self._reports: list[LaneResult] = []
        self._notes: list[TaskUpdate] = []
        self._next_notes = 0.0
        self._tally = MetricsBuffer()
        self._link = DedicatedConnection(database)
        self._membership = membership = Membership(
            database, profile, log, lambda endings: outcome_log.log_endings(log, endings)
        )
        self._lease: Lease = membership.join([], new_token(), _LOCK_WAIT)
        lease = self._lease
        self._dispatcher = Dispatcher(self._link, lease.id, lease.identity, lease.patience(TURNS))
        self._threads = threads = BackgroundThreads(DatabaseHealth(log), self._crashed)
        threads.repeat("lease", self._renew, membership.renewal_interval)
        threads.repeat("peers", lambda: membership.look_around(threads.outage), 1)

    def claim(self) -> Task | None:
        answer = self.turn(slots=1, woken=True)
        while not answer.batches and answer.searching:
            answer = self.turn(slots=1)
        if not answer.batches:
            return None
        ((part,),) = answer.batches
        task = Task(ExecutionContext(part.rows[0], part.inherited, self))
        self.claimed[task] = part
        return task

    def execute(self, task: Task) -> BaseException | None:
        """Returns what the service raised."""
        part = self.claimed.pop(task)
        if self._membership.lease is None:
            raise LeaseLost(f"another processor took task {task.id} over; call get_task again")
        outcome, raised = self._run(task, part)
        if isinstance(raised, KeyboardInterrupt):
            outcome = execution.interrupted("interrupted from the keyboard", outcome.duration)
        self._reports.append(LaneResult(part, part.rows, [outcome], []))
        self.turn()
        return raised

    def turn(self, **wishes: Any) -> CycleResult:
        give_up = monotonic() + _LOCK_WAIT
        while True:
            reports, notes, peers = list(self._reports), list(self._notes), self._membership.peers
            try:
                answer = self._dispatcher.turn(
                    CycleRequest(self._setup, reports, notes, peers=peers, **wishes)
                )
            except Conflict:
                if monotonic() > give_up:
                    raise
                continue
            del self._reports[: len(answer.demand.reports)]
            del self._notes[: len(answer.demand.notes)]
            outcome_log.log_answer(self._log, answer, quiet=True)
            self._tally.add(answer)
            if answer.late:
                self._reports += [report for batch in answer.batches for report in unstarted(batch)]
            elif answer.deferring and not answer.batches and monotonic() < give_up:
                sleep(_NOTE_INTERVAL)
            else:
                self.last = answer
                return answer

    def end(self) -> None:
        try:
            with contextlib.suppress(LeaseLost):
                self._reports += unstarted(list(self.claimed.values()))
                if self._reports or self._dispatcher.is_in_doubt:
                    self.turn(closing=True)
                self._tally.store(self._link, self._lease.patience(TURNS, _LOCK_WAIT))
                self._threads.stopped.set()
                self._membership.leave(self._link, self._lease, _LOCK_WAIT)
        finally:
            self._threads.join(2)
            self._membership.close()
            self._link.close()

    def ask(self, request: Request) -> Any:
        with self._database.session() as session:
            return task_requests.answer(session, request)

    def update(self, update: TaskUpdate) -> None:
        self._notes.append(update)
        if self._next_notes <= monotonic():
            self._next_notes = float("inf")
            with contextlib.suppress(DatabaseError, LeaseLost):
                self.turn()
            self._next_notes = monotonic() + _NOTE_INTERVAL

    def logger(self) -> Any:
        import structlog

        return structlog.get_logger()

    def _run(self, task: Task, part: LaneClaim) -> RunResult:
        rules, lease = self._setup.rules, self._lease
        if not rules.policy_for(part.rows[0]).transactional:
            self._next_notes = 0.0
            return self._runner.run(task)
        # Its notes wait: on SQLite, the task itself has the lock that storing them needs.
        self._next_notes = float("inf")
        return run_in_transaction(
            self._runner, task, self._database, rules, lease.id, part.cycle, lease.identity.token
        )

    def _renew(self) -> float:
        if lease := self._membership.lease:
            self._membership.renew(lease)
        return self._membership.renewal_interval

    def _crashed(self, error: BaseException) -> None:
        self._log.error("upkeep failed", exc_info=error)
