"""How many lanes to take, and how far to read in each, learnt from what recent turns used."""

from collections.abc import Collection, Iterable
from math import ceil

from queued.model.execution import TaskRow
from queued.processor.dispatch.pace import Pace

_GROWTH = 4
_FEW = 16
_REMEMBERED = 2000


class Reach:
    def __init__(self, pace: Pace) -> None:
        # How many lanes it takes to fill a batch.
        self.width = 1
        # The categories of ours that had more tasks than were read.
        self.deep: set[str] = set()
        self._pace = pace
        self._models: set[str] = set()
        # Categories whose tasks go a few at a time: small trees, last trials, slow services.
        self._shallow: dict[str, int] = {}

    def depths(self, names: Collection[str], slots: int, batch_size: int) -> dict[str, int]:
        """At most two values, since each takes a query."""
        share = ceil(2 * batch_size * slots / max(len(names), 1))
        depth = min(batch_size, share, self._pace.capacity(self._models))
        shallow = self._shallow.keys() & names
        less = min(depth, max((self._shallow[name] for name in shallow), default=depth))
        return dict.fromkeys(names, depth) | dict.fromkeys(shallow, less)

    def saw(self, lines: Iterable[list[TaskRow]]) -> None:
        self._models = {line[0].model for line in lines if line} or self._models

    def learn(self, name: str, depth: int, line: list[TaskRow], taken: int) -> None:
        (self.deep.add if len(line) >= depth else self.deep.discard)(name)
        if len(self._shallow) >= _REMEMBERED:
            self._shallow.clear()
        if taken < len(line) and taken < _FEW:
            self._shallow[name] = max(1, taken) * _GROWTH
        else:
            self._shallow.pop(name, None)
