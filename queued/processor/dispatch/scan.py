"""Going round the categories that have work, so that they take turns."""

from collections.abc import Callable
from itertools import islice

from queued.model.patterns import END, after
from queued.processor.dispatch.gate import CategoryFilter
from queued.store import lanes
from queued.store.session import Session

_QUERIES_PER_CALL = 6
_REMEMBERED = 2000
# So many are wanted at once only if each has a task or two.
_MANY = 200


class CategoryCursor:
    """Goes round once after each `wake`, from wherever it stands, and then rests."""

    def __init__(self) -> None:
        self._cursor = ""
        # Where each remaining stretch of the round ends.
        self._ends = [END]
        self._known: dict[str, None] = {}
        self._has_met_deep = False

    @property
    def resting(self) -> bool:
        return not (self._ends or self._known)

    def remember(self, name: str) -> None:
        """It has more work, which takes no round to find: behind dead rows, a round is slow."""
        if len(self._known) < _REMEMBERED:
            self._known[name] = None
        else:
            self.wake()

    def wake(self) -> None:
        self._ends = [END, self._cursor] if self._cursor else [END]

    def rewind(self, name: str) -> None:
        """Give a category that was found, but not served, the first turn."""
        self._cursor = name
        self.wake()

    def next(
        self,
        session: Session,
        gate: CategoryFilter,
        count: int,
        is_busy: Callable[[str], bool],
        spare: int,
    ) -> list[str]:
        """Up to `count` categories. `spare` is a guess at how many busy ones are in the way."""
        found = self._search(session, gate, count, is_busy, spare)
        for name in found:
            self._known.pop(name, None)
        for name in [] if self._ends else list(islice(self._known, count - len(found))):
            del self._known[name]
            found.append(name)
        return found

    def _search(
        self,
        session: Session,
        gate: CategoryFilter,
        count: int,
        is_busy: Callable[[str], bool],
        spare: int,
    ) -> list[str]:
        found: list[str] = []
        for _ in range(_QUERIES_PER_CALL):
            if not self._ends or len(found) >= count:
                break
            low, high = gate.first_open(self._cursor), min(self._ends[0], gate.end)
            asked = count - len(found) + spare + 1
            skipping = count < _MANY or self._has_met_deep
            names = []
            if low < high:
                names = lanes.ready_categories(session, low, high, asked, skipping=skipping)
            distinct = dict.fromkeys(names)
            self._has_met_deep = not skipping and len(distinct) * 2 < len(names)
            for name in distinct:
                if not is_busy(name) and gate.admits(name):
                    if len(found) == count:
                        return found
                    found.append(name)
                self._cursor = after(name)
            if len(names) < asked:
                self._cursor = ""
                del self._ends[0]
            spare = spare * 4 + 4
        return found
