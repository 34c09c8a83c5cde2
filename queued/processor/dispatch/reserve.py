"""Chooses the idle lanes that a processor keeps, because their categories keep getting new work.

That saves two statements for each task. Under an old snapshot those would get slower without end,
since each must pass all the earlier rows of its lane.
"""

from collections import OrderedDict
from collections.abc import Iterable, Set
from math import ceil, inf

from queued.domain.batch import Lane
from queued.domain.category_filter import CategoryFilter
from queued.processor.dispatch.cycle import Cycle, Packed

_KEEP_SECONDS = 2.0
_MOST_KEPT, _MOST_REMEMBERED = 500, 4000
# If a pool stays full for this long, another processor may be able to do better.
_PATIENCE = 0.1


class LaneReserve:
    """Keeps a lane for a while after its last start, if its category has run empty before."""

    def __init__(self) -> None:
        # When a lane must next be released, on the monotonic clock.
        self.next_at = inf
        self._until: dict[Lane, float] = {}
        self._had_room_at = 0.0
        # The latest last.
        self._ran_empty: OrderedDict[str, None] = OrderedDict()

    def note_empty(self, categories: Iterable[str]) -> None:
        for name in categories:
            self._ran_empty[name] = None
            self._ran_empty.move_to_end(name)
            if len(self._ran_empty) > _MOST_REMEMBERED:
                self._ran_empty.popitem(last=False)

    def choose(
        self, cycle: Cycle, packed: Packed, categories: CategoryFilter, unwanted: Set[str]
    ) -> set[Lane]:
        """Return the lanes to keep, whether or not they are idle now."""
        request, now, rules = cycle.request, cycle.began, cycle.transaction.rules
        if request.room.keys() == request.settings.pools.keys():
            self._had_room_at = now
        gives_up_at = self._had_room_at + _PATIENCE if request.peers else inf
        is_lasting = request.settings.is_daemon and not (request.closing or request.until_empty)
        if gives_up_at <= now or not is_lasting:
            self._until, self.next_at = {}, inf
            return set()
        # Whole seconds, so that one cycle releases many.
        until = ceil(now + _KEEP_SECONDS)
        for lane in packed.lanes:
            has_place = lane in self._until or len(self._until) < _MOST_KEPT
            if (
                has_place
                and lane[0] in self._ran_empty
                and rules.category(lane[0]).concurrency == 1
            ):
                self._until[lane] = until
        wanted = set(categories.open.among(name for name, _ in self._until)) - unwanted
        self._until = {
            lane: at for lane, at in self._until.items() if at > now and lane[0] in wanted
        }
        self.next_at = min(self._until.values(), default=inf)
        if self._until and not all(packed.room_left.values()):
            self.next_at = min(self.next_at, gives_up_at)
        return set(self._until)
