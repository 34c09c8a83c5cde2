"""Reading what may start next in each of the categories whose lanes we hold."""

from collections.abc import Collection
from itertools import groupby, takewhile
from operator import attrgetter

from queued.model.batch import Lane
from queued.model.execution import TaskRow
from queued.store.coordination import blocking, lanes
from queued.store.tasks import claiming
from queued.store.tasks.lifecycle import Transaction

Candidates = dict[str, list[TaskRow]]


class CandidateReader:
    def __init__(self, changes: Transaction, name: str, *, any_parked: bool, careful: bool) -> None:
        # Whether it has parked or unparked tasks, and whether it met rows that were locked.
        self.wrote = self.met_lock = False
        # The categories whose first task is one of those.
        self.locked: set[str] = set()
        self._changes = changes
        self._name = name
        self._any_parked = any_parked
        self._careful = careful

    def unpaused(self, names: list[str]) -> list[str]:
        paused = blocking.paused_by_name(self._changes.session, names)
        self._park(paused)
        return [name for name in names if name not in paused]

    def read(self, seats: dict[str, list[Lane]], depths: dict[str, int]) -> Candidates:
        session, rules = self._changes.session, self._changes.rules
        holders = blocking.blocking_tasks(session, rules, seats) if rules.categories else {}
        self._park([name for name, (_, can_start) in holders.items() if not can_start])
        free = [name for name in seats if name not in holders]
        if self._any_parked:
            # A block that was lifted by hand leaves them behind, and they are first in line.
            self.wrote |= bool(blocking.unpark(session, free))
        shared = {name for name in free if rules.category(name).concurrency > 1}
        lines: Candidates = {}
        for depth in set(depths.values()):
            names = [name for name in free if depths[name] == depth and name not in shared]
            lines |= self._heads(names, depth, lock=False)
        if shared:
            most = max(depths[name] * len(seats[name]) for name in shared)
            for name, heads in self._heads(list(shared), most, lock=True).items():
                lines[name] = self._not_of_others_trees(name, heads)
        lines |= {name: [head] for name, (head, can_start) in holders.items() if can_start}
        return self._up_to_locked(lines) if self._careful else lines

    def _heads(self, names: list[str], depth: int, *, lock: bool) -> Candidates:
        changes = self._changes
        heads = (
            changes.backend.read_ready(changes.session, names, depth, lock=lock) if names else []
        )
        return {name: list(line) for name, line in groupby(heads, attrgetter("run_category"))}

    def _park(self, names: Collection[str]) -> None:
        if names:
            self.wrote |= bool(blocking.park(self._changes.session, self._changes.backend, names))

    def _not_of_others_trees(self, name: str, heads: list[TaskRow]) -> list[TaskRow]:
        """Children stay on their parent's processor for as long as it keeps a seat."""
        session = self._changes.session
        if not (places := {head.place for head in heads if head.place is not None}):
            return heads
        others = set(lanes.seats(session, name).values()) - {self._name}
        homes = lanes.processor_names(session, places) if others else {}
        return [head for head in heads if homes.get(head.place or 0) not in others]

    def _up_to_locked(self, lines: Candidates) -> Candidates:
        heads = [head for line in lines.values() for head in line]
        available = claiming.lock_available(self._changes.session, heads)
        self.met_lock = len(available) < len(heads)
        self.locked = {n for n, line in lines.items() if line and line[0].id not in available}
        return {
            name: list(takewhile(lambda head: head.id in available, line))
            for name, line in lines.items()
        }
