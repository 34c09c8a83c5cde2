"""Gives batches to worker processes, and starts and replaces those processes as needed."""

import contextlib
from collections.abc import Callable, Sequence
from math import inf
from operator import attrgetter
from typing import Any

from queued.config.settings import ProcessorSettings
from queued.domain import execution
from queued.domain.batch import Batch, LaneClaim
from queued.domain.requests import Request
from queued.domain.rules import Rules
from queued.processor.event_loop import EventLoop
from queued.processor.pools.growth import Demand, GrowthRule, shared_workers_to_start
from queued.processor.pools.guard import GuardProcess
from queued.processor.pools.handle import PoolServices, WorkerHandle, WorkerState
from queued.processor.pools.process import WorkerProcess, reap_orphans
from queued.processor.pools.serial import SerialWorker
from queued.processor.pools.shared import SharedWorker
from queued.processor.pools.start_failure import StartFailure
from queued.processor.pools.timeouts import StopConditions
from queued.processor.results import ResultBuffer
from queued.reports.types import Problem
from queued.worker.protocol import TransactionTicket, WorkerSettings

_RETRY_SECONDS = 5.0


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
        log: Any,
    ) -> None:
        self.demand = Demand()
        self._services = PoolServices(
            loop, guard.lifeline, results, on_request, self._is_too_large, log
        )
        self._guard = guard
        self._on_error = on_error
        self._limits = ProcessorSettings.model_construct()
        self._stop_conditions = StopConditions(Rules())
        self._settings: WorkerSettings | None = None
        self._serial: list[SerialWorker] = []
        self._shared: list[SharedWorker] = []
        self._candidate: WorkerHandle | None = None
        self._growth = GrowthRule()
        self._start_failure = StartFailure()

    @property
    def busy(self) -> int:
        """Return the number of tasks that are running."""
        return sum(worker.running for worker in self._workers)

    @property
    def slots_in_use(self) -> int:
        return sum(worker.running for worker in self._shared)

    @property
    def lacks_shared_worker(self) -> bool:
        """Tell whether shared tasks wait, and no worker for them is running or loading."""
        return self.demand.shared and not self._shared

    @property
    def is_empty(self) -> bool:
        return not self._workers

    def problems(self) -> list[Problem]:
        return self._start_failure.problems(self._workers, self._settings)

    def configure(self, limits: ProcessorSettings, rules: Rules) -> None:
        self._limits = limits
        self._stop_conditions = self._stop_conditions._replace(rules=rules)

    def set_cancelled(self, task_ids: set[int], clock_offset: float) -> None:
        """Say which running tasks are to be stopped, and how far the database's clock is ahead."""
        self._stop_conditions = StopConditions(self._stop_conditions.rules, task_ids, clock_offset)

    def capacity(self) -> int:
        """Return the number of batches that can start now."""
        available = sum(map(self._is_available, self._serial))
        busy = sum(worker.running for worker in self._serial)
        return max(0, min(available, self._limits.workers - busy))

    def submit(self, batch: Batch, transaction: TransactionTicket | None) -> None:
        """Give a batch to an idle worker. The capacity must be above 0."""
        next(filter(self._is_available, self._serial)).run(batch, transaction)

    def free_slots(self) -> int:
        """Return the number of shared tasks that can start now."""
        return sum(worker.free_slots for worker in self._active_shared())

    def submit_shared(self, claims: Sequence[LaneClaim]) -> Sequence[LaneClaim]:
        """Spread tasks evenly over the shared workers, and return those that find no slot."""
        workers = sorted(self._active_shared(), key=attrgetter("free_slots"))
        for index, worker in enumerate(workers):
            others = workers[index + 1 :]
            free_after = sum(each.free_slots for each in workers[index:]) - len(claims)
            count = worker.free_slots - max(0, free_after) // (1 + len(others))
            if count > 0 and claims:
                worker.run(claims[:count], self._stop_conditions)
                claims = claims[count:]
        return claims

    def read_shared(self) -> None:
        """Collect the outcomes that shared workers have written."""
        for worker in self._shared:
            worker.read_messages()

    def watch_shared(self, enabled: bool) -> None:
        """Choose whether an outcome from a shared worker wakes the processor."""
        for worker in self._shared:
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
                self._serial = [each for each in self._serial if each is not worker]
                self._shared = [each for each in self._shared if each is not worker]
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

    @property
    def _workers(self) -> list[WorkerHandle]:
        return [*self._serial, *self._shared]

    def _is_available(self, worker: SerialWorker) -> bool:
        return worker.state == WorkerState.IDLE and worker.settings is self._settings

    def _active_shared(self) -> list[SharedWorker]:
        return [
            worker
            for worker in self._shared
            if worker.settings is self._settings and not (worker.is_retired or worker.is_ending)
        ]

    def _grow(self, now: float) -> float:
        if self._settings is None:
            return inf
        try:
            return min(
                self._grow_serial(now, self._settings), self._grow_shared(now, self._settings)
            )
        except OSError as error:
            self._start_failed(now, f"cannot start a worker: {error.strerror}")
            return self._growth.not_before

    def _grow_serial(self, now: float, settings: WorkerSettings) -> float:
        states = [worker.state for worker in self._serial if not worker.is_ending]
        # Workers that wait for a distant database are idle, although tasks wait for them.
        is_wanted = self.demand.ordinary or WorkerState.IDLE not in states
        is_short = is_wanted and WorkerState.LOADING not in states
        to_start, next_at = self._growth.decide(now, len(states), is_short, self._limits.workers)
        if self._start_failure.needs_try and self._growth.not_before <= now:
            to_start = max(to_start, 1)
        for _ in range(to_start):
            self._start(settings)
        return next_at

    def _grow_shared(self, now: float, settings: WorkerSettings) -> float:
        if not self.demand.shared:
            return inf
        active, limits = self._active_shared(), self._limits
        if any(worker.state == WorkerState.LOADING for worker in active):
            return inf
        if now < self._growth.not_before:
            return self._growth.not_before
        retired = sum(worker.is_retired for worker in self._shared)
        for _ in range(shared_workers_to_start(len(active), retired, limits.shared_workers)):
            slots, grace = limits.tasks_per_worker, limits.shutdown_timeout
            worker = SharedWorker(self._services, settings, slots, grace)
            self._guard.add(worker.process.pid)
            self._shared.append(worker)
        return inf

    def _start(self, settings: WorkerSettings) -> SerialWorker:
        worker = SerialWorker(self._services, settings)
        self._guard.add(worker.process.pid)
        self._serial.append(worker)
        self._start_failure.note_start(worker)
        return worker

    def _start_failed(self, now: float, problem: str) -> None:
        self._growth.not_before = now + _RETRY_SECONDS
        self._start_failure.note_failure(problem)
        self._on_error(problem)

    def _is_too_large(self, process: WorkerProcess) -> bool:
        most = self._limits.max_worker_memory
        return bool(most and process.memory() > most)
