"""Starts, watches and replaces a processor's worker processes, in all of its pools."""

import contextlib
from collections.abc import Callable, Sequence
from math import inf
from typing import Any

from queued.config.settings import ProcessorSettings
from queued.domain import execution
from queued.domain.batch import ORDINARY, SHARED, Batch, WorkerKind
from queued.domain.requests import Request
from queued.domain.rules import Rules
from queued.processor.event_loop import EventLoop
from queued.processor.pools.guard import GuardProcess
from queued.processor.pools.handle import PoolServices, WorkerHandle, WorkerState
from queued.processor.pools.pool import OrdinaryPool, Pool, SharedPool, Terms
from queued.processor.pools.process import WorkerProcess, reap_orphans
from queued.processor.pools.start_failure import StartFailure
from queued.processor.pools.timeouts import StopConditions
from queued.processor.results import ResultBuffer
from queued.reports.types import Problem
from queued.worker.protocol import HooksKnown, TransactionTicket, WorkerSettings

_RETRY_SECONDS = 5.0


class Supervisor:
    """Owns a processor's workers. Only the main thread uses it, and it never blocks.

    Outcomes and updates go into `results`. `on_request` gets what a running task asks, and
    `on_error` is told why a worker could not be started.
    """

    def __init__(
        self,
        loop: EventLoop,
        results: ResultBuffer,
        guard: GuardProcess,
        on_request: Callable[[WorkerHandle, Request], None],
        on_error: Callable[[str], None],
        log: Any,
    ) -> None:
        self._ordinary, self._shared = OrdinaryPool(), SharedPool()
        self.pools: dict[WorkerKind, Pool[Any]] = {ORDINARY: self._ordinary, SHARED: self._shared}
        self._services = PoolServices(
            loop, guard.lifeline, results, on_request, self._note_hooks, self._is_too_large, log
        )
        self._guard = guard
        self._on_error = on_error
        self._stop_conditions = StopConditions(Rules())
        self._settings: WorkerSettings | None = None
        self._candidate: WorkerHandle | None = None
        # After a failed start, no worker is started before this.
        self._not_before = 0.0
        self._start_failure = StartFailure()
        # By model, the hooks that resident commands have reported. It is replaced on a change.
        self.hooks: dict[str, list[str]] = {}

    @property
    def busy(self) -> int:
        """Return the number of tasks that are running."""
        return sum(worker.running for worker in self._workers)

    @property
    def slots_in_use(self) -> int:
        return self._shared.running

    @property
    def lacks_shared_worker(self) -> bool:
        """Tell whether shared tasks wait, and no worker for them is running or loading."""
        return self._shared.is_short and not self._shared.workers

    @property
    def is_empty(self) -> bool:
        return not self._workers

    def problems(self) -> list[Problem]:
        return self._start_failure.problems(self._workers, self._settings)

    def configure(self, limits: ProcessorSettings, rules: Rules) -> None:
        for pool in self.pools.values():
            pool.limits = limits
        self._stop_conditions = self._stop_conditions._replace(rules=rules)

    def set_cancelled(self, task_ids: set[int], clock_offset: float) -> None:
        """Say which running tasks are to be stopped, and how far the database's clock is ahead."""
        self._stop_conditions = StopConditions(self._stop_conditions.rules, task_ids, clock_offset)

    def room(self) -> dict[WorkerKind, int]:
        """Return how many batches can start now, in each pool that can start any."""
        return {kind: room for kind, pool in self.pools.items() if (room := pool.room())}

    def submit(
        self,
        kind: WorkerKind,
        batches: Sequence[Batch],
        ticket_for: Callable[[Batch], TransactionTicket | None],
    ) -> Sequence[Batch]:
        """Start batches in a pool, and return those for which it has no room."""
        return self.pools[kind].submit(batches, Terms(self._stop_conditions, ticket_for))

    def read_shared(self) -> None:
        """Collect the outcomes that shared workers have written."""
        for worker in self._shared.workers:
            worker.read_messages()

    def watch_shared(self, enabled: bool) -> None:
        """Choose whether an outcome from a shared worker wakes the processor."""
        for worker in self._shared.workers:
            worker.process.watch_pipe(enabled)

    def check(self, now: float, *, may_grow: bool) -> float:
        """Stop overdue tasks and outdated workers, and start workers. Return when to call again."""
        candidate_settings = self._candidate and self._candidate.settings
        for worker in self._workers:
            is_wanted = worker.settings is self._settings or worker.settings is candidate_settings
            if worker.state == WorkerState.IDLE and not is_wanted:
                worker.stop_gracefully()
        conditions = self._stop_conditions
        next_at = min((worker.check(now, conditions) for worker in self._workers), default=inf)
        return min(next_at, self._grow(now)) if may_grow else next_at

    def reap(self, now: float) -> None:
        """Remove the workers that have exited, and report their tasks."""
        self._guard.restart_if_dead()
        for worker in self._workers:
            if how := worker.process.exit_reason():
                worker.on_exit(how)
                self._guard.remove(worker.process.pid)
                for pool in self.pools.values():
                    pool.workers = [each for each in pool.workers if each is not worker]
                if worker.problem and worker.settings is self._settings:
                    self._start_failed(now, worker.problem)
        reap_orphans(self._guard.pids)

    def interrupt(self, why: str, *, idle_too: bool = False) -> None:
        """Kill the workers that are running tasks."""
        for worker in self._workers:
            if idle_too or worker.running:
                worker.kill(execution.interrupted(why))

    def disown(self) -> None:
        """Forget the running tasks, because another processor has taken them over."""
        for worker in self._workers:
            worker.disown()
        self._services.results.logs.end_all()

    def stop_gracefully(self) -> None:
        """Let the idle workers exit by themselves, and kill the others."""
        for worker in self._workers:
            if worker.state == WorkerState.IDLE:
                worker.stop_gracefully()
            elif not worker.is_ending:
                worker.kill(execution.interrupted("the processor stopped"))

    def start_candidate(self, settings: WorkerSettings) -> WorkerHandle:
        """Start a worker with new settings. It gets no work unless it is accepted."""
        if self._candidate:
            self._candidate.kill(execution.interrupted("replaced"))
        self._candidate = self._start(self._ordinary, settings)
        return self._candidate

    def start_spare(self) -> None:
        """Start a second worker while the candidate loads. It is stopped if that is rejected."""
        if self._candidate:
            with contextlib.suppress(OSError):
                self._start(self._ordinary, self._candidate.settings)

    def accept_candidate(self) -> None:
        """Use the candidate's settings from now on. Other workers stop once they are idle."""
        if self._candidate:
            self._settings = self._candidate.settings
            self._not_before = 0.0
            self.hooks = {}
            for pool in self.pools.values():
                pool.settings = self._settings
        self._candidate = None

    def reject_candidate(self) -> None:
        self._candidate = None

    @property
    def _workers(self) -> list[WorkerHandle]:
        return [*self._ordinary.workers, *self._shared.workers]

    def _grow(self, now: float) -> float:
        if self._settings is None:
            return inf
        next_at = inf
        try:
            for pool in self.pools.values():
                count, ask_at = pool.workers_to_start(now, self._not_before)
                next_at = min(next_at, ask_at)
                for _ in range(count):
                    self._start(pool, self._settings)
            if self._start_failure.needs_try and self._not_before <= now:
                self._start(self._ordinary, self._settings)
        except OSError as error:
            self._start_failed(now, f"cannot start a worker: {error.strerror}")
            return self._not_before
        return next_at

    def _start(self, pool: Pool[Any], settings: WorkerSettings) -> WorkerHandle:
        worker: WorkerHandle = pool.new_worker(self._services, settings)
        pool.workers.append(worker)
        self._guard.add(worker.process.pid, worker.process.mark)
        if pool is self._ordinary:
            self._start_failure.note_start(worker)
        return worker

    def _start_failed(self, now: float, problem: str) -> None:
        self._not_before = now + _RETRY_SECONDS
        self._start_failure.note_failure(problem)
        self._on_error(problem)

    def _note_hooks(self, worker: WorkerHandle, known: HooksKnown) -> None:
        if worker.settings is self._settings and self.hooks.get(known.model) != known.hooks:
            self.hooks = self.hooks | {known.model: known.hooks}

    def _is_too_large(self, process: WorkerProcess) -> bool:
        most = self._ordinary.limits.max_worker_memory
        return bool(most and process.memory() > most)
