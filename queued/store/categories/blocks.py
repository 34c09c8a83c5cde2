"""Stores why categories are blocked, and parks their tasks.

A stored block explains, and says when to look again. It decides nothing: each look at a category
asks the gates anew. *Parking* takes the tasks of a small blocked category out of the ready index,
so that the search for work need not pass a hundred thousand such categories.

Only cycles write `queue_blocks`. Whoever else lifts a block unparks the category, which brings it
back to the search. A task that is added, retried or promoted is not parked, so it does the same.
`review` finds what SQL has changed.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from sqlalchemy import (
    Double,
    Integer,
    bindparam,
    case,
    delete,
    false,
    func,
    select,
    true,
    update,
)

from queued.domain import clock
from queued.domain.checkpoints import UNDO
from queued.domain.rules import Rules
from queued.domain.waiting import HELD, PARKING_REASONS, PAUSED, RATE_LIMIT, RUNNING_LIMIT, Block
from queued.parsing.patterns import END, Span
from queued.store import expressions
from queued.store.categories import pauses
from queued.store.expressions import in_list, json_list, sql_literal, unindexed
from queued.store.session import Session
from queued.store.statements import IDS
from queued.store.tables import HOLDING, STARTABLE, blocks, flag, limits, q, queue

# A larger category costs the search one look, which is less than parking it would.
_MOST_PARKED = 50
PAGE = 2000
_REVIEWED = 1000

_b = blocks.c
_NOW = bindparam("now", type_=Double)
_CLOCK = expressions.to_epoch(expressions.clock())
_NAMES = in_list(_b.run_category, "categories")
_COLUMNS = tuple(
    _b[name] for name in ("run_category", *Block._fields, "blocked_at", "precedence", "rules")
)
_STORED = select(*_COLUMNS[:-2]).where(_NAMES)
_DUE = select(_b.run_category).where(_b.until <= _NOW).order_by(_b.until).limit(PAGE)
_NEXT_DUE = select(_b.until).where(_b.until > _NOW).order_by(_b.until).limit(1)
_FIRST_IN_LINE = (
    select(_b.run_category)
    .where(_b.allowance == bindparam("allowance"), ~unindexed(_b.until <= _NOW))
    .order_by(_b.precedence, _b.blocked_at)
    .limit(bindparam("count", type_=Integer))
)
_LOCK = select(_b.run_category).where(_NAMES).with_for_update(skip_locked=True)
_DELETE = delete(blocks).where(_NAMES)
_CALL = update(blocks).where(_NAMES, unindexed(_b.until.is_(None))).values(until=_NOW)
_END_SOONER = update(blocks).where(_b.reason == bindparam("ending"), _b.until <= bindparam("by"))

_IS_PARKED_IN = (flag(q.parked), in_list(q.run_category, "categories"))
_PARKED = select(q.id, q.run_category).where(*_IS_PARKED_IN)
_LOCK_PARKED = select(q.id).where(*_IS_PARKED_IN).with_for_update(key_share=True, skip_locked=True)
_LOCK_TASKS = select(q.id).where(IDS).with_for_update(key_share=True, skip_locked=True)
_LOCK_CAUSES = _LOCK_TASKS.where(unindexed(STARTABLE | HOLDING))
# An undo may have been added since its category was found held, and passes that hold.
_PARKABLE = _LOCK_TASKS.where(
    unindexed(STARTABLE & ~flag(q.holds)), ~unindexed(q.role == sql_literal(UNDO))
)
_PARK = update(queue).values(parked=true())
_UNPARK_SELECTED = update(queue).values(parked=false())
_UNPARK = _UNPARK_SELECTED.where(*_IS_PARKED_IN)


def _of_line(column: Any) -> Any:
    return select(column).where(limits.c.name == _b.allowance).scalar_subquery()


# A block counts while its task is in the way, and its line, if it has one, is being looked after.
_IS_IN_THE_WAY = unindexed(
    (q.run_category == _b.run_category)
    & case((_b.reason == sql_literal(HELD), HOLDING), else_=STARTABLE)
)
_COUNTS = select(q.id).where(q.id == _b.task_id, _IS_IN_THE_WAY).scalar_subquery().is_not(None) & (
    _b.allowance.is_(None) | _of_line(limits.c.opens_at).is_not(None)
)
# A line has one reason for all of its categories, which changes as the allowance fills and closes.
_REASON = func.coalesce(_of_line(limits.c.reason), _b.reason)
_IN_SPAN = (_b.run_category >= bindparam("low"), _b.run_category < bindparam("high"))
_CURRENT = select(
    _b.run_category,
    _REASON,
    func.coalesce(_of_line(limits.c.message), _b.message),
    _b.task_id,
    case((_b.allowance.is_(None), _b.until), else_=_of_line(limits.c.next_start)),
).where(*_IN_SPAN, _b.reason.not_in([sql_literal(HELD), sql_literal(PAUSED)]), _COUNTS)
_NOT_RUN_OUT = _CURRENT.where(
    _b.allowance.is_not(None) | _b.until.is_(None) | unindexed(_b.until > _CLOCK)
)
_THROTTLED = _CURRENT.where(
    _REASON.in_([sql_literal(RATE_LIMIT), sql_literal(RUNNING_LIMIT)])
).limit(1)
_END_OF_PAGE = (
    select(_b.run_category).where(_IN_SPAN[0]).order_by(_b.run_category).offset(_REVIEWED).limit(1)
)
_WRITTEN_AT = func.coalesce(_of_line(limits.c.written_at), _b.blocked_at)
_STALE = select(_b.run_category).where(
    *_IN_SPAN,
    ~_COUNTS
    | (_WRITTEN_AT > _NOW)
    | unindexed(_b.rules != bindparam("rules", type_=_b.rules.type)),
)
_PARKED_WITHOUT_BLOCK = (
    select(q.run_category)
    .where(flag(q.parked), q.run_category >= bindparam("low"), q.run_category < bindparam("high"))
    # With NOT EXISTS and stale statistics, PostgreSQL may read every block for each task.
    .where(select(_b.task_id).where(_b.run_category == q.run_category).scalar_subquery().is_(None))
    .limit(PAGE)
)


class StoredBlock(NamedTuple):
    """Holds a block as it is stored, and since when its category has waited."""

    block: Block
    since: float


def stored(session: Session, categories: Collection[str]) -> dict[str, StoredBlock]:
    rows = session.rows(_STORED, categories=json_list(categories)) if categories else []
    return {name: StoredBlock(Block(*block), since) for name, *block, since in rows}


def current(session: Session, span: Span) -> dict[str, Block]:
    """Return the blocks that count in a range of names, but not pauses and holds.

    Those two are facts of their own, which hold before any processor has looked.
    """
    rows = session.rows(_NOT_RUN_OUT, low=span[0], high=span[1])
    return {name: Block(*block) for name, *block in rows}


def any_throttled(session: Session, spans: Iterable[Span]) -> bool:
    """Tell whether a category in these ranges waits for a limit that is not closed."""
    return any(session.rows(_THROTTLED, low=low, high=high) for low, high in spans)


def due(session: Session, now: float) -> tuple[list[str], float | None]:
    """Return some categories whose block has run out, and when the next one does."""
    return session.values(_DUE, now=now), session.value(_NEXT_DUE, now=now)


def first_in_line(session: Session, allowance: str, count: int, now: float) -> list[str]:
    """List the categories that have waited longest for an allowance, the highest rank first."""
    return session.values(_FIRST_IN_LINE, allowance=allowance, count=count, now=now)


def review(session: Session, low: str, now: float, rules: Rules | None) -> tuple[set[str], str]:
    """Find, in one page of names, the categories that are blocked or parked without a cause.

    Given `rules`, that includes the blocks from other rules. It also returns where the next page
    begins, which is "" after the last.
    """
    high = session.value(_END_OF_PAGE, low=low)
    page = {"low": low, "high": high or END}
    fingerprint = rules.fingerprint if rules else None
    stale = session.values(_STALE, **page, now=now + clock.SLACK, rules=fingerprint)
    return {*stale, *session.values(_PARKED_WITHOUT_BLOCK, **page)}, high or ""


def write(session: Session, rules: Rules, changed: Mapping[str, StoredBlock]) -> None:
    # In one order for everyone, or two processors could wait for each other.
    rows = [
        (name, *block, since, -rules.category(name).rank, rules.fingerprint)
        for name, (block, since) in sorted(changed.items())
    ]
    if rows:
        session.backend.upsert_rows(session, _COLUMNS, rows, overwrite=True)


def park(session: Session, blocked: Mapping[str, Block]) -> set[str]:
    """Park the tasks of those of the categories that are small, and return them.

    It locks each block's cause. Whoever lifts that waits for the lock, and then sees what was
    parked. A cause that someone is lifting already is passed.
    """
    wanted = {name: block for name, block in blocked.items() if block.reason in PARKING_REASONS}
    rows = session.backend.read_ready(session, list(wanted), _MOST_PARKED + 1) if wanted else []
    if not rows:
        return set()
    sizes = Counter(row.run_category for row in rows)
    sizes.update(parked_in(session, sizes).values())
    small = {name: wanted[name] for name in sizes if sizes[name] <= _MOST_PARKED}
    causes = json_list(block.task_id for block in small.values())
    locked = set(session.values(_LOCK_CAUSES, ids=causes)) if small else set()
    names = {name for name, block in small.items() if block.task_id in locked}
    if paused := {name for name in names if small[name].reason == PAUSED}:
        names -= paused - pauses.by_name(session, paused, lock=True)
    if ids := [row.id for row in rows if row.run_category in names]:
        session.backend.update_selected(session, _PARK, _PARKABLE, ids=json_list(ids))
    return names


def unpark(session: Session, categories: Collection[str]) -> None:
    """Put the categories' parked tasks back in the ready index."""
    if categories:
        session.post(_UNPARK, categories=json_list(categories))


def parked_in(session: Session, categories: Collection[str]) -> dict[int, str]:
    """Return the id and the category of each task that is parked in these categories."""
    return dict(session.rows(_PARKED, categories=json_list(categories))) if categories else {}


def release(
    session: Session, ended: Collection[str], called: Collection[str], until: float
) -> None:
    """Unpark categories. The `ended` lose their block, and the `called` keep it `until` then.

    It waits for no lock. What it has to pass, `review` finds later.
    """
    names = json_list({*ended, *called})
    locked = set(session.values(_LOCK, categories=names))
    session.backend.update_selected(session, _UNPARK_SELECTED, _LOCK_PARKED, categories=names)
    if deleted := locked.intersection(ended):
        session.post(_DELETE, categories=json_list(deleted))
    if kept := locked.intersection(called):
        session.post(_CALL, categories=json_list(kept), now=until)


def end_sooner(session: Session, reason: str, by: float, now: float) -> None:
    """Make the blocks of one reason run out now, if they would by then. This is for tests."""
    session.run(_END_SOONER.values(until=_NOW), ending=reason, by=by, now=now)
