"""Reads, in one statement, the time and which of a dispatch cycle's steps have anything to do."""

from typing import Any, NamedTuple

from sqlalchemy import func, literal_column, select

from queued.store.expressions import clock, oldest_writer, to_epoch, unindexed
from queued.store.horizons import Horizons
from queued.store.session import Row, Session
from queued.store.tables import IS_STORED, blocks, flag, limit_values, limits, pauses, q, schedules
from queued.store.tasks import takeovers, timers, waking


class QueueSnapshot(NamedTuple):
    """Tells a dispatch cycle the time, and which of its optional steps have anything to do."""

    next_due: float | None
    next_deadline: float | None
    # The lowest id of a signal that is not delivered, and of a task that has a key to take over.
    new_signals: int | None
    pending_keys: int | None
    now: float
    oldest_writer: int
    newest_id: int
    # For these, only whether there is any counts.
    stopping: object
    paused: object
    parked: object
    blocked: object
    # The earliest tick of any stored schedule.
    next_tick: float | None
    # When a block next runs out, and when the line of an allowance is next due.
    next_unblocking: float | None
    next_opening: float | None
    next_limit_review: float | None


def _first(column: Any, *conditions: Any) -> Any:
    one: Any = literal_column("1")
    return select(column).where(*conditions).order_by(column).limit(one).scalar_subquery()


# Those of the snapshot's first fields.
_INDEXES = (
    timers.RUN_AT.earliest,
    timers.DEADLINE.earliest,
    waking.FIRST_NEW,
    takeovers.FIRST_PENDING,
)
COLUMNS = (
    to_epoch(timers.RUN_AT.earliest.value),
    to_epoch(timers.DEADLINE.earliest.value),
    waking.FIRST_NEW.value,
    takeovers.FIRST_PENDING.value,
    to_epoch(clock()),
    oldest_writer(),
    select(func.coalesce(func.max(q.id), literal_column("0"))).scalar_subquery(),
    _first(q.holder, flag(q.stopping)),
    _first(pauses.c.pattern),
    _first(q.run_category, flag(q.parked)),
    _first(blocks.c.run_category),
    to_epoch(_first(schedules.c.next_at, unindexed(IS_STORED))),
    _first(blocks.c.until, blocks.c.until.is_not(None)),
    _first(limits.c.opens_at, limits.c.opens_at.is_not(None)),
    _first(limit_values.c.review_at, limit_values.c.review_at.is_not(None)),
)
_READ = select(*COLUMNS)


def no_horizons() -> Horizons:
    """Return the horizons of a processor that has seen nothing yet."""
    return Horizons(_INDEXES)


def first_of_cycle(row: Row, horizons: Horizons) -> QueueSnapshot:
    """Make the snapshot from the COLUMNS that a cycle has read first, and move the horizons on."""
    found = QueueSnapshot(*row)
    horizons.note_firsts(dict(zip(_INDEXES, row, strict=False)), found.oldest_writer)
    return found


def read_again(session: Session, horizons: Horizons) -> QueueSnapshot:
    """Read the snapshot again, later in a cycle."""
    return QueueSnapshot(*session.rows(_READ, **horizons.firsts)[0])
