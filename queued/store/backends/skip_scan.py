"""Builds the portable query that lists the categories with ready tasks."""

from functools import cache
from typing import Any

from sqlalchemy import ClauseElement, Integer, Text, bindparam, literal_column, null, select

from queued.store.expressions import unindexed
from queued.store.statements import ready_rows_of
from queued.store.tables import READY, q

_ONE = literal_column("1", Integer)
_NEWEST = bindparam("newest", type_=q.id.type)


def _first_category(lower_bound: Any) -> Any:
    return (
        select(q.run_category)
        .where(READY, lower_bound, q.run_category < bindparam("high", type_=Text))
        .where(unindexed(q.id <= _NEWEST))
        .order_by(q.run_category)
        .limit(_ONE)
        .scalar_subquery()
    )


@cache
def skip_scan(with_models: bool) -> ClauseElement:
    """Build a query that seeks the ready index once per category, however many tasks each has."""
    first = _first_category(q.run_category >= bindparam("low", type_=Text))
    found = select(first.label("name"), _ONE.label("count")).cte("found", recursive=True)
    more = found.c.name.is_not(None) & (found.c.count < bindparam("count", type_=Integer))
    following = _first_category(q.run_category > found.c.name)
    found = found.union_all(select(following, found.c.count + _ONE).where(more))
    models = ready_rows_of(found.c.name).with_only_columns(q.model)
    model = models.limit(_ONE).scalar_subquery() if with_models else null()
    return select(found.c.name, model).where(found.c.name.is_not(None))
