"""Keeps a count of the Complete and Cancelled tasks, so that a status need not read them all.

No counter follows each change, which would cost producers and processors a contended row. The
count is of one moment, and says so. It is kept only while such tasks are very many.
"""

import json
from time import monotonic
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Text, case, func, literal, select

from queued.domain.rules import Rules
from queued.parsing.patterns import is_prefix
from queued.reports.overview import MAX_UNFOLDED, OTHER, CategoryCounts
from queued.store import key_values
from queued.store.database import Database
from queued.store.expressions import position, sql_literal
from queued.store.queries.search import category_matches
from queued.store.session import Session
from queued.store.tables import q

# With fewer finished tasks than this, a status counts them all each time.
MANY = 100_000
# Beyond so many families and single categories, the smallest are counted together.
_MOST_GROUPS = 200

_KEY = "finished"


class FinishedCount(NamedTuple):
    """Holds the Complete and Cancelled tasks by category or family, as they were at one moment."""

    at: float
    # How long counting took.
    seconds: float
    # The `[categories]` entries by which the groups are divided.
    patterns: list[str]
    groups: list[CategoryCounts]


def read(session: Session) -> FinishedCount | None:
    text = key_values.read(session, _KEY)
    if text is None:
        return None
    at, seconds, patterns, groups = json.loads(text)
    return FinishedCount(at, seconds, patterns, [CategoryCounts(*group) for group in groups])


def recount(database: Database, rules: Rules) -> None:
    """Count the finished tasks, and keep the count if it is large. Otherwise none is kept."""
    with database.session() as session:
        found = _count(session, rules)
    with database.transaction() as session:
        if sum(group.complete + group.cancelled for group in found.groups) >= MANY:
            key_values.write(session, _KEY, json.dumps(found))
        else:
            forget(session)


def forget(session: Session) -> None:
    key_values.remove(session, _KEY)


def _count(session: Session, rules: Rules) -> FinishedCount:
    """Count the finished tasks, which reads the whole table. The database does all the grouping."""
    at, began = session.now(), monotonic()
    groups = []
    for name, is_single, pattern, size, complete, cancelled in session.rows(_grouped(rules)):
        counts = CategoryCounts(name, complete=int(complete), cancelled=int(cancelled))
        family = counts._replace(name=f"{name}*", members=int(size), pattern=pattern)
        groups.append(counts if is_single else family)
    return FinishedCount(at, monotonic() - began, sorted(rules.categories), groups)


def _grouped(rules: Rules) -> Any:
    """Build the query. It gives small families by category, and large ones as their prefix."""
    is_complete, is_cancelled = (q.status == sql_literal(s) for s in ("Complete", "Cancelled"))
    family = func.substr(q.run_category, 1, position(q.run_category, sql_literal(":")))
    each = (
        select(
            q.run_category.label("name"),
            family.label("family"),
            _pattern(rules).label("pattern"),
            func.count(case((is_complete, 1))).label("complete"),
            func.count(case((is_cancelled, 1))).label("cancelled"),
        )
        .where(is_complete | is_cancelled)
        .group_by(q.run_category)
        .subquery("each_category")
    )
    members = func.count().over(partition_by=each.c.family)
    most = case((each.c.family == sql_literal(""), _MOST_GROUPS), else_=MAX_UNFOLDED)
    sized = select(each, case((members <= most, 1), else_=0).label("is_single")).subquery("sized")
    name = case((sized.c.is_single == 1, sized.c.name), else_=sized.c.family)
    groups = _summed(sized, name, sized.c.is_single, literal(1)).subquery("all_groups")
    place = func.row_number().over(order_by=(groups.c.complete + groups.c.cancelled).desc())
    placed = select(groups, place.label("place")).subquery("placed")
    is_kept = placed.c.place <= _MOST_GROUPS
    name = case((is_kept, placed.c.name), else_=sql_literal(""))
    return _summed(placed, name, case((is_kept, placed.c.is_single), else_=0), placed.c.size)


def _summed(source: Any, name: Any, is_single: Any, size: Any) -> Any:
    """Add up the rows that get the same name. The extra level lets GROUP BY use plain columns."""
    named = select(
        name.label("name"),
        is_single.label("is_single"),
        source.c.pattern,
        size.label("size"),
        source.c.complete,
        source.c.cancelled,
    ).subquery()
    keys = named.c.name, named.c.is_single, named.c.pattern
    sums = (func.sum(named.c[each]).label(each) for each in ("size", "complete", "cancelled"))
    return select(*keys, *sums).group_by(*keys)


def _pattern(rules: Rules) -> ColumnElement[str]:
    """Return the `[categories]` entry that applies to a row, as `best_match` chooses it."""
    best_first = sorted(rules.categories, key=lambda each: (is_prefix(each), -len(each)))
    choices = [(category_matches(pattern), literal(pattern, Text)) for pattern in best_first]
    return case(*choices, else_=literal(OTHER, Text)) if choices else literal(OTHER, Text)
