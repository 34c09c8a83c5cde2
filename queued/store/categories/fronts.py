"""Reads the *front* of a category: the tasks that could start next, in their order.

Order rests on this read alone. It includes parked tasks, so parking never changes what runs first.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import groupby, takewhile
from operator import attrgetter
from typing import NamedTuple

from sqlalchemy import false, select, update

from queued.domain.execution import TaskRow
from queued.domain.rules import Rules
from queued.domain.waiting import Holder
from queued.store.categories import lanes
from queued.store.expressions import in_list, json_list, unindexed
from queued.store.horizons import ReadyHorizons
from queued.store.session import Session, as_named
from queued.store.statements import IDS, LOCK_AVAILABLE, TASK_ROW
from queued.store.tables import HAS_FAILED, HOLDING, STARTABLE, flag, q, queue
from queued.store.tasks import trees
from queued.store.transaction import Transaction

# For each category, its first tasks.
Rows = dict[str, list[TaskRow]]

_IN_CATEGORIES = select(q.id).where(in_list(q.run_category, "categories"))
_HOLDING = _IN_CATEGORIES.where(HOLDING)
_HOLDING_OR_PARKED = _HOLDING.union_all(_IN_CATEGORIES.where(flag(q.parked)))
_WITH_STATE = TASK_ROW.where(IDS).add_columns(
    q.run_at, unindexed(STARTABLE), unindexed(HOLDING), unindexed(flag(q.is_workflow) & HAS_FAILED)
)
_STARTABLE_ROWS = TASK_ROW.where(IDS, unindexed(STARTABLE))
_END_HOLD = update(queue).values(holds=false())


class Fronts(NamedTuple):
    """Holds the first tasks of some categories, and the task that holds each held one."""

    rows: Rows
    holders: dict[str, Holder]


def read_soon(
    session: Session, depths: Mapping[str, int], horizons: ReadyHorizons
) -> Callable[[], Rows]:
    """Ask for so many ready tasks of each category, in the next statement's round trip.

    It returns how to get them. That leaves out parked tasks and holders.
    """
    by_depth: dict[int, list[str]] = {}
    for name, depth in depths.items():
        by_depth.setdefault(depth, []).append(name)
    reads = [session.backend.read_ready_soon(session, by_depth[n], n, horizons) for n in by_depth]

    def collect() -> Rows:
        found: Rows = {name: [] for name in depths}
        for read in reads:
            found |= {name: list(rows) for name, rows in groupby(read(), _CATEGORY)}
        return found

    return collect


def read(
    transaction: Transaction,
    depths: Mapping[str, int],
    horizons: ReadyHorizons,
    processor_name: str,
) -> Fronts:
    """Read so many tasks of each of the categories, in which the processor holds a lane."""
    session, rules = transaction.session, transaction.rules
    may_be_shared = depths if rules.has_concurrency else ()
    concurrent = {name for name in may_be_shared if rules.category(name).concurrency > 1}
    exclusive = {n: depths[n] for n in depths if n not in concurrent} if concurrent else depths
    ready = read_soon(session, exclusive, horizons)
    # This comes first, so that a task that someone unparks meanwhile is in one of the two reads.
    special = session.values(_HOLDING_OR_PARKED, categories=json_list(depths))
    rows = ready()
    for name in concurrent:
        rows[name] = _lock_ours(session, name, depths[name], horizons.of(name), processor_name)
    holders, parked, outdated = _classify(session, rules, special)
    for name, group in groupby(sorted(parked, key=_CATEGORY), _CATEGORY):
        if name in rows:
            merged = {row.id: row for row in (*rows[name], *group)}
            rows[name] = sorted(merged.values(), key=_ORDER)[: depths[name]]
    # The category moves on under another `on_error`, so a change back must not block it again.
    if passed := [row.id for row in outdated if rows.get(row.run_category)]:
        session.backend.update_selected(session, _END_HOLD, LOCK_AVAILABLE, ids=json_list(passed))
    return Fronts(rows, holders)


def holders_of(session: Session, rules: Rules, categories: Iterable[str]) -> dict[str, Holder]:
    """Return the task that holds each of the categories that are held."""
    ids = session.values(_HOLDING, categories=json_list(categories))
    return _classify(session, rules, ids)[0]


_CATEGORY = attrgetter("run_category")
_ORDER = attrgetter("order")


def _classify(
    session: Session, rules: Rules, ids: Collection[int]
) -> tuple[dict[str, Holder], list[TaskRow], list[TaskRow]]:
    """Return each category's first holder, the tasks that can start, and the outdated holders."""
    holding: dict[str, list[tuple[Holder, bool]]] = defaultdict(list)
    startable, outdated = [], []
    for *columns, run_at, can_start, holds, may_undo in (
        session.rows(_WITH_STATE, ids=json_list(ids)) if ids else ()
    ):
        row = TaskRow(*columns)
        name = row.run_category
        if can_start:
            startable.append(row)
        if holds and not rules.is_blocked_by(name, row.status, run_at):
            outdated.append(row)
        elif holds:
            holding[name].append((Holder(row, run_at, bool(can_start)), may_undo))
    holders = {name: _first_holder(session, each) for name, each in holding.items()}
    return holders, startable, outdated


def _first_holder(session: Session, holding: list[tuple[Holder, bool]]) -> Holder:
    """Choose among a category's holders, each of which comes with whether it may have undos."""
    (first, may_undo), *others = sorted(holding, key=lambda each: each[0].row.order)
    followers = takewhile(attrgetter("can_start"), (holder for holder, _ in others))
    undo = _next_undo(session, first.row) if may_undo else None
    return undo or first._replace(followers=[each.row for each in followers])


def _next_undo(session: Session, holder: TaskRow) -> Holder | None:
    """Return the task that can start in a failed workflow's category, on behalf of its undos."""
    ids = trees.open_descendants(session, [holder.id], with_undos=True)
    rows = as_named(TaskRow, session.rows(_STARTABLE_ROWS, ids=json_list(ids))) if ids else []
    here = [row for row in rows if row.run_category == holder.run_category]
    return Holder(min(here, key=_ORDER), None, True) if here else None


def _lock_ours(
    session: Session, category: str, count: int, horizon: int, processor_name: str
) -> list[TaskRow]:
    """Lock the first tasks of a category that other processors read too.

    It passes the trees whose parent ran on another processor that still has a seat.
    """
    passed: set[int] = set()
    while True:
        rows = session.backend.lock_ready(session, category, count, passed, horizon)
        places = {row.place for row in rows if row.place is not None}
        others = set(lanes.seats(session, category).values()) - {processor_name} if places else ()
        homes = lanes.processor_names(session, places) if others else {}
        theirs = {place for place, home in homes.items() if home in others}
        if not theirs:
            return rows
        passed |= theirs
