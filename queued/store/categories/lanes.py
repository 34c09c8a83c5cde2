"""Finds the categories that have work, and records which processor owns each lane.

A lane is a category and a seat number. A category has as many seats as its concurrency allows.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from sqlalchemy import Integer, bindparam, delete, func, select

from queued.domain.batch import Lane
from queued.store.backends.base import NamePage
from queued.store.expressions import in_list, json_list, unindexed
from queued.store.horizons import HORIZON, ReadyHorizons
from queued.store.session import Session, as_named
from queued.store.statements import IDS, PROCESSOR
from queued.store.tables import PLACE, READY, lanes, processors, q

_SEAT = bindparam("seat", type_=Integer)
_NEWEST = bindparam("newest", type_=q.id.type)
_RECENT_TASKS = 1000

_IF_READY = select(q.run_category, q.model).where(unindexed(READY))
_NEWLY_READY = _IF_READY.where(IDS).union_all(
    _IF_READY.where(q.id > bindparam("after"), q.id <= _NEWEST)
)
_NEW = (
    select(q.run_category, q.model, q.id, q.writer, q.priority, PLACE.label("place"), q.depth)
    .where(READY, q.writer >= HORIZON)
    .order_by(q.writer)
    .limit(bindparam("most", type_=Integer))
    .subquery()
    .c
)
_NEW_IN_ORDER = select(_NEW.run_category, _NEW.model, _NEW.id, _NEW.writer).order_by(
    _NEW.run_category, _NEW.priority.desc(), _NEW.place, _NEW.depth.desc(), _NEW.id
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
_COUNT_RUNNING = (
    select(q.holder, func.count(q.run_category.distinct()))
    .where(q.holder.is_not(None))
    .group_by(q.holder)
)
_PROCESSOR_NAMES = select(q.id, q.processor_id).where(IDS)
_COUNT_READY = select(func.count()).where(
    READY, q.run_category >= bindparam("low"), q.run_category < bindparam("high")
)


class NewReadyTask(NamedTuple):
    """Describes a ready task that is no older than some horizon."""

    run_category: str
    model: str
    id: int
    writer: int


def ready_since(session: Session, horizon: int, most: int) -> list[NewReadyTask]:
    """List the oldest ready tasks from a horizon on, by category and then in running order."""
    return as_named(NewReadyTask, session.rows(_NEW_IN_ORDER, horizon=horizon, most=most))


def ready_categories(
    session: Session, page: NamePage, horizons: ReadyHorizons
) -> list[tuple[str, str | None]]:
    """List categories that have ready tasks, or have had some for long, by name."""
    while True:
        rows = session.backend.ready_categories(session, page, horizons)
        if not session.backend.repair_categories(session, [name for name, _ in rows]):
            return rows


def first_models(session: Session, low: str, high: str, most: int) -> dict[str, str]:
    """Return the model of the first ready task of up to `most` categories in a range of names."""
    found = session.backend.ready_categories(session, NamePage(low, high, most, with_models=True))
    return {name: model or "" for name, model in found}


def newly_ready(
    session: Session, after_id: int, newest_id: int, ids: Iterable[int]
) -> dict[str, str]:
    """Return the category and model of the ready tasks among `ids` and those added after an id.

    Of those that were added, it reads the last thousand at most.
    """
    given = {"after": max(after_id, newest_id - _RECENT_TASKS), "newest": newest_id}
    models: dict[str, str] = dict(session.rows(_NEWLY_READY, ids=json_list(ids), **given))
    return {} if session.backend.repair_categories(session, list(models)) else models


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


def count_running(session: Session) -> dict[int, int]:
    """Count the categories in which each processor has claimed tasks."""
    return dict(session.rows(_COUNT_RUNNING))


def _by_seat(chosen: Iterable[Lane]) -> list[tuple[int, list[str]]]:
    # In one order for everyone, or two processors could wait for each other.
    names: dict[int, list[str]] = {}
    for name, seat in chosen:
        names.setdefault(seat, []).append(name)
    return [(seat, sorted(names[seat])) for seat in sorted(names)]
