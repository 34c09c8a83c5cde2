"""Claims, runs and records tasks in the caller's own process, under one lease."""

import contextlib
import os
from functools import partial
from math import inf
from threading import get_ident
from time import monotonic, sleep
from typing import Any

from queued.domain import execution
from queued.domain.batch import ORDINARY, LaneClaim, LaneResult, TaskUpdate, unstarted
from queued.domain.requests import Answer, CheckpointRequest, Request, Verdict
from queued.domain.task_log import KeepLogs, Logged
from queued.errors import Conflict, DatabaseError, LeaseLost, Refused
from queued.logs import make_logger
from queued.processor.background.threads import BackgroundThreads
from queued.processor.dispatch.cycle import CycleRequest, CycleResult
from queued.processor.dispatch.dispatcher import Dispatcher
from queued.processor.lease.heartbeat import DISPATCH, Heartbeat, leave, new_token
from queued.processor.lease.rescuer import Rescuer
from queued.processor.reporting.reporter import Reporter
from queued.processor.settings import Settings
from queued.processor.task_logs import LogWriter
from queued.services.context import ExecutionContext
from queued.services.log_capture import capture_records
from queued.services.registry import Registry
from queued.services.runner import Runner, RunResult
from queued.services.task import Task, context_here, context_of
from queued.services.transactional import run_in_transaction
from queued.store.database import Database, DedicatedConnection
from queued.store.external.hosted_database import HostedDatabase
from queued.store.queries import task_requests
from queued.store.tasks import checkpoints, timers
from queued.store.tasks.refusals import Attempts
from queued.worker.protocol import members_of

_LOCK_WAIT = 60.0
# A running task's updates are stored at most this often.
_UPDATE_INTERVAL = 0.2


class InlineExecutor:
    """Runs dispatch cycles and tasks on the caller's thread. It is also those tasks' Channel."""

    def __init__(
        self,
        database: Database,
        settings: Settings,
        registry: Registry,
        *,
        tracing: bool,
        keep_logs: KeepLogs,
    ) -> None:
        # The tasks that have been claimed, and not yet executed.
        self.claimed: dict[Task, LaneClaim] = {}
        # The claim of each task that is running.
        self._running: dict[int, LaneClaim] = {}
        self._database = database
        self._settings = settings
        log = make_logger(quiet=True)
        self._runner = Runner(registry.services, registry.around_task)
        self._reporter = Reporter(database, log, quiet=True, tracing=tracing, is_daemon=False)
        self._results = self._reporter.results
        self._results.logs.keep = keep_logs
        self.keeps_logs = keep_logs != "none"
        capture_records(context_here)
        self._log_writer = LogWriter(self._results.logs, DedicatedConnection(database), log)
        self._last: CycleResult | None = None
        self._next_update_at = 0.0
        self._connection = DedicatedConnection(database)
        self._threads = BackgroundThreads(log, lambda e: log.error("upkeep failed", exc_info=e))
        self._heartbeat = Heartbeat(database, lambda: settings, self._threads.problems)
        self._rescuer = Rescuer(self._heartbeat, lambda: settings, log, self._reporter.log_takeover)
        token = new_token()
        self._rescuer.clear_predecessors([], token, _LOCK_WAIT)
        self._lease = self._heartbeat.register(token, _LOCK_WAIT)
        self._dispatcher = Dispatcher(self._connection, self._lease)
        if database.is_borrowed:
            return  # No other connection can see its lease, to renew it or to take it over.
        self._threads.repeat("heartbeat", self._renew, self._heartbeat.until_next_step())
        store_logs = partial(self._log_writer.step, self._heartbeat.transaction_options)
        self._threads.repeat("logs", store_logs)
        self._threads.repeat("rescuer", partial(self._rescuer.check_peers, self._threads.health), 1)

    def claim(self) -> Task | None:
        """Claim the next task, or return None if none can start now."""
        result = self._run_cycle(may_claim=True, woken=True)
        while not result.batches[ORDINARY] and result.outlook.searching:
            result = self._run_cycle(may_claim=True)
        if not result.batches[ORDINARY]:
            return None
        ((claim,),) = result.batches[ORDINARY]
        task = Task(ExecutionContext(claim.rows[0], claim.inherited, self, members_of(claim)))
        self.claimed[task] = claim
        return task

    def execute(self, task: Task) -> BaseException | None:
        """Run a claimed task, store its outcome, and return what its service raised."""
        claim = self.claimed.pop(task)
        if self._heartbeat.lease is None:
            raise LeaseLost(f"another processor took task {task.id} over; call get_task again")
        context = context_of(task)
        context.pid = os.getpid()
        context.caller = get_ident()
        self._running[task.id] = claim
        run = partial(self._run, task, claim)
        tracing = self._reporter.tracing
        outcome, raised = run() if tracing is None else tracing.run_here(run, task)
        del self._running[task.id]
        if isinstance(raised, KeyboardInterrupt):
            outcome = execution.interrupted("interrupted from the keyboard", outcome.duration)
        self._results.add_results([LaneResult(claim, claim.rows, [outcome], [])])
        self._run_cycle()
        self._log_writer.store(self._lease.transaction_options())
        if isinstance(raised, KeyboardInterrupt):
            raise raised
        for problem in self._dispatcher.problems():
            if problem.task_id == task.id:
                raise Refused(f"this processor {problem.message}")
        return raised

    def skip_delay(self) -> bool:
        """Make the next delayed task due now. Returns False if there is none."""
        options = self._lease.transaction_options(DISPATCH, _LOCK_WAIT)
        return Attempts(self._connection, options, self._settings.rules).commit(
            timers.skip_next_delay
        )

    def wait_for_limit(self) -> bool:
        """Sleep a while if tasks wait for a limit. Returns False if none does."""
        if self._last is None or not self._last.outlook.throttled:
            return False
        sleep(min(max(0, self._last.outlook.next_at - monotonic()), 1))
        return True

    def close(self) -> None:
        """Hand back the tasks that were not executed, and give up the lease."""
        try:
            with contextlib.suppress(LeaseLost):
                self._results.add_results(unstarted(list(self.claimed.values())))
                if self._results or self._dispatcher.is_in_doubt:
                    self._run_cycle(closing=True)
                options = self._lease.transaction_options(DISPATCH, _LOCK_WAIT)
                self._reporter.metrics.store(self._connection, options)
                self._threads.stopped.set()
                leave(self._connection, self._lease, _LOCK_WAIT)
        finally:
            self._threads.stopped.set()
            self._results.logs.has_news.set()
            self._threads.join(2)
            for connection in (
                self._heartbeat.connection,
                self._rescuer.connection,
                self._connection,
                self._log_writer.connection,
            ):
                connection.close()
            self._reporter.close()
            if isinstance(self._database, HostedDatabase):
                self._database.close()  # Or a test's database could not be dropped.

    # The Channel of the running task

    def ask(self, request: Request) -> Any:
        if isinstance(request, CheckpointRequest):
            return self._checkpoint(request)
        with self._database.session() as session:
            return task_requests.answer(session, request)

    def update(self, update: TaskUpdate) -> None:
        self._results.add_update(update)
        self.flush()

    def flush(self) -> None:
        if self._results and self._next_update_at <= monotonic():
            self._next_update_at = inf
            with contextlib.suppress(DatabaseError, LeaseLost):
                self._run_cycle()
            self._next_update_at = monotonic() + _UPDATE_INTERVAL

    def keep(self, logged: Logged) -> None:
        if claim := self._running.get(logged.task_id):
            self._results.logs.add(logged, claim.rows[0], claim)

    def logger(self) -> Any:
        import structlog

        return structlog.get_logger()

    def _checkpoint(self, request: CheckpointRequest) -> Answer:
        """Carry out a request. It waits a while for a locked row, or through an outage."""
        database = self._database
        claim = self._running.get(request.task_id)
        asked = checkpoints.Asked(request, self._lease.id, claim.cycle if claim else -1)
        give_up = monotonic() + _LOCK_WAIT
        problem = "another transaction keeps its task locked"
        while monotonic() < give_up:
            try:
                with database.session() as session:
                    database.backend.begin(session, self._lease.transaction_options())
                    (answer,) = checkpoints.answer(session, [asked])
                    session.script("COMMIT")
            except Refused as error:
                return Verdict.REFUSED, str(error)
            except DatabaseError as error:
                answer, problem = None, str(error)
            if answer:
                return answer
            sleep(_UPDATE_INTERVAL)
        return Verdict.REFUSED, problem

    def _run(self, task: Task, claim: LaneClaim) -> RunResult:
        rules, lease = self._settings.rules, self._lease
        if not rules.policy_for(claim.rows[0]).transactional:
            self._next_update_at = 0.0
            return self._runner.run(task)
        # Its updates wait: on SQLite, the task itself has the lock that storing them needs.
        self._next_update_at = inf
        return run_in_transaction(
            self._runner, task, self._database, rules, lease.id, claim.cycle, lease.token
        )

    def _run_cycle(
        self, *, may_claim: bool = False, woken: bool = False, closing: bool = False
    ) -> CycleResult:
        """Run cycles until one has stored all results. It waits a while for locked rows."""
        give_up = monotonic() + _LOCK_WAIT
        while True:
            request = CycleRequest(
                self._settings,
                self._rescuer.peers,
                self._results.take(),
                room={ORDINARY: 1} if may_claim else {},
                woken=woken,
                closing=closing,
                until_empty=True,
            )
            try:
                result = self._dispatcher.run_cycle(request)
            except Conflict:
                if monotonic() > give_up:
                    raise
                continue
            self._results.ack(result.stored)
            self._threads.problems.report("dispatch", self._dispatcher.problems())
            self._reporter.report_cycle(result)
            batches = result.batches[ORDINARY]
            if result.recovered:
                for batch in batches:
                    self._results.add_results(unstarted(batch))
            elif result.stored != request.unstored and not batches and monotonic() < give_up:
                sleep(_UPDATE_INTERVAL)
            else:
                self._last = result
                return result

    def _renew(self) -> float:
        if self._heartbeat.is_due:
            self._heartbeat.renew()
        self._heartbeat.publish_state()
        return self._heartbeat.until_next_step()
