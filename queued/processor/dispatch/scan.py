"""Going round the categories that have work, so that they take turns."""

from collections.abc import Callable

from queued.model.patterns import END, after
from queued.processor.dispatch.gate import Gate
from queued.store import lanes
from queued.store.session import Session

_QUERIES_PER_CALL = 6


class Scan:
    """Goes round once after each `wake`, from wherever it stands, and then rests."""

    def __init__(self) -> None:
        self._cursor = ""
        # Where each remaining stretch of the round ends.
        self._ends = [END]

    @property
    def resting(self) -> bool:
        return not self._ends

    def wake(self) -> None:
        self._ends = [END, self._cursor] if self._cursor else [END]

    def rewind(self, name: str) -> None:
        """Give a category that was found, but not served, the first turn."""
        self._cursor = name
        self.wake()

    def next(
        self, session: Session, gate: Gate, count: int, is_busy: Callable[[str], bool], spare: int
    ) -> list[str]:
        """Up to `count` categories. `spare` is a guess at how many busy ones are in the way."""
        found: list[str] = []
        for _ in range(_QUERIES_PER_CALL):
            if self.resting or len(found) >= count:
                break
            low, high = gate.first_open(self._cursor), min(self._ends[0], gate.end)
            asked = count - len(found) + spare + 1
            names = lanes.ready_categories(session, low, high, asked) if low < high else []
            for name in names:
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
