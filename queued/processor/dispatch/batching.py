"""Packs candidate tasks into batches of about 10 ms of work, so that quick tasks share a commit."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from math import ceil
from typing import NamedTuple

from queued.model.batch import BATCH_BYTES, BATCH_SECONDS, Lane, LaneResult
from queued.model.execution import CLEANUP, TaskRow
from queued.model.retry import is_last_trial
from queued.model.rules import Policy, Rules
from queued.store.tasks.claiming import Chosen

# What a worker spends on a task that does nothing.
_OVERHEAD = 5e-6
# Batches grow by this factor per cycle, and shrink at once.
_GROWTH = 4
# Behind others in a batch, a task this close to its deadline could start after it.
_NEAR_DEADLINE = 1.0


class Packed(NamedTuple):
    """Holds the batches that were built, and says why other categories got nothing."""

    chosen: list[Chosen]
    # These have tasks that could start, but no batch had room for them.
    unserved: list[str]
    # These have nothing that can start now.
    exhausted: set[str]
    # A first task needed something other than a start, so its category needs another look.
    needs_retry: bool
    # A batch could have taken more lanes, or more tasks of a lane than were read.
    wants_more_lanes: bool
    wants_more_rows: bool


class BatchSizer:
    """Learns from recent cycles how long tasks take, and how many to read to fill a batch."""

    def __init__(self) -> None:
        # How many lanes it takes to fill one batch, and how many tasks to read in each.
        self.lanes_per_batch = 1
        self._rows_per_lane = 1
        self._seconds: dict[str, float] = {}

    def seconds(self, model: str) -> float:
        """Return the time to expect for a task. An unknown service fills a batch by itself."""
        return self._seconds.get(model, BATCH_SECONDS)

    def rows_to_read(self, lane_count: int, capacity: int, batch_size: int) -> int:
        """Return how many tasks to read per lane: in all, at most twice what the batches hold."""
        return min(self._rows_per_lane, batch_size, ceil(2 * batch_size * capacity / lane_count))

    def learn_durations(self, results: Iterable[LaneResult], services: Container[str]) -> None:
        durations: dict[str, list[float]] = defaultdict(list)
        floors: dict[str, float] = {}
        for _, started, outcomes, unstarted, _ in results:
            for row, outcome in zip(started, outcomes, strict=True):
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
        sizes = [len(rows) for batch in packed.chosen for _, rows in batch]
        if packed.unserved:
            self.lanes_per_batch = max(1, ceil(len(sizes) / capacity))
        elif packed.wants_more_lanes and more:
            self.lanes_per_batch = min(self.lanes_per_batch * 2, batch_size)
        if packed.wants_more_rows:
            self._rows_per_lane = min(self._rows_per_lane * _GROWTH, batch_size)
        elif sizes:
            self._rows_per_lane = max(*sizes, self._rows_per_lane // 2)


@dataclass(slots=True)
class _OpenBatch:
    """A batch that is being filled, with the room that is left in it."""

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
    capacity: int
    batch_size: int
    # How many more tasks may start in all.
    budget: int
    # Given a rate limit and a category, it uses up one start, or returns False.
    allow_start: Callable[[str, str], bool]
    # See `claiming.prepare`.
    prepare: Callable[[TaskRow], TaskRow | None]

    def __post_init__(self) -> None:
        self._chosen: list[Chosen] = []
        self._open: list[_OpenBatch] = []
        self._needs_retry = False
        self._wants_more_rows = False

    def pack(
        self, seats: dict[str, list[Lane]], candidates: dict[str, list[TaskRow]], depth: int
    ) -> Packed:
        """Fill the batches from each category in turn. `depth` tasks were read for each seat."""
        unserved, exhausted = [], set()
        for name, held in seats.items():
            rows = candidates.get(name, [])
            if rows and self._batch_for(rows[0]) is None:
                unserved.append(name)
            elif not self._share_out(held, rows, depth):
                exhausted.add(name)
        has_room = self.budget > 0 and (len(self._chosen) < self.capacity or bool(self._open))
        return Packed(
            self._chosen, unserved, exhausted, self._needs_retry, has_room, self._wants_more_rows
        )

    def _share_out(self, held: Sequence[Lane], rows: list[TaskRow], depth: int) -> int:
        """Divide a category's tasks among its seats, and return how many were taken."""
        count = 0
        for index, lane in enumerate(held):
            portion = rows[count : count + ceil((len(rows) - count) / (len(held) - index))]
            batch = self._batch_for(portion[0]) if portion else None
            taken = self._add(batch, lane, portion) if batch else 0
            if not batch or not taken:
                break
            self._wants_more_rows |= taken >= depth and any(each is batch for each in self._open)
            count += taken
        return count

    def _batch_for(self, row: TaskRow) -> _OpenBatch | None:
        """Return a new batch while a worker is free, else an open one with room for the task."""
        if self.budget <= 0:
            return None
        if len(self._chosen) < self.capacity:
            return _OpenBatch(self.batch_size)
        if not self._open or self._needs_own_batch(row, self.rules.policy_for(row)):
            return None
        seconds = self.sizer.seconds(row.model)
        return next((b for b in self._open if seconds <= b.seconds and row.size <= b.size), None)

    def _add(self, batch: _OpenBatch, lane: Lane, rows: list[TaskRow]) -> int:
        """Put a lane's first tasks in a batch, and return how many."""
        policy = self.rules.policy_for(rows[0])
        is_alone = self._needs_own_batch(rows[0], policy)
        taken = self._take_one(rows[0], policy) if is_alone else self._fill(batch, rows, policy)
        if not taken:
            return 0
        if not batch.chosen:
            self._chosen.append(batch.chosen)
            self._open.append(batch)
        batch.chosen.append((lane, taken))
        self.budget -= len(taken)
        if is_alone or batch.tasks <= 0 or batch.seconds < self.sizer.seconds(taken[-1].model):
            self._open = [other for other in self._open if other is not batch]
        return len(taken)

    def _needs_own_batch(self, row: TaskRow, policy: Policy) -> bool:
        """Tell whether a task must have a commit to itself. A crash counts a whole batch."""
        return policy.transactional or not row.is_fresh or self._has_no_start_to_spare(row, policy)

    def _has_no_start_to_spare(self, row: TaskRow, policy: Policy) -> bool:
        """Tell whether a task is on its last trial, or close to its deadline."""
        allowed = policy.max_executions if row.max_executions is None else row.max_executions
        if is_last_trial(row.number_of_trials + 1 - (row.trials_before or 0), allowed):
            return True
        return row.deadline is not None and row.deadline < self.now + _NEAR_DEADLINE

    def _take_one(self, row: TaskRow, policy: Policy) -> list[TaskRow]:
        is_overdue = row.deadline is not None and row.deadline <= self.now
        if is_overdue and row.phase != CLEANUP:
            self._needs_retry = True
            return []
        if policy.limit and row.is_trial and not self.allow_start(policy.limit, row.run_category):
            return []
        prepared = self.prepare(row)
        self._needs_retry |= prepared is None
        return [prepared] if prepared else []

    def _fill(self, batch: _OpenBatch, rows: list[TaskRow], policy: Policy) -> list[TaskRow]:
        """Take a lane's first task, and if it is plain, the plain ones after it that fit."""
        first = rows[0]
        model = first.model
        seconds = self.sizer.seconds(model)
        most = min(batch.tasks, self.budget) if first.is_plain(policy) else 1
        count = 0
        for row in rows[:most]:
            if row.model != model:
                model = row.model
                seconds = self.sizer.seconds(model)
                policy = self.rules.policy_for(row)
            if count and (
                seconds > batch.seconds
                or row.size > batch.size
                or row.parent_id != first.parent_id
                or not row.is_plain(policy)
                or self._has_no_start_to_spare(row, policy)
            ):
                break
            if policy.limit and not self.allow_start(policy.limit, row.run_category):
                break
            count += 1
            batch.seconds -= seconds
            batch.size -= row.size
        batch.tasks -= count
        return rows[:count]
