"""Pauses categories, and finds those that a failed task holds.

The tasks of a small blocked category are parked: taken out of the ready index, so that the search
for work does not pass a hundred thousand such categories every time. Parking only saves time; what
blocks a category is its pause, or the task that holds it.
"""

from collections import Counter
from collections.abc import Collection, Iterable

from sqlalchemy import bindparam, delete, false, select, true, update

from queued.domain.execution import TaskRow
from queued.domain.rules import Rules
from queued.parsing.patterns import after, covers, is_prefix, matches, span
from queued.store.backends.portable import Upsert
from queued.store.expressions import in_list, json_list, unindexed
from queued.store.session import Session
from queued.store.statements import IDS, TASK_ROW
from queued.store.tables import HOLDING, RUN_ORDER, STARTABLE, flag, pauses, q, queue

# A larger category costs the search one step, which is less than parking it would.
_PARK_LIMIT = 50
_REVIEW_PAGE = 500

_CATEGORIES = in_list(q.run_category, "categories")
_PATTERN = pauses.c.pattern
_BLOCKING_TASKS = (
    TASK_ROW.add_columns(q.run_at, unindexed(STARTABLE))
    .where(_CATEGORIES, HOLDING)
    .order_by(q.run_category, *RUN_ORDER)
)
_PAUSED = select(_PATTERN).where(in_list(_PATTERN, "categories"), unindexed(~flag(pauses.c.prefix)))
_PAUSED_PREFIXES = select(_PATTERN).where(flag(pauses.c.prefix))
_ALL_PAUSES = select(_PATTERN).order_by(_PATTERN)
_LOCK_COVERED = _ALL_PAUSES.where(
    bindparam("low") <= _PATTERN, bindparam("high") > _PATTERN
).with_for_update()
_RESUME = delete(pauses).where(in_list(_PATTERN, "patterns"))
# Whoever lifts a block waits for these locks, and then sees what was parked.
_LOCK_PAUSES = _PAUSED.with_for_update(read=True, skip_locked=True)
_LOCK_BLOCKING = (
    select(q.run_category).where(_CATEGORIES, HOLDING).with_for_update(read=True, skip_locked=True)
)
_PARKABLE = (
    select(q.id)
    .where(IDS, unindexed(STARTABLE & ~flag(q.holds)))
    .with_for_update(key_share=True, skip_locked=True)
)
_PARK = update(queue).values(parked=true())
_UNPARK = update(queue).where(flag(q.parked), _CATEGORIES).values(parked=false())
_PARKED_IN = select(q.id).where(flag(q.parked), _CATEGORIES)
_PARKED_AFTER = (
    select(q.run_category)
    .where(flag(q.parked), q.run_category > bindparam("cursor"))
    .order_by(q.run_category)
    .limit(_REVIEW_PAGE)
)
_PAUSE = Upsert(pauses, {"pattern": bindparam("pattern"), "prefix": bindparam("prefix")})


def pause(session: Session, pattern: str) -> bool:
    """Pause a category or a prefix. Returns False if it was paused already."""
    # A name with a doubled star cannot be looked up either, so it is listed with the prefixes.
    has_star = pattern.endswith("*")
    added = session.backend.upsert(session, _PAUSE, pattern=pattern, prefix=has_star)
    if not has_star:
        park(session, [pattern])
    return added


def resume(session: Session, pattern: str) -> list[str]:
    """Lift every pause that the pattern covers, and return them."""
    low, high = span(pattern) if is_prefix(pattern) else (pattern, after(pattern))
    in_range = session.values(_LOCK_COVERED, low=low, high=high)
    lifted = sorted(each for each in in_range if covers(pattern, each))
    session.run(_RESUME, patterns=json_list(lifted))
    unpark(session, lifted)
    return lifted


def all_pauses(session: Session) -> list[str]:
    return session.values(_ALL_PAUSES)


def paused_prefixes(session: Session) -> list[str]:
    return session.values(_PAUSED_PREFIXES)


def paused_by_name(session: Session, categories: Iterable[str]) -> set[str]:
    """Return those of the categories that are paused by their own name, not by a prefix."""
    return set(session.values(_PAUSED, categories=json_list(categories)))


def pause_over(session: Session, category: str) -> str | None:
    """Return a pattern that pauses the category, if there is one."""
    patterns = [*paused_prefixes(session), *paused_by_name(session, [category])]
    return next((pattern for pattern in patterns if matches(pattern, category)), None)


def blocking_tasks(
    session: Session, rules: Rules, categories: Iterable[str]
) -> dict[str, tuple[TaskRow, bool]]:
    """Return the task that holds each held category, and whether that task can start."""
    holding = [name for name in categories if rules.on_error(name) != "continue"]
    found: dict[str, tuple[TaskRow, bool]] = {}
    rows = session.rows(_BLOCKING_TASKS, categories=json_list(holding)) if holding else []
    for *columns, run_at, startable in rows:
        row = TaskRow(*columns)
        # The task may have been marked under another `on_error`.
        if rules.is_blocked_by(row.run_category, row.status, run_at):
            found.setdefault(row.run_category, (row, bool(startable)))
    return found


def park(session: Session, categories: Collection[str]) -> int:
    """Park the tasks of the categories that are blocked and small. Returns how many."""
    names = json_list(categories)
    blocked = {*session.values(_LOCK_PAUSES, categories=names)}
    blocked |= {*session.values(_LOCK_BLOCKING, categories=names)}
    rows = session.backend.read_ready(session, list(blocked), _PARK_LIMIT + 1, lock=False)
    sizes = Counter(row.run_category for row in rows)
    ids = [row.id for row in rows if sizes[row.run_category] <= _PARK_LIMIT and not row.holds]
    if not ids:
        return 0
    return session.backend.update_selected(session, _PARK, _PARKABLE, ids=json_list(ids))


def unpark(session: Session, categories: Collection[str]) -> int:
    """Put the categories' parked tasks back in the ready index. Returns how many."""
    return session.run(_UNPARK, categories=json_list(categories)) if categories else 0


def parked_in(session: Session, categories: Collection[str]) -> list[int]:
    return session.values(_PARKED_IN, categories=json_list(categories))


def parked_without_cause(session: Session, rules: Rules, cursor: str) -> tuple[set[str], str]:
    """Find parked categories whose block has gone, through an edit of a row or of a rule.

    It reads one page, and also returns the cursor for the next.
    """
    page = session.values(_PARKED_AFTER, cursor=cursor)
    names = set(page)
    if names:
        names -= paused_by_name(session, names) | blocking_tasks(session, rules, names).keys()
    return names, page[-1] if len(page) == _REVIEW_PAGE else ""
