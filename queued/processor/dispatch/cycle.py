"""Describes a dispatch cycle: what it is asked to do, what it has so far, and what it returns."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from queued.domain.batch import Batch, Lane, StatusChange, WorkerKind
from queued.domain.execution import Outcome, TaskRow
from queued.domain.limit import Limit
from queued.domain.waiting import Block
from queued.processor.dispatch.contention import LockContention
from queued.processor.dispatch.owned_lanes import OwnedLanes
from queued.processor.dispatch.survey import Survey
from queued.processor.results import Unstored
from queued.processor.settings import Settings
from queued.store.horizons import Horizons
from queued.store.processors.leases import ProcessorRow
from queued.store.processors.snapshot import QueueSnapshot
from queued.store.schedules import Tick
from queued.store.tasks.claiming import Chosen
from queued.store.transaction import Transaction


@dataclass(frozen=True)
class CycleRequest:
    """Gives a cycle the results to store, and says how much new work can start."""

    settings: Settings
    # The other processors that are alive.
    peers: Sequence[ProcessorRow]
    unstored: Unstored = field(default_factory=lambda: Unstored({}, {}))
    # How many batches each pool can start now, if any, and how many tasks may start in all.
    room: Mapping[WorkerKind, int] = field(default_factory=dict)
    max_tasks: int | None = None
    # There may be work that the last search did not see.
    woken: bool = False
    # How often peers have announced that they give categories away.
    offers_heard: int = 0
    # The caller stops when nothing is left, so it must learn that soon and for certain.
    until_empty: bool = False
    # Nothing more will start, so no lane is kept and no schedule fires.
    closing: bool = False


@dataclass
class Applied:
    """Says what some steps have changed."""

    # The plain tasks that became Complete. They are many, so each stays as it was reported.
    completed: list[tuple[TaskRow, Outcome]] = field(default_factory=list)
    # Every other change of status that is worth a report.
    changes: list[StatusChange] = field(default_factory=list)
    ticks: dict[str, Tick] = field(default_factory=dict)
    # The tasks that may have become ready in any other way.
    ready: list[int] = field(default_factory=list)
    # There is more to do than one cycle takes.
    has_more: bool = False

    @property
    def has_moved(self) -> bool:
        """Tell whether it has done more than complete plain tasks."""
        return bool(self.changes or self.ticks or self.ready)

    def add(self, other: "Applied") -> None:
        self.completed += other.completed
        self.changes += other.changes
        self.ticks |= other.ticks
        self.ready += other.ready
        self.has_more |= other.has_more


class Packed(NamedTuple):
    """Holds the tasks that were chosen, and says why other categories got nothing."""

    batches: dict[WorkerKind, list[Chosen]]
    # The lanes that got tasks, each with the kind of worker.
    lanes: dict[Lane, WorkerKind]
    # These have a task that found no room, and need this kind of worker.
    unserved: dict[str, WorkerKind]
    # A first task needed something other than a start, so its category needs another look.
    needs_retry: bool
    room_left: dict[WorkerKind, int]
    # An ordinary batch could have taken more lanes, or more tasks of a lane than were read.
    wants_more_lanes: bool
    wants_more_rows: bool
    # The categories that wait for a chunk to fill, and the lanes that follow a chunk's first.
    filling: dict[str, Block]
    in_chunks: set[Lane]


class Stalled(NamedTuple):
    """Lists what the database refuses to change, which cycles therefore pass."""

    # The ids of tasks, and the names of schedules.
    tasks: Set[int] = frozenset()
    schedules: Set[str] = frozenset()
    categories: Set[str] = frozenset()
    # The lanes whose task's end cannot be stored, and which stay busy.
    lanes: Set[tuple[str, int]] = frozenset()


@dataclass
class Cycle:
    """Holds one cycle's transaction, and what its steps pass on to the later ones."""

    transaction: Transaction
    # It is read again after each step that may have changed it.
    snapshot: QueueSnapshot
    horizons: Horizons
    survey: Survey
    request: CycleRequest
    # A copy, which counts once the cycle has committed.
    lanes: OwnedLanes
    contention: LockContention
    stalled: Stalled
    # The monotonic time at which the database's clock showed `transaction.now`.
    began: float
    # The quickest exchange with the database so far.
    round_trip: float
    # The limits, with the values that were set for them at run time.
    limits: Mapping[str, Limit] = field(default_factory=dict)
    # All of the request's results and updates, but those that touch a row that someone has locked.
    stored: Unstored = field(default_factory=lambda: Unstored({}, {}))
    applied: Applied = field(default_factory=Applied)
    # The tasks that it is about to start, and the categories whose tasks it unparks.
    chosen: Packed | None = None
    released: Set[str] = frozenset()

    def touched(self) -> set[int]:
        """Return the tasks that its steps may have made ready, other than new ones."""
        firsts = (result.claim.rows[0] for result in self.stored.results.values())
        ancestors = {each for row in firsts for each in (row.parent_id, row.root_id) if each}
        return {*self.applied.ready, *(change.id for change in self.applied.changes), *ancestors}

    def monotonic(self, instant: float | None) -> float:
        """Convert a time on the database's clock. None is never."""
        return float("inf") if instant is None else instant - self.transaction.now + self.began


class Outlook(NamedTuple):
    """Says what calls for the next cycle, besides a result or a wake-up."""

    # When time alone does, on the monotonic clock.
    next_at: float
    # The search for work is not over, and some room was left.
    searching: bool
    # The pools that had no room for tasks that could start.
    short: Set[WorkerKind]
    # Tasks wait for a limit or for a peer to take their category. Only `until_empty` asks.
    throttled: bool


@dataclass(frozen=True)
class CycleResult:
    """Says what a cycle has committed, and when the next one is needed."""

    request: CycleRequest
    stored: Unstored
    applied: Applied
    batches: Mapping[WorkerKind, Sequence[Batch]]
    # The running tasks that have been cancelled.
    cancelled: Set[int]
    outlook: Outlook
    # The database's clock minus the monotonic one, and the quickest exchange with it so far.
    clock_offset: float
    round_trip: float
    # How long it took, up to its commit.
    seconds: float
    # Its commit was confirmed only later, so its batches may no longer be fit to start.
    recovered: bool = False
