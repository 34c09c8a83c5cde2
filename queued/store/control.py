"""What `retry` and `cancel` share: finding the tasks, and changing them a few at a time."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import NamedTuple

from sqlalchemy import ColumnElement, and_, select

from queued.model.errors import TaskNotFound
from queued.model.reports import Changes
from queued.model.rules import Rules
from queued.model.selection import Selection
from queued.store import reading, trees
from queued.store.constructs import json_list, unindexed
from queued.store.database import Database
from queued.store.session import Session
from queued.store.statements import IDS
from queued.store.tables import q
from queued.store.transitions import LockedTask, Transaction

# Short transactions, so that processors hardly notice a replay of a million tasks.
_CHUNK = 500

_STATES = select(*(q[name] for name in LockedTask._fields)).where(IDS).order_by(q.id)


@dataclass
class BulkResult:
    """What one transaction changed: the selected tasks and their descendants alike."""

    ids: list[int] = field(default_factory=list)
    stopping: list[int] = field(default_factory=list)
    released: set[str] = field(default_factory=set)


class DryRun(Transaction):
    """For a dry run: it reads without locks, and nothing is written through it."""

    def load(self, ids: Iterable[int]) -> list[LockedTask]:
        return [LockedTask(*row) for row in self.session.rows(_STATES, ids=json_list(ids))]


class BulkOperation(NamedTuple):
    applies_to: ColumnElement[bool]
    # Its last argument says whether to write.
    carry_out: Callable[[Transaction, Sequence[LockedTask], bool], BulkResult]


def apply(
    database: Database, rules: Rules, action: BulkOperation, selection: Selection, *, dry_run: bool
) -> Changes:
    # The tasks are chosen once: one that is added or fails again meanwhile is left alone.
    with database.session() as session:
        if selection.ids and (unknown := reading.missing(session, selection.ids)):
            raise TaskNotFound(unknown[0])
        matching = select(q.id).where(action.applies_to, *reading.conditions(selection))
        chosen = sorted(session.values(matching))
    conditions = reading.conditions(replace(selection, ids=None))
    still_matching = select(q.id).where(IDS, unindexed(and_(action.applies_to, *conditions)))

    def change(ids: list[int], session: Session) -> BulkResult:
        kind = DryRun if dry_run else Transaction
        changes = kind(session, database.backend, rules, session.now())
        if not dry_run:
            trees.lock_trees_of(session, ids)
            database.notify(session)
        states = changes.load(ids)
        unchanged = set(session.values(still_matching, ids=json_list(ids)))
        return action.carry_out(changes, [s for s in states if s.id in unchanged], not dry_run)

    changed: set[int] = set()
    stopping: set[int] = set()
    released: set[str] = set()
    # A parent has a lower id than its children, so it goes first and takes them along.
    remaining = (task_id for task_id in chosen if task_id not in changed)
    while ids := list(islice(remaining, _CHUNK)):
        effect = (database.read if dry_run else database.write)(partial(change, ids))
        changed.update(effect.ids)
        stopping.update(effect.stopping)
        released |= effect.released
        if not dry_run:
            database.give_way()
    ids = [task_id for task_id in chosen if task_id in changed]
    return Changes(ids, len(changed) - len(ids), sorted(stopping), sorted(released))
