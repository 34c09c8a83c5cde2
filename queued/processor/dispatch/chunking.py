"""Gathers the tasks of services with `chunk` from the fronts of a cycle's categories."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from math import ceil

from queued.domain import chunks
from queued.domain.batch import Lane, WorkerKind
from queued.domain.execution import Policy, TaskRow
from queued.domain.rules import Rules
from queued.store.categories.fronts import Rows
from queued.store.tasks.claiming import Chosen


@dataclass(eq=False)
class Chunk:
    """Holds tasks that could share a call, lane by lane."""

    # What they all agree in.
    key: Hashable
    policy: Policy
    most: int
    lanes: Chosen = field(default_factory=list)
    count: int = 0
    size: int = 0
    is_full: bool = False

    @property
    def first(self) -> TaskRow:
        return self.lanes[0][1][0]

    @property
    def due_at(self) -> float:
        """Return when it stops waiting to be full. Tasks that have had a trial wait for nothing."""
        rows = [row for _, each in self.lanes for row in each]
        has_waited = any(row.number_of_trials > (row.trials_before or 0) for row in rows)
        return 0 if has_waited else min(row.due for row in rows) + self.policy.chunk_wait


def gather(
    rules: Rules,
    seats: Mapping[str, Sequence[Lane]],
    fronts: Rows,
    allowances_of: Callable[[Sequence[str], str], Hashable],
    budget: float,
) -> list[Chunk]:
    """Divide the categories whose first task goes in a chunk among chunks, in their order."""
    found: list[Chunk] = []
    filling: dict[Hashable, Chunk] = {}
    for name, held in seats.items():
        rows = fronts.get(name, [])
        for lane in held:
            policy = rules.policy_for(rows[0]) if rows else None
            if policy is None or not chunks.is_chunked(rows[0], policy):
                break
            likeness = _likeness(rows[0], policy)
            key = likeness, policy, allowances_of(policy.limit, name)
            chunk = filling.get(key)
            if chunk and chunk.size + rows[0].size > chunks.CHUNK_BYTES:
                chunk.is_full = True
            if chunk is None or chunk.is_full:
                most = min(chunks.largest_for(rows[0], policy), max(1, budget))
                chunk = filling[key] = Chunk(key, policy, int(most))
                found.append(chunk)
            rows = rows[_fill(chunk, lane, rows, likeness) :]
    return found


def deeper_reads(
    rules: Rules, fronts: Rows, depths: Mapping[str, int], room: Mapping[WorkerKind, int]
) -> dict[str, int]:
    """Say how many tasks to read of the categories that may have more for chunks that have room."""
    counts: Counter[str] = Counter()
    cut_short: dict[str, list[str]] = {}
    for name, rows in fronts.items():
        if rows and chunks.is_chunked(rows[0], rules.policy_for(rows[0])):
            counts[rows[0].model] += len(rows)
            if len(rows) >= depths[name] and rows[-1].model == rows[0].model:
                cut_short.setdefault(rows[0].model, []).append(name)
    deeper: dict[str, int] = {}
    for model, names in cut_short.items():
        policy = rules.policy_in(model, names[0])
        size = policy.chunk or 1
        lanes = sum(rules.category(name).concurrency for name in names)
        wanted = size * min(room.get(WorkerKind.of(policy), sum(room.values())), lanes)
        if counts[model] < wanted:
            depth = min(size, ceil(wanted / lanes))
            deeper |= {name: depth for name in names if depth > depths[name]}
    return deeper


def _likeness(row: TaskRow, policy: Policy) -> Hashable:
    return row.model, row.phase, row.timeout, row.run_alone, chunks.largest_for(row, policy)


def _fill(chunk: Chunk, lane: Lane, rows: list[TaskRow], likeness: Hashable) -> int:
    """Add a lane's first task, and its neighbours as far as they are alike. Return how many."""
    first, count = rows[0], 0
    for row in rows[: chunk.most - chunk.count]:
        is_neighbour = row.parent_id == first.parent_id and bool(row.holds) == bool(first.holds)
        if count and not (is_neighbour and _likeness(row, chunk.policy) == likeness):
            break
        if count and chunk.size + row.size > chunks.CHUNK_BYTES:
            chunk.is_full = True
            break
        count += 1
        chunk.size += row.size
    chunk.lanes.append((lane, rows[:count]))
    chunk.count += count
    chunk.is_full |= chunk.count >= chunk.most
    return count
