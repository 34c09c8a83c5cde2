"""Starting workers as they are needed, and replacing them."""

import contextlib
from collections.abc import Callable
from math import inf
from typing import Any

from queued.model import execution
from queued.processor.event_loop import EventLoop
from queued.processor.pool.guard import GuardProcess
from queued.processor.pool.handle import Desk, WorkerHandle, WorkerState

Settings = dict[str, Any]

_RETRY_SECONDS = 5.0
_STRAIN_SECONDS = 0.03
_GROWTH = 4


class Pool:
    def __init__(
        self, loop: EventLoop, desk: Desk, guard: GuardProcess, complain: Callable[[str], None]
    ) -> None:
        """`complain` is told why a worker could not be started."""
        self.size = 0
        self._loop = loop
        self._desk = desk
        self._guard = guard
        self._complain = complain
        self._settings: Settings | None = None
        self._workers: list[WorkerHandle] = []
        self._candidate: WorkerHandle | None = None
        self._not_before = self._looked_at = 0.0
        # How much longer all workers have lately been busy than not.
        self._strain = 0.0
        self._all_busy = False

    @property
    def idle(self) -> list[WorkerHandle]:
        current = self._settings
        found = [w for w in self._workers if w.state == WorkerState.IDLE and w.settings is current]
        return found[: max(0, self.size - self.busy)]

    @property
    def busy(self) -> int:
        return sum(worker.assignment is not None for worker in self._workers)

    @property
    def is_empty(self) -> bool:
        return not self._workers

    def try_out(self, settings: Settings) -> WorkerHandle:
        """A worker with new settings, which gets no work unless they are adopted."""
        if self._candidate:
            self._candidate.kill(execution.interrupted("replaced"))
        self._candidate = self._start(settings)
        return self._candidate

    def start_spare(self) -> None:
        """Beside the candidate, while there is nothing else to do. It is kept if that is."""
        if self._candidate:
            with contextlib.suppress(OSError):
                self._start(self._candidate.settings)

    def settle_candidate(self, *, adopt: bool) -> None:
        if adopt and self._candidate:
            self._settings, self._not_before = self._candidate.settings, 0.0
        self._candidate = None

    def check(self, now: float, *, may_grow: bool) -> float:
        """Returns when to call it again."""
        on_trial = self._candidate and self._candidate.settings
        for worker in self._workers:
            outdated = worker.settings is not self._settings and worker.settings is not on_trial
            if outdated and worker.state == WorkerState.IDLE:
                worker.dismiss()
        next_at = min((worker.check(now) for worker in self._workers), default=inf)
        return min(next_at, self._grow(now)) if may_grow else next_at

    def bury_dead(self, now: float) -> None:
        self._guard.revive()
        for worker in list(self._workers):
            if how := worker.process.ending():
                worker.bury(how)
                self._guard.remove(worker.process.pid)
                self._workers.remove(worker)
                if worker.problem and worker.settings is self._settings:
                    self._failed(now, worker.problem)

    def interrupt(self, why: str, *, idle_too: bool = False) -> None:
        for worker in self._workers:
            if idle_too or worker.assignment is not None:
                worker.kill(execution.interrupted(why))

    def disown(self) -> None:
        """Forget the tasks under way: they are another processor's now."""
        for worker in self._workers:
            worker.assignment = None

    def dismiss_all(self) -> None:
        for worker in self._workers:
            if worker.state == WorkerState.IDLE:
                worker.dismiss()
            elif worker.state != WorkerState.ENDING:
                worker.kill(execution.interrupted("the processor stopped"))

    def _grow(self, now: float) -> float:
        """Start workers when there are none to spare, and they are what limits the rate."""
        working = [worker for worker in self._workers if worker.state != WorkerState.ENDING]
        elapsed, self._looked_at = now - self._looked_at, now
        self._strain = max(0, self._strain + (elapsed if self._all_busy else -elapsed))
        self._all_busy = len(working) < self.size and all(
            w.state == WorkerState.BUSY for w in working
        )
        if self._settings is None or not self._all_busy:
            return inf
        # Two take turns with the database; quick tasks gain nothing from more.
        wait = _STRAIN_SECONDS - self._strain if len(working) >= 2 else 0
        if (start_at := max(now + wait, self._not_before)) > now:
            return start_at
        self._strain, self._all_busy = 0, False
        wanted = len(working) * _GROWTH if len(working) >= 2 else len(working) + 1
        try:
            for _ in range(min(self.size, wanted) - len(working)):
                self._start(self._settings)
        except OSError as error:
            self._failed(now, f"cannot start a worker: {error.strerror}")
            return self._not_before
        return inf

    def _start(self, settings: Settings) -> WorkerHandle:
        worker = WorkerHandle(self._loop, self._desk, settings, self._guard.lifeline)
        self._guard.add(worker.process.pid)
        self._workers.append(worker)
        return worker

    def _failed(self, now: float, problem: str) -> None:
        self._not_before = now + _RETRY_SECONDS
        self._complain(problem)
