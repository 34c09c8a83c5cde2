"""Packs candidate tasks into batches of about 10 ms of work, so that quick tasks share a commit."""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass, field
from math import ceil

from queued.domain.batch import (
    BATCH_BYTES,
    BATCH_SECONDS,
    ORDINARY,
    SHARED_BYTES,
    Lane,
    WorkerKind,
)
from queued.domain.execution import CHILDREN_HOOK, CLEANUP, Policy, TaskRow
from queued.domain.retry import is_last_trial
from queued.domain.rules import Rules
from queued.domain.waiting import Block, chunk_block
from queued.processor.dispatch.chunking import Chunk, gather
from queued.processor.dispatch.cycle import Packed
from queued.processor.dispatch.limiter import Limiter
from queued.processor.dispatch.sizer import BatchSizer
from queued.store.tasks.claiming import Chosen

# Behind others in a batch, a task this close to its deadline could start after it.
_NEAR_DEADLINE = 1.0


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
    limiter: Limiter
    # See `claiming.prepare`.
    prepare: Callable[[TaskRow], TaskRow | None]
    # The pools for which more categories are waiting than were taken.
    have_more: Container[WorkerKind] = ()
    # False if no chunk is to wait for further tasks.
    may_wait: bool = True

    def __post_init__(self) -> None:
        self._batches: dict[WorkerKind, list[Chosen]] = {kind: [] for kind in self.room}
        self._lanes: dict[Lane, WorkerKind] = {}
        self._open: list[_OpenBatch] = []
        self._shared_bytes = 0
        self._needs_retry = False
        self._wants_more_rows = False
        self._filling: dict[str, Block] = {}
        self._in_chunks: set[Lane] = set()
        self._full_chunks: set[Hashable] = set()

    def pack(
        self, seats: dict[str, list[Lane]], fronts: dict[str, list[TaskRow]], depth: int
    ) -> Packed:
        """Give each category's tasks to workers in turn. `depth` tasks were read for each seat."""
        unserved = {}
        chunks: dict[str, list[Chunk]] = defaultdict(list)
        if self.rules.has_chunks:
            for chunk in gather(self.rules, seats, fronts, self.limiter.names, self.budget):
                for (name, _), _ in chunk.lanes:
                    chunks[name].append(chunk)
        placed: dict[Chunk, int | None] = {}
        for name, held in seats.items():
            if not (rows := fronts.get(name)):
                continue
            if name in chunks:
                are_many = 2 * len(chunks) >= len(fronts)
                placed |= {
                    c: self._place_chunk(c, are_many) for c in chunks[name] if c not in placed
                }
                count = placed[chunks[name][0]]
            else:
                count = self._share_out(held, rows, depth)
            if count is None:
                unserved[name] = self._kind_of(rows[0], self.rules.policy_for(rows[0]))
        if self.rules.has_chunks:
            lanes_used = max((len(each.lanes) for each in placed), default=1)
            for kind in {kind for kind in unserved.values() if not self.room[kind]}:
                self.sizer.take_fewer_lanes(kind, lanes_used)
        room_left = self.room if self.budget > 0 else dict.fromkeys(self.room, 0)
        wants_more_lanes = self.budget > 0 and bool(self.room[ORDINARY] or self._open)
        chosen = self._batches, self._lanes, unserved, self._needs_retry
        return Packed(
            *chosen,
            room_left,
            wants_more_lanes,
            self._wants_more_rows,
            self._filling,
            self._in_chunks,
        )

    def _place_chunk(self, chunk: Chunk, are_many: bool) -> int | None:
        """Give a chunk to a worker, unless it can get fuller. Returns what `_place` does.

        `are_many` says that most of the lanes that were taken had tasks for chunks.
        """
        kind = self._kind_of(chunk.first, chunk.policy)
        if not self.room[kind] or self.budget < chunk.count:
            return None
        if not chunk.is_full:
            is_rest = chunk.key in self._full_chunks
            if kind in self.have_more and (
                (are_many and self.sizer.take_more_lanes(kind, chunk.most)) or is_rest
            ):
                return None
            if self.may_wait and (until := chunk.due_at) > self.now:
                for (name, _), rows in chunk.lanes:
                    self._filling[name] = chunk_block(rows[0], chunk.most, until)
                return 0
        (first_lane, first_rows), *others = chunk.lanes
        names = [name for (name, _), _ in others]
        if not self._place_alone(kind, first_lane, first_rows[0], chunk.policy, names):
            return 0
        chosen = self._batches[kind][-1]
        chosen[0][1].extend(first_rows[1:])
        chosen += others
        self._in_chunks.update(lane for lane, _ in others)
        self._lanes |= {lane: kind for lane, _ in others}
        self.budget -= chunk.count - 1
        self._note_bytes(kind, chunk.size - chunk.first.size)
        if chunk.is_full:
            self._full_chunks.add(chunk.key)
        return chunk.count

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

    def _place_alone(
        self, kind: WorkerKind, lane: Lane, row: TaskRow, policy: Policy, others: Sequence[str] = ()
    ) -> int:
        is_overdue = row.deadline is not None and row.deadline <= self.now
        if is_overdue and row.phase != CLEANUP:
            self._needs_retry = True
            return 0
        if policy.limit and not self.limiter.take(policy.limit, lane, row.is_trial, others):
            return 0
        if (prepared := self.prepare(row)) is None:
            self._needs_retry = True
            return 0
        self._batches[kind].append([(lane, [prepared])])
        self._lanes[lane] = kind
        self.budget -= 1
        self.room[kind] -= 1
        self._note_bytes(kind, row.size)
        return 1

    def _note_bytes(self, kind: WorkerKind, size: int) -> None:
        if kind is not ORDINARY:
            self._shared_bytes += size
            if self._shared_bytes >= SHARED_BYTES:
                self.room[kind] = 0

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
                if policy.limit != limit and self.limiter.have_permits([*limit, *policy.limit]):
                    break
            if count and (
                seconds > batch.seconds
                or row.size > batch.size
                or (policy.shared and self._kind_of(row, policy) is not ORDINARY)
                or row.parent_id != first.parent_id
                or not row.is_plain(policy)
                or policy.chunk
                or self._has_no_start_to_spare(row, policy)
            ):
                break
            if policy.limit and not self.limiter.take(policy.limit, lane, row.is_trial):
                break
            count += 1
            batch.seconds -= seconds
            batch.size -= row.size
        batch.tasks -= count
        return rows[:count]
