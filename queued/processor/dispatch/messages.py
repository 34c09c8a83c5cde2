"""Describes what a dispatch cycle is asked to do, and what it has done."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field

from queued.domain.batch import Batch, LaneClaim, StatusChange
from queued.domain.execution import Outcome, TaskRow
from queued.processor.results import Unstored
from queued.processor.settings import Settings
from queued.store.processors.leases import ProcessorRow
from queued.store.schedules import Tick


@dataclass(frozen=True)
class CycleRequest:
    """Gives a cycle the results to store, and says how much new work can start."""

    settings: Settings
    # The other processors that are alive.
    peers: Sequence[ProcessorRow]
    unstored: Unstored = field(default_factory=lambda: Unstored({}, {}))
    # How many batches can start now, how many shared tasks, and how many tasks in all.
    capacity: int = 0
    slots: int = 0
    max_tasks: int | None = None
    # There may be work that the last search did not see.
    woken: bool = False
    # Nothing more will start, so no lane is kept and no schedule fires.
    closing: bool = False
    # For tests: the next delayed task becomes due at once.
    skip_delay: bool = False


@dataclass(frozen=True)
class CycleResult:
    """Says what a cycle has committed, and when the next one is needed."""

    request: CycleRequest
    # The database's clock minus the monotonic one.
    clock_offset: float
    # All of the request's results and updates, but those that touch a row that someone has locked.
    stored: Unstored
    completed: Sequence[tuple[TaskRow, Outcome]]
    changes: Sequence[StatusChange]
    ticks: Mapping[str, Tick]
    batches: Sequence[Batch]
    # The claims for shared workers. Each has one task, and takes one slot.
    shared: Sequence[LaneClaim]
    # The running tasks that have been cancelled.
    cancelled: Set[int]
    # Whether it made delayed tasks ready.
    promoted: bool
    # On the monotonic clock: when time alone calls for another cycle.
    next_at: float
    # The search for work is not over, and some capacity was left.
    searching: bool
    # Tasks were left waiting for an ordinary worker, or for a slot in a shared one.
    starved: bool
    wants_slots: bool
    # Tasks wait for a limit, for a peer to take their category, or for a paused search.
    throttled: bool
    # How long its first exchange with the database took.
    round_trip: float = 0.0
    # Its commit was confirmed only later, so its batches may no longer be fit to start.
    recovered: bool = False
