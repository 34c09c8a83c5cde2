"""Packs candidate tasks into batches of about 10 ms of work, so that quick tasks share a commit."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from math import ceil
from typing import NamedTuple

from queued.domain.batch import (
    BATCH_BYTES,
    BATCH_SECONDS,
    ORDINARY,
    SHARED_BYTES,
    Lane,
    LaneResult,
    WorkerKind,
)
from queued.domain.execution import CHILDREN_HOOK, CLEANUP, Policy, TaskRow
from queued.domain.retry import is_last_trial
from queued.domain.rules import Rules
from queued.store.tasks.claiming import Chosen

# What a worker spends on a task that does nothing.
_OVERHEAD = 5e-6
# Batches grow by this factor per cycle, and shrink at once.
_GROWTH = 4
# Behind others in a batch, a task this close to its deadline could start after it.
_NEAR_DEADLINE = 1.0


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


class BatchSizer:
    """Learns from recent cycles how long tasks take, and how many to read to fill a batch."""

    def __init__(self) -> None:
        # How many lanes it takes to fill one batch, and how many tasks to read in each.
        self._lanes_per_batch = 1
        self._rows_per_lane = 1
        self._seconds: dict[str, float] = {}

    def seconds(self, model: str) -> float:
        """Return the time to expect for a task. An unknown service fills a batch by itself."""
        return self._seconds.get(model, BATCH_SECONDS)

    def lanes_to_take(self, kind: WorkerKind, room: int) -> int:
        return room * self._lanes_per_batch if kind is ORDINARY else room

    def rows_to_read(self, lane_count: int, capacity: int, batch_size: int) -> int:
        """Return how many tasks to read per lane: in all, at most twice what the batches hold."""
        share = ceil(2 * batch_size * capacity / lane_count)
        return max(1, min(self._rows_per_lane, batch_size, share))

    def learn_durations(self, results: Iterable[LaneResult], services: Container[str]) -> None:
        durations: dict[str, list[float]] = defaultdict(list)
        floors: dict[str, float] = {}
        for _, started, outcomes, unstarted, _ in results:
            for row, outcome in zip(started, outcomes):  # noqa: B905 (a keyword makes zip slow)
                durations[row.model].append(outcome.duration)
            if started and unstarted:
                # A failure or new children cut the claim short, so claiming more was a waste.
                floors[started[-1].model] = BATCH_SECONDS / len(started)
        for model, seen in durations.items():
            if model in services:
                mean = sum(seen) / len(seen) + _OVERHEAD
                expected = max(mean, self.seconds(model) / _GROWTH, floors.get(model, 0))
                self._seconds[model] = min(expected, BATCH_SECONDS)

    def learn_shape(self, packed: Packed, capacity: int, batch_size: int, *, more: bool) -> None:
        """Adjust how much is read to how much was used. `more` says if other categories wait."""
        sizes = [len(rows) for batch in packed.batches[ORDINARY] for _, rows in batch]
        is_short = ORDINARY in packed.unserved.values()
        if packed.wants_more_lanes and more:
            self._lanes_per_batch = min(self._lanes_per_batch * 2, batch_size)
        elif is_short and not packed.wants_more_lanes:
            self._lanes_per_batch = max(ceil(len(sizes) / capacity), self._lanes_per_batch // 2, 1)
        if packed.wants_more_rows:
            self._rows_per_lane = min(self._rows_per_lane * _GROWTH, batch_size)
        elif sizes:
            self._rows_per_lane = max(*sizes, self._rows_per_lane // 2)


@dataclass(slots=True)
class _OpenBatch:
    """Holds a batch that is being filled, with the room that is left in it."""

    tasks: int
    seconds: float = BATCH_SECONDS
    size: int = BATCH_BYTES
    chosen: Chosen = field(default_factory=list)


@dataclass
class BatchBuilder:
    """Builds the batches of one cycle. Every free worker gets one before any gets two lanes."""

    rules: Rules
    now: float
    sizer: BatchSizer
    # How many batches each pool can start. It is used up.
    room: dict[WorkerKind, int]
    batch_size: int
    # How many more tasks may start in all.
    budget: float
    # See `Limiter.take`.
    allow_start: Callable[[str, Lane, bool], bool]
    # See `claiming.prepare`.
    prepare: Callable[[TaskRow], TaskRow | None]

    def __post_init__(self) -> None:
        self._batches: dict[WorkerKind, list[Chosen]] = {kind: [] for kind in self.room}
        self._lanes: dict[Lane, WorkerKind] = {}
        self._open: list[_OpenBatch] = []
        self._shared_bytes = 0
        self._needs_retry = False
        self._wants_more_rows = False

    def pack(
        self, seats: dict[str, list[Lane]], fronts: dict[str, list[TaskRow]], depth: int
    ) -> Packed:
        """Give each category's tasks to workers in turn. `depth` tasks were read for each seat."""
        unserved = {}
        for name, held in seats.items():
            rows = fronts.get(name)
            if rows and self._share_out(held, rows, depth) is None:
                unserved[name] = self._kind_of(rows[0], self.rules.policy_for(rows[0]))
        room_left = self.room if self.budget > 0 else dict.fromkeys(self.room, 0)
        wants_more_lanes = self.budget > 0 and bool(self.room[ORDINARY] or self._open)
        chosen = self._batches, self._lanes, unserved, self._needs_retry
        return Packed(*chosen, room_left, wants_more_lanes, self._wants_more_rows)

    def _share_out(self, held: Sequence[Lane], rows: list[TaskRow], depth: int) -> int | None:
        """Divide a category's tasks among its seats. Returns what `_place` does, for them all."""
        if len(held) == 1:
            return self._place(held[0], rows, depth)
        count = 0
        for index, lane in enumerate(held):
            portion = rows[count : count + ceil((len(rows) - count) / (len(held) - index))]
            taken = self._place(lane, portion, depth) if portion else 0
            if not taken:
                return count or taken
            count += taken
        return count

    def _place(self, lane: Lane, rows: list[TaskRow], depth: int) -> int | None:
        """Give a lane's first tasks to a worker. Returns how many, or None if none has room."""
        first = rows[0]
        policy = self.rules.policy_for(first)
        kind = self._kind_of(first, policy)
        if self.budget <= 0:
            return None
        if kind is not ORDINARY or self._needs_own_batch(first, policy):
            return self._place_alone(kind, lane, first, policy) if self.room[kind] else None
        batch = self._batch_for(first)
        if batch is None:
            return None
        if not (first.is_fresh or self.prepare(first)):
            self._needs_retry = True
            return 0
        taken = self._fill(batch, lane, rows, policy)
        if not taken:
            return 0
        if not batch.chosen:
            self.room[kind] -= 1
            self._batches[kind].append(batch.chosen)
            self._open.append(batch)
        batch.chosen.append((lane, taken))
        self._lanes[lane] = kind
        self.budget -= len(taken)
        if batch.tasks <= 0 or batch.seconds < self.sizer.seconds(taken[-1].model):
            self._open = [other for other in self._open if other is not batch]
        elif len(taken) >= depth:
            self._wants_more_rows = True
        return len(taken)

    def _place_alone(self, kind: WorkerKind, lane: Lane, row: TaskRow, policy: Policy) -> int:
        is_overdue = row.deadline is not None and row.deadline <= self.now
        if is_overdue and row.phase != CLEANUP:
            self._needs_retry = True
            return 0
        if policy.limit and not self.allow_start(policy.limit, lane, row.is_trial):
            return 0
        if (prepared := self.prepare(row)) is None:
            self._needs_retry = True
            return 0
        self._batches[kind].append([(lane, [prepared])])
        self._lanes[lane] = kind
        self.budget -= 1
        self.room[kind] -= 1
        if kind is not ORDINARY:
            self._shared_bytes += row.size
            if self._shared_bytes >= SHARED_BYTES:
                self.room[kind] = 0
        return 1

    def _kind_of(self, row: TaskRow, policy: Policy) -> WorkerKind:
        if not policy.shared or row.run_alone or len(self.room) == 1:
            return ORDINARY
        return WorkerKind.of(policy)

    def _batch_for(self, row: TaskRow) -> _OpenBatch | None:
        """Return a new batch while a worker is free, else an open one with room for the task."""
        if self.room[ORDINARY]:
            return _OpenBatch(self.batch_size)
        seconds = self.sizer.seconds(row.model)
        for batch in self._open:
            if seconds <= batch.seconds and row.size <= batch.size:
                return batch
        return None

    def _needs_own_batch(self, row: TaskRow, policy: Policy) -> bool:
        """Tell whether a task must have a commit to itself. A crash counts a whole batch."""
        is_hook = row.step == CHILDREN_HOOK and row.finished is None
        return not (row.is_fresh or is_hook) or self._has_no_start_to_spare(row, policy)

    def _has_no_start_to_spare(self, row: TaskRow, policy: Policy) -> bool:
        """Tell whether a task is on its last trial, or close to its deadline."""
        trial = row.number_of_trials + 1 - (row.trials_before or 0)
        if is_last_trial(trial, row.allowed_trials(policy)):
            return True
        return row.deadline is not None and row.deadline < self.now + _NEAR_DEADLINE

    def _fill(
        self, batch: _OpenBatch, lane: Lane, rows: list[TaskRow], policy: Policy
    ) -> list[TaskRow]:
        """Take a lane's first task, and if it is plain, the plain ones after it that fit."""
        first = rows[0]
        model = first.model
        seconds = self.sizer.seconds(model)
        most = int(min(batch.tasks, self.budget)) if first.is_plain(policy) else 1
        count = 0
        for row in rows[:most]:
            if row.model != model:
                model = row.model
                seconds = self.sizer.seconds(model)
                limit, was_transactional = policy.limit, policy.transactional
                policy = self.rules.policy_for(row)
                # After a crash, a task must not repeat behind a later one that has committed.
                if policy.transactional != was_transactional:
                    break
                # A lane has one permit, and has it for as long as its claim lasts.
                if policy.limit != limit and any(
                    map(self.rules.limits_running, (limit, policy.limit))
                ):
                    break
            if count and (
                seconds > batch.seconds
                or row.size > batch.size
                or (policy.shared and self._kind_of(row, policy) is not ORDINARY)
                or row.parent_id != first.parent_id
                or not row.is_plain(policy)
                or self._has_no_start_to_spare(row, policy)
            ):
                break
            if policy.limit and not self.allow_start(policy.limit, lane, row.is_trial):
                break
            count += 1
            batch.seconds -= seconds
            batch.size -= row.size
        batch.tasks -= count
        return rows[:count]
