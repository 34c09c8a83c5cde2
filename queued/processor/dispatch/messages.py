"""What a turn is asked, and what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from queued.config.settings import ScheduleSettings
from queued.model.batch import Batch, LaneResult, StatusChange, TaskUpdate
from queued.model.rules import Rules
from queued.store.coordination.processors import ProcessorRow
from queued.store.coordination.schedules import Tick
from queued.store.tasks.recording import Finished


@dataclass(frozen=True)
class DispatchSettings:
    """What a reload can change."""

    rules: Rules
    batch_size: int
    schedules: Mapping[str, ScheduleSettings] = field(default_factory=dict)


@dataclass
class CycleRequest:
    setup: DispatchSettings
    reports: Sequence[LaneResult] = ()
    notes: Sequence[TaskUpdate] = ()
    # How many batches can start now, and how many tasks in all.
    slots: int = 0
    budget: int | None = None
    # There may be work that the last search did not see.
    woken: bool = False
    # Nothing more will start, so no lane is kept.
    closing: bool = False
    skip_delay: bool = False
    peers: Sequence[ProcessorRow] = ()


@dataclass
class CycleResult:
    demand: CycleRequest
    now: float
    # The database's clock minus the monotonic one.
    clock_offset: float
    batches: list[Batch] = field(default_factory=list)
    finished: list[Finished] = field(default_factory=list)
    endings: list[StatusChange] = field(default_factory=list)
    ticks: dict[str, Tick] = field(default_factory=dict)
    to_stop: set[int] = field(default_factory=set)
    promoted: bool = False
    # On the database's clock: when time alone calls for another turn.
    next_at: float = float("inf")
    # The search is not over, so a free worker calls for another turn.
    searching: bool = False
    throttled: bool = False
    # Outcomes wait for rows that someone else has locked.
    deferring: bool = False
    # Found to be committed only later, so its batches may no longer be fit to start.
    late: bool = False

    def due_by(self, *instants: float | None) -> None:
        self.next_at = min([self.next_at, *(at for at in instants if at is not None)])
