"""Remembers why workers cannot start, until one has started again."""

from collections.abc import Iterable

from queued.processor.pools.handle import WorkerHandle, WorkerState
from queued.reports.types import Problem
from queued.worker.protocol import WorkerSettings


class StartFailure:
    """Holds the cause of the last failed start. A worker that starts later and loads clears it."""

    def __init__(self) -> None:
        self._cause: str | None = None
        self._next_try: WorkerHandle | None = None

    @property
    def needs_try(self) -> bool:
        """Tell whether a worker must be started, even with no work, to see if the cause is gone."""
        return self._cause is not None and (self._next_try is None or self._next_try.is_ending)

    def note_failure(self, cause: str) -> None:
        self._cause = cause.removeprefix("cannot start a worker: ")
        self._next_try = None

    def note_start(self, worker: WorkerHandle) -> None:
        if self._cause is not None:
            self._next_try = worker

    def problems(
        self, workers: Iterable[WorkerHandle], settings: WorkerSettings | None
    ) -> list[Problem]:
        """Return what keeps workers with these settings from starting, if anything does."""
        tried = self._next_try
        if tried and tried.declared is not None and tried.settings is settings:
            self._cause = self._next_try = None
        cause = self._cause
        for worker in workers:
            if worker.state == WorkerState.LOADING and worker.settings is settings:
                cause = cause or worker.stuck_at
        return [Problem("worker", f"cannot start a worker: {cause}")] if cause else []
