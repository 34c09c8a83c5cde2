"""Learns how many lanes to take, and how many tasks to read in each, to fill the free workers."""

from collections import defaultdict
from collections.abc import Iterable
from math import ceil

from queued.domain.batch import BATCH_SECONDS, ORDINARY, LaneResult, WorkerKind
from queued.domain.rules import Rules
from queued.processor.dispatch.cycle import Packed

# What a worker spends on a task that does nothing.
_OVERHEAD = 5e-6
# Batches grow by this factor per cycle, and shrink at once.
_GROWTH = 4
_MOST_LANES_FOR_CHUNKS = 2000


class BatchSizer:
    """Learns from recent cycles how long tasks take, and how many to read to fill a batch."""

    def __init__(self) -> None:
        # How many lanes it takes to fill one batch, and how many tasks to read in each.
        self._lanes_per_batch = 1
        self._rows_per_lane = 1
        self._lanes_per_chunk: dict[WorkerKind, int] = {}
        self._seconds: dict[str, float] = {}

    def seconds(self, model: str) -> float:
        """Return the time to expect for a task. An unknown service fills a batch by itself."""
        return self._seconds.get(model, BATCH_SECONDS)

    def lanes_to_take(self, kind: WorkerKind, room: int) -> int:
        per_chunk = self._lanes_per_chunk.get(kind, 1)
        for_chunks = min(room * per_chunk, max(per_chunk, _MOST_LANES_FOR_CHUNKS))
        return max(for_chunks, room * self._lanes_per_batch if kind is ORDINARY else room)

    def take_more_lanes(self, kind: WorkerKind, per_chunk: int) -> bool:
        """Take so many lanes for each chunk from now on. Return False if it does so already."""
        is_more = per_chunk > self._lanes_per_chunk.get(kind, 1)
        if is_more:
            self._lanes_per_chunk[kind] = per_chunk
        return is_more

    def take_fewer_lanes(self, kind: WorkerKind, per_chunk: int) -> None:
        """Note that more lanes were taken than could be served, and how many a chunk has needed."""
        self._lanes_per_chunk[kind] = max(per_chunk, self._lanes_per_chunk.get(kind, 1) // 2)

    def rows_to_read(self, lane_count: int, capacity: int, batch_size: int) -> int:
        """Return how many tasks to read per lane: in all, at most twice what the batches hold."""
        share = ceil(2 * batch_size * capacity / lane_count)
        return max(1, min(self._rows_per_lane, batch_size, share))

    def learn_durations(self, results: Iterable[LaneResult], rules: Rules) -> None:
        durations: dict[str, list[float]] = defaultdict(list)
        floors: dict[str, float] = {}
        for _, started, outcomes, unstarted, _ in results:
            for row, outcome in zip(started, outcomes):  # noqa: B905 (a keyword makes zip slow)
                durations[row.model].append(outcome.duration)
            if started and unstarted:
                # A failure or new children cut the claim short, so claiming more was a waste.
                floors[started[-1].model] = BATCH_SECONDS / len(started)
        for model, seen in durations.items():
            if rules.service_name(model):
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
