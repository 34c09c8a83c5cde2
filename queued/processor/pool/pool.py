"""Gives batches to worker processes, and starts and replaces those processes as needed."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from math import inf

from queued.model import execution
from queued.model.batch import Batch
from queued.model.requests import Request
from queued.model.rules import Rules
from queued.processor.event_loop import EventLoop
from queued.processor.pool.guard import GuardProcess
from queued.processor.pool.handle import WorkerHandle, WorkerState
from queued.processor.pool.process import reap_orphans
from queued.processor.pool.timeouts import StopConditions
from queued.processor.results import ResultBuffer
from queued.worker.protocol import TransactionTicket, WorkerSettings

_RETRY_SECONDS = 5.0
_SATURATION_SECONDS = 0.03
_GROWTH_FACTOR = 4


@dataclass(frozen=True)
class WorkerLimits:
    """Holds the settings that the pool enforces."""

    size: int
    rules: Rules
    max_memory: int | None


class Pool:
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
    ) -> None:
        self._loop = loop
        self._results = results
        self._guard = guard
        self._on_request = on_request
        self._on_error = on_error
        self._limits = WorkerLimits(0, Rules(), None)
        self._stop_conditions = StopConditions(self._limits.rules)
        self._settings: WorkerSettings | None = None
        self._workers: list[WorkerHandle] = []
        self._candidate: WorkerHandle | None = None
        self._growth = GrowthRule()

    @property
    def busy(self) -> int:
        """Return the number of batches that are running."""
        return sum(worker.batch is not None for worker in self._workers)

    @property
    def is_empty(self) -> bool:
        return not self._workers

    def configure(self, limits: WorkerLimits) -> None:
        self._limits = limits
        self._stop_conditions = self._stop_conditions._replace(rules=limits.rules)

    def set_cancelled(self, task_ids: set[int], clock_offset: float) -> None:
        """Say which running tasks are to be stopped, and how far the database's clock is ahead."""
        self._stop_conditions = StopConditions(self._limits.rules, task_ids, clock_offset)

    def capacity(self) -> int:
        """Return the number of batches that can start now."""
        available = sum(map(self._is_available, self._workers))
        return max(0, min(available, self._limits.size - self.busy))

    def submit(self, batch: Batch, transaction: TransactionTicket | None) -> None:
        """Give a batch to an idle worker. The capacity must be above 0."""
        next(filter(self._is_available, self._workers)).run(batch, transaction)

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
        for worker in list(self._workers):
            if how := worker.process.exit_reason():
                worker.on_exit(how)
                self._guard.remove(worker.process.pid)
                self._workers.remove(worker)
                if worker.problem and worker.settings is self._settings:
                    self._start_failed(now, worker.problem)
        reap_orphans(self._guard.pids)

    def interrupt(self, why: str, *, idle_too: bool = False) -> None:
        """Kill the workers that are running tasks."""
        for worker in self._workers:
            if idle_too or worker.batch is not None:
                worker.kill(execution.interrupted(why))

    def disown(self) -> None:
        """Forget the running tasks, because another processor has taken them over."""
        for worker in self._workers:
            worker.batch = None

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
        self._candidate = self._start(settings)
        return self._candidate

    def start_spare(self) -> None:
        """Start a second worker while the candidate loads. It is stopped if that is rejected."""
        if self._candidate:
            with contextlib.suppress(OSError):
                self._start(self._candidate.settings)

    def accept_candidate(self) -> None:
        """Use the candidate's settings from now on. Other workers stop once they are idle."""
        if self._candidate:
            self._settings = self._candidate.settings
            self._growth.not_before = 0.0
        self._candidate = None

    def reject_candidate(self) -> None:
        self._candidate = None

    def _is_available(self, worker: WorkerHandle) -> bool:
        return worker.state == WorkerState.IDLE and worker.settings is self._settings

    def _grow(self, now: float) -> float:
        states = [worker.state for worker in self._workers if not worker.is_ending]
        if self._settings is None:
            return inf
        busy = states.count(WorkerState.BUSY)
        to_start, next_at = self._growth.decide(now, len(states), busy, self._limits.size)
        try:
            for _ in range(to_start):
                self._start(self._settings)
        except OSError as error:
            self._start_failed(now, f"cannot start a worker: {error.strerror}")
            return self._growth.not_before
        return next_at

    def _start(self, settings: WorkerSettings) -> WorkerHandle:
        worker = WorkerHandle(
            self._loop,
            settings,
            self._guard.lifeline,
            self._results,
            on_request=self._on_request,
            on_idle=self._enforce_memory_limit,
        )
        self._guard.add(worker.process.pid)
        self._workers.append(worker)
        return worker

    def _start_failed(self, now: float, problem: str) -> None:
        self._growth.not_before = now + _RETRY_SECONDS
        self._on_error(problem)

    def _enforce_memory_limit(self, worker: WorkerHandle) -> None:
        if self._limits.max_memory and worker.process.memory() > self._limits.max_memory:
            worker.stop_gracefully()


class GrowthRule:
    """Decides when to start more workers: when all are busy, and have been so most of the time.

    The first two start without delay, so that one runs while the other waits for the database.
    Quick tasks gain nothing from more.
    """

    def __init__(self) -> None:
        self.not_before = 0.0
        self._decided_at = 0.0
        self._is_saturated = False
        # It rises while all workers are busy, and falls towards 0 while they are not.
        self._saturated_seconds = 0.0

    def decide(self, now: float, workers: int, busy: int, size: int) -> tuple[int, float]:
        """Return how many workers to start now, and when to decide again."""
        elapsed = now - self._decided_at
        self._decided_at = now
        change = elapsed if self._is_saturated else -elapsed
        self._saturated_seconds = max(0, self._saturated_seconds + change)
        self._is_saturated = busy == workers < size
        if not self._is_saturated:
            return 0, inf
        wait = _SATURATION_SECONDS - self._saturated_seconds if workers >= 2 else 0
        start_at = max(now + wait, self.not_before)
        if start_at > now:
            return 0, start_at
        self._saturated_seconds = 0
        self._is_saturated = False
        wanted = workers * _GROWTH_FACTOR if workers >= 2 else workers + 1
        return min(size, wanted) - workers, inf
