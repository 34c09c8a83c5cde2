"""Holds the one-statement forms of operations, for databases that have RETURNING."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from sqlalchemy import ClauseElement, Integer, Select, Update, bindparam, select, true

from queued.store.backends.base import Backend
from queued.store.backends.portable import Columns
from queued.store.expressions import elements, json_list
from queued.store.session import Row, Session
from queued.store.statements import PROCESSOR
from queued.store.tables import lanes, q


class ReturningBackend(Backend):
    """Saves round trips in the dispatch cycle by writing and reading in one statement."""

    def update_returning(
        self, session: Session, statement: Update, columns: Columns, /, **parameters: Any
    ) -> list[Row]:
        return session.rows(_returning(statement, columns), **parameters)

    def update_one_task(
        self, session: Session, statement: Update, chosen: Select[Any], /, **parameters: Any
    ) -> int | None:
        task_id: int | None = session.value(_update_chosen(statement, chosen), **parameters)
        return task_id

    def take_lanes(
        self, session: Session, categories: Sequence[str], seat: int, holder: int
    ) -> list[str]:
        statement = _take_lanes(type(self))
        return session.values(
            statement, categories=json_list(categories), seat=seat, processor=holder
        )


@cache
def _returning(statement: Update, columns: Columns) -> ClauseElement:
    return statement.returning(*columns)


@cache
def _update_chosen(statement: Update, chosen: Select[Any]) -> ClauseElement:
    return statement.where(q.id == chosen.correlate(None).scalar_subquery()).returning(q.id)


@cache
def _take_lanes(kind: type[Backend]) -> ClauseElement:
    # Without a WHERE, SQLite would read ON CONFLICT as the start of a join's condition.
    wanted = select(elements("categories").c.value, bindparam("seat", type_=Integer), PROCESSOR)
    return (
        kind.insert_if_absent(lanes)
        .from_select(["run_category", "seat", "holder"], wanted.where(true()))
        .returning(lanes.c.run_category)
        .execution_options(bookkeeping=True)
    )
