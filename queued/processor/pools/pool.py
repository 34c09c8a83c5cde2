"""Gives each kind of worker a pool, which hands batches out and decides when to grow."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from math import inf
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

from queued.config.settings import ProcessorSettings
from queued.domain.batch import Batch
from queued.processor.pools.handle import PoolServices, WorkerHandle, WorkerState
from queued.processor.pools.serial import SerialWorker
from queued.processor.pools.shared import SharedWorker
from queued.processor.pools.timeouts import StopConditions
from queued.worker.protocol import TransactionTicket, WorkerSettings

_SATURATION_SECONDS = 0.03
_GROWTH_FACTOR = 4
# For each of `shared_workers`, this many retired ones may still be finishing their tasks.
_RETIRED_PER_WORKER = 2

Worker = TypeVar("Worker", bound=WorkerHandle)


class Terms(NamedTuple):
    """Holds what a pool needs to start batches, besides the batches."""

    conditions: StopConditions
    # It returns what the worker of a transactional task needs to store its own success.
    ticket_for: Callable[[Batch], TransactionTicket | None]


class Pool(ABC, Generic[Worker]):
    """Holds the workers of one kind. Only those that have the present settings get work."""

    def __init__(self) -> None:
        self.workers: list[Worker] = []
        self.settings: WorkerSettings | None = None
        self.limits = ProcessorSettings.model_construct()
        # The latest cycle has left tasks waiting for this pool.
        self.is_short = False

    @property
    def running(self) -> int:
        return sum(worker.running for worker in self.workers)

    @abstractmethod
    def room(self) -> int:
        """Return how many batches can start now."""

    @abstractmethod
    def submit(self, batches: Sequence[Batch], terms: Terms) -> Sequence[Batch]:
        """Start batches, and return those for which there is no room."""

    @abstractmethod
    def workers_to_start(self, now: float, not_before: float) -> tuple[int, float]:
        """Return how many workers to start now, and when to ask again."""

    @abstractmethod
    def new_worker(self, services: PoolServices, settings: WorkerSettings) -> Worker:
        """Start a worker. The caller adds it to `workers`."""


class OrdinaryPool(Pool[SerialWorker]):
    """Gives each batch a worker of its own."""

    def __init__(self) -> None:
        super().__init__()
        self._growth = GrowthRule()

    def room(self) -> int:
        return max(0, min(len(self._idle()), self.limits.workers - self.running))

    def submit(self, batches: Sequence[Batch], terms: Terms) -> Sequence[Batch]:
        room = self.room()
        for worker, batch in zip(self._idle(), batches[:room], strict=False):
            worker.run(batch, terms.ticket_for(batch))
        return batches[room:]

    def workers_to_start(self, now: float, not_before: float) -> tuple[int, float]:
        states = [worker.state for worker in self.workers if not worker.is_ending]
        # Workers that wait for a distant database are idle, although tasks wait for them.
        is_wanted = self.is_short or WorkerState.IDLE not in states
        is_short = is_wanted and WorkerState.LOADING not in states
        return self._growth.decide(now, len(states), is_short, self.limits.workers, not_before)

    def new_worker(self, services: PoolServices, settings: WorkerSettings) -> SerialWorker:
        return SerialWorker(services, settings)

    def _idle(self) -> list[SerialWorker]:
        idle = WorkerState.IDLE
        return [
            each for each in self.workers if each.state is idle and each.settings is self.settings
        ]


class SharedPool(Pool[SharedWorker]):
    """Spreads tasks evenly over its workers' slots. Each batch has one task."""

    def room(self) -> int:
        return sum(worker.free_slots for worker in self._active())

    def submit(self, batches: Sequence[Batch], terms: Terms) -> Sequence[Batch]:
        workers = sorted(self._active(), key=attrgetter("free_slots"))
        for index, worker in enumerate(workers):
            free_after = sum(each.free_slots for each in workers[index:]) - len(batches)
            count = worker.free_slots - max(0, free_after) // (len(workers) - index)
            if count > 0 and batches:
                worker.run([claim for (claim,) in batches[:count]], terms.conditions)
                batches = batches[count:]
        return batches

    def workers_to_start(self, now: float, not_before: float) -> tuple[int, float]:
        active = self._active() if self.is_short else []
        if not self.is_short or any(worker.state == WorkerState.LOADING for worker in active):
            return 0, inf
        if now < not_before:
            return 0, not_before
        retired = sum(worker.is_retired for worker in self.workers)
        return shared_workers_to_start(len(active), retired, self.limits.shared_workers), inf

    def new_worker(self, services: PoolServices, settings: WorkerSettings) -> SharedWorker:
        slots, grace = self.limits.tasks_per_worker, self.limits.shutdown_timeout
        return SharedWorker(services, settings, slots, grace)

    def _active(self) -> list[SharedWorker]:
        return [
            worker
            for worker in self.workers
            if worker.settings is self.settings and not (worker.is_retired or worker.is_ending)
        ]


def shared_workers_to_start(active: int, retired: int, size: int) -> int:
    """Return how many shared workers to add when no slot is free. Their number doubles."""
    room = min(size - active, size * (1 + _RETIRED_PER_WORKER) - active - retired)
    return max(0, min(max(1, active), room))


class GrowthRule:
    """Decides when to start more ordinary workers: when none has been to spare for a while.

    The first two start without delay, so that one runs while the other waits for the database.
    """

    def __init__(self) -> None:
        self._decided_at = 0.0
        self._is_saturated = False
        # It rises while no worker is to spare, and falls towards 0 while one is.
        self._saturated_seconds = 0.0

    def decide(
        self, now: float, workers: int, is_short: bool, size: int, not_before: float = 0.0
    ) -> tuple[int, float]:
        """Return how many workers to start now, and when to decide again."""
        elapsed = now - self._decided_at
        self._decided_at = now
        change = elapsed if self._is_saturated else -elapsed
        self._saturated_seconds = max(0, self._saturated_seconds + change)
        self._is_saturated = is_short and workers < size
        if not self._is_saturated:
            return 0, inf
        wait = _SATURATION_SECONDS - self._saturated_seconds if workers >= 2 else 0
        start_at = max(now + wait, not_before)
        if start_at > now:
            return 0, start_at
        self._saturated_seconds = 0
        self._is_saturated = False
        wanted = workers * _GROWTH_FACTOR if workers >= 2 else workers + 1
        return min(size, wanted) - workers, inf
