"""Finds the categories that have work, and records which processor owns each lane.

A lane is a category and a seat number. A category has as many seats as its concurrency allows.
"""

from collections.abc import Collection, Iterable
from typing import Any

from sqlalchemy import (
    ClauseElement,
    Integer,
    Text,
    bindparam,
    delete,
    func,
    literal_column,
    select,
)

from queued.model.batch import Lane
from queued.store.expressions import in_list, json_list
from queued.store.session import Session
from queued.store.statements import IDS, PROCESSOR
from queued.store.tables import READY, lanes, processors, q

_ONE = literal_column("1", Integer)
_SEAT = bindparam("seat", type_=Integer)


def _first_category(lower_bound: Any) -> Any:
    return (
        select(q.run_category)
        .where(READY, lower_bound, q.run_category < bindparam("high", type_=Text))
        .order_by(q.run_category)
        .limit(_ONE)
        .scalar_subquery()
    )


def _skip_scan() -> ClauseElement:
    """Build a query that seeks the ready index once per category, however many tasks each has."""
    first = _first_category(q.run_category >= bindparam("low", type_=Text))
    found = select(first.label("name"), _ONE.label("count")).cte("found", recursive=True)
    more = found.c.name.is_not(None) & (found.c.count < bindparam("count", type_=Integer))
    following = _first_category(q.run_category > found.c.name)
    found = found.union_all(select(following, found.c.count + _ONE).where(more))
    return select(found.c.name).where(found.c.name.is_not(None))


_SCAN = _skip_scan()
_PLAIN_SCAN = (
    select(q.run_category)
    .where(READY, q.run_category >= bindparam("low", type_=Text))
    .where(q.run_category < bindparam("high", type_=Text))
    .order_by(q.run_category)
    .limit(bindparam("count", type_=Integer))
)
_RELEASE = (
    delete(lanes)
    .where(
        in_list(lanes.c.run_category, "categories"),
        lanes.c.seat == _SEAT,
        lanes.c.holder == PROCESSOR,
    )
    .execution_options(bookkeeping=True)
)
_SEATS = (
    select(lanes.c.seat, processors.c.name)
    .join(processors, processors.c.id == lanes.c.holder)
    .where(lanes.c.run_category == bindparam("category"))
)
_COUNTS = select(lanes.c.holder, func.count()).group_by(lanes.c.holder)
_PROCESSOR_NAMES = select(q.id, q.processor_id).where(IDS)
_COUNT_READY = select(func.count()).where(
    READY, q.run_category >= bindparam("low"), q.run_category < bindparam("high")
)


def ready_categories(
    session: Session, low: str, high: str, count: int, *, skipping: bool = True
) -> list[str]:
    """List categories that have ready tasks, by name, from `low` up to but not including `high`.

    Without `skipping`, a name comes once per task: quicker, where most categories have one.
    """
    while True:
        statement = _SCAN if skipping else _PLAIN_SCAN
        names: list[str] = session.values(statement, low=low, high=high, count=count)
        if not session.backend.repair_categories(session, names):
            return names


def take(session: Session, processor_id: int, wanted: Iterable[Lane]) -> set[Lane]:
    """Take the lanes that are free, and return them. The primary key excludes other processors."""
    taken: set[Lane] = set()
    for seat, categories in _by_seat(wanted):
        names = session.backend.take_lanes(session, categories, seat, processor_id)
        taken.update((name, seat) for name in names)
    return taken


def release(session: Session, processor_id: int, held: Collection[Lane]) -> None:
    for seat, categories in _by_seat(held):
        session.post(_RELEASE, categories=json_list(categories), seat=seat, processor=processor_id)


def seats(session: Session, category: str) -> dict[int, str]:
    """Name the processor on each of the category's seats that is taken."""
    return dict(session.rows(_SEATS, category=category))


def processor_names(session: Session, task_ids: Iterable[int]) -> dict[int, str | None]:
    """Name the processor on which each of the tasks last ran."""
    return dict(session.rows(_PROCESSOR_NAMES, ids=json_list(task_ids)))


def count_ready(session: Session, low: str, high: str) -> int:
    return int(session.value(_COUNT_READY, low=low, high=high))


def counts(session: Session) -> dict[int, int]:
    """Count the lanes that each processor owns."""
    return dict(session.rows(_COUNTS))


def _by_seat(chosen: Iterable[Lane]) -> list[tuple[int, list[str]]]:
    # In one order for everyone, or two processors could wait for each other.
    names: dict[int, list[str]] = {}
    for name, seat in chosen:
        names.setdefault(seat, []).append(name)
    return [(seat, sorted(names[seat])) for seat in sorted(names)]
